"""Running a function in several processes, which all end if one fails."""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

PR_SET_PDEATHSIG = 1
SECONDS_TO_TERMINATE = 30.0  # Then a process is killed.


class ProcessException(Exception):
    """The failure of a process."""

    def __init__(self, msg: str, error_index: int, error_pid: int) -> None:
        super().__init__(msg)
        self.msg, self.error_index, self.error_pid = msg, error_index, error_pid

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.msg, self.error_index, self.error_pid)


class ProcessRaisedException(ProcessException):
    """The function raised an error. The message has its traceback."""


class ProcessExitedException(ProcessException):
    """The process ended by a signal, or with a status other than 0."""

    def __init__(
        self,
        msg: str,
        error_index: int,
        error_pid: int,
        exit_code: int,
        signal_name: str | None = None,
    ) -> None:
        super().__init__(msg, error_index, error_pid)
        self.exit_code, self.signal_name = exit_code, signal_name

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (*super().__reduce__()[1], self.exit_code, self.signal_name)


class ProcessContext:
    """The processes that `spawn` has started."""

    def __init__(self, processes: list[BaseProcess], reports: list[Connection]) -> None:
        self.processes = processes
        self._running = {process.sentinel: index for index, process in enumerate(processes)}
        self._reports = {report: index for index, report in enumerate(reports)}
        self._tracebacks: dict[int, str] = {}

    def pids(self) -> list[int]:
        return [process.pid or 0 for process in self.processes]

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        """Wait for one or more of them, and say whether all have ended.

        If one has failed, the others get `grace_period` seconds and are then stopped, and the
        failure is raised.
        """
        for sentinel in self._ended(timeout):
            index = self._running.pop(sentinel)
            self.processes[index].join()
            if self.processes[index].exitcode:
                self._stop_all(grace_period)
                raise self._failure(index)
        return not self._running

    def _ended(self, timeout: float | None) -> list[int]:
        """Reports are read meanwhile, since a long one would keep its writer from ending."""
        deadline = time.monotonic() + (timeout or 0)
        while self._running:
            left = None if timeout is None else max(deadline - time.monotonic(), 0)
            ready = wait([*self._reports, *self._running], left)
            reports = [report for report in self._reports if report in ready]
            if not reports:
                return [sentinel for sentinel in self._running if sentinel in ready]
            for report in reports:
                index = self._reports.pop(report)
                with report, contextlib.suppress(EOFError, OSError):
                    self._tracebacks[index] = report.recv()
        return []

    def _stop_all(self, grace_period: float | None) -> None:
        self._wait_for_all(grace_period or 0)
        for process in self.processes:
            process.terminate()
        self._wait_for_all(SECONDS_TO_TERMINATE if grace_period is None else grace_period)
        for process in self.processes:
            process.kill()
            process.join()

    def _wait_for_all(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(deadline - time.monotonic(), 0))

    def _failure(self, index: int) -> ProcessException:
        pid, code = self.pids()[index], self.processes[index].exitcode or 0
        if index in self._tracebacks:
            message = f"\n\n-- Process {index} raised an error:\n{self._tracebacks[index]}"
            return ProcessRaisedException(message, index, pid)
        if code > 0:
            message = f"process {index} terminated with exit code {code}"
            return ProcessExitedException(message, index, pid, code)
        name = {each.value: each.name for each in signal.Signals}.get(-code, str(-code))
        message = f"process {index} terminated with signal {name}"
        return ProcessExitedException(message, index, pid, code, name)


def _run(fn: Callable[..., object], index: int, args: Sequence[Any], report: Connection) -> None:
    if sys.platform == "linux":  # Otherwise a parent that is killed leaves it running.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGINT))
    try:
        fn(index, *args)
    except KeyboardInterrupt:
        pass  # The parent has been interrupted too, or has gone.
    except Exception:
        report.send(traceback.format_exc())
        sys.exit(1)


def start_processes(
    fn: Callable[..., object],
    args: Sequence[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:
    """Call `fn(index, *args)` in each of `nprocs` processes. Without `join`, return at once."""
    method: Any = multiprocessing.get_context(start_method)
    processes, reports = [], []
    for index in range(nprocs):
        reader, writer = method.Pipe(duplex=False)
        with writer:
            process = method.Process(target=_run, args=(fn, index, args, writer), daemon=daemon)
            process.start()
        processes.append(process)
        reports.append(reader)
    context = ProcessContext(processes, reports)
    if not join:
        return context
    while not context.join():
        pass
    return None


def spawn(
    fn: Callable[..., object],
    args: Sequence[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:
    """`start_processes`, always in fresh interpreters."""
    if start_method != "spawn":
        advice = f"spawn() ignores start_method={start_method!r}; use start_processes()"
        warnings.warn(advice, FutureWarning, stacklevel=2)
    return start_processes(fn, args, nprocs, join, daemon)
