"""New tensors of a given shape."""

from __future__ import annotations

from stridewise.eager import upcalls
from stridewise.eager.core import devices, dtypes
from stridewise.eager.core.declare import function, method, operator
from stridewise.eager.core.dtypes import NUMBER_KINDS
from stridewise.eager.core.layout import dense_strides, integers
from stridewise.eager.core.primitive import Primitive, specs_of
from stridewise.eager.core.spec import Spec, common_dtype, make_spec
from stridewise.eager.hints import (
    Any,
    DeviceLike,
    DType,
    Layout,
    MemoryFormat,
    Number,
    Sequence,
    Tensor,
)
from stridewise.eager.runtime.backends import HOST


def source(name: str, schema: str, **parts: Any) -> Primitive:
    """A primitive that makes a tensor out of nothing but numbers. `like` is the result's spec."""
    return Primitive(name, schema, rule=lambda *numbers, like: like, batching="like", **parts)


def _full_kernel(xp: Any, value: Number, *, like: Spec) -> Any:
    array = HOST.allocate(like)
    array.fill(dtypes.cast_number(value, like.dtype))
    return array


EMPTY = source("empty", "", kernel=lambda xp, like: HOST.allocate(like), lowers_to="constant")
FULL = source("full", "value", kernel=_full_kernel, lowers_to="constant")
IOTA = source(
    "iota",
    "",
    kernel=lambda xp, like: xp.arange(like.numel, dtype="int64"),
    bounds=lambda like: (0, like.numel - 1),
    lowers_to="iota",
)
upcalls.zeros = lambda spec: FULL(0, like=spec)


def new_spec(
    shape: Sequence[int],
    default: DType,
    model: Tensor | None = None,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    layout: Layout | None = None,
    pin_memory: bool = False,
    memory_format: MemoryFormat = MemoryFormat.contiguous_format,
) -> Spec:
    """Interpret the options that every factory takes. `model` gives the default device."""
    if layout not in (None, Layout.strided):
        raise NotImplementedError(f"only zeros() and empty() can make the layout {layout}")
    device = devices.resolve(device, None if model is None else model.device)
    spec = make_spec(shape, dtypes.resolve(dtype, default), device)
    if memory_format is MemoryFormat.contiguous_format:
        return spec
    ordered = model._spec if model is not None and model.shape == spec.shape else spec
    return spec.restrided(shape, ordered.strides_in(memory_format))


def refuse_absurd_size(spec: Spec) -> None:
    """Fail as allocating would, before the smaller steps on the way to it take memory."""
    EMPTY.infer((), {"like": spec})


def requested_shape(sizes: Sequence[Any], size: Sequence[int] | None) -> tuple[int, ...]:
    """Read a shape that was passed as separate integers, as a sequence, or by name."""
    if bool(sizes) == (size is not None):
        raise TypeError("expected one size: integers, or a sequence of them")
    return integers(sizes or (size,))


def like_spec(model: Tensor, **options: Any) -> Spec:
    options.setdefault("memory_format", MemoryFormat.preserve_format)
    return new_spec(model._spec.shape, model.dtype, model, **options)


def filled(spec: Spec, value: Number | Tensor | None, requires_grad: bool = False) -> Tensor:
    """A tensor that holds one value, or nothing in particular for None."""
    tensor: Tensor
    if isinstance(value, Tensor):
        tensor = EMPTY(like=spec).fill_(value.detach())
    elif value is None:
        tensor = EMPTY(like=spec)
    elif not isinstance(value, (int, float, complex)):
        raise TypeError(f"a tensor is filled with a number, not {type(value).__name__}")
    else:
        dtypes.check_fits(value, spec.dtype)
        tensor = FULL(value, like=spec)
    return tensor.requires_grad_() if requires_grad else tensor


def _declare_constant_factories(name: str, value: int | None) -> None:
    """`zeros`, `zeros_like` and `new_zeros`, and their counterparts."""

    @operator(name=name, method=False)
    def make(*sizes: Any, size: Any = None, requires_grad: bool = False, **options: Any) -> Tensor:
        shape = requested_shape(sizes, size)
        if options and not value and options.get("layout") not in (None, Layout.strided):
            layout = options.pop("layout")
            return make(0, **options)._new_sparse_zeros(shape, layout).requires_grad_(requires_grad)
        return filled(new_spec(shape, dtypes.get_default_dtype(), **options), value, requires_grad)

    @operator(name=f"{name}_like", method=False)
    def make_like(input: Tensor, *, requires_grad: bool = False, **options: Any) -> Tensor:
        return filled(like_spec(input, **options), value, requires_grad)

    @operator(name=f"new_{name}", function=False, out=False)
    def make_new(
        input: Tensor, *sizes: Any, size: Any = None, requires_grad: bool = False, **options: Any
    ) -> Tensor:
        shape = requested_shape(sizes, size)
        return filled(new_spec(shape, input.dtype, input, **options), value, requires_grad)


_declare_constant_factories("empty", None)
_declare_constant_factories("zeros", 0)
_declare_constant_factories("ones", 1)


@function
def full(
    size: Sequence[int], fill_value: Number | Tensor, *, requires_grad: bool = False, **options: Any
) -> Tensor:
    if not (isinstance(size, Sequence) and isinstance(fill_value, (Tensor, *NUMBER_KINDS))):
        raise TypeError(f"full() needs a sequence of sizes and a number: {size!r}, {fill_value!r}")
    kind = common_dtype(specs_of((fill_value,))).kind
    spec = new_spec(integers((size,)), dtypes.default_of(kind), **options)
    return filled(spec, fill_value, requires_grad)


@function
def full_like(
    input: Tensor, fill_value: Number | Tensor, *, requires_grad: bool = False, **options: Any
) -> Tensor:
    return filled(like_spec(input, **options), fill_value, requires_grad)


@method
def new_full(
    input: Tensor,
    size: Sequence[int],
    fill_value: Number | Tensor,
    *,
    requires_grad: bool = False,
    **options: Any,
) -> Tensor:
    spec = new_spec(integers((size,)), input.dtype, input, **options)
    return filled(spec, fill_value, requires_grad)


@method
def _new_arange(input: Tensor, count: int) -> Tensor:
    """0, 1, ..., count - 1 as int64, on the same device."""
    return IOTA(like=input._spec.new((count,), dtypes.int64))


def _empty_as(spec: Spec, stride: Sequence[int], requires_grad: bool) -> Tensor:
    strides = integers((stride,))
    if len(strides) != spec.ndim or min(strides, default=0) < 0:
        raise RuntimeError(f"strides {list(strides)} are invalid for shape {list(spec.shape)}")
    spec = spec.restrided(spec.shape, strides)
    # A primitive's result has no gaps, so the strides are laid over a vector.
    return EMPTY(like=spec.new((spec.span,)))._alias(spec, 0).requires_grad_(requires_grad)


@function
def empty_strided(
    size: Sequence[int], stride: Sequence[int], *, requires_grad: bool = False, **options: Any
) -> Tensor:
    spec = new_spec(integers((size,)), dtypes.get_default_dtype(), **options)
    return _empty_as(spec, stride, requires_grad)


@method
def new_empty_strided(
    input: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    *,
    requires_grad: bool = False,
    **options: Any,
) -> Tensor:
    spec = new_spec(integers((size,)), input.dtype, input, **options)
    return _empty_as(spec, stride, requires_grad)


@function
def empty_permuted(size: Sequence[int], physical_layout: Sequence[int], **options: Any) -> Tensor:
    """An uninitialised tensor whose dimensions lie in the given order, outermost first."""
    if sorted(physical_layout) != list(range(len(size))):
        raise RuntimeError(f"{list(physical_layout)} does not order {len(size)} dimensions")
    return empty_strided(size, dense_strides(tuple(size), reversed(physical_layout)), **options)


@function
def scalar_tensor(s: Number, *, requires_grad: bool = False, **options: Any) -> Tensor:
    return filled(new_spec((), dtypes.get_default_dtype(), **options), s, requires_grad)
