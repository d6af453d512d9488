import numpy as np
import pytest

import stridewise
from benchmarks.arrays import KERNELS
from benchmarks.arrays.__main__ import figures
from benchmarks.arrays.kernel import copies, difference, outcome


@pytest.mark.filterwarnings("ignore::stridewise.capture.events.CompilerWarning")
@pytest.mark.parametrize("name", KERNELS)
def test_a_compiled_kernel_does_what_numpy_does(name):
    function, arguments = KERNELS[name].function, KERNELS[name].arguments("tiny")
    plain = copies(arguments)
    expected = outcome(function(*plain), plain)
    compiled = stridewise.compile(function, options={"race": False})
    for _ in range(2):
        fresh = copies(arguments)
        assert difference(outcome(compiled(*fresh), fresh), expected) is None


@pytest.mark.parametrize("wrong", [np.ones(2, "complex64"), np.ones(2) + 1e-6j, [1 + 0j, 1 + 0j]])
def test_a_wrong_argument_is_found(wrong):
    assert "argument 0" in difference(outcome(None, [wrong]), outcome(None, [np.ones(2, complex)]))


def test_figures_take_the_better_peer_of_each_kernel():
    def row(**seconds):
        return {name: {"seconds": each, "first_call": each} for name, each in seconds.items()}

    lines = figures({"a": row(ours=1, numpy=2, numba=4), "b": row(ours=1, numpy=8, numba=2)})
    assert [line.split()[1] for line in lines] == ["4.00x", "2.00x", "2.83x"]
