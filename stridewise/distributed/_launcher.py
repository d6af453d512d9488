"""Dealing with `mpiexec`: whether it started this process, and making it end the whole job.

Left alone, a rank that raises just exits, and the others wait for it for ever.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import sys
import time
from types import TracebackType
from typing import Any

from stridewise.distributed._errors import DistBackendError

GRACE = 0.5  # Seconds that the launcher gets to pass on a message, before it kills every rank.
# An MPI launcher gives each process one of the first, and many launchers say the job's size.
RANK_VARIABLES = ("PMI_RANK", "PMI_ID", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "PALS_RANKID")
SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "WORLD_SIZE")
# What scripts that were written for torchrun read, and the same from MPICH and from Open MPI.
TORCHRUN_VARIABLES = {
    "RANK": ("PMI_RANK", "OMPI_COMM_WORLD_RANK"),
    "WORLD_SIZE": ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE"),
    "LOCAL_RANK": ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "LOCAL_WORLD_SIZE": ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE"),
}


def launched_rank() -> str | None:
    return next((os.environ[name] for name in RANK_VARIABLES if name in os.environ), None)


def start_mpi(timeout: float) -> Any:
    """The module `mpi4py.MPI`, once all ranks have come; None if this process is alone."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None and launched_rank() is not None:
        mpi = _import_mpi(timeout)
    if mpi is not None and mpi.COMM_WORLD.size > 1:
        return mpi
    for name in SIZE_VARIABLES:  # Or each process would train alone, believing that it is rank 0.
        if os.environ.get(name, "").isdecimal() and int(os.environ[name]) > 1:
            raise DistBackendError(
                f"{name} is {os.environ[name]}, but MPI sees no other process; start the job "
                "with the mpiexec of the MPI library that mpi4py uses"
            )
    return None


def _import_mpi(timeout: float) -> Any:
    # The import waits for the other ranks in C, where no timer of Python's could interrupt it.
    faulthandler.dump_traceback_later(timeout, exit=True, file=2)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise DistBackendError(
            "this process was started by an MPI launcher, but mpi4py or its MPI library cannot be "
            f'loaded ({error}); run pip install "stridewise[mpi]" mpich'
        ) from error
    finally:
        faulthandler.cancel_dump_traceback_later()
    return MPI


def end_job_on_exception() -> None:
    show, process = sys.excepthook, os.getpid()

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        try:
            show(kind, error, frames)
        finally:
            if os.getpid() == process:  # A forked worker is no rank.
                end_job(error)

    sys.excepthook = hook


def end_job(error: BaseException) -> None:
    mpi = sys.modules.get("mpi4py.MPI")
    world = mpi.COMM_WORLD if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None
    rank = world.rank if world else launched_rank()
    with contextlib.suppress(OSError, ValueError):  # The streams may be closed.
        sys.stderr.write(f"rank {rank} ends the job: {type(error).__name__}: {error}\n")
        sys.stderr.flush()
        sys.stdout.flush()
    try:
        time.sleep(GRACE)
    finally:
        if world:
            world.Abort(1)
        # Before MPI has started, a signal is the only failure that MPICH's launcher acts on.
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))  # Windows has no other.


def _imitate_torchrun() -> None:
    for name, sources in TORCHRUN_VARIABLES.items():
        for source in filter(os.environ.__contains__, sources):
            os.environ.setdefault(name, os.environ[source])


# Scripts read their rank, and can fail, before they call `init_process_group`.
if launched_rank() is not None:
    _imitate_torchrun()
    end_job_on_exception()
