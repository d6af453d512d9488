"""Everything that has been recorded and compiled for one function."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from stridewise.capture.collector import without_collecting
from stridewise.capture.compile import recompiles
from stridewise.capture.compile.frozen import seems_narrow
from stridewise.capture.compile.graphs import CompiledGraph, Compiler
from stridewise.capture.compile.traces import NO_FREEZING, CompiledTrace, Demand, Freezing
from stridewise.capture.events import Log, Recompile
from stridewise.capture.replay.steps import Key, Step, steps_behind
from stridewise.capture.replay.tracer import Input
from stridewise.capture.replay.trie import Trie, trie_of
from stridewise.capture.unwatched import unwatched
from stridewise.codegen.cpu import jit
from stridewise.eager.capturing.source import user_line
from stridewise.eager.core.tensor import Tensor

# Beyond either of these, the traces are forgotten. Their machine code is not.
MOST_STEPS = 1_000_000
MOST_TRACES = 1024
PATIENCE = 32  # After so many calls that had to compile, most calls must stop needing to.
FREE_MISSES = 64  # So many graphs may run for nothing, beyond as many as have paid.
# Preparing more bytes than this takes longer than compiling, and so waits for a second call.
MOST_FROZEN_AT_FIRST = 1 << 28

_NUMBER = operator.attrgetter("number")


class Speculation:
    """Counts the graphs that entries ran before their last check, by whether that passed."""

    def __init__(self) -> None:
        self.credit = FREE_MISSES

    def lose(self, graphs: int) -> None:
        self.credit -= graphs

    def win(self, graphs: int) -> None:
        self.credit = min(self.credit + graphs, 16 * FREE_MISSES)


class TraceCache:
    """A function's trie of traces, their code, and the counts that `stats` reports."""

    def __init__(
        self,
        name: str,
        dynamic: bool | None = None,
        verify: bool = False,
        log: Log | None = None,
        freezes: bool = False,
        uses_winograd: bool = False,
    ) -> None:
        self.name, self.log = name, log or Log()
        self.freezes, self.uses_winograd = freezes, uses_winograd
        self.compiler = Compiler(dynamic, verify, self.log)
        self._trie = Trie()
        self._traces: dict[Key, CompiledTrace] = {}
        self._have_changed: dict[object, set[int]] = {}  # Positions of numbers, by how traces end.
        self.steps = 0
        self.calls = self.direct_calls = 0
        self.replay_reason: str | None = None  # Why calls cannot skip the function's Python.
        self.speculation = Speculation()
        self.gave_up = False
        self.rolls = not verify  # Whether loops are rolled. Verification goes kernel by kernel.
        self.takes_meta = False  # Whether meta tensors are recorded, to see what they would run.
        self._replays = self._replays_that_compiled = self._compilations = 0
        self._backward: TraceCache | None = None
        self._narrows = True  # Until weights that seemed narrow turn out not to be.

    @property
    def root(self) -> Step:
        return self._trie.root

    @property
    def backward(self) -> TraceCache:
        if self._backward is None:
            options = self.compiler.dynamic, self.compiler.verify
            self._backward = TraceCache(f"the backward pass of {self.name}", *options, self.log)
            self._backward.takes_meta, self._backward.rolls = self.takes_meta, self.rolls
        return self._backward

    def compiled(
        self,
        step: Step,
        demand: Demand,
        numbers: Sequence[Any],
        varying: Collection[int],
        hurried: bool = False,
        inputs: Collection[Input] = (),
    ) -> CompiledTrace:
        """The code that meets a demand on the trace that ends at `step`.

        In a hurry, nothing is compiled: a new trace is interpreted, this once. The weights among
        the inputs are frozen.
        """
        self.touch(step)
        trace = self._traces.get(_trace_key(step, demand))
        if trace is not None and not (trace.changed(numbers) or self._is_stale(trace)):
            if trace.admits(inputs, numbers):
                return trace
            self._narrows = False
        if hurried:
            return CompiledTrace(CompiledGraph, demand, numbers, frozenset(), {})
        with jit.LOCK:
            # Compiling makes many objects and few cycles. Collecting as it goes is quadratic.
            add = functools.partial(self._add_trace, step, demand, numbers, varying, inputs)
            trace = unwatched(lambda: without_collecting(add))
        if (variant := trace.compiled.variant) and variant.failure:
            message = f"{variant.failure}, so a graph of {self.name} is interpreted"
            self.log.warn_once("failure", message)
        if trace.admits(inputs, numbers):
            return trace
        self._narrows = False
        return self.compiled(step, demand, numbers, varying, hurried, inputs)

    def touch(self, step: Step) -> None:
        """A trace has ended there."""
        self._trie.touch(step.branch)

    def count_call(self) -> None:
        """Note a recorded call. Give up on a function that does something new on most."""
        self._replays += 1
        self.end_call()
        if self.compiler.compilations == self._compilations:
            return
        self._compilations = self.compiler.compilations
        self._replays_that_compiled += 1
        calls = self._replays + self.direct_calls
        if self._replays_that_compiled >= max(PATIENCE, calls // 2):
            self.gave_up = True
            self.replay_reason = "it runs eagerly, since most of its calls had to compile"
            latest = f" (the last: {self.log.recompiles[-1]})" if self.log.recompiles else ""
            self.log.warn_once(
                "giving up",
                f"{self.name} runs eagerly from now on: {self._replays_that_compiled} of its "
                f"{calls} calls had to compile{latest}",
            )

    def end_call(self) -> None:
        """Make room: what has not been used for some calls is packed."""
        self._make_room()
        self._trie.calls += 1

    def note_idle_call(self, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        """A call recorded nothing. Warn if that is because it worked on someone else's arrays."""
        if "idle" in self.log.warned_of:
            return
        given = [leaf for each in (*args, *kwargs.values()) for leaf in some_leaves(each)]
        kind = next(filter(None, map(_foreign_kind, given)), None)
        if kind and not any(isinstance(each, Tensor) for each in (*given, *some_leaves(result))):
            self.log.warn_once(
                "idle",
                f"{self.name} was given {kind}, so nothing was compiled; "
                "convert them with stridewise.from_dlpack",
            )

    def _add_trace(
        self,
        step: Step,
        demand: Demand,
        numbers: Sequence[Any],
        varying: Collection[int],
        inputs: Iterable[Input],
    ) -> CompiledTrace:
        key = _trace_key(step, demand)
        old = self._traces.get(key)
        changed = old.changed(numbers) if old else []
        if old is not None and not (changed or self._is_stale(old)):
            return old  # Another thread has compiled it meanwhile.
        # A trace that ends alike is most likely this one at other sizes, so it learns from that.
        ending = step.source, step.primitive, step.depth, len(numbers)
        if changed:
            self._have_changed.setdefault(ending, set()).update(changed)
        varying = frozenset(
            [*varying, *self._have_changed.get(ending, ()), *(old.varying if old else ())]
        )
        self._make_room()
        before, shared = self.compiler.compilations, self._trie.shared
        freezing = self._freezing(inputs)
        trace = CompiledTrace(
            self.compiler, demand, numbers, varying, shared, freezing=freezing, rolls=self.rolls
        )
        if trie_of(step) is self._trie:
            self._traces[tuple([shared.setdefault(part, part) for part in key])] = trace
        if self._replays and 0 < before < self.compiler.compilations:
            self.log.recompiles.append(
                _recompile(old, demand, numbers) if old else self._graph_recompile(trace)
            )
        return trace

    def _freezing(self, inputs: Iterable[Input]) -> Freezing:
        if not self.freezes:
            return NO_FREEZING
        given = {
            at: x.storage for at, x in enumerate(inputs) if x.is_weight and x.storage.is_watched
        }
        weights = frozenset([(at, storage.nbytes()) for at, storage in given.items()])
        narrow = [at for at, storage in given.items() if self._narrows and seems_narrow(storage)]
        is_early = self.calls == 1  # Only a compiled function counts its calls.
        most = MOST_FROZEN_AT_FIRST if is_early else math.inf
        return Freezing(weights, self.uses_winograd, most, frozenset(narrow))

    def _is_stale(self, trace: CompiledTrace) -> bool:
        if trace.frozen is None:
            return trace.is_put_off and self.calls > 1
        return trace.frozen.is_wasteful or (trace.frozen.narrows and not self._narrows)

    def frozen_bytes(self) -> int:
        frozen = [trace.frozen for trace in list(self._traces.values()) if trace.frozen]
        return sum({id(x): x.nbytes for each in frozen for x in each.arrays}.values())

    def _graph_recompile(self, trace: CompiledTrace) -> Recompile:
        graph = trace.compiled.graph
        earlier = [each for each in self.compiler.graphs() if each is not graph]
        return recompiles.changed_graph(graph, earlier or [graph], self.compiler.dynamic is False)

    def _make_room(self) -> None:
        if self.steps > MOST_STEPS or len(self._traces) > MOST_TRACES:
            self._trie, self._traces, self.steps = Trie(), {}, 0
            self._have_changed = {}
        self._trie.pack_unused()


def _trace_key(step: Step, demand: Demand) -> Key:
    """The same whether or not the steps have been packed in between."""
    outputs, writes, saved = demand
    numbers = (*map(_NUMBER, outputs + writes + saved),)
    return step.branch, step.depth, len(outputs), len(writes), numbers


def _recompile(old: CompiledTrace, demand: Demand, numbers: Sequence[Any]) -> Recompile:
    if not (changed := old.changed(numbers)):
        return Recompile(_why_stale(old), user_line())
    at = changed[0]
    steps = steps_behind(version for versions in demand for version in versions)
    return recompiles.changed_scalar(steps, at, dict(old.constants)[at], numbers[at])


def _why_stale(trace: CompiledTrace) -> str:
    if trace.frozen is None:
        return "its weights are large, so they are frozen from the second call on"
    if trace.frozen.is_wasteful:
        return "weights keep changing, so they are no longer frozen"
    return "its weights can no longer be kept as bfloat16"


def some_leaves(value: Any, depth: int = 3) -> Iterator[Any]:
    """The first few items of nested containers, which may be huge or contain themselves."""
    if depth and type(value) in (list, tuple, dict):
        for item in itertools.islice(value.values() if type(value) is dict else value, 8):
            yield from some_leaves(item, depth - 1)
    else:
        yield value


def _foreign_kind(value: object) -> str | None:
    if isinstance(value, np.ndarray):
        return "NumPy arrays"  # It is no plain function, or it names tensors.
    names = [(cls.__module__, cls.__name__) for cls in type(value).__mro__]
    return "PyTorch tensors" if ("torch", "Tensor") in names else None
