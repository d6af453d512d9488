"""GPU memory that another library can reach too, through DLPack or the CUDA array interface."""

from __future__ import annotations

import weakref
from typing import Any

from stridewise.eager.capturing.reasons import needs_memory
from stridewise.eager.core import dtypes
from stridewise.eager.core.devices import Device
from stridewise.eager.core.spec import make_spec
from stridewise.eager.core.storage import Storage
from stridewise.eager.core.tensor import Tensor, wrap
from stridewise.eager.core.transforms import plain
from stridewise.eager.cuda import runtime
from stridewise.eager.runtime import capsules
from stridewise.eager.runtime.memory import Array, flat_bytes, packed_on_gpu

DLPACK_TYPE = 2  # The protocol's number for CUDA.


class Loan:
    """Keeps memory alive for as long as a borrower has it."""

    def __init__(self, memory: Array) -> None:
        self.memory = memory


class SharedMemory:
    """Tracks who else can reach a storage, so that sharing that has ended costs nothing."""

    def __init__(self, for_good: bool = False, read_only: bool = False) -> None:
        self.for_good, self.read_only = for_good, read_only
        self.loans: weakref.WeakSet[Loan] = weakref.WeakSet()

    def is_live(self) -> bool:
        return self.for_good or bool(self.loans)


def tensor_over(array: Array) -> Tensor:
    """A tensor on the memory of a CuPy array, or on a copy if no tensor could have its strides."""
    if not _has_valid_strides(array):
        with array.device:
            array = array.copy()
    dtype, device = dtypes.from_numpy(array.dtype), Device("cuda", array.device.id)
    spec = make_spec(array.shape, dtype, device, [abs(s) // dtype.itemsize for s in array.strides])
    nbytes = spec.span * dtype.itemsize
    return wrap(Storage(type(array)((nbytes,), "uint8", array.data), nbytes, device), spec)


def borrow(array: Array, read_only: bool = False) -> Tensor:
    """A tensor over memory that its owner may change at any time."""
    if not (read_only or _has_valid_strides(array)):
        raise ValueError("the array has a negative or unaligned stride; copy() it first")
    tensor = tensor_over(array)
    tensor._storage.sharing = SharedMemory(for_good=True, read_only=read_only)
    return tensor


def from_interface(source: Any) -> Tensor:
    """A tensor over the memory of an object that has `__cuda_array_interface__`."""
    cupy = runtime.library()
    if isinstance(source, cupy.ndarray):
        return borrow(source)
    address, read_only = source.__cuda_array_interface__["data"]
    # With another GPU current, CuPy would make a copy there. An empty array has no address.
    index = cupy.cuda.UnownedMemory(address, 0, source).device_id if address else None
    with cupy.cuda.Device(index):
        return borrow(cupy.asarray(source), read_only)


def from_dlpack(source: Any) -> Tensor:
    return borrow(runtime.library().from_dlpack(source))


def to_dlpack(
    tensor: Tensor, dl_device: tuple[int, int] | None, copy: bool | None, **options: Any
) -> Any:
    """A capsule, ready for the consumer's stream."""
    reason = needs_memory("DLPack")
    tensor = plain(tensor, reason)
    with runtime.library().cuda.Device(tensor._spec.device.index):
        if dl_device != capsules.HOST_DEVICE and not copy:
            return _lent(tensor, reason).__dlpack__(dl_device=dl_device, **options)
        tensor._storage.settle(reason)
        array = tensor._raw_array()
        if dl_device == capsules.HOST_DEVICE:
            return packed_on_gpu(array).__dlpack__(dl_device=dl_device, copy=copy, **options)
        # CuPy itself copies only to the host.
        return capsules.marked_as_copy(array.copy().__dlpack__(dl_device=dl_device, **options))


def interface(tensor: Tensor) -> dict[str, Any]:
    """The protocol does not tell when its consumer is done, so the memory stays shared."""
    sharing = _share(tensor, needs_memory("__cuda_array_interface__"))
    sharing.for_good, array = True, tensor._raw_array()
    with array.device:  # It names the current GPU's stream.
        described = dict(array.__cuda_array_interface__)
    return described | {"data": (described["data"][0], sharing.read_only)}


def _lent(tensor: Tensor, reason: str) -> Array:
    """The tensor's array. Its storage is shared for as long as anyone holds that."""
    cupy, sharing = runtime.library(), _share(tensor, reason)
    if sharing.read_only:
        raise BufferError("this tensor shares the memory of a read-only array; clone() it first")
    array, loan = tensor._raw_array(), Loan(tensor._storage.memory)
    if not array.size:
        return array
    sharing.loans.add(loan)
    whole = flat_bytes(loan.memory).data
    lent = cupy.cuda.UnownedMemory(whole.ptr, loan.memory.nbytes, loan, whole.device_id)
    start = cupy.cuda.MemoryPointer(lent, array.data.ptr - whole.ptr)
    return cupy.ndarray(array.shape, array.dtype, start, array.strides)


def _share(tensor: Tensor, reason: str) -> SharedMemory:
    storage = tensor._storage
    storage.settle_readers(reason)
    storage.settle(reason)
    if not isinstance(storage.sharing, SharedMemory):
        read_only = storage.sharing is not None and storage.sharing.read_only
        storage.sharing = SharedMemory(read_only=read_only)
    return storage.sharing


def _has_valid_strides(array: Array) -> bool:
    steps = [stride for size, stride in zip(array.shape, array.strides) if size > 1]
    return all(step >= 0 and step % array.itemsize == 0 for step in steps)
