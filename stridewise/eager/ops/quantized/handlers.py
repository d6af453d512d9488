"""The operators that take quantized tensors. Every other one raises."""

from __future__ import annotations

from stridewise.eager.core import dtypes
from stridewise.eager.core.layout import suggested_format
from stridewise.eager.core.wrappers import Operator
from stridewise.eager.hints import Any, DType, MemoryFormat, Sequence, Tensor
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.python import printing
from stridewise.eager.ops.quantized.grids import Grid
from stridewise.eager.ops.quantized.tensor import QuantizedTensor, unsupported

handles = QuantizedTensor._handles


def _subject(func: Operator, input: Any) -> QuantizedTensor:
    """The first operand, since it may be another that is quantized."""
    if not isinstance(input, QuantizedTensor):
        raise unsupported(f"{func.__name__} with a plain tensor")
    return input


def _values(operand: Any) -> Any:
    return operand.dequantize() if isinstance(operand, QuantizedTensor) else operand


# Questions.


@handles("int_repr q_scale q_zero_point numel get_device is_floating_point is_complex")
@handles("q_per_channel_scales q_per_channel_zero_points q_per_channel_axis qscheme")
def _ask(func: Operator, input: QuantizedTensor) -> Any:
    return getattr(input, func.__name__)()


@handles("dequantize")
def _dequantize(func: Operator, input: Any) -> Any:
    is_list = isinstance(input, (list, tuple))
    return tuple([each.dequantize() for each in input]) if is_list else input.dequantize()


@handles("eq ne lt le gt ge item is_nonzero __bool__ __int__ __float__")
def _on_values(func: Operator, *args: Any, **kwargs: Any) -> Any:
    return func(*[_values(each) for each in args], **{k: _values(v) for k, v in kwargs.items()})


@handles("equal")
def _equal(func: Operator, input: Tensor, other: Tensor) -> bool:
    if not (isinstance(input, QuantizedTensor) and isinstance(other, QuantizedTensor)):
        return False
    ours, theirs = input._grid, other._grid
    return (
        (input.dtype, ours.scheme, ours.axis) == (other.dtype, theirs.scheme, theirs.axis)
        and ours.scale.equal(theirs.scale)
        and ours.zero_point.equal(theirs.zero_point)
        and input._levels.equal(other._levels)
    )


@handles("__repr__")
def _text(func: Operator, input: QuantizedTensor) -> str:
    scale, zero, axis = grid = input._grid
    notes = [] if input.is_cpu else [f"device='{input.device}'"]
    notes += [f"size={tuple(input.shape)}", f"dtype={input.dtype!r}"]
    notes += [f"quantization_scheme={grid.scheme!r}"]
    if axis is not None:
        notes += [f"scale={scale}", f"zero_point={zero}", f"axis={axis}"]
    elif not input.is_meta:
        notes += [f"scale={scale.item()}", f"zero_point={zero.item()}"]
    return printing.annotated("tensor", input.dequantize(), notes)


@handles("__format__")
def _format(func: Operator, input: QuantizedTensor, format_spec: str) -> str:
    if input.ndim:
        return object.__format__(input, format_spec)
    return format(input.dequantize(), format_spec)


# Copies.


@handles("detach contiguous cpu cuda pin_memory share_memory_")
def _move(func: Operator, input: Any, *args: Any, **kwargs: Any) -> Tensor:
    source = _subject(func, input)
    levels = func(source._levels, *args, **kwargs)
    if levels is source._levels:
        return source
    return QuantizedTensor(levels, source._grid.on(levels.device))


@handles("clone")
def _clone(func: Operator, input: Tensor, *, memory_format: MemoryFormat | None = None) -> Tensor:
    if memory_format in (None, MemoryFormat.preserve_format):
        memory_format = suggested_format(input.shape, input.stride())
    return _move(func, input, memory_format=memory_format)


@handles("to")
def _to(func: Operator, input: Any, *targets: Any, dtype: Any = None, **options: Any) -> Tensor:
    source = _subject(func, input)

    def for_levels(target: Any) -> Any:
        wanted = target.dtype if isinstance(target, Tensor) else target
        if not isinstance(wanted, (DType, type)):
            return target
        if wanted is not source.dtype:
            raise unsupported(f"conversion to {wanted!r}")
        return target._levels if isinstance(target, QuantizedTensor) else source._levels.dtype

    targets = tuple([for_levels(each) for each in targets])
    return _move(func, source, *targets, dtype=for_levels(dtype), **options)


@handles("type")
def _type(func: Operator, input: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    if dtype is None:
        kind = input.dtype.name.replace("quint", "QUInt").replace("qint", "QInt")
        return f"torch.quantized.{kind}Tensor"
    if dtype is not input.dtype:
        raise unsupported(f"conversion to {dtype!r}")
    return input


@handles("requires_grad_")
def _requires_grad(func: Operator, input: QuantizedTensor, requires_grad: bool = True) -> Tensor:
    if requires_grad:
        raise RuntimeError("a quantized tensor cannot require gradients")
    return input


# Views, and other ways to pick elements.


@handles("t transpose swapaxes permute movedim expand broadcast_to diagonal unfold")
@handles("as_strided flip repeat index_select masked_select")
def _rearrange_on_one_grid(func: Operator, input: Any, *args: Any, **kwargs: Any) -> Any:
    _subject(func, input)._per_tensor(func.__name__)
    return _rearrange(func, input, *args, **kwargs)


@handles("view")
def _view(func: Operator, input: Any, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(each, DType) for each in (*args, *kwargs.values())):
        raise unsupported("a view as another dtype")
    shape = func(_subject(func, input)._levels, *args, **kwargs).shape
    return input.reshape(shape)


@handles("__iter__")
def _iterate(func: Operator, input: QuantizedTensor) -> Any:
    if not input.ndim:
        raise TypeError("iteration over a 0-d tensor")
    return iter(input.unbind())


@handles("__getitem__ select narrow squeeze unsqueeze reshape flatten unflatten ravel")
@handles("split split_with_sizes tensor_split chunk unbind")
def _rearrange(func: Operator, input: Any, *args: Any, **kwargs: Any) -> Any:
    """With a grid for each channel, the same is done to the scale of every element."""
    source, grid = _subject(func, input), input._grid

    def pieces(whole: Tensor) -> Sequence[Tensor]:
        picked = func(whole.expand(source.shape), *args, **kwargs)
        return [picked] if isinstance(picked, Tensor) else picked

    result = func(source._levels, *args, **kwargs)
    levels = [result] if isinstance(result, Tensor) else result
    if grid.axis is None:
        grids = [grid] * len(levels)
    else:
        scale, zero = grid.aligned(source.ndim)
        grids = [_grid_of(*pair) for pair in zip(pieces(scale), pieces(zero))]
    tensors = tuple([QuantizedTensor(*parts) for parts in zip(levels, grids)])
    return tensors[0] if isinstance(result, Tensor) else tensors


def _grid_of(scales: Tensor, zeros: Tensor) -> Grid:
    """From those of every element, which have no stride where they are repeated."""
    varying = [dim for dim in range(scales.ndim) if scales.stride(dim) or zeros.stride(dim)]
    axes = [dim for dim in varying if scales.shape[dim] != 1]
    if len(axes) > 1:
        raise RuntimeError("the result would not have its channels along one dimension")
    if not axes and zeros.is_floating_point():
        raise unsupported("taking one channel with a floating-point zero point")
    shape = [scales.shape[dim] for dim in axes]
    scale, zero = [x.as_strided(shape, [x.stride(dim) for dim in axes]) for x in (scales, zeros)]
    return Grid(scale, zero, axes[0] if axes else None)


@handles("cat stack")
def _join(func: Operator, tensors: Sequence[Any], *args: Any, **kwargs: Any) -> Tensor:
    """The result is on the first one's grid."""
    first = _subject(func, tensors[0])
    for each in tensors:
        _subject(func, each)._per_tensor(func.__name__)
    levels = [_levels_for(first, each, each.shape) for each in tensors]
    return QuantizedTensor(func(levels, *args, **kwargs), first._grid)


# Writes.


def _levels_for(target: QuantizedTensor, value: Any, shape: Sequence[int]) -> Tensor:
    """A number's or a tensor's values, broadcast to `shape`, on the target's grid."""
    if isinstance(value, (int, float)):
        value = target._levels.new_full((), value, dtype=dtypes.float32)
    if not isinstance(value, Tensor):
        raise TypeError(f"cannot write a {type(value).__name__} to a quantized tensor")
    rounded = target._grid.quantize(_values(value).to(target.device).expand(shape), target.dtype)
    if not isinstance(value, QuantizedTensor):
        return rounded
    _require_same_dtype(target, value)
    scale, zero = target._grid.aligned(len(shape))
    own_scale, own_zero = value._grid.aligned(value.ndim)
    # A level of `qint32` would not survive the way through float32.
    return where((scale == own_scale) & (zero == own_zero), value._levels, rounded)


def _require_same_dtype(first: Tensor, other: Tensor) -> None:
    if first.dtype is not other.dtype:
        raise RuntimeError(f"cannot mix tensors of {first.dtype.name} and {other.dtype.name}")


@handles("__setitem__")
def _assign(func: Operator, input: Any, key: Any, value: Any) -> None:
    target = _subject(func, input)[key]
    assert isinstance(target, QuantizedTensor)
    input._levels[key] = _levels_for(target, value, target.shape)


@handles("fill_")
def _fill(func: Operator, input: Any, value: Any) -> Tensor:
    if isinstance(value, Tensor) and value.ndim:
        raise RuntimeError(f"fill_ needs a 0-d value, but got one with {value.ndim} dimensions")
    target = _subject(func, input)
    target._levels.copy_(_levels_for(target, value, target.shape))
    return target


@handles("copy_")
def _copy(func: Operator, input: Any, src: Any, non_blocking: bool = False) -> Tensor:
    """Plain values are rounded to the tensor's grid. A quantized tensor brings its own."""
    target = _subject(func, input)
    if not isinstance(src, QuantizedTensor):
        target._levels.copy_(_levels_for(target, src, target.shape))
        return target
    _require_same_dtype(target, src)
    if target.qscheme() is not src.qscheme():
        raise RuntimeError(f"cannot copy from {src.qscheme().name} to {target.qscheme().name}")
    if src._grid.axis is not None and src.shape != target.shape:
        raise RuntimeError("a tensor that is quantized per channel cannot be broadcast")
    target._levels.copy_(src._levels)
    target._grid = src._grid.on(target.device)
    return target
