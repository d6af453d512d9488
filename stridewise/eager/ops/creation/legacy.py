"""The old way to spell a dtype: `Tensor(...)`, `LongTensor(...)`, `x.new(...)` and `x.type()`."""

from __future__ import annotations

import builtins

import numpy as np

from stridewise.eager.capturing.trust import trusted
from stridewise.eager.core import devices, dtypes
from stridewise.eager.core.declare import method, operator
from stridewise.eager.hints import Any, DeviceLike, DType, Size, Tensor
from stridewise.eager.ops.aliasing.subclasses import ALIAS, recast
from stridewise.eager.ops.creation.factories import filled, new_spec
from stridewise.eager.ops.creation.interchange import as_tensor
from stridewise.eager.ops.python.settings import set_default_device

__all__ = [
    "BFloat16Tensor", "BoolTensor", "ByteTensor", "CharTensor", "DoubleTensor", "FloatTensor",
    "HalfTensor", "IntTensor", "LongTensor", "ShortTensor",
]  # fmt: skip


def construct(arguments: tuple[Any, ...], dtype: DType, device: DeviceLike) -> Tensor:
    """Integers and a `Size` are the shape of an uninitialised tensor; anything else is data."""
    first = arguments[0] if len(arguments) == 1 else None
    if first is None or isinstance(first, (int, np.integer, Size)):
        shape = first if isinstance(first, Size) else arguments or (0,)
        return filled(new_spec([*map(_as_size, shape)], dtype, device=device), None)
    if isinstance(first, Tensor):
        if first.dtype is not dtype:
            raise TypeError(f"expected a tensor of {dtype}, but got {first.dtype}; use .to()")
        return ALIAS(first)
    if isinstance(first, (float, complex)):
        raise TypeError(f"data must be a sequence (got {first!r}); use tensor() for a number")
    return as_tensor(first, dtype, device)


def _as_size(size: Any) -> int:
    if not isinstance(size, (int, np.integer)):
        raise TypeError(f"expected sizes or one sequence, but got {builtins.type(size).__name__}")
    return int(size)


@trusted
def _new_tensor(cls: builtins.type[Tensor], *args: Any, device: DeviceLike = None) -> Tensor:
    is_alias = len(args) == 1 and isinstance(args[0], Tensor)
    dtype = args[0].dtype if is_alias else dtypes.get_default_dtype()
    return recast(construct(args, dtype, devices.resolve(device, devices.CPU)), cls)


Tensor.__new__ = staticmethod(_new_tensor)  # type: ignore[assignment, method-assign]


class TensorType(builtins.type):
    """A class such as `FloatTensor`. Calling it makes a plain tensor, which counts as one of it."""

    dtype: DType
    is_cuda = False

    def __call__(cls, *args: Any, device: DeviceLike = None) -> Tensor:
        return construct(args, cls.dtype, devices.resolve(device, devices.CPU))

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor) and instance.dtype is cls.dtype and instance.is_cpu


TYPE_NAMES = {
    dtypes.bool_: "BoolTensor",
    dtypes.uint8: "ByteTensor",
    dtypes.int8: "CharTensor",
    dtypes.int16: "ShortTensor",
    dtypes.int32: "IntTensor",
    dtypes.int64: "LongTensor",
    dtypes.float16: "HalfTensor",
    dtypes.bfloat16: "BFloat16Tensor",
    dtypes.float32: "FloatTensor",
    dtypes.float64: "DoubleTensor",
    dtypes.complex64: "ComplexFloatTensor",
    dtypes.complex128: "ComplexDoubleTensor",
    **{dtype: f"UInt{8 * dtype.itemsize}Tensor" for dtype in dtypes.WIDE_UNSIGNED},
    **{dtype: f"{dtype.name.capitalize()}Tensor" for dtype in dtypes.FLOAT8},
}


def _tensor_type(dtype: DType) -> TensorType:
    return TensorType(TYPE_NAMES[dtype], (), {"dtype": dtype, "__module__": "stridewise"})


BoolTensor = _tensor_type(dtypes.bool_)
ByteTensor, CharTensor, ShortTensor, IntTensor, LongTensor = map(_tensor_type, dtypes.INTEGERS)
HalfTensor, BFloat16Tensor = map(_tensor_type, dtypes.HALVES)
FloatTensor, DoubleTensor = map(_tensor_type, (dtypes.float32, dtypes.float64))


def _dtype_named(name: str) -> DType:
    for dtype, known in TYPE_NAMES.items():
        if name in (f"torch.{known}", f"stridewise.{known}"):
            return dtype
    raise ValueError(f"invalid type: {name!r}")


@operator(method=False, out=False, verbatim=True)
def set_default_tensor_type(t: Any, /) -> None:
    """Choose the default dtype and device at once, by a class such as `FloatTensor` or its name."""
    if not isinstance(t, (str, TensorType)):
        raise TypeError(f"expected a tensor type such as FloatTensor, or its name, not {t!r}")
    model = type(construct((), dtypes.float32, devices.CPU), t)
    dtypes.set_default_dtype(model.dtype)
    set_default_device(None if model.is_cpu else model.device)


@method
def new(input: Tensor, *args: Any, device: DeviceLike = None) -> Tensor:
    """`Tensor(...)`, with this tensor's dtype and device."""
    return construct(args, input.dtype, devices.resolve(device, input.device))


@method
def type(input: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """Convert to a dtype, a class such as `LongTensor`, or its name. With none, give the name."""
    if dtype is None:
        # Programs compare this with literals, so it is PyTorch's spelling.
        place = "" if input.is_cpu else f"{input.device.type}."
        return f"torch.{place}{TYPE_NAMES[input.dtype]}"
    if isinstance(dtype, DType):
        return input.to(dtype)
    if dtype is Tensor:
        return input.to(devices.CPU, dtypes.get_default_dtype())
    if isinstance(dtype, str) and ".cuda." in dtype:
        device = input.device if input.is_cuda else "cuda"
        return input.to(device, _dtype_named(dtype.replace(".cuda.", ".")))
    if not isinstance(dtype, (str, TensorType)):
        raise TypeError(f"dtype must be a type, str, or dtype object, not {dtype!r}")
    return input.to(devices.CPU, _dtype_named(dtype) if isinstance(dtype, str) else dtype.dtype)
