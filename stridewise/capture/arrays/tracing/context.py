"""The trace in progress, so that abstract values can be used as NumPy's own are."""

from __future__ import annotations

import contextvars
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stridewise.capture.arrays.tracing.blocks import Block
    from stridewise.capture.arrays.tracing.tracer import Tracer

TRACER: contextvars.ContextVar[Tracer] = contextvars.ContextVar("tracer")

# The reasons that several rules give.
NEEDS_THE_SIZE = "the size of an array depends on values"
CHANGES_AN_OLDER_OBJECT = "an older object is changed"


class Unsupported(Exception):
    """An instruction has to run on real values."""


class NeedsConstant(Unsupported):
    """It could be traced if a number were known, as it is in a loop that is unrolled."""


class Retry(BaseException):
    """The trace has learnt something that it should have known before, and starts again."""


def tracer() -> Tracer:
    return TRACER.get()


def block() -> Block:
    return TRACER.get().path.block


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """As the user's code would."""
    return TRACER.get().call(function, args, kwargs)
