"""Checking at once the indices that a loop takes from one tensor, a row in each trip."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Sequence

from stridewise.capture.replay.admission import OperandCheck
from stridewise.capture.replay.journal import Checked
from stridewise.eager.core.devices import CPU


def stacked(checks: Sequence[Checked]) -> list[Checked | None]:
    """The first of equally spaced checks takes in all their elements, and the others are None."""
    result: list[Checked | None] = list(checks)
    groups: dict[Hashable, list[int]] = collections.defaultdict(list)
    for at, each in enumerate(checks):
        if each.storage is not None and _is_of_bounds(each.check):
            groups[each.check, each.spec, each.storage, each.runs_before].append(at)
    for first, *others in groups.values():
        offsets = sorted({checks[at].offset for at in (first, *others)})
        steps = {later - earlier for earlier, later in itertools.pairwise(offsets)}
        if len(steps) == 1:
            row = checks[first].spec
            rows = row.restrided((len(offsets), *row.shape), (*steps, *row.strides))
            result[first] = checks[first]._replace(spec=rows, offset=offsets[0])
            for at in others:
                result[at] = None
    return result


def _is_of_bounds(check: object) -> bool:
    """Such a check looks at each element by itself, in an array of any shape."""
    return isinstance(check, OperandCheck) and check.device is CPU and "bounds" in dict(check.attrs)
