"""Transforms inside and around `compile`, and the direct tier's guards on them."""

import functools
import random

import pytest

import stridewise as torch
import stridewise.nn.functional as F
from stridewise import nn
from stridewise.func import (
    functional_call,
    grad,
    hessian,
    jacrev,
    jvp,
    stack_module_state,
    vjp,
    vmap,
)
from stridewise.testing import assert_close
from tests.compiled import assert_same, noise, repeated

x, xs = noise(3), noise(4, 3, seed=1)


def energy(x):
    return (x.sin() * x.softmax(0)).sum()


def per_sample_gradients():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))

    def loss(params, x, label):
        return F.cross_entropy(functional_call(model, params, (x[None],)), label[None])

    return model, vmap(grad(loss), (None, 0, 0))


def is_direct(compiled, *args):
    repeated(compiled, *args)
    before = torch.stats(compiled).direct_calls
    compiled(*args)
    return torch.stats(compiled).direct_calls > before


def test_per_sample_gradients_run_directly():
    model, function = per_sample_gradients()
    compiled, labels = torch.compile(function, fullgraph=True), torch.tensor([0, 1, 1, 0])
    params = {name: each.detach() for name, each in model.named_parameters()}
    assert is_direct(compiled, params, xs, labels)
    other = {name: each * 2 for name, each in params.items()}
    assert_same(compiled(other, xs + 1, 1 - labels), function(other, xs + 1, 1 - labels))
    with pytest.raises(IndexError):
        compiled(params, xs, labels + 1)
    model[1] = nn.Sigmoid()
    assert_same(compiled(params, xs, labels), function(params, xs, labels))


def test_a_direct_call_of_a_transform_can_be_differentiated():
    function = vmap(grad(energy))
    compiled, batch = torch.compile(function), xs.clone().requires_grad_()
    assert is_direct(compiled, batch)
    gradients = [torch.autograd.grad(f(batch).square().sum(), batch) for f in (compiled, function)]
    assert_close(*gradients)


def test_guards_reach_through_transforms_that_the_function_makes():
    settings = {"scale": 2.0}

    def scaled(x):
        return energy(x * settings["scale"])

    def function(xs):
        return torch.vmap(torch.func.hessian(scaled))(xs), jvp(scaled, (xs[0],), (xs[1],))

    compiled = torch.compile(function, fullgraph=True)
    assert is_direct(compiled, xs)
    settings["scale"] = 3.0
    assert_same(compiled(xs), function(xs))


def test_guards_cover_what_a_transform_was_made_from():
    in_dims = ([0, 0],)
    function = vmap(lambda pair: pair[0] - pair[1], in_dims)
    compiled, pair = torch.compile(function), [xs[:3], xs[1:] * 2]
    assert is_direct(compiled, pair)
    in_dims[0][1] = 1
    assert_same(compiled(pair), function(pair))


def test_a_library_function_under_a_transform_is_not_taken_on_trust():
    choose = functools.partial(random.Random(0).choice)
    compiled = torch.compile(vmap(choose))
    assert len({compiled([xs, -xs])[0, 0].item() for _ in range(16)}) == 2


def test_a_compiled_pull_back_still_notices_a_write_to_its_primal():
    point = x.clone()
    compiled = torch.compile(vjp(torch.sin, point)[1])
    assert_close(repeated(compiled, x)[-1], (x * x.cos(),))
    point.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        compiled(x)


def test_an_ensemble_runs_directly_on_a_model_without_memory():
    models = [nn.Linear(3, 2) for _ in range(3)]
    state, skeleton = stack_module_state(models), nn.Linear(3, 2, device="meta")
    compiled = torch.compile(
        vmap(lambda state, xs: functional_call(skeleton, state, xs), (0, None))
    )
    assert is_direct(compiled, state, xs)
    assert_close(compiled(state, xs), torch.stack([model(xs) for model in models]))


def test_a_compiled_transform_takes_batches_of_any_size():
    model, function = per_sample_gradients()
    compiled, params = torch.compile(function), dict(model.named_parameters())
    for size in (2, 3, 5, 9, 1, 0):
        batch = noise(size, 3), torch.arange(size) % 2
        with torch.no_grad():
            assert_close(compiled(params, *batch), function(params, *batch))


def test_random_numbers_move_on_in_direct_calls():
    function = vmap(lambda x: x + torch.rand(3), randomness="different")
    compiled = torch.compile(function)
    assert is_direct(compiled, xs)
    results = []
    for each in (compiled, function):
        torch.manual_seed(0)
        results.append(repeated(each, xs))
    assert_same(*results)


@pytest.mark.parametrize(
    "transform",
    [grad, jacrev, hessian, lambda f: lambda x: vmap(grad(f))(xs * x)],
    ids=["grad", "jacrev", "hessian", "vmap-grad"],
)
def test_transforms_go_around_a_function_that_has_run_directly(transform):
    compiled = torch.compile(energy, fullgraph=True)
    assert is_direct(compiled, x)
    before = torch.stats(compiled)
    for result in repeated(transform(compiled), x):
        assert_close(result, transform(energy)(x))
    after = torch.stats(compiled)
    assert after.direct_calls == before.direct_calls
    assert after.graphs_compiled > before.graphs_compiled


def test_a_direct_entry_is_not_used_under_a_level_even_for_plain_arguments():
    compiled = torch.compile(lambda x: x + torch.rand(3))
    assert is_direct(compiled, x)
    drawn = vmap(lambda _: compiled(x), randomness="different")(xs)
    assert not drawn[0].equal(drawn[1])


def test_a_tensor_that_outlived_grad_misses_the_guards():
    kept, compiled = [], torch.compile(torch.exp)
    grad(lambda x: kept.append((x * 2).detach()) or x.sum())(x)
    assert is_direct(compiled, x)
    assert_close(compiled(kept[0]), (x * 2).exp())


def test_a_graph_break_inside_a_transform():
    def function(x):
        y = x.softmax(0)
        return (y * y.max().item()).square().sum()

    assert_close(torch.compile(jacrev(grad(function)))(x), jacrev(grad(function))(x))


def test_vmap_of_the_backward_pass_of_a_compiled_call():
    point, basis = x.clone().requires_grad_(), torch.eye(3)
    function = lambda x: (x.exp() * x).tanh().cumsum(0)  # noqa: E731
    for y in repeated(torch.compile(function), point):
        (rows,) = torch.autograd.grad(y, point, basis, is_grads_batched=True)
        assert_close(rows, jacrev(function)(x))


def test_a_compiled_module_trains_under_vmap():
    model, _ = per_sample_gradients()
    gradients = [
        torch.autograd.grad(vmap(each)(xs).square().sum(), list(model.parameters()))
        for each in (torch.compile(model), model)
    ]
    assert_close(*gradients)
