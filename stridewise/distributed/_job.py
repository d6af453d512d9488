"""This process's place in an MPI job: joining it, sharing a host, and leaving it."""

from __future__ import annotations

import atexit
import math
import os
import sys
from typing import ClassVar

from stridewise.distributed import _launcher
from stridewise.distributed._channel import Channel
from stridewise.distributed._progress import ENGINE
from stridewise.distributed._watchdog import Watchdog
from stridewise.eager.runtime import threads


class Job:
    """All the processes that were started together."""

    # MPI can be started only once, so the job outlives its process groups.
    current: ClassVar[Job | None] = None

    def __init__(self, timeout: float) -> None:
        self.mpi = mpi = _launcher.start_mpi(timeout)
        self.local_rank, self._process = 0, os.getpid()
        if mpi is None:
            self.channel = Channel(None, None, [0], timeout)
            return
        _launcher.end_job_on_exception()  # Again, since the program may have set its own hook.
        self.channel = Channel(mpi, mpi.COMM_WORLD.Dup(), range(mpi.COMM_WORLD.size), timeout)
        self._watchdog = ENGINE.watchdog = Watchdog(mpi.COMM_WORLD.Dup())
        atexit.register(self._leave)
        self._share_host()

    def open_channel(self, members: list[int], timeout: float) -> Channel:
        """All the members must call this together."""
        comm = None
        if len(members) > 1:
            whole = self.channel.comm
            comm = whole.Create_group(whole.group.Incl(members))
        return Channel(self.mpi, comm, members, timeout)

    def _share_host(self) -> None:
        rank, size = self.channel.rank, self.channel.size
        host = self.channel.comm.Split_type(self.mpi.COMM_TYPE_SHARED, rank)
        self.local_rank, allowances = host.rank, host.allgather(threads.Allowance.of_this_process())
        host.Free()
        place = rank, size, self.local_rank, len(allowances)
        for name, value in zip(_launcher.TORCHRUN_VARIABLES, place):
            os.environ.setdefault(name, str(value))  # Not every launcher has told us.
        del allowances[self.local_rank]
        _limit_blas(threads.share_host(allowances))

    def _leave(self) -> None:
        """Wait for the others to end, under the watchdog's eye: they may wait for this rank."""
        if os.getpid() != self._process or self.mpi.Is_finalized():
            return
        if (uncaught := getattr(sys, "last_value", None)) is not None and not sys.flags.inspect:
            _launcher.end_job(uncaught)  # Our hook has been replaced.
        try:
            for operation in [each for each in ENGINE.in_flight if each.must_end]:
                ENGINE.finish(operation)
            doing = "has reached the end of its program"
            ENGINE.wait(lambda: self._watchdog.all_have_ended, doing, math.inf, has_ended=True)
            ENGINE.leave_background()
        except BaseException as error:
            _launcher.end_job(error)


def _limit_blas(count: int) -> None:
    """Eager matrix products run on NumPy's own threads, which would otherwise take every core."""
    try:
        import threadpoolctl
    except ImportError:  # mpi4py may be the cluster's own, installed without our extra.
        return
    for pool in threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers:
        pool.set_num_threads(min(count, pool.num_threads))
