"""From one recorded call to the function that repeats it: guards, one launch, an epilogue."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from stridewise.capture.admission import check_values
from stridewise.capture.direct.results import Rebuilder
from stridewise.capture.direct.script import NotProved, listed
from stridewise.capture.direct.tensors import COMPUTED, UNUSUAL, Known
from stridewise.capture.direct.world import World
from stridewise.capture.journal import Check, Journal, Run
from stridewise.capture.recorder import Recorder
from stridewise.capture.steps import Step
from stridewise.capture.traces import CompiledTrace
from stridewise.eager.autograd.history import history_of
from stridewise.eager.backends import GPUS, backend_of
from stridewise.eager.cuda import runtime as cuda
from stridewise.eager.memory import Array, flat_bytes
from stridewise.eager.spec import Spec
from stridewise.eager.storage import ACTIVE_RECORDERS, Storage

Entry = Callable[[Any, Any], Any]


class EntryWriter:
    """Adds statements to the script that holds a world's guards."""

    def __init__(self, world: World, journal: Journal, recorder: Recorder) -> None:
        if journal.obstacle is not None:
            raise NotProved(*journal.obstacle)
        for known in world.tensors.known:
            if known.standing == UNUSUAL:
                raise NotProved("it uses a tensor that has hooks, or is a view made under no_grad")
            if known.standing == COMPUTED and "backward" in world.names:
                raise NotProved("its backward pass leads into a tape from outside the call")
        self.world, self.script = world, world.script
        self.journal, self.recorder = journal, recorder
        self.rebuilder = Rebuilder(world, {})
        self.recipe = "None"
        self._numbers: dict[int, str] = {}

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
        self._effects(run)
        # Before the launch, so that an interrupt cannot leave a write that autograd knows not of.
        bumps = {
            id(each.counter): each
            for each in self.world.tensors.known
            if each.counter[0] != each.version
        }
        for known in bumps.values():
            self.script.statements.append(
                f"{known.name}._write_counter()[0] += {known.counter[0] - known.version}"
            )
        if run is not None:
            self._launch(run)
        for known in self.world.tensors.known:
            if known.tensor.grad is not known.grad:
                if "grad" not in self.world.names:
                    raise NotProved("it changes a gradient in a way that cannot be followed")
                gradient = self.rebuilder.build(known.tensor.grad)
                self.script.statements.append(
                    f"{self.script.call(history_of, known.name)}.grad = {gradient}"
                )

    def _known(self, storage: Storage) -> Known:
        if storage not in self.world.tensors.by_storage:
            raise NotProved("it writes to a tensor that was made from Python data")
        return self.world.tensors.by_storage[storage][0]

    def _place(self, storage: Storage, offset: int) -> tuple[str, str]:
        """Expressions for a storage and an offset in it, as they will be in later calls."""
        storage, start = self.journal.snapshots.get(storage, (storage, 0))
        if storage not in self.world.tensors.by_storage:
            # Made by the call itself from Python data, which the guards hold fixed.
            return self.script.constant(storage), str(offset + start)
        known = self._known(storage)
        return known.storage_name, known.offset_of(offset + start)

    def _array(self, storage: Storage, offset: int, spec: Spec, any_shape: bool) -> str:
        original, start = self.journal.snapshots.get(storage, (storage, 0))
        relatives = self.world.tensors.by_storage.get(original, [])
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
        view = backend_of(spec.device).view
        return self.script.call(view, flat, self.script.constant(spec), offset)

    def _arguments(self, trace: CompiledTrace, run: Run) -> str:
        arrays = [
            self._array(run.inputs[number].storage, run.inputs[number].offset + start, spec, True)
            for number, spec, start, _ in trace.windows
        ]
        for at in trace.variables:
            changing = self._numbers.get(at)
            arrays.append(
                self.script.call(np.array, changing)
                if changing
                else self.script.constant(np.array(run.numbers[at]))
            )
        return f"[{listed(arrays)}]"

    def _check(self, check: Check) -> None:
        script = self.script
        if check.peek is None:
            assert check.storage is not None
            values = self._array(check.storage, check.offset, check.spec, False)
        else:
            if any(
                at in self.journal.changing(check.peek.numbers) for at in check.peek.used_numbers()
            ):
                raise NotProved("it indexes or divides by something random")
            trace = check.peek.trace
            array = f"{script.call(trace.compiled, self._arguments(trace, check.peek))}[0]"
            values = self._view(script.call(flat_bytes, array), check.spec, check.offset)
        script.require(script.call(_passes, script.constant(check.step), check.position, values))

    def _effects(self, run: Run | None) -> None:
        places = self.journal.changing(run.numbers if run else ())
        names = [
            self.script.compute(self.script.call(effect)) for effect, _, _ in self.journal.effects
        ]
        self._numbers = {at: f"{names[effect]}[{item}]" for at, (effect, item) in places.items()}
        if run is not None and any(at in places for at, _ in run.trace.constants):
            raise NotProved("a number that changes is still built into its graph")

    def _launch(self, run: Run) -> None:
        script, trace = self.script, run.trace
        if trace.compiled.runner is None:
            raise NotProved("its graph is interpreted or verified")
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
            recorder = script.constant(self.recorder.recipe_recorder)
            parts = f"[{listed(places)}]", f"{arguments} + {results}", storages, recorder
            self.recipe = script.compute(script.call(trace.leave_recipe, *parts))


def _passes(step: Step, position: int, values: Array) -> bool:
    """If not, the body runs, and raises in its own place."""
    try:
        check_values(step, position, values)
    except Exception:
        return False
    return True


def _may_write(storage: Storage) -> bool:
    """Memory that NumPy shares may be another input's too."""
    storage.settle_readers("a tensor is written by another compiled call")
    return storage.sharing is None or not (storage.sharing.read_only or storage.sharing.is_live())
