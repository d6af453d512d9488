"""The statements of an entry that run graphs, and that check values."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from stridewise.capture.compile.graphs import ResizableGraph
from stridewise.capture.compile.traces import CompiledTrace
from stridewise.capture.compile.translate import NUMBER_DTYPES
from stridewise.capture.direct import natives
from stridewise.capture.direct.guards import Guards
from stridewise.capture.direct.script import NotProved, listed
from stridewise.capture.direct.tensors import Known
from stridewise.capture.direct.writing.results import Rebuilder
from stridewise.capture.dynamic.shadow import SizeRead
from stridewise.capture.replay.journal import Checked, EagerWrite, Place, Run
from stridewise.capture.replay.reals import to_reals
from stridewise.capture.replay.recorder import Recorder
from stridewise.eager.capturing.symbols import Symbolic, is_evidently
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.storage import ACTIVE_RECORDERS, Storage
from stridewise.eager.core.tensor import wrap
from stridewise.eager.core.writes import WRITE
from stridewise.eager.runtime.backends import backend_of
from stridewise.eager.runtime.memory import Array, flat_bytes


class Launches:
    def __init__(self, guards: Guards, recorder: Recorder, rebuilder: Rebuilder) -> None:
        assert recorder.journal is not None
        self.guards, self.script, self.rebuilder = guards, guards.script, rebuilder
        self.recorder, self.journal = recorder, recorder.journal
        self.effects: list[str] = []  # The variable that holds each one's numbers.
        self.recipes: list[str] = []

    def run(self, run: Run | EagerWrite) -> None:
        self._launch(run) if isinstance(run, Run) else self._write(run)

    def guard_writes(self, run: Run | EagerWrite) -> None:
        script, made = self.script, self.journal.made()
        for storage in run.written:
            if storage not in made:
                name = self._known(storage).storage_name
                others = f"{name}.sharing or {name}.readers or {name}.dependents"
                others += f" or {script.constant(ACTIVE_RECORDERS)}"
                may_write = script.call(_may_write, name, not isinstance(run, Run))
                script.require(f"not ({others}) or {may_write}")

    def _write(self, write: EagerWrite) -> None:
        script = self.script

        def operand(each: Any) -> str:
            if not isinstance(each, Place):
                return script.sized(each)
            storage, offset = self._place(each.storage, to_reals(each.offset, each.spec))
            offset = f"({offset}) // 2" if each.spec.dtype.is_complex else offset
            return script.call(wrap, storage, script.sized(each.spec), offset)

        script.compute(f"{script.constant(WRITE)}.execute(({listed(map(operand, write))}), {{}})")

    def _known(self, storage: Storage) -> Known:
        if storage not in self.guards.tensors.by_storage:
            raise NotProved("it writes to a tensor that was made from Python data")
        return self.guards.tensors.by_storage[storage][0]

    def _place(self, storage: Storage, offset: int) -> tuple[str, str]:
        """Expressions for a storage and an offset in its reals, as they will be in later calls."""
        storage, start = self.journal.snapshots.get(storage, (storage, 0))
        if storage in self.rebuilder.fresh:
            return self.rebuilder.fresh[storage], self.script.sized(offset + start)
        if storage not in self.guards.tensors.by_storage:
            return self.rebuilder.constant(storage), self.script.sized(offset + start)
        known = self._known(storage)
        return known.storage_name, self.rebuilder.real_offset(known, offset + start)

    def _array(self, storage: Storage, offset: int, spec: Spec, any_shape: bool) -> str:
        original, start = self.journal.snapshots.get(storage, (storage, 0))
        relatives = self.guards.tensors.by_storage.get(original, [])
        seen_as = {known.tensor.dtype for known in relatives}
        if len(seen_as) > 1 or any(dtype.to_real() is not spec.dtype for dtype in seen_as):
            raise NotProved("it reads the bytes of one dtype as another")
        for known in relatives:
            own = known.tensor._spec
            is_alike = any_shape and own.is_dense and is_evidently(own.span, spec.span)
            is_whole = own is spec or (is_alike and own.dtype is spec.dtype)
            if known.offset == offset + start and is_whole:
                array = f"{known.name}._array"
                return f"{array} if {array} is not None else {known.name}._raw_array()"
        name, place = self._place(storage, offset)
        return self._view(f"{name}.bytes()", spec, place)

    def _view(self, flat: str, spec: Spec, offset: object) -> str:
        backend = self.script.constant(backend_of(spec.device))
        return f"{backend}.view({flat}, {self.script.sized(spec)}, {offset})"

    def _arguments(self, trace: CompiledTrace, run: Run) -> str:
        arrays = [
            self._array(run.inputs[number].storage, run.inputs[number].offset + start, spec, True)
            for number, spec, start, _ in trace.windows
        ]
        for at in trace.variables:
            number = run.numbers[at]
            dtype = self.script.constant(NUMBER_DTYPES[number.__class__].numpy)
            if at in run.sources:
                effect, item = run.sources[at]
                arrays.append(self.script.call(np.array, f"{self.effects[effect]}[{item}]", dtype))
            elif isinstance(number, Symbolic):
                arrays.append(self._array_of_number(number, dtype))
            else:
                arrays.append(
                    self.script.constant(np.array(number), ("array", natives.key_of(number)))
                )
        return f"[{listed(arrays)}]"

    def _array_of_number(self, number: Any, dtype: str) -> str:
        if isinstance(number, int) and not -(2**63) <= number < 2**63:  # This becomes a guard.
            raise NotProved("an integer does not fit in 64 bits")
        return self.script.call(np.array, self.script.sized(number), dtype)

    def _runner(self, trace: CompiledTrace) -> str:
        compiled: Any = trace.compiled
        if isinstance(compiled, ResizableGraph):
            return self.script.sized(compiled, self._key_of(trace))
        if compiled.runner is None:
            raise NotProved("its graph is interpreted or verified")
        return self.script.constant(compiled.runner)

    def _launched(self, run: Run, arguments: str) -> str:
        """An expression that runs a graph. Frozen weights are looked up as late as that."""
        script, trace = self.script, run.trace
        if trace.frozen is None:
            return f"{self._runner(trace)}({arguments})"
        frozen = script.constant(trace.frozen)
        script.require(f"not {frozen}.is_wasteful")
        given = [(run.inputs[window.number], window.start) for window in trace.frozen_windows]
        places = [self._place(each.storage, each.offset + start) for each, start in given]
        storages, offsets = (f"({listed(each)})" for each in zip(*places))
        if trace.frozen.narrows:  # Making the copies can fail, so that is left to a replayed call.
            self._refuse_unsteady([each.storage for each, _ in given])
            prepared = script.look_up(f"{frozen}.at_hand({storages}, {offsets})")
            script.require(f"{prepared} is not None")
        else:
            prepared = f"{frozen}({storages}, {offsets}, {arguments})"
        return f"{self._runner(trace)}({arguments} + {prepared})"

    def _refuse_unsteady(self, weights: list[Storage]) -> None:
        """Unless they are at the launch what they are among the guards."""
        written = {x for run in self.journal.runs for x in run.written}
        steady = self.guards.tensors.by_storage.keys() - written
        if not steady.issuperset(weights):
            raise NotProved("it makes or changes a weight that it then multiplies by")

    def _key_of(self, trace: CompiledTrace) -> Hashable:
        """Equal for the traces of calls that are alike."""
        compiled: Any = trace.compiled
        if not isinstance(compiled, ResizableGraph):
            return id(trace)
        numbers = [*compiled.match.sizes.values(), *[each for each, _ in compiled.match.numbers]]
        return compiled.variant, *map(self.script.sized, numbers)

    def check(self, check: Checked) -> None:
        script = self.script
        if check.peek is None:
            assert check.storage is not None
            values = self._array(check.storage, check.offset, check.spec, False)
        else:
            if any(at in check.peek.sources for at in check.peek.used_numbers()):
                raise NotProved("it indexes or divides by something random")
            trace = check.peek.trace
            array = f"{self._launched(check.peek, self._arguments(trace, check.peek))}[0]"
            values = self._view(
                script.call(flat_bytes, array), check.spec, script.sized(check.offset)
            )
        if isinstance(check.check, SizeRead):
            script.guards.append(f"{check.check.variable} = ({values}).item()")
            return
        passes = script.call(_passes, script.sized(check.check, check.check), values)
        if check.runs_before:
            speculation = script.constant(self.recorder.cache.speculation)
            script.guards.append(
                script.miss_unless(f"{passes} or {speculation}.lose({check.runs_before})")
            )
        else:
            script.require(passes)  # Every layer checks the same positions.

    def _launch(self, run: Run) -> None:
        script, trace = self.script, run.trace
        if any(at in run.sources for at, _ in trace.constants):
            raise NotProved("a number that changes is still built into its graph")
        arguments = script.compute(self._arguments(trace, run))
        results = script.compute(self._launched(run, arguments))
        for storage in [each for each in run.written if each not in self.rebuilder.fresh]:
            name = self._known(storage).storage_name
            script.statements.append(f"{name}.dependents and {name}.expire_dependents()")
        arrays = {at: f"{results}[{place}]" for place, at in enumerate(trace.stored)}
        for at, storage in enumerate(run.storages):
            device = script.constant(storage.device)
            made = script.call(Storage, arrays.get(at), script.sized(storage.nbytes()), device)
            self.rebuilder.fresh[storage] = script.compute(made)
        if len(self.journal.runs) > 1:
            script.passing += arguments, results, *[self.rebuilder.fresh[x] for x in run.storages]
        if trace.method is not None:
            places = [
                "({}, {})".format(*self._place(*each)) for each in trace.kept_windows(run.inputs)
            ]
            storages = f"[{listed(map(self.rebuilder.fresh.get, run.storages))}]"
            recorder = script.constant(self.recorder.recipe_recorder, self.recorder.cache)
            parts = f"[{listed(places)}]", f"{arguments} + {results}", storages, recorder
            own = script.sized(trace, ("trace", self._key_of(trace)))
            self.recipes.append(
                script.compute(script.call(CompiledTrace.leave_recipe, own, *parts))
            )


def _passes(check: Callable[[Array], None], values: Array) -> bool:
    """If not, the body runs, and raises in its own place."""
    try:
        check(values)
    except Exception:
        return False
    return True


def _may_write(storage: Storage, is_eager: bool) -> bool:
    """Memory that NumPy shares may be another input's too, which a graph would not expect."""
    storage.settle_readers("a tensor is written by another compiled call")
    sharing = storage.sharing
    return sharing is None or not (sharing.read_only or (sharing.is_live() and not is_eager))
