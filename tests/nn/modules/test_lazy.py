"""Layers that learn their shapes from their first input."""

import copy
import inspect
import pickle

import pytest

import stridewise
from stridewise import nn
from stridewise.nn.parameter import is_lazy
from stridewise.testing import assert_close
from tests.compiled import assert_steps_agree, noise
from tests.nn.oracle import assert_agree, copy_state, torch, values

LAYERS = [("Linear", (3,), (2, 5, 4)), ("Linear", (3, False), (4,)), ("Conv1d", (2, 2), (3, 4))]
for rank in (1, 2, 3):
    shape = (2, 4, *[3] * rank)
    LAYERS += [
        (f"Conv{rank}d", (6, 2, 1, 1, 1, 2), shape),
        (f"ConvTranspose{rank}d", (6, 2, 2, 0, 1, 2), shape),
        (f"BatchNorm{rank}d", (1e-3, 0.2, rank != 2), shape),
        (f"InstanceNorm{rank}d", (1e-3, 0.2, True, rank != 2), shape),
    ]


@pytest.mark.parametrize(("name", "args", "shape"), LAYERS)
def test_as_in_pytorch(name, args, shape):
    kinds = [getattr(lib.nn, f"Lazy{name}") for lib in (stridewise, torch)]
    assert_agree(*[list(inspect.signature(kind).parameters) for kind in kinds])
    ours, theirs = (kind(*args).double() for kind in kinds)
    loaded, x, y = copy.deepcopy(ours), values(stridewise, *shape), values(torch, *shape)
    assert (repr(ours), list(ours.state_dict())) == (repr(theirs), list(theirs.state_dict()))
    assert ours(x).shape == theirs(y).shape
    assert (type(ours), repr(ours)) == (getattr(nn, name), repr(theirs))
    copy_state(theirs, loaded)
    assert_agree(loaded(x), theirs(y))
    assert repr(loaded) == repr(ours)


def test_values_are_those_of_the_ordinary_layer():
    lazy = nn.LazyLinear(3)
    stridewise.manual_seed(0)
    lazy(input=noise(4))
    stridewise.manual_seed(0)
    assert_close(lazy.state_dict(), nn.Linear(4, 3).state_dict())


def test_an_uninitialised_tensor_refuses_to_be_used():
    for tensor in (nn.UninitializedParameter(), nn.UninitializedBuffer()):
        with pytest.raises(RuntimeError, match="no shape"):
            _ = tensor.shape
        for use in (lambda x: x + 1, stridewise.sum, lambda x: x.numel()):
            with pytest.raises(ValueError, match="call the module once"):
                use(tensor)
        tensor.materialize((2, 3), dtype=stridewise.float64)
        assert (tensor.shape, tensor.dtype, is_lazy(tensor)) == ((2, 3), stridewise.float64, False)


def test_copying_saving_and_converting_before_the_first_call():
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()).requires_grad_(False)
    twin = pickle.loads(pickle.dumps(model)).to(stridewise.float64).to_empty(device="cpu")
    twin.load_state_dict(model.state_dict())
    assert twin(noise(2, 4).double()).dtype == twin[1].running_var.dtype == stridewise.float64
    assert not twin[0].weight.requires_grad
    assert model[0].has_uninitialized_params()
    with pytest.raises(RuntimeError, match="uninitialised in the checkpoint"):
        twin.load_state_dict(model.state_dict())


def test_a_loaded_weight_is_kept_and_checked():
    layer = nn.LazyLinear(2)
    layer.load_state_dict({"weight": noise(2, 3)}, strict=False)
    with pytest.raises(RuntimeError, match="needs a weight of shape"):
        layer(noise(4))
    layer(noise(3))
    assert_close(layer.weight.detach(), noise(2, 3))


def test_a_lazy_module_of_ones_own():
    class Scale(nn.modules.lazy.LazyModuleMixin, nn.Module):
        def __init__(self):
            super().__init__()
            self.factor = nn.UninitializedBuffer(persistent=False)

        def initialize_parameters(self, x):
            if x.ndim:
                self.factor.materialize(x.shape)
                self.factor.fill_(2)

        def forward(self, x):
            return x * self.factor

    layer = Scale()
    with pytest.raises(RuntimeError, match="uninitialised"):
        layer(noise())
    assert_close(layer(noise(3)), 2 * noise(3))
    assert not layer.state_dict()


def test_the_first_call_may_be_compiled():
    def prepare():
        layers = (
            nn.LazyConv1d(2, 2),
            nn.Tanh(),
            nn.LazyBatchNorm1d(),
            nn.Flatten(),
            nn.LazyLinear(2),
        )
        model = nn.Sequential(*layers)
        optimizer = stridewise.optim.SGD(model.parameters(), 0.1, 0.5)

        def step(x):
            optimizer.zero_grad()
            model(x).sin().sum().backward()
            optimizer.step()

        return step, lambda step: (step(noise(4, 3, 5)), dict(model.state_dict()))

    assert assert_steps_agree(prepare)


def test_compiling_a_lazy_layer_itself():
    layer, x = nn.LazyLinear(2), noise(3)
    compiled = stridewise.compile(layer)
    for _ in range(5):
        assert_close(compiled(x), compiled.weight @ x + compiled.bias)
    assert type(layer) is nn.Linear
    assert stridewise.stats(compiled).direct_calls
