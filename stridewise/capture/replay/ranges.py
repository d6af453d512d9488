"""Value ranges: proving that an index is valid whatever the data, so that it needs no check."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import Any

from stridewise.capture.replay.steps import Step, Use, Version
from stridewise.eager.capturing.symbols import is_evidently
from stridewise.eager.core import dtypes
from stridewise.eager.core.dtypes import DType
from stridewise.eager.core.elementwise import Elementwise
from stridewise.eager.ops.shared.validation import WITHIN

# The least and the greatest value. Either may be None, for unknown. Of floats it is the range of
# their floors, and with an end known there is no NaN.

Range = tuple[Any, Any]
UNKNOWN: Range = None, None
DEEPEST = 32
LIMITS = {dtypes.int64: 2**62, dtypes.int32: 2**31}
NARROW = {
    dtypes.bool_: (0, 1),
    **{x: (dtypes.iinfo(x).min, dtypes.iinfo(x).max) for x in dtypes.INTEGERS if x not in LIMITS},
}
COMPARED = {**LIMITS, dtypes.float32: 2**24, dtypes.float64: 2**53}  # Whole numbers stay exact.
OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}
MIRRORS = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def allowed_indices(step: Step, position: int) -> Range | None:
    """None if the operand is a divisor or a class, of which its ends say nothing."""
    source = step.operands[0]
    if "bounds" not in step.attrs:
        return None
    assert step.primitive is not None and isinstance(source, Use)
    size = source.spec.shape[position - step.primitive.checked.start]
    return -size if step.attrs["bounds"].allows_negative else 0, size - 1


def is_valid_index(step: Step, position: int, ranges: Ranges) -> bool:
    use = step.operands[position]
    if not isinstance(use, Use):
        return False
    if use.version is None or not use.spec.numel:
        return True
    allowed = allowed_indices(step, position)
    if step.primitive is WITHIN:  # Such as the classes of `one_hot`.
        allowed = step.attrs["allowed"].low, step.attrs["allowed"].high
    if allowed is None:
        return False
    low, high = ranges.of(use, DEEPEST)
    return low is not None and high is not None and low >= allowed[0] and high <= allowed[1]


def elements_of(use: Use) -> Hashable:
    """Equal for uses that differ only in how they broadcast the same elements."""
    steps = [each for each in zip(use.spec.shape, use.spec.strides) if each[0] != 1 and each[1]]
    return use.version, use.offset, *steps


class Ranges:
    """`numbers` are the trace's so far. Those at the `unsteady` positions differ in each call.

    `checked` has what earlier checks have shown, by `elements_of`.
    """

    def __init__(
        self,
        numbers: Sequence[Any],
        unsteady: Container[int],
        followed: Container[str],
        checked: Mapping[Hashable, Range],
    ) -> None:
        self._numbers, self._unsteady, self._followed = numbers, unsteady, followed
        self._checked, self._known = checked, dict[Version, Range]()

    def of(self, use: Use, depth: int) -> Range:
        version, dtype = use.version, use.spec.dtype
        if dtype not in LIMITS or version is None or not depth:
            return NARROW.get(dtype, UNKNOWN)
        if self._reads_back(version.step, use):
            found = self._by_rule("copy", version.step, self._operands(version.step, depth - 1)[1:])
        else:
            found = self._of_version(version, depth)
        return _both(found, self._checked.get(elements_of(use), UNKNOWN))

    def _reads_back(self, step: Step, use: Use) -> bool:
        """Whether a step has written just these elements."""
        if _name(step) != "write" or "write" not in self._followed:
            return False
        target = step.operands[0]
        return isinstance(target, Use) and is_evidently(target[1:], use[1:])

    def _of_version(self, version: Version, depth: int) -> Range:
        if version not in self._known:
            self._known[version] = self._of_result(version.step, depth - 1) if depth else UNKNOWN
        return self._known[version]

    def _of_result(self, step: Step, depth: int) -> Range:
        primitive = step.primitive
        if primitive is not None and primitive.bounds is not None:
            return primitive.bounds(*step.specs, **step.attrs)
        if primitive is None or primitive.name not in self._followed:
            return UNKNOWN
        operands = self._masked(step, depth) or self._operands(step, depth)
        if primitive.name == "write":  # The elements around its target stay too.
            operands[0] = self._of_version(step.reads[0], depth), False
        return self._by_rule(primitive.name, step, operands)

    def _by_rule(self, name: str, step: Step, operands: list[tuple[Range, bool]]) -> Range:
        """Each operand comes with whether it is a float. Only conversions follow those."""
        dtype = step.results[0].spec.dtype
        ranges = [
            (_truncated(each) if name == "copy" else UNKNOWN) if is_float else each
            for each, is_float in operands
        ]
        found = RULES[name](step, *ranges)
        return found if all(_fits(each, dtype) for each in (found, *ranges)) else UNKNOWN

    def _operands(self, step: Step, depth: int) -> list[tuple[Range, bool]]:
        """Those without elements are left out of a concatenation."""
        positions, found = itertools.count(step.numbers_before), []
        for each in step.operands:
            if not isinstance(each, Use):
                number = self._numbers[at := next(positions)]
                is_known = each is int and at not in self._unsteady
                found.append(((number, number) if is_known else UNKNOWN, False))
            elif each.version is not None or _name(step) != "cat":
                found.append((self.of(each, depth), each.spec.dtype.is_floating_point))
        return found

    def _masked(self, step: Step, depth: int) -> list[tuple[Range, bool]] | None:
        """The operands of a `where` or of a product with a mask, each just where it counts."""
        masks = [x for x in step.operands if isinstance(x, Use) and x.spec.dtype is dtypes.bool_]
        is_choice = _name(step) == "where" and masks[:1] == [step.operands[0]]
        if not (is_choice or (masks and _name(step) == "mul")):
            return None
        operands = Assuming(self, masks[0], True, depth)._operands(step, depth)
        if is_choice:
            operands[2] = Assuming(self, masks[0], False, depth)._operands(step, depth)[2]
        return operands

    def implied(self, mask: Use | type, holds: bool, depth: int) -> Iterator[tuple[Use, Range]]:
        """What is known of other tensors at the positions where a mask has a given value."""
        if not (depth and isinstance(mask, Use) and mask.version and _is_whole(mask)):
            return
        step = mask.version.step
        if (name := _name(step)) in ("bitwise_not", "bitwise_and" if holds else "bitwise_or"):
            for each in step.operands:
                yield from self.implied(each, holds != (name == "bitwise_not"), depth - 1)
        elif name in OPPOSITES and step.promoted in COMPARED and (holds or step.promoted in LIMITS):
            name, limit = name if holds else OPPOSITES[name], COMPARED[step.promoted]
            others = reversed(self._operands(step, depth - 1))
            for each, relation, (other, is_float) in zip(
                step.operands, (name, MIRRORS[name]), others
            ):
                is_exact = not is_float and all(x is not None and abs(x) < limit for x in other)
                if isinstance(each, Use) and each.spec.dtype is step.promoted and is_exact:
                    yield each, _compared(relation, other, step.promoted in LIMITS)


class Assuming(Ranges):
    """Ranges at just the positions where a mask has a value, so through elementwise steps only."""

    def __init__(self, everywhere: Ranges, mask: Use, holds: bool, depth: int) -> None:
        vars(self).update(vars(everywhere), _known={})
        self._everywhere, self._facts = everywhere, dict[Use, Range]()
        for use, fact in everywhere.implied(mask, holds, depth):
            self._facts[use] = _both(fact, self._facts.get(use, UNKNOWN))

    def of(self, use: Use, depth: int) -> Range:
        step = use.version.step if use.version and _is_whole(use) and depth else None
        if step is None or not self._facts or not _is_pointwise(step):
            found = self._everywhere.of(use, depth)
        elif _name(step) == "floor":
            found = self._operands(step, depth - 1)[0][0]
        else:
            found = super().of(use, depth)
        low, high = _both(found, self._facts.get(use, UNKNOWN))
        is_impossible = low is not None and high is not None and low > high
        return UNKNOWN if is_impossible else (low, high)

    def _masked(self, step: Step, depth: int) -> None:
        """One assumption at a time."""


def _name(step: Step) -> str:
    return step.primitive.name if step.primitive else ""


def _is_whole(use: Use) -> bool:
    """Whether it is a step's result as that was made, so that their positions correspond."""
    return use.version is not None and use.spec is use.version.spec and is_evidently(use.offset, 0)


def _is_pointwise(step: Step) -> bool:
    return _name(step) == "copy" or (
        isinstance(step.primitive, Elementwise) and _name(step) != "where"
    )


def _both(a: Range, b: Range) -> Range:
    return _greater(a[0], b[0]), _lesser(a[1], b[1])


def _greater(*ends: Any) -> Any:
    return max([end for end in ends if end is not None], default=None)


def _lesser(*ends: Any) -> Any:
    return min([end for end in ends if end is not None], default=None)


def _compared(relation: str, other: Range, is_integer: bool) -> Range:
    if relation in ("lt", "le"):
        return None, other[1] - (relation == "lt")
    return other[0] + (relation == "gt" and is_integer), None


def _truncated(floors: Range) -> Range:
    """A float that is out of range, as with an end unknown it may be, converts to anything."""
    low, high = floors
    return UNKNOWN if low is None or high is None else (low, high if high >= 0 else high + 1)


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
    return _greater(a[0], b[0]), None if a[1] is None or b[1] is None else max(a[1], b[1])


def _minimum(step: Step, a: Range, b: Range) -> Range:
    return None if a[0] is None or b[0] is None else min(a[0], b[0]), _lesser(a[1], b[1])


def _running_sum(step: Step, x: Range) -> Range:
    length = step.results[0].spec.shape[step.attrs["dim"]]
    return _bounded(_product)(step, x, (1, length))


def _remainder(step: Step, dividend: Range, divisor: Range) -> Range:
    low, high = divisor
    return (0, high - 1) if low is not None and high is not None and low > 0 else UNKNOWN


def _bits_of_both(step: Step, *ranges: Range) -> Range:
    """One operand that is not negative is a mask."""
    high = _lesser(*[high for low, high in ranges if low is not None and low >= 0])
    return UNKNOWN if high is None else (0, high)


def _quotient(a: Range, b: Range) -> Range:
    return (a[0] // b[1], a[1] // b[0]) if a[0] >= 0 and b[0] > 0 else UNKNOWN


def _shifted_right(a: Range, b: Range) -> Range:
    return _quotient(a, (2 ** b[0], 2 ** b[1])) if b[0] >= 0 and b[1] < 31 else UNKNOWN


def _total(step: Step, x: Range) -> Range:
    source = step.operands[0]
    assert isinstance(source, Use)
    count = math.prod([source.spec.shape[dim] for dim in step.attrs["dims"]])
    return _bounded(_product)(step, x, (count, count)) if step.attrs["dims"] else UNKNOWN


def _first(step: Step, x: Range, *others: Range) -> Range:
    return x


RULES: dict[str, Callable[..., Range]] = {
    **dict.fromkeys(("copy", "full", "flip", "roll", "index", "amax", "amin"), _first),
    **dict.fromkeys(("maximum", "clamp_min"), _maximum),
    **dict.fromkeys(("minimum", "clamp_max"), _minimum),
    "clamp": lambda step, x, low, high: _minimum(step, _maximum(step, x, low), high),
    "add": _bounded(lambda a, b: (a[0] + b[0], a[1] + b[1])),
    "sub": _bounded(lambda a, b: (a[0] - b[1], a[1] - b[0])),
    "mul": _bounded(_product),
    "neg": _bounded(lambda x: (-x[1], -x[0])),
    "abs": _bounded(lambda x: (0, max(-x[0], x[1]))),
    **dict.fromkeys(("cat", "constant_pad", "write"), _bounded(_hull)),
    "where": _bounded(lambda condition, a, b: _hull(a, b)),
    "cumsum": _running_sum,
    **dict.fromkeys(("sum", "integer_sum"), _total),
    **dict.fromkeys(("floor_divide", "trunc_divide"), _bounded(_quotient)),
    "bitwise_and": _bits_of_both,
    "bitwise_right_shift": _bounded(_shifted_right),
    "remainder": _remainder,
}
