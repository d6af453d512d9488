"""The processes that prepare a loader's batches ahead of time.

Requests go to the workers in turn, and each answers in order, so reading the answers in the
same turn gives the order that one process would have.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import io
import itertools
import os
import pickle
import queue
import random
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from stridewise.eager.core.tensor import Tensor
from stridewise.eager.runtime import platform
from stridewise.eager.runtime.threads import set_num_threads
from stridewise.random import manual_seed

if TYPE_CHECKING:
    from stridewise.utils.data.dataloader import DataLoader

Fetch = Callable[[Any], Any]  # From a request to its batch.
Start = Callable[[Any], Fetch]  # Begins an epoch on a dataset.
SetUp = Callable[[int], object] | None
POLL_SECONDS = 1.0  # How often a waiting worker checks that the main process still exists.


@dataclasses.dataclass(frozen=True)
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    dataset: Any


class Answer(NamedTuple):
    epoch: int
    batch: Any = None
    error: Exception | None = None

    def unwrap(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.batch


_this_worker: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """Which worker this process is, with its copy of the dataset; None in the main process."""
    return _this_worker


class Workers:
    """The main process's side. The workers end when this is dropped, if not before."""

    def __init__(self, loader: DataLoader[Any], start: Start, seed: int) -> None:
        import multiprocessing  # Too slow to import for the programs that have no workers.

        context: Any = loader.multiprocessing_context
        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(context)
        self._depth, self._timeout = loader.prefetch_factor or 1, loader.timeout or None
        self._is_persistent, self._epoch = loader.persistent_workers, 0
        self._members: list[_Worker] = []
        self._stop = weakref.finalize(self, _stop_all, self._members, os.getpid())
        for index in range(loader.num_workers):
            info = WorkerInfo(index, loader.num_workers, seed + index, loader.dataset)
            self._members.append(_Worker(context, info, start, loader.worker_init_fn))

    def are_running(self) -> bool:
        return self._stop.alive

    def batches(self, requests: Iterator[Any]) -> Iterator[Any]:
        """Start an epoch. The first requests are sent at once."""
        self._epoch += 1
        turns: collections.deque[_Worker] = collections.deque()
        for worker, request in zip(self._members * self._depth, requests):
            worker.inbox.put((self._epoch, request))
            turns.append(worker)
        return map(Answer.unwrap, self._collect(self._epoch, turns, requests))

    def _collect(
        self, epoch: int, turns: collections.deque[_Worker], requests: Iterator[Any]
    ) -> Iterator[Answer]:
        try:
            while turns:
                if epoch != self._epoch:
                    raise RuntimeError(
                        "persistent workers serve only their loader's newest iterator"
                    )
                worker = turns.popleft()
                answer = self._receive(worker, epoch)
                if isinstance(answer.error, StopIteration):  # This worker's stream has ended.
                    continue
                for request in itertools.islice(requests, 1):
                    worker.inbox.put((epoch, request))
                    turns.append(worker)
                yield answer
        finally:
            if not self._is_persistent:
                self._stop()

    def _receive(self, worker: _Worker, epoch: int) -> Answer:
        try:
            while True:
                if (answer := worker.receive(self._timeout)).epoch == epoch:
                    return answer
        except BaseException:
            self._stop()  # Half a message may have been read.
            raise


class _Worker:
    def __init__(self, context: Any, info: WorkerInfo, start: Start, set_up: SetUp) -> None:
        # A queue never blocks its writer, so the two sides cannot wait for each other.
        self.inbox = context.Queue()
        self.inbox.cancel_join_thread()
        self.answers, outbox = context.Pipe(duplex=False)
        arguments = info, start, set_up, self.inbox, outbox
        self.process = context.Process(target=_work, args=arguments, daemon=True)
        self.process.start()
        outbox.close()  # Now the worker's death closes the pipe.

    def receive(self, timeout: float | None) -> Answer:
        if not self.answers.poll(timeout):
            raise RuntimeError(f"DataLoader timed out after {timeout} seconds")
        try:
            message = self.answers.recv_bytes()
        except (EOFError, OSError):
            self.process.join(POLL_SECONDS)
            raise RuntimeError(
                f"DataLoader worker (pid {self.process.pid}) exited unexpectedly with code "
                f"{self.process.exitcode}; num_workers=0 may show why"
            ) from None
        answer: Answer = pickle.loads(message)
        return answer


def _stop_all(workers: list[_Worker], owner: int) -> None:
    if os.getpid() != owner:  # A forked process inherits other loaders' workers.
        return
    for worker in workers:
        worker.inbox.put(None)
        worker.answers.close()
    for worker in workers:
        worker.process.join(POLL_SECONDS)
        worker.process.kill()  # It is still in the middle of a sample that no one will read.
        worker.process.join()
        worker.inbox.close()


def _work(info: WorkerInfo, start: Start, set_up: SetUp, inbox: Any, outbox: Any) -> None:
    """A worker's whole life. A thread does the sending, so that a full pipe delays no work."""
    unsent: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def send() -> None:
        with contextlib.suppress(OSError):  # The main process has stopped listening.
            while True:
                outbox.send_bytes(unsent.get())

    threading.Thread(target=send, daemon=True).start()
    with contextlib.suppress(KeyboardInterrupt):  # The main process reports it.
        for message in _answers(info, start, set_up, _messages(inbox)):
            unsent.put(message)


def _messages(inbox: Any) -> Iterator[tuple[int, Any]]:
    """Requests, until the main process says to stop or is gone."""
    has_creator = platform.creator_test()
    while has_creator():
        with contextlib.suppress(queue.Empty):
            if (message := inbox.get(timeout=POLL_SECONDS)) is None:
                return
            yield message


def _answers(
    info: WorkerInfo, start: Start, set_up: SetUp, messages: Iterator[tuple[int, Any]]
) -> Iterator[bytes]:
    global _this_worker
    _this_worker = info
    set_num_threads(1)  # The workers run beside each other, and beside the training.
    manual_seed(info.seed)
    random.seed(info.seed)
    np.random.seed(info.seed % 2**32)
    current = None
    for epoch, request in messages:
        try:
            if current is None and set_up is not None:
                set_up(info.id)
            if epoch != current:
                fetch, current = start(info.dataset), epoch
            # Pickled at once, since a dataset may reuse the memory for its next sample.
            yield _pickled(Answer(epoch, fetch(request)))
        except Exception as error:
            yield _pickled(Answer(epoch, error=_portable(error, info.id)))


class _CompactPickler(pickle.Pickler):
    """Sends a view by itself. Its storage may be the whole dataset."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Tensor) and obj._base is not None:
            return obj.clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


def _pickled(answer: Answer) -> bytes:
    file = io.BytesIO()
    _CompactPickler(file, pickle.HIGHEST_PROTOCOL).dump(answer)
    return file.getvalue()


def _portable(error: Exception, worker: int) -> Exception:
    """The error being handled, in a form that survives pickling and carries its traceback."""
    report = (
        f"Caught {type(error).__name__} in DataLoader worker process {worker}.\n"
        f"Original {traceback.format_exc()}"
    )
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(report)
    copy.add_note(report)
    return copy
