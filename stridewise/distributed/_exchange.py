"""Communication as an operation on tensors, which a compiled graph can hold.

A graph has no effects: it drops what nothing needs, and orders the rest by their operands. So
every exchange reads one tensor, `ORDER`, and writes it back. That chains the exchanges in the
order of their calls, and since a write must be left behind, none of them is ever dead.
"""

from __future__ import annotations

import datetime
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from stridewise.distributed._channel import CHANNELS, Channel
from stridewise.distributed._progress import ENGINE, Operation
from stridewise.distributed._protocols import Arrays, Protocol
from stridewise.eager.capturing.effects import guarded
from stridewise.eager.capturing.trust import trusted
from stridewise.eager.core import dtypes
from stridewise.eager.core.devices import CPU
from stridewise.eager.core.primitive import CACHED_RULES, Attrs, Primitive
from stridewise.eager.core.spec import OperandSpec, Spec, make_spec
from stridewise.eager.core.tensor import Tensor, own
from stridewise.eager.core.writes import write
from stridewise.eager.runtime.backends import Backend
from stridewise.eager.runtime.memory import Array

if TYPE_CHECKING:
    from stridewise.distributed._groups import ProcessGroup

ORDER = own(np.zeros(1, np.int64), make_spec((1,), dtypes.int64))


class Exchange(NamedTuple):
    """An exchange, but for its data."""

    channel: int
    label: str
    protocol: Protocol

    def __str__(self) -> str:
        return self.label

    def start(self, arrays: Arrays) -> Operation:
        channel = open_channel(self.channel)
        start = channel.start_collective if self.protocol.is_collective else channel.start_message
        return start(self.label, self.protocol.steps(channel, arrays))


class Communicate(Primitive):
    def run(
        self,
        backend: Backend,
        specs: Sequence[OperandSpec],
        arrays: Sequence[Array],
        attrs: Attrs,
        result: Any,
    ) -> Any:
        """The results are parts of a new array, so they are used as they are."""
        received = ENGINE.finish(attrs["plan"].start(arrays[1:]))
        return [np.zeros(1, np.int64), *received[: len(result) - 1]]


COMMUNICATE = Communicate(
    "distributed::communicate",
    "order, *tensors",
    rule=lambda order, *specs, plan: (order, *plan.protocol.wanted),
)


def exchange(
    group: ProcessGroup,
    kind: type[Protocol],
    name: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    *options: Any,
    async_op: bool = False,
) -> Work | None:
    """Follow a protocol, and write its results to `outputs`. The options are its own fields."""
    route = group._channel_number, group._order
    return _exchange(*route, kind, name, inputs, outputs, options, async_op)


@trusted
def _exchange(
    channel: int,
    chain: Tensor,
    kind: type[Protocol],
    name: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    options: Sequence[Any],
    async_op: bool,
) -> Work | None:
    plan = _plan(channel, kind(name, _specs(inputs), _specs(outputs), *options))
    for work in list(_undelivered) if guarded(_has_undelivered) else ():
        if work._must_precede(plan, [*inputs, *outputs]):
            work.wait()
    if async_op:
        finish_deferred(f"{name}(async_op=True) starts at once")
        arrays = [np.array(each.detach().to(CPU)._read(f"{name} needs values")) for each in inputs]
        return Work(plan.start(arrays), outputs, plan)
    on_host = [each.detach().to(CPU) for each in inputs]
    order, *results = COMMUNICATE.several(chain, *on_host, plan=plan)
    write(chain, order)
    _deliver(outputs, results)
    return None


def finish_deferred(reason: str) -> None:
    """Run the exchanges that a compiled call has put off, before one that cannot wait."""
    ORDER._storage.settle(reason)


def open_channel(number: int) -> Channel:
    if number not in CHANNELS:
        raise ValueError("this process group has been destroyed")
    return CHANNELS[number]


@functools.lru_cache(CACHED_RULES)
def _plan(channel: int, protocol: Protocol) -> Exchange:
    return Exchange(channel, protocol.label(), protocol)


def _specs(tensors: Sequence[Tensor]) -> tuple[Spec, ...]:
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"only tensors can be communicated, not {type(tensor).__name__}")
    return tuple([make_spec(tensor._spec.shape, tensor._spec.dtype) for tensor in tensors])


def _deliver(outputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    for output, result in zip(outputs, results):
        if output.numel():
            write(output.detach(), result.to(output.device))


class Work:
    """An exchange that was started with `async_op=True`."""

    def __init__(
        self, operation: Operation, outputs: Sequence[Tensor] = (), plan: Exchange | None = None
    ) -> None:
        self._operation, self._outputs, self._plan = operation, list(outputs), plan
        deliver_finished()
        _undelivered[self] = None

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """Wait until the results are in their tensors."""
        finish_deferred("wait() waits for the other ranks")
        limit = timeout.total_seconds() if timeout else None
        is_due = self in _undelivered
        _undelivered.pop(self, None)
        arrays = ENGINE.finish(self._operation, limit)
        if is_due:
            _deliver(self._outputs, list(map(own, arrays, _specs(self._outputs))))
        return True

    def is_completed(self) -> bool:
        """Whether the results are in their tensors. Asking moves the exchange on."""
        finish_deferred("is_completed() asks the other ranks")
        ENGINE.poll()
        return self._operation.is_done and self.wait()

    def result(self) -> list[Tensor]:
        """Wait, and return the tensors that were written."""
        self.wait()
        return list(self._outputs)

    def source_rank(self) -> int:
        """Wait for a message, and return the rank of its sender."""
        self.wait()
        if len(results := self._operation.result()) == len(self._outputs):
            raise RuntimeError("only a message that is received has a source rank")
        sender: int = results[-1]
        return sender

    _source_rank = source_rank

    def _must_precede(self, plan: Exchange, tensors: Sequence[Tensor]) -> bool:
        """Whether a later collective of the same group uses what this one is to write."""
        own_plan = self._plan
        if own_plan is None or own_plan.channel != plan.channel:
            return False
        shares = any(x._storage is y._storage for x in tensors for y in self._outputs)
        return shares and plan.protocol.is_collective and own_plan.protocol.is_collective


_undelivered: dict[Work, None] = {}  # Oldest first.


def _has_undelivered() -> bool:
    return bool(_undelivered)


def deliver_finished() -> None:
    """Programs need not wait for each handle, if a barrier follows."""
    for work in list(_undelivered):
        if work._operation.is_done:
            work.wait()
