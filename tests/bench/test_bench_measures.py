import math

import numpy as np
import pytest

from stridewise.bench.measures import alternate, duration, relative_error


def test_rivals_take_turns_in_alternating_order():
    clock = iter(range(6))
    samples = alternate({"a": clock.__next__, "b": clock.__next__}, rounds=3)
    assert samples == {"a": [0, 3, 4], "b": [1, 2, 5]}


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([1, 4], [1, 3], 0.2),
        ([0.5, 4], [0, 4], 0.25),
        ([0.5], [0], 0.5),
        ([], [], 0),
        (3, 1, 1),
        ([math.nan, -math.inf, 3], [math.nan, -math.inf, 1], 1),
        ([math.nan], [1], math.inf),
        ([1], [math.nan], math.inf),
        ([math.inf], [-math.inf], math.inf),
        ([1, 1], [1], math.inf),
    ],
)
def test_relative_error(actual, expected, error):
    assert relative_error(np.array(actual, float), np.array(expected, float)) == error


def test_duration():
    seconds = [12.34, 0.9999, 0.01234, 1.5e-6, 4.2e-7]
    assert list(map(duration, seconds)) == ["12.3 s", "1 s", "12.3 ms", "1.5 us", "420 ns"]
