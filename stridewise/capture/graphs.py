"""A trace as something that runs."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stridewise.capture.steps import Version
from stridewise.capture.tracer import Input
from stridewise.capture.translate import translate
from stridewise.codegen.cpu.executable import Executable, Launch
from stridewise.eager import profiling
from stridewise.eager.backends import HOST
from stridewise.eager.memory import Array
from stridewise.ir.graph import Graph
from stridewise.ir.interpreter import interpret
from stridewise.passes.pipeline import optimise


class CompilerWarning(UserWarning):
    """A function runs correctly, but not as fast as it was meant to."""


class CompiledGraph:
    """A graph's machine code. If the compiler fails on it, the graph is interpreted instead."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.executable: Executable | None = None
        self.failure: str | None = None
        self._run: Callable[[list[Array]], list[Array]] = functools.partial(interpret, graph)
        try:
            self.executable = Executable(optimise(graph))
            self._run = self.executable.bind()
        except Exception as error:
            self.failure = f"the compiler failed ({type(error).__name__}: {error})"
            warnings.warn(f"{self.failure}; interpreting the graph", CompilerWarning, stacklevel=1)

    def __call__(self, inputs: list[Array]) -> list[Array]:
        if self.executable is not None and profiling.is_active():
            return self._stepwise.profiled(inputs)
        return self._run(inputs)

    @functools.cached_property
    def _stepwise(self) -> Launch:
        assert self.executable is not None
        return self.executable.bind(one_by_one=True)


class CompiledTrace:
    """Computes some versions of a trace. A number is built in until it is seen to change."""

    def __init__(
        self,
        outputs: Sequence[Version],
        writes: Sequence[Version],
        numbers: Sequence[Any],
        varying: frozenset[int],
    ) -> None:
        self.varying = varying
        graph, self.windows, self.variables, constants = translate(
            outputs, writes, numbers, varying
        )
        self.constants = [(at, numbers[at]) for at in constants]
        self.compiled = CompiledGraph(graph)

    def changed(self, numbers: Sequence[Any]) -> list[int]:
        """The positions of the numbers that are no longer what was built in."""
        return [
            at
            for at, old in self.constants
            if numbers[at] is not old and not _is_same(numbers[at], old)
        ]

    def run(self, inputs: Sequence[Input], numbers: Sequence[Any]) -> list[Array]:
        arrays = []
        for number, spec, start, is_first_seen in self.windows:
            given = inputs[number]
            if is_first_seen and given.array is not None:
                arrays.append(given.array)
            else:
                arrays.append(HOST.view(given.storage.bytes(), spec, given.offset + start))
        return self.compiled(arrays + [np.array(numbers[at]) for at in self.variables])


def _is_same(a: Any, b: Any) -> bool:
    """Equality, except that zeros of different signs differ and NaN is itself."""
    if a == b:
        return bool(a) or math.copysign(1, a) == math.copysign(1, b)
    return bool(a != a and b != b)
