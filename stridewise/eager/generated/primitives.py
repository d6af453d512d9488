"""Which calls of primitives are worth a generated kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from stridewise.eager.core import dtypes
from stridewise.eager.core.devices import CPU
from stridewise.eager.core.spec import OperandSpec, Spec
from stridewise.eager.generated import table
from stridewise.eager.generated.table import Operation, Slot
from stridewise.eager.runtime.backends import HOST

if TYPE_CHECKING:
    from stridewise.eager.core.primitive import Attrs, Primitive

# In elements. Below these, NumPy has finished before a launch repays its cost.
LARGE = 1 << 15
LARGE_STREAM = 1 << 17  # NumPy is as fast as one thread can be, so only a second one gains.
LARGE_IN_HALVES = 1 << 13  # NumPy converts them one at a time.
MULTIPLY_ADDS = 16  # So many count as one element.
SMALL_MATRIX = 32
MOST_OPERANDS = 16  # Each has code of its own.

STREAMS = frozenset({
    "abs", "add", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "cat", "copy", "div",
    "eq", "ge", "gt", "le", "lt", "maximum", "minimum", "mul", "ne", "neg", "sqrt", "sub", "write",
})  # fmt: skip
# Their kernels only move whole runs of memory, or do far less than their decompositions.
LEFT_TO_NUMPY = frozenset({
    "collect", "constant_pad", "empty", "eye", "full", "iota", "located_amax", "located_amin",
    "pick_class", "roll", "within",
})  # fmt: skip


def _product_work(specs: Sequence[Any], result: Spec) -> int:
    return int(result.numel * specs[0].shape[-1] // MULTIPLY_ADDS)


def _convolution_work(positions: Spec, weight: Spec) -> int:
    return positions.numel * math.prod(weight.shape[1:]) // MULTIPLY_ADDS


def _attention_work(specs: Sequence[Any], result: Spec) -> int:
    return int(specs[0].numel * specs[1].shape[-2] // MULTIPLY_ADDS)


def _small_matrix_work(specs: Sequence[Any], result: Spec) -> int:
    """LAPACK is called for each matrix."""
    return int(specs[0].numel * MULTIPLY_ADDS) if specs[0].shape[-1] <= SMALL_MATRIX else 0


# The primitives that have generated code without being fusible, with their work if they do.
CALLS: dict[str, Callable[[Sequence[Any], Spec], int]] = {
    "matmul": _product_work,
    "convolution": lambda specs, result: _convolution_work(result, specs[1]),
    "convolution_input_gradient": lambda specs, result: _convolution_work(specs[0], specs[1]),
    "convolution_weight_gradient": lambda specs, result: _convolution_work(specs[1], result),
    "attention": _attention_work,
    "attention_gradients": _attention_work,
    **dict.fromkeys(("fft", "rfft", "irfft"), lambda specs, result: specs[0].numel),
    "ranked": lambda specs, result: specs[0].numel,
    **dict.fromkeys(
        ("adjugate", "cholesky", "cholesky_solve", "det", "slogdet", "solve", "solve_triangular"),
        _small_matrix_work,
    ),
}


def has_generated_code(primitive: Primitive) -> bool:
    is_fusible = primitive.lowers_to or primitive.decomposition
    is_ours = "::" not in primitive.name and primitive.rule is not None
    return bool(is_ours and (is_fusible or primitive.name in CALLS))


def is_large(primitive: Primitive, specs: Sequence[OperandSpec], result: Any) -> bool:
    """`result` is what the primitive's rule says."""
    if primitive.name in LEFT_TO_NUMPY or not has_generated_code(primitive):
        return False
    results = result if isinstance(result, tuple) else (result,)
    tensors = [each for each in (*specs, *results) if isinstance(each, Spec)]
    if len(specs) > MOST_OPERANDS or complex in specs:  # A graph's inputs are real numbers.
        return False
    if not all(each.device is CPU and each.numel for each in tensors):
        return False
    elements = _elements(primitive.name, tensors, results[0])
    if elements < LARGE_IN_HALVES:
        return False
    if any(each.dtype in dtypes.NARROW_FLOATS for each in tensors):
        return True
    return elements >= (LARGE_STREAM if _is_stream(primitive.name, tensors) else LARGE)


def _elements(name: str, tensors: Sequence[Spec], result: Spec) -> int:
    if name in ("index", "take"):
        return result.numel
    if name in ("index_put", "index_reduce", "searchsorted"):  # They visit little of the first.
        return tensors[1].numel
    largest = max(each.numel for each in tensors)
    if name in ("sparse_product", "sampled_product"):  # Each entry meets a row of a dense factor.
        entries = tensors[0] if name == "sparse_product" else result
        return max(largest, entries.numel * tensors[1].shape[1])
    if name not in CALLS or name == "ranked":
        return largest
    work = CALLS[name](tensors, result) if tensors[0].dtype.kind >= dtypes.Kind.FLOAT else 0
    return work and max(work, largest)


def _is_stream(name: str, tensors: Sequence[Spec]) -> bool:
    """Whether NumPy would run one vectorised loop over memory."""
    if name not in STREAMS or not all(each.is_contiguous for each in tensors):
        return False
    if name == "cat":
        return min(each.shape[-1] for each in tensors) >= MULTIPLY_ADDS
    *operands, result = tensors
    return len({x.dtype for x in operands}) == 1 and all(
        x.shape == result.shape or not x.ndim for x in operands
    )


def kernel_for(
    form: Callable[..., Any],
    primitive: Primitive,
    specs: Sequence[OperandSpec],
    attrs: Attrs,
    values: Sequence[Any],
) -> table.Kernel | None:
    """What does `form(primitive, attrs, *operands)` with these values, which it does not check."""
    if not table.is_enabled or primitive.name in HOST.kernels:
        return None
    key = (form, primitive, dtypes._default, *specs, *attrs.items())
    kernel = table.kernel_for(
        key, lambda: Operation(form, (primitive, attrs, *map(Slot, specs)), {}, is_primitive=True)
    )
    return kernel if kernel is not None and kernel.suits(values) else None
