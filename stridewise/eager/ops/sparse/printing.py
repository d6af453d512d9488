"""Sparse tensors as text, as PyTorch prints them."""

from __future__ import annotations

from stridewise.eager.core import devices, dtypes
from stridewise.eager.core.wrappers import Operator
from stridewise.eager.hints import Tensor
from stridewise.eager.ops.python import printing
from stridewise.eager.ops.sparse.patterns import BY_ROWS
from stridewise.eager.ops.sparse.tensor import SparseTensor, handles

OPENING = "tensor("


def _part(name: str, tensor: Tensor) -> str:
    opening = f"{name}={OPENING}"
    if tensor.is_meta or not tensor.numel():
        return f"{opening}{'...' if tensor.is_meta else '[]'}, size={tuple(tensor.shape)})"
    return f"{opening}{printing.Grid(tensor).text(len(OPENING) + len(opening))})"


def _notes(input: SparseTensor) -> list[str]:
    is_usual = input.is_cpu and input.device is devices.resolve(None)
    notes = [] if is_usual else [f"device='{input.device}'"]
    notes += [f"size={tuple(input.shape)}", f"nnz={input._nnz()}"]
    if input.dtype is not dtypes.default_of(input.dtype.kind):
        notes.append(f"dtype={input.dtype}")
    return [*notes, f"layout={input.layout}", *printing.history_notes(input)]


@handles("__repr__")
def _text(func: Operator, input: SparseTensor) -> str:
    if input.is_sparse:
        parts = {"indices": input._indices()}
    else:
        names = ("crow", "col") if input.layout in BY_ROWS else ("ccol", "row")
        parts = {f"{name}_indices": part for name, part in zip(names, input._pattern.parts)}
    lines = [_part(*each) for each in {**parts, "values": input._values()}.items()]
    text = OPENING + f",\n{' ' * len(OPENING)}".join(lines)
    return printing.with_notes(text, len(OPENING), _notes(input), on_new_line=input.is_sparse)


handles("__format__")(lambda func, input, format_spec: object.__format__(input, format_spec))
