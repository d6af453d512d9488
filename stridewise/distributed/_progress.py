"""Operations in flight, and waiting for them.

MPI moves data only while it is being called. So an operation is a generator that tests its
requests, and whoever waits for one of them advances them all. For those that must move while
the program computes, a thread does.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

from stridewise.distributed._errors import DistBackendError
from stridewise.distributed._watchdog import Watchdog
from stridewise.eager.core.state import ThreadState
from stridewise.eager.runtime import platform

T = TypeVar("T")
# Yields for as long as it must wait: True while data moves, and False while a rank has yet to come.
Steps = Generator[bool, None, T]

SPIN = 0.01  # Seconds. In training, the other ranks usually arrive sooner than this.
NAP = 0.002
GLANCE = 0.0002  # Between the polls in the background, while data moves.

# Without NumPy's warnings. The thread's own context may be in use, by the kernel that is waiting.
_quietly = ThreadState().quietly


def until(request: Any, is_moving: bool = True) -> Steps[None]:
    while not request.Test():
        yield is_moving


class Operation:
    """One collective or message. `label` says which, in errors."""

    def __init__(self, label: str, steps: Steps[Any], timeout: float, is_collective: bool) -> None:
        self.label, self.timeout, self._steps = label, timeout, steps
        self.must_end, self.is_done = is_collective, False  # Before the program may.
        self._result: Any = None
        self._error: Exception | None = None

    def advance(self) -> bool:
        """Go as far as is possible without waiting. Returns whether anything is happening."""
        try:
            is_busy: bool = _quietly(next, self._steps)
            return is_busy
        except StopIteration as end:
            self._result = end.value
        except Exception as error:
            self._error = error
        self.is_done = True
        return True

    def result(self) -> Any:
        if self._error is not None:
            raise self._error
        return self._result


class Engine:
    """The operations of this process."""

    def __init__(self) -> None:
        self.in_flight: list[Operation] = []
        self.watchdog: Watchdog | None = None  # A world of one needs none.
        self.failure: str | None = None  # Why this rank is out of step with the others for good.
        self._lock = threading.RLock()
        self._has_other_threads = False
        self._in_background: list[Operation] = []  # While it has any, a thread polls.

    def start(self, operation: Operation) -> Operation:
        with self._lock:
            self._has_other_threads |= threading.current_thread() is not threading.main_thread()
            self.in_flight.append(operation)
            self.poll()
        return operation

    def advance_in_background(self, operation: Operation) -> None:
        """MPI must allow calls from several threads at once."""
        with self._lock:
            if not self._in_background:
                threading.Thread(
                    target=self._keep_polling, name="stridewise-mpi", daemon=True
                ).start()
            self._in_background.append(operation)

    def leave_background(self) -> None:
        """After this, the thread makes no call of MPI."""
        with self._lock:
            self._in_background = []

    def _keep_polling(self) -> None:
        with contextlib.suppress(DistBackendError):  # Whoever waits next raises it again.
            while True:
                with self._lock:
                    self._in_background = [x for x in self._in_background if not x.is_done]
                    if not self._in_background:
                        return
                    if is_busy := self.poll():
                        self._note_activity()
                time.sleep(GLANCE if is_busy else NAP)

    def poll(self) -> bool:
        """Advance every operation. Returns whether anything is happening."""
        with self._lock, self._failing_for_good():
            if self.failure is not None:
                raise DistBackendError(f"communication has failed earlier: {self.failure}")
            is_busy = any([operation.advance() for operation in self.in_flight])  # noqa: C419
            self.in_flight = [each for each in self.in_flight if not each.is_done]
            return is_busy

    def finish(self, operation: Operation, timeout: float | None = None) -> Any:
        """Wait for an operation, and return its result."""
        if not operation.is_done:
            limit = operation.timeout if timeout is None else timeout
            self.wait(lambda: operation.is_done, f"waits in {operation.label}", limit)
        return operation.result()

    def wait(
        self, is_over: Callable[[], bool], doing: str, timeout: float, has_ended: bool = False
    ) -> None:
        """Poll, at first without a pause and then with naps. `doing` is for errors."""
        started = last_busy = self._note_activity()
        with self._failing_for_good():
            while not is_over():
                if self.poll():
                    last_busy = self._note_activity()
                now = time.monotonic()
                if now - started > timeout and not is_over():
                    raise DistBackendError(f"timed out after {timeout:g} s: this rank {doing}")
                if now - last_busy < SPIN and not has_ended:
                    platform.give_way()  # There may be more ranks than cores.
                    continue
                time.sleep(NAP)
                # While one thread waits, another may yet release the other ranks.
                if self.watchdog is not None and (has_ended or not self._has_other_threads):
                    self.watchdog.note_idleness(doing, has_ended)

    def _note_activity(self) -> float:
        if self.watchdog is not None:
            self.watchdog.note_activity()
        return time.monotonic()

    @contextlib.contextmanager
    def _failing_for_good(self) -> Iterator[None]:
        """What is given up or interrupted leaves requests with MPI, so nothing can follow it."""
        try:
            yield
        except BaseException as error:
            self.failure = self.failure or str(error) or type(error).__name__
            raise


ENGINE = Engine()
