"""State of our own that each call moves on, such as a random stream or an optimizer's count."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from stridewise.eager.state import local


def perform(effect: Callable[[], Sequence[Any]]) -> Sequence[Any]:
    """Call `effect`. A compiled call that skips its body calls it again, and uses the new values.

    The caller may use them only as operands, exactly as they are: floats in any operations, and
    integers, in order, in the very next one.
    """
    recorder = local.state.recorder
    return effect() if recorder is None else recorder.perform(effect)
