"""Giving a storage other memory, while all its tensors stay views of one another."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable

import numpy as np

from stridewise.eager.core import dtypes
from stridewise.eager.core.devices import CPU, META, Device
from stridewise.eager.core.spec import make_spec
from stridewise.eager.core.state import TRANSFORM
from stridewise.eager.core.storage import Storage
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.runtime import mappings
from stridewise.eager.runtime.backends import backend_of
from stridewise.eager.runtime.memory import Array
from stridewise.eager.runtime.ownership import is_sole_holder


def new_storage(nbytes: int, device: Device = CPU) -> Storage:
    """Uninitialised bytes."""
    spec = make_spec((nbytes,), dtypes.uint8, device)
    return Storage(None if device is META else backend_of(device).allocate(spec), nbytes, device)


def share(tensor: Tensor) -> None:
    """Move a storage on the CPU to shared memory, unless it is there."""
    if tensor.is_cpu and not mappings.is_shared(tensor._storage):
        from stridewise.eager.runtime import transfer

        move(tensor, transfer.new_shared, "share_memory_() moves a tensor's memory")


def align(tensor: Tensor, alignment: int) -> None:
    """Copy out of a private mapping what it has at an odd address, where kernels are slow."""
    region = tensor._storage.sharing
    is_misaligned = isinstance(region, mappings.Region) and region.start % alignment
    if is_misaligned and not mappings.is_shared(tensor._storage):
        move(tensor, new_storage, "a misaligned part of a file is copied")


def move(tensor: Tensor, new_home: Callable[[int], Storage], reason: str) -> None:
    """Give a tensor's storage the memory of `new_home(its size)`, with the values that fit."""
    if tensor._storage.keys & TRANSFORM:
        raise RuntimeError(f"{reason}, which cannot be done inside a function transform")
    tensor._storage.settle(reason)
    tensor._storage.settle_readers(reason)
    is_alone = is_sole_holder(tensor, "_storage")
    storage = tensor._storage
    home = new_home(storage.nbytes())
    old_memory = None
    if storage.memory is not None:
        old_memory = weakref.ref(_root(storage.memory))
        kept = min(storage.nbytes(), home.nbytes())
        backend_of(home.device).assign(home.bytes()[:kept], storage.bytes()[:kept])
    storage.memory, storage.sharing, storage._nbytes = home.memory, home.sharing, home.nbytes()
    tensor._array = None
    if old_memory is not None and not is_alone and (old_memory() is not None or tensor.is_cuda):
        _forget_arrays(storage)


def _root(array: Array) -> Array:
    """What every view of one of NumPy's arrays keeps alive."""
    while isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _forget_arrays(storage: Storage) -> None:
    """This searches the heap, since a list of its tensors would slow every storage down."""
    gc.unfreeze()  # The search passes over frozen objects.
    for holder in gc.get_referrers(storage):
        if issubclass(type(holder), Tensor) and holder._storage is storage:
            holder._array = None
