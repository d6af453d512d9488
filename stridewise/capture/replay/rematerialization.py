"""Rematerialization: tensors that autograd saved, but that were never stored.

The ordinary tape is the truth, so hooks, `retain_graph` and higher derivatives need nothing
special. But a storage that only the tape holds may stay pending after its graph has run, as a
recipe over the few values that were kept. A compiled backward pass fuses the recipe in.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from stridewise.eager.autograd.modes import GradMode
from stridewise.eager.capturing.interrupts import recovers
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.state import CAPTURE, local, recording
from stridewise.eager.core.storage import Storage
from stridewise.eager.core.tensor import Tensor
from stridewise.ir.graph import Graph


@dataclasses.dataclass(frozen=True, eq=False)
class Method:
    """How saved tensors follow from kept ones. It is the same for every call of a trace."""

    graph: Graph
    specs: tuple[Spec, ...]


RECALL = Primitive("recall", "*kept", rule=lambda *kept, method: method.specs)
RECALL.mixes_devices = True  # It may keep numbers, which stay on the host.


class Recipe:
    """Stands in as the recorder of the storages that one call left pending.

    What it keeps may be the user's own tensors. It registers as their reader, so that it is run
    before they change: eager mode would have saved values that such a change leaves alone.
    """

    def __init__(
        self,
        method: Method,
        kept: Sequence[Tensor],
        storages: Sequence[Storage],
        new_recorder: Callable[[], AbstractContextManager[object]],
    ) -> None:
        self.method, self.kept, self._new_recorder = method, kept, new_recorder
        self._storages = [weakref.ref(storage) for storage in storages]
        for position, storage in enumerate(storages):
            storage.recorder, storage.version = self, position
            storage.keys |= CAPTURE
        for tensor in kept:
            tensor._storage.add_reader(self)

    @recovers
    def flush(self, reason: str) -> None:
        """Compute the storages that still exist."""
        kept = self.kept  # First, since another thread's flush ends by dropping them.
        waiting = {
            at: s
            for at, ref in enumerate(self._storages)
            if (s := ref()) is not None and s.recorder is self
        }
        with recording(local.state, None), GradMode(False), self._new_recorder():
            recalled = RECALL.several(*kept, method=self.method) if waiting else ()
            results = {at: recalled[at] for at in waiting}
            del recalled
        for at, storage in waiting.items():
            if storage.recorder is self:  # Another thread may have been quicker.
                storage.memory = results[at]._storage.memory
                storage.mark_computed()
        self.kept = ()  # They are free to change from now on.
