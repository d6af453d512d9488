"""Comparing an expression with what PyTorch makes of it."""

import warnings

import numpy as np
import pytest

import stridewise
from tests.distributions.families import World

torch = pytest.importorskip("torch")
TOLERANCES = {"float64": 1e-9, "float32": 3e-4}
ERRORS = (NotImplementedError, ValueError, TypeError, AssertionError, RuntimeError)


def _observe(library, dtype, source, with_gradients, arrays):
    world = World(library, dtype)
    names = {name: world.given(values) for name, values in arrays.items()}
    try:
        result = world(source, **names)
    except ERRORS as error:
        return next(kind for kind in ERRORS if isinstance(error, kind))
    if not isinstance(result, library.Tensor):
        return repr(result).replace(f"{library.__name__}.", "")
    gradients = world.gradients(result) if with_gradients else []
    return [result.detach().numpy(), *gradients]


def assert_as_pytorch(source, dtype="float64", tolerance=None, gradients=True, **arrays):
    """The value, its dtype and its gradients, or else the kind of error. Returns what we gave."""
    with warnings.catch_warnings(action="ignore"):
        expected = _observe(torch, dtype, source, gradients, arrays)
    got = _observe(stridewise, dtype, source, gradients, arrays)
    if not isinstance(expected, list) or not isinstance(got, list):
        assert got == expected, source
        return got
    tolerance = max(tolerance or 0, TOLERANCES[dtype])
    np.testing.assert_allclose(got[0], expected[0], tolerance, tolerance, True, source, strict=True)
    for ours, theirs in zip(got[1:], expected[1:]):
        known = np.isfinite(theirs)  # Where a result is infinite, PyTorch's gradient may be NaN.
        message = f"a gradient of {source}"
        np.testing.assert_allclose(ours[known], theirs[known], tolerance, tolerance, True, message)
    return got
