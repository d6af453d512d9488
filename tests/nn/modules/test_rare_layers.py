"""Layers and functions that few models use."""

import pickle

import pytest

import stridewise
import stridewise.nn.functional as F
from stridewise import nn
from stridewise.testing import assert_close
from tests.compiled import assert_compiles, compilations, noise
from tests.nn.oracle import assert_as_in_pytorch, values


def filled(lib, layer):
    for seed, parameter in enumerate(layer.double().parameters()):
        parameter.data.copy_(values(lib, *parameter.shape, seed=seed))
    return layer


def with_gradients(lib, result, *inputs):
    output = result[0] if isinstance(result, tuple) else result
    weights = values(lib, *output.shape, seed=9).to(output.dtype)
    return result, lib.autograd.grad(output, inputs, weights, allow_unused=True)


@pytest.mark.parametrize("labels", [[0, 11, 4, 2, 7], [1, 2, 0, 9, 8], 5])
def test_adaptive_softmax(labels):
    def scenario(lib):
        layer = filled(lib, lib.nn.AdaptiveLogSoftmaxWithLoss(8, 12, [3, 7], 2.0, True))
        target, batch = lib.tensor(labels), values(lib, 20, 8)
        x = values(lib, *target.shape, 8).requires_grad_()
        trained = with_gradients(lib, layer(x, target), x, *layer.parameters())
        return repr(layer), trained, layer.log_prob(batch), layer.predict(batch)

    assert_as_in_pytorch(scenario)


def test_adaptive_softmax_compiles_and_refuses_bad_input():
    layer = nn.AdaptiveLogSoftmaxWithLoss(4, 6, [2])
    assert_compiles(layer, noise(3, 4), stridewise.tensor([0, 5, 3]))
    with pytest.raises(RuntimeError, match="from 0 to 5"):
        layer(noise(1, 4), stridewise.tensor([6]))
    with pytest.raises(ValueError, match="rising"):
        nn.AdaptiveLogSoftmaxWithLoss(4, 6, [3, 3])


@pytest.mark.parametrize(
    ("rank", "shape", "options"),
    [
        (2, (2, 3, 11, 9), {"kernel_size": (3, 2), "output_size": (4, 6)}),
        (2, (3, 8, 13), {"kernel_size": 2, "output_ratio": (0.2, 0.7)}),
        (3, (2, 3, 7, 9, 8), {"kernel_size": 2, "output_ratio": 0.6}),
    ],
)
def test_fractional_pooling(rank, shape, options):
    def scenario(lib):
        samples = values(lib, 2 if len(shape) > rank + 1 else 1, 3, rank, seed=1).abs()
        kind = getattr(lib.nn, f"FractionalMaxPool{rank}d")
        layer = kind(**options, return_indices=True, _random_samples=samples)
        x = values(lib, *shape).requires_grad_()
        return repr(layer), layer.state_dict(), with_gradients(lib, layer(x), x)

    assert_as_in_pytorch(scenario)


def test_fractional_pooling_draws_the_same_windows_when_compiled():
    def pool(x):
        stridewise.manual_seed(0)
        return F.fractional_max_pool2d_with_indices(x, 2, 5)

    assert_compiles(pool, noise(2, 3, 9, 8))
    with pytest.raises(RuntimeError, match="do not fit"):
        F.fractional_max_pool2d(noise(1, 4, 4), 2, 4)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["max_pool", "adaptive_max_pool"])
def test_pooling_with_indices(kind, rank):
    name = f"{kind}{rank}d_with_indices"
    assert_as_in_pytorch(
        lambda lib: getattr(lib.nn.functional, name)(values(lib, 2, *[5] * rank), 2)
    )


def test_losses():
    def scenario(lib):
        inputs = [values(lib, 4, 3, seed=seed).requires_grad_() for seed in range(3)]
        own = {"distance_function": lambda a, b: (a - b).abs().sum(1), "swap": True, "margin": 2}
        losses = [lib.nn.TripletMarginWithDistanceLoss(**options) for options in ({}, own)]
        seen = [(repr(loss), with_gradients(lib, loss(*inputs), *inputs)) for loss in losses]
        loss = lib.nn.LinearCrossEntropyLoss(
            3, 5, out_features=(2,), bias=True, weight=values(lib, 5).abs(), ignore_index=1
        )
        result = filled(lib, loss)(inputs[0], lib.arange(8).view(4, 2) % 5)
        return seen, repr(loss), loss.state_dict(), with_gradients(lib, result, *loss.parameters())

    assert_as_in_pytorch(scenario)


def test_time_first_convolution_and_channel_shuffle():
    def scenario(lib):
        inputs = [values(lib, *shape).requires_grad_() for shape in [(5, 4, 3), (2, 3, 4), (4,)]]
        shuffled = lib.nn.functional.native_channel_shuffle(inputs[0], 2)
        return shuffled, with_gradients(lib, lib.nn.functional.conv_tbc(*inputs, 1), *inputs)

    assert_as_in_pytorch(scenario)


SHAPES = [((16, 8), (3, 8, 24)), ((3, 24, 8), (8, 16)), ((8, 16), (16, 24)), ((3, 8, 8), (3, 8, 8))]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2)])
@pytest.mark.parametrize("shapes", SHAPES)
def test_grouped_products(shapes, dtype, tolerance):
    def scenario(lib):
        a, b = (values(lib, *shape).to(getattr(lib, dtype)).requires_grad_() for shape in shapes)
        offs = None if a.ndim == b.ndim == 3 else lib.tensor([8, 8, 16]).int()
        result, grads = with_gradients(lib, lib.nn.functional.grouped_mm(a, b, offs=offs), a, b)
        return result.dtype is a.dtype, [each.float() for each in (result, *grads)]

    assert_as_in_pytorch(scenario, tolerance)


def test_one_graph_serves_any_groups():
    def step(a, b, counts):
        product = F.grouped_mm(a.sin(), b, offs=counts.cumsum(0).int())
        return product, stridewise.autograd.grad(product.square().sum(), (a, b))

    compiled, seen = stridewise.compile(step), set()
    a, b = noise(6, 2).requires_grad_(), noise(3, 2, 4).requires_grad_()
    for counts in map(stridewise.tensor, [[1, 2, 3], [6, 0, 0], [2, 2, 2], [0, 3, 3], [1, 1, 1]]):
        assert_close(results := compiled(a, b, counts), step(a, b, counts))
        seen.add(compilations(compiled))
    assert len(seen) == 1
    assert not results[0][3:].any()
    with pytest.raises(RuntimeError, match="at most 6"):
        compiled(a, b, stridewise.tensor([3, 3, 3]))


def test_deprecated_names_warn_and_work():
    with pytest.warns(FutureWarning, match="constant_"):
        weight = nn.init.constant(stridewise.empty(1, requires_grad=True), 3)
    weight.square().sum().backward()
    with pytest.warns(FutureWarning, match="clip_grad_norm_"):
        assert nn.utils.clip_grad_norm(weight, 2) == 6
    assert_close(weight.grad, stridewise.tensor([2.0]))
    assert pickle.loads(pickle.dumps(nn.init.eye)) is nn.init.eye


def test_swapping_tensors():
    def scenario(lib):
        first, second = lib.nn.Parameter(values(lib, 2)), lib.arange(3)
        first.sum().backward()
        first.label = "first"
        lib.utils.swap_tensors(first, second)
        second.square().sum().backward()
        return [(x, type(x).__name__, x.requires_grad, x.grad, vars(x)) for x in (first, second)]

    assert_as_in_pytorch(scenario)


def test_sharing_a_modules_memory():
    layer = nn.BatchNorm1d(2)
    assert all(each.is_shared() for each in layer.share_memory().state_dict().values())
