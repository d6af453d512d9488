"""Putting tensors together."""

from __future__ import annotations

import functools
import itertools

from stridewise.eager.autograd.history import is_tracked
from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import function, operator
from stridewise.eager.core.layout import suggested_format, with_size, wrap_dim
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.core.spec import Spec, common_device, make_spec
from stridewise.eager.hints import Any, Callable, Sequence, Tensor
from stridewise.eager.ops.aliasing.reshaping import atleast_1d, atleast_2d, atleast_3d, meshgrid
from stridewise.eager.ops.creation.factories import filled, new_spec


def _cat_rule(*parts: Spec, dim: int) -> Spec:
    shape = list(parts[0].shape)
    for position, part in enumerate(parts):
        if part.ndim != len(shape) or any(
            size != shape[other] for other, size in enumerate(part.shape) if other != dim
        ):
            raise RuntimeError(
                f"Sizes of tensors must match except in dimension {dim}: expected {shape}, but "
                f"got {list(part.shape)} for tensor number {position} in the list"
            )
    shape[dim] = sum(part.shape[dim] for part in parts)
    result = make_spec(shape, parts[0].dtype, common_device(parts))
    formats = {suggested_format(part.shape, part.strides) for part in parts}
    return result.in_format(*formats) if len(formats) == 1 else result


def _cat_derivative(grad: Tensor, parts_spec: list[Spec], dim: int) -> Sequence[Tensor]:
    return grad.split([part.shape[dim] for part in parts_spec], dim)


CAT = Primitive(
    "cat",
    "*parts",
    rule=_cat_rule,
    kernel=lambda xp, *parts, dim: xp.concatenate(parts, dim),
    derivatives={"*parts": _cat_derivative},
    lowers_to="update",
    batching="leading",
)


def require_tensors(name: str, tensors: Any) -> None:
    if not isinstance(tensors, (list, tuple)):
        raise TypeError(f"{name}() expects a sequence of Tensors, not {type(tensors).__name__}")
    if not tensors:
        error = ValueError if name == "cat" else RuntimeError
        raise error(f"{name}() expects a non-empty list of Tensors")


@operator(method=False, aliases=["concat", "concatenate"])
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join along an existing dimension."""
    require_tensors("cat", tensors)
    dtype = functools.reduce(dtypes.promote_types, [tensor.dtype for tensor in tensors])
    if not all(tensor.ndim for tensor in tensors):
        raise RuntimeError("a zero-dimensional tensor cannot be concatenated")
    # PyTorch lets an empty vector stand for nothing, beside tensors of any shape.
    parts = [tensor for tensor in tensors if tensor._spec.shape != (0,)]
    dim = wrap_dim(dim, parts[0].ndim) if parts else 0
    if 0 < len(parts) < len(tensors):  # What led to such a vector still gets a gradient.
        nothing = with_size(parts[0].shape, dim, 0)
        parts += [each.view(nothing) for each in tensors if each.shape == (0,) and is_tracked(each)]
    return CAT(*[part.to(dtype) for part in parts or tensors], dim=dim)


@function
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join along a new dimension."""
    require_tensors("stack", tensors)
    if len({tensor._spec.shape for tensor in tensors}) > 1:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors[:8])
        raise RuntimeError(f"stack expects each tensor to be equal size, but got {shapes}")
    return cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


def _raised(name: str, tensors: Sequence[Tensor], raise_rank: Callable[..., Any]) -> list[Tensor]:
    require_tensors(name, tensors)
    return [raise_rank(tensor) for tensor in tensors]


@function
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join side by side: vectors end to end, and anything else along dimension 1."""
    parts = _raised("hstack", tensors, atleast_1d)
    return cat(parts, 0 if parts[0].ndim == 1 else 1)


@operator(method=False, aliases=["row_stack"])
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along dimension 0, with vectors as rows."""
    return cat(_raised("vstack", tensors, atleast_2d), 0)


@function
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along dimension 2."""
    return cat(_raised("dstack", tensors, atleast_3d), 2)


@function
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along dimension 1, with vectors as columns."""
    parts = _raised("column_stack", tensors, lambda x: x if x.ndim > 1 else x.view(x.numel(), 1))
    return cat(parts, 1)


@operator(method=False, out=False)
def block_diag(*tensors: Tensor) -> Tensor:
    """A matrix of zeros with the given ones along its diagonal."""
    if not tensors:
        return filled(new_spec((1, 0), dtypes.get_default_dtype()), None)
    blocks = _raised("block_diag", tensors, atleast_2d)
    if any(block.ndim > 2 for block in blocks):
        raise RuntimeError("block_diag() needs tensors of at most 2 dimensions")
    edges = [0, *itertools.accumulate(block.shape[1] for block in blocks)]
    rows = []
    for block, start, end in zip(blocks, edges, edges[1:]):
        before, after = (block.new_zeros(len(block), width) for width in (start, edges[-1] - end))
        rows.append(cat([before, block, after], 1))
    return cat(rows)


@operator(method=False, out=False)
def cartesian_prod(*tensors: Tensor) -> Tensor:
    """Every way to take one element from each vector, a row each."""
    if any(tensor.ndim != 1 for tensor in tensors):
        raise RuntimeError("cartesian_prod() needs vectors")
    return tensors[0] if len(tensors) == 1 else stack(meshgrid(*tensors), -1).flatten(0, -2)


@operator(method=False, out=False)
def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    """Every way to take `r` elements of a vector in order, a row each."""
    if input.ndim != 1 or r < 0:
        raise RuntimeError("combinations() needs a vector, and an r that is not negative")
    if r == 0:
        return input.new_empty(0)
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    return input[[*itertools.chain(*choose(range(len(input)), r))]].view(-1, r)
