"""Complex numbers, transforms and small matrices inside an exported program."""

import pytest

import stridewise as torch
from stridewise import fft, linalg
from stridewise.export import Dim, ExportError, export
from stridewise.testing import assert_close
from tests.compiled import noise
from tests.export.models import reloaded

TURNS = torch.polar(torch.ones(18), noise(18))


def rotated(x):
    return torch.view_as_real(torch.view_as_complex(x.view(-1, 18, 2)) * TURNS[None]).flatten(1)


def matrices(x, size):
    return x[:, : size * size].reshape(-1, size, size) + 5 * torch.eye(size)


PROGRAMS = {
    "rotation": rotated,
    "functions": lambda x: (torch.exp(1j * x) / (x + 2j)).sum(1).abs(),
    "short transform": lambda x: fft.irfft(fft.rfft(x) * 1j),
    "long transform": lambda x: fft.fft(x, 1024, norm="ortho").real,
    "inverse": lambda x: linalg.inv(matrices(x, 3)),
    "determinant": lambda x: linalg.det(matrices(x, 5)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name):
    function, batch = PROGRAMS[name], [{0: Dim("n", min=8, max=64)}]
    module = reloaded(export(function, (noise(9, 36),), dynamic_shapes=batch)).module()
    assert_close(module(noise(21, 36, seed=1)), function(noise(21, 36, seed=1)))


def test_a_singular_matrix_is_an_error():
    module = reloaded(export(linalg.inv, (torch.eye(3),))).module()
    with pytest.raises(RuntimeError, match="singular"):
        module(torch.ones(3, 3))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x * 1j, "the result is complex64"),
        (lambda x: (x * 1j).asin().real, "asin runs eagerly"),
        (lambda x: fft.rfft(x, 17).real, "rfft runs eagerly"),
        (linalg.det, "det runs eagerly"),
    ],
)
def test_what_cannot_be_stored(function, message):
    with pytest.raises(ExportError, match=message):
        export(function, (noise(9, 9),))
