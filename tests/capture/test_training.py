"""Under `compile`, autograd does all that it does in eager mode."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import stridewise as torch
from stridewise import nn
from stridewise.autograd import grad
from stridewise.nn import functional as F
from stridewise.utils.checkpoint import checkpoint
from tests.compiled import as_in_eager, compilations, leaf, noise, outcome, repeated


def wave(w, x):
    """Saves several values that are cheaper to compute again."""
    return ((w * (x + 1)).sin() * w).tanh()


def data(seed=1):
    return noise(6, seed=seed, dtype=torch.float64)


@as_in_eager
def test_second_and_third_derivatives(compile):
    f = compile(lambda w: wave(w, w).softmax(0)[0])

    def derivatives():
        w = leaf(6)
        found = [f(w)]
        for _ in range(3):
            found += grad(found[-1].sum(), w, create_graph=True)
        return found

    return repeated(derivatives)


@as_in_eager
def test_a_gradient_penalty_inside(compile):
    @compile
    def penalised(w, x):
        (slope,) = grad(wave(w, x).sum(), x, create_graph=True)
        return slope.square().sum()

    w = leaf(6)
    return [grad(penalised(w, leaf(6, seed=seed)), w) for seed in range(4)]


@as_in_eager
def test_unused_results_leave_gradients_none(compile):
    f, seen = compile(lambda a, b: (a.exp(), b.sqrt(), (a * b).detach())), []
    for used in (0, 0, 0, 0, 1):
        a, b = leaf(3), torch.zeros(3, requires_grad=True)
        f(a, b)[used].sum().backward()
        seen.append((a.grad, b.grad))
    return seen


@as_in_eager
def test_the_gradient_between_two_results(compile):
    @compile
    def f(w):
        hidden = w.sin()
        return hidden, wave(hidden, w).sum()

    return [grad(loss, hidden) for hidden, loss in repeated(f, leaf(6))]


@as_in_eager
def test_hooks_see_and_replace_gradients(compile):
    seen = []

    @compile
    def f(w):
        hidden = w.exp()
        hidden.register_hook(lambda g: seen.append(g.tolist()[0] > 0) or g * 2)
        hidden.retain_grad()
        return hidden, wave(hidden, w).sum()

    w = leaf(6)
    w.register_hook(lambda g: seen.append(g.clone()))
    for hidden, loss in repeated(f, w):
        loss.backward()
        seen.append(hidden.grad)
    return seen, w.grad


@as_in_eager
def test_a_custom_function_runs_its_backward_once(compile):
    calls = []

    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x * x)
            return x * x * x

        @staticmethod
        def backward(ctx, g):
            (square,) = ctx.saved_tensors
            calls.append(square.max().item() > 0)
            return 3 * g * square

    w = leaf(6)
    for loss in repeated(compile(lambda w: Cube.apply(w.sin()).sum()), w):
        loss.backward()
    return calls, w.grad


@as_in_eager
def test_several_forwards_before_their_backwards(compile):
    f, w = compile(wave), leaf(6)
    losses = [f(w, data(seed)).sum() for seed in range(5)]
    kept = [grad(losses[at], w, retain_graph=True) for at in (3, 0, 3)]
    sum(losses).backward()
    return kept, w.grad, outcome(losses[1].backward)


@as_in_eager
def test_training_across_a_break(compile):
    @compile
    def f(w, x):
        hidden = wave(w, x)
        return wave(hidden, x).sum() if hidden.sum() > 0 else hidden.exp().mean()

    w = leaf(6)
    return [grad(f(w, data(seed) * 3), w) for seed in range(8)]


def through_numpy(x):
    x.detach().numpy()[:] = 0


CHANGES = {
    "in place": lambda x: x.detach().mul_(2),
    "through data": lambda x: x.data.mul_(2),
    "through NumPy": through_numpy,
    "compiled": torch.compile(lambda x: x.detach()[1:].zero_()),
}


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("change", CHANGES.values(), ids=list(CHANGES))
def test_changes_before_backward_matter_as_in_eager_mode(change, is_inside):
    def body(w, x, changed):
        shifted = x + 1
        unsaved, saved = shifted * 2, wave(w, shifted)
        tensors = {"input": x, "unsaved": unsaved, "saved": saved}
        loss = (saved + (unsaved + 1) * w).sum()
        if is_inside:
            change(tensors[changed])
        return loss, tensors

    def scenario(compile):
        f, seen = compile(body), []
        for changed in ["input"] * 4 + ["unsaved", "saved"]:
            w = leaf(6)
            loss, tensors = f(w, data(), changed)
            if not is_inside:
                change(tensors[changed])
            seen.append(outcome(grad, loss, w))
        return seen

    as_in_eager(scenario)()


@as_in_eager
def test_a_saved_input_that_the_call_overwrites(compile):
    @compile
    def f(w, state):
        loss = wave(w, state).sum()
        state.mul_(0.5).add_(w.detach())
        return loss

    w, state = leaf(6), data()
    return grad(sum(repeated(f, w, state)), w), state


@as_in_eager
def test_writes_into_views_are_differentiated(compile):
    @compile
    def f(w, base):
        base[1:].mul_(2)
        base[::2] = w[:3].exp()
        return base.relu_().sum()

    w = leaf(6)
    return [grad(f(w, w.sin()), w) for _ in range(4)]


def test_a_result_that_backward_has_used_is_computed_when_the_call_returns():
    @torch.compile
    def f(w):
        y = w.exp()
        y.sum().backward()
        return y

    assert f(leaf(6)).untyped_storage().recorder is None


@as_in_eager
def test_grad_modes(compile):
    @compile
    def f(w):
        with torch.no_grad():
            norm = w.norm()
        return w / norm, norm

    seen = []
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            seen += repeated(f, leaf(6)) + repeated(f, data())
    return seen


@as_in_eager
def test_checkpoints_dropout_and_autocast(compile):
    @compile
    def f(w, x):
        hidden = checkpoint(lambda h: F.dropout(h.sin(), 0.5).exp(), w * x, use_reentrant=False)
        with torch.autocast("cpu"):
            product = (hidden > 1).float() @ torch.ones(6, 2)
        return hidden.sum(), product

    w = leaf(6)
    return [(grad(loss, w), product) for loss, product in repeated(f, w, data())]


@as_in_eager
def test_backward_on_other_threads(compile):
    w = leaf(6)
    losses = [each.sum() for each in repeated(compile(wave), w, data())]
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda loss: grad(loss, w, retain_graph=True), losses * 4))


def training_step(optimizer_class):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Dropout(0.1), nn.Linear(16, 5))
    optimizer = optimizer_class(model.parameters(), lr=0.01)

    def step(x, targets):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), targets)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    return step, optimizer, (noise(12, 8), torch.arange(12) % 5)


@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, torch.optim.AdamW])
def test_a_whole_step_is_one_graph_whatever_the_learning_rate(optimizer_class):
    step, optimizer, batch = training_step(optimizer_class)
    (group,) = optimizer.param_groups
    compiled, addresses = (
        torch.compile(step, fullgraph=True),
        [p.data_ptr() for p in group["params"]],
    )
    counts = []
    for _ in range(12):
        compiled(*batch)
        group["lr"] *= 0.9
        counts.append(compilations(compiled))
    assert counts[-1] == counts[2] <= 3
    assert [p.data_ptr() for p in group["params"]] == addresses
    report = torch.explain(step)(*batch)
    assert (len(report.graphs), report.breaks, report.splits) == (1, [], [])


def test_a_pointwise_block_saves_at_most_half():
    def block(x, gate, weight):
        hidden = F.rms_norm(x, weight.shape, weight) * F.silu(gate)
        return F.gelu(hidden + x, approximate="tanh").sigmoid().sum()

    report = torch.explain(block)(leaf(64, 128), leaf(64, 128), leaf(128))
    assert 2 * report.saved_bytes <= report.eager_saved_bytes > 0
    assert report.backward.kernels and not report.backward.fallbacks


@as_in_eager
def test_an_input_changes_between_a_direct_call_and_its_backward(compile):
    f, seen = compile(lambda w, x: wave(w, x).sum()), []
    for call in range(8):
        w, x = leaf(6), data()
        loss = f(w, x)
        if call > 5:
            x.zero_()
        seen.append(grad(loss, w))
    return seen


def test_a_gradient_shows_nothing_of_how_it_was_added_up():
    def gradient(x):
        return torch.autograd.grad(x[:2].sum() + (x * x).sum() + x[:, 1:].sum(), x)[0]

    x = torch.arange(12.0).view(4, 3).t().requires_grad_()
    got, expected = torch.compile(gradient)(x), gradient(x)
    assert torch.equal(got, expected)
    assert (got.stride(), got._version) == (expected.stride(), expected._version)
