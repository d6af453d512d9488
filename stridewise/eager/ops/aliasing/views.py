"""Views: new metadata on the same storage, made in constant time."""

from __future__ import annotations

import functools
import math

from stridewise.eager.autograd.history import gradient_edge, is_tracked, note_view, set_producer
from stridewise.eager.autograd.modes import is_grad_enabled
from stridewise.eager.autograd.regions import Region, RegionBackward
from stridewise.eager.capturing.effects import note_placement
from stridewise.eager.capturing.symbols import as_index
from stridewise.eager.core import layout
from stridewise.eager.core.declare import attribute, method, operator
from stridewise.eager.core.layout import Shape, Strides, integers, wrap_dim, wrap_dims
from stridewise.eager.core.primitive import CACHED_RULES, View
from stridewise.eager.core.spec import Spec, make_spec
from stridewise.eager.hints import Any, Callable, Dims, DType, MemoryFormat, Sequence, Tensor
from stridewise.eager.runtime import moving


def embed(grad: Tensor, source: Spec, view_of: Callable[[Tensor], Tensor]) -> Tensor:
    """The derivative of taking a part: zeros, with the gradient in that part."""
    whole = grad.new_zeros(source.shape)
    view_of(whole).copy_(grad)
    return whole


def _view_rule(x: Spec, *, shape: Shape) -> tuple[Spec, int]:
    shape = layout.infer_shape(shape, x.numel)
    strides = layout.view_strides(x.shape, x.strides, shape)
    if strides is None:
        raise RuntimeError(
            f"view size is not compatible with input tensor's size and stride: cannot view shape "
            f"{x.shape}, strides {x.strides} as {shape} without a copy; use .reshape() instead"
        )
    return x.restrided(shape, strides), 0


def _permute_rule(x: Spec, *, dims: tuple[int, ...]) -> tuple[Spec, int]:
    return x.restrided([x.shape[dim] for dim in dims], [x.strides[dim] for dim in dims]), 0


def _expand_rule(x: Spec, *, shape: Shape) -> tuple[Spec, int]:
    extra = len(shape) - x.ndim
    if extra < 0:
        raise RuntimeError(f"cannot expand shape {list(x.shape)} to fewer dimensions {list(shape)}")
    sizes, strides = list(shape), [0] * len(shape)
    for dim in reversed(range(len(shape) if x.ndim else 0)):
        if dim >= extra:
            size, stride = x.shape[dim - extra], x.strides[dim - extra]
            sizes[dim] = size if shape[dim] == -1 else shape[dim]
        else:
            size, stride = 1, sizes[dim + 1] * strides[dim + 1]
        if size not in (1, sizes[dim]):
            raise RuntimeError(
                f"The expanded size of the tensor ({sizes[dim]}) must match the existing size "
                f"({size}) at non-singleton dimension {dim}: {list(x.shape)} to {list(shape)}"
            )
        strides[dim] = stride if size == sizes[dim] else 0
    return x.restrided(sizes, strides), 0


def _slice_rule(x: Spec, *, dim: int, start: int, length: int, step: int) -> tuple[Spec, int]:
    return _narrowed(x, dim, length, step), start * x.strides[dim]


def _select_rule(x: Spec, *, dim: int, index: int) -> tuple[Spec, int]:
    return _without(x, (dim,)), index * x.strides[dim]


def _unsqueeze_rule(x: Spec, *, dim: int) -> tuple[Spec, int]:
    shape, strides = list(x.shape), list(x.strides)
    strides.insert(dim, shape[dim] * strides[dim] if dim < x.ndim else 1)
    shape.insert(dim, 1)
    return x.restrided(shape, strides), 0


def _diagonal_rule(x: Spec, *, offset: int, dim1: int, dim2: int) -> tuple[Spec, int]:
    rows, columns = max(-offset, 0), max(offset, 0)
    length = max(0, min(x.shape[dim1] - rows, x.shape[dim2] - columns))
    rest, step = _without(x, (dim1, dim2)), x.strides[dim1] + x.strides[dim2]
    start = rows * x.strides[dim1] + columns * x.strides[dim2] if length else 0
    return x.restrided((*rest.shape, length), (*rest.strides, step)), start


def _unfold_rule(x: Spec, *, dim: int, size: int, step: int) -> tuple[Spec, int]:
    shape, strides = list(x.shape), list(x.strides)
    length, stride = (shape[dim], strides[dim]) if x.ndim else (1, 1)
    if not 0 <= size <= length or step <= 0:
        raise RuntimeError(f"cannot take windows of size {size} and step {step} from {length}")
    if x.ndim:
        shape[dim], strides[dim] = (length - size) // step + 1, stride * step
    return x.restrided((*shape, size), (*strides, stride)), 0


def _unfold_derivative(grad: Tensor, x_spec: Spec, dim: int, size: int, step: int) -> Tensor:
    whole = grad.new_zeros(x_spec.shape)
    return Region(whole, UNFOLD(whole, dim=dim, size=size, step=step)).spread(grad)


# A loop over positions misses the cache of rules each time, but only the offset differs.
@functools.lru_cache(CACHED_RULES)
def _narrowed(x: Spec, dim: int, length: int, step: int) -> Spec:
    shape, strides = list(x.shape), list(x.strides)
    shape[dim], strides[dim] = length, strides[dim] * step
    return x.restrided(shape, strides)


@functools.lru_cache(CACHED_RULES)
def _without(x: Spec, dims: tuple[int, ...]) -> Spec:
    kept = [dim for dim in range(x.ndim) if dim not in dims]
    return _permute_rule(x, dims=tuple(kept))[0]


def _reshaped_back(grad: Tensor, x_spec: Spec) -> Tensor:
    return grad.reshape(x_spec.shape)


VIEW = View("view", rule=_view_rule, derivative=_reshaped_back)
UNSQUEEZE = View("unsqueeze", rule=_unsqueeze_rule, derivative=_reshaped_back)
SQUEEZE = View("squeeze", rule=lambda x, dims: (_without(x, dims), 0), derivative=_reshaped_back)
EXPAND = View("expand", rule=_expand_rule, derivative=lambda grad: grad)
UNFOLD = View("unfold", rule=_unfold_rule, derivative=_unfold_derivative)
PERMUTE = View(
    "permute",
    rule=_permute_rule,
    derivative=lambda grad, dims: grad.permute([*map(dims.index, range(len(dims)))]),
)
SLICE: View = View(
    "slice",
    rule=_slice_rule,
    derivative=lambda grad, x_spec, dim, start, length, step: embed(
        grad, x_spec, lambda x: SLICE(x, dim=dim, start=start, length=length, step=step)
    ),
)
SELECT = View(
    "select",
    rule=_select_rule,
    derivative=lambda grad, x_spec, dim, index: embed(grad, x_spec, lambda x: x.select(dim, index)),
)
DIAGONAL = View(
    "diagonal",
    rule=_diagonal_rule,
    derivative=lambda grad, x_spec, offset, dim1, dim2: embed(
        grad, x_spec, lambda x: x.diagonal(offset, dim1, dim2)
    ),
)


def restride(input: Tensor, spec: Spec, offset: int) -> Tensor:
    """Any view of the storage at all. It is differentiable if it holds the same real numbers."""
    view = input._alias(spec, offset)
    view._base = input if input._base is None else input._base
    note_view(view, input)
    is_followed = is_tracked(input) and spec.dtype.to_real() is input.dtype.to_real()
    if is_followed and is_grad_enabled() and (edge := gradient_edge(input)):
        set_producer(view, (RegionBackward([edge], Region(input, view)), 0))
    return view


@operator(out=False)
def as_strided(
    input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    """A view with any shape and strides that stay inside the storage."""
    shape: Shape = integers((size,))
    strides: Strides = integers((stride,))
    note_placement(input)
    offset = input._offset if storage_offset is None else as_index(storage_offset)
    if len(shape) != len(strides):
        raise RuntimeError(f"mismatch in length of strides {list(strides)} and shape {list(shape)}")
    if min((offset, *strides)) < 0:
        raise RuntimeError(f"as_strided: negative strides or offset: {list(strides)}, {offset}")
    spec = input._spec.restrided(shape, strides)
    if spec.numel and (offset + spec.span) * input.element_size() > input._storage.nbytes():
        raise RuntimeError(
            f"sizes {list(shape)}, strides {list(strides)} and storage offset {offset} are out of "
            f"bounds for a storage of {input._storage.nbytes()} bytes"
        )
    return restride(input, spec, offset)


def _view_as_dtype(input: Tensor, dtype: DType) -> Tensor:
    old, new = input.element_size(), dtype.itemsize
    shape, strides = list(input.shape), list(input.stride())
    if old != new:
        note_placement(input)
        counts = (shape[-1], *strides[:-1], input._offset) if shape else ()
        if not shape or strides[-1] != 1 or any(count * old % new for count in counts):
            raise RuntimeError(
                f"cannot view {input.dtype.name} of shape {shape}, strides {strides} as "
                f"{dtype.name}: the last dimension must be contiguous and hold whole elements"
            )
        shape[-1] = shape[-1] * old // new
        strides[:-1] = [stride * old // new for stride in strides[:-1]]
    moving.align(input, dtype.to_real().itemsize)
    spec = make_spec(shape, dtype, input.device, strides)
    return input.detach()._alias(spec, input._offset * old // new)


@method
def view(input: Tensor, *shape: Any, dtype: DType | None = None, size: Any = None) -> Tensor:
    """The same elements in another shape, or the same bytes as another dtype. It never copies."""
    if dtype is not None or (shape and isinstance(shape[0], DType)):
        return _view_as_dtype(input, dtype or shape[0])
    if not shape and size is None:
        raise TypeError("view() needs a shape or a dtype")
    return VIEW(input, shape=integers(shape if size is None else (size,)))


@operator(out=False)
def reshape(input: Tensor, *sizes: Any, shape: Sequence[int] | None = None) -> Tensor:
    """A view in another shape if one exists, and otherwise a copy."""
    target, spec = integers(sizes if shape is None else (shape,)), input._spec
    if not spec.is_contiguous:
        target = layout.infer_shape(target, spec.numel)
        if layout.view_strides(spec.shape, spec.strides, target) is None:
            input = input.clone(memory_format=MemoryFormat.contiguous_format)
    return VIEW(input, shape=target)


@operator(out=False)
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    start, end, shape = wrap_dim(start_dim, input.ndim), wrap_dim(end_dim, input.ndim), input.shape
    if start > end:
        raise RuntimeError("flatten() has invalid args: start_dim cannot come after end_dim")
    if start == end and shape:
        return input
    return reshape(input, (*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]))


@operator(out=False)
def permute(input: Tensor, *order: Any, dims: Sequence[int] | None = None) -> Tensor:
    dims = integers(order if dims is None else (dims,))
    if len(dims) != input.ndim:
        raise RuntimeError(f"permute: {list(dims)} does not order {input.ndim} dimensions")
    return PERMUTE(input, dims=wrap_dims(dims, input.ndim))


@operator(out=False, aliases=["swapdims"])
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    rank = input._spec.ndim
    dims, first, second = list(range(rank)), wrap_dim(dim0, rank), wrap_dim(dim1, rank)
    if rank:
        dims[first], dims[second] = second, first
    return PERMUTE(input, dims=tuple(dims))


@operator(out=False)
def t(input: Tensor) -> Tensor:
    if input.ndim > 2:
        raise RuntimeError(f"t() expects a tensor with <= 2 dimensions, but got {input.ndim}D")
    return transpose(input, 0, -1)


@attribute
def T(input: Tensor) -> Tensor:
    return PERMUTE(input, dims=tuple(reversed(range(input.ndim))))


@attribute
def mT(input: Tensor) -> Tensor:
    if input.ndim == 1:
        raise RuntimeError("tensor.mT is only supported on matrices or batches of matrices")
    return transpose(input, -2 if input.ndim else 0, -1)


@method
def expand(input: Tensor, *sizes: Any, size: Sequence[int] | None = None) -> Tensor:
    """Repeat dimensions of size 1 without a copy. A size of -1 stays as it is."""
    return EXPAND(input, shape=integers(sizes if size is None else (size,)))


@operator(out=False)
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    return UNSQUEEZE(input, dim=wrap_dim(dim, input._spec.ndim + 1))


@operator(out=False)
def squeeze(input: Tensor, dim: Dims | None = None, *more: int) -> Tensor:
    shape = input._spec.shape
    dims = range(len(shape)) if dim is None else wrap_dims(integers((dim, *more)), len(shape))
    return SQUEEZE(input, dims=tuple([dim for dim in dims if shape and shape[dim] == 1]))


@operator(out=False)
def select(input: Tensor, dim: int, index: int) -> Tensor:
    if not input._spec.ndim:
        raise IndexError("select() cannot be applied to a 0-dim tensor")
    return select_position(input, wrap_dim(dim, input._spec.ndim), as_index(index))


def select_position(input: Tensor, dim: int, index: int) -> Tensor:
    """`select`, for a dimension that is known to be valid."""
    size = input._spec.shape[dim]
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of bounds for dimension {dim} with size {size}")
    return SELECT(input, dim=dim, index=index + size if index < 0 else index)


@operator(out=False)
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    if not input.ndim:
        raise RuntimeError("narrow() cannot be applied to a 0-dim tensor")
    dim, start, length = wrap_dim(dim, input.ndim), as_index(start), as_index(length)
    size = input._spec.shape[dim]
    if not -size <= start <= size:
        raise IndexError(f"start {start} is out of range for a dimension of size {size}")
    start += size if start < 0 else 0
    if not 0 <= length <= size - start:
        raise RuntimeError(f"start ({start}) + length ({length}) exceeds dimension size ({size})")
    return SLICE(input, dim=dim, start=start, length=length, step=1)


@operator(out=False)
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    dim1, dim2 = wrap_dims((dim1, dim2), input.ndim)
    return DIAGONAL(input, offset=as_index(offset), dim1=dim1, dim2=dim2)


@method
def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """Sliding windows along a dimension, as a new last dimension."""
    dim = wrap_dim(dimension, input.ndim)
    return UNFOLD(input, dim=dim, size=as_index(size), step=as_index(step))
