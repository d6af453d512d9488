"""Keeping Python's cycle collector from work that would find nothing."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


class Pause:
    """Not a context manager, which Ctrl-C could stop between its two halves."""

    def __init__(self) -> None:
        self._is_due = gc.isenabled()

    def during(self, work: Callable[[], Result]) -> Result:
        try:
            gc.disable()
            return work()
        finally:
            if self._is_due:  # With no call of Python, in which Ctrl-C could strike.
                gc.enable()

    def end(self) -> None:
        """Before the work is over. What that does to the collector from now on stays done."""
        if self._is_due:
            gc.enable()
            self._is_due = False


def without_collecting(work: Callable[[], Result]) -> Result:
    return Pause().during(work)
