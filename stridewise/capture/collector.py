"""Keeping Python's cycle collector from work that would find nothing."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


def without_collecting(work: Callable[[], Result]) -> Result:
    """Not a context manager, which Ctrl-C could stop between its two halves."""
    was_collecting = gc.isenabled()
    try:
        gc.disable()
        return work()
    finally:
        if was_collecting:
            gc.enable()
