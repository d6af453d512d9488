"""The direct tier skips a function's body. Each test checks the results, and which tier ran."""

import collections
import contextlib
import copy
import dataclasses
import functools
import gc
import math
import random
import sys
import types
import weakref

import numpy as np
import pytest

import stridewise as torch
import stridewise.nn.functional as F
from stridewise import nn
from stridewise.testing import assert_close

GAIN = 2.0


def cache_of(compiled):
    return getattr(compiled, "_compiled", compiled)._trace_cache


def ramp(*shape):
    return torch.arange(math.prod(shape), dtype=torch.float32).reshape(shape) / 4


def check(function, compiled, *args, direct=True, **kwargs):
    """Call until the tier has settled; the very first call follows any change."""
    for _ in range(4):
        before = cache_of(compiled).direct_calls
        assert_close(compiled(*args, **kwargs), function(*args, **kwargs), equal_nan=True)
    assert (cache_of(compiled).direct_calls > before) == direct, cache_of(compiled).replay_reason


def follows(function, changes, *args):
    compiled = torch.compile(function)
    check(function, compiled, *args)
    for change in changes:
        change()
        check(function, compiled, *args)


def test_globals_and_shadowed_builtins(monkeypatch):
    rebind = functools.partial(monkeypatch.setitem, globals())
    changes = [
        lambda: rebind("GAIN", 3),
        lambda: rebind("GAIN", ramp(3)),
        lambda: rebind("abs", lambda x: -x),
        lambda: monkeypatch.setattr(math, "pi", 3.0),
    ]
    follows(lambda x: abs(x) * GAIN + math.pi, changes, ramp(3))


def test_cells_defaults_and_code():
    shift = 1

    def helper(x, power=2, *, sign=1):
        return sign * (x + shift) ** power

    def other(x, power=2, *, sign=1):
        return x - shift

    def rebind():
        nonlocal shift
        shift = -0.5

    changes = [
        rebind,
        lambda: setattr(helper, "__defaults__", (3,)),
        lambda: helper.__kwdefaults__.update(sign=-1),
        lambda: setattr(helper, "__code__", other.__code__),
    ]
    follows(lambda x: helper(x), changes, ramp(3))


def test_attributes_at_every_level():
    class Base:
        rate = 2.0

        def __call__(self, x):
            return x * self.scaled

        @property
        def scaled(self):
            return self.rate / 2

    class Child(Base):
        pass

    class Other(Base):
        rate = 11.0

    owner = Child()
    changes = [
        lambda: setattr(Base, "rate", 3.0),
        lambda: setattr(Child, "rate", 5.0),
        lambda: setattr(owner, "rate", 7.0),
        lambda: delattr(owner, "rate"),
        lambda: setattr(Child, "__call__", lambda self, x: x + self.rate),
        lambda: setattr(owner, "__class__", Other),
    ]
    follows(lambda x: owner(x), changes, ramp(3))


def test_containers_slots_and_partials():
    @dataclasses.dataclass(slots=True)
    class Config:
        terms: list

    table = collections.OrderedDict(a=1.0, b=2.0)
    space = types.SimpleNamespace(config=Config([1.0]), scale=functools.partial(torch.mul, other=2))

    def function(x):
        for term in [*space.config.terms, *table.values()]:
            x = space.scale(x) + term
        return x

    changes = [
        lambda: space.config.terms.append(4.0),
        lambda: space.config.terms.reverse(),
        lambda: table.move_to_end("a"),
        lambda: space.scale.keywords.update(other=-1),
        lambda: setattr(space.config, "terms", (9.0,)),
    ]
    follows(function, changes, ramp(3))


def test_scalars_compare_by_type_and_bits():
    def function(x, k):
        return x + k, 1 / (x * 1.0 * k)

    compiled, x = torch.compile(function), torch.tensor([True, False])
    for k in (1, 1.0, True, 0.0, -0.0, math.nan):
        check(function, compiled, x, k)


def test_keywords_and_fresh_containers():
    Span = collections.namedtuple("Span", "low high")

    @dataclasses.dataclass
    class Batch:
        data: object
        notes: list

    compiled = torch.compile(lambda batch, *, span: Batch(batch.data.clamp(*span), [span.low]))
    results = [compiled(Batch(ramp(5) + i, []), span=Span(1, 3)) for i in range(5)]
    assert cache_of(compiled).direct_calls == 3
    assert len({id(each.notes) for each in results}) == 5
    assert_close(results[-1].data, (ramp(5) + 4).clamp(1, 3))


def test_aliasing_is_guarded():
    def function(target, other):
        target.sub_(10)
        return other * 3 + (target is other)

    compiled = torch.compile(function)
    for start in (5, 5, 5, 5, 1, 1, 1, 2, 0, None, None, None, 5):
        results = []
        for run in (function, compiled):
            pool = ramp(10)
            target = pool[:5]
            other = target if start is None else pool[start : start + 5]
            results.append((run(target, other), pool, pool._version))
        assert_close(*results)
    assert cache_of(compiled).direct_calls >= 3


def test_two_storages_over_one_array():
    compiled = torch.compile(lambda a, b: (a.add_(1), b * 2)[1])
    for _ in range(4):
        compiled(ramp(4), ramp(4))
    array = np.zeros(4, np.float32)
    assert compiled(torch.from_numpy(array), torch.from_numpy(array)).tolist() == [2] * 4


def test_shared_memory_is_read_in_place():
    array = np.arange(6, dtype=np.float32)
    x = torch.from_numpy(array)
    follows(lambda x: x[1:] * x[:-1] + x.sum(), [lambda: array.__imul__(-2)], x)


def test_returned_views_follow_their_argument():
    compiled, pool = torch.compile(lambda x: (x[1:].view(2, 2).t(), x, x.detach())), ramp(16)
    for start in (0, 0, 0, 3, 11):
        given = pool[start : start + 5]
        view, same, detached = compiled(given)
        assert (view.storage_offset(), view.stride()) == (start + 1, (1, 2))
        assert view._base is given._base and same is given and detached._base is None
        version = pool._version
        view.add_(1)
        assert pool._version == detached._version == version + 1
    assert cache_of(compiled).direct_calls == 3


def test_a_bad_index_runs_the_body():
    def function(early, late, index):
        early.add_(1)
        picked = late[index + 1]
        late.add_(1)
        return picked

    compiled, early, late = torch.compile(function), torch.zeros(3), torch.zeros(3)
    for _ in range(4):
        compiled(early, late, torch.tensor([1]))
    with pytest.raises(IndexError):
        compiled(early, late, torch.tensor([2]))
    assert (early[0], late[0], cache_of(compiled).direct_calls) == (5, 4, 2)


def test_random_stream_is_that_of_eager():
    generator = torch.Generator()

    def function(x):
        torch.rand(3)
        return F.dropout(x, 0.5) + torch.rand(8, generator=generator)

    def stream(run):
        torch.manual_seed(1), generator.manual_seed(2)
        return [run(torch.ones(8)) for _ in range(5)], torch.rand(2)

    compiled = torch.compile(function)
    assert_close(stream(compiled), stream(function), rtol=0, atol=0)
    assert cache_of(compiled).direct_calls == 3


def with_state():
    seen, rates, array = set(), iter(range(100)), np.ones(3)

    def adds(x):
        seen.add(len(seen))
        return x + len(seen)

    def breaks_after_a_write(x):
        x.mul_(1)
        return x + 1 if x.sum() > 0 else x

    def seeds(x):
        torch.manual_seed(0)
        return x + torch.rand(3)

    def imports(x):
        with contextlib.suppress(ImportError):
            import no_such_module  # noqa: F401
        return x + 1

    return {
        "adds": (adds, "changes Python objects"),
        "seeds": (seeds, "manual_seed`"),
        "imports": (imports, "import"),
        "iterator": (lambda x: x + next(rates), "`rates`"),
        "array": (lambda x: x + float(array[0]), "ndarray"),
        "random": (lambda x: x + random.random() * 0, "`random`"),
        "item": (lambda x: x + torch.rand(()).item() * 0, "item()"),
        "break": (breaks_after_a_write, "bool()"),
        "offset": (lambda x: x + x.storage_offset(), "storage_offset"),
        "constant": (lambda x: torch.tensor([1.0, 2.0]).add_(x[0]), "made from Python data"),
    }


@pytest.mark.parametrize("name", with_state())
def test_what_cannot_be_proved_stays_in_replay_and_says_why(name):
    (function, reason), (twin, _) = with_state()[name], with_state()[name]
    compiled = torch.compile(function)
    check(twin, compiled, ramp(3), direct=False)
    assert cache_of(compiled).direct_calls == 0
    assert reason in cache_of(compiled).replay_reason


@dataclasses.dataclass
class Config:
    width: int = 8
    layers: int = 2


class Model(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.layers = nn.ModuleList(
            nn.Linear(config.width, config.width) for _ in range(config.layers)
        )
        self.tail = nn.Sequential(nn.BatchNorm1d(config.width), nn.Dropout(0.25), nn.GELU())

    def forward(self, x):
        assert x.shape[1] == self.config.width, f"{x.shape} does not fit {self.config}"
        for layer in self.layers:
            x = layer(x).tanh() / math.sqrt(self.config.width) + torch.tensor([0.5])
        with contextlib.nullcontext():
            return self.tail(x)


def test_modules_follow_every_change():
    model = Model(Config()).double()
    twin, compiled = copy.deepcopy(model), torch.compile(model)
    changes = [
        lambda m: None,
        lambda m: m.eval(),
        lambda m: m.layers[0].weight.data.mul_(2),
        lambda m: setattr(m.layers[1], "bias", None),
        lambda m: m.layers.append(nn.ReLU()),
        lambda m: m.tail.register_forward_hook(lambda module, args, output: output * -4),
        lambda m: m.layers[0].requires_grad_(False),
    ]
    for change in changes:
        for seed in range(4):
            before, observed = cache_of(compiled).direct_calls, []
            for run, owner in ((compiled, model), (twin, twin)):
                if seed == 0:
                    change(owner)
                torch.manual_seed(seed)
                output = run(torch.randn(5, 8, dtype=torch.float64))
                output.square().sum().backward()
                observed.append((output, owner.state_dict(), [p.grad for p in owner.parameters()]))
            assert_close(*observed)
        if not model.tail._forward_hooks:
            assert cache_of(compiled).direct_calls > before, cache_of(compiled).replay_reason


def test_a_cache_is_written_directly():
    def step(cache, position, key):
        cache.index_copy_(0, position, key)
        return cache.sum(0)

    compiled, cache = torch.compile(step), torch.zeros(6, 4)
    for at in range(6):
        total = compiled(cache, torch.tensor([at]), torch.ones(1, 4))
        assert total.tolist() == [at + 1] * 4
    assert cache_of(compiled).direct_calls == 4


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop", "Adagrad", "Adadelta"])
def test_a_whole_step_runs_directly_while_its_rate_changes(name):
    def train(wrap):
        torch.manual_seed(0)
        model = Model(Config()).double()
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01, weight_decay=0.1)

        @wrap
        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            return loss

        losses = []
        for number in range(12):
            optimizer.param_groups[0]["lr"] *= 0.8
            optimizer.param_groups[0]["weight_decay"] = 0.1 if number < 8 else 0.3
            losses.append(step(torch.randn(5, 8, dtype=torch.float64)))
        with pytest.raises(RuntimeError, match="second time"):
            losses[-1].backward()
        grads = [p.grad for p in model.parameters()]
        return step, (losses, model.state_dict(), grads, optimizer.state_dict()["state"])

    step, observed = train(torch.compile)
    assert_close(observed, train(lambda step: step)[1])
    assert cache_of(step).direct_calls >= 7


def differentiable(x, w):
    return (x * w).sin().exp() * (x + 1)


def warm():
    compiled = torch.compile(differentiable)
    for _ in range(4):
        compiled(ramp(3), ramp(3).requires_grad_()).sum().backward()
    return compiled


def second_derivative(run, x, w):
    (first,) = torch.autograd.grad(run(x, w).sum(), w, create_graph=True)
    return first, torch.autograd.grad(first.sum(), w)


def twice(run, x, w):
    y = run(x, w)
    y.backward(ramp(3), retain_graph=True)
    y.sum().backward()
    with pytest.raises(RuntimeError, match="second time"):
        y.sum().backward()
    return w.grad


def saved_input_changes(run, x, w):
    y = run(x, w)
    x.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()
    return y


def unsaved_input_changes(run, x, w):
    y = run(x, w)
    w.data.add_(1)
    y.sum().backward()
    return w.grad


def output_is_changed_and_hooked(run, x, w):
    y = run(x, w)
    y.register_hook(lambda grad: grad * 2)
    y[1:].mul_(3)
    y.sum().backward()
    return w.grad


def inside_another_compiled_call(run, x, w):
    torch.compile(lambda y: y.sum().backward())(run(x, w))
    return w.grad


@pytest.mark.parametrize(
    "use",
    [
        second_derivative,
        twice,
        saved_input_changes,
        unsaved_input_changes,
        output_is_changed_and_hooked,
        inside_another_compiled_call,
    ],
)
def test_the_tape_of_a_direct_call(use):
    compiled = warm()
    results = [use(run, ramp(3), ramp(3).requires_grad_()) for run in (compiled, differentiable)]
    assert_close(*results)
    assert cache_of(compiled).direct_calls == 3


def test_the_backward_pass_is_direct_too():
    compiled, formulas = warm(), []
    y = compiled(ramp(3), ramp(3).requires_grad_()).sum()
    sys.setprofile(lambda frame, event, _: formulas.append(frame.f_code.co_name))
    try:
        y.backward()
    finally:
        sys.setprofile(None)
    assert "entry" in formulas and "unfold" not in formulas


def test_ambient_state_is_guarded():
    def function(x, w):
        return x @ w + torch.ones(1) * 0.5

    compiled, x, w = torch.compile(function), ramp(2, 2), ramp(2, 2).requires_grad_()
    check(function, compiled, x, w)
    with torch.no_grad():
        assert not compiled(x, w).requires_grad
    with torch.autocast("cpu"):
        check(function, compiled, x + 1 / 3, w)
    torch.set_default_dtype(torch.float64)
    try:
        check(function, compiled, x, w)
    finally:
        torch.set_default_dtype(torch.float32)


def heads(x, w, unused):
    trunk = (x * w).tanh()
    logits = trunk.exp()
    return logits, logits.log_softmax(0)[0], trunk.square(), unused.sin()


@pytest.mark.parametrize("direct", [False, True])
def test_gradients_among_several_results(direct):
    def observe(run):
        w, unused = ramp(3).requires_grad_(), ramp(3).requires_grad_()
        logits, loss, square, _ = run(ramp(3), w, unused)
        (between,) = torch.autograd.grad(loss, logits, retain_graph=True)
        logits.retain_grad()
        (loss + square.sum()).backward()
        return between, logits.grad, w.grad, unused.grad

    compiled = torch.compile(heads)
    for _ in range(5 if direct else 1):
        assert_close(observe(compiled), observe(heads))
    assert cache_of(compiled).direct_calls == 3 * direct


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.GRU(8, 8),
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, dropout=0), 1),
        lambda: nn.Sequential(nn.Conv1d(2, 2, 3), nn.GroupNorm(1, 2), nn.ReLU(inplace=True)),
    ],
)
def test_built_in_layers_run_directly(make):
    module = make()
    check(module, torch.compile(module), torch.randn(3, 2, 8))


@pytest.mark.parametrize(
    "step",
    [
        lambda x, y: nn.CrossEntropyLoss()(x, y),
        lambda x, y: nn.CrossEntropyLoss(x[0].abs(), reduction="sum")(x, y),
        lambda x, y: nn.MSELoss()(x, x * 2),
        lambda x, y: nn.ReLU()(x),
        lambda x, y: nn.Dropout(0.0)(x),
        lambda x, y: nn.AvgPool1d(2)(x),
        lambda x, y: nn.Sequential(nn.Flatten(0), nn.Softmax(dim=0), nn.Tanh())(x),
    ],
)
def test_a_stateless_layer_may_be_built_in_the_step(step):
    check(step, torch.compile(step), ramp(2, 4) - 1, torch.tensor([3, 0]))


def test_the_settings_of_a_layer_built_in_the_step_are_followed():
    given = {}
    changes = [lambda: given.update(negative_slope=0.5), lambda: given.update(negative_slope=2)]
    follows(lambda x: nn.LeakyReLU(**given)(x), changes, ramp(4) - 1)


def test_a_layer_that_outlives_the_step_is_new_each_time():
    compiled = torch.compile(lambda x: (x + 1, nn.CrossEntropyLoss()))
    layers = [compiled(ramp(3))[1] for _ in range(6)]
    for number, layer in enumerate(layers):
        layer.register_buffer("number", torch.tensor(number))
    assert [int(layer.number) for layer in layers] == list(range(6))


def test_a_weak_reference_to_an_older_object_or_with_a_callback_stays_in_replay():
    older, deaths = nn.ReLU(), []
    for step in (
        lambda x: weakref.ref(older)()(x),
        lambda x: x + (weakref.ref(nn.ReLU(), deaths.append) is None),
    ):
        check(step, torch.compile(step), ramp(3), direct=False)


def test_parameter_lists_are_followed():
    scales = nn.ParameterList([ramp(3)])
    follows(lambda x: x * sum(scales), [lambda: scales.append(ramp(3) + 1)], ramp(3))


def test_a_part_of_the_tape_may_die_during_the_call():
    def function(w):
        w.exp().sin()
        return w.cos()

    follows(function, [], ramp(3).requires_grad_())


def test_equal_tuples_may_or_may_not_be_one():
    def function(x, a, b):
        return x + (a is b)

    compiled, pair = torch.compile(function), (1, 2)
    for other in (pair, tuple(range(1, 3)), pair):
        check(function, compiled, ramp(3), pair, other)


@pytest.mark.parametrize("is_enabled", [False, True])
@pytest.mark.parametrize("then", [lambda: None, gc.enable, gc.disable])
def test_watching_leaves_the_collector_as_the_program_has_it(is_enabled, then):
    def function(x):
        was_enabled = gc.isenabled()
        then()
        return was_enabled

    def outcome(function):
        gc.enable() if is_enabled else gc.disable()
        torch.compile(torch.neg)(ramp(3))
        return function(ramp(3)), gc.isenabled()

    try:
        assert outcome(torch.compile(function)) == outcome(function)
    finally:
        gc.enable()


def test_a_loop_that_tests_a_value_compiles_once_for_any_count_of_trips():
    def halve(x, step, keeps):
        kept = []
        while x.max() > 1:
            x = (half := x / 2) - step
            kept.append(half if keeps(len(kept)) else None)
            del half
        return x, [each for each in kept if each is not None]

    compiled, counts = torch.compile(halve), []
    for power in range(10, 40):
        args = ramp(5) * 2.0**power, 1 / min(power, 20), lambda trip: trip % 3 == 0
        assert_close(compiled(*args), halve(*args))
        counts.append(torch.stats(compiled).graphs_compiled)
    assert counts[-1] == counts[2]


@pytest.mark.parametrize("columns", [range(12), range(10, -1, -2), (0, 1, 5)], ids=str)
def test_the_indices_of_every_trip_are_checked_and_no_others(columns):
    def function(table, tokens):
        return sum(table[tokens[:, at]] for at in columns)

    compiled, table = torch.compile(function), torch.arange(5.0)
    tokens = torch.arange(36).view(3, 12) % 5
    for _ in range(4):
        compiled(table, tokens)
    for column in range(12):
        spoiled, before = tokens.clone(), torch.stats(compiled).direct_calls
        spoiled[2, column] = 5
        if column in columns:
            with pytest.raises(IndexError, match="index 5"):
                compiled(table, spoiled)
        else:
            assert torch.equal(compiled(table, spoiled), function(table, spoiled))
            assert torch.stats(compiled).direct_calls == before + 1
        assert torch.equal(compiled(table, tokens), function(table, tokens))
