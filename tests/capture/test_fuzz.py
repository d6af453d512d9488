"""A slice of the fuzzer's programs. `python -m tools.fuzz` runs as many as are wanted."""

import pytest

from tools import fuzz


@pytest.mark.parametrize("seed", range(24))
def test_a_random_program_behaves_as_in_eager_mode(seed):
    assert fuzz.failure(seed) is None
