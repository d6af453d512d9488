"""Communication as an operation on tensors, which a compiled graph can hold.

A graph has no effects: it drops what nothing needs, and orders the rest by their operands. So
every exchange reads one tensor, `ORDER`, and writes it back. That chains the exchanges in the
order of their calls, and since a write must be left behind, none of them is ever dead. A graph has
one device, so each GPU that NCCL serves has such a tensor too.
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
from stridewise.eager.capturing.trust import never_trusted, trusted
from stridewise.eager.core import dtypes
from stridewise.eager.core.devices import CPU, Device
from stridewise.eager.core.primitive import CACHED_RULES, Attrs, Primitive
from stridewise.eager.core.spec import OperandSpec, Spec, make_spec
from stridewise.eager.core.tensor import Tensor, own
from stridewise.eager.core.writes import write
from stridewise.eager.runtime.backends import Backend, backend_of
from stridewise.eager.runtime.memory import Array

if TYPE_CHECKING:
    from stridewise.distributed._groups import ProcessGroup

ORDER = own(np.zeros(1, np.int64), make_spec((1,), dtypes.int64))
GPU_ORDERS: dict[int | None, Tensor] = {}  # By the GPU's index.


class Exchange(NamedTuple):
    """An exchange, but for its data."""

    channel: int
    label: str
    protocol: Protocol

    def __str__(self) -> str:
        return self.label

    def start(self, arrays: Arrays) -> Operation:
        return self.protocol.start(open_channel(self.channel), self.label, arrays)

    def results(self, received: Arrays) -> list[Array]:
        """They are parts of a new array, which on the host are used as they are."""
        pairs, backend = zip(received, self.protocol.wanted), self.protocol.backend
        return [backend.conform(x, spec, ()) if self.protocol.is_on_gpu else x for x, spec in pairs]


class Communicate(Primitive):
    def run(
        self,
        backend: Backend,
        specs: Sequence[OperandSpec],
        arrays: Sequence[Array],
        attrs: Attrs,
        result: Any,
    ) -> Any:
        received = ENGINE.finish(attrs["plan"].start(arrays[1:]))
        return [_new_order(backend), *attrs["plan"].results(received)]


def _new_order(backend: Backend) -> Array:
    with backend.selected():
        return backend.xp.zeros(1, np.int64)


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
    gpu_chain = _gpu_chain(group, [*inputs, *outputs]) if group._uses_nccl else None
    route = group._channel_number, group._order, gpu_chain
    return _exchange(*route, kind, name, inputs, outputs, options, async_op)


def _gpu_chain(group: ProcessGroup, tensors: list[Tensor]) -> Tensor | None:
    if not (tensors and isinstance(tensors[0], Tensor) and tensors[0].is_cuda):
        return None
    device = tensors[0].device
    if device.index not in group._gpu_orders:
        _add_gpu_order(device)
    return group._gpu_orders[device.index]


@never_trusted
def _add_gpu_order(device: Device) -> None:
    GPU_ORDERS[device.index] = own(_new_order(backend_of(device)), ORDER._spec.on(device))


@trusted
def _exchange(
    channel: int,
    chain: Tensor,
    gpu_chain: Tensor | None,
    kind: type[Protocol],
    name: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    options: Sequence[Any],
    async_op: bool,
) -> Work | None:
    protocol = kind(name, _specs(inputs), _specs(outputs), *options)
    places = {tensor._spec.device for tensor in (*inputs, *outputs)}
    if gpu_chain is not None and len(places) == 1 and protocol.suits_nccl:
        chain = gpu_chain
        protocol = kind(name, _specs(inputs, *places), _specs(outputs, *places), *options)
    plan, device = _plan(channel, protocol), protocol.device
    for work in list(_undelivered) if guarded(_has_undelivered) else ():
        if work._must_precede(plan, [*inputs, *outputs]):
            work.wait()
    if async_op:
        finish_deferred(f"{name}(async_op=True) starts at once")
        arrays = [_snapshot(each, device, f"{name} needs values") for each in inputs]
        return Work(plan.start(arrays), outputs, plan)
    given = [each.detach().to(device) for each in inputs]
    order, *results = COMMUNICATE.several(chain, *given, plan=plan)
    write(chain, order)
    _deliver(outputs, results)
    return None


def _snapshot(tensor: Tensor, device: Device, reason: str) -> Array:
    if device is CPU:
        return np.array(tensor.detach().to(CPU)._read(reason))
    tensor._storage.settle(reason)
    with backend_of(device).selected():
        return tensor._raw_array().copy()


def finish_deferred(reason: str) -> None:
    """Run the exchanges that a compiled call has put off, before one that cannot wait."""
    for order in (ORDER, *GPU_ORDERS.values()):
        order._storage.settle(reason)


def open_channel(number: int) -> Channel:
    if number not in CHANNELS:
        raise ValueError("this process group has been destroyed")
    return CHANNELS[number]


@functools.lru_cache(CACHED_RULES)
def _plan(channel: int, protocol: Protocol) -> Exchange:
    return Exchange(channel, protocol.label() + " by NCCL" * protocol.is_on_gpu, protocol)


def _specs(tensors: Sequence[Tensor], device: Device = CPU) -> tuple[Spec, ...]:
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"only tensors can be communicated, not {type(tensor).__name__}")
    return tuple([make_spec(each._spec.shape, each._spec.dtype, device) for each in tensors])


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
        if is_due and self._plan is not None:
            results = map(own, self._plan.results(arrays), self._plan.protocol.wanted)
            _deliver(self._outputs, list(results))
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
