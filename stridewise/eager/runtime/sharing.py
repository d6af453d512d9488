"""Memory that NumPy can reach too, and so can change without our knowing."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from stridewise.eager.core import dtypes
from stridewise.eager.core.devices import CPU, Device
from stridewise.eager.core.spec import make_spec
from stridewise.eager.core.storage import Storage
from stridewise.eager.core.tensor import Tensor, wrap
from stridewise.eager.runtime.backends import HOST
from stridewise.eager.runtime.memory import Array, is_on_gpu
from stridewise.eager.runtime.ownership import is_sole_holder


class Window:
    """Shows an array's bytes to NumPy. Every array made from it keeps it, not the owner, alive."""

    def __init__(self, owner: Array, nbytes: int, read_only: bool) -> None:
        self.owner = owner
        self.__array_interface__: dict[str, Any] = {
            "version": 3,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (owner.__array_interface__["data"][0], read_only),
        }


class SharedMemory:
    """Tracks who else can reach a storage, so that sharing that has ended costs nothing."""

    def __init__(self, borrowed: Window | None = None, read_only: bool = False) -> None:
        self.borrowed = borrowed
        self.read_only = read_only
        self.lent: weakref.WeakSet[Window] = weakref.WeakSet()

    def is_live(self) -> bool:
        if self.lent or self.borrowed is None:
            return bool(self.lent)
        holder: object = self.borrowed
        link = "owner"
        while is_sole_holder(holder, link) and type(array := getattr(holder, link)) is np.ndarray:
            if array.base is None:
                return not array.flags.owndata
            holder, link = array, "base"
        return True


def elements_of(storage: Storage, dtype: dtypes.DType = dtypes.uint8) -> Tensor:
    """A whole storage as a vector."""
    return wrap(storage, make_spec((storage.nbytes() // dtype.itemsize,), dtype, storage.device))


def borrow(array: Array, read_only: bool | None = None, device: Device = CPU) -> Tensor:
    """A tensor over an array's memory. By default it is read-only if the array is."""
    if is_on_gpu(array):
        from stridewise.eager.cuda import interchange

        return interchange.borrow(array, bool(read_only))
    if not array.dtype.isnative:
        raise ValueError("the array has a foreign byte order; convert it with astype() first")
    dtype = dtypes.from_numpy(array.dtype)
    strides = [
        step if size > 1 and array.size else abs(step)
        for size, step in zip(array.shape, array.strides)
    ]
    if min(strides, default=0) < 0:
        raise ValueError("the array has a negative stride, which a tensor cannot; copy() it first")
    if any(stride % dtype.itemsize for stride in strides) or not array.flags.aligned:
        raise ValueError("the array's elements are not aligned to their size; copy() it first")
    spec = make_spec(array.shape, dtype, device, [stride // dtype.itemsize for stride in strides])
    nbytes = spec.span * dtype.itemsize
    read_only = not array.flags.writeable if read_only is None else read_only
    window = Window(array, nbytes, read_only)
    storage = Storage(np.asarray(window), nbytes, spec.device)
    storage.sharing = SharedMemory(window, read_only)
    return wrap(storage, spec)


def lend(tensor: Tensor, reason: str) -> Array:
    """An array over a tensor's memory."""
    storage = tensor._storage
    storage.settle_readers(reason)
    tensor._read(reason)
    if not isinstance(storage.sharing, SharedMemory):
        storage.sharing = SharedMemory()
    window = Window(storage.memory, storage.nbytes(), storage.sharing.read_only)
    storage.sharing.lent.add(window)
    storage.expire_dependents()  # Another thread may have added one meanwhile.
    return HOST.view(np.asarray(window), tensor._spec, tensor._offset)
