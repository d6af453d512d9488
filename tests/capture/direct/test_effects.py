"""Direct calls of functions that change objects, return objects, import, or look at values."""

import collections
import contextvars
import copy
import dataclasses
import functools
import inspect
import os
import sys
import types

import numpy as np
import pytest

import stridewise as torch
from stridewise import nn
from tests.cases.python_state import in_threads
from tests.compiled import assert_same, assert_steps_agree, leaf, noise, outcome

X = noise(3)


def calls_directly(function, *args, calls=8):
    compiled = torch.compile(function)
    results = [compiled(*args) for _ in range(calls)]
    assert torch.stats(compiled).direct_calls, torch.explain(function)(*args).replay_reason
    return compiled, results[-1]


def appends():
    log = []
    return lambda x: log.append((x * 2, "seen")), lambda: log


def replaces_an_element():
    cache = [X, X]
    return lambda x: cache.__setitem__(1, cache[1] + x), lambda: cache


def counts_in_a_list():
    count = [0]

    def function(x):
        count[0] += 2
        return x * count[0]

    return function, lambda: count


def counts_in_a_cell():
    count = 0.0

    def function(x):
        nonlocal count
        count += 0.5
        return x * count

    return function, lambda: count


def counts_in_a_slot():
    @dataclasses.dataclass(slots=True)
    class Clock:
        ticks: int = -20

    def function(x):
        clock.ticks += 1
        return x + clock.ticks

    clock = Clock()
    return function, lambda: clock.ticks


def moves_a_key():
    table = {"a": X}

    def function(x):
        (key,) = table
        table["b" if key == "a" else "a"] = table.pop(key) + x

    return function, lambda: table


def rotates_a_window():
    window = [X, X * 2, X * 3]

    def function(x):
        window.append(window.pop(0) + x)

    return function, lambda: window


@pytest.mark.parametrize(
    "make",
    [appends, replaces_an_element, counts_in_a_list, counts_in_a_cell, counts_in_a_slot,
     moves_a_key, rotates_a_window],
)  # fmt: skip
def test_a_side_effect_is_repeated(make):
    def prepare():
        function, state = make()
        return function, lambda step: (step(noise(3, seed=1)), state())

    assert assert_steps_agree(prepare, calls=12) >= 5


def test_a_counter_under_two_equal_keys():
    def function(counts):
        counts[1] += 1
        counts[np.int64(1)] += 1

    compiled, counts = torch.compile(function), {1: 0}
    for _ in range(12):
        compiled(counts)
    assert counts == {1: 24}


def test_no_thread_loses_a_count_or_an_item():
    state = types.SimpleNamespace(count=0, log=[])

    def function(x):
        state.count += 1
        state.log.append(None)
        return x * 2

    compiled, _ = calls_directly(function, torch.ones(100_000))
    in_threads(lambda k: [compiled(torch.ones(100_000)) for _ in range(200)], 4)
    assert state.count == len(state.log) == 808


@dataclasses.dataclass
class Output(collections.OrderedDict):
    logits: object = None

    def __post_init__(self):
        self["logits"] = self.logits


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    logits: object


class Items(list):
    pass


RESULTS = {
    "ordered": (Output, lambda found: (found.logits, dict(found))),
    "slots": (Slotted, lambda found: found.logits),
    "list": (lambda x: Items([x]), list),
    "namespace": (lambda x: types.SimpleNamespace(x=x), vars),
    "deque": (lambda x: collections.deque([x], 3), lambda found: (*found, found.maxlen)),
    "default": (lambda x: collections.defaultdict(list, x=x), lambda found: (found[0], found["x"])),
    "constant": (lambda x: torch.tensor([1.0, 2.0]), lambda found: found.add_(1)),
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_of_any_plain_class(name):
    wrap, look = RESULTS[name]
    compiled, _ = calls_directly(lambda x: wrap(x * 2), X)
    for x in (X + 1, X + 2):
        assert type(compiled(x)) is type(wrap(x))
        assert_same(look(compiled(x)), look(wrap(x * 2)))


def test_an_import_follows_the_table_of_modules(monkeypatch):
    def function(x):
        from os import path

        import settings

        return x * settings.scale + len(path.sep)

    for scale in (2, 3):
        module = types.ModuleType("settings")
        module.scale = scale
        monkeypatch.setitem(sys.modules, "settings", module)
        compiled = calls_directly(function, X)[0] if scale == 2 else compiled  # noqa: F821
        assert_same(compiled(X), X * scale + 1)


def test_the_environment(monkeypatch):
    compiled, _ = calls_directly(lambda x: x * int(os.environ.get("SCALE_OF_A_TEST", "2")), X)
    monkeypatch.setenv("SCALE_OF_A_TEST", "5")
    assert_same(compiled(X), X * 5)


def test_a_context_variable():
    scale, inner = contextvars.ContextVar("scale", default=2), contextvars.ContextVar("inner")

    def function(x):
        token = inner.set(x + 1)
        try:
            return inner.get() * scale.get()
        finally:
            inner.reset(token)

    compiled, _ = calls_directly(function, X)
    scale.set(7)
    assert_same(compiled(X), (X + 1) * 7)
    leaking = torch.compile(lambda x: (inner.set(x * 2), x)[1])
    for x in (X, X, X, X + 1):
        leaking(x)
    assert_same(inner.get(), (X + 1) * 2)


def test_an_error_that_passes_through_python_methods():
    class Base:
        def __getattribute__(self, name):
            return object.__getattribute__(self, name)

    class Config(Base):
        def __getattribute__(self, name):
            return super().__getattribute__(name)

    config = Config()
    compiled, _ = calls_directly(lambda x: x * getattr(config, "scale", 2), X)
    config.scale = 3
    assert_same(compiled(X), X * 3)


def test_a_signature_and_a_deep_copy():
    class Config:
        pass

    def layer(a, b=1):
        pass

    def function(x):
        own = copy.deepcopy(config)
        own.widths.append(1)
        return x * sum(own.widths) * len(inspect.signature(layer).parameters)

    config = Config()
    config.widths = [1, 2]
    compiled, _ = calls_directly(function, X)
    config.widths[0] = 5
    assert_same(compiled(X), X * 8 * 2)
    layer.__wrapped__ = lambda a, b, c: None
    assert_same(compiled(X), X * 8 * 3)


class Cube(torch.autograd.Function):
    factor = 3

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return grad * Cube.factor * ctx.saved_tensors[0] ** 2


def test_a_custom_function(monkeypatch):
    assert_same(calls_directly(Cube.apply, X)[1], X**3)
    x = X.clone().requires_grad_()
    compiled, (found,) = calls_directly(lambda: torch.autograd.grad(Cube.apply(x).sum(), x))
    assert_same(found, 3 * X**2)
    monkeypatch.setattr(Cube, "factor", 5)
    assert_same(compiled()[0], 5 * X**2)


class Gated(torch.autograd.Function):
    """It keeps an operand, a result and a temporary, and tells of each backward pass."""

    @staticmethod
    def forward(ctx, x, gain, log):
        ctx.gain, ctx.log, ctx.signs = gain, log, x.sign()
        ctx.save_for_backward(x, result := x.exp(), x.cos(), None)
        return result, x * 2

    @staticmethod
    def backward(ctx, first, second):
        x, result, cosine, _ = ctx.saved_tensors
        ctx.log.append((ctx.gain, x.requires_grad, cosine.requires_grad))
        return first * result * x * ctx.gain + second * cosine * ctx.signs, None, None


def gated(w, log):
    a, b = Gated.apply(w.sin(), 2, log)
    return Gated.apply(a * b, 3, log)[0] + a, Gated.apply(w, 4, log)[1]


def twice(results, w):
    (slope,) = torch.autograd.grad(results[0].sum(), w, create_graph=True)
    return slope.detach(), torch.autograd.grad(slope.sum(), w)


@pytest.mark.parametrize(
    "then",
    [
        lambda results, w: torch.autograd.grad(sum(results).sum(), w),
        lambda results, w: torch.autograd.grad(results[1].sum(), w),
        lambda results, w: [outcome(results[0].sum().backward) for _ in range(2)],
        lambda results, w: (w.detach().add_(1), outcome(results[1].sum().backward)),
        lambda results, w: (results[1].grad_fn.name(), results[1].grad_fn.saved_tensors[0] is w),
        twice,
    ],
)
def test_a_custom_function_stays_on_the_tape(then):
    compiled = torch.compile(gated)
    for _ in range(6):
        found = []
        for function in (compiled, gated):
            w, log = leaf(5), []
            found.append((then(function(w, log), w), w.grad, log))
        assert_same(*found)
    assert torch.stats(compiled).direct_calls == 4


def test_a_branch_on_a_value_is_checked_on_every_call():
    def function(x, state):
        y = x * 2
        state.add_(y + 1 if (y > 0).any() else y - 1)
        return y

    compiled, states = torch.compile(function), [torch.zeros(3), torch.zeros(3)]
    for sign in (1, 1, 1, 1, -1, -1, -1, 1, -1, 1):
        x = X.abs() * sign
        assert_same(compiled(x, states[0]), function(x, states[1]))
        assert_same(*states)
    assert torch.stats(compiled).direct_calls == 6


def test_branches_that_cannot_be_predicted_stop_being_guessed():
    def halve(x):
        while x.sum() > 1:
            x = x / 2
        return x

    compiled = torch.compile(halve)
    for power in [*range(2, 8), *range(2, 8)] * 20:
        assert compiled(torch.tensor([2.0**power])) == 1
    before = torch.stats(compiled).direct_calls
    for _ in range(3):
        compiled(torch.tensor([4.0]))
    assert before == torch.stats(compiled).direct_calls
    assert "too often another way" in torch.explain(compiled)(torch.ones(1)).replay_reason


def test_a_bad_index_after_a_split_runs_the_body():
    def function(x, shift):
        return x[x.sort().indices + shift] * 2

    compiled, _ = calls_directly(function, X, torch.tensor(0))
    with pytest.raises(IndexError):
        compiled(X, torch.tensor(1))


def test_a_stencil_on_memory_that_numpy_shares():
    def function(u):
        u[1:-1] = 0.5 * (u[2:] + u[:-2])
        u[1:] = u[:-1].clone()
        u[0] = 1
        return u.sum()

    arrays, compiled = [np.arange(9.0) ** 2, np.arange(9.0) ** 2], torch.compile(function)
    for _ in range(6):
        assert_same(compiled(torch.from_numpy(arrays[0])), function(torch.from_numpy(arrays[1])))
        np.testing.assert_array_equal(*arrays)
    assert torch.stats(compiled).direct_calls == 4


def test_a_recurrent_model_whose_state_is_a_result_too():
    def prepare():
        torch.manual_seed(0)
        lstm = nn.LSTM(4, 4, num_layers=2).double()

        def run(step):
            out, (h, c) = step(noise(12, 2, 4, dtype=torch.float64))
            weights, loss = [*lstm.parameters()], out.sum() + (h * c).sum()
            recorded = torch.autograd.grad(loss, weights, create_graph=True)
            return recorded, torch.autograd.grad(loss, [*weights, h])

        return lstm, run

    assert assert_steps_agree(prepare) == 4


def test_an_argument_that_is_made_to_require_grad():
    def function(x):
        (slope,) = torch.autograd.grad(x.requires_grad_().pow(3).sum(), x, create_graph=True)
        return slope.square().sum()

    compiled = torch.compile(function)
    for n in range(5, 13):
        x = noise(n)
        compiled(x).backward()
        assert x.requires_grad
        assert_same(x.grad, 36 * noise(n) ** 3)
    assert torch.stats(compiled).direct_calls == 4


def test_a_function_that_remembers_its_answers():
    scales, warned = [2], []

    @functools.cache
    def table(length, *, start):
        return torch.arange(start, start + length) * scales[0]

    class Logger:
        @functools.cache  # noqa: B019
        def warn_once(self, text):
            warned.append(text)

    logger = Logger()
    compiled, _ = calls_directly(lambda x: (logger.warn_once("old"), x * table(3, start=1))[1], X)
    scales[0] = 5
    assert_same(compiled(X), X * torch.tensor([2, 4, 6]))
    table.cache_clear(), Logger.warn_once.cache_clear()
    assert_same(compiled(X), X * torch.tensor([5, 10, 15]))
    assert warned == ["old", "old"]


def test_the_keys_of_a_dict():
    table = {"a": 2}
    compiled, _ = calls_directly(lambda x: x * ("b" in table.keys()), X)  # noqa: SIM118
    table["b"] = 1
    assert_same(compiled(X), X)


def test_a_loss_that_differentiates_by_a_leaf_of_its_own():
    def prepare():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)).double()

        def residual():
            x = torch.rand(5, 1, dtype=torch.float64, requires_grad=True)
            (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
            return (slope - x).square().mean()

        return residual, lambda step: (step().backward(), net[0].weight.grad)

    assert assert_steps_agree(prepare) == 4


def test_a_constant_that_is_used_and_also_returned():
    def prepare():
        weight = leaf(2)

        def function():
            constant = torch.tensor([1.0, 2.0])
            return constant, constant * weight

        def run(step):
            constant, product = step()
            return product, torch.autograd.grad(product.sum(), weight), constant.add_(1)

        return function, run

    assert assert_steps_agree(prepare) == 4


def hooks_in_order(x, a, b):
    seen = []
    a.register_hook(lambda grad: seen.append("a"))
    b.register_hook(lambda grad: seen.append("b"))
    (a + b).sum().backward()
    return seen


def a_hooked_node_in_two_passes(x, a, b):
    a.grad_fn.register_prehook(lambda grads: None)
    return [torch.autograd.grad(a.sum(), x, retain_graph=True) for _ in range(3)]


def a_second_derivative_by_a_result(x, a, b):
    (slope,) = torch.autograd.grad(a.sum(), x, create_graph=True)
    return torch.autograd.grad((slope + a).sum(), a)


def a_penalty_with_a_hooked_node(x, a, b):
    a.grad_fn.register_prehook(lambda grads: None)
    (slope,) = torch.autograd.grad(a.sum(), x, create_graph=True)
    return torch.autograd.grad((slope + a).sum(), x)


@pytest.mark.parametrize(
    "use",
    [hooks_in_order, a_hooked_node_in_two_passes, a_second_derivative_by_a_result,
     a_penalty_with_a_hooked_node],
)  # fmt: skip
def test_the_pieces_of_a_tape(use):
    def run(step):
        x = leaf(3)
        return use(x, *step(x))

    assert assert_steps_agree(lambda: (lambda x: (x.exp().sin().tanh(), x.cos()), run)) == 4
