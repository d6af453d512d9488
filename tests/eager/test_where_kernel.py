import numpy as np
import pytest

import stridewise


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_large_choices_keep_every_bit(dtype):
    rng = np.random.default_rng(0)
    condition = rng.random((70, 70)) < 0.5
    values = rng.choice([np.inf, -np.inf, -0.0, 0.0, 1.5, np.nan], (2, 70, 70)).astype(dtype)
    a, b = values[0].T, values[1][:1]
    for pair in [(a, b), (a, 0.0), (0.0, b), (a, -0.0), (-np.inf, values)]:
        operands = [x if isinstance(x, float) else stridewise.from_numpy(x) for x in pair]
        result = stridewise.where(stridewise.from_numpy(condition), *operands)
        assert result.numpy().tobytes() == np.where(condition, *pair).tobytes()
