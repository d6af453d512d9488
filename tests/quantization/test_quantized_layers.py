"""A quantized layer computes what a float layer does with the rounded weight."""

import copy
from unittest import mock

import pytest

import stridewise as torch
from stridewise import nn
from stridewise.eager.ops.algebra import packed
from stridewise.nn import functional as F
from stridewise.quantization import quantize_
from tests.compiled import assert_same, noise, repeated

IDS = torch.tensor([[0, 36, 5], [17, 5, 16]])


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 3


class PaddedByHand(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(F.pad(x, (0, 1, 0, 1)), self.weight, self.bias, self.stride)


class Attention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)[0]


LAYERS = {
    "linear": (lambda: nn.Linear(64, 48), noise(2, 3, 64)),
    "odd linear": (lambda: nn.Linear(37, 5, bias=False), noise(3, 37)),
    "one feature": (lambda: nn.Linear(1, 1), noise(4, 1)),
    "vector": (lambda: nn.Linear(32, 17), noise(32)),
    "empty batch": (lambda: nn.Linear(32, 17), noise(0, 32)),
    "embedding": (lambda: nn.Embedding(37, 64), IDS),
    "odd embedding": (lambda: nn.Embedding(37, 11, padding_idx=5), IDS.int()),
    "one index": (lambda: nn.Embedding(37, 8), IDS[0, 1]),
    "max_norm": (lambda: nn.Embedding(37, 16, max_norm=3.5), IDS),
    "scaled embedding": (lambda: Scaled(37, 32), IDS),
    "conv1d": (lambda: nn.Conv1d(16, 20, 3, stride=2, padding=1), noise(2, 16, 9)),
    "conv2d": (lambda: nn.Conv2d(32, 8, (3, 2), dilation=2, padding=(1, 2)), noise(2, 32, 7, 6)),
    "conv3d": (lambda: nn.Conv3d(8, 4, 2, bias=False), noise(1, 8, 3, 4, 5)),
    "first conv": (lambda: nn.Conv2d(3, 16, 7, stride=2, padding=3), noise(2, 3, 12, 12)),
    "channels last": (lambda: nn.Conv2d(8, 4, 3), noise(2, 5, 5, 8).movedim(-1, 1)),
    "unbatched": (lambda: nn.Conv2d(8, 4, 1), noise(8, 5, 5)),
    "grouped": (lambda: nn.Conv2d(32, 12, 3, groups=2), noise(1, 32, 5, 5)),
    "narrow groups": (lambda: nn.Conv2d(16, 12, 3, groups=4), noise(1, 16, 5, 5)),
    "same": (lambda: nn.Conv1d(8, 4, 4, padding="same"), noise(2, 8, 7)),
    "valid": (lambda: nn.Conv1d(8, 4, 4, padding="valid"), noise(2, 8, 7)),
    "reflect": (lambda: nn.Conv2d(8, 4, 3, 1, 1, padding_mode="reflect"), noise(1, 8, 5, 5)),
    "circular": (lambda: nn.Conv1d(8, 4, 3, 1, 2, padding_mode="circular"), noise(1, 8, 5)),
    "padded by hand": (lambda: PaddedByHand(8, 4, 3, stride=2), noise(1, 8, 6, 6)),
    "attention": (lambda: Attention(32, 2), noise(5, 2, 32)),
}
each_layer = pytest.mark.parametrize("name", LAYERS)
each_width = pytest.mark.parametrize("weights", ["int8", "int4"])


def with_twin(make, *options):
    """A quantized model, and a float one that has its rounded weights."""
    torch.manual_seed(0)
    twin = make()
    model = quantize_(copy.deepcopy(twin), *options)
    for name, layer in model.named_modules():
        if hasattr(layer, "quantized_weight"):
            twin.get_submodule(name).weight.detach().copy_(layer.weight)
    assert any(hasattr(layer, "quantized_weight") for layer in model.modules())
    return model, twin


@each_layer
@each_width
def test_results_are_those_of_the_rounded_weight(name, weights):
    make, x = LAYERS[name]
    model, twin = with_twin(make, weights)
    assert isinstance(model, type(twin))
    with torch.no_grad():
        assert_same(model(x), twin(x))


@each_layer
def test_rounded_activations_are_close(name):
    make, x = LAYERS[name]
    model, twin = with_twin(make, "int8", "int8")
    with torch.no_grad():
        got, expected = model(x), twin(x)
    torch.testing.assert_close(got, expected, atol=0.02, rtol=0)
    assert got.stride() == expected.stride()


@each_layer
@pytest.mark.parametrize("options", [("int8", None), ("int4", "int8")], ids=str)
def test_compiled_calls_are_direct_and_as_in_eager(name, options):
    make, x = LAYERS[name]
    model, _ = with_twin(make, *options)
    compiled = torch.compile(model, fullgraph=True)
    with torch.no_grad():
        assert_same(repeated(compiled, x), repeated(model, x))
    assert torch.stats(compiled).direct_calls


@pytest.mark.parametrize(
    ("make", "x"),
    [
        (lambda: nn.Linear(1024, 1024), noise(2, 1024)),
        (lambda: nn.Linear(1021, 1021), noise(2, 1021)),
        (lambda: nn.Embedding(1024, 1024), IDS),
        (lambda: nn.Embedding(1021, 1021), IDS),
        (lambda: nn.Conv2d(256, 1024, 2), noise(1, 256, 3, 3)),
    ],
)
@pytest.mark.parametrize("activations", [None, "int8"])
def test_compiled_code_makes_no_float_copy(make, x, activations):
    compiled = torch.compile(quantize_(make().requires_grad_(False), "int4", activations))
    repeated(compiled, x)
    assert torch.stats(compiled).frozen_bytes < 1 << 20
    [graph] = torch.explain(compiled)(x).compiled
    assert graph.runner.arena_bytes < 1 << 20  # A quarter of the weights as floats.


@pytest.mark.parametrize("activations", [None, "int8"])
def test_direct_calls_serve_other_sizes(activations):
    model = nn.Sequential(nn.Embedding(37, 40), nn.Linear(40, 20), nn.ReLU(), nn.Linear(20, 3))
    compiled = torch.compile(quantize_(model, "int4", activations))
    with torch.no_grad():
        for length in range(20, 32):
            assert_same(compiled(torch.arange(length)), model(torch.arange(length)))
    assert torch.stats(compiled).direct_calls >= 4


def test_each_group_of_activations_has_255_levels():
    layer, twin = with_twin(lambda: nn.Linear(64, 8), "int8", "int8")
    x = noise(3, 2, 32) * torch.tensor([[1.0], [100.0]])
    steps = x.abs().amax(-1, keepdim=True) / 127
    expected = twin(((x / steps).round() * steps).flatten(1))
    torch.testing.assert_close(layer(x.flatten(1)), expected, atol=1e-4, rtol=1e-5)
    assert not torch.allclose(expected, twin(x.flatten(1)), atol=1e-2)


@pytest.mark.parametrize("name", ["linear", "odd linear", "conv2d", "first conv", "attention"])
@pytest.mark.parametrize("activations", [None, "int8"])
@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile], ids=["eager", "compiled"])
def test_gradients_reach_the_input_and_the_bias(name, activations, wrap):
    make, x = LAYERS[name]
    model, twin = with_twin(make, "int4", activations)
    inputs = [x.clone().requires_grad_() for _ in range(2)]
    for each, input in zip((wrap(model), twin), inputs):
        result = each(input)
        result.backward(noise(*result.shape))
    torch.testing.assert_close(inputs[0].grad, inputs[1].grad)
    for path, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.grad, twin.get_parameter(path).grad)


@pytest.mark.parametrize("name", ["linear", "embedding", "conv2d", "padded by hand"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_other_dtypes(name, dtype):
    make, x = LAYERS[name]
    model, twin = with_twin(lambda: make().to(dtype), "int8", "int8")
    x = x.to(dtype) if x.is_floating_point() else x
    assert model.weight.dtype is dtype
    torch.testing.assert_close(model(x), twin(x), atol=0.03, rtol=0)


@pytest.mark.parametrize("name", ["linear", "embedding", "conv2d"])
def test_autocast(name):
    make, x = LAYERS[name]
    model, twin = with_twin(make, "int8")
    with torch.autocast("cpu", torch.float16):
        torch.testing.assert_close(model(x), twin(x), atol=0.01, rtol=0)


@pytest.mark.parametrize("name", ["linear", "embedding", "conv2d"])
@pytest.mark.parametrize("activations", [None, "int8"])
def test_vmap(name, activations):
    make, x = LAYERS[name]
    model, _ = with_twin(make, "int4", activations)
    torch.testing.assert_close(torch.vmap(model)(x), model(x))


@pytest.mark.parametrize(
    ("name", "x", "error", "message"),
    [
        ("odd linear", noise(2, 38), RuntimeError, "expected 37 features"),
        ("linear", noise(2, 64).double(), RuntimeError, "same dtype"),
        ("conv2d", noise(1, 16, 7, 7), RuntimeError, "expected 32 channels"),
        ("conv2d", noise(32, 7), RuntimeError, "conv2d"),
        ("conv3d", noise(1, 8, 1, 4, 4), RuntimeError, "(?i)kernel"),
        ("embedding", torch.tensor([37]), IndexError, "index 37"),  # Its panel has such a row.
        ("embedding", torch.tensor([-1]), IndexError, "index -1"),
        ("embedding", noise(2), RuntimeError, "embedding"),
    ],
)
@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile], ids=["eager", "compiled"])
def test_bad_inputs(name, x, error, message, wrap):
    model = wrap(quantize_(LAYERS[name][0](), "int4", "int8"))
    repeated(model, torch.tensor([1]) if name == "embedding" else LAYERS[name][1])
    with pytest.raises(error, match=message):
        model(x)


def test_the_padding_row_stays_zero():
    assert not quantize_(nn.Embedding(9, 40, padding_idx=5), "int4")(torch.tensor(5)).any()


def test_hooks_and_attributes_stay():
    layer, seen = nn.Linear(8, 2).eval(), []
    layer.register_forward_hook(lambda module, args, result: seen.append(module))
    layer.note = "kept"
    quantize_(layer)(noise(8))
    assert seen == [layer] and layer.note == "kept"
    assert not any(each.training for each in layer.modules())


def test_repr():
    model = nn.Sequential(Scaled(9, 64), nn.Linear(64, 2), nn.Conv1d(3, 4, 5))
    assert repr(quantize_(model, "int4", "int8")).splitlines()[1:-1] == [
        "  (0): QuantizedScaled(9, 64, weights=int4, group_size=32)",
        "  (1): QuantizedLinear(in_features=64, out_features=2, bias=True, weights=int4, "
        "activations=int8, group_size=32)",
        "  (2): QuantizedConv1d(3, 4, kernel_size=(5,), stride=(1,), weights=int4, group_size=16)",
    ]


WRITES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "item": lambda layer: layer.weight.__setitem__(0, 1.0),
    "view": lambda layer: layer.weight.t()[1].zero_(),
    "through data": lambda layer: layer.weight.data.add_(1),
    "data": lambda layer: setattr(layer.weight, "data", noise(4, 8)),
    "set_": lambda layer: layer.weight.set_(noise(4, 8)),
    "out": lambda layer: torch.neg(noise(4, 8), out=layer.weight),
    "reset": lambda layer: layer.reset_parameters(),
    "parameter": lambda layer: setattr(layer, "weight", nn.Parameter(noise(4, 8))),
    "tensor": lambda layer: setattr(layer, "weight", noise(4, 8)),
    "checkpoint": lambda layer: layer.load_state_dict({"weight": noise(4, 8)}, strict=False),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile], ids=["eager", "compiled"])
def test_writing_to_the_weight_is_refused(write, wrap):
    with pytest.raises(RuntimeError, match="quantized layer's weight"):
        wrap(WRITES[write])(quantize_(nn.Linear(8, 4)))


def test_other_ways_to_change_the_weight_are_refused():
    layer = quantize_(nn.Linear(8, 4))
    with pytest.raises(ValueError, match="read-only"):
        layer.weight.numpy()[0] = 1
    with pytest.raises(TypeError, match="`weight` is computed"):
        torch.func.functional_call(layer, {"weight": noise(4, 8)}, noise(8))
    assert layer.weight.clone().fill_(1).sum() == 32


def test_the_weight_is_computed_only_for_its_values():
    layer = quantize_(nn.Conv2d(8, 4, (3, 2)))
    with mock.patch.object(packed, "unpacked", wraps=packed.unpacked) as unpack:
        weight = layer.weight
        assert (weight.shape, weight.dtype, weight.device.type) == (
            (4, 8, 3, 2),
            torch.float,
            "cpu",
        )
        assert not unpack.called
        assert_same(torch.compile(lambda x: x + 0)(weight), weight + 0)
        assert unpack.call_count == 1


def test_a_weight_that_was_read_keeps_its_values():
    layer, other = (quantize_(nn.Linear(8, 4)) for _ in range(2))
    expected, weight = layer.weight.clone(), layer.weight
    layer.load_state_dict(other.state_dict())
    assert torch.equal(weight, expected) and torch.equal(layer.weight, other.weight)
