"""Cutting a tensor into views."""

from __future__ import annotations

import itertools

from stridewise.eager.autograd.history import is_tracked
from stridewise.eager.capturing.symbols import as_index
from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import operator
from stridewise.eager.core.layout import integers, wrap_dim
from stridewise.eager.core.primitive import Attrs, View
from stridewise.eager.hints import Any, Dims, Sequence, Tensor
from stridewise.eager.ops.aliasing.views import SELECT, SLICE
from stridewise.eager.ops.copying.joins import cat, stack


class Partition(View):
    """Views that cover a tensor, as one step on the tape.

    Differentiating them one by one would fill a whole tensor of zeros for each. The rule
    returns a spec and an offset for every part.
    """

    def execute(self, operands: Sequence[Any], attrs: Attrs) -> Any:
        source: Tensor = operands[0]
        parts = self.infer((source._spec,), attrs)
        views = tuple([source._alias(spec, source._offset + step) for spec, step in parts])
        for view in views:
            view._base = source if source._base is None else source._base
        return views


def _pieces(dim: int, sizes: Sequence[int]) -> list[Attrs]:
    starts = itertools.accumulate(sizes, initial=0)
    return [{"dim": dim, "start": at, "length": size, "step": 1} for at, size in zip(starts, sizes)]


SPLIT = Partition(
    "split",
    rule=lambda x, dim, sizes: [SLICE.infer((x,), piece) for piece in _pieces(dim, sizes)],
    derivative=lambda grad, dim: cat(grad, dim),
)
UNBIND = Partition(
    "unbind",
    rule=lambda x, dim: [SELECT.infer((x,), {"dim": dim, "index": i}) for i in range(x.shape[dim])],
    derivative=lambda grad, dim: stack(grad, dim),
)


def _size_to_split(input: Tensor, dim: int) -> int:
    if not input.ndim:
        raise RuntimeError("a tensor must have at least one dimension to be split")
    return input.size(dim)


@operator(out=False)
def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    total, sizes = _size_to_split(input, dim), integers((split_sizes,))
    if sum(sizes) != total or any(size < 0 for size in sizes):
        raise RuntimeError(f"cannot split a dimension of size {total} into sizes {list(sizes)}")
    dim = wrap_dim(dim, input.ndim)
    if len(sizes) > 1 and is_tracked(input):
        return SPLIT.several(input, dim=dim, sizes=sizes)
    return tuple([SLICE(input, **piece) for piece in _pieces(dim, sizes)])


@operator(method=False, out=False)
def split(tensor: Tensor, split_size_or_sections: Dims, dim: int = 0) -> tuple[Tensor, ...]:
    """Pieces of the given sizes, or of one size, where the last may be smaller."""
    if isinstance(split_size_or_sections, Sequence):
        return split_with_sizes(tensor, split_size_or_sections, dim)
    total, size = _size_to_split(tensor, dim), as_index(split_size_or_sections)
    if size < 0 or (total and not size):
        raise RuntimeError(f"cannot split a dimension of size {total} into pieces of size {size}")
    whole = total // (size or 1)
    sizes = [size] * whole + [rest for rest in [total - whole * size] if rest]
    return split_with_sizes(tensor, sizes or [0], dim)


@operator(name="split", function=False, out=False)
def _split_method(input: Tensor, split_size: Dims, dim: int = 0) -> tuple[Tensor, ...]:
    return split(input, split_size, dim)


@operator(out=False)
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """At most `chunks` pieces of one size, where the last may be smaller."""
    total, chunks = _size_to_split(input, dim), as_index(chunks)
    if chunks <= 0:
        raise RuntimeError(f"chunk expects `chunks` to be greater than 0, but got {chunks}")
    return split(input, -(-total // chunks) if total else [0] * chunks, dim)


@operator(out=False)
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Every slice along a dimension."""
    count, dim = input.size(dim), wrap_dim(dim, input.ndim)
    if count > 1 and is_tracked(input):
        return UNBIND.several(input, dim=dim)
    return tuple([SELECT(input, dim=dim, index=index) for index in range(count)])


@operator(out=False)
def tensor_split(
    input: Tensor,
    indices_or_sections: Dims | Tensor | None = None,
    dim: int = 0,
    *,
    sections: int | None = None,
    indices: Sequence[int] | None = None,
) -> tuple[Tensor, ...]:
    """Exactly so many pieces of nearly one size, or the pieces between the given positions."""
    total = _size_to_split(input, dim)
    cuts: Any = next((x for x in (indices_or_sections, sections) if x is not None), indices)
    if isinstance(cuts, Tensor):
        if cuts.dtype is not dtypes.int64 or cuts.ndim > 1:
            raise RuntimeError("tensor_split expects an int64 tensor of at most one dimension")
        cuts = cuts.tolist()
    if isinstance(cuts, Sequence):
        edges = itertools.pairwise([0, *integers((cuts,)), total])
        spans = [range(total)[start:stop] for start, stop in edges]
        return tuple([input.narrow(dim, span.start, len(span)) for span in spans])
    count = as_index(cuts)
    if count <= 0:
        raise RuntimeError(f"number of sections must be larger than 0, but got {count}")
    size, larger = divmod(total, count)
    return split_with_sizes(input, [size + 1] * larger + [size] * (count - larger), dim)


def _declare_even_split(name: str, least_rank: int, along: int) -> None:
    @operator(name=name, out=False)
    def split_evenly(input: Tensor, indices_or_sections: Dims) -> tuple[Tensor, ...]:
        if input.ndim < least_rank:
            raise RuntimeError(f"{name} requires a tensor with at least {least_rank} dimensions")
        dim, cuts = min(along, input.ndim - 1), indices_or_sections
        if isinstance(cuts, int) and (not cuts or input.shape[dim] % cuts):
            raise RuntimeError(f"{name}: size {input.shape[dim]} is not divisible by {cuts}")
        return tensor_split(input, cuts, dim)


_declare_even_split("hsplit", least_rank=1, along=1)
_declare_even_split("vsplit", least_rank=2, along=0)
_declare_even_split("dsplit", least_rank=3, along=2)


# PyTorch's spare their pieces some checks of writes. Here they are as safe as the others.
@operator(out=False)
def unsafe_chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    return chunk(input, chunks, dim)


@operator(out=False)
def unsafe_split(input: Tensor, split_size: int, dim: int = 0) -> tuple[Tensor, ...]:
    return split(input, split_size, dim)


@operator(out=False)
def unsafe_split_with_sizes(
    input: Tensor, split_sizes: Sequence[int], dim: int = 0
) -> tuple[Tensor, ...]:
    return split_with_sizes(input, split_sizes, dim)
