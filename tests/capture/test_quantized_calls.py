"""Quantized tensors in compiled calls, which must never keep an old scale."""

import pytest

import stridewise as torch
from tests.compiled import assert_same, noise, outcome
from tests.quantized import parts


def per_tensor(call, dtype=torch.qint8):
    return torch.quantize_per_tensor(noise(3, 4, seed=call), 0.01 * (call + 1), call, dtype)


def per_channel(call):
    scales, zeros = noise(3, seed=call).abs() / 9, torch.arange(3) + call
    return torch.quantize_per_channel(noise(3, 4), scales, zeros, 0, torch.qint8)


def direct_calls(function, arguments, calls=7):
    """Results and arguments are those of eager mode in every call."""
    compiled = torch.compile(function)
    for call in range(calls):
        ours, theirs = arguments(call), arguments(call)
        got, expected = outcome(compiled, *ours), outcome(function, *theirs)
        assert_same(parts([got, ours]), parts([expected, theirs]), path=f"call {call}")
    return torch.stats(compiled).direct_calls


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.quantize_per_tensor(x, 0.05, 3, torch.quint8),
        lambda x: torch.quantize_per_tensor(x, x.abs().max() / 1e6, 0, torch.qint32),
        lambda x: torch.quantize_per_tensor(x, x.max(), torch.tensor(0), torch.qint8).dequantize(),
        lambda x: torch.quantize_per_channel(x, x[:, 0].abs(), x[:, 1], 0, torch.qint8),
        lambda x: torch.quantize_per_tensor_dynamic(x, torch.quint8, False).t(),
    ],
)
def test_made_in_a_call(function):
    assert direct_calls(function, lambda call: [noise(3, 4, seed=call) * (call + 1)])


@pytest.mark.parametrize("make", [per_tensor, per_channel])
@pytest.mark.parametrize(
    "function",
    [
        lambda q: q,
        lambda q: q.dequantize() @ torch.ones(q.shape[1]),
        lambda q: torch.dequantize([q, q[1]]),
        lambda q: (q[1:], q.clone(), q.int_repr(), q > 0),
        lambda q: q.fill_(0.25),
    ],
)
def test_passed_to_a_call(function, make):
    assert direct_calls(function, lambda call: [make(call)])


@pytest.mark.parametrize(
    "function",
    [
        lambda q: torch.ones(1) * q.q_scale(),
        lambda q: q.dequantize() * (q.dtype is torch.qint8),
        lambda q: torch.dequantize(q) * q.is_quantized,
        lambda q: torch.ones(1) * (q.qscheme() is torch.per_tensor_affine),
    ],
)
def test_another_kind_of_argument_is_noticed(function):
    others = [per_tensor(1), per_tensor(0, torch.quint8), per_channel(0), per_tensor(0)[1:]]
    arguments = [*[per_tensor(0)] * 4, *others, noise(3, 4)]
    assert direct_calls(function, lambda call: [arguments[call]], len(arguments))


def test_a_copy_in_a_call_changes_the_grid():
    assert direct_calls(lambda a, b: a.copy_(b), lambda call: [per_tensor(0), per_tensor(call)])


def test_whether_two_are_one_is_guarded():
    def arguments(call):
        q = per_tensor(0)
        return q, q if call > 4 else per_tensor(0)

    assert direct_calls(lambda a, b: torch.ones(1) * (a is b), arguments)


def test_a_buffer_that_is_loaded_again():
    module, x = torch.nn.Module(), noise(2, 4)
    module.register_buffer("weight", per_channel(0))
    layer = torch.compile(lambda x: x @ torch.dequantize(module.weight).T)
    for call in range(7):
        module.load_state_dict({"weight": per_channel(call)})
        assert_same(layer(x), x @ per_channel(call).dequantize().T)
    assert torch.stats(layer).direct_calls


def test_sizes_and_numbers_that_change():
    def arguments(call):
        return noise(call + 2, 4), 0.01 * (call + 1), per_channel(call)

    def quantize(x, scale, q):
        return torch.quantize_per_tensor(x, scale, 0, torch.qint8), q[1]

    direct_calls(quantize, arguments, 10)
    assert direct_calls(lambda x, scale, q: x @ q.dequantize().T * scale, arguments, 10)


def test_a_zero_point_is_checked_in_every_call():
    def quantize(x, zero):
        return torch.quantize_per_tensor(x, 0.1, zero, torch.qint8)

    assert direct_calls(quantize, lambda call: [noise(3), torch.tensor(123 + call)])
