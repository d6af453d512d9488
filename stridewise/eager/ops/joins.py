"""Putting tensors together."""

from __future__ import annotations

import functools

from stridewise.eager import dtypes
from stridewise.eager.declare import function, operator
from stridewise.eager.hints import Any, MemoryFormat, Sequence, Tensor
from stridewise.eager.layout import wrap_dim
from stridewise.eager.primitive import Primitive
from stridewise.eager.spec import Spec, common_device, make_spec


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
    last = MemoryFormat.channels_last
    if all(part.has_format(last) and not part.is_contiguous for part in parts):
        return result.restrided(shape, result.strides_in(last))
    return result


def _cat_derivative(grad: Tensor, parts_spec: list[Spec], dim: int, position: int) -> Tensor:
    start = sum(part.shape[dim] for part in parts_spec[:position])
    return grad.narrow(dim, start, parts_spec[position].shape[dim])


CAT = Primitive(
    "cat",
    "*parts",
    rule=_cat_rule,
    kernel=lambda xp, *parts, dim: xp.concatenate(parts, dim),
    derivatives={"parts": _cat_derivative},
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
    return CAT(*[part.to(dtype) for part in parts or tensors], dim=dim)


@function
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join along a new dimension."""
    require_tensors("stack", tensors)
    if len({tensor._spec.shape for tensor in tensors}) > 1:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors[:8])
        raise RuntimeError(f"stack expects each tensor to be equal size, but got {shapes}")
    return cat([tensor.unsqueeze(dim) for tensor in tensors], dim)
