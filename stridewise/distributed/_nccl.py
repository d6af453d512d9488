"""Collectives on GPUs' arrays, through CuPy's binding of NCCL.

NCCL checks nothing, and waits for ever. So MPI first compares the ranks' calls, and the host then
watches each one end. That also keeps its arrays alive for as long as NCCL's own stream uses them.
"""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from stridewise.distributed._errors import DistBackendError
from stridewise.distributed._progress import Steps
from stridewise.eager.cuda import runtime
from stridewise.eager.runtime.backends import Backend
from stridewise.eager.runtime.memory import Array

T = TypeVar("T")

TYPES = ("int8", "uint8", "int32", "int64", "float32", "float64")  # Half types travel as float32.
OPERATIONS = ("SUM", "PROD", "MIN", "MAX")


def binding() -> Any:
    return importlib.import_module("cupy.cuda.nccl")


def is_available() -> bool:
    return not runtime.why_unavailable() and bool(binding().available)


def on_gpu(backend: Backend, steps: Steps[T], is_aside: bool = False) -> Steps[T]:
    """Steps that use the stream that is current now, whenever and on whichever thread they run.

    Those that run aside follow only the work that it has so far.
    """
    with backend.selected():
        stream = backend.xp.cuda.get_current_stream()
        if is_aside:
            stream = backend.xp.cuda.Stream(non_blocking=True)
            stream.wait_event(_recorded())
    return _on_stream(backend, stream, _completed(steps))


def _on_stream(backend: Backend, stream: Any, steps: Steps[T]) -> Steps[T]:
    while True:
        with backend.selected():
            before = backend.xp.cuda.get_current_stream()
            stream.use()
            try:
                is_moving = next(steps)
            except StopIteration as end:
                result: T = end.value
                return result
            finally:
                before.use()
        yield is_moving


def _completed(steps: Steps[T]) -> Steps[T]:
    """So that any stream may read the results."""
    result = yield from steps
    end = _recorded()
    while not end.done:
        yield True
    return result


def _recorded(stream: Any = None) -> Any:
    event = runtime.library().cuda.Event(disable_timing=True)
    event.record(stream)
    return event


class Communicator:
    """NCCL among the ranks of an MPI communicator, or for one rank alone, on the current GPU.

    All ranks must have met just before they make it. Its methods are those of `Channel`.
    """

    def __init__(self, comm: Any) -> None:
        self._nccl, self._device = binding(), runtime.current_index()
        self._rank: int = 0 if comm is None else comm.rank
        size = 1 if comm is None else comm.size
        with self._reporting():
            identifier = None if self._rank else self._nccl.get_unique_id()
            identifier = identifier if comm is None else comm.bcast(identifier, 0)
            self._own = self._nccl.NcclCommunicator(size, identifier, self._rank)
        self._stream = runtime.library().cuda.Stream(non_blocking=True)

    def close(self) -> None:
        self._own.destroy()

    def broadcast(self, parts: dict[int, Array]) -> Steps[None]:
        """Each array from the rank that is its key."""
        return self._run(
            *[
                (self._own.broadcast, part.data.ptr, *self._buffer(part), root)
                for root, part in parts.items()
                if part.size
            ]
        )

    def all_reduce(self, data: Array, op: str) -> Steps[None]:
        call = self._own.allReduce, data.data.ptr, *self._buffer(data), self._constant(op)
        return self._run(*[call] * bool(data.size))

    def reduce(self, parts: dict[int, Array], op: str) -> Steps[None]:
        """Each array to the rank that is its key."""
        return self._run(
            *[
                (self._own.reduce, part.data.ptr, *self._buffer(part), self._constant(op), root)
                for root, part in parts.items()
                if part.size
            ]
        )

    def reduce_scatter(self, parts: list[Array], op: str) -> Steps[None]:
        """The parts are neighbours in one array. This rank's own gets the result."""
        if not _are_even(parts):
            return self.reduce(dict(enumerate(parts)), op)
        buffers = parts[0].data.ptr, *self._buffer(parts[self._rank])
        return self._run((self._own.reduceScatter, *buffers, self._constant(op)))

    def all_gather(self, parts: list[Array]) -> Steps[None]:
        if not _are_even(parts):
            return self.broadcast(dict(enumerate(parts)))
        return self._run((self._own.allGather, parts[self._rank].data.ptr, *self._buffer(parts[0])))

    def all_to_all(self, going: list[Array], coming: list[Array]) -> Steps[None]:
        return self._run(
            *[
                (function, *self._buffer(part), peer)
                for function, parts in ((self._own.send, going), (self._own.recv, coming))
                for peer, part in enumerate(parts)
                if part.size
            ]
        )

    def _buffer(self, data: Array) -> tuple[int, int, int]:
        """A complex number is added as two reals."""
        pairs = data.dtype.kind == "c"
        kind = f"FLOAT{4 * data.itemsize}" if pairs else data.dtype.name.upper()
        return data.data.ptr, data.size * (1 + pairs), self._constant(kind)

    def _constant(self, name: str) -> int:
        return int(getattr(self._nccl, f"NCCL_{name}"))

    def _run(self, *calls: tuple[Callable[..., None], *tuple[int, ...]]) -> Steps[None]:
        """Make calls as one group, after the work that the current stream has so far."""
        if (device := runtime.current_index()) != self._device:
            raise DistBackendError(
                f"this group communicates from cuda:{self._device}, but a tensor is on "
                f"cuda:{device}; with NCCL, each rank has one GPU"
            )
        self._stream.wait_event(_recorded())
        with self._reporting():
            self._nccl.groupStart()
            try:
                for function, *arguments in calls:
                    function(*arguments, self._stream.ptr)
            finally:
                self._nccl.groupEnd()
            end = _recorded(self._stream)
            while not end.done:
                self._own.check_async_error()
                yield True

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except self._nccl.NcclError as error:
            advice = "each rank needs a GPU of its own, and NCCL_DEBUG=WARN says more"
            raise DistBackendError(f"NCCL failed ({error}); {advice}") from None


def _are_even(parts: list[Array]) -> bool:
    return all(part.size == parts[0].size > 0 for part in parts)
