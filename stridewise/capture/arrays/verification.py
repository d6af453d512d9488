"""`compile(verify=True)`: each region is also run on copies, one instruction at a time in NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from stridewise.capture.arrays.function import ArrayFunction, Match
from stridewise.capture.arrays.python.frames import RETURNED, Frame
from stridewise.capture.arrays.python.operations import Counting
from stridewise.capture.arrays.tracing.values import leaves
from stridewise.capture.events import VerificationError


class VerifiedFunction(ArrayFunction):
    """A region has no effect but on its arrays. So NumPy can go first, and they are put back."""

    def run_region(self, frame: Frame, match: Match) -> int:
        if match.region.obstacle or match.region.is_idle:
            return super().run_region(frame, match)
        before = [(array, array.copy()) for array in match.run(None)]
        try:
            expected = self._by_numpy(frame, match)
            after = [array.copy() for array, _ in before]
        except Exception:
            expected = None
        finally:
            for array, contents in before:
                array[...] = contents
        line, outcome = frame.listing.lines[frame.position], super().run_region(frame, match)
        if outcome >= 0:
            ours = [*_state(frame), *[array for array, _ in before]]
            problem = "NumPy raises" if expected is None else _difference(ours, expected + after)
            if problem:
                raise VerificationError(
                    f"the code that starts at {line} disagrees with NumPy: {problem}"
                )
        return outcome

    def _by_numpy(self, frame: Frame, match: Match) -> list[Any]:
        own, ends = frame.copy(), {position for position, _ in match.region.exits}
        own.stack = [
            Counting(x.numbers, x.position) if type(x) is Counting else x for x in own.stack
        ]
        with np.errstate(all="ignore"):
            while True:  # No exception is handled, so a `try` block does not matter here.
                start = own.position
                own.step()
                if own.position in ends and (
                    own.position in {RETURNED, *match.region.stepped} or own.position <= start
                ):
                    return [x.copy() if isinstance(x, np.ndarray) else x for x in _state(own)]


def _state(frame: Frame) -> list[Any]:
    values = leaves([frame.stack, [frame.variables.get(slot) for slot in sorted(frame.live)]])
    return [x for x in values if isinstance(x, (np.ndarray, np.generic, int, float, complex))]


def _difference(ours: list[Any], theirs: list[Any]) -> str | None:
    """Inexact numbers must share half their digits with the largest of their array."""
    if list(map(type, ours)) != list(map(type, theirs)):
        return "the types of the results differ"
    for got, expected in zip(map(np.asarray, ours), map(np.asarray, theirs)):
        if (got.shape, got.dtype) != (expected.shape, expected.dtype):
            return f"{got.dtype}{list(got.shape)} should be {expected.dtype}{list(expected.shape)}"
        is_right = got == expected
        if got.dtype.kind in "fc":
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=1.0)
            is_right = np.isclose(got, expected, 0, scale * np.finfo(got.dtype).eps ** 0.5, True)
        if not np.all(is_right):
            at = tuple(np.argwhere(~is_right)[0].tolist())
            return f"at {at} it has {got[at]}, where NumPy has {expected[at]}"
    return None
