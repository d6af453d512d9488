"""Place temporaries in one arena, where those that are never live together share bytes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from stridewise.eager.runtime.memory import ALIGNMENT
from stridewise.ir.loops import Buffer
from stridewise.ir.symbolic import rounded_up


def plan_memory(
    steps: Sequence[Sequence[Buffer]], nbytes: Mapping[Buffer, int]
) -> tuple[dict[Buffer, int], int]:
    """Offsets for the buffers in `nbytes`, given those of each step, and the arena's size."""
    last_use = {buffer: at for at, buffers in enumerate(steps) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    gaps: list[tuple[int, int]] = []  # Free ranges below `end`, in order and never adjacent.
    end = 0
    for at, buffers in enumerate(steps):
        temporaries = {b: rounded_up(nbytes[b], ALIGNMENT) for b in buffers if b in nbytes}
        for buffer, size in temporaries.items():
            if buffer not in offsets:
                offsets[buffer] = _take(gaps, size, end)
                end = max(end, offsets[buffer] + size)
        for buffer, size in temporaries.items():
            if last_use[buffer] == at:
                _release(gaps, offsets[buffer], offsets[buffer] + size)
    return offsets, end


def _take(gaps: list[tuple[int, int]], size: int, end: int) -> int:
    """The smallest gap that fits; failing that, the arena grows from its last free byte."""
    fitting = [gap for gap in gaps if gap[1] - gap[0] >= size] or [g for g in gaps if g[1] == end]
    if not fitting:
        return end
    start, stop = min(fitting, key=lambda gap: gap[1] - gap[0])
    at = gaps.index((start, stop))
    gaps[at : at + 1] = [(start + size, stop)] if start + size < stop else []
    return start


def _release(gaps: list[tuple[int, int]], start: int, stop: int) -> None:
    for gap in [gap for gap in gaps if gap[1] == start or gap[0] == stop]:
        gaps.remove(gap)
        start, stop = min(start, gap[0]), max(stop, gap[1])
    gaps.append((start, stop))
    gaps.sort()
