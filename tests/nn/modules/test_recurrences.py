"""Eager mode runs a gated layer's steps as one kernel, with derivatives of its own."""

import numpy as np
import pytest

import stridewise

torch = pytest.importorskip("torch")

OPTIONS = [{}, {"bidirectional": True, "num_layers": 2}, {"bias": False, "batch_first": True}]


def results(library, kind, options, shape):
    """The outputs, their gradients, and the gradients of those."""
    random = np.random.default_rng(0)
    layer = getattr(library.nn, kind)(3, 4, **options).double()
    with library.no_grad():
        for each in layer.parameters():
            each.copy_(library.tensor(random.normal(size=each.shape)))
    x = library.tensor(random.normal(size=shape), requires_grad=True)
    _, state = layer(x)
    output, state = layer(x, state)
    outputs = [output.mul_(2), *(state if kind == "LSTM" else [state])]
    loss, leaves = sum(each.sin().sum() for each in outputs), [x, *layer.parameters()]
    plain = library.autograd.grad(loss, leaves, retain_graph=True)
    first = library.autograd.grad(loss, leaves, create_graph=True)
    second = library.autograd.grad(sum(each.square().sum() for each in first), leaves)
    return [each.detach().numpy() for each in (*outputs, *plain, *first, *second)]


@pytest.mark.parametrize("shape", [(6, 5, 3), (6, 3)])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_two_derivatives_are_pytorchs(kind, options, shape):
    ours, theirs = (results(each, kind, options, shape) for each in (stridewise, torch))
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_the_operations_do_not_grow_with_the_steps(kind):
    layer = getattr(stridewise.nn, kind)(3, 4)

    def operations(steps):
        with stridewise.profiler.profile() as profile:
            layer(stridewise.ones(steps, 2, 3))[0].sum().backward()
        layer.zero_grad()
        return sum(each.count for each in profile.key_averages())

    assert operations(50) == operations(5)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_batch_of_gradients(kind):
    layer, x = getattr(stridewise.nn, kind)(3, 4), stridewise.randn(5, 2, 3, requires_grad=True)
    output, seeds = layer(x)[0], stridewise.randn(3, 5, 2, 4)
    singly = [stridewise.autograd.grad(output, x, each, retain_graph=True)[0] for each in seeds]
    (batched,) = stridewise.autograd.grad(output, x, seeds, is_grads_batched=True)
    stridewise.testing.assert_close(batched, stridewise.stack(singly))


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_layer_whose_products_are_generated(kind):
    layer, x = getattr(stridewise.nn, kind)(8, 130), stridewise.randn(5, 17, 8, requires_grad=True)

    def output_and_gradients():
        output = layer(x)[0]
        return output, *stridewise.autograd.grad(output.sin().sum(), [x, *layer.parameters()])

    with stridewise.use_generated_kernels(False):
        expected = output_and_gradients()
    stridewise.testing.assert_close(output_and_gradients(), expected, rtol=1e-4, atol=1e-4)
