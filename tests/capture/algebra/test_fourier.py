"""Fourier transforms under `compile`, against NumPy's in double precision."""

import numpy as np
import pytest

import stridewise as torch
from stridewise import fft
from tests.compiled import assert_same, assert_steps_agree, noise


def assert_accurate(name, x, **options):
    function = torch.compile(lambda x: getattr(fft, name)(x, **options), fullgraph=True)
    got, array = function(x), x.numpy()
    renamed = {{"dim": "axis"}.get(key, key): value for key, value in options.items()}
    exact = getattr(np.fft, name)(array.astype(np.promote_types(array.dtype, "f8")), **renamed)
    assert got.is_contiguous() and got.dtype.to_real() is x.dtype.to_real()
    assert abs(got.numpy() - exact).max() <= 8 * torch.finfo(x.dtype).eps * abs(exact).max()


def waves(*shape, dtype=torch.float32):
    return torch.view_as_complex(noise(*shape, 2, dtype=dtype))


@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((4,), 0), ((19, 6), 1), ((35, 64), 1), ((2, 105, 21), 1), ((143, 32), 0), ((3, 400), 1),
        ((2, 2048), 1), ((3, 40, 2), 1), ((1250, 3), 0), ((5, 34), 1),
    ],
)  # fmt: skip
def test_lengths_and_dimensions(shape, dim):
    dtype = torch.float64 if len(shape) == 3 or shape[0] == 3 else torch.float32
    assert_accurate("fft", waves(*shape, dtype=dtype), dim=dim)
    assert_accurate("rfft", noise(*shape, dtype=dtype), dim=dim, norm="ortho")
    assert_accurate("irfft", waves(*shape, dtype=dtype), dim=dim, n=shape[dim])


def test_layouts_paddings_and_scales():
    assert_accurate("ifft", waves(24, 40).t(), norm="forward")
    assert_accurate("ifft", waves(20, 120)[:, ::3], n=48)
    assert_accurate("fft", noise(20, 60)[:, ::5], norm="forward")
    assert_accurate("fft", waves(1, 16).expand(9, 16))
    assert_accurate("irfft", noise(3, 9))
    assert_accurate("ifft2", waves(2, 20, 12))


def test_only_a_large_prime_factor_falls_back():
    def fallbacks(length):
        return [each.op for each in torch.explain(fft.rfft)(noise(3, length)).fallbacks]

    assert (fallbacks(26), fallbacks(34)) == ([], ["rfft"])


def test_one_line_does_not_spoil_another():
    x = noise(18, 32)
    x[3, 5] = torch.nan
    got = torch.compile(fft.rfft)(x)
    assert got.isnan().any(1).nonzero().tolist() == [[3]]
    assert not got.imag[4:, [0, -1]].any()


def convolution(signals, response):
    size = 2 * signals.shape[-1]
    return fft.irfft(fft.rfft(signals, size) * fft.rfft(response, size))[:, : size // 2]


def test_gradients():
    def prepare():
        leaves = [noise(*shape, dtype=torch.float64).requires_grad_() for shape in [(3, 12), (12,)]]
        return convolution, lambda f: torch.autograd.grad(f(*leaves).square().sum(), leaves)

    assert assert_steps_agree(prepare)


@pytest.mark.parametrize("dynamic", [None, True])
def test_changing_batches_and_lengths(dynamic):
    compiled = torch.compile(convolution, dynamic=dynamic)
    for shape in [*[(count, 12) for count in range(9, 20)], (9, 10), (9, 17), (10, 19), (9, 12)]:
        given = noise(*shape, dtype=torch.float64), noise(shape[1], dtype=torch.float64)
        assert_same(compiled(*given), convolution(*given))
    assert torch.stats(compiled).direct_calls > 3


def test_verification():
    given = noise(2, 600, dtype=torch.float64), noise(600, dtype=torch.float64)
    assert_same(torch.compile(convolution, verify=True)(*given), convolution(*given))


def test_a_long_transform():
    assert_accurate("rfft", noise(3**3 * 5 * 7 * 256))
