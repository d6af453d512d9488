"""Choosing the codes and the scale of each group of weights, with no data.

Several scales are tried for a group, and the one with the least weighted squared error wins. Equal
weighting would gain next to nothing in a model's results, because a few large inputs magnify the
errors of their columns. Those columns tend to stand out from the others, so they count for more.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from stridewise.eager.runtime.memory import Array

# The largest weight of a group is tried at so many steps below zero. That side has one more code,
# and the scale takes whichever sign puts the weight there.
PEAK_STEPS = {8: range(128, 120, -1), 4: (8.2, 7.9, 7.6, 7.3, 7.0, 6.5, 8.5, 8.9)}
LEAST_SCALE = np.float32(2.0**-126)  # Below it, a reciprocal would overflow.
LARGEST_WEIGHT = 1e38  # Above it, a rounded one might.
TYPICAL_ROWS = 16  # So many are imagined beside the real ones, so that a few rows prove little.
MOST_IMPORTANCE = 100


def column_importance(blocks: Iterable[Array]) -> Array:
    """How much an error counts in each column of a matrix that comes a few rows at a time.

    Training tends to give a large input weights that are unusually large, or unusually alike.
    """
    rows, sums, squares = 0, np.zeros(1), np.zeros(1)
    for block in blocks:
        exact = block.astype(np.float64)
        rows, sums = rows + len(block), sums + exact.sum(0)
        squares = squares + np.einsum("ij,ij->j", exact, exact)
    size, spread = (_over_typical(each, rows) for each in (squares, squares - sums**2 / rows))
    return np.minimum(size**2 + spread**-2, MOST_IMPORTANCE).astype(np.float32)


def _over_typical(totals: Array, rows: int) -> Array:
    positive = totals[totals > 0]
    ratios = totals.clip(0) / np.median(positive) if positive.size else np.ones_like(totals)
    return (ratios * rows + TYPICAL_ROWS) / (rows + TYPICAL_ROWS)


def rounded(matrix: Array, importance: Array, bits: int, group: int) -> tuple[Array, Array]:
    """The int8 codes of a float32 matrix, and its scales, which bfloat16 holds exactly."""
    # Each group becomes a column, since NumPy is slow along short rows.
    groups = np.ascontiguousarray(matrix.reshape(-1, group).T)
    scales = _best_scales(groups, np.tile(importance.reshape(-1, group).T, len(matrix)), bits)
    codes = _to_codes(groups / scales, bits).astype(np.int8)
    return codes.T.reshape(matrix.shape), scales.reshape(len(matrix), -1)


def balanced(matrix: Array, codes: Array, scales: Array, bits: int) -> Array:
    """The codes, with the closest calls rounded the other way until each row keeps its sum.

    Inputs that come from a ReLU are all positive, so they multiply the error of that sum.
    """
    steps = np.repeat(scales, matrix.shape[1] // scales.shape[1], 1)
    errors = codes * steps - matrix
    excess = errors.sum(1, keepdims=True, dtype=np.float64)
    others = codes - np.sign(errors) * np.sign(steps)
    limit = 1 << bits - 1
    helps = (errors * excess > 0) & (others >= -limit) & (others < limit)
    order = np.argsort(np.where(helps, abs(steps) - 2 * abs(errors), np.inf), 1)
    gains = np.take_along_axis(abs(steps) * helps, order, 1)
    is_needed = np.empty_like(helps)
    np.put_along_axis(is_needed, order, gains.cumsum(1, np.float64) - gains / 2 < abs(excess), 1)
    return np.where(helps & is_needed, others, codes).astype(np.int8)


def _best_scales(groups: Array, importance: Array, bits: int) -> Array:
    high, low = groups.max(0), groups.min(0)
    peaks = _storable(np.where(high > -low, high, low))
    units = groups / peaks  # Their squares neither overflow nor vanish.
    weighted, codes = units * importance, np.empty_like(units)
    scales, errors = [], []
    for steps in PEAK_STEPS[bits]:
        _to_codes(np.multiply(units, peaks / _storable(peaks / -steps), out=codes), bits)
        agreement = np.einsum("ij,ij->j", weighted, codes)
        energy = np.einsum("ij,ij->j", importance, np.square(codes, out=codes))
        scales.append(_storable(peaks * (agreement / np.maximum(energy, 1e-30))))  # Least squares.
        step = scales[-1] / peaks
        errors.append(step * (step * energy - 2 * agreement))  # Less a term that all of them have.
    return np.choose(np.argmin(errors, 0), scales)


def _to_codes(steps: Array, bits: int) -> Array:
    """In place."""
    limit = 1 << bits - 1
    return np.rint(steps, out=steps).clip(-limit, limit - 1, out=steps)


def _storable(scales: Array) -> Array:
    """The nearest bfloat16 that can be divided by."""
    bits = np.where(abs(scales) < LEAST_SCALE, LEAST_SCALE, scales).view(np.uint32)
    return ((bits + 0x8000) & 0xFFFF0000).view(np.float32)
