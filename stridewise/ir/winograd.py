"""Winograd's minimal filtering: a tile of a 3x3 convolution from fewer multiplications.

In one dimension, `m` results of 3 taps are `outputs @ ((filters @ g) * (inputs @ d))`, which takes
`m + 2` multiplications instead of `3 * m`. The matrices come from evaluating polynomials at
`m + 1` points and at infinity, and interpolating their product (Toom-Cook).
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from numpy.polynomial import polynomial

from stridewise.eager.runtime.memory import Array

TAPS = 3
# By the tile's side. Opposite points share sums, and those near 1 and its reciprocal round least.
POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}


class Transforms(NamedTuple):
    inputs: Array
    filters: Array
    outputs: Array


@functools.cache
def transforms(tile: int) -> Transforms:
    points = POINTS[tile]

    def evaluation(terms: int) -> Array:
        return np.vstack([polynomial.polyvander(points, terms - 1), np.eye(terms)[-1]])

    # Lagrange's polynomials. Their denominators go to the filters, which are transformed only once.
    others = [polynomial.polyfromroots([x for x in points if x != point]) for point in points]
    denominators = [*map(polynomial.polyval, points, others), 1]
    inputs = np.vstack([np.pad(others, [(0, 0), (0, 1)]), polynomial.polyfromroots(points)])
    return Transforms(inputs, evaluation(TAPS) / np.c_[denominators], evaluation(tile).T)
