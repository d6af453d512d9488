"""Recording one operation on stand-ins, apart from whatever its thread is doing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from stridewise.capture.compile.translate import is_called
from stridewise.capture.replay.admission import AdmittingTracer, OperandCheck, ValueCheck
from stridewise.capture.replay.steps import Step
from stridewise.capture.replay.tracer import RunsEagerly
from stridewise.eager.capturing.effects import Varying
from stridewise.eager.core.spec import OperandSpec, Spec
from stridewise.eager.core.state import AUTOGRAD, ThreadState, local, recording
from stridewise.eager.core.tensor import Tensor, own
from stridewise.eager.generated.primitives import CALLS
from stridewise.eager.runtime.generator import Generator, default_generator


class OperationTracer(AdmittingTracer):
    """Raises `RunsEagerly` of all that one launch would not repeat.

    A number's source is its position among the operands, which are followed by each draw's seed
    and start. With `trusts_values`, the caller checks indices and divisors.
    """

    def __init__(self, specs: Sequence[OperandSpec], trusts_values: bool) -> None:
        super().__init__(Step())
        self.trusts_values = trusts_values
        self.stand_ins = [_stand_in(spec, at) for at, spec in enumerate(specs)]
        tensors = [(at, x) for at, x in enumerate(self.stand_ins) if isinstance(x, Tensor)]
        self.positions = {tensor._storage: at for at, tensor in tensors}
        self.checks: list[tuple[OperandCheck, int]] = []
        self.draws: list[tuple[int | None, int]] = []  # The generator's position, and a count.
        self.operations = 0

    def trace(self, function: Callable[..., Any]) -> Any:
        try:
            with recording(local.state, self):
                returned = function(*self.stand_ins)
        except Exception as error:  # If the arguments are at fault, the real call will say so.
            raise RunsEagerly(str(error)) from error
        if not self.inputs.keys() <= self.positions.keys():
            raise RunsEagerly("it reads a tensor that it was not given")
        return returned

    def prepare(self, step: Step) -> None:
        assert step.primitive is not None
        if is_called(step) and step.primitive.name not in CALLS:
            raise RunsEagerly(f"{step.primitive.name} has no generated code")
        super().prepare(step)
        self.operations += 1

    def check(self, step: Step, operands: Sequence[Any]) -> None:
        if self.trusts_values:
            return
        if any(type(operands[at]) is Varying for at in step.to_check):
            raise RunsEagerly("a number that changes must be checked")
        super().check(step, operands)

    def check_tensor(self, check: ValueCheck, tensor: Tensor) -> None:
        """A part of an operand is valid if all of it is."""
        at = self.positions.get(tensor._storage)
        if at is None or tensor._storage.recorder or tensor.dtype is not self.stand_ins[at].dtype:
            raise RunsEagerly("a value that it computes must be checked")
        self.checks.append((check.by_itself(), at))

    def perform(self, effect: Callable[..., Sequence[Any]], args: Sequence[Any]) -> Sequence[Any]:
        if effect is not Generator._reserve:
            raise RunsEagerly("it has an effect")
        generator, count = args
        given = (at for at, each in enumerate(self.stand_ins) if each is generator)
        first = len(self.stand_ins) + 2 * len(self.draws)
        self.draws.append((None if generator is default_generator else next(given), count))
        return [_stand_in(int, first), _stand_in(int, first + 1)]

    def note_obstacle(self, reason: str) -> None:
        raise RunsEagerly(reason)


def _stand_in(spec: OperandSpec, position: int) -> Any:
    if isinstance(spec, Spec):
        return own(None, spec)
    return Generator() if spec is Generator else Varying(spec(1), (position, 0))


class in_no_mode:
    """Set all this thread's modes aside, gradients too."""

    def __enter__(self) -> None:
        self._outer, blank = local.state, ThreadState()
        blank.allowed &= ~AUTOGRAD
        local.state = blank

    def __exit__(self, *exception: object) -> None:
        local.state = self._outer
