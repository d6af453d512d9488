"""Averaging a model's gradients, a bucket at a time, while its backward pass goes on.

Ranks may reach a bucket at different points among their other collectives, so a model's buckets go
by a *lane*, a channel of their own. They always go in one order: a rank that has not begun one by
the end of its pass sends it then. What a rank began too soon, all ranks send again.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from stridewise.distributed import _nccl
from stridewise.distributed._channel import Channel, nothing
from stridewise.distributed._errors import DistBackendError
from stridewise.distributed._progress import ENGINE, Operation, Steps, until
from stridewise.distributed._protocols import Arrays, Protocol, counts, cut
from stridewise.distributed._reductions import converted
from stridewise.eager.autograd import listeners
from stridewise.eager.core import dtypes
from stridewise.eager.core.spec import Spec
from stridewise.eager.runtime.memory import Array, on_host


@dataclasses.dataclass(frozen=True)
class AverageGradients(Protocol):
    """One bucket. A rank gives the gradients that it has, and gets the average of each.

    If it lacks some, it also gets a mask of those that any rank has.
    """

    has: tuple[bool, ...]
    weight: int  # 1 for a rank that counts in the average, and otherwise 0.

    @property
    def dtype(self) -> dtypes.DType:
        return self.wanted[0].dtype

    @property
    def bucket(self) -> tuple[Spec, ...]:
        return self.wanted[: len(self.has)]

    def label(self) -> str:
        return self.described([sum(counts(self.bucket))], f"in {len(self.has)} tensors")

    def steps(self, channel: Channel, arrays: Arrays) -> Steps[Arrays]:
        data = yield from _summed(channel, self.packed(arrays, channel.size))
        return self.unpacked(data, channel.size)

    def packed(self, arrays: Arrays, ranks: int) -> Array:
        """This is on the path of every step, so on the host the data is passed over only once."""
        total, carrier = sum(counts(self.bucket)), dtypes.computed_in(self.dtype)
        data, given = self.empty(total + len(self.has) + 1, carrier), iter(arrays)
        for part, has in zip(cut(data, self.bucket), self.has):
            if not has:
                part.fill(0)
            elif self.is_on_gpu:
                part[...] = next(given)
                part *= 1 / ranks
            else:
                np.multiply(next(given), 1 / ranks, out=part, dtype=carrier.numpy)
        self.backend.assign(data[total:], np.array((*self.has, self.weight), carrier.numpy))
        return data

    def unpacked(self, data: Array, ranks: int) -> Arrays:
        tally = on_host(data[-len(self.has) - 1 :])
        holders, counted = tally[:-1] != 0, int(tally[-1].real)
        if counted != ranks:
            data *= ranks / counted
        averages = cut(converted(data, self.dtype), self.bucket)
        return averages if all(self.has) else [*averages, holders]


def _summed(channel: Channel, data: Array) -> Steps[Array]:
    yield from channel.all_reduce(data, "SUM")
    return data


class Lane(Channel):
    def __init__(self, parent: Channel, comm: object) -> None:
        super().__init__(parent.mpi, comm, parent.members, parent.timeout)
        self.model = -1  # Its number as a listener.
        self.begun: dict[int, Operation] = {}  # By the bucket's place.
        self.spoiled: set[int] = set()  # Those that a pass began and never finished.

    @property
    def is_free(self) -> bool:
        return not (self.begun or listeners.is_living(self.model))


def _lane_of(channel: Channel, model: int) -> Lane | None:
    return next((lane for lane in channel.branches if lane.model == model), None)


def _open_lane(channel: Channel, model: int) -> Steps[Lane]:
    """A model that all ranks have dropped leaves its lane to the next."""
    is_free = np.array([lane.is_free for lane in channel.branches] + [True], np.uint8)
    yield from channel.all_reduce(is_free, "MIN")
    if (place := int(is_free.argmax())) == len(channel.branches):
        comm, request = channel.comm.Idup()
        yield from until(request)
        channel.branches.append(Lane(channel, comm))
    lane: Lane = channel.branches[place]
    lane.model = model
    return lane


@dataclasses.dataclass(frozen=True)
class BeginAverage(Protocol):
    """Sends a whole bucket on its way, if the model has a lane by now. It waits for nothing."""

    model: int
    place: int

    @property
    def _average(self) -> AverageGradients:
        return AverageGradients(self.name, self.given, self.given, (True,) * len(self.given), 1)

    def label(self) -> str:
        return self._average.label()

    def start(self, channel: Channel, label: str, arrays: Arrays) -> Operation:
        lane = _lane_of(channel, self.model)
        if lane is not None and self.place in lane.begun:
            lane.spoiled.add(self.place)
        elif lane is not None:
            with self.backend.selected():  # At once: a graph may use the arrays' memory again.
                steps = _summed(lane, self._average.packed(arrays, lane.size))
            steps = _nccl.on_gpu(self.backend, steps, is_aside=True) if self.is_on_gpu else steps
            lane.begun[self.place] = operation = lane.start_collective(label, steps)
            operation.must_end = False  # If the pass fails, other ranks may never send theirs.
            if lane.mpi.Query_thread() == lane.mpi.THREAD_MULTIPLE:
                ENGINE.advance_in_background(operation)
        return channel.start_message(label, nothing())


@dataclasses.dataclass(frozen=True)
class FinishAverage(AverageGradients):
    """The average of a bucket that any rank may have begun."""

    model: int
    place: int
    is_as_begun: bool  # This pass began it, and its gradients have not changed since.

    def start(self, channel: Channel, label: str, arrays: Arrays) -> Operation:
        return self.start_steps(channel, label, self._finish(channel, label, arrays))

    def _finish(self, channel: Channel, label: str, arrays: Arrays) -> Steps[Arrays]:
        lane = _lane_of(channel, self.model)
        begun = None if lane is None else lane.begun.pop(self.place, None)
        is_stale = begun is not None and not self.is_as_begun
        if lane is not None and self.place in lane.spoiled:
            lane.spoiled.remove(self.place)
            is_stale = True
        must_repeat = yield from _vote(channel, lane, is_stale)
        if lane is None:
            lane = yield from _open_lane(channel, self.model)
        if begun is None:
            steps = _summed(lane, self.packed(arrays, lane.size))
            data = yield from lane.in_turn(None, label, steps)
        else:
            while not begun.is_done:
                yield False
            data = begun.result()
        if must_repeat:
            return (yield from self.steps(channel, arrays))
        return self.unpacked(data, channel.size)


def _vote(channel: Channel, lane: Lane | None, is_stale: bool) -> Steps[bool]:
    """Whether any rank's bucket is stale."""
    place = -1 if lane is None else channel.branches.index(lane)
    votes = np.array([is_stale, place, -place], np.int64)
    yield from channel.all_reduce(votes, "MAX")
    if votes[1] != -votes[2]:
        raise DistBackendError(
            "the ranks average the gradients of different DistributedDataParallel objects; "
            "if one rank replaces its model with a copy, all must"
        )
    return bool(votes[0])
