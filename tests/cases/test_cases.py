"""Each `case_*(library, compile)` gives, compiled here, what it gives in PyTorch's eager mode."""

import sys
import warnings

import numpy as np
import pytest

import stridewise
from tests.cases import outer_layers, python_state, sparse_layouts, sparse_operators

torch = pytest.importorskip("torch")

CASES = {
    name.removeprefix("case_"): case
    for module in (python_state, outer_layers, sparse_layouts, sparse_operators)
    for name, case in vars(module).items()
    if name.startswith("case_")
}


@pytest.fixture(autouse=True)
def settings_are_put_back():
    interval = sys.getswitchinterval()
    yield
    sys.setswitchinterval(interval)
    for library in (torch, stridewise):
        library.set_printoptions(profile="default")


def assert_same(got, expected, path="result"):
    if isinstance(expected, torch.Tensor):
        assert (got.dtype.name, got.shape) == (str(expected.dtype)[6:], expected.shape), path
        np.testing.assert_allclose(got.tolist(), expected.tolist(), 1e-5, 1e-6, err_msg=path)
    elif isinstance(expected, dict):
        assert list(got) == list(expected), path
        for key, item in expected.items():
            assert_same(got[key], item, f"{path}[{key!r}]")
    elif isinstance(expected, (list, tuple)):
        assert_same(dict(enumerate(got)), dict(enumerate(expected)), path)
    else:
        assert type(got) is type(expected), path
        assert got == (pytest.approx(expected, 1e-5) if type(got) is float else expected), path


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = CASES[name](torch, lambda function: function)
    assert_same(CASES[name](stridewise, stridewise.compile), expected)
