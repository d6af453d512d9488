"""Running one scenario here and in PyTorch."""

import numpy as np
import pytest

import stridewise

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def seeded():
    stridewise.manual_seed(0)
    torch.manual_seed(0)


def values(lib, *shape, seed=0):
    """The same float64 numbers in either library."""
    return lib.tensor(np.random.default_rng(seed).uniform(-1, 1, shape))


def copy_state(theirs, ours):
    state = theirs.state_dict()
    ours.load_state_dict({key: stridewise.tensor(x.numpy()) for key, x in state.items()})


def assert_agree(ours, theirs, tolerance=1e-9, path="result"):
    if isinstance(theirs, torch.Tensor):
        got, expected = ours.detach().numpy(), theirs.detach().numpy()
        np.testing.assert_allclose(got, expected, tolerance, tolerance, err_msg=path, strict=True)
    elif isinstance(theirs, dict):
        assert list(ours) == list(theirs), path
        for key in theirs:
            assert_agree(ours[key], theirs[key], tolerance, f"{path}[{key!r}]")
    elif isinstance(theirs, (list, tuple)):
        assert_agree(dict(enumerate(ours)), dict(enumerate(theirs)), tolerance, path)
    else:
        assert ours == (pytest.approx(theirs) if isinstance(theirs, float) else theirs), path


def assert_as_in_pytorch(scenario, tolerance=1e-9):
    assert_agree(scenario(stridewise), scenario(torch), tolerance)
