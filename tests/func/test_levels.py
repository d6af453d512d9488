"""What transforms refuse, and what they do where PyTorch has no answer to compare with."""

import concurrent.futures
import copy
import gc
import weakref

import numpy as np
import pytest

import stridewise as torch
import stridewise.nn.functional as F
from stridewise import nn
from stridewise.eager.core.state import local
from stridewise.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from stridewise.testing import assert_close
from stridewise.utils.checkpoint import checkpoint
from tests.compiled import leaf, noise

x, xs = noise(3), noise(4, 3, seed=1)


def looped(function, *batches):
    return torch.stack([function(*samples) for samples in zip(*batches)])


def identity(value):
    return value


class OldStyle(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


class WithoutRules(torch.autograd.Function):
    forward = staticmethod(lambda x: x * 2)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, grad: grad * 2)


layer = nn.Linear(3, 3)
REFUSALS = [
    (lambda: vmap(lambda x: x.sum().item())(xs), RuntimeError, r"item\(\).*each sample"),
    (lambda: vmap(lambda x: x if x[0] > 0 else -x)(xs), RuntimeError, "control flow"),
    (lambda: vmap(grad(lambda x: x.tolist()))(xs), RuntimeError, "each sample"),
    (lambda: vmap(lambda x: x.numpy())(xs), RuntimeError, "each sample"),
    (lambda: vmap(lambda x: x[x > 0])(xs), RuntimeError, "dynamic shape"),
    (lambda: vmap(x.clone().add_)(xs), RuntimeError, "in-place"),
    (lambda: vmap(lambda a, b: a[1:].copy_(b[0]), (None, 0))(x, xs), RuntimeError, "in-place"),
    (lambda: vmap(nn.BatchNorm1d(3))(noise(2, 4, 3)), RuntimeError, "running statistics"),
    (lambda: vmap(F.dropout)(xs), RuntimeError, "randomness error mode"),
    (lambda: jacfwd(F.dropout)(x), RuntimeError, "randomness error mode"),
    (lambda: vmap(identity, randomness="some"), RuntimeError, "randomness"),
    (lambda: vmap(identity, chunk_size=0), ValueError, "chunk_size"),
    (lambda: vmap(torch.add)(xs, x), ValueError, r"sizes \[4, 3\]"),
    (lambda: vmap(torch.add)(xs, 1), ValueError, "input of type int"),
    (lambda: vmap(torch.add, (0,))(xs, xs), ValueError, "structure of the inputs"),
    (lambda: vmap(identity, 2)(xs), ValueError, "with 2 dimensions"),
    (lambda: vmap(identity, (None,))(xs), ValueError, "at least one"),
    (lambda: vmap(identity, out_dims=(0, 0))(xs), ValueError, "structure of the outputs"),
    (lambda: vmap(identity, out_dims=None)(xs), ValueError, "differs between samples"),
    (lambda: vmap(identity, out_dims=2)(xs), IndexError, "out of range"),
    (lambda: vmap(lambda x: 1)(xs), ValueError, "only return Tensors"),
    (lambda: vmap(lambda x: x @ noise(2, 2))(xs), RuntimeError, "1x3 and 2x2"),
    (lambda: vmap(lambda i: x[i])(torch.tensor([0, 3])), IndexError, "out of bounds"),
    (lambda: vmap(lambda x: x.as_strided((4,), (1,)))(xs), RuntimeError, "out of bounds"),
    (lambda: vmap(3), TypeError, "expects a function"),
    (lambda: grad(identity)(x), RuntimeError, "scalar"),
    (lambda: grad(lambda x: (x.sum(), x))(x), RuntimeError, "has_aux=True"),
    (lambda: grad(torch.sum, has_aux=True)(x), RuntimeError, r"\(output, aux\)"),
    (lambda: grad(torch.sum, 1)(x), RuntimeError, "argnum=1"),
    (lambda: grad(torch.dot, (0, -2))(x, x), RuntimeError, "unique"),
    (lambda: grad(torch.sum)(x.long()), RuntimeError, "floating-point"),
    (lambda: grad(identity)(1.0), ValueError, "Tensors"),
    (lambda: grad(lambda x: x.sum().backward())(x), RuntimeError, r"backward\(\)"),
    (lambda: grad(lambda x: x.add_(1).sum())(x), RuntimeError, "leaf"),
    (lambda: grad(lambda x: x.exp().add_(1).sum())(x), RuntimeError, "modified by an inplace"),
    (lambda: grad(x.clone().add_)(x), RuntimeError, "captured Tensor"),
    (lambda: jvp(x.clone().add_, (x,), (x,)), RuntimeError, "captured Tensor"),
    (lambda: jvp(identity, x, x), RuntimeError, "tuple"),
    (lambda: jvp(identity, (x,), (x, x)), RuntimeError, "structure"),
    (lambda: jvp(identity, (x,), (xs,)), RuntimeError, "shape"),
    (lambda: jvp(torch.ones_like, (x,), (x,), strict=True), RuntimeError, "independent"),
    (lambda: jvp(lambda x: x.as_strided((4,), (1,)), (xs[0],), (x,)), RuntimeError, "outside"),
    (lambda: vjp(identity, x)[1]((x,)), RuntimeError, "structure"),
    (lambda: vjp(torch.argmax, x), RuntimeError, "floating-point"),
    (lambda: jacrev(torch.fft.fft)(x), RuntimeError, "real"),
    (lambda: jacfwd(torch.abs)(x * 1j), RuntimeError, "real"),
    (lambda: grad(lambda x: OldStyle.apply(x).sum())(x), RuntimeError, "setup_context"),
    (lambda: vmap(WithoutRules.apply)(xs), RuntimeError, "generate_vmap_rule"),
    (lambda: jacfwd(WithoutRules.apply)(x), NotImplementedError, "jvp"),
    (lambda: functional_call(layer, {"bias": x}, x, strict=True), RuntimeError, "weight"),
    (lambda: functional_call(layer, [{"bias": x}] * 2, x), ValueError, "multiple"),
    (lambda: functional_call(layer, {"bias": x, "a.b": x}, x), AttributeError, "`a`"),
    (lambda: functional_call(layer, {"bias": 1}, x), TypeError, "Tensor"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSALS)
def test_a_refusal_names_its_cause_and_leaves_no_trace(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert local.state.level is None and not local.state.included and torch.is_grad_enabled()
    assert type(layer.bias) is nn.Parameter


def test_a_batch_that_escapes_cannot_be_used():
    kept = []
    vmap(lambda x: kept.append(x * 2) or x)(xs)
    for use in (torch.exp, torch.Tensor.tolist, copy.deepcopy, lambda x: vmap(x.add)(xs)):
        with pytest.raises(RuntimeError, match="escaped"):
            use(kept[0])


def test_other_tensors_that_escape_are_ordinary():
    kept = []

    def function(x):
        kept.extend([torch.arange(3.0), x * 2, nn.Linear(3, 1).double().float()])
        return x.sum()

    vmap(lambda _: grad(function)(x), randomness="same")(xs)
    numbers, doubled, made = kept
    assert_close(doubled + 0, x * 2)
    assert copy.deepcopy(numbers).tolist() == numbers.numpy().tolist() == [0, 1, 2]
    made(numbers.requires_grad_()).backward()
    assert_close((made.weight.grad[0], numbers.grad), (numbers.detach(), made.weight[0].detach()))


def test_a_buffer_that_was_made_inside_a_transform_can_be_saved(tmp_path):
    module = nn.Module()
    vmap(lambda x: module.register_buffer("table", torch.arange(3.0)) or x)(xs)
    for saved in (module.state_dict(), {"table": module.table}):
        torch.save(saved, tmp_path / "state")
        assert torch.load(tmp_path / "state")["table"].tolist() == [0, 1, 2]


def test_empty_batches_and_inputs():
    weight = noise(2, 1, 2)
    gradient = grad(lambda weight, x: F.conv1d(x, weight).sum())
    assert vmap(gradient, (None, 0))(weight, noise(0, 1, 3)).shape == (0, 2, 1, 2)
    assert jacfwd(torch.sum)(noise(0)).shape == jacrev(torch.sum)(noise(0)).shape == (0,)
    assert vmap(vjp(torch.real, noise(0) * 1j)[1])(noise(2, 0))[0].shape == (2, 0)


def test_levels_belong_to_their_thread():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:

        def function(sample):
            assert pool.submit(lambda: torch.rand(2).sum().item()).result() >= 0
            return pool.submit(torch.exp, sample).result()

        with pytest.raises(RuntimeError, match="another thread"):
            vmap(function)(xs)


def test_a_new_tensor_gains_a_batch_when_one_is_written_to_it():
    def function(x):
        total = (w * 2).repeat(2, 1)
        row, detached = total[1], total.detach()
        total[1, 1:] += x[1:]
        return row * detached[1] + total[0]

    w, batch = leaf(3), xs.double()
    results = [vmap(function)(batch), looped(function, batch)]
    assert_close(*results)
    assert_close(*[torch.autograd.grad(each.square().sum(), w) for each in results])


def test_each_sample_may_have_its_own_integer_index():
    def function(x, i, j):
        y = x.clone()
        y[i, :, j] += 1
        return y[i, :, [0, 1, 1]] + y[:, i, j].sum() + x[j][i][j]

    batches = noise(4, 3, 3, 2), torch.tensor([0, 2, -1, 1]), torch.tensor([1, 0, 0, -2])
    assert_close(vmap(function)(*batches), looped(function, *batches))


@pytest.mark.parametrize("chunk_size", [None, 3])
@pytest.mark.parametrize("outer", ["same", "different"])
@pytest.mark.parametrize("inner", ["same", "different"])
def test_randomness_is_chosen_for_each_level(outer, inner, chunk_size):
    draw = vmap(lambda x: F.dropout(x) + torch.empty(32).normal_(), randomness=inner)
    drawn = vmap(draw, randomness=outer, chunk_size=chunk_size)(torch.ones(4, 2, 32))
    distinct = {tuple(row) for row in drawn.flatten(0, 1).tolist()}
    assert len(distinct) == (4 if outer == "different" else 1) * (2 if inner == "different" else 1)
    assert drawn[0].equal(drawn[3]) == (outer == "same")


def test_a_view_made_under_no_grad_is_a_constant_at_every_level():
    def function(x):
        with torch.no_grad():
            constant = x[1:]
        return (x[1:] ** 2 * constant).sum()

    assert_close(jacrev(grad(function))(x), torch.diag(2 * x * torch.tensor([0, 1, 1])))
    batch = xs.clone().requires_grad_()
    vmap(function)(batch).sum().backward()
    assert_close(batch.grad, vmap(grad(function))(xs))


def test_a_function_that_returns_its_input_under_no_grad_gives_a_constant():
    class Same(WithoutRules):
        forward = staticmethod(identity)

    assert_close(grad(lambda x: (torch.no_grad()(Same.apply)(x) * x).sum())(x), x)


def test_a_write_to_an_output_is_noticed_by_the_pull_back():
    output, pull_back = vjp(torch.exp, x)
    output.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        pull_back(x)


def test_grad_works_in_inference_mode_and_through_checkpoints():
    with torch.inference_mode():
        assert_close(grad(lambda x: x.sin().sum())(x), x.cos())
    assert_close(hessian(lambda x: checkpoint(torch.sin, x).sum())(x), torch.diag(-x.sin()))
    batch = xs.clone().requires_grad_()
    checkpoint(vmap(grad(lambda x: x.sin().sum())), batch).sum().backward()
    assert_close(batch.grad, -xs.sin())


def test_forward_mode_agrees_with_reverse_mode_through_layers():
    torch.manual_seed(0)
    recurrent, convolution = nn.LSTM(3, 2).double(), nn.Conv1d(2, 2, 2).double()

    def function(x):
        y = F.layer_norm(convolution(recurrent(x)[0].t()), (3,))
        attended = F.scaled_dot_product_attention(y[None], x[None], x[None], x[:2, :1] * x[:, 0])
        return F.max_pool1d(attended, 2).sum() * torch.linalg.inv(x[:3]).cumsum(0).sort(1)[0]

    point = xs.double()
    expected = torch.autograd.functional.jacobian(function, point)
    for transform in (jacfwd, jacrev):
        assert_close(transform(function)(point).detach(), expected)


def test_attention_has_second_derivatives_under_no_grad():
    def function(x):
        return F.scaled_dot_product_attention(x, x.cos(), x * x, is_causal=True).square().sum()

    point = xs.double()
    with torch.no_grad():
        found = hessian(function)(point)
    assert_close(found, torch.autograd.functional.hessian(function, point))


def test_autocast_applies_to_operators_and_not_to_rules():
    with torch.autocast("cpu"):
        assert_close(vmap(layer)(xs), looped(layer, xs))


def test_a_custom_operator_takes_a_batching_rule():
    @torch.library.custom_op("func_tests::sinh", mutates_args=())
    def sinh(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(np.sinh(x.numpy()))

    sinh.register_autograd(
        lambda ctx, grad: grad * ctx.saved_tensors[0].cosh(),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    with pytest.raises(NotImplementedError, match="register_vmap"):
        vmap(sinh)(xs)
    with pytest.raises(NotImplementedError, match="jvp"):
        jvp(sinh, (x,), (x,))
    sinh.register_vmap(lambda info, in_dims, x: (sinh(x), in_dims[0]))
    assert_close(vmap(sinh, 1, 1)(xs), xs.sinh())
    assert_close(vmap(grad(lambda x: sinh(x).sum()))(xs), xs.cosh())
    assert_close(grad(lambda xs: vmap(sinh)(xs).sum())(xs), xs.cosh())


def test_a_function_may_take_lists_and_be_differentiable_only_once():
    class Scaled(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x, factors: x * factors[0])

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(inputs[1][0])

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0], None

    gradient = grad(lambda x: Scaled.apply(x, [x.cos()]).sin().sum())
    assert_close(vmap(gradient)(xs), (xs * xs.cos()).cos() * xs.cos())
    with pytest.raises(RuntimeError, match="once_differentiable"):
        jacrev(gradient)(x)


def test_a_batch_can_be_printed():
    texts = []
    vmap(grad(lambda x: texts.append(f"{x.sum()}") or x.sum()))(torch.ones(2, 3))
    assert texts == ["BatchedTensor(size=(), samples=\n    tensor([3., 3.])\n)"]


def test_transforms_leave_no_cycles_that_hold_memory():
    seen = []

    def function(x):
        seen.append(weakref.ref((y := x.exp())._storage))
        return y.dot(y)

    gc.disable()
    try:
        vmap(hessian(function))(xs)
        assert seen[0]() is None
    finally:
        gc.enable()
