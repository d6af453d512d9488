"""Whether anyone else refers to an object. Every comparison of reference counts is here.

How many references the counting itself adds depends on the interpreter, and a wrong "no one"
would give one memory to two tensors. So on import each question is tried on objects whose holders
are known, until a count makes it answer rightly. If none does, it always answers "shared".

The object is never an argument or a variable while it is counted: an interpreter may borrow those
references, and a debugger copies them.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from sys import getrefcount
from types import SimpleNamespace
from typing import Any, TypeVar

Question = TypeVar("Question")
Claim = Callable[[tuple[Any, ...]], Any]
IsSoleHolder = Callable[[object, str], bool]
HasOnlyHolders = Callable[[weakref.ref[Any], int], bool]

PLAUSIBLE_COUNTS = range(8)
IMPOSSIBLE_COUNT = -sys.maxsize
TRIALS = 32  # The interpreter rewrites a function's instructions after its first few calls.


class _Probe:
    """An object that only a trial refers to."""


def _calibrated(
    with_count: Callable[[int], Question], is_right: Callable[[Question], bool]
) -> Question:
    # Without the interpreter's lock, a count is read in two parts, and may never have been true.
    if getattr(sys, "_is_gil_enabled", lambda: True)():
        for question in map(with_count, PLAUSIBLE_COUNTS):
            if all(is_right(question) for _ in range(TRIALS)):
                return question
    return with_count(IMPOSSIBLE_COUNT)


def _claim(alone: int) -> Claim:
    def claim(entry: tuple[Any, ...]) -> Any:
        """A tuple's first item if nothing else refers to it, and otherwise None."""
        # It is taken before it is counted, so of two threads at least one counts the other.
        item, count = entry[0], getrefcount(entry[0])
        return item if count == alone else None

    return claim


def _claims_rightly(claim: Claim) -> bool:
    entry = (_Probe(),)
    claimed = [claim(entry)]
    return claimed[0] is entry[0] and claim(entry) is None


def _is_sole_holder(alone: int) -> IsSoleHolder:
    def is_sole_holder(holder: object, attribute: str) -> bool:
        """Whether nothing else, not even a variable of the caller's, has this attribute's value."""
        return getrefcount(getattr(holder, attribute)) == alone

    return is_sole_holder


def _finds_a_second_holder(is_sole_holder: IsSoleHolder) -> bool:
    holder = SimpleNamespace(first=_Probe())
    was_alone = is_sole_holder(holder, "first")
    holder.second = holder.first
    return was_alone and not is_sole_holder(holder, "first")


def _has_only_holders(added: int) -> HasOnlyHolders:
    def has_only_holders(reference: weakref.ref[Any], known: int) -> bool:
        """Whether a live object has at most `known` references, with the caller's variables."""
        return getrefcount(reference()) <= known + added

    return has_only_holders


def _counts_holders(has_only_holders: HasOnlyHolders) -> bool:
    holders = [_Probe()] * 2
    reference = weakref.ref(holders[0])
    return has_only_holders(reference, 2) and not has_only_holders(reference, 1)


claim = _calibrated(_claim, _claims_rightly)
is_sole_holder = _calibrated(_is_sole_holder, _finds_a_second_holder)
has_only_holders = _calibrated(_has_only_holders, _counts_holders)
