"""A slice of the programs that `python -m tools.fuzz_state` runs."""

import pytest

from tools.fuzz_state.command import DIRECT, NEW_SIZE, check


@pytest.mark.parametrize("count", [60, pytest.param(300, marks=pytest.mark.slow)])
def test_random_programs_behave_as_in_eager_mode_and_most_run_directly(count):
    verdicts = [check(seed, shrinks=False) for seed in range(count)]
    failures = [each.failure for each in verdicts if each.failure]
    assert not failures, "\n".join(
        ["`python -m tools.fuzz_state --count 1 --seed SEED` shrinks one of these:", *failures]
    )
    assert sum(DIRECT in each.reached for each in verdicts) > count / 2
    assert sum(NEW_SIZE in each.reached for each in verdicts) > count / 8
