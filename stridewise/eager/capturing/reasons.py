"""Why deferred work has to run now, in the words that `explain` shows."""

from __future__ import annotations

import functools
from typing import Self

OTHERWISE = "keep the value in a tensor, or read it after the call"


class Reason(str):
    """A reason that carries what the user can do about it. Any other string has `OTHERWISE`."""

    remedy: str

    def __new__(cls, text: str, remedy: str = OTHERWISE) -> Self:
        reason = super().__new__(cls, text)
        reason.remedy = remedy
        return reason


def remedy_for(reason: str) -> str:
    return reason.remedy if isinstance(reason, Reason) else OTHERWISE


@functools.cache
def needs_memory(asker: str) -> Reason:
    remedy = "use tensor operations here, or convert after the call"
    return Reason(f"{asker} needs a tensor's memory", remedy)


def used_elsewhere(text: str) -> Reason:
    return Reason(text, "finish the compiled call before the tensor is used elsewhere")
