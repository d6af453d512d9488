"""Programs that look behind a compiled call: at its autograd nodes, its effects and its wrapper."""

import functools
import warnings

import pytest

import stridewise as torch
from stridewise import nn, optim
from tests.compiled import as_in_eager, whole


def weights():
    return nn.Parameter(torch.tensor([1.0, 2.0, 3.0])), nn.Parameter(torch.tensor([0.5, -1.0, 2.0]))


# A store that undoes an effect.


def steps(compile, after):
    weight, _ = weights()
    optimizer = optim.Adam([weight], lr=0.1)
    weight.grad = torch.ones(3)
    optimizer.step()

    @compile
    def step(x):
        weight.grad = x
        after(optimizer, optimizer.state[weight])

    for _ in range(8):
        step(torch.ones(3))
    return weight, optimizer.state[weight]["step"]


@as_in_eager
def test_the_count_of_steps_is_put_back(compile):
    def trial(optimizer, state):
        count = state["step"]
        optimizer.step()
        state["step"] = count

    return steps(compile, trial)


@as_in_eager
def test_the_count_of_steps_is_put_back_by_update(compile):
    def trial(optimizer, state):
        old = dict(state)
        optimizer.step()
        state.update(old)

    return steps(compile, trial)


@as_in_eager
def test_the_count_of_steps_is_taken_down(compile):
    def trial(optimizer, state):
        optimizer.step()
        state["step"] -= 1

    return steps(compile, trial)


# The node that stands for others.


def after_calls(compile, function, look):
    a, b = weights()
    compiled = compile(function)
    return [look(compiled(a, b), a, b) for _ in range(8)], a.grad, b.grad


@as_in_eager
def test_a_hook_on_the_node_of_a_result(compile):
    def look(y, a, b):
        y.grad_fn.register_hook(lambda inputs, _: (inputs[0].clamp(-0.1, 0.1), inputs[1]))
        y.sum().backward()

    return after_calls(compile, lambda a, b: a.tanh() * b, look)


@as_in_eager
def test_an_anomaly_is_blamed_on_its_own_node(compile):
    def look(y, a, b):
        with warnings.catch_warnings(), pytest.raises(RuntimeError) as error:
            warnings.simplefilter("ignore")
            with torch.autograd.set_detect_anomaly(True):
                y.backward()
        return str(error.value)

    return after_calls(compile, lambda a, b: (a * 0).sqrt().sum(), look)


# Aliasing.


@as_in_eager
def test_a_dict_that_becomes_the_attributes_of_a_tensor(compile):
    tensor = torch.ones(3)

    @compile
    def function(table, x):
        table["k"] = x * 2
        return getattr(tensor, "k", x) + 1

    return [function(table, whole(3)) for table in [{}] * 4 + [vars(tensor)]]


# Wrappers.


@as_in_eager
def test_a_method_that_is_compiled_twice(compile):
    class Scale:
        @compile
        @compile
        def double(self, x):
            return x * 2

    return Scale().double(whole(3))


@as_in_eager
def test_a_method_under_a_decorator_that_is_an_object(compile):
    class Masks:
        @compile
        @functools.lru_cache  # noqa: B019
        def ones(self, size=2):
            return torch.ones(size)

    return Masks().ones(3)


@as_in_eager
def test_apply_is_given_the_module_itself(compile):
    def initialize(module):
        if type(module) is nn.Linear:
            nn.init.ones_(module.weight)

    return compile(nn.Linear(3, 2)).apply(initialize).weight


@as_in_eager
def test_a_module_with_slots(compile):
    class Scale(nn.Module):
        __slots__ = ("factor",)

    model = Scale()
    model.factor = 2
    return compile(model).factor
