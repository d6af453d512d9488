"""Which layers `quantize_` changes, and how it rounds them."""

import copy

import pytest

import stridewise as torch
from stridewise import nn
from stridewise.quantization import QuantizedLinear, QuantizedWeight, quantize_
from tests.compiled import assert_same, noise, repeated


def quantized_names(model):
    return [name for name, each in model.named_modules() if hasattr(each, "quantized_weight")]


def nested():
    block = nn.ModuleDict({"up": nn.Linear(8, 8), "down": nn.Linear(8, 8)})
    return nn.ModuleDict({"table": nn.Embedding(8, 8), "block": block, "head": nn.Linear(8, 8)})


def tied():
    model = nested()
    model.head.weight = model.table.weight
    return model


def holding(weight):
    layer = nn.Linear(*reversed(weight.shape), bias=False)
    layer.weight = nn.Parameter(weight)
    return layer


@pytest.mark.parametrize(
    ("skip", "expected"),
    [
        ((), ["table", "block.up", "block.down", "head"]),
        ("head", ["table", "block.up", "block.down"]),
        (["block", "table"], ["head"]),
        (["*.down"], ["table", "block.up", "head"]),
        (lambda name, layer: isinstance(layer, nn.Linear) and name != "head", ["table", "head"]),
    ],
)
def test_skip(skip, expected):
    model = nested()
    assert quantize_(model, skip=skip) is model
    assert quantized_names(model) == expected


def test_a_second_call_quantizes_what_the_first_skipped():
    model = quantize_(quantize_(nested(), "int4", skip="head"), "int8")
    assert [x.bits for x in model.modules() if isinstance(x, QuantizedWeight)] == [4, 4, 4, 8]


def test_tied_weights_have_one_set_of_codes():
    model = quantize_(tied())
    for each in (model, copy.deepcopy(model), copy.deepcopy(model).to("meta")):
        assert each.head.quantized_weight is each.table.quantized_weight
    assert len(list(model.buffers())) == 3 * 3


def test_parameters_that_share_memory_are_tied():
    weight = noise(8, 8)
    model = quantize_(nn.Sequential(holding(weight), holding(weight)))
    assert model[0].quantized_weight is model[1].quantized_weight


@pytest.mark.parametrize("reason", ["skipped", "held", "transposed", "max_norm"])
def test_a_tie_that_cannot_be_quantized_stays_in_float(reason):
    model = tied()
    if reason == "held":
        model.extra = model.table.weight
    elif reason == "transposed":
        model.head.weight = nn.Parameter(model.table.weight.t())
    elif reason == "max_norm":
        model.table.max_norm = 1.0
    quantize_(model, skip="head" if reason == "skipped" else ())
    assert quantized_names(model) == ["block.up", "block.down"]


def test_layers_that_stay_in_float():
    model = nn.Sequential(
        nn.Conv2d(8, 16, 3, groups=8),
        nn.ConvTranspose2d(8, 8, 3),
        nn.EmbeddingBag(8, 8),
        nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
        nn.Linear(8, 8, dtype=torch.complex64),
        nn.Embedding(0, 8),
    )
    assert quantized_names(quantize_(model)) == []


@pytest.mark.parametrize(
    ("make", "options", "group"),
    [
        (lambda: nn.Linear(576, 4), {}, 32),
        (lambda: nn.Linear(48, 4), {}, 24),
        (lambda: nn.Linear(1000, 4), {"weights": "int4"}, 32),
        (lambda: nn.Linear(512, 4), {"group_size": 128}, 128),
        (lambda: nn.Linear(3, 4), {"group_size": 1 << 40}, 8),
        (lambda: nn.Conv2d(512, 4, 3), {}, 256),
        (lambda: nn.Conv2d(256, 4, 3), {"weights": "int4"}, 32),
        (lambda: nn.Conv2d(288, 4, 3), {}, 144),
        (lambda: nn.Conv2d(64, 4, 3, groups=4), {}, 16),
    ],
)
def test_group_sizes(make, options, group):
    assert quantize_(make(), **options).quantized_weight.group_size == group


@pytest.mark.parametrize(("weights", "bits"), [("int8", 8.5), ("int4", 4.5)])
def test_bits_a_weight(weights, bits):
    layer = quantize_(nn.Linear(256, 64, bias=False), weights)
    stored = layer.quantized_weight
    assert 8 * (stored.words.nbytes + stored.scales.nbytes) == bits * 256 * 64
    assert not list(layer.parameters())


@pytest.mark.parametrize(("weights", "limit"), [("int8", 127), ("int4", 7)])
def test_rounding_beats_to_nearest(weights, limit):
    torch.manual_seed(0)
    weight = torch.randn(1000, 256)  # Several blocks, and a part of a panel.
    groups = weight.view(-1, 32)
    steps = groups.abs().amax(1, keepdim=True) / limit
    nearest = ((groups / steps).round() * steps).view_as(weight)
    ours = quantize_(holding(weight), weights).weight
    assert (ours - weight).square().sum() < 0.85 * (nearest - weight).square().sum()


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_columns_that_stand_out_are_rounded_more_closely(weights):
    torch.manual_seed(0)
    weight = torch.randn(2000, 64)
    weight[:, 3] = 1 + 0.2 * weight[:, 3]
    errors = (quantize_(holding(weight), weights).weight - weight).square().mean(0)
    assert errors[3] < 0.5 * errors[32:].mean()


@pytest.mark.parametrize(("weights", "limit"), [("int8", 120), ("int4", 6.4)])
@pytest.mark.parametrize("channels", [3, 64])
def test_a_filter_keeps_its_sum(weights, limit, channels):
    torch.manual_seed(0)
    layer = nn.Conv2d(channels, 40, 7)
    before = layer.weight.detach().clone()
    before[:, 0, 0] = layer.weight.data[:, 0, 0] = 0
    errors, step = quantize_(layer, weights).weight - before, before.abs().max() / limit
    assert errors.sum((1, 2, 3)).abs().max() < 0.55 * step
    assert errors.square().mean().sqrt() < 0.3 * step
    assert not errors[:, 0, 0].any()


@pytest.mark.parametrize("size", [0.0, 1e-44, 1e-30, 1.0, 1e30, 9e37])
@pytest.mark.parametrize(("weights", "error"), [("int8", 0.02), ("int4", 0.3)])
def test_weights_of_any_size(size, weights, error):
    weight = noise(20, 64) * size
    weight[0], weight[1], weight[2, :40], weight[:, 7] = size, -size, 0, 0
    before = weight.clone()
    ours = quantize_(holding(weight), weights).weight
    assert (ours.double() - before).abs().max() <= error * size + 1e-37
    assert torch.equal(weight, before)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_a_failure_leaves_the_model_as_it_was(value):
    model = nested()
    model.head.weight.data[3, 3] = value
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"head\.weight: it has values that are not finite"):
        quantize_(model)
    assert quantized_names(model) == [] and type(model.table) is nn.Embedding
    assert_same(model.state_dict(), before, exact=True)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weights": "int2"}, ValueError, "weights must be"),
        ({"weights": torch.int8}, ValueError, "weights must be"),
        ({"activations": "int4"}, ValueError, "activations must be"),
        ({"group_size": 12}, ValueError, "multiple of 8"),
        ({"group_size": 0}, ValueError, "multiple of 8"),
        ({"group_size": 32.0}, ValueError, "multiple of 8"),
        ({"skip": ["haed"]}, ValueError, "'haed', but no module"),
        ({"skip": [3]}, TypeError, "names of modules"),
        ({"skip": nn.Embedding}, TypeError, "names of modules"),
        ({"skip": nn.Identity()}, TypeError, "names of modules"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        quantize_(nested(), **options)


def test_bad_models():
    with pytest.raises(TypeError, match=r"nn\.Module"):
        quantize_(nested().state_dict())
    with pytest.raises(ValueError, match="not initialised"):
        quantize_(nn.LazyLinear(3))
    with pytest.raises(TypeError, match="giving a float layer to quantize_"):
        QuantizedLinear(3, 4)


@pytest.mark.parametrize("make", [lambda: nn.Linear(8, 4), lambda: nn.Sequential(nn.Linear(8, 4))])
def test_a_model_that_is_compiled_already(make):
    model, x = make(), noise(2, 8)
    expected = quantize_(copy.deepcopy(model), "int4", "int8")(x)
    compiled = torch.compile(model)
    repeated(compiled, x)
    quantize_(compiled, "int4", "int8")
    assert_same(repeated(compiled, x), [expected] * 4)
