"""Loops over arrays of short records shuffle whole vectors, and gather nothing."""

import pytest

import stridewise as torch
from tests.compiled import assert_compiles, noise


def mixed(x):
    shared = x[:, 0].abs().sqrt() * x[:, -1]
    return torch.stack([field * shared for field in x.unbind(-1)[::-1]], -1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("fields", [2, 3, 6, 9, 16])
def test_fields_are_shuffled_in_one_kernel(fields, dtype):
    x = noise(37, fields, dtype=dtype)
    assert_compiles(mixed, x, exact=True)
    (kernel,) = torch.explain(mixed)(x).kernels
    assert "masked.gather" not in kernel.source and "masked.scatter" not in kernel.source


@pytest.mark.parametrize("count", [3, 16, 35])
@pytest.mark.parametrize("fields", [slice(0, 1), slice(2, 3), slice(0, 2), slice(1, 3)])
def test_some_of_the_fields(fields, count):
    assert_compiles(lambda x: sum(x[:, fields].unbind(1)), noise(count, 3), exact=True)


def test_fields_that_are_written_between_reads():
    def turn(x):
        x[:, 0] += x[:, 1]
        x[:, 1] = x[:, 0] * x[:, 2]
        x[:, 2] -= x[:, 1]
        return x[:, 0] + x[:, 2]

    def swap(x):
        x[:, 0], x[:, 1], x[:, 2] = x[:, 2] * 2, x[:, 0] + 1, -x[:, 1]

    assert_compiles(turn, noise(37, 3), exact=True)
    assert_compiles(swap, noise(37, 3), exact=True)


@pytest.mark.parametrize("fields", [2, 3, 4])
def test_a_field_that_is_read_back_at_once_is_still_stored_with_its_record(fields):
    def step(x):
        slope = torch.stack([x[:, at - 1] * x[:, at] - at for at in range(fields)], -1).sqrt()
        return slope, x + 0.5 * slope

    x = noise(64, fields).abs() + 2
    assert_compiles(step, x, exact=True)
    (kernel,) = torch.explain(step)(x).kernels
    assert "masked.store" not in kernel.source


def test_two_tiny_sums_store_the_first_sum_and_not_its_terms():
    def skin(points, transforms, bones, weights):
        return ((weights[..., None, None] * transforms[bones]).sum(1) * points[:, None]).sum(-1)

    arguments = noise(50, 4), noise(5, 3, 4), torch.arange(200).view(50, 4) % 5, noise(50, 4)
    assert_compiles(skin, *arguments)
    assert not any("48*i" in each.loops for each in torch.explain(skin)(*arguments).kernels)
