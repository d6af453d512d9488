"""Tensors that show values which are stored in another form, as a quantized weight's are.

A change to one could not reach what it shows, so it is refused. Much code asks such a tensor only
for its shape or dtype, so eager mode computes the values when they are first used.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence

from stridewise.eager.core.devices import META
from stridewise.eager.core.dtypes import DType
from stridewise.eager.core.spec import make_spec
from stridewise.eager.core.state import CAPTURE, local, recording
from stridewise.eager.core.storage import Storage
from stridewise.eager.core.tensor import Tensor, own
from stridewise.eager.runtime.sharing import SharedMemory


class _Derived(SharedMemory):
    """Marks the storage of such a tensor."""


class _Deferred:
    def __init__(self, storage: Storage, compute: Callable[[], Tensor]) -> None:
        self._storage, self._compute = weakref.ref(storage), compute

    def flush(self, reason: str) -> None:
        if (storage := self._storage()) is not None and storage.recorder is self:
            with recording(local.state, None):
                storage.memory = self._compute()._raw_array()
            storage.mark_computed()


def derived(
    compute: Callable[[], Tensor], sources: Sequence[Tensor], shape: Sequence[int], dtype: DType
) -> Tensor:
    """A read-only tensor. `compute` makes its values from `sources`, in new, contiguous memory."""
    state, device = local.state, sources[0].device
    if state.recorder or state.level or device is META or any(x._storage.keys for x in sources):
        tensor = compute()
    else:
        tensor = own(None, make_spec(tuple(shape), dtype, device))
        storage = tensor._storage
        storage.recorder, storage.keys = _Deferred(storage, compute), CAPTURE
        for source in sources:  # So that the values are those of now, even if a source changes.
            source._storage.add_reader(storage.recorder)
    tensor._storage.sharing = _Derived(read_only=True)
    return tensor


def refuse_change_of_derived(tensor: Tensor) -> None:
    if isinstance(tensor._storage.sharing, _Derived):
        raise RuntimeError(
            "a quantized layer's weight is read-only; change it before quantize_(), or clone() it"
        )
