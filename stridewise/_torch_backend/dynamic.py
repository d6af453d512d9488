"""A region for all the sizes at which it would be traced alike.

It is traced once more, with symbols for what has changed between calls, as in `capture/dynamic`.
At a new size, its assumptions are tested and the machine code that it has is bound.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from stridewise._torch_backend.plans import CompiledRegion
from stridewise._torch_backend.tensors import spec_of
from stridewise._torch_backend.tracing import RegionTracer
from stridewise.capture.compile.traces import CompiledTrace, Demand
from stridewise.capture.direct.script import MOST_ENTRIES, Entry, Script, listed
from stridewise.capture.dynamic.history import History
from stridewise.capture.dynamic.program import NeedsConstants
from stridewise.capture.dynamic.resizing import Resizer
from stridewise.capture.dynamic.shadow import DIFFERS, strides_like
from stridewise.capture.dynamic.symints import Assumptions, Solved, SymFloat, text_of
from stridewise.capture.replay.steps import Step
from stridewise.eager.core.tensor import Tensor, own
from stridewise.ir.graph import Graph

Trace = Callable[[RegionTracer, Sequence[Any]], CompiledRegion]  # Of stand-ins for the arguments.
Varying = frozenset[int]  # Places among a tensor's sizes and then its strides. A number has one.

FREE_ATTEMPTS = 8  # Each further one must be earned by sizes that needed no trace.
SIZES_PER_ATTEMPT = 4


class Entries:
    """The symbolic traces of one region, newest first."""

    def __init__(self) -> None:
        self._entries: list[Entry] = []
        self._history, self._credit = History(), FREE_ATTEMPTS * SIZES_PER_ATTEMPT

    def bind(self, arguments: Sequence[Any]) -> CompiledRegion | None:
        for entry in self._entries:
            if isinstance(code := entry(arguments, None), CompiledRegion):
                self._credit += 1
                return code
        return None

    def generalise(self, trace: Trace, real: RegionTracer, arguments: Sequence[Any]) -> None:
        """Follow a plain trace with a symbolic one. If that fails, new sizes are traced as ever."""
        varying = [self._varying(*each) for each in enumerate(arguments)]
        if not any(varying) or self._history.obstacle or self._credit < SIZES_PER_ATTEMPT:
            return
        self._credit -= SIZES_PER_ATTEMPT
        try:
            entry = _symbolic_entry(trace, real, arguments, varying)
        except Exception as error:
            self._history.note_failure(repr(error))
        else:
            self._entries = [entry, *self._entries][:MOST_ENTRIES]

    def _varying(self, at: int, argument: Any) -> Varying:
        if isinstance(argument, torch.Tensor):
            return self._history.varying_integers(at, spec_of(argument))
        is_varying = type(argument) in (int, float) and self._history.number_varies(at, argument)
        return frozenset([0] * is_varying)


class SymbolicTracer(RegionTracer):
    """It takes its machine code from a plain trace of the same call."""

    def __init__(self, real: RegionTracer) -> None:
        super().__init__(real.cache)
        self.start(Step())  # Symbolic steps never join the region's trie.
        self._root, self._samples = self.step, iter(real.traces)

    def compiled(self, end: Step, demand: Demand) -> CompiledTrace:
        sample = next(self._samples)

        def bind(graph: Graph, device: Any) -> Any:
            if (found := self.cache.compiler.resizable(graph, device, sample.compiled)) is None:
                raise NeedsConstants(DIFFERS)
            return found

        return CompiledTrace(bind, demand, self.numbers, sample.varying, {}, rolls=sample.rolls)


def _symbolic_entry(
    trace: Trace, real: RegionTracer, arguments: Sequence[Any], varying: Sequence[Varying]
) -> Entry:
    names, assumptions = [f"args[{at}]" for at in range(len(arguments))], Assumptions()
    while True:
        try:
            stand_ins = [_stand_in(assumptions, *each) for each in zip(names, arguments, varying)]
            region = trace(SymbolicTracer(real), stand_ins)
            break
        except Solved:
            assumptions = Assumptions(assumptions)
    script = Script()
    resizer = Resizer(script, assumptions.has_changing_floats)
    script.statements.append(f"return {resizer(region)}")
    script.guards += [f"{name} = {expression}" for name, expression in assumptions.reads.items()]
    for each in zip(names, arguments, stand_ins):
        script.require(_is_alike(script, *each))
    script.guards += assumptions.guards(script) + resizer.guards()
    return script.function()


def _stand_in(assumptions: Assumptions, name: str, argument: Any, varying: Varying) -> Any:
    if not isinstance(argument, torch.Tensor):
        # Most integers are sizes of the tensors, and must have the same symbols.
        is_size = type(argument) is int and argument >= 0
        symbol = assumptions.size if is_size else assumptions.number
        return symbol(name, argument) if varying else argument
    spec = spec_of(argument)

    def integer(at: int, method: str, dim: int) -> Any:
        value = getattr(argument, method)(dim)
        return assumptions.size(f"{name}.{method}({dim})", value) if at in varying else value

    shape = [integer(dim, "size", dim) for dim in range(spec.ndim)]
    strides = strides_like(spec, shape, lambda dim: integer(spec.ndim + dim, "stride", dim))
    return own(None, spec.restrided(shape, strides))


def _is_alike(script: Script, name: str, argument: Any, stand_in: Any) -> str:
    """The condition that a later argument is what the stand-in is at its sizes."""
    if isinstance(stand_in, Tensor):
        spec, dtype = stand_in._spec, script.constant(argument.dtype)
        shape, strides = (
            listed(text_of(x, script) for x in xs) for xs in (spec.shape, spec.strides)
        )
        layout = f"{name}.size() == ({shape}) and {name}.stride() == ({strides})"
        return f"{layout} and {name}.dtype is {dtype} and not {name}.is_neg()"
    if stand_in is argument:
        return script.equality(name, argument)
    if isinstance(stand_in, SymFloat):
        return f"type({name}) is float"
    return f"type({name}) is int and {name} == {text_of(stand_in, script)}"
