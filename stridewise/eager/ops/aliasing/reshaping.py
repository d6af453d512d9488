"""Views that are other views under a more convenient name."""

from __future__ import annotations

from typing import overload

from stridewise.eager.core import layout
from stridewise.eager.core.declare import method, operator
from stridewise.eager.core.layout import integers, wrap_dim, wrap_dims
from stridewise.eager.hints import Any, Callable, Dims, Sequence, Size, Tensor


def unpacked(tensors: Sequence[Any]) -> Sequence[Tensor]:
    """Read tensors that were passed either one by one or as a single sequence."""
    return tensors[0] if len(tensors) == 1 and isinstance(tensors[0], (list, tuple)) else tensors


@method
def expand_as(input: Tensor, other: Tensor) -> Tensor:
    return input.expand(other._spec.shape)


@method
def view_as(input: Tensor, other: Tensor) -> Tensor:
    return input.view(other._spec.shape)


@method
def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    return input.reshape(other._spec.shape)


@operator(out=False)
def broadcast_to(input: Tensor, *sizes: Any, size: Sequence[int] | None = None) -> Tensor:
    return input.expand(*sizes, size=size)


@operator(method=False, out=False)
def broadcast_shapes(*shapes: Dims) -> Size:
    """The shape of an elementwise operation on tensors of these shapes."""
    given = [integers((shape,)) for shape in shapes]
    if any(size < 0 for shape in given for size in shape):
        raise ValueError(f"cannot broadcast shapes with a negative size: {given}")
    return Size(layout.broadcast_shapes(*given))


@operator(method=False, out=False)
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Views of the tensors that all have one shape."""
    shape = layout.broadcast_shapes(*[tensor._spec.shape for tensor in tensors])
    return tuple([each if each._spec.shape == shape else each.expand(shape) for each in tensors])


@operator(out=False)
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Cut one dimension into several."""
    dim, sizes, shape = wrap_dim(dim, input.ndim), integers((sizes,)), input._spec.shape
    if not (sizes and shape):
        raise RuntimeError("unflatten() needs at least one size, and a tensor with a dimension")
    return input.view(*shape[:dim], *layout.infer_shape(sizes, shape[dim]), *shape[dim + 1 :])


@operator(out=False)
def ravel(input: Tensor) -> Tensor:
    """The elements as a contiguous vector."""
    return input.contiguous().view(-1)


@operator(out=False, aliases=["moveaxis"])
def movedim(input: Tensor, source: Dims, destination: Dims) -> Tensor:
    """Move some dimensions to new places. The others keep their order."""
    sources, destinations = wrap_dims(source, input.ndim), wrap_dims(destination, input.ndim)
    if len(sources) != len(destinations):
        raise RuntimeError(f"movedim: {source} and {destination} must name as many dimensions")
    order = [dim for dim in range(input.ndim) if dim not in sources]
    for place, dim in sorted(zip(destinations, sources)):
        order.insert(place, dim)
    return input.permute(order[: input.ndim])


@operator(out=False)
def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    return input.transpose(axis0, axis1)


def _at_least(rank: int, new_dims: dict[int, tuple[int, ...]]) -> Callable[..., Any]:
    """`new_dims` says, for each rank that is too low, where dimensions are added."""

    def raised(tensor: Tensor) -> Tensor:
        for dim in new_dims.get(tensor.ndim, ()):
            tensor = tensor.unsqueeze(dim)
        return tensor

    @overload
    def at_least(tensor: Tensor, /) -> Tensor: ...
    @overload
    def at_least(tensors: Sequence[Tensor], /) -> tuple[Tensor, ...]: ...
    @overload
    def at_least(first: Tensor, second: Tensor, /, *more: Tensor) -> tuple[Tensor, ...]: ...
    @operator(name=f"atleast_{rank}d", method=False, out=False)
    def at_least(*tensors: Any) -> Any:
        if len(tensors) == 1 and isinstance(tensors[0], Tensor):
            return raised(tensors[0])
        return tuple(map(raised, unpacked(tensors)))

    return at_least


atleast_1d = _at_least(1, {0: (0,)})
atleast_2d = _at_least(2, {0: (0, 0), 1: (0,)})
atleast_3d = _at_least(3, {0: (0, 0, 0), 1: (0, 2), 2: (2,)})


@operator(method=False, out=False)
def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Each vector, repeated along the dimensions of all the others."""
    vectors = list(unpacked(tensors))
    if indexing not in (None, "ij", "xy"):
        raise RuntimeError(f"meshgrid: indexing must be 'xy' or 'ij', not {indexing!r}")
    if not vectors or any(vector.ndim > 1 for vector in vectors):
        raise RuntimeError("meshgrid expects a non-empty list of 0-d or 1-d tensors")
    if len({(vector.dtype, vector.device) for vector in vectors}) > 1:
        raise RuntimeError("meshgrid expects all tensors to have the same dtype and device")
    dims = list(range(len(vectors)))
    if indexing == "xy":
        dims[:2] = reversed(dims[:2])
    shape = [vectors[dim].numel() for dim in dims]
    return tuple(
        vector.view([-1 if other == dim else 1 for other in range(len(dims))]).expand(shape)
        for dim, vector in zip(dims, vectors)
    )
