"""From one recorded call to the function that repeats it: guards, one launch, an epilogue."""

from __future__ import annotations

from typing import Any

import numpy as np

from stridewise.capture.compile.traces import CompiledTrace
from stridewise.capture.direct import natives
from stridewise.capture.direct.guards import Guards
from stridewise.capture.direct.results import Rebuilder, contents_key
from stridewise.capture.direct.script import NotProved, listed
from stridewise.capture.direct.stores import lasting_stores
from stridewise.capture.direct.tensors import VARIABLE, Known, gradient_of
from stridewise.capture.replay.admission import ValueCheck
from stridewise.capture.replay.journal import Checked, Journal, Run
from stridewise.capture.replay.recorder import Recorder
from stridewise.eager.autograd.history import history_of
from stridewise.eager.capturing.effects import Access
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.storage import ACTIVE_RECORDERS, WRITING, Storage
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.cuda import runtime as cuda
from stridewise.eager.runtime.backends import GPUS, backend_of
from stridewise.eager.runtime.memory import Array, flat_bytes


class EntryWriter:
    """Adds statements to the script that holds a call's guards."""

    def __init__(self, guards: Guards, journal: Journal, recorder: Recorder) -> None:
        if journal.obstacle is not None:
            raise NotProved(*journal.obstacle)
        guards.finish()
        self._stores = lasting_stores(guards.sources.values(), guards.reads, guards.writes)
        self.guards, self.script = guards, guards.script
        self.journal, self.recorder = journal, recorder
        self.rebuilder = Rebuilder(guards)
        self.recipe = "None"
        self._effects: list[str] = []  # The variable that holds each one's numbers.

    def write_body(self) -> None:
        """Everything that can fail comes before anything that can be seen."""
        run = self.journal.run
        if GPUS and cuda.device_count() > 1:  # The current GPU is what plain "cuda" means.
            self.script.require(f"{self.script.call(cuda.current_index)} == {cuda.current_index()}")
        for check in self.journal.checks:
            self._check(check)
        for storage in run.written if run else ():
            name = self._known(storage).storage_name
            others = f"{name}.sharing or {name}.readers or {self.script.constant(ACTIVE_RECORDERS)}"
            self.script.require(f"not ({others}) or {self.script.call(_may_write, name)}")
        if self.journal.rewrites_untouched:
            self.script.lock = WRITING
        for function, args in self.journal.effects:
            names = map(self._effect_argument, args)
            self._effects.append(self.script.compute(self.script.call(function, *names)))
        # Before the launch, so that an interrupt cannot leave a write that autograd knows not of.
        written = [x for x in self.guards.tensors.known.values() if x.counter[0] != x.version]
        for known in {id(each.counter): each for each in written}.values():
            self.script.statements.append(
                f"{known.name}._write_counter()[0] += {known.counter[0] - known.version}"
            )
        if run is not None:
            self._launch(run)

    def assignments(self) -> list[str]:
        """Statements that leave what the call left in gradients, attributes and items."""
        build = self.rebuilder.build
        found = [place.assignment(build(value)) for place, value in self._stores]
        for known in self.guards.tensors.known.values():
            gradient = gradient_of(known.tensor)
            if gradient is not known.grad or Access.WRITE in known.accesses:
                history = f"{known.name}._history"
                if known.standing != VARIABLE:
                    history = self.script.call(history_of, known.name)
                found.append(f"{history}.grad = {build(gradient)}")
        return found

    def _effect_argument(self, value: Any) -> str:
        name = self.guards.name_of(value)
        if name is None or isinstance(value, Tensor):
            raise NotProved("it makes its optimizer or generator, or an option of one is a tensor")
        return name

    def _known(self, storage: Storage) -> Known:
        if storage not in self.guards.tensors.by_storage:
            raise NotProved("it writes to a tensor that was made from Python data")
        return self.guards.tensors.by_storage[storage][0]

    def _place(self, storage: Storage, offset: int) -> tuple[str, str]:
        """Expressions for a storage and an offset in it, as they will be in later calls."""
        storage, start = self.journal.snapshots.get(storage, (storage, 0))
        if storage not in self.guards.tensors.by_storage:
            # Made by the call itself from Python data, which the guards hold fixed.
            return self.script.constant(storage, contents_key(storage)), str(offset + start)
        known = self._known(storage)
        return known.storage_name, known.offset_of(offset + start)

    def _array(self, storage: Storage, offset: int, spec: Spec, any_shape: bool) -> str:
        original, start = self.journal.snapshots.get(storage, (storage, 0))
        relatives = self.guards.tensors.by_storage.get(original, [])
        if any(known.tensor.dtype is not spec.dtype for known in relatives):
            raise NotProved("it reads the bytes of one dtype as another")
        for known in relatives:
            own = known.tensor._spec
            is_alike = any_shape and own.is_dense and own.span == spec.span
            if known.offset == offset + start and (own is spec or is_alike):
                array = f"{known.name}._array"
                return f"{array} if {array} is not None else {known.name}._raw_array()"
        name, place = self._place(storage, offset)
        return self._view(f"{name}.bytes()", spec, place)

    def _view(self, flat: str, spec: Spec, offset: object) -> str:
        backend = self.script.constant(backend_of(spec.device))
        return f"{backend}.view({flat}, {self.script.constant(spec)}, {offset})"

    def _arguments(self, trace: CompiledTrace, run: Run) -> str:
        arrays = [
            self._array(run.inputs[number].storage, run.inputs[number].offset + start, spec, True)
            for number, spec, start, _ in trace.windows
        ]
        for at in trace.variables:
            number = np.array(run.numbers[at])
            if at in run.sources:
                effect, item = run.sources[at]
                dtype = self.script.constant(number.dtype)
                arrays.append(self.script.call(np.array, f"{self._effects[effect]}[{item}]", dtype))
            else:
                key = "array", natives.key_of(run.numbers[at])
                arrays.append(self.script.constant(number, key))
        return f"[{listed(arrays)}]"

    def _check(self, check: Checked) -> None:
        script = self.script
        if check.peek is None:
            assert check.storage is not None
            values = self._array(check.storage, check.offset, check.spec, False)
        else:
            if any(at in check.peek.sources for at in check.peek.used_numbers()):
                raise NotProved("it indexes or divides by something random")
            trace = check.peek.trace
            array = f"{script.call(trace.compiled, self._arguments(trace, check.peek))}[0]"
            values = self._view(script.call(flat_bytes, array), check.spec, check.offset)
        script.require(script.call(_passes, script.constant(check.check, check.check), values))

    def _launch(self, run: Run) -> None:
        script, trace = self.script, run.trace
        if trace.compiled.runner is None:
            raise NotProved("its graph is interpreted or verified")
        if any(at in run.sources for at, _ in trace.constants):
            raise NotProved("a number that changes is still built into its graph")
        arguments = script.compute(self._arguments(trace, run))
        results = script.compute(f"{script.constant(trace.compiled.runner)}({arguments})")
        arrays = {at: f"{results}[{place}]" for place, at in enumerate(trace.stored)}
        for at, storage in enumerate(run.storages):
            device = script.constant(storage.device)
            made = script.call(Storage, arrays.get(at), storage.nbytes(), device)
            self.rebuilder.fresh[storage] = script.compute(made)
        if trace.method is not None:
            places = [
                "({}, {})".format(*self._place(*each)) for each in trace.kept_windows(run.inputs)
            ]
            storages = f"[{listed(self.rebuilder.fresh.values())}]"
            recorder = script.constant(self.recorder.recipe_recorder, self.recorder.cache)
            parts = f"[{listed(places)}]", f"{arguments} + {results}", storages, recorder
            self.recipe = script.compute(
                script.call(CompiledTrace.leave_recipe, script.constant(trace), *parts)
            )


def _passes(check: ValueCheck, values: Array) -> bool:
    """If not, the body runs, and raises in its own place."""
    try:
        check(values)
    except Exception:
        return False
    return True


def _may_write(storage: Storage) -> bool:
    """Memory that NumPy shares may be another input's too."""
    storage.settle_readers("a tensor is written by another compiled call")
    return storage.sharing is None or not (storage.sharing.read_only or storage.sharing.is_live())
