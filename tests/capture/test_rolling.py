"""Loops in a trace are compiled once, and give what their unrolled trips would."""

import pytest

import stridewise as torch
from stridewise import nn
from stridewise.ir.interpreter import interpret
from stridewise.ir.repeats import loop_of, nested
from stridewise.nn import functional as F
from stridewise.passes.pieces.structure import Excerpt, Structures
from tests.compiled import (
    assert_compiles,
    assert_same,
    assert_steps_agree,
    compilations,
    leaf,
    noise,
    repeated,
)


def loops_in(report):
    nodes = [node for each in report.compiled for node in nested(each.graph.nodes)]
    return list(filter(None, map(loop_of, nodes)))


def in_place_stencil(u, steps=40):
    for _ in range(steps):
        u[1:-1] = u[1:-1] + 0.2 * (u[2:] - 2 * u[1:-1] + u[:-2])
    return u.sum()


def rebinding(u):
    for _ in range(30):
        u = u + 0.1 * (u.roll(1, 0) - u)
    return u


def two_buffers(u):
    v = u.clone()
    for _ in range(41):
        v[1:-1] = 0.5 * (u[2:] + u[:-2])
        u, v = v, u
    return u, v


def three_terms(x):
    older, old = torch.ones_like(x), x
    for _ in range(40):
        older, old = old, (2 * x * old - older).roll(1, 0)
    return old


def rows_in_turn(x):
    for t in range(1, len(x)):
        x[t] += 0.5 * x[t - 1]


def columns_backwards(x):
    out = torch.zeros_like(x)
    for t in reversed(range(x.shape[1] - 1)):
        out[:, t] = x[:, t] - 0.5 * out[:, t + 1]
    return out


def changing_numbers(x):
    for t in range(30):
        x = x.flip(0) * (1 / (t + 1)) + t
    return x


def stacked(x):
    state, states = x[0], []
    for row in x:
        state = (state + row).tanh()
        states.append(state)
    return torch.stack(states)


def snapshots(x):
    kept = []
    for t in range(50):
        x = x.roll(1, 0) * 0.9
        kept += [x] * (t % 10 == 3)
    return kept


def triangular(a):
    x = a[0].clone()
    for i in range(1, len(a)):
        x[i] = (x[i] - (a[i, :i] * x[:i]).sum()) * 0.1
    return x


def elimination(a):
    for k in range(len(a) - 1):
        a[k + 1 :, k + 1 :] -= 0.01 * a[k + 1 :, k : k + 1] @ a[k : k + 1, k + 1 :]


def growing(x):
    cache = x[:1]
    for row in x[1:]:
        cache = torch.cat([cache, (row + cache.sum(0) * 0.01)[None]])
    return cache


def nest(x):
    for i in range(1, 14):
        for j in range(1, 20):
            x[i, j] = 0.5 * (x[i - 1, j] + x[i, j - 1])


def conjugate_gradients(a):
    a, b = a @ a.T + 30 * torch.eye(len(a)), a[0]
    x, r, p, norm = torch.zeros_like(b), b, b, b @ b
    for _ in range(14):
        q = a @ p
        step = norm / (p @ q)
        x, r = x + step * p, r - step * q
        norm, last = r @ r, norm
        p = r + norm / last * p
    return x


def recurrence(w):
    h = w[:5]
    for _ in range(20):
        h = (h @ w.T * 0.1 + w.abs().sum(0) * 0.01).tanh()
    return h


def fused_trips(x):
    x = x.flatten().repeat(2)
    z = torch.zeros_like(x)
    for _ in range(203):
        z = (z * z * 0.1 + x).clamp(-1, 1)
    return z


def random_walk(x):
    for _ in range(20):
        x = x.flip(0) + torch.randn_like(x)
    return x


ROLLED = [
    *(in_place_stencil, rebinding, two_buffers, three_terms, rows_in_turn, columns_backwards),
    *(changing_numbers, stacked, snapshots, triangular, elimination, growing, nest),
    *(conjugate_gradients, recurrence, fused_trips),
]


def square(size=30):
    return noise(size, size, dtype=torch.float64)


@pytest.mark.parametrize("function", ROLLED)
def test_a_loop_is_rolled(function):
    assert_compiles(function, square())
    report = torch.explain(function)(square())
    assert loops_in(report) and not report.fallbacks
    assert len(report.compiled[0].graph.nodes) < 400


@pytest.mark.parametrize("function", [two_buffers, snapshots, growing, nest, elimination])
def test_the_interpreter_runs_a_loop(function):
    (compiled,) = torch.explain(function)(square()).compiled
    ours, theirs = (
        [
            square().numpy().reshape(-1)[: node.numel].reshape(node.shape)
            for node in compiled.graph.inputs
        ]
        for _ in range(2)
    )
    results = [interpret(compiled.graph, ours) + ours, compiled(theirs) + theirs]
    assert_same(*[[torch.tensor(x).flatten() for x in each] for each in results])


@pytest.mark.parametrize(("function", "trips"), [(in_place_stencil, 40), (rebinding, 30)])
def test_the_first_trip_is_rolled_with_the_others(function, trips):
    assert [loop.count for loop in loops_in(torch.explain(function)(square()))] == [trips]


def test_loops_nest():
    assert len(loops_in(torch.explain(nest)(square()))) >= 2


def test_inner_loops_that_keep_other_trips_do_not_share_code():
    def picking(x, kept):
        for _ in range(10):
            states = [x := x.flip(0) * 0.9 + 1 for _ in range(12)]
            x = x + states[kept] * 0.1
        return x

    def graph_of(kept):
        (compiled,) = torch.explain(picking)(square(), kept).compiled
        return compiled.graph

    first, second = graph_of(3), graph_of(5)
    assert len([*filter(None, map(loop_of, nested(first.nodes)))]) == 2
    structures = Structures()  # The disk cache goes by these.
    assert structures.of(Excerpt.whole(first)) != structures.of(Excerpt.whole(second))
    for kept in (3, 5):
        assert_compiles(picking, square(), kept)


@pytest.mark.parametrize("shape", [(0,), (20, 0)])
def test_a_loop_over_no_elements(shape):
    def function(x):
        chosen = state = x[x > 9]
        for t in range(12):
            state = state.flip(0) * 0.5 + chosen * t + len(chosen)
        return state, torch.stack([x * t for t in range(30)])

    assert_compiles(function, noise(*shape))
    assert_compiles(function, noise(20))


def test_random_numbers_follow_the_stream():
    def prepare():
        return random_walk, lambda step: step(square())

    assert assert_steps_agree(prepare) > 0
    assert loops_in(torch.explain(random_walk)(square()))


def test_more_trips_make_no_more_code():
    few, many = (torch.explain(in_place_stencil)(noise(100), steps) for steps in (10, 1000))
    assert len(few.graphs[0].splitlines()) == len(many.graphs[0].splitlines())
    assert len(few.kernels) == len(many.kernels)
    compiled = torch.compile(in_place_stencil)
    repeated(compiled, noise(100), 1000)
    assert torch.stats(compiled).direct_calls > 0


def test_a_number_may_change_between_calls():
    def decay(x, rate):
        for _ in range(20):
            x = x.flip(0) * rate
        return x

    compiled = torch.compile(decay)
    for rate in (0.5, 0.6, 0.7, 0.8, 0.9):
        assert_same(compiled(square(), rate), decay(square(), rate))
    assert compilations(compiled) == 2


@pytest.mark.parametrize("dynamic", [None, True])
def test_sizes_share_a_loop(dynamic):
    def scan(x):
        state = x[0]
        for t in range(1, 20):
            state = (state + x[t]).tanh() - state.mean()
        return state

    compiled = torch.compile(scan, dynamic=dynamic)
    for size in range(40, 52):
        assert_same(compiled(noise(20, size)), scan(noise(20, size)))
    assert compilations(compiled) <= 2
    assert torch.stats(compiled).direct_calls > 0


@pytest.mark.parametrize("function", [rebinding, stacked, recurrence, growing, three_terms])
def test_the_backward_pass_is_rolled_too(function):
    def gradient(callee):
        x = leaf(30, 30)
        callee(x).sin().sum().backward()
        return x.grad

    torch.testing.assert_close(gradient(torch.compile(function)), gradient(function))
    assert function is growing or loops_in(torch.explain(function)(leaf(30, 30)).backward)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(kind):
    def prepare():
        torch.manual_seed(0)
        layer = kind(6, 20, bidirectional=kind is nn.GRU).double()

        def step(x):
            layer.zero_grad()
            layer(x)[0].square().sum().backward()
            return [each.grad for each in layer.parameters()]

        return step, lambda step: step(noise(30, 3, 6, dtype=torch.float64))

    assert_steps_agree(prepare, calls=3)
    step, run = prepare()
    assert len(loops_in(run(torch.explain(step)))) >= 2


def test_connectionist_temporal_classification():
    def step(x):
        targets = torch.arange(8).view(2, 4) % 4 + 1
        loss = F.ctc_loss(x.log_softmax(2), targets, [40, 35], [4, 3])
        return loss, *torch.autograd.grad(loss, x)

    assert_same(torch.compile(step)(leaf(40, 2, 5)), step(leaf(40, 2, 5)))
    assert len(loops_in(torch.explain(step)(leaf(40, 2, 5)))) >= 2


def test_what_is_better_unrolled_stays_so():
    def taps(x):
        return sum(x[i : i + 40, j : j + 40] * (i + j) for i in range(9) for j in range(9))

    def few_elements(x):
        for t in range(20):
            x[t, 3] += 1

    layers = nn.Sequential(*[nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(20)])
    for function, x in (
        (taps, noise(48, 48)),
        (few_elements, noise(20, 6000)),
        (layers, noise(4, 8)),
    ):
        assert not loops_in(torch.explain(function)(x))


def test_verification_and_cuda_see_every_trip():
    assert_compiles(rebinding, square(), verify=True)
    assert not loops_in(torch.explain(rebinding, target="cuda")(square()))


@pytest.mark.parametrize("inner", [10, 12])
def test_nested_loops_that_write_to_a_tensor_of_the_call(inner):
    def sweeps(x):
        table, carried = x.clone(), x[0]
        for _ in range(9):
            for row in range(inner):
                carried = 0.5 * carried + table[row]
                table[row] += carried.sin()
            table[0] *= 0.5
        return table

    x = noise(12, 300, dtype=torch.float64)
    assert_compiles(sweeps, x)
    assert len(loops_in(torch.explain(sweeps)(x))) == 2


def test_the_gradient_of_rows_that_nested_loops_read():
    def function(x):
        state = x.clone()
        table = state + torch.arange(22).view(-1, 1) % 5
        for _ in range(9):
            for row in range(10):
                state = 0.4 * state + 0.1 * (table[row] + row).sin()
        return state

    x = noise(300, dtype=torch.float64).requires_grad_()
    losses = [f(x).square().sum() for f in (function, torch.compile(function))]
    expected, actual = (torch.autograd.grad(loss, x) for loss in losses)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("frames", [range(12), range(12)[::-1]])
def test_a_step_that_changes_between_calls_and_goes_backwards(frames):
    def function(x, hop):
        state = x[:4]
        for frame in frames:
            state = (0.5 * state.flip(0) + x[frame * hop : frame * hop + 4]).sin()
        return state

    x, ours = noise(200, dtype=torch.float64).requires_grad_(), torch.compile(function)
    for hop in (6, 3, 9, 5, 7, 11):
        results = [f(x, hop) for f in (ours, function)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*[torch.autograd.grad(each.sum(), x) for each in results])
