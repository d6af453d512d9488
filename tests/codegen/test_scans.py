"""Generated scans, against eager mode."""

import math

import pytest

import stridewise as torch
from tests.codegen.irregular import assert_generated, awkward
from tests.compiled import assert_same, compilations, leaf, noise, whole

LAYOUTS = [((5, 37), 1), ((70, 83), 0), ((9, 3), 0), ((40, 3), 1), ((3, 6, 20), 1), ((100,), 0)]


@pytest.mark.parametrize(("shape", "dim"), LAYOUTS)
def test_every_scan_at_the_edges(shape, dim):
    def scans(x):
        return x.cumsum(dim), x.sign().cumprod(dim), *x.cummax(dim), *x.cummin(dim)

    assert_generated(scans, awkward(*shape))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16])
def test_other_dtypes(dtype):
    def scans(x):
        return x.cumsum(1), x.cumsum(0, dtype=dtype), x.cumprod(1), *x.cummax(1), *x.cummin(0)

    assert_generated(scans, awkward(19, 21, dtype=dtype, spread=1))


def test_float64_keeps_the_order_of_eager_mode():
    x = noise(7, 45, dtype=torch.float64)
    assert_generated(lambda x: (x.cumsum(1), x.cumprod(1), x.cumsum(0)), x)


def test_a_long_sum_of_float32_does_not_drift():
    assert_generated(lambda x: x.cumsum(0), torch.full((100_000,), 0.1))


def test_a_zero_stays_zero_before_huge_factors():
    assert_generated(lambda x: x.cumprod(0), torch.tensor([0.0] + [1e30] * 40))


@pytest.mark.parametrize("dim", [0, 1])
def test_logcumsumexp(dim):
    x = 30 * awkward(20, 35)
    x[:2, :3] = -math.inf
    assert_generated(lambda x: x.logcumsumexp(dim), x, exact=False)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_scan_is_one_loop_with_its_neighbours(dim):
    def drawdown(x):
        prices = (x * 0.1).cumsum(dim).exp()
        return (1 - prices / prices.cummax(dim).values).amax(dim)

    (kernel,) = assert_generated(drawdown, noise(50, 70), exact=False).kernels
    assert kernel.loops.count("for ") == 2


def test_scans_through_views_and_joins():
    def scans(x):
        flat, other = x.flatten().cumsum(0), x.t().flatten().cumsum(0)
        joined = torch.cat([x[:, :5], x * 2], 1).flip(1).cumsum(1)
        return flat, other.view(x.shape[::-1]).t() + x, joined, x[:1].expand(4, -1).cumsum(0)

    assert_generated(scans, whole(6, 21))


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("name", ["cumsum", "cumprod", "logcumsumexp", "cummax"])
def test_gradients(name, dim):
    def gradient(x):
        scanned = getattr(x * (x.abs() > 0.1), name)(dim)
        return torch.autograd.grad((scanned[0] if name == "cummax" else scanned).sin().sum(), x)

    assert_generated(gradient, leaf(11, 19), exact=False)


def test_one_kernel_serves_every_size():
    def scans(x):
        return x.cumsum(0), *x.cummin(1)

    compiled = torch.compile(scans)
    for shape in [(40, 50), (45, 57), (2, 3), (33, 200), (300, 17)]:
        assert_same(compiled(awkward(*shape)), scans(awkward(*shape)), exact=True)
    assert compilations(compiled) == 2


def test_verification_allows_for_rounding():
    def scans(x):
        (gradient,) = torch.autograd.grad(x.cumprod(1).sum(), x)
        return x.exp().cumsum(1), x.sin().cummax(0), gradient

    x = noise(9, 40).requires_grad_()
    assert_same(torch.compile(scans, verify=True)(x), scans(x))
