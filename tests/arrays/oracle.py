"""Comparing a compiled NumPy function with the function itself."""

import copy
from operator import attrgetter

import numpy as np

import stridewise


def floats(*shape, dtype=np.float64):
    return np.random.default_rng(sum(shape)).uniform(-1, 1, shape).astype(dtype)


def ints(*shape, dtype=np.int64, high=9):
    return np.random.default_rng(sum(shape)).integers(0, high, shape).astype(dtype)


def compiled(function, **options):
    return stridewise.compile(function, options={"race": False}, **options)


def assert_same(got, expected):
    assert type(got) is type(expected), f"{got!r} is not {expected!r}"
    if isinstance(expected, (tuple, list, dict)):
        assert len(got) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same(got[key], expected[key])
    elif isinstance(expected, (np.ndarray, np.generic, float, complex)):
        got, expected = np.asarray(got), np.asarray(expected)
        for fact in (
            "dtype",
            "shape",
            "flags.c_contiguous",
            "flags.f_contiguous",
            "flags.writeable",
        ):
            assert attrgetter(fact)(got) == attrgetter(fact)(expected), fact
        tolerance = 200 * np.finfo(got.dtype).eps if got.dtype.kind in "fc" else 0
        if tolerance:
            np.testing.assert_allclose(got, expected, tolerance, tolerance)
        else:
            np.testing.assert_array_equal(got, expected)
    else:
        assert got == expected


def outcome(function, args):
    """The result or the type of the error, the arguments afterwards, and which share memory."""
    args = copy.deepcopy(args)
    try:
        with np.errstate(all="ignore"):
            result = function(*args)
    except (ValueError, IndexError, TypeError, ArithmeticError, np.linalg.LinAlgError) as error:
        result = type(error).__name__
    values = [*args, *(result if isinstance(result, (tuple, list)) else [result])]
    arrays = [each for each in values if isinstance(each, np.ndarray)]
    return result, args, [(a is b, np.shares_memory(a, b)) for a in arrays for b in arrays]


def assert_agrees(function, *args, whole=True):
    """With `whole`, no Python may run."""
    ours = compiled(function)
    assert_same(outcome(ours, args), outcome(function, args))
    if whole:
        assert stridewise.stats(ours).direct_calls == 1, stridewise.explain(function)(*args).breaks
    return ours
