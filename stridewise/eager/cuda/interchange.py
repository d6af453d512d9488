"""GPU memory that another library can reach too, through DLPack or the CUDA array interface."""

from __future__ import annotations

import weakref
from typing import Any

from stridewise.eager import dtypes
from stridewise.eager.cuda import runtime
from stridewise.eager.devices import Device
from stridewise.eager.memory import Array, flat_bytes
from stridewise.eager.spec import make_spec
from stridewise.eager.storage import Storage
from stridewise.eager.tensor import Tensor, wrap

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
    array = array if _has_valid_strides(array) else array.copy()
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
    return borrow(cupy.asarray(source), read_only=source.__cuda_array_interface__["data"][1])


def from_dlpack(source: Any) -> Tensor:
    return borrow(runtime.library().from_dlpack(source))


def to_dlpack(tensor: Tensor, **options: Any) -> Any:
    """A capsule, ready for the consumer's stream."""
    cupy, spec = runtime.library(), tensor._spec
    sharing, loan = _share(tensor, "DLPack needs a tensor's memory"), Loan(tensor._storage.memory)
    if sharing.read_only:
        raise BufferError("this tensor shares the memory of a read-only array; clone() it first")
    sharing.loans.add(loan)
    with cupy.cuda.Device(spec.device.index):
        array = tensor._raw_array()
        if spec.numel:
            whole = flat_bytes(loan.memory).data
            lent = cupy.cuda.UnownedMemory(whole.ptr, loan.memory.nbytes, loan, whole.device_id)
            start = cupy.cuda.MemoryPointer(lent, array.data.ptr - whole.ptr)
            array = cupy.ndarray(spec.shape, array.dtype, start, array.strides)
        return array.__dlpack__(**options)


def interface(tensor: Tensor) -> dict[str, Any]:
    """The protocol does not tell when its consumer is done, so the memory stays shared."""
    _share(tensor, "__cuda_array_interface__ needs a tensor's memory").for_good = True
    return dict(tensor._raw_array().__cuda_array_interface__)


def _share(tensor: Tensor, reason: str) -> SharedMemory:
    storage = tensor._storage
    storage.settle_readers(reason)
    storage.settle(reason)
    if not isinstance(storage.sharing, SharedMemory):
        storage.sharing = SharedMemory()
    return storage.sharing


def _has_valid_strides(array: Array) -> bool:
    steps = [stride for size, stride in zip(array.shape, array.strides) if size > 1]
    return all(step >= 0 and step % array.itemsize == 0 for step in steps)
