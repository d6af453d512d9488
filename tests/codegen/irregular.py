"""What the tests of scans, sorts and scatters share."""

import math

import numpy as np

import stridewise as torch
from tests.compiled import assert_same


def awkward(*shape, seed=0, dtype=torch.float32, spread=6):
    """Many ties, and if the dtype has them, both zeros, infinities and NaN."""
    random = np.random.default_rng(seed)
    values = random.integers(-spread, spread + 1, shape).astype(float)
    if not dtype.is_floating_point:
        return torch.tensor(values).long().to(dtype)
    specials = random.choice([-0.0, 0.0, math.inf, -math.inf, math.nan, -math.nan], shape)
    return torch.tensor(np.where(random.random(shape) < 0.04, specials, values)).to(dtype)


def assert_generated(function, *args, exact=True):
    """It is one graph that calls no eager kernel, and gives what eager mode does."""
    compiled = torch.compile(function, fullgraph=True)
    assert_same(compiled(*args), function(*args), exact)
    report = torch.explain(compiled)(*args)
    assert not report.fallbacks
    return report


def indices(limit, *shape, seed=0):
    return torch.tensor(np.random.default_rng(seed).integers(0, limit, shape))


def on_threads(count, function, *args):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        return torch.compile(function)(*args)
    finally:
        torch.set_num_threads(before)
