"""Measuring time and error, and writing them down."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

from stridewise.eager.runtime.memory import Array

Call = Callable[[], object]
Result = TypeVar("Result")

ROUNDS = 5
BATCH_SECONDS = 0.02


def timed(call: Callable[[], Result]) -> tuple[float, Result]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def seconds_per_call(call: Call) -> float:
    """Time batches that double until one is long enough. The earlier ones warm the caches."""
    count = 1
    while True:
        start = time.perf_counter()
        for _ in range(count):
            call()
        elapsed = time.perf_counter() - start
        if elapsed >= BATCH_SECONDS:
            return elapsed / count
        count *= 2


def alternate(
    timers: Mapping[str, Callable[[], float]], rounds: int = ROUNDS
) -> dict[str, list[float]]:
    """Let rivals take turns, so that a slow spell of the machine falls on all of them."""
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for turn in range(rounds):
        for name in reversed(samples) if turn % 2 else samples:
            samples[name].append(timers[name]())
    return samples


def median_seconds(calls: Mapping[str, Call], rounds: int = ROUNDS) -> dict[str, float]:
    """The time of each call, over alternating rounds in this process."""
    timers = {name: functools.partial(seconds_per_call, call) for name, call in calls.items()}
    return {name: float(np.median(each)) for name, each in alternate(timers, rounds).items()}


def relative_error(actual: Array, expected: Array) -> float:
    """The worst difference, against the element's magnitude plus the array's mean magnitude.

    The mean keeps elements that cancelled to nearly zero from counting as wrong. Shapes, NaNs and
    infinities that do not match give an infinite error.
    """
    if actual.shape != expected.shape:
        return math.inf
    is_finite = np.isfinite(expected)
    if not (is_finite.all() and np.isfinite(actual).all()):
        same_places = np.array_equal(is_finite, np.isfinite(actual))
        if not (same_places and np.array_equal(actual[~is_finite], expected[~is_finite], True)):
            return math.inf
        actual, expected = actual[is_finite], expected[is_finite]
    if not expected.size:
        return 0.0
    magnitude = abs(expected)
    typical = float(magnitude.mean(dtype=np.float64)) or 1.0
    return float((abs(actual - expected) / (magnitude + typical)).max())


def duration(seconds: float) -> str:
    """Three significant digits, in a unit that suits them."""
    for unit, size in (("s", 1), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= 0.9995 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e9:.0f} ns"
