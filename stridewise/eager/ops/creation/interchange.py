"""Tensors from Python data and NumPy arrays, and back."""

from __future__ import annotations

import numpy as np

from stridewise.eager.autograd.history import is_tracked
from stridewise.eager.capturing.reasons import needs_memory
from stridewise.eager.capturing.trust import never_trusted, trusted_test
from stridewise.eager.core import devices, dtypes
from stridewise.eager.core.declare import attribute, method, operator
from stridewise.eager.core.spec import make_spec
from stridewise.eager.core.state import local
from stridewise.eager.core.storage import Storage
from stridewise.eager.core.tensor import own
from stridewise.eager.core.transforms import lifted, plain
from stridewise.eager.cuda import interchange as gpu
from stridewise.eager.hints import Any, Device, DeviceLike, DType, Layout, MemoryFormat, Tensor
from stridewise.eager.ops.creation import nested
from stridewise.eager.runtime import capsules, dlpack, mappings, sharing
from stridewise.eager.runtime.backends import HOST
from stridewise.eager.runtime.memory import Array

# These take data, not operands: a NumPy scalar has a dtype to give, and nothing is overridden.
converter = operator(method=False, out=False, verbatim=True)
converting_method = operator(function=False, out=False, verbatim=True)


def _copy_of(array: Array, dtype: DType) -> Tensor:
    """A tensor with an array's values, and its dimensions in the same order in memory."""
    spec = make_spec(array.shape, dtype)
    if not array.flags.c_contiguous:
        steps = [abs(stride) // array.itemsize for stride in array.strides]
        spec = spec.restrided(spec.shape, steps).in_format(MemoryFormat.preserve_format)
    copy = HOST.allocate(spec)
    quietly = local.state.quietly
    quietly(np.copyto, copy, quietly(dtypes.castable, array, dtype), "unsafe")
    return own(copy, spec)


def _resolved(dtype: DType | None) -> DType | None:
    return None if dtype is None else dtypes.resolve(dtype, dtypes.float32)


def _target(device: DeviceLike, source: Tensor) -> Device:
    return devices.resolve(device, local.state.default_device or source.device)


def _adopted(data: Any, dtype: DType | None) -> Any:
    """A storage or another library's GPU array as a tensor over it; anything else as it is."""
    if isinstance(data, Storage):
        return sharing.elements_of(data, dtypes.resolve(dtype, dtypes.uint8))
    is_foreign = not isinstance(data, Tensor) and hasattr(data, "__cuda_array_interface__")
    return gpu.from_interface(data) if is_foreign else data


@converter
def tensor(
    data: Any,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A copy of numbers, nested sequences, an array or a tensor."""
    data, dtype = _adopted(data, dtype), _resolved(dtype)
    if isinstance(data, Tensor):
        values = data._alias(data._spec, data._offset) if lifted(data) is None else data.detach()
        result = values.to(_target(device, data), dtype, copy=True)
    else:
        if isinstance(data, np.ndarray):
            result = _copy_of(nested.numeric(np.asarray(data)), dtype or nested.dtype_of(data))
        else:
            result = _copy_of(*nested.read(data, dtype))
        if (target := devices.resolve(device)) is not devices.CPU:
            result = result.to(target)
        elif local.state.level is not None:
            result = result.clone()  # Made by a primitive, it is the transform's to write to.
    return result.requires_grad_() if requires_grad else result


@converter
def as_tensor(data: Any, dtype: DType | None = None, device: DeviceLike = None) -> Tensor:
    """A tensor of the data that shares its memory and history where it can."""
    data = _adopted(data, dtype)
    if isinstance(data, np.ndarray) and _resolved(dtype) in (None, dtypes.counterpart(data.dtype)):
        data = sharing.borrow(data)
    if isinstance(data, Tensor):
        return data.to(_target(device, data), dtype)
    return tensor(data, dtype=dtype, device=device)


@converter
def asarray(
    obj: Any,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    copy: bool | None = None,
    requires_grad: bool | None = None,
) -> Tensor:
    """Like `as_tensor`, and for buffers too. `copy` demands a copy, or forbids one."""
    obj = _adopted(obj, dtype)
    if isinstance(obj, np.ndarray) and not copy:
        obj = sharing.borrow(obj)
    elif isinstance(obj, (bytes, bytearray, memoryview)):
        obj = frombuffer(obj, dtype=dtype or dtypes.get_default_dtype())
    if isinstance(obj, Tensor):
        result = obj.to(_target(device, obj), dtype, copy=bool(copy))
    else:
        result = tensor(obj, dtype=dtype, device=device)
    if copy is False and result is not obj:
        raise ValueError(f"can't alias this {type(obj).__name__}: the conversion needs a copy")
    if requires_grad is None or requires_grad == result.requires_grad:
        return result
    return result.requires_grad_() if requires_grad else result.detach()


@converter
def from_numpy(ndarray: Any) -> Tensor:
    """A tensor that shares the array's memory."""
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"expected np.ndarray (got {type(ndarray).__name__})")
    return sharing.borrow(ndarray)


@converter
def frombuffer(
    buffer: Any, *, dtype: DType, count: int = -1, offset: int = 0, requires_grad: bool = False
) -> Tensor:
    """A vector that shares the memory of a Python buffer. The offset counts bytes."""
    array = np.frombuffer(buffer, dtypes.resolve(dtype, dtype).numpy, count, offset)
    return sharing.borrow(array).requires_grad_(requires_grad)


@converter
@never_trusted
def from_file(
    filename: Any,
    shared: bool | None = None,
    size: int | None = 0,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: DeviceLike = None,
    pin_memory: bool = False,
    requires_grad: bool = False,
) -> Tensor:
    """A vector that maps a file's first `size` elements. Writes reach the file only if `shared`."""
    if devices.resolve(device, devices.CPU) is not devices.CPU:
        raise RuntimeError(f"a file can only be mapped on the CPU, not on {device}")
    dtype = dtypes.resolve(dtype, dtypes.get_default_dtype())
    storage = mappings.of_file(filename, bool(shared), (size or 0) * dtype.itemsize)
    return sharing.elements_of(storage, dtype).requires_grad_(requires_grad)


@converter
@trusted_test
def is_tensor(obj: Any) -> bool:
    return isinstance(obj, Tensor)


@converting_method
def new_tensor(
    input: Tensor,
    data: Any,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A copy of the data, by default with this tensor's dtype and device."""
    dtype, device = dtype or input.dtype, devices.resolve(device, input.device)
    return tensor(data, dtype=dtype, device=device, requires_grad=requires_grad)


@method
def numpy(input: Tensor, *, force: bool = False) -> Any:
    """An array that shares the tensor's memory."""
    if is_tracked(input) and not force:
        raise RuntimeError(
            "Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy() instead."
        )
    if input.device is not devices.CPU:
        if not force:
            raise TypeError(f"can't convert a tensor on {input.device} to NumPy; use .cpu() first")
        input = input.detach().cpu()
    reason = needs_memory("numpy()")
    return sharing.lend(plain(input, reason), reason)


@converting_method
def __array__(input: Tensor, dtype: Any = None, copy: bool | None = None) -> Any:
    return np.array(numpy(input), dtype, copy=copy)


@converting_method
def __array_wrap__(input: Tensor, array: Any, context: Any = None, scalar: bool = False) -> Tensor:
    """Makes a NumPy function of a tensor, such as `np.sin(x)`, give a tensor."""
    return sharing.borrow(np.asarray(array))


@converter
def from_dlpack(ext_tensor: Any, *, device: DeviceLike = None, copy: bool | None = None) -> Tensor:
    """A tensor that shares the memory of another library's array, or of a DLPack capsule."""
    shared = dlpack.consume(ext_tensor)
    return asarray(shared, device=devices.resolve(device, shared.device), copy=copy)


@converter
def to_dlpack(tensor: Tensor) -> Any:
    """A DLPack capsule that shares the tensor's memory. It can be consumed once."""
    return __dlpack__(tensor.detach())


@converting_method
def __dlpack__(
    input: Tensor,
    *,
    stream: Any = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    if input.requires_grad:
        raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
    if input.is_cuda:
        return gpu.to_dlpack(
            input, stream=stream, max_version=max_version, dl_device=dl_device, copy=copy
        )
    if stream not in (None, -1) or dl_device not in (None, capsules.HOST_DEVICE):
        raise BufferError("a tensor can be exported only to the CPU, which has no streams")
    __dlpack_device__(input)
    return dlpack.export(plain(input, needs_memory("DLPack")), max_version, bool(copy))


@converting_method
def __dlpack_device__(input: Tensor) -> tuple[int, int]:
    if input.is_cuda:
        return gpu.DLPACK_TYPE, input.get_device()
    if not input.is_cpu:
        raise BufferError(f"can't export a tensor on {input.device}; use .cpu() first")
    return capsules.HOST_DEVICE


@attribute
def __cuda_array_interface__(input: Tensor) -> dict[str, Any]:
    """Lets CuPy, Numba and others use a CUDA tensor's memory."""
    if not input.is_cuda:
        raise AttributeError(f"a tensor on {input.device} has no __cuda_array_interface__")
    if input.requires_grad:
        raise RuntimeError("Can't export tensors that require gradient, use tensor.detach()")
    if input.dtype is dtypes.bfloat16:
        raise TypeError("__cuda_array_interface__ has no bfloat16; use DLPack")
    return gpu.interface(input)
