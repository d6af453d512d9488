"""Indices that are valid whatever the data need no check, and all others get one."""

import math

import pytest

import stridewise as torch
from tests.compiled import assert_compiles, assert_same, noise, outcome

TABLE = noise(256)


def in_place(i, x):
    i = i * 3
    i.clamp_(0, 255)
    return i


def flat_position(i, x):
    row = (x * 20).floor()
    inside = (row >= 0) & (row < 16) & (i >= 0) & (i <= 15)
    return torch.where(inside, row.long() * 16 + i, 0)


def overwritten_mask(i, x):
    inside = (i >= 0) & (i < 256)
    inside[:] = True
    return torch.where(inside, i, 0)


def overwritten_index(i, x):
    i = i + 0
    inside = (i >= 0) & (i < 256)
    i += 300
    return torch.where(inside, i, 0)


def partly_clamped(i, x):
    i = i * 1
    i[:2].clamp_(0, 255)
    return i


PROVED = {
    "where": lambda i, x: torch.where((i >= 0) & (i < 256), i, 0),
    "masked_fill": lambda i, x: i.masked_fill((i < 0) | (i > 255), 0),
    "negated": lambda i, x: torch.where(~((i >= -256) & (i < 256)), -1, i),
    "times a mask": lambda i, x: (i - 1) * ((i > 0) & (i <= 256)),
    "floats": lambda i, x: torch.where((x >= 0) & (x < 256), x.long(), 0),
    "flat position": flat_position,
    "in place": in_place,
    "bits": lambda i, x: (i * 2654435761 & 1023) >> 2,
    "bytes": lambda i, x: i.to(torch.uint8).long(),
    "count": lambda i, x: (x[:, None] > TABLE[:255]).sum(1),
}
DOUBTFUL = {
    "one too many": lambda i, x: torch.where((i >= 0) & (i <= 256), i, 0),
    "one end": lambda i, x: torch.where(i < 256, i, 0),
    "either": lambda i, x: torch.where((i >= 0) | (i < 256), i, 0),
    "other side": lambda i, x: torch.where((i >= 0) & (i < 256), 0, i),
    "other positions": lambda i, x: torch.where((i >= 0) & (i < 256), i.roll(-1), 0),
    "other dimension": lambda i, x: torch.where((i >= 0) & (i < 256), i[:, None], 0),
    "shifted mask": lambda i, x: torch.where(((i >= 0) & (i < 256))[:-1], i[1:], 0),
    "NaN is not outside": lambda i, x: x.long().masked_fill((x < 0) | (x > 255), 0),
    "NaN is not clamped": lambda i, x: x.clamp(0, 255).long(),
    "a float over the floor": lambda i, x: torch.where((x > 0) & (x <= 256), x.long(), 0),
    "negative bits": lambda i, x: i & -2,
    "overwritten mask": overwritten_mask,
    "overwritten index": overwritten_index,
    "partly clamped": partly_clamped,
}


@pytest.mark.parametrize("name", [*PROVED, *DOUBTFUL])
def test_indices(name):
    def look_up(i, x):
        return TABLE[(PROVED | DOUBTFUL)[name](i, x)]

    i = torch.tensor([0, 255, 256, -1, -257, 2**40, 7, 15])
    x = torch.tensor([0, 255.9, 256, -0.5, math.nan, math.inf, 0.79, 0.1])
    expected = outcome(look_up, i, x)
    assert (expected is IndexError) == (name in DOUBTFUL)
    assert_same(outcome(torch.compile(look_up), i, x), expected)
    if name in PROVED:
        assert not torch.explain(look_up)(i, x).splits


def test_an_index_is_checked_once_for_all_that_follow_from_it():
    def interpolate(x):
        left = x.clamp(0, 255).long()
        return TABLE[left] + TABLE[(left + 1).clamp(max=255)] + TABLE[:9][left[:2]].sum()

    compiled, x = torch.compile(interpolate), noise(8) * 8
    assert len(torch.explain(interpolate)(x).splits) == 2
    for given in (x, x, x, x, x.flip(0) * 40, x / 0 * 0):
        assert_same(outcome(compiled, given), outcome(interpolate, given))


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("channels", [3, 16])
def test_grid_sample_is_one_graph(channels, padding):
    def sample(image, grid):
        return torch.nn.functional.grid_sample(image, grid, "bilinear", padding, False)

    given = noise(2, channels, 9, 20), noise(2, 7, 18, 2) * 1.3
    assert_compiles(sample, *given)
    report = torch.explain(sample)(*given)
    assert len(report.graphs) == 1 and not report.splits
    if padding == "zeros" and channels == 3:
        assert len(report.kernels) == 1
    if channels == 16:  # Channels go last, so that a point's are read as one vector.
        assert not any("masked.gather" in kernel.source for kernel in report.kernels)
