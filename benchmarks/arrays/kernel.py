"""A kernel with its inputs, and how its outcome is compared with NumPy's."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stridewise.bench.measures import relative_error

SINGLE_TOLERANCE, DOUBLE_TOLERANCE = 1e-4, 1e-8


class Kernel(NamedTuple):
    function: Callable
    make: Callable
    sizes: dict

    def arguments(self, size):
        return self.make(np.random.default_rng(0), *self.sizes[size])


KERNELS = {}


def kernel(make, *, tiny, usual):
    """List a function, and leave it as it is. `make(rng, *size)` gives its arguments."""

    def register(function):
        KERNELS[function.__name__] = Kernel(function, make, {"tiny": tiny, "usual": usual})
        return function

    return register


def copies(arguments):
    return [each.copy("K") if isinstance(each, np.ndarray) else each for each in arguments]


def outcome(result, arguments):
    """All that a call leaves behind, by name."""
    results = result if isinstance(result, tuple) else (result,)
    named = {f"result {at}": each for at, each in enumerate(results)}
    return named | {f"argument {at}": each for at, each in enumerate(arguments)}


def difference(actual, expected, check_types=True):
    """How one outcome differs from another, or None."""
    if actual.keys() != expected.keys():
        return "another number of results"
    for name, wanted in expected.items():
        if check_types and type(actual[name]) is not type(wanted):
            return f"{name} is {type(actual[name]).__name__}, not {type(wanted).__name__}"
        if problem := _array_difference(np.asarray(actual[name]), np.asarray(wanted)):
            return f"{name} {problem}"
    return None


def _array_difference(actual, expected):
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"is {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
    if np.array_equal(actual, expected):
        return None
    if expected.dtype.kind not in "fc":
        return "has other values"
    tolerance = DOUBLE_TOLERANCE if np.finfo(expected.dtype).bits == 64 else SINGLE_TOLERANCE
    error = relative_error(np.atleast_1d(actual), np.atleast_1d(expected))
    return None if error <= tolerance else f"has a relative error of {error:.1e}"
