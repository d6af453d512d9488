"""Value ranges: proving that an index is valid whatever the data, so that it needs no check."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any

from stridewise.capture.replay.steps import Step, Use, Version
from stridewise.eager.core import dtypes
from stridewise.eager.core.dtypes import DType, Kind

Range = tuple[Any, Any]  # The least and the greatest value. Either may be None, for unknown.
UNKNOWN: Range = None, None
DEEPEST = 32
LIMITS = {dtypes.int64: 2**62, dtypes.int32: 2**31}


def is_valid_index(step: Step, position: int, ranges: Ranges) -> bool:
    use, source = step.operands[position], step.operands[0]
    if not isinstance(use, Use):
        return False
    if use.version is None or not use.spec.numel:
        return True
    if "bounds" not in step.attrs:  # Its ends say nothing of a divisor, or of a class.
        return False
    assert step.primitive is not None and isinstance(source, Use)
    size = source.spec.shape[position - step.primitive.checked.start]
    low, high = ranges.of(use.version, DEEPEST)
    least = -size if step.attrs["bounds"].allows_negative else 0
    return low is not None and high is not None and low >= least and high < size


class Ranges:
    """`numbers` are the trace's so far. Those at the `unsteady` positions differ in each call."""

    def __init__(
        self, numbers: Sequence[Any], unsteady: Container[int], followed: Container[str]
    ) -> None:
        self._numbers, self._unsteady, self._followed = numbers, unsteady, followed
        self._known: dict[Version, Range] = {}

    def of(self, version: Version, depth: int) -> Range:
        if version.spec.dtype is dtypes.bool_:
            return 0, 1
        if version not in self._known:
            is_whole = version.spec.dtype in LIMITS and depth > 0
            self._known[version] = self._of_result(version, depth - 1) if is_whole else UNKNOWN
        return self._known[version]

    def _of_result(self, version: Version, depth: int) -> Range:
        step, dtype = version.step, version.spec.dtype
        primitive = step.primitive
        if primitive is not None and primitive.bounds is not None:
            return primitive.bounds(*step.specs, **step.attrs)
        if primitive is None or primitive.name not in self._followed:
            return UNKNOWN
        positions = iter(range(step.numbers_before, step.numbers_before + len(step.operands)))
        operands = []
        for each in step.operands:
            if not isinstance(each, Use):
                number = self._numbers[at := next(positions)]
                is_known = each is int and at not in self._unsteady
                operands.append((number, number) if is_known else UNKNOWN)
            elif each.version is not None:
                is_whole = each.spec.dtype.kind <= Kind.INTEGER
                operands.append(self.of(each.version, depth) if is_whole else UNKNOWN)
            elif primitive.name != "cat":
                return UNKNOWN
        found = RULES[primitive.name](step, *operands)
        return found if all(_fits(each, dtype) for each in (found, *operands)) else UNKNOWN


def _fits(values: Range, dtype: DType) -> bool:
    """Whether nothing wraps around. An unknown end may be anything that int64 holds."""
    limit = LIMITS[dtype]
    return all(dtype is dtypes.int64 if x is None else -limit < x < limit for x in values)


def _bounded(rule: Callable[..., Range]) -> Callable[..., Range]:
    """With an end unknown, arithmetic may wrap around."""

    def bounded(step: Step, *ranges: Range) -> Range:
        is_known = all(end is not None for each in ranges for end in each)
        return rule(*ranges) if is_known and ranges else UNKNOWN

    return bounded


def _hull(*ranges: Range) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _product(a: Range, b: Range) -> Range:
    if a[0] >= 0 and b[0] >= 0:
        return a[0] * b[0], a[1] * b[1]
    return _hull(*[(x * y, x * y) for x in a for y in b])


def _maximum(step: Step, a: Range, b: Range) -> Range:
    low = max([end for end in (a[0], b[0]) if end is not None], default=None)
    return low, None if a[1] is None or b[1] is None else max(a[1], b[1])


def _minimum(step: Step, a: Range, b: Range) -> Range:
    high = min([end for end in (a[1], b[1]) if end is not None], default=None)
    return None if a[0] is None or b[0] is None else min(a[0], b[0]), high


def _running_sum(step: Step, x: Range) -> Range:
    length = step.results[0].spec.shape[step.attrs["dim"]]
    return _bounded(_product)(step, x, (1, length))


def _remainder(step: Step, dividend: Range, divisor: Range) -> Range:
    low, high = divisor
    return (0, high - 1) if low is not None and high is not None and low > 0 else UNKNOWN


def _first(step: Step, x: Range, *others: Range) -> Range:
    return x


RULES: dict[str, Callable[..., Range]] = {
    **dict.fromkeys(("copy", "full", "flip", "index", "amax", "amin"), _first),
    **dict.fromkeys(("maximum", "clamp_min"), _maximum),
    **dict.fromkeys(("minimum", "clamp_max"), _minimum),
    "clamp": lambda step, x, low, high: _minimum(step, _maximum(step, x, low), high),
    "add": _bounded(lambda a, b: (a[0] + b[0], a[1] + b[1])),
    "sub": _bounded(lambda a, b: (a[0] - b[1], a[1] - b[0])),
    "mul": _bounded(_product),
    "neg": _bounded(lambda x: (-x[1], -x[0])),
    "abs": _bounded(lambda x: (0, max(-x[0], x[1]))),
    "cat": _bounded(_hull),
    "where": _bounded(lambda condition, a, b: _hull(a, b)),
    "cumsum": _running_sum,
    "floor_divide": _bounded(
        lambda a, b: (a[0] // b[1], a[1] // b[0]) if a[0] >= 0 and b[0] > 0 else UNKNOWN
    ),
    "remainder": _remainder,
}
