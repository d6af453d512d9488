"""What each kind of communication does, from the arrays that a rank gives to those that it gets.

A protocol is made where its arguments can be checked. Its steps may be taken much later, and many
times, by a compiled graph.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from stridewise.distributed import _nccl
from stridewise.distributed._channel import Channel
from stridewise.distributed._errors import DistBackendError
from stridewise.distributed._progress import Operation, Steps
from stridewise.distributed._reductions import ReduceOp, Reduction, packed
from stridewise.eager.core import dtypes
from stridewise.eager.core.devices import CPU, Device
from stridewise.eager.core.spec import Spec, make_spec
from stridewise.eager.runtime.backends import Backend, backend_of
from stridewise.eager.runtime.memory import Array

Arrays = Sequence[Array]


@dataclasses.dataclass(frozen=True)
class Protocol:
    """`given` and `wanted` describe the inputs and the results. Results are contiguous.

    They are all on the host, and go by MPI, or all on one GPU, and go by NCCL.
    """

    is_collective: ClassVar[bool] = True

    name: str
    given: tuple[Spec, ...]
    wanted: tuple[Spec, ...]

    def label(self) -> str:
        """All ranks must have the same. Raises if this rank's own arguments do not fit together."""
        raise NotImplementedError

    def steps(self, channel: Channel, arrays: Arrays) -> Steps[Arrays]:
        raise NotImplementedError

    def start(self, channel: Channel, label: str, arrays: Arrays) -> Operation:
        return self.start_steps(channel, label, self.steps(channel, arrays))

    def start_steps(self, channel: Channel, label: str, steps: Steps[Arrays]) -> Operation:
        start = channel.start_collective if self.is_collective else channel.start_message
        return start(label, _nccl.on_gpu(self.backend, steps) if self.is_on_gpu else steps)

    @property
    def suits_nccl(self) -> bool:
        """All ranks must answer alike. Messages have tags, which NCCL lacks."""
        return self.is_collective

    @property
    def device(self) -> Device:
        return next((spec.device for spec in (*self.given, *self.wanted)), CPU)

    @property
    def is_on_gpu(self) -> bool:
        return self.device is not CPU

    @property
    def backend(self) -> Backend:
        return backend_of(self.device)

    @property
    def dtype(self) -> dtypes.DType:
        first, *others = {spec.dtype: None for spec in (*self.given, *self.wanted)}
        if others:
            raise ValueError(f"{self.name} got tensors of both {first.name} and {others[0].name}")
        return first

    def empty(self, count: int, dtype: dtypes.DType = dtypes.uint8) -> Array:
        return self.backend.allocate(make_spec((count,), dtype, self.device))

    def bytes_of(self, arrays: Arrays) -> Array:
        return packed(arrays, self.dtype, self.device).view(np.uint8)

    def results(self, flat: Array) -> Arrays:
        """Cut an array of elements, or of their bytes, into the wanted shapes."""
        return cut(flat.view(self.dtype.numpy), self.wanted)

    def described(self, sizes: Sequence[int], *details: str) -> str:
        amount = sizes[0] if len(set(sizes)) == 1 else list(sizes)
        return f"{self.name}({', '.join([f'{amount} x {self.dtype.name}', *details])})"

    def require(self, actual: int, expected: int, what: str) -> None:
        if actual != expected:
            raise ValueError(f"{self.name} needs {expected} elements in {what}, but got {actual}")


def counts(specs: Sequence[Spec]) -> list[int]:
    return [spec.numel for spec in specs]


def cut(flat: Array, specs: Sequence[Spec]) -> Arrays:
    ends = itertools.accumulate(counts(specs))
    return [flat[end - spec.numel : end].reshape(spec.shape) for spec, end in zip(specs, ends)]


@dataclasses.dataclass(frozen=True)
class Broadcast(Protocol):
    """The root gives tensors, and the others want them."""

    root: int

    def label(self) -> str:
        return self.described(counts(self.given or self.wanted), f"src={self.root}")

    def steps(self, channel: Channel, arrays: Arrays) -> Steps[Arrays]:
        nbytes = sum(counts(self.wanted)) * self.dtype.itemsize
        data = self.bytes_of(arrays) if self.given else self.empty(nbytes)
        yield from channel.broadcast(data, self.root)
        return self.results(data)


@dataclasses.dataclass(frozen=True)
class Reducing(Protocol):
    op: ReduceOp

    @property
    def reduction(self) -> Reduction:
        return Reduction(self.op, self.dtype, self.device)

    @property
    def suits_nccl(self) -> bool:
        return self.reduction.suits_nccl


@dataclasses.dataclass(frozen=True)
class Reduce(Reducing):
    """Combines the ranks' tensors for the root, or with none, for all."""

    root: int | None = None

    def label(self) -> str:
        root = [] if self.root is None else [f"dst={self.root}"]
        return self.described(counts(self.given), self.reduction.op.name, *root)

    def steps(self, channel: Channel, arrays: Arrays) -> Steps[Arrays]:
        reduction = self.reduction
        data = reduction.encode(arrays)
        if self.root is None:
            yield from channel.all_reduce(data, reduction.name)
        else:
            yield from channel.reduce(data, reduction.name, self.root)
        return self.results(reduction.decode(data, channel.size))


@dataclasses.dataclass(frozen=True)
class ReduceScatter(Reducing):
    """Combines the ranks' tensors, and gives each rank a part of the given size."""

    sizes: tuple[int, ...]
    rank: int

    def label(self) -> str:
        self.require(sum(counts(self.given)), sum(self.sizes), "its input")
        self.require(self.wanted[0].numel, self.sizes[self.rank], "its output")
        return self.described(self.sizes, self.reduction.op.name)

    def steps(self, channel: Channel, arrays: Arrays) -> Steps[Arrays]:
        reduction = self.reduction
        data = reduction.encode(arrays)
        part = yield from channel.reduce_scatter(data, list(self.sizes), reduction.name)
        return self.results(reduction.decode(part, channel.size))


@dataclasses.dataclass(frozen=True)
class AllGather(Protocol):
    """Each rank gives a part of the given size, and gets them all."""

    sizes: tuple[int, ...]
    rank: int

    def label(self) -> str:
        self.require(self.given[0].numel, self.sizes[self.rank], "its input")
        self.require(sum(counts(self.wanted)), sum(self.sizes), "its output")
        return self.described(self.sizes)

    def steps(self, channel: Channel, arrays: Arrays) -> Steps[Arrays]:
        nbytes = [size * self.dtype.itemsize for size in self.sizes]
        data, start = self.empty(sum(nbytes)), sum(nbytes[: self.rank])
        data[start : start + nbytes[self.rank]] = self.bytes_of(arrays)
        yield from channel.all_gather(data, nbytes)
        return self.results(data)


@dataclasses.dataclass(frozen=True)
class AllToAll(Protocol):
    """Each rank has a part for each. Gathering and scattering are this, with most parts empty."""

    sent: tuple[int, ...]
    received: tuple[int, ...]
    detail: str = ""

    def label(self) -> str:
        self.require(sum(counts(self.given)), sum(self.sent), "its input")
        self.require(sum(counts(self.wanted)), sum(self.received), "its output")
        return f"{self.name}({self.dtype.name}{self.detail})"

    def steps(self, channel: Channel, arrays: Arrays) -> Steps[Arrays]:
        most = (yield from self._compare_sizes(channel)) * self.dtype.itemsize
        sent, received = ([n * self.dtype.itemsize for n in x] for x in (self.sent, self.received))
        parts = yield from channel.all_to_all(self.bytes_of(arrays), sent, received, most)
        return self.results(parts)

    def _compare_sizes(self, channel: Channel) -> Steps[int]:
        """The sizes differ from rank to rank, so they cannot be part of the label.

        Returns the most elements that any rank sends or receives.
        """
        ones = [1] * channel.size
        coming = yield from channel.all_to_all(np.array(self.sent, np.int64), ones, ones, len(ones))
        reports = np.zeros((channel.size, 4), np.int64)
        totals, faults = reports[:, 0], reports[:, 1:]
        totals[channel.rank] = max(sum(self.sent), sum(self.received))
        for sender in np.flatnonzero(coming != self.received)[:1]:
            faults[channel.rank] = sender, coming[sender], self.received[sender]
        yield from channel.all_gather(reports.reshape(-1), [4] * channel.size)
        for receiver, (sender, sent, expected) in zip(channel.members, faults):
            if sent != expected:
                raise DistBackendError(
                    f"in {self.name}, rank {channel.members[sender]} sends {sent} elements to "
                    f"rank {receiver}, which expects {expected}"
                )
        return int(totals.max())


@dataclasses.dataclass(frozen=True)
class Send(Protocol):
    is_collective = False

    destination: int
    tag: int

    def label(self) -> str:
        return self.described(counts(self.given), f"dst={self.destination}", f"tag={self.tag}")

    def steps(self, channel: Channel, arrays: Arrays) -> Steps[Arrays]:
        data = self.bytes_of(arrays)
        yield from channel.send(_contents(self.given[0]), data, self.destination, self.tag)
        return []


@dataclasses.dataclass(frozen=True)
class Receive(Protocol):
    """After its results comes the sender's rank, which a graph has no use for."""

    is_collective = False

    source: int | None
    tag: int

    def label(self) -> str:
        return self.described(counts(self.wanted), f"src={self.source}", f"tag={self.tag}")

    def steps(self, channel: Channel, arrays: Arrays) -> Steps[Arrays]:
        data, sender = yield from channel.receive(_contents(self.wanted[0]), self.source, self.tag)
        return [*self.results(data), sender]


def _contents(spec: Spec) -> str:
    return f"{spec.numel} x {spec.dtype.name}"


@dataclasses.dataclass(frozen=True)
class Replicate(Protocol):
    """Copies tensors from the first rank that volunteers. Every rank gives and wants them."""

    volunteers: bool

    def label(self) -> str:
        return self.described([sum(counts(self.given))], f"in {len(self.given)} tensors")

    def steps(self, channel: Channel, arrays: Arrays) -> Steps[Arrays]:
        root = np.array([channel.rank if self.volunteers else channel.size - 1], np.int64)
        yield from channel.all_reduce(root, "MIN")
        data = self.bytes_of(arrays)
        yield from channel.broadcast(data, int(root[0]))
        return self.results(data)


@dataclasses.dataclass(frozen=True)
class RollCall(Protocol):
    """Tells ranks that have run out of data which task the others are at: -1 if all have."""

    task: int
    must_be_complete: bool

    def label(self) -> str:
        return self.name

    def steps(self, channel: Channel, arrays: Arrays) -> Steps[Arrays]:
        extremes = np.array([self.task, -self.task], np.int64)
        yield from channel.all_reduce(extremes, "MAX")
        if self.must_be_complete and extremes[0] >= 0 and extremes[1] > 0:
            raise RuntimeError("a rank has run out of inputs, so all ranks stop")
        return [extremes[:1]] if self.wanted else []
