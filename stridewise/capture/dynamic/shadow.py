"""Running a call's program again, on stand-ins whose sizes are symbolic. No kernel runs."""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from stridewise.capture.compile.graphs import CompiledGraph, ResizableGraph
from stridewise.capture.compile.traces import CompiledTrace, Demand
from stridewise.capture.direct import natives
from stridewise.capture.direct.guards import MODES, Guards
from stridewise.capture.direct.places import Source
from stridewise.capture.direct.tensors import COMPUTED, VARIABLE, Known
from stridewise.capture.dynamic.program import Name, NeedsConstants, contents, leaves_of, mapped
from stridewise.capture.dynamic.resizing import Resize, Resizer, resized_with_nodes
from stridewise.capture.dynamic.symints import (
    Assumptions,
    Solved,
    SymFloat,
    SymInt,
    SymNumber,
    value_of,
)
from stridewise.capture.dynamic.variables import nothing
from stridewise.capture.replay.journal import Effect, Journal, Run
from stridewise.capture.replay.recorder import Progress, Recorder
from stridewise.capture.replay.rematerialization import Recipe
from stridewise.capture.replay.steps import Step
from stridewise.capture.replay.tracer import Input
from stridewise.eager.autograd import history
from stridewise.eager.autograd.nodes import Node
from stridewise.eager.capturing.effects import Varying
from stridewise.eager.capturing.interrupts import modes_of, restore_modes
from stridewise.eager.core import autocast
from stridewise.eager.core.devices import CPU, Device
from stridewise.eager.core.dtypes import DType
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.state import local
from stridewise.eager.core.storage import ACTIVE_RECORDERS, Storage
from stridewise.eager.core.tensor import Tensor, wrap
from stridewise.eager.ops.creation import interchange
from stridewise.eager.runtime.memory import Array
from stridewise.ir.graph import Graph
from stridewise.passes.graph import partition

DIFFERS = "with symbols, it does not record what it did"
FIXES = "it depends on the very value of a size or a number, which is new on each call"

_NUMBERS = {SymInt, SymFloat, int, float, bool}
# Where each has its data among its arguments.
_CONVERTERS: dict[Any, int] = {
    interchange.tensor: 0,
    interchange.as_tensor: 0,
    interchange.new_tensor: 1,
}


class Literal(NamedTuple):
    """Memory that the call has filled with numbers, some of which are symbolic."""

    storage: Storage
    data: Any
    dtype: DType
    checks_before: int  # One of those may read a size that is among the numbers.


class SizeRead(NamedTuple):
    """In place of a check: an entry puts the value in a variable, whatever it is."""

    variable: str


class Symbols:
    """The call once more, with symbols. Raises `NotProved` unless it goes just as the call did.

    From then on the guards know the stand-ins in place of the tensors, under the same names.
    """

    def __init__(self, guards: Guards, real: Recorder) -> None:
        assert guards.numbers.variables is not None
        self._program, self.assumptions = guards.numbers.variables.program, Assumptions()
        while True:
            try:
                self._run(guards, real)
                break
            except Solved:
                self.assumptions = Assumptions(self.assumptions)
        self.assumptions.may_solve = False
        self._script, self._place = guards.script, len(guards.script.guards)
        has_floats = self.assumptions.has_changing_floats
        self._script.resizer = self._resizer = Resizer(
            self._script, has_floats, self.assumptions.late_in
        )
        guards.tensors.known, guards.tensors.by_storage = self.known, {}
        for twin in self.known.values():
            guards.tensors.by_storage.setdefault(twin.storage, []).append(twin)
            guards.sources[id(twin.tensor)] = Source(twin.tensor, twin.name, "a tensor")
            if twin.varying:
                self._script.require(f"{twin.name}._spec is {self._resizer(twin.tensor._spec)}")

    def finish(self) -> None:
        """Put the guards on the symbols before all that uses them."""
        lines = [f"{name} = {expression}" for name, expression in self.assumptions.reads.items()]
        lines += self.assumptions.guards(self._script) + self._resizer.guards()
        if (line := self.assumptions.fixed_at) is not None:
            self._script.reason_for_constants = f"{line}: {FIXES}"
        late, stages = self.assumptions.late, collections.defaultdict[int, list[str]](list)
        for text in lines:
            stages[max(map(late.__getitem__, self.assumptions.late_in(text)), default=-1)].append(
                text
            )
        self._script.guards[self._place : self._place] = stages.pop(-1, [])
        for graphs, texts in stages.items():
            self._place_late(graphs, texts)

    def _place_late(self, graphs: int, lines: list[str]) -> None:
        """Lines go after the last size that is read once so many graphs have run on speculation."""
        script, late = self._script, self.assumptions.late
        names = [text.partition(" = ")[0] for text in script.guards]
        variables = self.assumptions.reads.values()
        place = 1 + max(
            at for at, x in enumerate(names) if late.get(x) == graphs and x in variables
        )
        lose = f"{script.constant(self.recorder.cache.speculation)}.lose({graphs})"
        script.guards[place:place] = [
            x.replace("return MISS", f"return {lose} or MISS") for x in lines
        ]

    def increment(self, old: Any, new: Any) -> int | None:
        """By how much the call has raised a counter, if that is all that it has done to it."""
        if not all(type(x) is int and id(x) in self._program.variables for x in (old, new)):
            return None
        step = self.twin_of(new) - self.twin_of(old)
        return step if type(step) is int and isinstance(self.twin_of(old), SymNumber) else None

    def twin_of(self, value: Any) -> Any:
        """What stands for a tensor or a variable of the call. Anything else is itself."""
        name = self._program.name_of(value)
        if name is None and isinstance(value, Tensor):
            raise NeedsConstants("it returns or stores a tensor that no operator has made")
        if name in self._program.given:
            return self.known[id(value)].tensor
        return value if name is None else self._values[name]

    def _run(self, guards: Guards, real: Recorder) -> None:
        program, assumptions = self._program, self.assumptions
        self.literals: list[Literal] = []
        self.known = _stand_ins(guards.tensors.known, assumptions)
        self._values: dict[Name, Any] = {
            **{name: self.known[identity].tensor for name, identity in program.given.items()},
            **{name: assumptions.number(*source) for name, source in program.inputs.items()},
        }
        with ShadowRecorder(real) as self.recorder:
            self.recorder.late_sizes = assumptions if guards.numbers.has_late_sizes else None
            for statement in program.statements:
                self._drop(statement.dropped_before)
                if statement.function is not nothing:
                    assumptions.line = statement.line
                    self._execute(statement)
            self._drop(program.dropped_last)

    def _drop(self, names: Sequence[Name]) -> None:
        """What a graph stores depends on which tensors are left."""
        for name in names:
            self._values.pop(name, None)

    def _execute(self, statement: Any) -> None:
        if statement.modes is not None:
            for mode, setting in zip(MODES, statement.modes):
                setattr(local.state, mode, setting)
            autocast.switch(local.state.autocast)
            self.recorder.effects = statement.effects_before
        args = mapped(self._value, statement.args)
        kwargs = statement.kwargs and mapped(self._value, statement.kwargs)
        call = self._convert if statement.function in _CONVERTERS else _call
        result = contents(call(statement.function, args, kwargs))
        expected, found = leaves_of(statement.result), leaves_of(result)
        if len(expected) != len(found):
            raise NeedsConstants(DIFFERS)
        for want, got in zip(expected, found):
            if type(want) is Name:
                want = self._values.setdefault(want, got)
            elif isinstance(got, SymNumber):
                got = got.fixed()
            if not natives.is_same(want, got):
                raise NeedsConstants(DIFFERS)

    def _convert(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A tensor of symbolic numbers is an input to the graphs, which each call makes anew."""
        at = _CONVERTERS[function]
        kinds = {*map(type, leaves_of(data := args[at]))}
        if not (kinds & {SymInt, SymFloat} and kinds <= _NUMBERS):
            return function(*args, **kwargs)
        tensor = function(*args[:at], mapped(value_of, data), *args[at + 1 :], **kwargs)
        if tensor.device is not CPU or tensor._storage.recorder is not None:
            raise NeedsConstants(DIFFERS)
        assert self.recorder.journal is not None
        checks = len(self.recorder.journal.checks)
        self.literals.append(Literal(tensor._storage, data, tensor.dtype, checks))
        return tensor

    def _value(self, leaf: Any) -> Any:
        return self._values[leaf] if type(leaf) is Name else leaf


class ShadowRecorder(Recorder):
    """It takes its code, the values that Python looked at and its effects from the real call."""

    late_sizes: Assumptions | None = None  # Where to make symbols of the sizes that values decide.

    def __init__(self, real: Recorder) -> None:
        assert real.journal is not None
        super().__init__(real.cache, journal=Journal(effects=list(real.journal.effects)))
        self._real, self.recipes = real.journal, list[Recipe]()
        self._copies: dict[tuple[Any, ...], Tensor] = {}
        self._traces, self._reads = iter(real.journal.traces), iter(real.journal.reads)

    def start(self, root: Step) -> None:
        self._root = Step()  # Symbolic steps never join the function's trie.
        super().start(self._root)

    def __enter__(self) -> ShadowRecorder:
        self._modes = modes_of(local.state)
        super().__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            if exception[0] is None:
                self._run_the_rest()
        finally:
            ACTIVE_RECORDERS.discard(self)
            restore_modes(local.state, self._modes)
            autocast.switch(local.state.autocast)

    def _run_the_rest(self) -> None:
        self.run()
        journal = self.journal
        assert journal is not None
        counts = [(len(x.runs), len(x.checks), len(x.traces)) for x in (journal, self._real)]
        if journal.obstacle is not None or counts[0] != counts[1]:
            raise NeedsConstants(DIFFERS)

    def perform(self, effect: Callable[..., Sequence[Any]], args: Sequence[Any]) -> Sequence[Any]:
        assert self.journal is not None
        number, self.effects = self.effects, self.effects + 1
        real = self._real.effects[number]
        if real.function is not effect or not all(
            map(natives.is_same, real.args, map(value_of, args))
        ):
            raise NeedsConstants(DIFFERS)
        self.journal.effects[number] = Effect(effect, args, real.values)
        return [Varying(value, (number, item)) for item, value in enumerate(real.values)]

    def _compiled(self, step: Step, demand: Demand, is_hurried: bool = False) -> CompiledTrace:
        real = _next(self._traces)

        def bind(graph: Graph, device: Any) -> Any:
            found = self._bind(graph, device, real.compiled)
            if found is None:
                raise NeedsConstants(DIFFERS)
            return found

        trace = CompiledTrace(
            bind, demand, self.numbers, real.varying, {}, _cut_at_sample, real.freezing, real.rolls
        )
        if (trace.frozen and trace.frozen.key) != (real.frozen and real.frozen.key):
            raise NeedsConstants(DIFFERS)
        trace.frozen = real.frozen
        assert self.journal is not None and isinstance(trace.compiled, ResizableGraph)
        self.journal.traces.append(trace)
        return trace

    def _bind(self, graph: Graph, device: Device, code: CompiledGraph) -> ResizableGraph | None:
        return self.cache.compiler.resizable(graph, device, code)

    def _execute(
        self, trace: CompiledTrace, inputs: list[Input], storages: list[Storage], progress: Progress
    ) -> None:
        if trace.method is not None:
            arrays = [None] * trace.count_arrays()
            places = trace.kept_windows(inputs)
            self.recipes.append(trace.leave_recipe(places, arrays, storages, _never))

    def _values(self, tensor: Tensor) -> Array:
        return None

    def _peek(self, run: Run, tensor: Tensor) -> Array:
        return None

    def _seen(self, tensor: Tensor) -> Array:
        values = _next(self._reads)[0]
        if tensor._spec.shape != values.shape:  # This fixes the sizes.
            raise NeedsConstants(DIFFERS)
        return values

    def size_from(self, count: Tensor, reason: str) -> Any:
        size = super().size_from(count, reason)
        if self.late_sizes is None or size < 2:
            return size
        assert self.journal is not None
        read, checks = SizeRead(f"n{len(self.sizes_read)}"), self.journal.checks
        checks[-1] = checks[-1]._replace(check=read)
        return self.late_sizes.late_size(read.variable, size, checks[-1].runs_before)

    def _write(self, target: Tensor, source: Any) -> Tensor:
        return target

    def _snapshot(self, tensor: Tensor) -> Tensor:
        key = self._root, tensor._storage, tensor._spec, tensor._offset
        if key not in self._copies:
            self._copies[key] = wrap(Storage(None, 0, tensor.device), tensor._spec)
        return self._copies[key]


def _call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _next(items: Iterator[Any]) -> Any:
    if (item := next(items, None)) is None:
        raise NeedsConstants(DIFFERS)
    return item


def _never() -> Any:
    raise NeedsConstants(DIFFERS)


def _cut_at_sample(graph: Graph, wanted: Sequence[Any], free: set[Any]) -> list[Any]:
    """Any cut is right, so choosing one assumes nothing."""
    sample, twins = resized_with_nodes(graph, Resize(value_of))
    kept = partition.choose_kept(sample, [twins[x] for x in wanted], {twins[x] for x in free})
    originals = {twin: node for node, twin in twins.items()}
    return [originals[each] for each in kept]


class _SharedWithNumPy:
    read_only = False

    def is_live(self) -> bool:
        return True


def _stand_ins(real: dict[int, Known], assumptions: Assumptions) -> dict[int, Known]:
    """The tensors from before the call, as they were then. They are filed as the real ones are."""
    storages: dict[Storage, Storage] = {}
    counters: dict[int, list[int]] = {}
    twins = {identity: copy.copy(known) for identity, known in real.items()}
    for twin in twins.values():
        old = twin.storage
        twin.storage = storages.setdefault(old, Storage(None, old.nbytes(), old.device))
        twin.storage.sharing = _SharedWithNumPy() if twin.was_shared else None
        twin.counter = counters.setdefault(id(twin.counter), [twin.version])
        twin.tensor = wrap(twin.storage, _symbolic_spec(twin, assumptions), twin.offset)
        twin.tensor._writes = twin.counter
    bases = {identity: twin.tensor for identity, twin in twins.items()}
    for identity, twin in twins.items():
        if (base := real[identity].tensor._base) is not None:
            unguarded = wrap(twin.storage, base._spec, base._offset)
            unguarded._writes = twin.counter
            twin.tensor._base = bases.setdefault(id(base), unguarded)
        if twin.standing == VARIABLE:
            history.make_variable(twin.tensor)
        elif twin.standing == COMPUTED:
            history.set_producer(twin.tensor, (Node((), [twin.tensor._spec]), 0))
        twin.grad = twins[id(twin.grad)].tensor if id(twin.grad) in twins else None
        if twin.grad is not None:
            history.history_of(twin.tensor).grad = twin.grad
    return twins


def _symbolic_spec(known: Known, assumptions: Assumptions) -> Spec:
    spec, varying = known.tensor._spec, known.varying
    if not varying:
        return spec

    def integer(at: int, field: str, dim: int) -> Any:
        value = getattr(spec, field)[dim]
        expression = f"{known.name}._spec.{field}[{dim}]"
        return assumptions.size(expression, value) if at in varying else value

    shape = [integer(dim, "shape", dim) for dim in range(spec.ndim)]
    strides = strides_like(spec, shape, lambda dim: integer(spec.ndim + dim, "strides", dim))
    return spec.restrided(shape, strides)


def strides_like(model: Spec, shape: Sequence[Any], other: Callable[[int], Any]) -> list[Any]:
    """A stride that just steps over an inner dimension goes on doing so. `other` gives the rest."""
    strides: list[Any] = list(model.strides)
    reaches: dict[int, Any] = {0: 0, 1: 1}
    for dim in sorted(range(model.ndim), key=model.strides.__getitem__):
        step = model.strides[dim]
        if step not in reaches:
            reaches[step] = other(dim)
        strides[dim] = reaches[step]
        reaches.setdefault(step * model.shape[dim], strides[dim] * shape[dim])
    return strides
