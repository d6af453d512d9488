import pytest

import stridewise as sw
from stridewise.autograd import gradcheck, gradgradcheck


def square(rule):
    class Square(sw.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return rule(grad, *ctx.saved_tensors)

    return Square.apply


@pytest.fixture(params=[sw.float64, sw.complex128])
def x(request):
    sw.manual_seed(0)
    return sw.randn(2, 2, dtype=request.param).t().requires_grad_()


def test_accepts_right_gradients_and_restores_the_inputs(x):
    def function(a, scale, b):
        return (a * b).exp() * scale, a.abs().argmax(), square(lambda g, x: 2 * g * x.conj())(b)

    inputs, before = (x, 0.5, x[0].detach().clone().requires_grad_().sin()), x.tolist()
    assert gradcheck(function, inputs)
    assert gradgradcheck(function, inputs, gen_non_contig_grad_outputs=True)
    assert x.tolist() == before and x.grad is None


@pytest.mark.parametrize(
    "function",
    [
        square(lambda g, x: g * x.conj()),
        square(lambda g, x: 2 * g * x.conj() + 1e-7),
        square(lambda g, x: 2 * g * x.conj() * (1 + 1e-9 * sw.rand((), dtype=sw.float64))),
        lambda x: x.detach(),
    ],
)
def test_rejects_wrong_gradients(x, function):
    assert not gradcheck(function, x, raise_exception=False)


def test_rejects_a_missing_conjugate():
    z = sw.tensor([1 + 2j], dtype=sw.complex128, requires_grad=True)
    with pytest.raises(RuntimeError, match="Jacobian mismatch for output 0"):
        gradcheck(square(lambda g, x: 2 * g * x), z)


def test_second_order_finds_what_the_first_cannot(x):
    function = square(lambda g, x: 2 * g * x.detach().conj())
    assert gradcheck(function, x)
    assert not gradgradcheck(function, x, raise_exception=False)


def test_needs_a_variable():
    with pytest.raises(ValueError, match="at least one"):
        gradcheck(sw.sin, sw.ones(1))
