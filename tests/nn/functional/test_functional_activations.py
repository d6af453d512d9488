import math

import pytest

import stridewise
from stridewise.nn import functional as F

IN_PLACE = {
    "relu": {},
    "relu6": {},
    "silu": {},
    "mish": {},
    "selu": {},
    "hardswish": {},
    "hardsigmoid": {},
    "rrelu": {},
    "elu": {"alpha": 0.7},
    "celu": {"alpha": 2.0},
    "leaky_relu": {"negative_slope": 0.2},
    "hardtanh": {"min_val": -0.5, "max_val": 3.0},
    "threshold": {"threshold": 0.5, "value": -2.0},
}
ACTIVATIONS = [
    *IN_PLACE.items(),
    ("gelu", {}),
    ("gelu", {"approximate": "tanh"}),
    ("softplus", {}),
    ("softplus", {"beta": 2, "threshold": 1}),
    ("logsigmoid", {}),
    ("hardshrink", {}),
    ("softshrink", {}),
    ("softsign", {}),
    ("tanhshrink", {}),
]
CORNERS = [-800.0, -30.0, -3.0, -0.5, 0.0, 0.5, 3.0, 6.0, 30.0, 800.0]


@pytest.mark.parametrize(("name", "options"), ACTIVATIONS)
def test_activation(agree, name, options):
    def function(F, x):
        return getattr(F, name)(x, **options)

    # PyTorch has no second derivative of hardsigmoid, and rounds the first to float32.
    special = {"order": 1, "dtype": "float32"} if name == "hardsigmoid" else {}
    agree(function, (3, 4), **special)
    agree(function, (), **special)
    agree(function, CORNERS, **{"order": 1, **special})
    agree(function, [math.nan, math.inf, -math.inf], order=0)
    agree(lambda F, x: function(F, x.t()), (3, 4), order=0)
    agree(function, (0, 2), order=0)


@pytest.mark.parametrize(("name", "options"), IN_PLACE.items())
def test_in_place(agree, name, options):
    def function(F, x):
        target = x * 2
        assert getattr(F, name)(target, **options, inplace=True) is target
        return target

    agree(function, (3, 4), order=1, dtype="float32")


def test_gates_and_learned_slopes(agree):
    agree(lambda F, x: F.glu(x, 1), (2, 6, 3))
    agree(lambda F, x, w: F.prelu(x, w), (2, 3, 4), (3,))
    agree(lambda F, x, w: F.prelu(x, w), (5,), (1,))
    agree(lambda F, x: F.softmin(x, 0), (3, 4))


@pytest.mark.parametrize(
    "call",
    [
        lambda F, x: F.gelu(x.long()),
        lambda F, x: F.silu(x.long()),
        lambda F, x: F.elu(x.long()),
        lambda F, x: F.gelu(x, approximate="fast"),
        lambda F, x: F.glu(x),
        lambda F, x: F.hardtanh(x, 1, 0),
        lambda F, x: F.prelu(x, x[0, :2]),
        lambda F, x: F.silu(x, inplace=True),
        lambda F, x: F.softshrink(x, -1),
        lambda F, x: F.dropout(x, 1.5),
        lambda F, x: F.gelu([1.0]),
    ],
)
def test_bad_arguments(refuse, call):
    refuse(call, (2, 3))


def test_dropout_keeps_the_mean_and_its_gradient_is_the_mask():
    stridewise.manual_seed(0)
    x = stridewise.ones(200, 200, requires_grad=True)
    y = F.dropout(x, 0.25)
    y.sum().backward()
    assert (y == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    assert y.mean().item() == pytest.approx(1, abs=0.02)
    assert stridewise.equal(x.grad, y)
    assert F.dropout(x, 0.5, training=False) is x
    assert not F.dropout(x, 1).any()


@pytest.mark.parametrize(
    ("function", "shape", "leading"),
    [
        (F.dropout1d, (8, 8, 5), 2),
        (F.dropout1d, (64, 5), 1),
        (F.dropout2d, (8, 8, 2, 3), 2),
        (F.dropout3d, (64, 2, 2, 3), 1),
    ],
)
def test_channels_are_dropped_whole(function, shape, leading):
    stridewise.manual_seed(0)
    channels = function(stridewise.ones(shape)).flatten(leading)
    assert stridewise.equal(channels.amin(-1), channels.amax(-1))
    assert channels.unique().tolist() == [0, 2]


def test_alpha_dropout_keeps_mean_and_variance():
    stridewise.manual_seed(0)
    y = F.alpha_dropout(stridewise.randn(100_000), 0.3, training=True)
    assert (y.mean().item(), y.std().item()) == pytest.approx((0, 1), abs=0.02)


def test_hard_gumbel_samples_follow_the_distribution():
    stridewise.manual_seed(0)
    logits = stridewise.tensor([0.1, 0.6, 0.3]).log().requires_grad_()
    samples = F.gumbel_softmax(logits.expand(20_000, 3), hard=True)
    assert samples.unique().tolist() == [0, 1]
    assert samples.mean(0).tolist() == pytest.approx([0.1, 0.6, 0.3], abs=0.02)
    samples[:, 0].sum().backward()
    assert logits.grad[0] > 0


def test_random_slopes_stay_in_their_range():
    stridewise.manual_seed(0)
    slopes = -F.rrelu(-stridewise.ones(1000), 0.1, 0.3, training=True)
    assert (slopes.min().item(), slopes.max().item()) == pytest.approx((0.1, 0.3), abs=0.005)
