"""Recording one operation on stand-ins, apart from whatever its thread is doing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from stridewise.capture.compile.translate import Translation, is_called, translate
from stridewise.capture.operations.kernels import Result, Sized, Wiring
from stridewise.capture.replay.admission import AdmittingTracer, OperandCheck, ValueCheck
from stridewise.capture.replay.steps import Step, Version
from stridewise.capture.replay.tracer import RunsEagerly
from stridewise.eager.capturing.effects import Varying
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.state import AUTOGRAD, ThreadState, local, recording
from stridewise.eager.core.storage import Storage
from stridewise.eager.core.tensor import Tensor, own
from stridewise.eager.generated.primitives import CALLS
from stridewise.eager.generated.table import Operation, Slot, map_arguments
from stridewise.eager.runtime.generator import Generator, default_generator
from stridewise.ir.graph import Graph


class Traced(NamedTuple):
    graph: Graph
    wiring: Wiring
    sized: Sized


def trace(operation: Operation) -> Traced | str:
    """The operation as one graph, or why it has to run as it is."""
    with _in_no_mode():
        try:
            return OperationTracer(operation.is_primitive).trace(operation)
        except RunsEagerly as refusal:
            return str(refusal.reason)


@contextlib.contextmanager
def _in_no_mode() -> Iterator[None]:
    outer, blank = local.state, ThreadState()
    blank.allowed &= ~AUTOGRAD
    try:
        local.state = blank
        yield
    finally:
        local.state = outer


class OperationTracer(AdmittingTracer):
    """Raises `RunsEagerly` of all that one launch would not repeat.

    A primitive's caller checks its indices and divisors. A composite must have something to fuse.
    """

    def __init__(self, is_primitive: bool) -> None:
        super().__init__(Step())
        self._is_primitive, self._operations = is_primitive, 0
        self._operands: list[Any] = []
        self._positions: dict[Storage, int] = {}
        self._checks: list[tuple[OperandCheck, int]] = []
        self._draws: list[tuple[int | None, int]] = []
        self._outputs: list[Version] = []

    def trace(self, operation: Operation) -> Traced:
        args, kwargs = map_arguments(self._stand_in, (operation.args, operation.kwargs))
        try:
            with recording(local.state, self):
                returned = operation.function(*args, **kwargs)
        except RunsEagerly:
            raise
        except Exception as error:  # If the arguments are at fault, the real call will say so.
            raise RunsEagerly(repr(error)) from error
        kind = type(returned) if isinstance(returned, (tuple, list)) else None
        results = list(map(self._result, returned if kind else [returned]))
        translation = self._translated()
        sized = Sized([each.spec for each in self._outputs], results, self._checks, self._draws)
        return Traced(translation.graph, self._wiring(translation, kind), sized)

    def _stand_in(self, value: Any) -> Any:
        if type(value) is not Slot:
            return value
        stand_in: Any
        if isinstance(value.spec, Spec):
            stand_in = own(None, value.spec)
            self._positions[stand_in._storage] = len(self._operands)
        elif value.spec is Generator:
            stand_in = Generator()
        else:
            stand_in = Varying(value.spec(1), (len(self._operands), 0))
        self._operands.append(stand_in)
        return stand_in

    def _result(self, value: Any) -> Result | int | None:
        if value is None:
            return None
        if not isinstance(value, Tensor):
            raise RunsEagerly("it returns more than tensors")
        if (at := self._positions.get(value._storage)) is not None and value is self._operands[at]:
            return at
        if (version := value._storage.version) is None or not version.spec.numel:
            raise RunsEagerly("it returns a view of an operand, or an empty tensor")
        if version not in self._outputs:
            self._outputs.append(version)
        output = self._outputs.index(version)
        return Result(output, value._spec, value._offset, value._base is not None)

    def _translated(self) -> Translation:
        inputs = list(self.inputs.values())
        written = [each for each in inputs if each.storage.recorder]
        if not self.inputs.keys() <= self._positions.keys():
            raise RunsEagerly("it reads a tensor that it was not given")
        if self._operations < (1 if self._is_primitive else 2) or not (self._outputs or written):
            raise RunsEagerly("there is nothing to fuse")
        # A kernel may store into the gaps what it read there, and another thread may own them.
        if not all(self._operands[self._positions[x.storage]]._spec.is_dense for x in written):
            raise RunsEagerly("its target has gaps")
        writes = [each.version for each in written]
        translation = translate(self._outputs, writes, self.numbers, self.sources)
        if any(inputs[window.number].offset + window.start for window in translation.windows):
            raise RunsEagerly("it skips the start of an operand")
        return translation

    def _wiring(self, translation: Translation, returns: type | None) -> Wiring:
        inputs = [self._positions[storage] for storage in self.inputs]
        sources = {at: self.sources[at][0] for at in translation.variables}
        integers = {x for at, x in sources.items() if type(self.numbers[at]) is int}
        written = [self._positions[storage] for storage in self.inputs if storage.recorder]
        return Wiring(
            tensors=[inputs[window.number] for window in translation.windows],
            numbers=[sources[at] for at in translation.variables],
            integers=sorted(at for at in integers if at < len(self._operands)),
            writes={at: self._operands[at]._version for at in written},
            apart=[(a, b) for a in written for b in self._positions.values() if a != b],
            returns=returns,
        )

    def prepare(self, step: Step) -> None:
        assert step.primitive is not None
        if is_called(step) and step.primitive.name not in CALLS:
            raise RunsEagerly(f"{step.primitive.name} has no generated code")
        super().prepare(step)
        self._operations += 1

    def check(self, step: Step, operands: Sequence[Any]) -> None:
        if self._is_primitive:
            return
        if any(type(operands[at]) is Varying for at in step.to_check):
            raise RunsEagerly("a number that changes must be checked")
        super().check(step, operands)

    def check_tensor(self, check: ValueCheck, tensor: Tensor) -> None:
        """A part of an operand is valid if all of it is."""
        at = self._positions.get(tensor._storage)
        if at is None or tensor._storage.recorder or tensor.dtype is not self._operands[at].dtype:
            raise RunsEagerly("a value that it computes must be checked")
        self._checks.append((check.by_itself(), at))

    def perform(self, effect: Callable[..., Sequence[Any]], args: Sequence[Any]) -> Sequence[Any]:
        if effect is not Generator._reserve:
            raise RunsEagerly("it has an effect")
        generator, count = args
        given = (at for at, each in enumerate(self._operands) if each is generator)
        first = len(self._operands) + 2 * len(self._draws)
        self._draws.append((None if generator is default_generator else next(given), count))
        return [Varying(1, (first, 0)), Varying(1, (first + 1, 0))]

    def note_obstacle(self, reason: str) -> None:
        raise RunsEagerly(reason)

    def note_warning(self) -> None:
        raise RunsEagerly("it gives a warning")
