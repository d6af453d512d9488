"""An MPI communicator, whose collectives take turns and are first compared among the ranks."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from stridewise.distributed import _nccl
from stridewise.distributed._errors import DistBackendError
from stridewise.distributed._progress import ENGINE, Operation, Steps, until
from stridewise.distributed._watchdog import disagreement
from stridewise.eager.runtime.memory import Array, is_on_gpu

HEADING_BYTES = 64
PIECE_BYTES = 1 << 30  # The most for one call. Open MPI's counts and offsets end at 2**31.
CHANNELS: dict[int, Channel] = {}  # The open ones. A compiled graph knows its own by number.

_numbers = itertools.count()


class Channel:
    """Ranks count within the channel. With only one, there is no communicator and no need of MPI.

    The collectives work in place on flat arrays, so for a single rank they have nothing to do.
    Those on a GPU's arrays go by NCCL.
    """

    def __init__(self, mpi: Any, comm: Any, members: Sequence[int], timeout: float) -> None:
        self.mpi, self.comm, self.timeout = mpi, comm, timeout
        self.members = tuple(members)  # Their ranks in the world.
        self.rank: int = 0 if comm is None else comm.rank
        self.size = len(members)
        self.number = next(_numbers)
        # The source and the tag that each waits for.
        self._receivers: list[tuple[int | None, int]] = []
        self._last: Operation | None = None
        self._nccl: _nccl.Communicator | None = None
        self.branches: list[Any] = []  # Further channels among the same ranks, which end with it.
        CHANNELS[self.number] = self

    def close(self) -> None:
        if CHANNELS.pop(self.number, None) is None:
            return
        for branch in self.branches:
            branch.close()
        if self._nccl is not None and not ENGINE.in_flight:
            self._nccl.close()
        if self.comm is not None and not ENGINE.in_flight:
            self.comm.Free()

    @property
    def nccl(self) -> _nccl.Communicator:
        """It is made in the first collective that needs it, since only that tells the GPU."""
        self._nccl = self._nccl or _nccl.Communicator(self.comm)
        return self._nccl

    def start_collective(self, label: str, steps: Steps[Any]) -> Operation:
        """Take the steps after the earlier collectives, if all ranks come with the same label."""
        self._last = Operation(label, self.in_turn(self._last, label, steps), self.timeout, True)
        return ENGINE.start(self._last)

    def start_message(self, label: str, steps: Steps[Any]) -> Operation:
        return ENGINE.start(Operation(label, steps, self.timeout, False))

    def meet(self, label: str) -> None:
        """Wait for all ranks, so that a blocking call of MPI can follow and not hang."""
        ENGINE.finish(self.start_collective(label, nothing()))

    def in_turn(self, earlier: Operation | None, label: str, steps: Steps[Any]) -> Steps[Any]:
        while earlier is not None and not earlier.is_done:
            yield False
        del earlier  # Or each operation would keep all those before it alive.
        if self.comm is not None:
            yield from self._agree(label)
        return (yield from steps)

    def _agree(self, label: str) -> Steps[None]:
        """Given calls that differ, MPI would hang, or mix the data up without a word."""
        digest = int.from_bytes(hashlib.blake2b(label.encode(), digest_size=7).digest())
        extremes = np.array([digest, -digest], np.int64)
        yield from until(self.comm.Iallreduce(self.mpi.IN_PLACE, extremes, self.mpi.MAX), False)
        if extremes[0] != -extremes[1]:
            problem = "the ranks do not call the same collective"
            raise disagreement(self.comm, problem, f"calls {label}", self.members[self.rank])

    def _pieces(self, data: Array) -> list[Array]:
        """What to give MPI, one call after another. A single rank has nothing."""
        length = PIECE_BYTES // data.itemsize
        starts = range(0, len(data), length) if self.comm is not None else ()
        return [data[start : start + length] for start in starts]

    def broadcast(self, data: Array, root: int) -> Steps[None]:
        if is_on_gpu(data):
            return (yield from self.nccl.broadcast({root: data}))
        for piece in self._pieces(data):
            yield from until(self.comm.Ibcast(piece, root))

    def all_reduce(self, data: Array, op: str) -> Steps[None]:
        if is_on_gpu(data):
            return (yield from self.nccl.all_reduce(data, op))
        for piece in self._pieces(data):
            yield from until(self.comm.Iallreduce(self.mpi.IN_PLACE, piece, getattr(self.mpi, op)))

    def reduce(self, data: Array, op: str, root: int) -> Steps[None]:
        if is_on_gpu(data):
            return (yield from self.nccl.reduce({root: data}, op))
        for piece in self._pieces(data):
            buffers = (self.mpi.IN_PLACE, piece) if self.rank == root else (piece, None)
            yield from until(self.comm.Ireduce(*buffers, getattr(self.mpi, op), root))

    def reduce_scatter(self, data: Array, counts: list[int], op: str) -> Steps[Array]:
        """Returns this rank's part of the result."""
        if is_on_gpu(data):
            yield from self.nccl.reduce_scatter(parts := _parts(data, counts), op)
            return parts[self.rank]
        if self.comm is None:
            return data
        if data.nbytes > PIECE_BYTES:
            for root, part in enumerate(parts := _parts(data, counts)):
                yield from self.reduce(part, op, root)
            return parts[self.rank].copy()
        part = np.empty(counts[self.rank], data.dtype)
        yield from until(self.comm.Ireduce_scatter(data, part, counts, getattr(self.mpi, op)))
        return part

    def all_gather(self, data: Array, counts: list[int]) -> Steps[None]:
        """Each rank has filled in its own part."""
        if is_on_gpu(data):
            yield from self.nccl.all_gather(_parts(data, counts))
        elif data.nbytes > PIECE_BYTES:
            for root, part in enumerate(_parts(data, counts)):
                yield from self.broadcast(part, root)
        elif self.comm is not None:
            yield from until(self.comm.Iallgatherv(self.mpi.IN_PLACE, [data, counts]))

    def all_to_all(
        self, data: Array, sent: list[int], received: list[int], most: int
    ) -> Steps[Array]:
        """Returns the parts that came, one after another.

        All ranks must give the same `most`: the most elements that any sends or receives in all.
        """
        if is_on_gpu(data):
            parts = type(data)((sum(received),), data.dtype)
            yield from self.nccl.all_to_all(_parts(data, sent), _parts(parts, received))
            return parts
        if self.comm is None:
            return data
        parts = np.empty(sum(received), data.dtype)
        if most * data.itemsize <= PIECE_BYTES:
            yield from until(self.comm.Ialltoallv([data, sent], [parts, received]))
            return parts
        length = max(PIECE_BYTES // data.itemsize // self.size, 1)
        for start in range(0, most, length):
            going = [part[start : start + length] for part in _parts(data, sent)]
            coming = [part[start : start + length] for part in _parts(parts, received)]
            yield from self._swap(going, coming)
        return parts

    def _swap(self, going: list[Array], coming: list[Array]) -> Steps[None]:
        """Send an array to each rank, and fill one from each."""
        sent, received = list(map(len, going)), list(map(len, coming))
        data = np.concatenate(going)
        arrived = np.empty(sum(received), data.dtype)
        yield from until(self.comm.Ialltoallv([data, sent], [arrived, received]))
        for place, part in zip(coming, _parts(arrived, received)):
            place[:] = part

    def send(self, contents: str, data: Array, destination: int, tag: int) -> Steps[None]:
        """Send bytes, under a heading that says what they are."""
        heading = np.frombuffer(contents.ljust(HEADING_BYTES).encode(), np.uint8)
        message = np.concatenate([heading, data])
        with self._as_one(message) as buffer:
            request = self.comm.Isend(buffer, destination, tag)
        # Only the receiver knows when the data has begun to move.
        yield from until(request, False)

    def receive(self, contents: str, source: int | None, tag: int) -> Steps[tuple[Array, int]]:
        """Returns the bytes of the next message, and its sender's rank in the world."""
        found, status = yield from self._next_message(source, tag)
        message = np.empty(status.Get_elements(self.mpi.BYTE), np.uint8)
        sender = self.members[status.source]
        with self._as_one(message) as buffer:
            request = found.Irecv(buffer)
        yield from until(request)
        if (heading := message[:HEADING_BYTES].tobytes().decode().rstrip()) != contents:
            raise DistBackendError(
                f"expected to receive {contents}, but rank {sender} sent {heading}"
            )
        return message[HEADING_BYTES:], sender

    @contextlib.contextmanager
    def _as_one(self, message: Array) -> Iterator[list[Any]]:
        """A buffer for bytes of any length. In pieces, messages with one tag could be mixed up."""
        if len(message) <= PIECE_BYTES:
            yield [message, self.mpi.BYTE]
            return
        lengths = list(map(len, self._pieces(message)))
        starts = list(range(0, len(message), PIECE_BYTES))
        whole = self.mpi.BYTE.Create_hindexed(lengths, starts).Commit()
        try:
            yield [message, 1, whole]
        finally:
            whole.Free()  # MPI keeps it for as long as a request needs it.

    def _next_message(self, source: int | None, tag: int) -> Steps[tuple[Any, Any]]:
        wanted, status = (source, tag), self.mpi.Status()
        self._receivers.append(wanted)
        sender = self.mpi.ANY_SOURCE if source is None else source
        while self._must_give_way(wanted) or not (found := self.comm.Improbe(sender, tag, status)):
            yield False
        self._receivers = [each for each in self._receivers if each is not wanted]
        return found, status

    def _must_give_way(self, wanted: tuple[int | None, int]) -> bool:
        """Whether the message that a receiver waits for belongs to one that came before it."""
        earlier = itertools.takewhile(lambda each: each is not wanted, self._receivers)
        for source, tag in earlier:
            if tag == wanted[1] and (source is None or wanted[0] in (source, None)):
                return True
        return False


def _parts(data: Array, counts: list[int]) -> list[Array]:
    return [data[end - count : end] for count, end in zip(counts, itertools.accumulate(counts))]


def nothing() -> Steps[list[Array]]:
    yield from ()
    return []
