"""From one recorded call to the function that repeats it: guards, launches, an epilogue."""

from __future__ import annotations

from typing import Any

from stridewise.capture.direct.guards import Guards
from stridewise.capture.direct.script import NotProved
from stridewise.capture.direct.stores import lasting_stores
from stridewise.capture.direct.tensors import VARIABLE, gradient_of
from stridewise.capture.direct.writing.checks import stacked
from stridewise.capture.direct.writing.launches import Launches
from stridewise.capture.direct.writing.results import Rebuilder
from stridewise.capture.dynamic.shadow import Symbols
from stridewise.capture.replay.journal import EagerWrite, Journal, Run
from stridewise.capture.replay.recorder import Recorder
from stridewise.eager.autograd.history import history_of, make_variable
from stridewise.eager.capturing.effects import Access
from stridewise.eager.core.devices import CPU
from stridewise.eager.core.dtypes import DType
from stridewise.eager.core.storage import WRITING, Storage
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.cuda import runtime as cuda
from stridewise.eager.ops.creation import interchange
from stridewise.eager.runtime.backends import GPUS


class EntryWriter:
    """Adds statements to the script that holds a call's guards.

    With symbols, it is written from the call's shadow, whose tensors stand for the real ones.
    """

    def __init__(self, guards: Guards, recorder: Recorder) -> None:
        assert recorder.journal is not None
        if recorder.journal.obstacle is not None:
            raise NotProved(*recorder.journal.obstacle)
        guards.finish()
        self._stores = lasting_stores(guards)
        self.guards, self.script = guards, guards.script
        guards.numbers.note_late_sizes(recorder.sizes_read)
        self.symbols = Symbols(guards, recorder) if guards.numbers.has_symbols else None
        self.recorder = recorder if self.symbols is None else self.symbols.recorder
        self.journal: Journal = self.recorder.journal  # type: ignore[assignment]
        self.rebuilder = Rebuilder(guards, self.symbols.twin_of if self.symbols else lambda x: x)
        self.launches = Launches(guards, self.recorder, self.rebuilder)

    def write_body(self) -> None:
        """Everything that can fail comes before anything that can be seen.

        So the graphs that come before a check run on speculation, and may only make new tensors.
        """
        script, runs, checks = self.script, self.journal.runs, self.journal.checks
        if GPUS and cuda.device_count() > 1:  # The current GPU is what plain "cuda" means.
            script.require(f"{script.call(cuda.current_index)} == {cuda.current_index()}")
        self._refuse_lost_recipes()
        self._write_literals(0)
        early = max([check.runs_before for check in checks], default=0)
        self._write_checks(early)
        for run in runs[early:]:
            self.launches.guard_writes(run)
        if self.journal.rewrites_untouched:
            script.lock = WRITING
        for function, args, _ in self.journal.effects:
            names = map(self._effect_argument, args)
            self.launches.effects.append(script.compute(script.call(function, *names)))
        for known in self.guards.tensors.known.values():
            if known.has_become_a_variable:
                script.statements.append(script.call(make_variable, known.name))
        # Before the launch, so that an interrupt cannot leave a write that autograd knows not of.
        written = [x for x in self.guards.tensors.known.values() if x.counter[0] != x.version]
        for known in {id(each.counter): each for each in written}.values():
            script.statements.append(
                f"{known.name}._write_counter()[0] += {known.counter[0] - known.version}"
            )
        for run in runs[early:]:
            self.launches.run(run)

    def _write_checks(self, early: int) -> None:
        script, speculation = self.script, self.recorder.cache.speculation
        if early:
            if speculation.credit <= 0:
                raise NotProved("it branches on values, and too often another way than before")
            script.require(f"{script.constant(speculation)}.credit > 0")
        checks = self.journal.checks if self.symbols else stacked(self.journal.checks)
        for at in range(early + 1):
            for count, check in enumerate(checks, 1):
                if check is not None and check.runs_before == at:
                    self.launches.check(check)
                    self._write_literals(count)
            if at < early:
                self._speculate(self.journal.runs[at])
        if early:
            script.statements.append(f"{script.constant(speculation)}.win({early})")

    def _write_literals(self, checks: int) -> None:
        """Those that the call made after so many checks."""
        script = self.script
        for storage, data, dtype, checks_before in self.symbols.literals if self.symbols else ():
            if checks_before == checks:
                made = script.call(_filled, script.sized(data), script.constant(dtype))
                self.rebuilder.fresh[storage] = script.look_up(made)

    def _refuse_lost_recipes(self) -> None:
        """Only the tape of a later call knows what to do with a recipe."""
        kept: set[Storage] = set()
        for run in self.journal.runs:
            if kept and (self.guards.tensors.has_backward_pass or not kept.isdisjoint(run.written)):
                raise NotProved("it is several graphs, and one needs what another does not store")
            if isinstance(run, Run) and run.trace.method is not None:
                kept |= {*run.storages, *[x for x, _ in run.trace.kept_windows(run.inputs)]}

    def _speculate(self, run: Run | EagerWrite) -> None:
        is_pure = (
            isinstance(run, Run)
            and all(each in self.rebuilder.fresh for each in run.written)
            and run.sources.keys().isdisjoint(run.used_numbers())
        )
        if not is_pure:
            _, reason, line = [(None, "an index must be checked", None), *self.journal.reads][-1]
            raise NotProved(f"{reason}, after a write or something random", line)
        self.launches.run(run)
        self.script.speculate()

    def assignments(self) -> list[str]:
        """Statements that leave what the call left in gradients, attributes and items."""
        found = [place.assignment(self._stored(place, value)) for place, value in self._stores]
        for known in self.guards.tensors.known.values():
            gradient = gradient_of(known.tensor)
            if gradient is not known.grad or Access.WRITE in known.accesses:
                history = f"{known.name}._history"
                if known.standing != VARIABLE:
                    history = self.script.call(history_of, known.name)
                found.append(f"{history}.grad = {self.rebuilder.build_own(gradient)}")
        return found

    def _stored(self, place: Any, value: Any) -> str:
        """A counter is read again, so that it loses no other thread's count."""
        old = self.guards.reads.get(getattr(place, "expression", ""), (None, None))[1]
        if self.symbols and (step := self.symbols.increment(old, value)) is not None:
            return f"{place.expression} + {step}"
        return self.rebuilder.build(value)

    def _effect_argument(self, value: Any) -> str:
        name = self.rebuilder.name_of(value)
        if name is None or isinstance(value, Tensor):
            raise NotProved("it makes its optimizer or generator, or an option of one is a tensor")
        return name


def _filled(data: Any, dtype: DType) -> Storage:
    """A number that does not fit is a miss, so that the body raises in its own place."""
    try:
        return interchange.tensor(data, dtype=dtype, device=CPU)._storage
    except RuntimeError as error:
        raise ValueError(*error.args) from error
