"""`nn.init` and `nn.utils`."""

import collections
import math

import numpy as np
import pytest

import stridewise
from stridewise import nn
from stridewise.testing import assert_close
from tests.nn.oracle import assert_as_in_pytorch, values

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def seeded():
    stridewise.manual_seed(0)
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("uniform_", {"a": -1, "b": 3}),
        ("normal_", {"mean": 1, "std": 2}),
        ("trunc_normal_", {"std": 0.02}),
        ("trunc_normal_", {"mean": 0.5, "a": 0, "b": 2}),
        ("xavier_uniform_", {"gain": 2}),
        ("xavier_normal_", {}),
        ("kaiming_uniform_", {"a": 2}),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "relu"}),
        ("orthogonal_", {"gain": 3}),
    ],
)
def test_initialisers_have_pytorchs_distribution(name, options):
    ours, theirs = (
        getattr(lib.nn.init, name)(lib.empty(100, 50, 4, requires_grad=True), **options).detach()
        for lib in (stridewise, torch)
    )
    got, expected = (np.quantile(x.numpy(), [0.02, 0.3, 0.5, 0.7, 0.98]) for x in (ours, theirs))
    np.testing.assert_allclose(got, expected, atol=0.08 * float(theirs.std()))


def test_structured_initialisers():
    q = nn.init.orthogonal_(stridewise.empty(3, 7))
    assert_close(q @ q.T, nn.init.eye_(stridewise.empty(3, 3)))
    assert (nn.init.sparse_(stridewise.empty(10, 4), 0.25) == 0).sum(0).tolist() == [3] * 4
    ours, theirs = (lib.nn.init.dirac_(lib.empty(6, 2, 3, 4), 2) for lib in (stridewise, torch))
    assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize("order", [2, 1, math.inf, "inf"])
@pytest.mark.parametrize("limit", [0.5, 100])
def test_clipping_matches_pytorch(order, limit):
    def clip(lib):
        parameters = [lib.zeros(2, requires_grad=True) for _ in range(3)]
        parameters[0].grad, parameters[2].grad = lib.tensor([3.0, -4]), lib.tensor([0.1, 12])
        total = lib.nn.utils.clip_grad_norm_(iter(parameters), limit, order)
        lib.nn.utils.clip_grad_value_(parameters[0], 3.5)
        return [total.item(), *parameters[0].grad.tolist(), *parameters[2].grad.tolist()]

    assert clip(stridewise) == pytest.approx(clip(torch))


def test_clipping_reads_no_values_unless_asked_to():
    parameter = stridewise.zeros(2, device="meta")
    parameter.grad = stridewise.zeros(2, device="meta")
    assert nn.utils.clip_grad_norm_(parameter, 1.0).is_meta
    with pytest.raises(RuntimeError, match="non-finite"):
        nn.utils.get_total_norm(stridewise.tensor([math.nan]), error_if_nonfinite=True)


def test_parameters_round_trip_through_a_vector():
    layer = nn.Linear(2, 2)
    nn.utils.vector_to_parameters(stridewise.arange(6.0), layer.parameters())
    assert layer.bias.tolist() == [4, 5]
    assert nn.utils.parameters_to_vector(layer.parameters()).tolist() == list(range(6))


def test_padding_and_packing_round_trip():
    rnn, sequences = nn.utils.rnn, [stridewise.tensor([1]), stridewise.tensor([2, 3])]
    assert rnn.pad_sequence(sequences, True, 9, "left").tolist() == [[9, 1], [2, 3]]
    assert_close(rnn.unpack_sequence(rnn.pack_sequence(sequences, False)), sequences)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["weight_norm", "spectral_norm"])
@pytest.mark.parametrize(("layer", "name"), [("Linear", "weight"), ("GRU", "weight_hh_l0")])
def test_reparametrized_weights_match_pytorch(kind, layer, name):
    def run(lib, model):
        def loss():
            return model(lib.arange(6.0).view(2, 3))[0].sum()

        (loss() * loss()).backward()
        gradients = [parameter.grad.flatten() for parameter in model.parameters()]
        getattr(lib.nn.utils, f"remove_{kind}")(model, name)
        return [loss().item(), *lib.cat(gradients).tolist()]

    ours, theirs = (
        getattr(lib.nn.utils, kind)(getattr(lib.nn, layer)(3, 4), name)
        for lib in (stridewise, torch)
    )
    ours.load_state_dict({k: stridewise.tensor(v.numpy()) for k, v in theirs.state_dict().items()})
    assert run(stridewise, ours) == pytest.approx(run(torch, theirs), abs=1e-4)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", ["Linear", "Conv1d", "ConvTranspose1d"])
def test_fusing_a_batch_norm(kind, bias):
    is_linear = kind == "Linear"
    layer = getattr(nn, kind)(*(3, 4) if is_linear else (3, 4, 2), bias=bias)
    norm, x = nn.BatchNorm1d(4), stridewise.randn(5, 3, 3)
    x = x[0] if is_linear else x
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    norm(layer(x))
    fuse = nn.utils.fuse_linear_bn_eval if is_linear else nn.utils.fuse_conv_bn_eval
    with pytest.raises(AssertionError, match="evaluation"):
        fuse(layer, norm)
    options = {"transpose": True} if "Transpose" in kind else {}
    assert_close(fuse(layer.eval(), norm.eval(), **options)(x), norm(layer(x)))


def test_skipping_initialisation(monkeypatch):
    devices = []
    monkeypatch.setattr(nn.init, "uniform_", lambda x, *bounds: devices.append(x.device.type))
    layer = nn.utils.skip_init(nn.Linear, 3, 2)
    assert (layer.weight.device.type, layer.weight.shape) == ("cpu", (2, 3))
    assert devices == ["meta", "meta"]
    with pytest.raises(RuntimeError, match="device"):
        nn.utils.skip_init(nn.ReLU)


def test_converting_the_layout_of_filters():
    def scenario(lib):
        model = lib.nn.ModuleList([lib.nn.Conv2d(3, 4, 2), lib.nn.ConvTranspose3d(3, 4, 2)])
        lib.nn.utils.convert_conv2d_weight_memory_format(model, lib.channels_last)
        first = [layer.weight.stride() for layer in model]
        lib.nn.utils.convert_conv3d_weight_memory_format(model, lib.channels_last_3d)
        return first, [layer.weight.stride() for layer in model]

    assert_as_in_pytorch(scenario)


def test_the_older_functional_call():
    layer, x = nn.Linear(2, 2, bias=False), stridewise.randn(2)
    with pytest.warns(FutureWarning):
        assert_close(nn.utils.stateless.functional_call(layer, {"weight": stridewise.eye(2)}, x), x)


def test_handles_for_hooks_of_ones_own():
    hooks, flags = {}, {}
    with stridewise.utils.hooks.RemovableHandle(hooks, extra_dict=flags) as handle:
        hooks[handle.id], flags[handle.id] = print, True
    assert hooks == flags == {}
    assert isinstance(nn.ReLU().register_forward_hook(print), type(handle))


@pytest.mark.parametrize("backend", ["MATH", "FLASH_ATTENTION"])
def test_choosing_a_kernel_for_attention(backend):
    def scenario(lib):
        x = values(lib, 2, 20, 3, 4).transpose(1, 2)
        with lib.nn.attention.sdpa_kernel(getattr(lib.nn.attention.SDPBackend, backend)):
            inside = lib.nn.functional.scaled_dot_product_attention(x, x, x)
        return (
            inside,
            inside.stride(),
            lib.nn.functional.scaled_dot_product_attention(x, x, x).stride(),
        )

    assert_as_in_pytorch(scenario)


def test_a_packed_sequence_finds_the_way_back_from_its_sorted_indices():
    def scenario(lib):
        rnn = lib.nn.utils.rnn
        packed = rnn.pack_sequence([values(lib, n, 2, seed=n) for n in (1, 3, 2)], False)
        rebuilt = rnn.PackedSequence(*packed[:3])
        return rebuilt, rnn.pad_packed_sequence(rebuilt)

    assert_as_in_pytorch(scenario)


def test_stripping_a_prefix_keeps_the_versions_with_their_modules():
    def scenario(lib):
        state = lib.nn.DataParallel(lib.nn.Sequential(lib.nn.BatchNorm1d(1))).state_dict()
        lib.nn.modules.utils.consume_prefix_in_state_dict_if_present(state, "module.")
        return state, state._metadata

    assert_as_in_pytorch(scenario)


def test_gradients_that_are_views_can_be_zeroed():
    def scenario(lib):
        layer, flat = lib.nn.Linear(2, 1), lib.ones(3)
        layer.weight.grad, layer.bias.grad = flat[:2].view(1, 2), flat[2:]
        layer.zero_grad(set_to_none=False)
        return flat

    assert_as_in_pytorch(scenario)


def test_a_parameter_dict_sorts_any_mapping_but_an_ordered_one():
    def scenario(lib):
        given = {"b": lib.ones(1), "a": lib.ones(1)}
        kinds = collections.OrderedDict, collections.UserDict, lib.nn.ParameterDict
        return [list(lib.nn.ParameterDict(kind(given.items()))) for kind in kinds]

    assert_as_in_pytorch(scenario)


def test_a_sequential_is_repeated_in_place():
    def scenario(lib):
        model = alias = lib.nn.Sequential(lib.nn.ReLU(), lib.nn.Tanh())
        model *= 3
        return repr(alias)

    assert_as_in_pytorch(scenario)


def test_shuffling_channels_keeps_their_layout():
    def scenario(lib):
        images = values(lib, 2, 4, 3, 3).contiguous(memory_format=lib.channels_last)
        shuffled = lib.nn.ChannelShuffle(2)(images)
        return shuffled, shuffled.stride()

    assert_as_in_pytorch(scenario)
