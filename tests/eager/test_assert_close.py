import numpy as np
import pytest

import stridewise
from tests.eager.scenarios import as_in_pytorch, outcome


@as_in_pytorch
def test_verdicts(lib):
    x, nan, big = lib.tensor([[1.0, 2.0], [3.0, 4.0]]), lib.tensor(float("nan")), lib.tensor(2**60)
    pairs = [
        (x, x + 1e-6), (x, x + 1e-3), (x, x.double()), (x, x[0]), (x.half(), x.half() + 1e-3),
        (x, x.t().contiguous().t()), (nan, nan), (x / 0, x / 0), (x / 0, -x / 0), (big, big + 1),
        (x > 1, x > 2), (x * 1j, x * 1j + 1e-3), (1, 1.0), (1.0, 1.001), (x, 1.0), (x, x.numpy()),
        (np.ones(2), np.ones(2)), ([x, {"a": 1}], (x, {"a": 1})), ([x], [x, x]),
        ({"a": x}, {"b": x}),
        (None, None), (x[:0], x[:0]), (lib.nn.Parameter(x), x), (x, x.to("meta")), ("a", "a"),
    ]  # fmt: skip
    options = [{}, {"rtol": 0, "atol": 0.01}, {"equal_nan": True}, {"check_dtype": False}]
    options += [{"check_stride": True}]
    return [
        [outcome(lib.testing.assert_close, *pair, **each) for pair in pairs] for each in options
    ]


def test_the_message_says_where():
    x = stridewise.zeros(2, 2)
    y = x.clone()
    y[1, 0] = 0.5
    with pytest.raises(AssertionError, match=r"(?s)1 / 4.*0\.5 at index \(1, 0\).*item \['w'\]"):
        stridewise.testing.assert_close({"w": x}, {"w": y})
    with pytest.raises(AssertionError, match=r"^step 3: Tensor-likes"):
        stridewise.testing.assert_close(x, y, msg=lambda text: f"step 3: {text}")
    with pytest.raises(ValueError, match="together"):
        stridewise.testing.assert_close(x, x, rtol=1)


def test_quantized_tensors_are_compared_by_their_values():
    def quantized(value, scale, dtype=stridewise.qint8):
        return stridewise.quantize_per_tensor(stridewise.full((2,), value), scale, 0, dtype)

    ones, assert_close = quantized(1.0, 0.5), stridewise.testing.assert_close
    assert_close(ones, quantized(1.0, 0.25))
    for other in (quantized(2.0, 1.0), quantized(1.0, 0.5, stridewise.quint8), ones.dequantize()):
        with pytest.raises(AssertionError):
            assert_close(ones, other)
