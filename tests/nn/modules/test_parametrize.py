"""`nn.utils.parametrize` and `parametrizations`."""

import copy
import pickle

import pytest

import stridewise
from stridewise import nn
from stridewise.nn.utils import parametrizations, parametrize
from stridewise.testing import assert_close
from tests.compiled import assert_steps_agree, noise
from tests.nn.oracle import assert_agree, copy_state, seeded, torch, values  # noqa: F401


class Doubled(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return 2 * x

    def right_inverse(self, x):
        return x / 2


class Symmetric(nn.Module):
    def forward(self, x):
        return x.triu() + x.triu(1).mT


class RankOne(nn.Module):
    def forward(self, column, row):
        return column[:, None] * row

    def right_inverse(self, x):
        return x[:, 0].clone(), x[0] / x[0, 0]


LAYERS = {
    "square": lambda lib: (lib.nn.Linear(4, 4), (2, 4)),
    "tall": lambda lib: (lib.nn.Linear(3, 5), (2, 3)),
    "wide": lambda lib: (lib.nn.Linear(5, 3), (2, 5)),
    "conv": lambda lib: (lib.nn.Conv1d(3, 4, 2), (2, 3, 5)),
    "transposed": lambda lib: (lib.nn.ConvTranspose1d(3, 4, 2), (2, 3, 5)),
}
MAPS = [None, "matrix_exp", "cayley", "householder"]


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[("weight_norm", {"dim": dim}) for dim in (0, 1, None)],
        ("spectral_norm", {"n_power_iterations": 2}),
        ("spectral_norm", {"name": "bias", "dim": 0}),
        *[
            ("orthogonal", {"orthogonal_map": each, "use_trivialization": use})
            for each in MAPS
            for use in (True, False)
        ],
    ],
)
def test_training_as_in_pytorch(kind, name, options):
    def build(lib):
        layer, shape = LAYERS[kind](lib)
        getattr(lib.nn.utils.parametrizations, name)(layer.double(), **options)
        return layer, values(lib, *shape)

    (ours, x), (theirs, y) = build(stridewise), build(torch)
    assert repr(ours) == repr(theirs)
    copy_state(theirs, ours)
    for lib, layer, input in ((stridewise, ours, x), (torch, theirs, y)):
        optimizer = lib.optim.SGD(layer.parameters(), 0.05)
        for _ in range(2):
            layer(input).sin().sum().backward()
            optimizer.step()
    assert_agree(ours.state_dict(), theirs.state_dict())
    assert_agree(ours.eval()(x), theirs.eval()(y))


@pytest.mark.parametrize("kind", ["square", "tall", "wide", "conv"])
@pytest.mark.parametrize("use_trivialization", [True, False])
def test_assigning_an_orthogonal_weight(kind, use_trivialization):
    def scenario(lib):
        layer = LAYERS[kind](lib)[0].double()
        lib.nn.utils.parametrizations.orthogonal(
            layer, "weight", "householder", use_trivialization=use_trivialization
        )
        layer.weight = values(lib, *layer.weight.shape)
        first = layer.weight.detach().clone()
        layer.weight = lib.eye(*first.shape[-2:]).expand_as(first).double()
        return first, layer.weight

    assert_agree(scenario(stridewise), scenario(torch))


def test_weight_norm_loads_the_older_keys():
    old = nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 2)))
    new = nn.Sequential(parametrizations.weight_norm(nn.Linear(3, 2)))
    new.load_state_dict(old.state_dict())
    assert_close(new(noise(3)), old(noise(3)))


def test_chaining_assigning_and_removing():
    layer = nn.Linear(3, 3)
    weight, before = layer.weight, layer.weight.detach().clone()
    parametrize.register_parametrization(layer, "weight", Doubled())
    assert layer.parametrizations.weight.original is weight
    assert_close(layer.weight, before)
    layer.weight = stridewise.ones(3, 3)
    assert weight.tolist() == [[0.5] * 3] * 3
    parametrize.register_parametrization(layer, "weight", Symmetric())
    parametrize.register_parametrization(layer, "bias", Doubled())
    with pytest.raises(RuntimeError, match="no right_inverse"):
        layer.weight = before
    assert parametrize.type_before_parametrizations(layer) is nn.Linear
    parametrize.remove_parametrizations(layer, "weight")
    assert layer.weight is weight
    assert weight.tolist() == [[1.0] * 3] * 3
    half = layer.bias.detach() / 2
    parametrize.remove_parametrizations(layer, "bias", leave_parametrized=False)
    assert_close(layer.bias, half)
    assert type(layer) is nn.Linear
    assert list(layer.state_dict()) == ["weight", "bias"]


def test_several_originals_and_buffers():
    layer = nn.Linear(3, 2)
    layer.register_buffer("scale", stridewise.ones(2))
    parametrize.register_parametrization(layer, "weight", RankOne())
    parametrize.register_parametrization(layer, "scale", Doubled())
    assert [name for name, _ in layer.named_buffers()] == ["parametrizations.scale.original"]
    layer.weight = stridewise.tensor([[1.0, 2, 3], [2, 4, 6]])
    assert layer.parametrizations.weight.original1.tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="several tensors"):
        parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)
    parametrize.remove_parametrizations(layer, "weight")
    assert isinstance(layer.weight, nn.Parameter)


def test_a_refused_parametrization_leaves_the_module_alone():
    layer = nn.Linear(3, 2)
    with pytest.raises(ValueError, match="shape"):
        parametrize.register_parametrization(layer, "weight", nn.Flatten(0))
    with pytest.raises(ValueError, match="no parameter"):
        parametrize.register_parametrization(layer, "other", Doubled())
    assert type(layer) is nn.Linear
    parametrize.register_parametrization(layer, "weight", nn.Flatten(0), unsafe=True)
    assert layer.weight.shape == (6,)


def test_caching():
    layer, doubled = nn.Linear(2, 2), Doubled()
    parametrize.register_parametrization(layer, "weight", doubled, unsafe=True)
    with parametrize.cached():
        with parametrize.cached():
            first = layer.weight
        assert layer.weight is first
    assert layer.weight is not first
    assert doubled.calls == 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_independent(duplicate):
    layer = parametrizations.weight_norm(nn.Linear(3, 2))
    twin, expected = duplicate(layer), layer(noise(3))
    assert_close(twin(noise(3)), expected)
    parametrize.remove_parametrizations(twin, "weight")
    nn.init.zeros_(twin.weight)
    assert_close(layer(noise(3)), expected)


def test_transferring():
    source, target = nn.Linear(3, 3), nn.Linear(3, 3)
    parametrize.register_parametrization(source, "weight", RankOne())
    parametrize.register_parametrization(source, "bias", Doubled())
    parametrize.transfer_parametrizations_and_params(source, target)
    assert {*map(id, source.parameters())} == {*map(id, target.parameters())}
    assert_close(target(noise(3)), source(noise(3)))


@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm", "orthogonal"])
def test_a_compiled_step(name):
    def prepare():
        stridewise.manual_seed(0)
        layer = getattr(parametrizations, name)(nn.Linear(3, 4))
        optimizer = stridewise.optim.SGD(layer.parameters(), 0.1)

        def step(x):
            optimizer.zero_grad()
            layer(x).sin().sum().backward()
            optimizer.step()

        return step, lambda step: (step(noise(2, 3)), dict(layer.state_dict()))

    direct_calls = assert_steps_agree(prepare)
    assert direct_calls or name == "orthogonal"  # Its solver reads values.


@pytest.mark.parametrize("through_the_wrapper", [False, True])
def test_a_compiled_module_notices_a_parametrization(through_the_wrapper):
    layer, x = nn.Linear(3, 3, bias=False), noise(3)
    compiled = stridewise.compile(layer)
    target = compiled if through_the_wrapper else layer
    plain = [compiled(x) for _ in range(4)][-1]
    parametrize.register_parametrization(target, "weight", nn.Tanh())
    for _ in range(4):
        assert_close(compiled(x), layer.parametrizations.weight.original.tanh() @ x)
    with parametrize.cached():
        assert_close(compiled(x), layer.weight @ x)
    parametrize.remove_parametrizations(target, "weight", leave_parametrized=False)
    assert_close(compiled(x), plain)


@pytest.mark.parametrize(("kind", "name"), [("LSTM", "weight_hh_l0"), ("GRUCell", "weight_hh")])
def test_a_recurrent_weight(kind, name):
    ours, theirs = (
        lib.nn.utils.parametrizations.orthogonal(getattr(lib.nn, kind)(3, 2).double(), name)
        for lib in (stridewise, torch)
    )
    copy_state(theirs, ours)
    for lib, layer in ((stridewise, ours), (torch, theirs)):
        setattr(layer, name, values(lib, *getattr(layer, name).shape))
    assert_agree(ours(values(stridewise, 4, 3)), theirs(values(torch, 4, 3)))


def test_an_entry_of_a_parameter_list():
    entries = nn.ParameterList([noise(2), noise(3)])
    parametrize.register_parametrization(entries, "0", nn.Tanh())
    assert_close(list(entries), [noise(2).tanh(), noise(3)])
    parametrize.remove_parametrizations(entries, "0", leave_parametrized=False)
    assert_close(list(entries), [noise(2), noise(3)])
