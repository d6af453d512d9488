"""A direct call is guarded by just what the function read, and repeats just what it wrote."""

import abc
import collections
import contextlib
import dis
import enum
import fractions
import functools
import gc
import itertools
import operator
import os
import sys
import types
import warnings
import weakref
from pathlib import Path

import numpy as np
import pytest

import stridewise as torch
from stridewise import nn
from stridewise.capture.direct import bytecode, cpython, instructions
from stridewise.eager.capturing.trust import trusted
from tests.compiled import assert_same, whole


def follows(make, direct=True):
    """`make()` gives a function of one tensor, and then changes to make between runs of calls."""

    def observe(compile):
        function, *changes = make()
        function, seen = compile(function), []
        for change in (lambda: None, *changes):
            change()
            seen += [function(whole(3)) for _ in range(4)]
            if compile is torch.compile:
                before = torch.stats(function).direct_calls
                seen.append(function(whole(3)))
                is_direct = torch.stats(function).direct_calls > before
                assert is_direct == direct, function._trace_cache.replay_reason
            else:
                seen.append(function(whole(3)))
        return seen

    assert_same(observe(torch.compile), observe(lambda function: function))


def directly(make):
    return lambda: follows(make)


def in_replay(make):
    return lambda: follows(make, direct=False)


@directly
def test_computed_attributes():
    class Config:
        def __getattribute__(self, name):
            return super().__getattribute__(type(self).aliases.get(name, name))

        def __getattr__(self, name):
            return len(name)

    config, Config.aliases = Config(), {}
    return (
        lambda x: x * config.width + getattr(config, "de" + "pth") + hasattr(x, "note"),
        lambda: setattr(config, "size", 7),
        lambda: Config.aliases.update(width="size"),
        lambda: setattr(config, "depth", -1),
        lambda: delattr(config, "size"),
    )


@directly
def test_attributes_that_are_items():
    class Options(dict):
        __getattr__ = dict.get

    class Both(dict):
        def __init__(self):
            self.__dict__ = self

    options, both = Options(gain=2), Both()
    both.shift = 1
    return (
        lambda x: x * (options.gain or 5) + both.shift,
        lambda: options.pop("gain"),
        lambda: both.update(shift=3),
    )


@directly
def test_enums_fractions_and_numpy_scalars():
    class Mode(enum.StrEnum):
        UP, DOWN = "up", "down"

    space = types.SimpleNamespace(mode=Mode.UP, share=fractions.Fraction(1, 4), width=np.int64(4))
    return (
        lambda x: x * float(space.share * 2) / np.sqrt(space.width) + len(space.mode.value),
        lambda: setattr(space, "mode", Mode.DOWN),
        lambda: setattr(space, "share", fractions.Fraction(3, 4)),
        lambda: setattr(space, "width", np.float32(16)),
    )


def test_the_environment(monkeypatch):
    def make():
        monkeypatch.delenv("STRIDEWISE_TEST_GAIN", raising=False)
        return (
            lambda x: x * int(os.environ.get("STRIDEWISE_TEST_GAIN", "2")),
            lambda: monkeypatch.setenv("STRIDEWISE_TEST_GAIN", "5"),
        )

    follows(make)


@directly
def test_what_c_code_reads_through_iterators():
    rows, table = [[1], [2, 3]], {"a": [1.0]}
    return (
        lambda x: x * sum(map(len, (row for row in rows))) + max(itertools.chain(*table.values())),
        lambda: rows[0].append(0),
        lambda: table["a"].append(4.0),
    )


@directly
def test_context_managers_and_exceptions():
    scale = {"by": 1}

    @contextlib.contextmanager
    def doubled():
        scale["by"] *= 2
        yield
        scale["by"] //= 2

    def function(x):
        with contextlib.ExitStack() as stack, contextlib.suppress(KeyError):
            stack.enter_context(doubled())
            x = x * scale["by"]
            x = x + scale["extra"]
        return x

    return function, lambda: scale.update(by=3), lambda: scale.update(extra=1)


@directly
def test_a_class_that_is_registered_later():
    class Scaled(abc.ABC):  # noqa: B024
        pass

    class Thing:
        pass

    thing = Thing()
    return lambda x: x * (2 if isinstance(thing, Scaled) else 3), lambda: Scaled.register(Thing)


@directly
def test_a_table_that_is_keyed_by_identity():
    class Key:
        pass

    keys = [Key(), Key()]
    by_object, by_address = {keys[0]: 2, keys[1]: 3}, {id(keys[0]): 5, id(keys[1]): 7}
    return lambda x: x * by_object[keys[0]] + by_address[id(keys[0])], keys.reverse


@directly
def test_a_weak_reference_that_dies():
    class Owner:
        gain = 2

    owners = [Owner()]
    reference = weakref.ref(owners[0])
    return lambda x: x * getattr(reference(), "gain", 3), owners.clear


@directly
def test_a_generator_that_an_operator_consumes():
    model = nn.ParameterList([whole(3)])
    return (
        lambda x: torch.autograd.grad(sum(x * each for each in model).sum(), model.parameters()),
        lambda: model.append(whole(3, seed=1)),
    )


@directly
def test_where_a_tensor_lies_in_its_storage():
    pool = torch.arange(12.0)
    space = types.SimpleNamespace(part=pool[:6])
    return (
        lambda x: x + space.part.as_strided((3,), (1,), 4),
        lambda: setattr(space, "part", pool[3:9]),
    )


def test_what_is_not_read_may_change():
    config, log = {"gain": 2, "step": 0}, []
    holder = types.SimpleNamespace(config=config, log=log, array=np.ones(3))
    compiled = torch.compile(lambda x: x * holder.config["gain"] + (holder.array is None))
    for step in range(10):
        config["step"], holder.noise = step, object()
        log.append(step)
        compiled(whole(3))
    assert torch.stats(compiled).direct_calls == 8


def test_stores_are_repeated():
    class Slotted:
        __slots__ = ("total",)

    def observe(compile):
        model, slotted, table, previous = nn.Linear(3, 3), Slotted(), {}, None
        model.register_buffer("mean", torch.zeros(3))
        nn.init.eye_(model.weight), nn.init.zeros_(model.bias)

        @compile
        def function(x):
            nonlocal previous
            model.last = model(x)
            model.mean = model.mean / 2 + x
            slotted.total, table["pair"] = x.sum(), (x, [x + 1])
            older, previous = previous, x * 2
            return older

        seen = []
        for seed in range(8):
            older = function(whole(3, seed=seed))
            model.last.sum().backward()
            seen.append((older, model.last, dict(model.named_buffers()), slotted.total, {**table}))
        return function, (seen, model.weight.grad)

    function, seen = observe(torch.compile)
    assert_same(seen, observe(lambda function: function)[1])
    assert torch.stats(function).direct_calls == 5


@in_replay
def test_a_default_dict_that_grows():
    counts = collections.defaultdict(int)
    return (lambda x: x + counts[len(counts)] + len(counts),)


@in_replay
def test_a_getter_that_is_written_in_c():
    class Box:
        size = property(operator.attrgetter("inner"))

    box = Box()
    box.inner = 2
    return lambda x: x * box.size, lambda: setattr(box, "inner", 3)


@in_replay
def test_a_special_method_that_is_a_partial():
    values = [1]

    class Sized:
        __len__ = staticmethod(functools.partial(len, values))

    sized = Sized()
    return lambda x: x * len(sized), lambda: values.append(1)


@in_replay
def test_data_that_is_rebound():
    weight = torch.ones(3)

    def function(x):
        weight.data = weight.data + x
        return weight.clone()

    return (function,)


def test_a_mode_that_is_left_on():
    compiled = torch.compile(lambda x: (torch.set_grad_enabled(False), x + 1)[1])
    for _ in range(5):
        with torch.enable_grad():
            compiled(whole(3))
            assert not torch.is_grad_enabled()


def test_numpy_warns_on_every_call():
    zero = np.float64(0)
    compiled = torch.compile(lambda x: x * (1 / zero))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(5):
            compiled(whole(3))
    assert len(caught) == 5


def test_an_entry_must_first_predict_a_call():
    """Here trust is misplaced, which only comparing two calls can show."""
    numbers = itertools.count()
    hidden = trusted(lambda: next(numbers))
    compiled = torch.compile(lambda x: x + hidden())
    assert [compiled(torch.zeros(())).item() for _ in range(6)] == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("rate", [np.float64(0.1), np.float32(0.1), fractions.Fraction(1, 10), 1])
@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adagrad"])
def test_any_kind_of_rate_reaches_the_graph(name, rate):
    def train(compile):
        weight = torch.full((3,), 5.0, dtype=torch.float64, requires_grad=True)
        optimizer = getattr(torch.optim, name)([weight], lr=rate, weight_decay=np.float32(0.25))

        @compile
        def step():
            optimizer.zero_grad()
            weight.square().sum().backward()
            optimizer.step()

        for number in range(10):
            step()
            optimizer.param_groups[0]["lr"] = rate * np.cos(number / 10) if number % 2 else rate
        return step, weight

    step, weight = train(torch.compile)
    assert_same(weight, train(lambda step: step)[1])
    assert torch.stats(step).direct_calls >= 7


def test_a_saved_operand_follows_its_data():
    def observe(compile):
        function, seen = compile(lambda x, weight: (x * weight).sin()), []
        for seed in range(7):
            x, weight = whole(3).requires_grad_(), whole(3, seed=1).requires_grad_()
            result = function(x, weight)
            if seed > 4:
                weight.data = whole(3, seed=seed)
            result.sum().backward()
            seen.append((x.grad, weight.grad))
        return seen

    assert_same(observe(torch.compile), observe(lambda function: function))


def test_arguments_are_freed_without_the_collector():
    @torch.compile
    def step(model, optimizer, loss):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    def train():
        model, x = nn.Linear(3, 2), torch.ones(3)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(5):
            step(model, optimizer, lambda: model(x).sum())
        return [weakref.ref(each) for each in (model, optimizer, model.weight._storage)]

    gc.disable()
    try:
        assert not any(each() for each in train() + train())
    finally:
        gc.enable()
    assert torch.stats(step).direct_calls == 2 + 4


def test_a_debugger_keeps_its_hook_and_sees_every_call():
    compiled, lines = torch.compile(lambda x: x + 1), []
    hook, before = lambda frame, *_: lines.append(frame.f_code.co_name), sys.gettrace()
    sys.settrace(hook)
    try:
        for _ in range(4):
            compiled(torch.ones(3))
        assert sys.gettrace() is hook
    finally:
        sys.settrace(before)
    assert lines.count("<lambda>") >= 4 and "debugger" in compiled._trace_cache.replay_reason


def test_without_a_known_layout_every_call_is_replayed(monkeypatch):
    monkeypatch.setattr(cpython, "LAYOUT", None)
    follows(lambda: (lambda x: x + 1,), direct=False)


def test_the_stack_of_any_code_can_be_followed():
    """Depths must agree wherever paths join, and end at one value, in all of a large library."""
    waiting = [
        compile(path.read_text(encoding="utf-8"), str(path), "exec")
        for module in (collections, contextlib, enum, fractions, dis)
        for path in [Path(module.__file__)]
    ]
    returns = 0
    for code in waiting:
        waiting += [each for each in code.co_consts if isinstance(each, types.CodeType)]
        depths = bytecode.Analysis(code)._depths(code)
        for each in dis.get_instructions(code):
            if each.opname == "RETURN_VALUE" and each.offset in depths:
                assert depths[each.offset] == 1
                returns += 1
    assert returns > 300
    assert not bytecode.INERT & instructions.RULES.keys()
