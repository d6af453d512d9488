import functools
import math
import tracemalloc

import pytest

import stridewise as torch
from stridewise.nn import functional as F
from tests.compiled import assert_same, compilations, noise, repeated
from tools.fuzz_machines import MACHINES, compiling_for, fenced_memory

attend = F.scaled_dot_product_attention


def operands(batch=(2, 3), queries=37, keys=70, width=10, value_width=19, dtype=torch.float32):
    shapes = (queries, width), (keys, width), (keys, value_width)
    return [2 * noise(*batch, *shape, seed=at, dtype=dtype) for at, shape in enumerate(shapes)]


def reference(q, k, v, attn_mask=None, is_causal=False):
    scores = q @ k.mT / math.sqrt(q.size(-1))
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf)
    return (scores if attn_mask is None else scores + attn_mask).softmax(-1) @ v


def with_gradients(function):
    def run(*arguments, **options):
        leaves = [each.detach().requires_grad_() for each in arguments[:3]]
        result = function(*leaves, *arguments[3:], **options)
        return result.detach(), *torch.autograd.grad(result.sin().sum(), leaves)

    return run


def close(got, expected):
    torch.testing.assert_close(got, expected, rtol=2e-5, atol=2e-5, equal_nan=True)


def check(*arguments, **options):
    expected = with_gradients(reference)(*arguments, **options)
    close(with_gradients(attend)(*arguments, **options), expected)
    close(torch.compile(with_gradients(attend))(*arguments, **options), expected)


def names(function, *arguments):
    return [kernel.ir.name for kernel in torch.explain(function)(*arguments).kernels]


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({}, {}),
        ({"queries": 150, "keys": 150, "batch": (2,)}, {"is_causal": True}),
        ({"queries": 128, "keys": 64, "width": 32, "value_width": 32}, {"is_causal": True}),
        ({"batch": (), "width": 1, "value_width": 1, "keys": 1}, {}),
        ({"dtype": torch.float64}, {"attn_mask": noise(3, 37, 70, dtype=torch.float64)}),
        ({"keys": 200}, {"attn_mask": torch.arange(200).view(1, -1) % 130 < 9}),
        ({}, {"attn_mask": noise(70, 37).t() > -0.5}),
    ],
)
def test_results_and_gradients_stay_inside_their_memory(sizes, options):
    with fenced_memory(at_end=True):
        check(*operands(**sizes), **options)


@pytest.mark.parametrize("machine", MACHINES)
def test_every_vector_width(machine):
    with compiling_for(machine):
        check(*operands(batch=(2,), queries=70), is_causal=True)


def test_a_query_that_sees_no_key_gives_zeros():
    mask = (torch.arange(37) % 5 > 0).view(-1, 1)
    for run in (with_gradients(attend), torch.compile(with_gradients(attend))):
        result, *gradients = run(*operands(), mask)
        assert not result[..., ::5, :].any() and all(x.isfinite().all() for x in gradients)


def test_grouped_heads_and_changing_lengths():
    compiled = torch.compile(with_gradients(attend))
    repeat = functools.partial(torch.repeat_interleave, repeats=2, dim=1)
    for length in (20, 33, 90, 64):
        q, (_, k, v) = noise(2, 6, length, 10), operands(keys=length)
        expected = with_gradients(lambda q, k, v: reference(q, repeat(k), repeat(v), None, True))
        close(compiled(q, k, v, is_causal=True, enable_gqa=True), expected(q, k, v))
    assert compilations(compiled) == 2


def test_second_derivatives():
    leaves = [x.requires_grad_() for x in operands((1,), 8, 3, 2, 2, torch.float64)]
    assert torch.autograd.gradgradcheck(lambda *x: attend(*x, is_causal=True), leaves)


def by_hand(mask):
    def run(q, k, v, *extra):
        return mask(q @ k.mT * 0.3, *extra).softmax(-1) @ v

    return run


def ones(scores):
    return torch.ones(scores.shape[-2:])


def positions(scores):
    return torch.arange(scores.size(-2)).view(-1, 1), torch.arange(scores.size(-1))


# With whether it is proved causal, so that no mask is stored.
MASKS = {
    "none": (lambda s, given: s, False),
    "tril": (lambda s, given: s.masked_fill(ones(s).tril() == 0, -math.inf) / 1.7, True),
    "triu": (lambda s, given: s + (ones(s) * -math.inf).triu(1), True),
    "where": (lambda s, given: torch.where(torch.ge(*positions(s)), s, -math.inf), True),
    "shifted": (lambda s, given: s.masked_fill(ones(s).triu(2).bool(), -math.inf), False),
    "given": (lambda s, given: s.masked_fill(given, -math.inf), False),
    "finite": (lambda s, given: (s + ones(s).tril()).masked_fill(given, -1e9), False),
}


@pytest.mark.parametrize("name", MASKS)
def test_attention_by_hand_is_recognised_with_its_gradients(name):
    mask, is_causal = MASKS[name]
    given = (noise(2, 1, 37, 70) > 0) | (torch.arange(37) == 5).view(-1, 1)  # One row sees nothing.
    function, arguments = with_gradients(by_hand(mask)), (*operands(), given)
    close(torch.compile(function)(*arguments), function(*arguments))
    report = torch.explain(function)(*arguments)
    calls = [kernel.ir for kernel in report.kernels if "attention" in kernel.name]
    assert len(calls) == 2 and not any("dot" in kernel.name for kernel in report.kernels)
    assert calls[0].kernel.attrs["causal"] == is_causal


def test_weights_that_are_wanted_too_are_not_recognised():
    def both(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    close(torch.compile(both)(*operands()), both(*operands()))
    assert "attention" not in names(both, *operands())


def test_nan_behind_a_mask_stays_hidden():
    q, k, v = operands()
    k[..., 60:, :] = math.nan
    function, given = by_hand(MASKS["given"][0]), torch.arange(70) >= 60
    assert torch.compile(function)(q, k, v, given).isfinite().all()


@pytest.mark.parametrize(
    "function",
    [lambda *x: attend(*x, is_causal=True), by_hand(lambda s: MASKS["tril"][0](s, None))],
)
def test_the_scores_are_never_stored_when_backward_is_called_outside(function):
    length, compiled = 1024, torch.compile(function)
    arguments = operands((1, 1), length, length, 16, 16)
    expected = with_gradients(function)(*arguments)
    for got in repeated(with_gradients(compiled), *arguments):
        close(got, expected)
    report = torch.explain(function)(*[each.requires_grad_() for each in arguments])
    assert report.saved_bytes < length * length
    for each in (*report.compiled, *report.backward.compiled):
        assert each.runner.arena_bytes < length * length


def test_eager_attention_stores_only_a_block_of_scores():
    length = 4096
    arguments = operands((1, 1), length, length, 4, 4)
    tracemalloc.start()
    with_gradients(attend)(*arguments, is_causal=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * length * length / 2


def test_verification_runs_both_kinds():
    for function in (attend, by_hand(lambda s: s)):
        assert_same(torch.compile(function, verify=True)(*operands()), function(*operands()))


def filled_by_parts(q, k, v):
    mask = torch.zeros(2, 3, 37, 70, dtype=torch.bool)
    mask[0, :, :, 40:] = True
    return (q @ k.mT).masked_fill(mask, -math.inf).softmax(-1) @ v


def in_place(q, k, v):
    scores = q @ k.mT
    scores *= 0.3
    scores += ones(scores).tril()
    return scores.masked_fill_(ones(scores).triu(1).bool(), -math.inf).softmax(-1) @ v


def tensor_scale(q, k, v):
    return (q @ k.mT / -torch.tensor(10.0).sqrt()).softmax(-1) @ v


@pytest.mark.parametrize("attention", [filled_by_parts, in_place, tensor_scale])
def test_other_spellings_are_recognised(attention):
    function = with_gradients(attention)
    close(torch.compile(function)(*operands()), function(*operands()))
    assert "attention_gradients" in names(function, *operands())


@pytest.mark.parametrize(
    "mix",
    [
        lambda w, q, k, v: (w @ v, w.mT @ q),
        lambda w, q, k, v: (w @ k, w.mT @ q),
        lambda w, q, k, v: w @ (w.mT @ q),
        lambda w, q, k, v: (w.mT @ q, w @ k.tanh()),
    ],
)
def test_weights_that_are_used_both_ways_only_look_like_a_backward_pass(mix):
    def function(q, k, v):
        return mix((q @ k.mT).softmax(-1), q, k, v)

    close(torch.compile(function)(*operands()), function(*operands()))


def test_by_hand_a_row_of_minus_infinity_is_nan():
    q, k, v = operands()
    q[..., 3, 0], k[..., 0] = -math.inf, 1
    function = by_hand(lambda scores: scores)
    close(torch.compile(function)(q, k, v), function(q, k, v))


def test_broadcast_heads_give_a_contiguous_result_as_in_pytorch():
    q, (_, k, v) = noise(2, 37, 3, 10).transpose(1, 2), operands((2, 1), value_width=10)
    assert attend(q, k, v).is_contiguous()
