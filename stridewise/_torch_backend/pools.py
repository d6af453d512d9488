"""Keeping PyTorch's thread pool and ours out of each other's way.

After a parallel operator, OpenMP's threads spin for milliseconds, on the very cores that our
workers need. Ours spin for far less, so only that direction needs help.
"""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Callable
from typing import TypeVar

import torch

from stridewise.eager.runtime import threads

Argument = TypeVar("Argument")
Result = TypeVar("Result")

OMP_PAUSE_SOFT = 1
WORTH_A_PAUSE = 1e-3  # Seconds. Below this, starting OpenMP's threads again would cost more.


class Pools:
    """Runs one region on as many threads as PyTorch was told to use."""

    def __init__(self) -> None:
        self._seconds = 0.0  # Of the last run.

    def run(self, function: Callable[[Argument], Result], argument: Argument) -> Result:
        ours, wanted = threads.get_num_threads(), torch.get_num_threads()
        if wanted > 1 and self._seconds > WORTH_A_PAUSE:
            _pause_openmp()(OMP_PAUSE_SOFT)
        start = time.perf_counter()
        try:
            if wanted != ours:
                threads.set_num_threads(wanted)
            return function(argument)
        finally:
            if wanted != ours:
                threads.set_num_threads(ours)
            self._seconds = time.perf_counter() - start


@functools.cache
def _pause_openmp() -> Callable[[int], object]:
    """OpenMP 5's way to release its threads, in the runtime that PyTorch is linked with."""
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", lambda kind: None)
