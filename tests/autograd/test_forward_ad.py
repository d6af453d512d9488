"""Dual tensors. Each scenario runs on PyTorch too."""

import numpy as np
import pytest

import stridewise
from stridewise.autograd import forward_ad
from stridewise.autograd.gradcheck import GradcheckError
from tests.compiled import assert_same, leaf, noise, repeated

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


def like_pytorch(scenario):
    def observe(torch):
        rng = np.random.default_rng(0)
        x, t, w = (torch.tensor(rng.normal(size=(3, 3))) for _ in range(3))
        seen = scenario(torch, torch.autograd.forward_ad, x, t, w.requires_grad_())
        return [each.tolist() if isinstance(each, torch.Tensor) else each for each in seen]

    def test():
        pairs = zip(observe(stridewise), observe(pytest.importorskip("torch")), strict=True)
        for at, (got, expected) in enumerate(pairs):
            np.testing.assert_allclose(got, expected, atol=1e-12, err_msg=f"result {at}")

    return test


@like_pytorch
def test_tangents_follow_views_writes_and_detach(torch, fw, x, t, w):
    with fw.dual_level():
        dual = fw.make_dual(x, t)
        table = torch.zeros(2, 3, dtype=x.dtype)
        table[1] = (dual @ w).softmax(0)[:, 1] * dual.detach()[0]
        seen = [*fw.unpack_dual(table.exp_()), fw.unpack_dual(dual).tangent is t]
        seen += [fw.unpack_dual(x * 2).tangent is None, table.requires_grad]
        with torch.no_grad():
            seen += fw.unpack_dual(dual.sin())
    return [*seen, fw.unpack_dual(dual).tangent is None, table + 1]


@like_pytorch
def test_backward_through_a_tangent(torch, fw, x, t, w):
    with fw.dual_level():
        scale = torch.full((3,), 2.0, dtype=x.dtype, requires_grad=True)
        y = (fw.make_dual(x.requires_grad_(), t.requires_grad_()) @ w * scale).tanh()
        tangent = fw.unpack_dual(y).tangent
    (tangent.square().sum() + y.sum()).backward()
    return x.grad, t.grad, w.grad, scale.grad, scale.requires_grad_().is_leaf


@like_pytorch
def test_tangents_through_a_backward_pass(torch, fw, x, t, w):
    with fw.dual_level():
        dual = fw.make_dual(x.requires_grad_(), t)
        loss = (dual @ w).sin()[1:].square().sum()
        by_dual, by_w = torch.autograd.grad(loss, (dual, w), retain_graph=True)
        loss.backward()
        return *fw.unpack_dual(by_dual), *fw.unpack_dual(by_w), x.grad, w.grad


@like_pytorch
def test_a_write_after_the_level_is_on_the_tape(torch, fw, x, t, w):
    with fw.dual_level():
        y = fw.make_dual(x, t) + w
    y[0] = w[1].exp()
    y[1].mul_(3)
    y.square().sum().backward()
    return y, w.grad


@like_pytorch
def test_a_module_with_dual_parameters(torch, fw, x, t, w):
    layer = torch.nn.Linear(3, 3, bias=False)
    with fw.dual_level():
        return fw.unpack_dual(torch.func.functional_call(layer, {"weight": fw.make_dual(w, t)}, x))


def scaled_exp(torch, slope=1):
    class ScaledExp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            result = torch.from_numpy(np.exp(x.detach().numpy())) * scale
            ctx.save_for_backward(result)
            ctx.save_for_forward(result)
            return result

        @staticmethod
        def jvp(ctx, tangent, _):
            return slope * tangent * ctx.saved_tensors[0]

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0], None

    return ScaledExp


@like_pytorch
def test_a_custom_function(torch, fw, x, t, w):
    with fw.dual_level():
        y = scaled_exp(torch, 5).apply(fw.make_dual(x, t) * w, 2)
        (by_w,) = torch.autograd.grad(y.square().sum(), w)
        plain = scaled_exp(torch).apply(w * 2, 3)
        seen = *fw.unpack_dual(y), *fw.unpack_dual(by_w)
    return *seen, *torch.autograd.grad(plain.sum(), w)


@like_pytorch
def test_a_custom_function_that_writes(torch, fw, x, t, w):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(2)

        jvp = staticmethod(lambda ctx, tangent: tangent.mul_(5))
        backward = staticmethod(lambda ctx, grad: 7 * grad)

    with fw.dual_level():
        y = fw.make_dual(x, t) + w
        Double.apply(y)
        return *fw.unpack_dual(y), *torch.autograd.grad(y.sum(), w)


def pushed(x, t, function=lambda x: (x @ x.T).tanh()):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, t))).tangent


def by_jvp(x, t, function=lambda x: (x @ x.T).tanh()):
    return stridewise.func.jvp(function, (x,), (t,))[1]


@pytest.mark.parametrize(
    "transformed",
    [
        lambda push: repeated(stridewise.compile(push), noise(2, 3), noise(2, 3, seed=1)),
        lambda push: stridewise.vmap(push)(noise(4, 2, 3), noise(4, 2, 3, seed=1)),
        lambda push: stridewise.func.grad(lambda x: push(x, x.cos()).sum())(noise(2, 3)),
        lambda push: push(noise(3), noise(3), stridewise.func.grad(lambda x: x.prod())),
        lambda push: push(noise(3), noise(3), stridewise.vmap(stridewise.sin)),
        lambda push: repeated(push, noise(3), noise(3), stridewise.compile(lambda x: x.sin() * x)),
    ],
)
def test_with_transforms_and_compile(transformed):
    assert_same(transformed(pushed), transformed(by_jvp))


def test_gradcheck_checks_forward_mode():
    check = stridewise.autograd.gradcheck
    assert check(scaled_exp(stridewise).apply, (leaf(3), 2), check_forward_ad=True)
    with pytest.raises(GradcheckError, match="in forward mode"):
        check(scaled_exp(stridewise, 2).apply, (leaf(3), 2), check_forward_ad=True)
    assert stridewise.autograd.gradgradcheck(
        stridewise.mm, (leaf(2, 2), leaf(2, 2)), check_fwd_over_rev=True
    )


def test_misuse():
    x = noise(2)
    with pytest.raises(RuntimeError, match="inside forward_ad"):
        forward_ad.make_dual(x, x)
    with pytest.raises(RuntimeError, match="no forward AD level"):
        forward_ad.exit_dual_level()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x)
        for message, call in {
            "Nested": forward_ad.enter_dual_level,
            "already": lambda: forward_ad.make_dual(dual, x),
            "shape": lambda: forward_ad.make_dual(x, x[:1]),
            "before the level": lambda: x.copy_(dual * 2),
            "inside it": lambda: stridewise.vmap(forward_ad.make_dual)(x, x),
        }.items():
            with pytest.raises(RuntimeError, match=message):
                call()
