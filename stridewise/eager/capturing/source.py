"""Finding the line of the user's program that asked for an operation."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from types import FrameType
from typing import NamedTuple

PACKAGE = str(Path(__file__).parents[2]) + os.sep


class SourceLine(NamedTuple):
    """A place in a program. It prints as `model.py:41`."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


UNKNOWN_LINE = SourceLine("<unknown>", 0)


def is_ours(frame: FrameType) -> bool:
    """Whether the frame runs code of this package."""
    return frame.f_code.co_filename.startswith(PACKAGE)


def user_line() -> SourceLine:
    """The nearest caller outside this package."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    return UNKNOWN_LINE if frame is None else SourceLine(frame.f_code.co_filename, frame.f_lineno)
