"""One entry for the backward pass of a direct call, at all the sizes that its forward entry takes.

The call's shadow has a tape too. Once a real pass has shown what is asked of a node, and has
compiled that, the same is asked of the node's twin.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from stridewise.capture.compile.graphs import CompiledGraph, ResizableGraph
from stridewise.capture.direct.guards import Guards
from stridewise.capture.direct.script import Entries, Script
from stridewise.capture.dynamic.resizing import Resize, Resizer, resized
from stridewise.capture.dynamic.shadow import ShadowRecorder, strides_like
from stridewise.capture.dynamic.symints import Assumptions, value_of
from stridewise.capture.replay.recorder import Recorder
from stridewise.eager.autograd.nodes import Gradients
from stridewise.eager.core.devices import Device
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.storage import Storage
from stridewise.eager.core.tensor import Tensor, wrap
from stridewise.ir.graph import Graph

if TYPE_CHECKING:
    from stridewise.capture.direct.writing.tape import DirectBackward

MOST_LESSONS = 12

_learning = threading.Lock()  # Assumptions are made by one thread at a time.


class SymbolicBackward:
    def __init__(self, twin: DirectBackward, assumptions: Assumptions) -> None:
        self._twin, self._assumptions, self._lessons = twin, assumptions, 0
        # By which gradients are needed. In place of keywords, they take the symbols' values.
        self.entries: dict[tuple[bool, ...], Entries] = {}

    def learn(
        self,
        gradients: Gradients,
        needed: Sequence[bool],
        symbols: tuple[Any, ...],
        real: Recorder,
        write_entry: Callable[[Guards, Recorder, Any], Script],
    ) -> None:
        """`real` has recorded a pass with these gradients, at these values of the symbols."""
        # At the twin's own sizes, code for those alone would pass for general.
        is_worth_it = self._lessons < MOST_LESSONS and symbols != self._assumptions.input_values
        if not (is_worth_it and _learning.acquire(blocking=False)):
            return
        try:
            self._lessons += 1
            # The real pass is unharmed by anything that goes wrong here.
            with contextlib.suppress(Exception), self._assumptions.reopened():
                script = self._script(gradients, needed, real, write_entry)
                self.entries.setdefault(tuple(needed), Entries()).offer(script)
        finally:
            _learning.release()

    def _script(
        self, gradients: Gradients, needed: Sequence[bool], real: Recorder, write_entry: Any
    ) -> Script:
        twin, assumptions, script = self._twin, self._assumptions, Script()
        stand_ins = [
            None if each is None else _stand_in(each, spec)
            for each, spec in zip(gradients, twin.result_specs)
        ]
        script.resizer = resizer = Resizer(script, assumptions.has_changing_floats)
        guards = Guards(twin.arguments(stand_ins), {}, script=script)
        with _Recorder(real) as recorder:
            answers = twin.differentiate(stand_ins, needed)
        write_entry(guards, recorder, answers)
        reads = [f"({assumptions.input_names}), kwargs = kwargs, None"]
        script.guards[:0] = reads + assumptions.guards(script) + resizer.guards()
        return script


class _Recorder(ShadowRecorder):
    """The real pass had other sizes than the twin has."""

    def _bind(self, graph: Graph, device: Device, code: CompiledGraph) -> ResizableGraph | None:
        """What is assumed stays, so code that does not serve both is not even tried."""
        sample = resized(graph, Resize(value_of))
        return super()._bind(sample, device, code) and super()._bind(graph, device, code)


def _stand_in(gradient: Tensor, result: Spec) -> Tensor:
    """It has the shape of the result, and a layout of its own."""
    real = gradient._spec
    strides = strides_like(real, result.shape, real.strides.__getitem__)
    whole = wrap(Storage(None, 0, real.device), real.restrided(result.shape, strides))
    if gradient._base is not None:
        whole._base = whole._alias(whole._spec, 0)
    return whole
