"""Complex numbers and small matrices in generated kernels, against eager mode on the CPU."""

import pytest

import stridewise as torch
from tests.capture.algebra.test_complex import PROGRAMS, operands
from tests.capture.algebra.test_linear_algebra import regular
from tests.cuda.comparing import assert_as_on_cpu

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("name", ["arithmetic", "writes", "products"])
def test_complex_programs(name):
    assert_as_on_cpu(PROGRAMS[name], *operands(torch.complex64))


def test_calls_take_and_give_complex_numbers():
    def function(z, w, x):
        return torch.fft.ifft(torch.fft.fft(x) * z.exp())[:, 1:].asin() + w[:, :-1]

    assert_as_on_cpu(function, *operands(torch.complex128))


@pytest.mark.parametrize("size", [3, 5])
def test_small_matrices(size):
    assert_as_on_cpu(lambda a: (a.inverse() * 2, a.slogdet()[1]), regular(21, size=size))
