"""Short programs that must observe the same under both libraries, errors included."""

import numpy as np
import pytest

import stridewise as sw

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's, about its own limits.

SCENARIOS = []


def scenario(program):
    SCENARIOS.append(program)
    return program


def plain(value):
    if hasattr(value, "tolist"):
        return np.round(value.detach().tolist(), 9).tolist(), value.requires_grad
    return [plain(each) for each in value] if isinstance(value, (list, tuple)) else value


def attempt(function, *args, **kwargs):
    try:
        return plain(function(*args, **kwargs))
    except (RuntimeError, TypeError, ValueError) as error:
        return next(k for k in (RuntimeError, TypeError, ValueError) if isinstance(error, k))


def variable(lib, *shape):
    values = np.linspace(0.2, 1.3, int(np.prod(shape))).reshape(shape)
    return lib.tensor(values, requires_grad=True)


def function(lib, forward, backward, **more):
    parts = {"forward": forward, "backward": backward, **more}
    return type("Custom", (lib.autograd.Function,), {k: staticmethod(v) for k, v in parts.items()})


@scenario
def third_derivative(lib):
    x = variable(lib, 2, 3)
    y = (x[0] * x[1].exp()).tanh() / x[:, 1:].sum()
    for _ in range(3):
        (y,) = lib.autograd.grad((y * y).sum(), x, create_graph=True)
        yield y


@scenario
def misuse(lib):
    x, unused, grad = variable(lib, 3), variable(lib, 2), lib.autograd.grad
    yield attempt(x.sin().backward)
    yield attempt(x.sin().backward, lib.ones(2))
    yield attempt(x.sin().backward, lib.ones(3, dtype=lib.complex128))
    yield attempt(x.sin().backward, [1])
    yield attempt(x.detach().sum().backward)
    yield attempt(x.sum().backward, inputs=[])
    yield attempt(grad, x.sum(), x.detach())
    yield attempt(grad, x.sum(), [x, unused])
    yield attempt(grad, x.sum(), [x, unused, x], allow_unused=True)
    yield attempt(grad, x.sum(), unused, materialize_grads=True)
    yield attempt(grad, x, x, lib.ones(3))
    yield attempt(setattr, x.sin(), "requires_grad", True)
    yield attempt(setattr, x, "grad", x)
    yield attempt(setattr, x, "grad", lib.ones(3))
    yield attempt(lib.ones(2, dtype=lib.int64).requires_grad_)
    yield attempt(x[0].detach_)
    yield attempt(lib.ones(1).retain_grad)
    yield attempt(lib.add, x, 1, out=lib.ones(3).double())
    yield attempt(lib.add, x.detach(), 1, out=x)
    yield attempt(lib.add, x.detach(), 1, out=lib.ones(3).long())
    yield attempt(lib.add, x.detach(), 1, out=[1])
    yield attempt(lib.gt, x, 1, out=lib.ones(3).bool())
    yield attempt(x.clone().add_, lib.ones(2, 3))
    yield attempt(lib.ones(3).long().add_, x)


@scenario
def second_pass_needs_retained_tensors(lib):
    x = variable(lib, 3)
    for y in (x + 1, x * 2, x.mean(), x.exp(), x[1:], x.clone().add_(1)):
        yield attempt(y.sum().backward), attempt(y.sum().backward), x.grad


@scenario
def version_errors_after_in_place_operators(lib):
    unary = "exp_ relu_ sigmoid_ tanh_ sqrt_ rsqrt_ sin_ log_ abs_ neg_ floor_"
    calls = [(name, ()) for name in unary.split()]
    other = variable(lib, 3)
    calls += [(name, (b,)) for name in ("add_", "mul_", "div_", "copy_") for b in (other, 2.0)]
    for name, args in calls:
        for take in (lambda y: y, lambda y: y[:]):
            x = variable(lib, 3)
            y = getattr(take(x + 1), name)(*args).add_(1)
            yield name, attempt(lib.autograd.grad, y.sum(), x)


@scenario
def version_errors_through_aliases(lib):
    for alias in (lambda y: y.detach(), lambda y: y.data, lambda y: y[1:], lambda y: y.clone()):
        x = variable(lib, 3)
        y = x + 1
        loss = y.sin().sum()
        alias(y).mul_(2)
        yield attempt(loss.backward), x.grad, y._version


@scenario
def writes_to_leaves(lib):
    x = variable(lib, 2, 2)
    yield attempt(x.add_, 1), attempt(x[0].add_, 1), attempt(x.__setitem__, slice(None), 1)
    early = x[0]
    with lib.no_grad():
        x[:] = 3
        x[0, 1] += 1
        outside = x[1]
    yield attempt(outside.mul_, 2), attempt(outside[0].mul_, 2)
    (early * early + outside[:]).sum().backward()
    yield x, x.grad, x.is_leaf


@scenario
def refused_write_changes_no_history(lib):
    x = variable(lib, 2, 2)
    beyond = x[0].as_strided((3,), (1,))
    yield attempt(beyond.relu_), lib.autograd.grad(beyond.sum(), x)


@scenario
def view_made_under_no_grad_cannot_be_written(lib):
    y = variable(lib, 3) * 2
    with lib.no_grad():
        view = y[1:]
    yield attempt(view.mul_, 2)
    y.mul_(2)
    yield attempt(view.sin)


@scenario
def view_that_is_a_leaf(lib):
    leaf = lib.ones(6, dtype=lib.float64).view(2, 3).requires_grad_()
    row = leaf[0]
    yield attempt(leaf.add_, 1), attempt(row.add_, 1)
    with lib.no_grad():
        leaf.mul_(3)
    (leaf[1] * leaf[1]).sum().backward()
    yield leaf.grad, leaf.is_leaf


@scenario
def base_comes_to_require_grad(lib):
    x, base = variable(lib, 2), lib.zeros(3, 2, dtype=lib.float64)
    column, wide, windows = base[:, 0], base[1].expand(4, 2), base.view(-1).unfold(0, 3, 1)
    base[1] = x * x
    yield base.requires_grad, column.requires_grad, base.is_leaf
    for view in (column, wide, windows):
        yield lib.autograd.grad(view.sin().sum(), x, retain_graph=True)


@scenario
def writes_through_parts_of_complex_numbers(lib):
    x = variable(lib, 3)
    z = lib.complex(x, x * x)
    early = z.real
    z.imag[1:].mul_(x[:2])
    z[0] = z[2] * 1j
    yield lib.autograd.grad((z.abs() * early).sum(), x)


@scenario
def overwritten_values_get_zeros(lib):
    x, w = variable(lib, 3), variable(lib, 3)
    yield lib.autograd.grad((x + 1).copy_(w).sum(), [x, w])
    yield lib.autograd.grad((x + 1).zero_().sum(), x)


@scenario
def hook_order(lib):
    x, seen = variable(lib, 2), []
    y = x.sin()

    def note(name, result=lambda *_: None):
        return lambda *args: (seen.append((name, plain(args))), result(*args))[1]

    y.retain_grad()
    y.grad_fn.register_hook(note("after node", lambda inputs, _: (inputs[0] + 1,)))
    y.grad_fn.register_prehook(note("before node", lambda outputs: (outputs[0] * 5,)))
    y.register_hook(note("first", lambda grad: grad * 2))
    y.register_hook(note("second"))
    y.register_hook(note("removed")).remove()
    x.register_hook(note("leaf", lambda grad: -grad))
    x.register_post_accumulate_grad_hook(note("accumulated"))
    y.grad_fn.next_functions[0][0].register_hook(note("after leaf"))
    (y * y).sum().backward(retain_graph=True)
    yield seen, y.grad, x.grad
    yield lib.autograd.grad(y.sum(), x), seen, y.grad, x.grad


@scenario
def hooks_stay_and_retained_gradients_follow_a_write(lib):
    for take in (lambda y: y, lambda y: y[1:]):
        x, seen = variable(lib, 3), []
        y = take(x + 1)
        y.retain_grad()
        y.register_hook(seen.append)
        y.mul_(3).sum().backward()
        yield y.grad, x.grad, seen


@scenario
def backward_to_chosen_inputs(lib):
    x, w = variable(lib, 3), variable(lib, 3)
    hidden = x.exp()
    (hidden * w).sum().backward(inputs=[hidden, w])
    yield x.grad, hidden.grad, w.grad


@scenario
def grad_is_laid_out_like_its_tensor_and_is_its_own(lib):
    dense = variable(lib, 3, 2).detach()
    for x in (dense.t(), dense[::2], dense[0].expand(2, 2), dense):
        x, twin = x.detach().requires_grad_(), x.detach().requires_grad_()
        seed = lib.ones(x.shape, dtype=x.dtype)
        (x + twin).backward(seed)
        first = x.grad
        x.sum().backward()
        yield x.grad.stride(), x.grad is first, x.grad, twin.grad, seed
    del x.grad
    x.sin().sum().backward(create_graph=True)
    yield x.grad


@scenario
def large_gradients_that_others_hold_are_not_overwritten(lib):
    x, kept = variable(lib, 100, 100), []
    y, z = x + 1, x + 2
    y.register_hook(kept.append)
    z[3] = y[4]
    z.register_hook(kept.append)
    loss = (y + z + y).sin().sum() + x[5].sum()
    found = lib.autograd.grad(loss, [x, y, z])
    yield [each.sum() for each in (*found, *kept)]


@scenario
def joined_parts_share_the_gradient(lib):
    x = variable(lib, 2, 3)
    y = lib.cat([x, lib.ones(1, 3), x[:0], x.nextafter(x + 1)]).sin().sum()
    (first,) = lib.autograd.grad(y, x, create_graph=True)
    yield first, lib.autograd.grad(first.sum(), x)


@scenario
def mixed_dtypes(lib):
    x = variable(lib, 3)
    y = x.float()
    y[1:] += x[:2]
    (y * (1 + 2j)).imag.sum().backward()
    yield x.grad, str(x.grad.dtype).split(".")[1]


@scenario
def assigning_data(lib):
    x = variable(lib, 2, 2)
    y = (x + 1).sum()
    x.data = x.data.t() * 2
    yield lib.autograd.grad(y, x), x._version
    del y
    x.data = lib.ones(3, dtype=lib.float64)
    yield lib.autograd.grad((x * x).sum(), x)


@scenario
def modes(lib):
    x = variable(lib, 2)

    @lib.no_grad()
    def generate():
        yield x + 1

    yield next(generate()), x + 1, lib.inference_mode()(x.sin)()
    with lib.inference_mode():
        yield lib.is_inference_mode_enabled(), lib.enable_grad()(x.sin)().requires_grad
        with lib.inference_mode(False):
            yield x + 1
    with lib.set_grad_enabled(False):
        yield x + 1, lib.enable_grad()(x.sin)()


@scenario
def function_with_several_outputs(lib):
    seen = []

    def forward(ctx, x, scale, constant):
        y, order, frozen = x.exp() * scale, x.argmax(), x + 1
        ctx.save_for_backward(x, None, y)
        ctx.mark_non_differentiable(frozen)
        seen.append((ctx.needs_input_grad, lib.is_grad_enabled()))
        return y, "text", order, frozen, x * 2

    def backward(ctx, *grads):
        original, nothing, y = ctx.saved_tensors
        seen.append((original is x, nothing, y.requires_grad, plain(grads)))
        return grads[0] * y + 2 * grads[4], None, None, None

    x = variable(lib, 3)
    outputs = function(lib, forward, backward).apply(x, 2.0, lib.ones(1))
    (first,) = lib.autograd.grad(outputs[0].sum(), x, create_graph=True)
    yield outputs, outputs[0].grad_fn.name(), lib.autograd.grad(first.sum(), x), seen
    yield attempt(outputs[0].sum().backward)


@scenario
def function_with_setup_context(lib):
    def setup_context(ctx, inputs, output):
        ctx.power = inputs[1]
        ctx.save_for_backward(inputs[0])
        ctx.set_materialize_grads(False)

    def backward(ctx, grad, unused):
        assert unused is None
        return grad * ctx.power * ctx.saved_tensors[0] ** (ctx.power - 1), None

    power = function(lib, lambda x, power=3: (x**power, -x), backward, setup_context=setup_context)
    x = variable(lib, 3)
    yield lib.autograd.grad(power.apply(x)[0].sum() + power.apply(x, power=2)[0].sum(), x)
    y = x + 1
    loss = power.apply(y)[0].sum()
    y.add_(1)
    yield attempt(loss.backward)


@scenario
def function_returns_its_input(lib):
    for forward in (lambda ctx, x: x, lambda ctx, x: x.view(3)):
        reverse, x = function(lib, forward, lambda ctx, grad: -grad), variable(lib, 3)
        hidden = x + 1
        y = reverse.apply(hidden)
        yield y is hidden, lib.autograd.grad(y.sum() + 3 * hidden.sum(), x), attempt(y.add_, 1)
        hidden.mul_(2)
        yield attempt(y.sin)


@scenario
def function_writes_in_place(lib):
    def forward(ctx, x):
        ctx.mark_dirty(x.exp_())
        ctx.save_for_backward(x)
        return x

    exp_ = function(lib, forward, lambda ctx, grad: grad * ctx.saved_tensors[0])
    for take in (lambda y: y, lambda y: y[1:]):
        x = variable(lib, 3)
        y = x + 1
        part = take(y)
        yield exp_.apply(part) is part
        (first,) = lib.autograd.grad(y.sum(), x, create_graph=True)
        yield first, lib.autograd.grad(first.sum(), x)
    yield attempt(exp_.apply, x)


@scenario
def function_returns_wrong_gradients(lib):
    x = variable(lib, 3)
    answers = [(x,), (x, None, x), (x[1:], None), (x, x), (x.expand(2, 3), None), (x.float(), None)]
    for answer in (*answers, (None, None)):
        custom = function(lib, lambda ctx, x, n: x + n, lambda ctx, grad, answer=answer: answer)
        found = attempt(lib.autograd.grad, custom.apply(x, 1).sum(), x, allow_unused=True)
        yield found[0][0] if isinstance(found, list) and found[0] else found


@scenario
def function_runs_without_a_gradient(lib):
    x = variable(lib, 2)
    inner = function(lib, lambda ctx, x: x + 1, lambda ctx, grad: grad + 1)
    outer = function(lib, lambda ctx, x: x + 1, lambda ctx, grad: None)
    outer.apply(x.sin()).sum().backward()
    yield x.grad
    outer.apply(inner.apply(x).sin()).sum().backward()
    yield x.grad


@scenario
def function_differentiates_inside_backward(lib):
    weight = variable(lib, 3)

    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return (x * weight).sin()

    def backward(ctx, grad):
        x, saved_weight = ctx.saved_tensors
        with lib.enable_grad():
            return lib.autograd.grad((x * weight).sin(), (x, saved_weight), grad)

    x = variable(lib, 3)
    function(lib, forward, backward).apply(x.cos(), weight).sum().backward()
    yield x.grad, weight.grad


@scenario
def function_is_once_differentiable(lib):
    backward = lib.autograd.function.once_differentiable(lambda ctx, grad: grad * 2)
    x = variable(lib, 3)
    y = function(lib, lambda ctx, x: x * 2, backward).apply(x)
    (first,) = lib.autograd.grad(y.sin().sum(), x, create_graph=True)
    yield first, attempt(first.sum().backward)


@scenario
def saved_tensors_can_be_packed(lib):
    x = variable(lib, 3)
    with lib.autograd.graph.saved_tensors_hooks(lambda t: t.tolist(), x.detach().new_tensor):
        y = (x.exp() * x).sum()
    (first,) = lib.autograd.grad(y, x, create_graph=True)
    yield first, lib.autograd.grad(first.sum(), x)


@pytest.mark.parametrize("program", SCENARIOS)
def test_matches_pytorch(program):
    assert [plain(each) for each in program(sw)] == [plain(each) for each in program(torch)]


@pytest.mark.parametrize("program", SCENARIOS)
def test_is_the_same_when_captured(program):
    def observe():
        return [plain(each) for each in program(sw)]

    assert sw.compile(observe)() == observe()
