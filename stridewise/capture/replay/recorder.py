"""The replay tier: the user's Python really runs, and its tensor operations wait.

They run, as one compiled graph, when Python needs a value and when the call ends. So a graph
break works anywhere, and side effects happen because Python performed them.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from stridewise.capture.compile.cache import TraceCache
from stridewise.capture.compile.traces import CompiledTrace, Demand
from stridewise.capture.compile.translate import is_fusible
from stridewise.capture.events import Break, Fallback, GraphBreakError, Observer, Split
from stridewise.capture.replay import admission
from stridewise.capture.replay.admission import AdmittingTracer, ValueCheck
from stridewise.capture.replay.journal import (
    Checked,
    EagerWrite,
    Effect,
    Journal,
    Place,
    Run,
    Unchanged,
)
from stridewise.capture.replay.reals import real_offset
from stridewise.capture.replay.rematerialization import RECALL, Recipe
from stridewise.capture.replay.snapshots import Snapshots
from stridewise.capture.replay.steps import Ending, Step, Version
from stridewise.capture.replay.tracer import Input, RunsEagerly, Tracer
from stridewise.capture.unwatched import unwatched
from stridewise.eager.capturing.effects import Varying
from stridewise.eager.capturing.interrupts import INTERRUPTS, modes_of, restore_modes
from stridewise.eager.capturing.reasons import OTHERWISE, Reason, remedy_for, used_elsewhere
from stridewise.eager.capturing.source import user_line
from stridewise.eager.capturing.trust import internal
from stridewise.eager.core import dtypes
from stridewise.eager.core.primitive import Attrs, Primitive
from stridewise.eager.core.spec import is_complex
from stridewise.eager.core.state import CAPTURE, TRANSFORM, local, recording
from stridewise.eager.core.storage import ACTIVE_RECORDERS, WRITING, Storage
from stridewise.eager.core.tensor import Tensor, wrap
from stridewise.eager.core.writes import WRITE
from stridewise.eager.runtime import platform, profiling
from stridewise.eager.runtime.backends import backend_of
from stridewise.eager.runtime.memory import Array, fits, flat_bytes, on_host
from stridewise.eager.runtime.ownership import has_only_holders

LONGEST_TRACE = 60_000
# A direct call stands for at most so many graphs, and checks values of at most so many elements.
MOST_RUNS, MOST_READ = 256, 64

_new_lock = type(threading.RLock())  # Without the Python of the factory, which each call would pay.
_VERSION = operator.attrgetter("version")


class StartAgain(Exception):
    """The trace was run while an operation was being recorded, so its operands have changed."""


class CannotWait(Exception):
    """NumPy shares the target of a write, so Python could look at it at any moment."""


class Progress:
    """How far the running of a trace has come, so that it can go on after an interrupt."""

    __slots__ = ("trace", "done", "is_computed", "is_hurried")

    def __init__(self) -> None:
        self.trace: CompiledTrace | None = None
        self.done: list[Any] = []  # The compiled graph's own notes.
        self.is_computed = self.is_hurried = False


@internal
class Recorder(AdmittingTracer):
    """Records on the thread that enters it. Any thread that needs a pending value can flush it."""

    writing: AbstractContextManager[object] = WRITING
    sizes_read: tuple[int, ...] = ()  # Those that values have decided, if the call is watched.

    def __init__(
        self,
        cache: TraceCache,
        fullgraph: bool = False,
        observer: Observer | None = None,
        journal: Journal | None = None,
    ) -> None:
        super().__init__(cache.root)
        self.cache, self.fullgraph, self.observer = cache, fullgraph, observer
        self.journal, self.takes_meta = journal, cache.takes_meta
        self.effects = 0  # How many have been performed.
        self._snapshots: Snapshots | None = None
        self.forbidden_break: GraphBreakError | None = None
        self.backward_scope = functools.partial(_capture_backward, cache)
        self.thread, self.is_idle = local.state, True
        self._lock = _new_lock()
        self._recalled: weakref.WeakKeyDictionary[Recipe, tuple[Tensor, ...]] | None = None

    def __enter__(self) -> Recorder:
        state = local.state
        state.recorder, state.included = self, state.included | CAPTURE
        ACTIVE_RECORDERS.add(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
        self.cache.count_call()
        if self.forbidden_break is not None and exception[0] is None:
            raise self.forbidden_break  # The function caught it.

    def close(self) -> None:
        state = self.thread
        state.recorder, state.included = None, state.included & ~CAPTURE
        try:
            self.run()
        finally:
            if not self.step.depth:  # If work still waits, writes must still find this recorder.
                ACTIVE_RECORDERS.discard(self)

    @contextlib.contextmanager
    def forbidding_breaks(self) -> Iterator[None]:
        outer, self.fullgraph = self.fullgraph, True
        try:
            yield
        finally:
            self.fullgraph = outer

    def record(self, primitive: Primitive, operands: Sequence[Any], attrs: Attrs) -> Any:
        """Nearly always, the step is in the trie already and there is nothing to decide."""
        key: list[Any] = [primitive, dtypes._default]
        numbers: tuple[Any, ...] = ()
        sources: tuple[Any, ...] = ()
        with self._lock:
            for operand in operands:
                if not isinstance(operand, Tensor):
                    if type(operand) is Varying:
                        sources += ((len(self.numbers) + len(numbers), operand.source),)
                        operand = operand.value
                    if type(operand) is int and not -(2**63) <= operand < 2**63:
                        break
                    key.append(operand.__class__)
                    numbers += (operand,)
                elif (storage := operand._storage).recorder is self and storage.version:
                    key.append((storage.version, operand._spec, operand._offset))
                elif (known := self.inputs.get(storage)) is not None:
                    key.append((known.version, operand._spec, operand._offset - known.offset))
                elif storage.recorder or storage.sharing or primitive is WRITE:
                    break  # It has to be admitted.
                elif self.step.depth + len(operands) < LONGEST_TRACE:
                    key.append(self.use_input(operand))
                else:
                    break
            else:
                step = self.step.children.get((*key, *attrs.items()) if attrs else tuple(key))
                if step is not None and step.is_routine:
                    self.step = step
                    self.numbers += numbers
                    if sources:
                        self.sources.update(sources)
                    return self.pending(step.results[0])
        if primitive is not WRITE:
            return unwatched(self._record_with_care, primitive, operands, attrs)
        with WRITING:  # No other thread may take the storage between admitting and recording.
            return unwatched(self._record_with_care, primitive, operands, attrs)

    def _record_with_care(self, primitive: Primitive, operands: Sequence[Any], attrs: Attrs) -> Any:
        try:
            operands = self._admit(primitive, operands)
            with self._lock:
                # A write stays with the update that it completes.
                if self.step.depth >= LONGEST_TRACE + (primitive is WRITE):
                    self._split(
                        "the graph reached its greatest length",
                        "this costs little; to compile less, compile only the body of the loop",
                    )
                    raise StartAgain
                return Tracer.record(self, primitive, operands, attrs)
        except StartAgain:
            return self.record(primitive, operands, attrs)
        except CannotWait:
            return self._write_at_once(*operands)
        except RunsEagerly as refusal:
            reason = refusal.reason
        return self._run_eagerly(primitive, operands, attrs, reason)

    def _admit(self, primitive: Primitive, operands: Sequence[Any]) -> Sequence[Any]:
        """Make operands from outside the trace safe to read later. This holds no lock."""
        admitted = list(operands)
        for at, operand in enumerate(operands):
            if not isinstance(operand, Tensor):
                continue
            storage, is_target = operand._storage, primitive is WRITE and at == 0
            if is_target and (storage.readers or len(ACTIVE_RECORDERS) > 1):
                storage.settle_readers(
                    used_elsewhere("another thread writes to a tensor"), but=self
                )
            if storage.recorder is self:
                continue
            if isinstance(storage.recorder, Recipe) and not is_target:
                recalled = self._recall(storage.recorder)[storage.version]
                admitted[at] = wrap(recalled._storage, operand._spec, operand._offset)
                continue
            if storage.recorder is not None:
                storage.settle(used_elsewhere("a tensor is used by another thread"))
            if storage.sharing is not None and storage.sharing.is_live():
                if is_target:
                    raise CannotWait
                admitted[at] = copy = self._snapshot(operand)
                if self.journal is not None:
                    self.journal.snapshots[copy._storage] = (storage, real_offset(operand))
        return admitted

    def _write_at_once(self, target: Tensor, source: Any) -> Tensor:
        reason = "a write to memory that NumPy shares, or another process, cannot wait"
        self._split(reason, "write to a clone() of it, or drop the array that shares it")
        operands = [target, source.value if type(source) is Varying else source]
        tensors = [each for each in operands if isinstance(each, Tensor)]
        is_busy = any(x._storage.recorder or x._storage.readers for x in tensors)
        if is_busy or type(source) is Varying or self.journal is None:
            self.note_obstacle(reason)
        else:
            places = [Place(x._storage, x._spec, x._offset) for x in tensors]
            self._note_run(EagerWrite(places[0], [source, *places[1:]][-1]))
        return self._write(target, operands[1])

    def _write(self, target: Tensor, source: Any) -> Tensor:
        with recording(local.state, None):
            if isinstance(source, Tensor):
                source._storage.settle(used_elsewhere("a tensor is used by another thread"))
            return WRITE.execute((target, source), {})

    def _note_run(self, run: Run | EagerWrite) -> None:
        assert self.journal is not None
        self.journal.runs.append(run)
        if len(self.journal.runs) > MOST_RUNS:
            self.note_obstacle(f"it is more than {MOST_RUNS} graphs")
        if self.journal.obstacle is not None:
            self.journal.runs.clear()  # They would only keep memory.

    def _snapshot(self, tensor: Tensor) -> Tensor:
        self._snapshots = self._snapshots or Snapshots()
        return self._snapshots.of(tensor)

    def perform(self, effect: Callable[..., Sequence[Any]], args: Sequence[Any]) -> Sequence[Any]:
        values, number = effect(*args), self.effects
        self.effects += 1
        if self.journal is not None:
            self.journal.effects.append(Effect(effect, args, values))
        if not all(type(value) in (int, float) for value in values):
            self.note_obstacle("its optimizer's learning rate is a tensor")
            return values
        return [Varying(value, (number, item)) for item, value in enumerate(values)]

    def note_obstacle(self, reason: str) -> None:
        if self.journal is not None:
            self.journal.note_obstacle(reason)
            if (watcher := local.state.watcher) is not None and self.thread is local.state:
                watcher.refuse(reason)

    def _recall(self, recipe: Recipe) -> tuple[Tensor, ...]:
        """Make a recipe part of this trace."""
        results = self._recalled.get(recipe) if self._recalled else None
        if results is None:
            results = self.record(RECALL, recipe.kept, {"method": recipe.method})
            self._recalled = self._recalled or weakref.WeakKeyDictionary()
            self._recalled[recipe] = results
        return results

    def prepare(self, step: Step) -> None:
        super().prepare(step)
        if admission.crosses_devices(step):
            if step.primitive is WRITE or not all(each.step.is_input for each in step.reads):
                self._split("a copy between devices needs its operand")
            raise RunsEagerly("it copies between devices")
        if self.step.device not in (None, step.device):
            self._split(f"a graph has one device, and the next operation is on {step.device}")
            raise StartAgain
        has_more_to_do = step.to_check or step.several or step.primitive is WRITE
        has_more_to_do = has_more_to_do or any(map(is_complex, step.specs))
        step.is_routine = not has_more_to_do and step.depth < LONGEST_TRACE
        self.cache.steps += 1

    def check(self, step: Step, operands: Sequence[Any]) -> None:
        """Raise now what eager mode would raise now, though the result may never be used."""
        try:
            super().check(step, operands)
        except StartAgain:
            raise
        except Exception:
            self.note_obstacle("an operation failed on its values")
            raise

    def check_tensor(self, check: ValueCheck, tensor: Tensor) -> None:
        """If the values are cheap to compute by themselves, the rest of the trace still waits."""
        storage, spec, offset = tensor._storage, tensor._spec, tensor._offset
        version, where = storage.version, (spec, offset, self._count_runs())
        if storage.recorder is not self:
            checked, values = Checked(check.by_itself(), *where, storage), self._values(tensor)
        elif check.is_of_a_factorization:
            # A recipe would keep a call that goes on to its backward pass from being direct.
            remedy = "inv_ex, solve_ex and cholesky_ex report a failure without raising"
            self._split("a factorization must be checked for failure", remedy, stores_all=True)
            raise StartAgain
        elif version is None or version.step.weight > admission.CHEAP_TO_PEEK:
            remedy = "compute the operand before the call, or with arange or argmax"
            self._split("an index or a divisor must be checked, and is costly to compute", remedy)
            raise StartAgain
        else:
            trace = self._compiled(version.step, Demand((version,)))
            run = Run(trace, list(self.inputs.values()), self.numbers, self.sources)
            checked, values = Checked(check.by_itself(), *where, peek=run), self._peek(run, tensor)
            if self.observer is not None:
                reason = "an index or a divisor is computed by itself first, to be checked"
                self.observer.splits.append(Split(reason, user_line()))
        if self.journal is not None:
            self.journal.checks.append(checked)
        if values is not None:
            checked.check(values)

    def _values(self, tensor: Tensor) -> Array:
        return tensor._raw_array()

    def _peek(self, run: Run, tensor: Tensor) -> Array:
        arguments = run.trace.arguments(run.inputs, run.numbers)
        (array,) = self._launch(run.trace, run.inputs, arguments, [])
        return backend_of(tensor.device).view(flat_bytes(array), tensor._spec, tensor._offset)

    def _count_runs(self) -> int:
        return 0 if self.journal is None else len(self.journal.runs)

    def look_at(self, tensor: Tensor, reason: str, stores_all: bool = False) -> Array:
        """A direct call can go on past this, on the assumption that it finds the same values."""
        storage, spec = tensor._storage, tensor._spec
        if self.journal is None and storage.recorder is self:
            self._break(reason, stores_all)
            if storage.recorder is None and not tensor._offset and fits(storage.memory, spec):
                return storage.memory
        is_own = storage.recorder in (None, self) and not storage.keys & TRANSFORM
        if self.journal is None or not is_own or not 0 < spec.numel <= MOST_READ:
            return tensor._read(reason)
        if storage.recorder is self:
            made = self.journal.made()
            if any(each.recorder is self and each not in made for each in self.inputs):
                self.note_obstacle(reason)  # A write to what is older could not be taken back.
            self._break(reason, stores_all)
        values = self._seen(tensor)
        check = Unchanged(values.tobytes())
        self.journal.checks.append(
            Checked(check, spec, tensor._offset, self._count_runs(), storage)
        )
        self.journal.reads.append((values.copy(), reason, user_line()))
        return values

    def size_from(self, count: Tensor, reason: str) -> int:
        """A recipe would keep a call that goes on to its backward pass from being direct."""
        size = int(self.look_at(count, reason, stores_all=True).item())
        if self.journal is not None:
            self.sizes_read += (size,)
        return size

    def _seen(self, tensor: Tensor) -> Array:
        return on_host(tensor._raw_array())

    def _run_eagerly(
        self, primitive: Primitive, operands: Sequence[Any], attrs: Attrs, reason: str | None
    ) -> Any:
        why = Reason(f"{primitive.name} runs eagerly: {reason}", remedy_for(reason or ""))
        self.note_obstacle(why if reason else f"{primitive.name} runs eagerly")
        for operand in operands:
            if isinstance(operand, Tensor) and operand._spec.numel:
                operand._storage.settle(why)
        if reason is not None and self.observer is not None:
            self.observer.fallbacks.append(Fallback(primitive.name, reason, user_line()))
        if primitive is WRITE and operands[0]._spec.numel:
            operands[0]._storage.settle_readers(why)
        operands = [each.value if type(each) is Varying else each for each in operands]
        with recording(local.state, None):
            return primitive.execute(operands, attrs)

    def flush(self, reason: str) -> None:
        """A graph break."""
        self.note_obstacle(reason)
        self._break(reason)

    def _break(self, reason: str, stores_all: bool = False) -> None:
        if self.thread is local.state:
            self.run(stores_all)
        else:
            with WRITING:
                self.run()
        if not (self.fullgraph or self.observer) or local.state.recorder is not self:
            return
        found = Break(reason, user_line())
        if self.observer is not None:
            self.observer.breaks.append(found)
        if self.fullgraph:
            self.forbidden_break = GraphBreakError(f"{found} (fullgraph=True forbids breaks)")
            raise self.forbidden_break

    def _split(self, reason: str, remedy: str = OTHERWISE, stores_all: bool = False) -> None:
        """End a graph for a reason of our own, which `fullgraph` does not hold against the user."""
        if self.observer is not None and self.step.depth:
            self.observer.splits.append(Split(Reason(reason, remedy), user_line()))
        self.run(stores_all)

    def run(self, stores_all: bool = False) -> None:
        """Compute every pending storage that the program still has, and start a new trace."""
        with self._lock:
            self._recalled, self.is_idle = None, self.is_idle and not self.step.depth
            outputs: list[Storage] = []
            saved: list[Storage] = []
            for reference in self.made:
                if (storage := reference()) is not None and storage.recorder is self:
                    # Beside the tape's references, there is the variable.
                    is_only_saved = has_only_holders(reference, storage.saves + 1)
                    (saved if is_only_saved and not stores_all else outputs).append(storage)
            written: list[Input] = []
            for given in self.inputs.values():
                if given.storage.recorder is self:
                    written.append(given)
            progress, modes = Progress(), modes_of(local.state)
            try:
                if saved or written or not self._end_as_before(outputs, progress):
                    self._finish(outputs, saved, written, progress)
            except INTERRUPTS:
                # The program has moved on as if this work were done, so it must be.
                restore_modes(local.state, modes)
                progress.is_hurried = True
                self._finish(outputs, saved, written, progress)
                raise
            finally:
                if self.step.depth:  # It has failed, or been interrupted once more.
                    self._release([*outputs, *saved, *[each.storage for each in written]])

    def _end_as_before(self, outputs: list[Storage], progress: Progress) -> bool:
        """The short way, which each trip of a loop that tests a value takes.

        It changes nothing that was there, so after an interrupt the long way can start afresh.
        """
        ending = self.step.ending
        if ending is None or self.journal or self.observer or profiling.is_active():
            return False
        versions, trace, launch = ending
        if versions != [*map(_VERSION, outputs)] or (
            trace.constants and trace.changed(self.numbers)
        ):
            return False
        self.cache.touch(self.step)
        results = launch(trace.arguments([*self.inputs.values()], self.numbers))
        for storage, array in zip(outputs, results):
            storage.memory = array
        progress.is_computed = True
        self._release(outputs)
        return True

    def _finish(
        self, outputs: list[Storage], saved: list[Storage], written: list[Input], progress: Progress
    ) -> None:
        if (outputs or saved or written) and not progress.is_computed:
            self._compute(outputs, saved, written, progress)
            progress.is_computed = True
        self._release([*outputs, *saved, *[each.storage for each in written]])

    def _release(self, storages: list[Storage]) -> None:
        for storage in storages:
            if storage.recorder is self:
                storage.mark_computed()
        self._snapshots = None
        self.start(self.cache.root)

    def _compute(
        self, outputs: list[Storage], saved: list[Storage], written: list[Input], progress: Progress
    ) -> None:
        if progress.trace is None:
            demand = Demand(*[(*map(_VERSION, group),) for group in (outputs, written, saved)])
            progress.trace = self._compiled(self.step, demand, progress.is_hurried)
            if not (saved or written or self.journal) and (launch := progress.trace.plain_launch):
                self.step.ending = Ending([*demand.outputs], progress.trace, launch)
        trace, inputs, storages = progress.trace, list(self.inputs.values()), outputs + saved
        if self.journal is not None:
            targets = [each.storage for each in written]
            self._note_run(Run(trace, inputs, self.numbers, self.sources, storages, targets))
            self.journal.rewrites_untouched |= any(_rewrites_untouched(x.version) for x in written)
        self._execute(trace, inputs, storages, progress)

    def _compiled(self, step: Step, demand: Demand, is_hurried: bool = False) -> CompiledTrace:
        inputs = self.inputs.values()
        trace = self.cache.compiled(step, demand, self.numbers, self.sources, is_hurried, inputs)
        if self.journal is not None:
            self.journal.traces.append(trace)
        return trace

    def _execute(
        self, trace: CompiledTrace, inputs: list[Input], storages: list[Storage], progress: Progress
    ) -> None:
        arguments = trace.arguments(inputs, self.numbers)
        results = self._launch(trace, inputs, arguments, progress.done)
        for at, array in zip(trace.stored, results):
            storages[at].memory = array
        if trace.method is not None:
            places, arrays = trace.kept_windows(inputs), arguments + results
            trace.leave_recipe(places, arrays, storages, self.recipe_recorder)

    @property
    def recipe_recorder(self) -> Callable[[], Recorder]:
        return functools.partial(Recorder, self.cache.backward)

    def _launch(
        self, trace: CompiledTrace, inputs: Sequence[Input], arguments: list[Array], done: list[Any]
    ) -> list[Array]:
        if self.observer is not None:
            self.observer.traces.append(trace)
        return trace.compiled(arguments + trace.prepared(inputs, arguments), done)


def _rewrites_untouched(version: Version) -> bool:
    """Whether an eager kernel updates a copy of an input, all of which is then written back."""
    while version.step.primitive is WRITE:
        version, *sources = version.step.reads
        primitives = [each.step.primitive for each in sources]
        if any(each and each.update and not is_fusible(each) for each in primitives):
            return True
    return False


def _unlock_orphans() -> None:
    """The child of a fork has the recorders of all threads, but only one of the threads."""
    for recorder in ACTIVE_RECORDERS:
        if isinstance(recorder, Recorder) and recorder.thread is not local.state:
            recorder._lock = _new_lock()


platform.at_fork(after_in_child=_unlock_orphans)


def _capture_backward(forward: TraceCache) -> AbstractContextManager[object]:
    return contextlib.nullcontext() if forward.backward.gave_up else Recorder(forward.backward)
