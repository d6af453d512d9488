"""Sizes, offsets and numbers that change between calls share machine code."""

import math

import pytest

import stridewise as torch
from stridewise import nn
from stridewise.nn import functional as F
from tests.compiled import as_in_eager, assert_same, compilations, leaf, noise, outcome, whole


def count_compilations(function, calls, **options):
    compiled = torch.compile(function, **options)
    for args in calls:
        assert_same(compiled(*args), function(*args))
    return compilations(compiled)


def test_fifty_batch_sizes():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 20), nn.GELU(), nn.LayerNorm(20), nn.Linear(20, 7))
    batches = [(noise(size, 12),) for size in range(1, 51)]
    assert count_compilations(lambda x: model(x).log_softmax(1).mean(0), batches) <= 3


def attend(q, keys, values):
    return (q @ keys.mT / math.sqrt(q.shape[-1])).softmax(-1) @ values


def test_fifty_sequence_lengths():
    def causal(x):
        q, k, v = x.view(len(x), 3, 2, 8).permute(1, 2, 0, 3)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(0, 1).flatten(1)

    assert count_compilations(causal, [(noise(length, 48),) for length in range(3, 53)]) <= 3


def test_a_cache_that_grows_by_joining():
    def step(cache, token):
        cache = torch.cat([cache, token], 1)
        return attend(token * 2, cache, cache.tanh()), cache

    calls = [(noise(4, length, 8), noise(4, 1, 8)) for length in range(1, 51)]
    assert count_compilations(step, calls) <= 3


def test_a_cache_that_is_filled_in_place():
    def step(cache, token, at):
        cache[:, at] = token
        return attend(token[:, None] * 2, cache[:, : at + 1], cache[:, : at + 1].tanh())

    compiled, ours, theirs = torch.compile(step), torch.zeros(4, 64, 8), torch.zeros(4, 64, 8)
    for at in range(1, 51):
        token = noise(4, 8, seed=at)
        assert_same([compiled(ours, token, at), ours], [step(theirs, token, at), theirs])
    assert compilations(compiled) <= 3


@pytest.mark.parametrize(("dynamic", "count"), [(True, 1), (None, 2), (False, 5)])
def test_the_dynamic_option(dynamic, count):
    calls = [(whole(size, 6),) for size in (7, 9, 20, 33, 8)]
    assert count_compilations(lambda x: (x * 2).sum(1), calls, dynamic=dynamic) == count


def test_a_changing_number_becomes_a_parameter():
    calls = [(whole(5), step / 8) for step in range(1, 20)]
    assert count_compilations(lambda x, k: x * k + torch.full((5,), -k), calls) == 2


@as_in_eager
def test_sizes_that_only_seemed_related(compile):
    f = compile(lambda x, y, start: torch.cat([x, y * 2])[start:].flip(0) + x.sum())
    related = [(n, 2 * n, n - 1) for n in (4, 6, 9, 11)]
    unrelated = [(5, 11, 4), (5, 10, 0), (9, 3, 10), (1, 1, 1), (0, 4, 2), (4, 8, 30), (4, 8, 3)]
    return [f(whole(m), whole(n, seed=1), start) for m, n, start in related + unrelated]


@as_in_eager
def test_writes_whose_overlap_depends_on_the_offsets(compile):
    @compile
    def move(x, to, start, length):
        x[to : to + length] = x[start : start + length] * 2

    moves = [(0, 40, 20), (2, 45, 25), (5, 50, 30), (9, 8, 40), (7, 9, 40), (6, 6, 33), (60, 0, 35)]
    x = whole(100)
    return [move(x, *each) or x.clone() for each in moves]


@pytest.mark.parametrize("dynamic", [None, True])
def test_many_sizes_change_at_once(dynamic):
    def body(x):
        turned = (x + 1).flip(0)[1:, :, 1:].transpose(1, -1)
        return turned.reshape(len(turned), -1).sum(0), (x * 2)[2] + 1

    shapes = [(3, 3, 4, 5, 2, 7), (4, 5, 7, 2, 3, 11), (7, 2, 3, 3, 13, 2)]
    count_compilations(body, [(whole(*shape),) for shape in shapes], dynamic=dynamic)


def test_a_long_reduction_serves_short_ones():
    calls = [(whole(length),) for length in (100_000, 150_001, 2, 8192, 8193, 77)]
    assert count_compilations(lambda x: (x.sum(), x.amax()), calls) == 2


@as_in_eager
def test_errors_are_found_at_every_size(compile):
    f = compile(lambda x, y: (x + y)[torch.arange(len(y)) + 1 - len(y) // 8])
    sizes = [(8, 8), (9, 9), (12, 12), (12, 11), (7, 7), (16, 16), (16, 1)]
    return [outcome(f, whole(m), whole(n)) for m, n in sizes]


@as_in_eager
def test_gradients_at_changing_sizes(compile):
    f, w = compile(lambda w, x: F.layer_norm(x * w, w.shape).sin().mean()), leaf(10)
    losses = [f(w, leaf(rows, 10)) for rows in (3, 5, 20, 1, 300, 6)]
    return [torch.autograd.grad(loss, w) for loss in losses]
