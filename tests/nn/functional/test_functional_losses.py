import math

import numpy as np
import pytest

import stridewise
from stridewise.nn import functional as F

REDUCTIONS = pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
PROBABILITIES = [[0.2, 0.7, 0.1], [0.5, 0.25, 0.25]]
SIGNS = [1, -1, -1]


@REDUCTIONS
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("shape", "target"),
    [((4, 3), [2, -100, 0, 2]), ((2, 3, 2), [[0, 1], [-100, 2]]), ((3,), 1)],
)
def test_class_indices(agree, reduction, weighted, shape, target):
    def loss(name, **options):
        return lambda F, x, t: getattr(F, name)(
            x, t, x.new_tensor([0.5, 2, 1]) if weighted else None, reduction=reduction, **options
        )

    agree(loss("nll_loss"), shape, target)
    agree(loss("cross_entropy"), shape, target)
    agree(loss("cross_entropy", label_smoothing=0.2), shape, target)


@REDUCTIONS
def test_class_probabilities(agree, reduction):
    def function(F, x, t):
        weight = x.new_tensor([0.5, 2, 1])
        return F.cross_entropy(x, t, weight, reduction=reduction, label_smoothing=0.1)

    agree(function, (2, 3), PROBABILITIES)


def test_cross_entropy_in_corner_cases(agree):
    def function(F, x, t):
        return F.cross_entropy(x, t, ignore_index=1)

    agree(function, (3, 4), [0, 1, 3], order=3)
    agree(function, (2, 4), [1, 1], order=0)
    agree(function, (0, 4), np.zeros(0, "int64"), order=0)
    agree(function, (2, 4), np.array([0, 3], "uint8"))
    agree(function, [[-math.inf, 1.0, 2.0], [-math.inf] + [0.0] * 2], [2, 1], order=1)
    agree(function, [[1e4, 1e4 + 1, 1e4]], [0], order=1, dtype="float32")
    agree(lambda F, x, t: F.cross_entropy(x.t(), t, reduction="none").mul_(2), (3, 2), [0, 2])


def test_everything_ignored_gives_a_zero_gradient():
    x = stridewise.ones(2, 3, requires_grad=True)
    F.cross_entropy(x, stridewise.tensor([-100, -100])).backward()
    assert not x.grad.any()


@REDUCTIONS
@pytest.mark.parametrize(
    ("name", "sources", "options"),
    [
        ("mse_loss", [(2, 3), (2, 3)], {}),
        ("l1_loss", [(2, 3), (2, 3)], {}),
        ("smooth_l1_loss", [(2, 3), (2, 3)], {"beta": 0.7}),
        ("huber_loss", [(2, 3), (2, 3)], {"delta": 0.7}),
        ("kl_div", [(2, 3), PROBABILITIES], {}),
        ("kl_div", [(2, 3), (2, 3)], {"log_target": True}),
        ("binary_cross_entropy", [PROBABILITIES, PROBABILITIES[::-1]], {}),
        ("binary_cross_entropy_with_logits", [(2, 3), PROBABILITIES], {}),
        ("multilabel_soft_margin_loss", [(2, 3), PROBABILITIES], {}),
        ("poisson_nll_loss", [(3,), [0, 1, 4]], {"full": True}),
        ("gaussian_nll_loss", [(2, 3), (2, 3), [0.5, 2.0]], {"full": True}),
        ("margin_ranking_loss", [(3,), (3,), SIGNS], {"margin": 0.3}),
        ("hinge_embedding_loss", [(3,), SIGNS], {}),
        ("cosine_embedding_loss", [(3, 4), (3, 4), SIGNS], {"margin": -0.3}),
    ],
)
def test_losses(agree, name, sources, options, reduction):
    agree(lambda F, *a: getattr(F, name)(*a, **options, reduction=reduction), *sources)


@REDUCTIONS
def test_margins(agree, reduction):
    def loss(name, **options):
        return lambda F, *a: getattr(F, name)(*a, **options, reduction=reduction)

    agree(loss("soft_margin_loss"), (3,), SIGNS, order=1)
    agree(loss("multi_margin_loss", p=2), (2, 4), [3, 0], order=1)
    agree(loss("multilabel_margin_loss"), (2, 4), [[3, 0, -1, 1], [1, 1, 2, -1]], order=1)
    agree(loss("triplet_margin_loss", swap=True), (3, 4), (3, 4), (3, 4), order=1)


@REDUCTIONS
@pytest.mark.parametrize("name", ["mse_loss", "l1_loss", "huber_loss"])
def test_weighted_regression(agree, name, reduction):
    def function(F, x, y, weight):
        return getattr(F, name)(x, y, weight=weight, reduction=reduction)

    agree(function, (2, 3), (2, 3), PROBABILITIES)


def test_certain_predictions_have_finite_losses(agree):
    def function(F, x, t):
        return F.binary_cross_entropy(x, t.to(x.dtype), reduction="none")

    agree(function, [0.0, 1.0, 0.0, 1.0], [0, 1, 1, 0], order=1, dtype="float32")
    agree(lambda F, x, t: F.binary_cross_entropy_with_logits(x, t), [-900.0, 900.0], [1.0, 0.0])
    agree(lambda F, x, t: F.kl_div(x, t.detach(), reduction="batchmean"), (1, 2), [[0.0, 1.0]])


@REDUCTIONS
@pytest.mark.parametrize("targets", [[[1, 1, 2], [3, 9, 9], [0] * 3], [1, 1, 2, 3]])
def test_ctc_loss(agree, reduction, targets):
    def function(F, x, t):
        return F.ctc_loss(x, t, (6, 4, 2), (3, 1, 0), reduction=reduction)

    agree(function, (6, 3, 4), targets, order=1, meta=len(targets) == 3)


def test_ctc_loss_in_one_kernel_has_the_derivatives_of_its_loop():
    def loss(x):
        targets = stridewise.tensor([[1, 1, 2], [3, 2, 0]])
        return stridewise.nn.functional.ctc_loss(x, targets, (6, 4), (3, 2))

    x = stridewise.arange(48.0).double().sin().view(6, 2, 4)
    expected = stridewise.func.jacrev(stridewise.func.grad(loss))(x)  # Transforms run the loop.
    stridewise.testing.assert_close(stridewise.autograd.functional.hessian(loss, x), expected)


@pytest.mark.parametrize("zeroed", [False, True])
def test_ctc_loss_of_a_target_that_cannot_fit(agree, zeroed):
    def function(F, x, t):
        return F.ctc_loss(x, t, (2,), (2,), zero_infinity=zeroed)

    agree(function, (2, 1, 3), [[1, 1]], order=int(zeroed))


@pytest.mark.parametrize(
    "call",
    [
        lambda F, x, t: F.cross_entropy(x, t + 1),
        lambda F, x, t: F.cross_entropy(x, t - 1),
        lambda F, x, t: F.nll_loss(x, t + 1),
        lambda F, x, t: F.cross_entropy(x, t[:1]),
        lambda F, x, t: F.cross_entropy(x, t[:, None]),
        lambda F, x, t: F.cross_entropy(x, t.float()),
        lambda F, x, t: F.cross_entropy(x, t.int()),
        lambda F, x, t: F.cross_entropy(x, x.long()),
        lambda F, x, t: F.cross_entropy(x, t, x.new_ones(2)),
        lambda F, x, t: F.cross_entropy(x, t, reduction="average"),
        lambda F, x, t: F.cross_entropy(x, t, label_smoothing=2),
        lambda F, x, t: F.binary_cross_entropy(x + 9, x * 0),
        lambda F, x, t: F.binary_cross_entropy(x * math.nan, x * 0),
        lambda F, x, t: F.binary_cross_entropy_with_logits(x, x[0]),
        lambda F, x, t: F.gaussian_nll_loss(x, x, -x.abs()),
        lambda F, x, t: F.multi_margin_loss(x, t + 1),
        lambda F, x, t: F.huber_loss(x, x, delta=0),
    ],
)
def test_bad_arguments(refuse, call):
    refuse(call, (2, 3), [0, 2])


def test_likely_mistakes_are_warned_of():
    x = stridewise.ones(3)
    with pytest.warns(UserWarning, match="target size"):
        F.mse_loss(x, x.unsqueeze(1))
    with pytest.warns(UserWarning, match="reduction='sum'"):
        assert F.l1_loss(x, -x, size_average=False).item() == 6
