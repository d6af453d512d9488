"""A slice of the fuzzer's programs. `python -m tools.fuzz` runs as many as are wanted."""

import pytest

from tools import fuzz
from tools.fuzz_machines import in_pieces


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.sweep(one_in=3)
def test_a_random_program_behaves_as_in_eager_mode(seed):
    assert fuzz.failure(seed) is None


@pytest.mark.parametrize("seed", range(300, 306))
@pytest.mark.sweep(one_in=2)
def test_a_random_loop_behaves_as_in_eager_mode(seed):
    assert "for t in" in fuzz.generate(seed, loops=1).source
    assert fuzz.failure(seed, loops=1) is None


@pytest.mark.parametrize("seed", range(100, 106))
@pytest.mark.sweep(one_in=3)
def test_a_repeated_program_can_be_cut_anywhere(seed):
    with in_pieces():
        assert fuzz.failure(seed, length=12, layers=2) is None


@pytest.mark.parametrize("seed", range(200, 206))
@pytest.mark.sweep(one_in=2)
def test_generated_eager_kernels_behave_as_numpys(seed):
    assert fuzz.failure(seed, length=12, mismatch=fuzz.eager_mismatch) is None
