"""A recorder that never runs anything. What `compile` would run at once is an error here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from stridewise.capture.compile.fourier import is_generated_transform
from stridewise.capture.compile.small_matrices import is_small_algebra
from stridewise.capture.compile.translate import is_called
from stridewise.capture.events import Break
from stridewise.capture.replay import admission
from stridewise.capture.replay.admission import AdmittingTracer, ValueCheck
from stridewise.capture.replay.reals import has_complex
from stridewise.capture.replay.steps import Step, Use, Version, steps_behind
from stridewise.capture.replay.tracer import RunsEagerly
from stridewise.eager.capturing.source import user_line
from stridewise.eager.core import dtypes
from stridewise.eager.core.devices import CPU
from stridewise.eager.core.primitive import Attrs, Primitive
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.state import local, recording
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.shared.validation import WITHIN, Range
from stridewise.eager.runtime.profiling import operator_calls
from stridewise.export._contents import ERRORS
from stridewise.export._errors import ExportError
from stridewise.export._vocabulary import CALLS

LARGEST_MATRIX = 8  # Its factorization is unrolled into thousands of operations.


class RecordedCheck(NamedTuple):
    failed: Use
    culprit: Use
    error: str
    message: str


class StrictRecorder(AdmittingTracer):
    """Checks on values become part of the trace, since there are no values to check."""

    is_exporting = True
    followed = ("copy",)  # Other ranges might hold only at the sizes that are sampled.

    def __init__(self) -> None:
        super().__init__(Step())
        self.arguments: list[tuple[Spec, Version | None]] = []
        self.checks: list[RecordedCheck] = []
        self._due: list[tuple[ValueCheck, Tensor]] = []
        self.refusal: ExportError | None = None  # Kept, in case the model catches it.
        self.is_finished = False

    def refuse(self, problem: str) -> NoReturn:
        self.refusal = self.refusal or ExportError(problem)
        raise self.refusal

    def add_argument(self, stand_in: Tensor) -> None:
        self.arguments.append((stand_in._spec, self.use_input(stand_in)[0]))

    def depends_on_arguments(self, tensor: Tensor) -> bool:
        version = self.use_of(tensor).version
        steps = set(steps_behind([version] if version else []))
        return any(each is not None and each.step in steps for _, each in self.arguments)

    def use_of(self, tensor: Tensor) -> Use:
        """A tensor's present contents, whatever is written to it later."""
        storage = tensor._storage
        if storage.recorder is self and storage.version is not None:
            use = Use(storage.version, tensor._spec, tensor._offset)
        else:
            use = Use(*self.use_input(tensor))
        if (
            use.version is not None
            and use.version.spec.dtype.to_real() is not use.spec.dtype.to_real()
        ):
            self.refuse("a result reads the bytes of one dtype as another")
        return use

    def record(self, primitive: Primitive, operands: Sequence[Any], attrs: Attrs) -> Any:
        for each in operands:
            if isinstance(each, Tensor) and each._storage.recorder not in (None, self):
                with recording(local.state, None):
                    each._storage.settle("a tensor is used by export")
        try:
            result = super().record(primitive, operands, attrs)
        except RunsEagerly as refusal:
            if refusal.reason is not None:
                self._refuse_eager(primitive, refusal.reason)
            with recording(local.state, None):  # It has no elements, or it fails.
                return primitive.execute(operands, attrs)
        due, self._due = self._due, []
        for check, tensor in due:
            self._record_check(*check, tensor)
        return result

    def check_tensor(self, check: ValueCheck, tensor: Tensor) -> None:
        self._due.append((check, tensor))  # Its operations must come after the step's own.

    def prepare(self, step: Step) -> None:
        super().prepare(step)
        if step.device is not CPU or admission.crosses_devices(step):
            raise RunsEagerly("only CPU tensors can be exported")
        if is_called(step) and not _is_storable_call(step):
            raise RunsEagerly("there is no generated code for it")

    def _refuse_eager(self, primitive: Primitive, reason: str) -> NoReturn:
        called = (name for name, _ in operator_calls() if not name.startswith("_"))
        name = next(called, primitive.name)  # The user wrote `topk`, and knows of no `ranked`.
        self.refuse(f"eager fallback at {user_line()}: {name} runs eagerly: {reason}")

    def _record_check(self, step: Step, position: int, values: Tensor) -> None:
        primitive = step.primitive
        if primitive is WITHIN or "bounds" in step.attrs:
            allowed = step.attrs["allowed"] if primitive is WITHIN else _indices(step, position)
            values = values if values.is_floating_point() else values.long()
            bad, error, message = _outside(values, allowed), allowed.error, allowed.message
        else:
            bad, error, message = values == 0, RuntimeError, "integer division or modulo by zero"
        if values.numel():
            values = values.to(dtypes.float64 if values.is_floating_point() else dtypes.int64)
            failed, culprit = bad.any(), where(bad, values, values.amin()).amax()
            text = f"{message} (at {user_line()})"
            name = next(
                each.__name__ for each in (*error.__mro__, RuntimeError) if each in ERRORS.values()
            )
            found = RecordedCheck(self.use_of(failed), self.use_of(culprit), name, text)
            self.checks.append(found)

    def flush(self, reason: str) -> None:
        if self.is_finished:
            raise RuntimeError("this tensor has no values: it was made while a model was exported")
        self.refuse(str(Break(reason, user_line())))

    note_obstacle = flush  # Even a weight's value may differ when the program runs.

    def perform(self, effect: Callable[..., Sequence[Any]], args: Sequence[Any]) -> Sequence[Any]:
        self.refuse(
            f"{user_line()} draws random numbers or steps an optimizer, which a program cannot; "
            "call eval() on a model with dropout, and pass noise in as an argument"
        )


def _is_storable_call(step: Step) -> bool:
    """The format has some calls by name. Some others are written out in simpler operations."""
    assert step.primitive is not None
    is_written_out = is_generated_transform(step) or is_small_algebra(step, LARGEST_MATRIX)
    return is_written_out or (step.primitive.name in CALLS and not has_complex(step))


def _indices(step: Step, position: int) -> Range:
    """What an operand of `index` or `index_put` may be. The indices are the last operands."""
    assert step.primitive is not None
    bounds, source = step.attrs["bounds"], step.operands[0]
    assert isinstance(source, Use)
    size = source.spec.shape[position - step.primitive.checked.start]
    message = f"index {{}} is out of bounds for a dimension with size {size}"
    return Range(-size if bounds.allows_negative else 0, size - 1, bounds.error, message)


def _outside(values: Tensor, allowed: Range) -> Tensor:
    inside = (values >= allowed.low) & (values <= allowed.high)
    if (exempt := allowed.exempt) is not None:
        inside = inside | (values != values if exempt != exempt else values == exempt)
    return ~inside
