"""`nn.utils.prune`."""

import importlib

import pytest

import stridewise
from stridewise import nn
from stridewise.nn.utils import prune
from tests.compiled import assert_steps_agree, noise
from tests.nn.oracle import assert_as_in_pytorch, values

METHODS = {
    "identity": lambda lib: (),
    "l1_unstructured": lambda lib: (0.3,),
    "ln_structured": lambda lib: (1, 1, 1),
    "custom_from_mask": lambda lib: (values(lib, 3, 4, 2, seed=5) > -0.7,),
}


def convolution(lib, seed=0):
    layer = lib.nn.Conv1d(4, 3, 2, bias=False)
    layer.weight = lib.nn.Parameter(values(lib, 3, 4, 2, seed=seed))
    return layer, importlib.import_module(f"{lib.__name__}.nn.utils.prune")


@pytest.mark.parametrize("second", METHODS)
@pytest.mark.parametrize("first", METHODS)
def test_pruning_twice_and_removing(first, second):
    def scenario(lib):
        (layer, pruning), seen = convolution(lib), []
        weight = layer.weight
        for name in (first, second):
            getattr(pruning, name)(layer, "weight", *METHODS[name](lib))
            layer(values(lib, 4, 5)).sum().backward()
            seen += [list(layer.state_dict()), layer.weight_mask.clone(), weight.grad.clone()]
        seen += [pruning.is_pruned(layer), len(*layer._forward_pre_hooks.values())]
        pruning.remove(layer, "weight")
        return seen, layer.state_dict(), layer.weight is weight, pruning.is_pruned(layer)

    assert_as_in_pytorch(scenario)


def test_global_pruning():
    def scenario(lib):
        (first, pruning), (second, _) = convolution(lib), convolution(lib, 1)
        pruning.l1_unstructured(first, "weight", 5)
        places, scores = [(first, "weight"), (second, "weight")], values(lib, 3, 4, 2, seed=2)
        pruning.global_unstructured(places, pruning.L1Unstructured, {places[1]: scores}, amount=0.4)
        return first.weight, second.weight, pruning.LnStructured(0.5, 2).prune(scores)

    assert_as_in_pytorch(scenario)


def test_random_pruning_takes_its_share_of_what_is_left():
    stridewise.manual_seed(0)
    layer = prune.random_structured(nn.Linear(10, 6), "weight", 2, dim=0)
    assert sorted(layer.weight_mask.sum(1).tolist()) == [0, 0, 10, 10, 10, 10]
    assert prune.random_unstructured(layer, "weight", 0.25).weight_mask.sum() == 30


@pytest.mark.parametrize("amount", [-1, 1.5, 7])
def test_a_wrong_amount_leaves_the_module_alone(amount):
    layer = nn.Linear(2, 3)
    with pytest.raises(ValueError, match=str(amount)):
        prune.l1_unstructured(layer, "weight", amount)
    assert list(layer.state_dict()) == ["weight", "bias"]


def test_a_compiled_step():
    def prepare():
        layer, _ = convolution(stridewise)
        prune.l1_unstructured(layer, "weight", 0.5)
        optimizer = stridewise.optim.SGD(layer.parameters(), 0.1)

        def step(x):
            optimizer.zero_grad()
            layer(x).sin().sum().backward()
            optimizer.step()

        return step, lambda step: (step(noise(4, 5).double()), layer.weight, layer.weight_orig)

    assert_steps_agree(prepare, calls=4)
