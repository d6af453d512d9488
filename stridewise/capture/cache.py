"""Everything that has been recorded and compiled for one function."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any

from stridewise.capture.events import CompilerWarning
from stridewise.capture.graphs import Compiler
from stridewise.capture.journal import Effect, changing_numbers
from stridewise.capture.steps import Step
from stridewise.capture.traces import CompiledTrace, Demand

MOST_STEPS = 100_000  # Beyond this, the traces are forgotten. Their machine code is not.
PATIENCE = 32  # After so many calls that had to compile, most calls must stop needing to.


class TraceCache:
    def __init__(self, name: str, dynamic: bool | None = None) -> None:
        self.name = name
        self.compiler = Compiler(dynamic)
        self.root = Step()
        self.steps = self.calls = self.direct_calls = 0
        self.replay_reason: str | None = None
        self.gave_up = False
        self._calls_that_compiled = self._compilations = 0

    @functools.cached_property
    def backward(self) -> TraceCache:
        return TraceCache(f"the backward pass of {self.name}", self.compiler.dynamic)

    def compiled(
        self, step: Step, demand: Demand, numbers: Sequence[Any], effects: Sequence[Effect]
    ) -> CompiledTrace:
        """The code that meets a demand on the trace that ends at `step`."""
        trace: CompiledTrace | None = step.graphs.get(demand)
        if trace is not None and not (changed := trace.changed(numbers)):
            return trace
        varying = (
            trace.varying.union(changed) if trace else frozenset(changing_numbers(effects, numbers))
        )
        if self.steps > MOST_STEPS:
            self.root, self.steps = Step(), 0
        trace = step.graphs[demand] = CompiledTrace(self.compiler, demand, numbers, varying)
        return trace

    def count_call(self) -> None:
        """Give up on a function that does something new on most calls."""
        self.calls += 1
        if self.compiler.compilations == self._compilations:
            return
        self._compilations = self.compiler.compilations
        self._calls_that_compiled += 1
        if self._calls_that_compiled >= max(PATIENCE, self.calls // 2):
            self.gave_up = True
            cause = "operations or shapes" if self.compiler.dynamic is False else "operations"
            warnings.warn(
                f"{self.name} runs eagerly from now on: {self._calls_that_compiled} of its "
                f"{self.calls} calls had to compile, because their {cause} differed",
                CompilerWarning,
                stacklevel=4,
            )
