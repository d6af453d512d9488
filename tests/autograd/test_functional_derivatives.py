import numpy as np
import pytest

import stridewise as sw
from stridewise.autograd import functional

torch = pytest.importorskip("torch")


def vector_valued(a, b):
    return (a.sin() @ b).exp(), a.sum(0) * 2, b.detach()


def scalar_valued(a, b):
    return (a @ b).sin().sum() * b[0]


def assert_same(ours, theirs):
    if isinstance(theirs, tuple):
        assert type(ours) is tuple
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours.tolist(), theirs.tolist(), atol=1e-12)


def tensors(lib, *shapes):
    arrays = [np.random.default_rng(len(shapes)).normal(size=shape) for shape in shapes]
    return tuple(lib.tensor(array, requires_grad=True) for array in arrays)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    ("name", "function", "shapes"),
    [
        ("vjp", vector_valued, [(2,), (3,), (3,)]),
        ("jvp", vector_valued, [(2, 3), (3,)]),
        ("vhp", scalar_valued, [(2, 3), (3,)]),
        ("hvp", scalar_valued, [(2, 3), (3,)]),
        ("hvp", lambda a, b: a.sum(), [(2, 3), (3,)]),
        ("jacobian", vector_valued, []),
        ("hessian", scalar_valued, []),
        ("hessian", lambda a, b: (a * a).sum(), []),
    ],
)
def test_matches_pytorch(name, function, shapes, create_graph):
    def run(lib):
        inputs, vectors = tensors(lib, (2, 3), (3,)), [tensors(lib, *shapes)] * bool(shapes)
        derive = getattr(lib.autograd.functional, name)
        with lib.no_grad():
            return derive(function, inputs, *vectors, create_graph=create_graph)

    assert_same(run(sw), run(torch))


def test_results_are_differentiable_only_on_request():
    x = sw.tensor([2.0], requires_grad=True)
    assert not any(each.requires_grad for each in functional.jvp(lambda x: x**4, x))
    functional.hessian(lambda x: x**4, x, create_graph=True).sum().backward()
    assert x.grad.item() == 48


def test_refuses_what_makes_no_sense():
    x = sw.ones(2)
    with pytest.raises(RuntimeError, match="strict"):
        functional.jacobian(lambda a, b: a, (x, x), strict=True)
    with pytest.raises(RuntimeError, match="invalid size"):
        functional.vjp(sw.sin, x, sw.ones(3))
    with pytest.raises(RuntimeError, match="single element"):
        functional.hessian(sw.sin, x)
    with pytest.raises(TypeError, match="tuple of Tensors"):
        functional.jacobian(sw.sin, [x])
