"""Linear layers, normalization, embeddings, attention and distances."""

import math

import numpy as np
import pytest

import stridewise
from stridewise.nn import functional as F

INDICES = [[0, 2, 2], [4, 0, 2]]


def last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def test_linear_and_bilinear(agree):
    agree(lambda F, *a: F.linear(*a), (2, 3, 4), (5, 4), (5,))
    agree(lambda F, *a: F.linear(*a), (4,), (5, 4))
    agree(lambda F, *a: F.linear(*a), (0, 4), (5, 4), (5,), order=1)
    agree(lambda F, *a: F.bilinear(*a), (2, 3), (2, 4), (5, 3, 4), (5,))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda F, x: F.layer_norm(x, (4,)), [(2, 3, 4)]),
        (lambda F, x, w, b: F.layer_norm(x, (3, 4), w, b), [(2, 3, 4), (3, 4), (3, 4)]),
        (lambda F, x, b: F.layer_norm(x.t(), (4,), b.new_ones(4), b), [(4, 3), (4,)]),
        (lambda F, x, w: F.layer_norm(x, (4,), w), [(4,), (4,)]),
        (lambda F, x, w: F.rms_norm(x, (4,), w, 1e-6), [(3, 4), (4,)]),
        (lambda F, x: F.rms_norm(x.t(), (4,), eps=1e-6), [(4, 3)]),
        (lambda F, x, w, b: F.group_norm(x, 2, w, b), [(2, 6, 3), (6,), (6,)]),
        (lambda F, x: F.group_norm(last(x), 2), [(2, 4, 3, 3)]),
        (lambda F, x, w, b: F.batch_norm(x, None, None, w, b, True), [(4, 3, 2), (3,), (3,)]),
        (lambda F, x: F.batch_norm(last(x), None, None, training=True), [(2, 3, 2, 2)]),
        (lambda F, x, w: F.instance_norm(x, weight=w), [(2, 3, 5), (3,)]),
        (lambda F, x: F.local_response_norm(x, 2, 0.5), [(2, 5, 3)]),
        (lambda F, x: F.normalize(x, 3, 0), [(3, 4)]),
        (lambda F, a, b: F.cosine_similarity(a, b), [(3, 4), (1, 4)]),
        (lambda F, x: F.batch_norm(x, None, None, training=True).relu_(), [(4, 3)]),
        (lambda F, x: F.layer_norm(x, (3,)).relu_(), [(4, 3)]),
    ],
)
def test_normalization(agree, function, shapes):
    agree(function, *shapes)


def test_distances(agree):
    agree(lambda F, a, b: F.pairwise_distance(a, b, 3), (3, 4), (3, 4))
    agree(lambda F, x: F.pdist(x), (4, 3), order=1)
    agree(lambda F, a, b: F.cosine_similarity(a, b), [[0.0, 0.0]], (1, 2), order=1)


def test_layer_norm_is_accurate_far_from_zero(agree):
    values = 1000 + np.arange(8.0).reshape(2, 4)
    agree(lambda F, x: F.layer_norm(x, (4,)), values, dtype="float32", order=1)


@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
@pytest.mark.parametrize("batch", [1, 3])
def test_running_statistics(agree, name, batch):
    def function(F, x):
        mean, variance, normalize = x.new_zeros(2), x.new_ones(2), getattr(F, name)
        trained = normalize(x, mean, variance, None, None, True, 0.3)
        return trained, normalize(x, mean, variance, None, None, False), mean, variance

    agree(function, (batch, 2, 4))


def test_training_does_not_change_the_gradient_of_an_earlier_evaluation():
    stridewise.manual_seed(0)
    x, weight = stridewise.randn(4, 2), stridewise.ones(2, requires_grad=True)
    mean, variance = stridewise.zeros(2), stridewise.ones(2)
    evaluated = F.batch_norm(x, mean, variance, weight, eps=0)
    F.batch_norm(x + 5, mean, variance, training=True)
    evaluated.sum().backward()
    assert stridewise.allclose(weight.grad, x.sum(0))


@pytest.mark.parametrize(
    "options", [{}, {"padding_idx": -3}, {"scale_grad_by_freq": True, "padding_idx": 0}]
)
def test_embedding(agree, options):
    agree(lambda F, i, w: F.embedding(i, w, **options), INDICES, (5, 3), order=1)


def test_max_norm_shortens_the_rows_in_the_table(agree):
    agree(lambda F, i, w: (F.embedding(i, w, max_norm=1), w), INDICES, (5, 3), order=1)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag(agree, mode):
    def function(F, indices, weight, offsets=None):
        return F.embedding_bag(indices, weight, offsets, mode=mode, padding_idx=4)

    agree(function, INDICES, (5, 3), order=1)
    agree(function, [1, 4, 2, 0, 3], (5, 3), [0, 0, 3], order=1)


def test_one_hot(agree):
    agree(lambda F, i: F.one_hot(i), INDICES, order=0, half=False, meta=False)
    agree(lambda F, i: F.one_hot(i.t(), 7), INDICES, order=0, half=False)


SEEN = [[True, False, True, True], [False] * 4, [False, True, False, False]]


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 0.3}])
def test_attention(agree, options):
    def function(F, *inputs):
        return F.scaled_dot_product_attention(*inputs, **options)

    agree(function, (2, 3, 5), (2, 4, 5), (2, 4, 6))


@pytest.mark.parametrize("mask", [SEEN, np.where(SEEN, 0.5, -math.inf), [[True] * 3 + [False]]])
def test_masked_attention(agree, mask):
    agree(lambda F, *a: F.scaled_dot_product_attention(*a), (2, 3, 5), (2, 4, 5), (2, 4, 6), mask)


def test_attention_keeps_the_layout_of_the_query(agree):
    def function(F, x):
        heads = [part.view(2, 3, 2, 4).transpose(1, 2) for part in x.chunk(3, -1)]
        return F.scaled_dot_product_attention(*heads).transpose(1, 2).view(2, 3, 8)

    agree(function, (2, 3, 24), order=1)


def test_linear_cross_entropy(agree):
    def function(F, x, weight, target, bias):
        return F.linear_cross_entropy(x, weight, target, linear_bias=bias)

    agree(function, (2, 4), (3, 4), [2, 0], (3,), half=False)


def test_grouped_heads(agree):
    def function(F, *inputs):
        return F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)

    agree(function, (2, 6, 3, 4), (2, 2, 3, 4), (2, 2, 3, 5))


@pytest.mark.parametrize(
    "call",
    [
        lambda F, x, i: F.linear(x, x.t()),
        lambda F, x, i: F.linear(x, x.double()),
        lambda F, x, i: F.linear(x, x, x[0]),
        lambda F, x, i: F.layer_norm(x, (2,)),
        lambda F, x, i: F.layer_norm(x, (3,), x[0].double()),
        lambda F, x, i: F.layer_norm(i, (3,)),
        lambda F, x, i: F.group_norm(x, 2),
        lambda F, x, i: F.batch_norm(x[:1], None, None, training=True),
        lambda F, x, i: F.batch_norm(x, None, None),
        lambda F, x, i: F.embedding(i, x),
        lambda F, x, i: F.embedding(i % 2 - 1, x),
        lambda F, x, i: F.embedding(x, x),
        lambda F, x, i: F.embedding(i % 2, x, padding_idx=2),
        lambda F, x, i: F.one_hot(i, 3),
        lambda F, x, i: F.one_hot(-i),
        lambda F, x, i: F.scaled_dot_product_attention(x, x, x, i[:, :2]),
        lambda F, x, i: F.scaled_dot_product_attention(x, x, x.double()),
    ],
)
def test_bad_arguments(refuse, call):
    refuse(call, (2, 3), INDICES)


def test_top_level_forms_take_their_own_parameters():
    stridewise.manual_seed(0)
    x, weight = stridewise.randn(4, 3, 2), stridewise.randn(3)
    arguments = weight, None, None, None, True, 0.1, 1e-5, False
    expected = F.batch_norm(x, None, None, weight, training=True)
    assert stridewise.equal(stridewise.batch_norm(x, *arguments), expected)
    expected = F.instance_norm(x, weight=weight)
    assert stridewise.equal(stridewise.instance_norm(x, *arguments), expected)
    assert stridewise.dropout(x, 0.5, train=False) is x
    assert stridewise.conv2d is F.conv2d
