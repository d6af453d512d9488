"""Choosing the codes and the scale of each group of weights."""

from __future__ import annotations

import numpy as np

from stridewise.eager.runtime.memory import Array

# The codes that the largest weight of a group is tried at. They are negative, since that side has
# one more, and so the scale takes the sign that suits the group.
PEAK_CODES = {8: (-128, -127, -126, -125), 4: (-8, -7, -7.5, -8.5)}
LEAST_SCALE = np.float32(2.0**-126)  # Below it, a reciprocal would overflow.


def rounded(matrix: Array, bits: int, group: int) -> tuple[Array, Array]:
    """The int8 codes of a float32 matrix, and its scales, which bfloat16 holds exactly."""
    groups = np.ascontiguousarray(matrix.reshape(-1, group).T)  # NumPy is slow along short rows.
    scales = _best_scales(groups, bits)
    codes = _nearest(groups / scales, bits).astype(np.int8)
    return codes.T.reshape(matrix.shape), scales.reshape(len(matrix), -1)


def _nearest(steps: Array, bits: int) -> Array:
    limit = 1 << bits - 1
    return np.clip(np.rint(steps), -limit, limit - 1)


def _storable(scales: Array) -> Array:
    bits = np.where(abs(scales) < LEAST_SCALE, LEAST_SCALE, scales).view(np.uint32)
    return ((bits + 0x8000) & 0xFFFF0000).view(np.float32)


def _best_scales(groups: Array, bits: int) -> Array:
    high, low = groups.max(0), groups.min(0)
    peaks = np.where(high > -low, high, low)
    scales = np.stack([_storable(peaks / code) for code in PEAK_CODES[bits]])
    errors = []
    for scale, code in zip(scales, PEAK_CODES[bits]):
        steps = groups / scale
        steps -= _nearest(steps, bits)
        errors.append(np.einsum("ij,ij->j", steps, steps) / code**2)
    return np.take_along_axis(scales, np.argmin(errors, 0)[None], 0)[0]
