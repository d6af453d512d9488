"""Everything that has been recorded and compiled for one function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stridewise.capture.graphs import CompiledTrace
from stridewise.capture.steps import Step, Version, steps_behind

MOST_STEPS = 200_000  # Beyond this, the traces are forgotten and the function starts afresh.


class TraceCache:
    def __init__(self) -> None:
        self.root = Step()
        self.steps = 0
        self.misses = 0

    def compiled(
        self,
        step: Step,
        outputs: tuple[Version, ...],
        writes: tuple[Version, ...],
        numbers: Sequence[Any],
    ) -> CompiledTrace:
        """The code that computes these versions of the trace that ends at `step`."""
        trace: CompiledTrace | None = step.graphs.get((outputs, writes))
        if trace is not None and not (changed := trace.changed(numbers)):
            return trace
        varying = trace.varying.union(changed) if trace else _random_state(outputs + writes)
        self.misses += 1
        if self.steps > MOST_STEPS:
            self.root, self.steps = Step(), 0
        trace = step.graphs[outputs, writes] = CompiledTrace(outputs, writes, numbers, varying)
        return trace


def _random_state(versions: Sequence[Version]) -> frozenset[int]:
    """The seeds and positions of random draws, which are certain to change."""
    draws = [s for s in steps_behind(versions) if s.primitive and s.primitive.name == "random_bits"]
    return frozenset(step.numbers_before + at for step in draws for at in (0, 1))
