"""A search for a step that meets the strong Wolfe conditions (Nocedal and Wright, chapter 3)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from stridewise.eager.core.tensor import Tensor

DECREASE, CURVATURE = 1e-4, 0.9  # The constants of the two conditions.


class Probe(NamedTuple):
    """The objective at one distance along the line."""

    step: float
    loss: float
    gradient: Tensor
    slope: float


class LineSearch:
    """`probe` evaluates the objective. It is called once, and at most `budget` times more."""

    def __init__(self, probe: Callable[[float], Probe], start: Probe, budget: int) -> None:
        self.probe, self.start, self.budget = probe, start, budget

    def run(self, step: float, resolution: float) -> Probe:
        """Lengthen `step` until a good one is enclosed, and then close in on that."""
        previous, current = self.start, self.probe(step)
        for attempt in range(self.budget):
            left = self.budget - attempt
            if self._is_too_high(current) or (attempt > 1 and current.loss >= previous.loss):
                return self._zoom(previous, current, left, resolution)
            if self._is_flat(current):
                return current
            if current.slope >= 0:
                return self._zoom(previous, current, left, resolution)
            shortest = current.step + 0.01 * (current.step - previous.step)
            step = _cubic_minimum(previous, current, shortest, current.step * 10)
            previous, current = current, self.probe(step)
        return self.start if self.start.loss <= current.loss else current

    def _zoom(self, first: Probe, second: Probe, budget: int, resolution: float) -> Probe:
        best, other = (first, second) if first.loss <= second.loss else (second, first)
        is_creeping = False
        for _ in range(budget):
            lower, upper = sorted((best.step, other.step))
            if upper - lower < resolution:
                break
            step, margin = _cubic_minimum(best, other, lower, upper), 0.1 * (upper - lower)
            # A step close to an end hardly narrows the interval, so two in a row are refused.
            is_near_end = min(upper - step, step - lower) < margin
            is_creeping = is_near_end and not is_creeping and lower < step < upper
            if is_near_end and not is_creeping:
                step = upper - margin if upper - step < step - lower else lower + margin
            current = self.probe(step)
            if self._is_too_high(current) or current.loss >= best.loss:
                best, other = (current, best) if current.loss < best.loss else (best, current)
            elif self._is_flat(current):
                return current
            else:
                has_passed_minimum = current.slope * (other.step - best.step) >= 0
                best, other = current, best if has_passed_minimum else other
        return best

    def _is_too_high(self, probe: Probe) -> bool:
        return probe.loss > self.start.loss + DECREASE * probe.step * self.start.slope

    def _is_flat(self, probe: Probe) -> bool:
        return abs(probe.slope) <= -CURVATURE * self.start.slope


def _cubic_minimum(one: Probe, other: Probe, lower: float, upper: float) -> float:
    """Where the cubic with both probes' losses and slopes is least, within bounds."""
    a, b = (one, other) if one.step <= other.step else (other, one)
    try:
        bend = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.step - b.step)
        root = math.sqrt(bend * bend - a.slope * b.slope)
        share = (b.slope + root - bend) / (b.slope - a.slope + 2 * root)
    except (ValueError, ZeroDivisionError):  # The cubic has no minimum.
        share = math.nan
    if math.isnan(share):
        return (lower + upper) / 2
    return min(max(b.step - (b.step - a.step) * share, lower), upper)
