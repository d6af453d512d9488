import weakref

import pytest

import stridewise as sw
from stridewise.utils.checkpoint import CheckpointError, checkpoint, checkpoint_sequential


def block(x, weight, scale=1.0):
    return (x @ weight * sw.rand(3) * scale).tanh_().exp()


def call(function, *args, **kwargs):
    return function(*args, **kwargs)


def derivatives(wrap):
    sw.manual_seed(0)
    x, weight = sw.randn(2, 3), sw.randn(3, 3, requires_grad=True)
    y = wrap(lambda x: wrap(block, block(x, weight), weight, scale=0.5).sin(), x)
    (first,) = sw.autograd.grad(y.sum(), weight, create_graph=True)
    (first * first).sum().backward()
    return first.tolist(), weight.grad.tolist(), sw.rand(1).item()


def test_nested_random_blocks_keep_their_derivatives_and_the_stream():
    assert derivatives(checkpoint) == derivatives(call)


def test_activations_are_dropped_and_recomputed_once():
    storages = []

    def function(x):
        hidden = x.exp()
        storages.append(weakref.ref(hidden.untyped_storage()))
        return hidden.sin()

    y = checkpoint(function, sw.ones(3, requires_grad=True), use_reentrant=False)
    assert storages[0]() is None
    y.sum().backward()
    assert [storage() for storage in storages] == [None, None]


def test_a_changed_input_or_computation_is_an_error():
    x, sizes = sw.ones(3, requires_grad=True) + 1, [2, 3]
    with pytest.raises(CheckpointError, match="shape"):
        checkpoint(lambda x: x[: sizes.pop()].exp(), x).sum().backward()
    y = checkpoint(sw.exp, x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("segments", [1, 2, 3])
def test_sequential(segments):
    x = sw.ones(2, requires_grad=True)
    y = checkpoint_sequential([sw.sin, sw.exp, sw.cos, sw.tanh, sw.sin], segments, x)
    expected = x.sin().exp().cos().tanh().sin()
    assert sw.equal(*[sw.autograd.grad(each.sum(), x)[0] for each in (y, expected)])


@pytest.mark.parametrize("layout", [sw.sparse_coo, sw.sparse_csr])
def test_sparse_and_quantized_arguments(layout):
    def layer(a, x, levels):
        return (a @ x * levels.dequantize()).tanh()

    def gradients(wrap):
        a = sw.arange(4.0).view(2, 2).to_sparse(layout=layout).requires_grad_()
        x = sw.tensor([0.1, -0.2], requires_grad=True)
        wrap(layer, a * 2, x, sw.quantize_per_tensor(sw.ones(2), 0.5, 0, sw.qint8)).sum().backward()
        return a.grad.to_dense().tolist(), x.grad.tolist()

    assert gradients(checkpoint) == gradients(call)


def test_a_write_to_a_sparse_argument_is_noticed():
    a = sw.eye(2).to_sparse()
    y = checkpoint(lambda a, x: (a @ x).tanh(), a, sw.ones(2, requires_grad=True))
    a.values().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()
