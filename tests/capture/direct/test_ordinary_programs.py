"""Ordinary programs, each aimed at something that the direct tier could take for granted."""

import copy
import dataclasses
import functools
import gc
import operator
import subprocess
import sys
import types
import typing
import weakref

import pytest

import stridewise as torch
from stridewise import nn
from stridewise.func import grad, jvp, vjp, vmap
from tests.compiled import as_in_eager, assert_same, outcome, repeated, whole


def agrees(make):
    """`make()` gives a function of one tensor, and then changes to make between runs of calls."""

    def scenario(compile):
        function, *changes = make()
        function, seen = compile(function), []
        for change in (lambda: None, *changes):
            change()
            seen += repeated(function, whole(3))
        return seen

    return as_in_eager(scenario)


def assert_goes_direct(function):
    compiled = torch.compile(function)
    for _ in range(10):
        assert_same(compiled(whole(3)), function(whole(3)))
    assert torch.stats(compiled).direct_calls >= 7, compiled._trace_cache.replay_reason


# Crashes.

BESIDE_A_TRACED_THREAD = """
import sys, threading, stridewise as torch

def rows(x):
    yield x + 1
    yield x + 2

def started(x):
    generator = rows(x)
    next(generator)
    return generator

def trace():  # As a thread does whose compiled call is being watched.
    sys.settrace(lambda *event: None)
    is_tracing.set()
    is_over.wait()

generator = torch.compile(started)(torch.ones(3))
is_tracing, is_over = threading.Event(), threading.Event()
threading.Thread(target=trace, daemon=True).start()
is_tracing.wait()
"""


@pytest.mark.parametrize("line", ["torch.compile(torch.sin)(torch.ones(3))", "next(generator)"])
def test_no_frame_asks_for_instructions_on_a_thread_without_a_hook(line):
    """Python 3.12.1 would call a null pointer."""
    subprocess.run([sys.executable, "-c", BESIDE_A_TRACED_THREAD + line], check=True, timeout=60)


# Wrong results.


@agrees
def test_a_transform_that_is_given_to_another():
    holder = types.SimpleNamespace(mapped=vmap(torch.sin))
    return (
        lambda x: jvp(holder.mapped, (x,), (x,)),
        lambda: setattr(holder, "mapped", vmap(torch.cos)),
    )


@agrees
def test_a_module_inside_a_transform_that_is_given_to_another():
    model = nn.Sequential(nn.Linear(1, 4), nn.ReLU()).requires_grad_(False)
    mapped = vmap(model)
    return (
        lambda x: jvp(mapped, (x[:, None],), (x[:, None],)),
        lambda: model.__setitem__(1, nn.Tanh()),
    )


@agrees
def test_an_earlier_pullback_that_is_given_to_a_transform():
    holder = types.SimpleNamespace(pull=vjp(torch.sin, whole(3))[1])
    return (
        lambda x: jvp(holder.pull, (x,), (x,)),
        lambda: setattr(holder, "pull", vjp(torch.sin, whole(3, seed=1))[1]),
    )


@agrees
def test_a_transform_inside_a_partial():
    holder = types.SimpleNamespace(slope=grad(torch.mul, 0))
    return (
        lambda x: vmap(functools.partial(holder.slope, x[0]))(x),
        lambda: setattr(holder, "slope", grad(torch.mul, 1)),
    )


def descend_and_count(weight, optimizer):
    optimizer.zero_grad()
    (weight * weight).sum().backward()
    optimizer.step()
    return optimizer.state[weight]["step"]


@as_in_eager
def test_the_count_of_steps_is_read_after_the_step(compile):
    weights = [nn.Parameter(whole(3)) for _ in range(2)]
    pairs, step = [(x, torch.optim.Adam([x])) for x in weights], compile(descend_and_count)
    return [step(*pair) for _ in range(6) for pair in pairs]


@as_in_eager
def test_the_count_of_steps_is_read_after_a_state_is_loaded(compile):
    weight, step, seen = nn.Parameter(whole(3)), compile(descend_and_count), []
    optimizer = torch.optim.Adam([weight])
    step(weight, optimizer)
    saved = copy.deepcopy(optimizer.state_dict())
    for _ in range(3):
        optimizer.load_state_dict(copy.deepcopy(saved))
        seen += [step(weight, optimizer) for _ in range(3)]
    return seen


@dataclasses.dataclass(frozen=True)
class Key:
    number: int


@agrees
def test_a_set_of_keys_that_are_equal_by_value():
    enabled = {Key(1)}
    return lambda x: x * (Key(2) in enabled), lambda: (enabled.clear(), enabled.add(Key(2)))


@agrees
def test_a_dict_of_keys_that_are_equal_by_value():
    gains = {Key(1): 5}
    return lambda x: x * gains.get(Key(2), 1), lambda: gains.update({Key(2): gains.pop(Key(1))})


@agrees
def test_a_dict_whose_keys_are_frozen_sets():
    gains = {frozenset("ab"): 5}
    return (
        lambda x: x * gains.get(frozenset("ab"), 1),
        lambda: gains.update({frozenset("ac"): gains.pop(frozenset("ab"))}),
    )


@agrees
def test_a_callback_that_did_not_take_the_arguments():
    holder = types.SimpleNamespace(callback=lambda x: x)

    def function(x):
        try:
            return holder.callback(x, 2)
        except TypeError:
            return x + 1

    return function, lambda: setattr(holder, "callback", lambda x, gain: x * gain)


@as_in_eager
def test_an_enum_that_an_operator_gave_is_not_copied(compile):
    function = compile(lambda x: (x + 1, x.layout))
    return [layout is torch.strided for _, layout in repeated(function, whole(3))]


class Plain:
    pass


@as_in_eager
def test_a_result_that_leads_back_to_its_list(compile):
    def function(x):
        nodes = [Plain()]
        nodes[0].value, nodes[0].siblings = x + 1, nodes
        return nodes

    return [nodes[0].siblings is nodes for nodes in repeated(compile(function), whole(3))]


@as_in_eager
def test_a_tuple_that_is_stored_is_the_one_that_was_given(compile):
    holder = Plain()
    function = compile(lambda x, shape: (setattr(holder, "shape", shape), x + 1))
    shapes = [tuple([1, 2]) for _ in range(5)]  # noqa: C409
    return [function(whole(3), shape) and holder.shape is shape for shape in shapes]


@as_in_eager
def test_what_a_store_replaces_dies_at_once(compile):
    holder, seen = Plain(), []

    @compile
    def function(x):
        holder.cached = None
        return x * (holder.reference() is None)

    for _ in range(5):
        holder.cached = Plain()
        holder.reference = weakref.ref(holder.cached)
        seen.append(function(whole(3)))
    return seen


@as_in_eager
def test_a_finalizer_runs_where_its_object_is_dropped(compile):
    state, seen = Plain(), []

    class Lease:
        def __del__(self):
            state.is_busy = False

    @compile
    def function(x):
        state.lease = None
        state.is_busy = True
        return x + 1

    for _ in range(5):
        state.lease = Lease()
        function(whole(3))
        seen.append(state.is_busy)
    return seen


@as_in_eager
def test_the_order_of_a_set_of_objects(compile):
    function = compile(lambda x, items: x * next(iter(set(items))).gain)
    groups = [[Plain(), Plain()] for _ in range(30)]
    for first, second in groups:
        first.gain, second.gain = 1, 2
    return [function(torch.ones(()), x).item() == next(iter(set(x))).gain for x in groups]


# Wrappers.


@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm"])
def test_a_reparametrization_can_be_removed_from_a_compiled_module(name):
    module = getattr(nn.utils, name)(torch.compile(nn.Linear(3, 1)))
    getattr(nn.utils, f"remove_{name}")(module)
    assert isinstance(module.weight, nn.Parameter) and not module._forward_pre_hooks


@as_in_eager
def test_a_compiled_module_is_given_a_subclass_of_its_class(compile):
    module = compile(nn.Linear(3, 1))
    module.__class__ = type("Tagged", (type(module),), {"tag": 1})
    return module.tag, module(whole(3))


@as_in_eager
def test_a_callable_whose_attributes_are_named_like_the_wrappers(compile):
    class Scale:
        _settings = 1

        def __call__(self, x):
            return x * self._settings

    scale = compile(Scale())
    scale._settings = 2
    return scale(whole(3))


@as_in_eager
def test_a_nested_call_that_sets_the_recursion_limit(compile):
    before, inner = sys.getrecursionlimit(), compile(lambda: sys.setrecursionlimit(5000))
    try:
        compile(lambda: inner())()
        return sys.getrecursionlimit()
    finally:
        sys.setrecursionlimit(before)


# Calls that should be direct.


class Gain:
    def __rmul__(self, x):
        return x + 1


class Boxed(typing.Generic[typing.TypeVar("T")]):
    gain = 2


def cubes(x):
    return (x**3).sum()


def unpacked(x):
    query, key, value = x * 2
    return query * key + value


def raised_again(x):
    try:
        try:
            raise KeyError
        except KeyError:
            raise
    except KeyError:
        return x + 1


MEAN = "mean"
options, gain, boxed, slopes = types.SimpleNamespace(reduction=MEAN), Gain(), Boxed(), grad(cubes)

ORDINARY = {
    "unpacking": unpacked,
    "rows": lambda x: [a * b for a, b in zip(x, x)],
    "hessian_times_vector": lambda x: jvp(slopes, (x,), (x,)),
    "pullback_of_a_transform": lambda x: vjp(slopes, x)[1](x),
    "partial_of_a_transform": lambda x: vmap(functools.partial(slopes))(x),
    "generic_base": lambda x: x * boxed.gain,
    "is_tensor": lambda x: x * torch.is_tensor(options),
    "reflected_operator": lambda x: x * gain,
    "iinfo": lambda x: x.clamp(max=torch.iinfo(torch.int8).max),
    "decorating_inside": lambda x: torch.no_grad()(torch.sin)(x),
    "identity_of_strings": lambda x: x * (options.reduction is MEAN),
    "itemgetter": lambda x: operator.itemgetter(0)([x]) + 1,
    "iadd": lambda x: operator.iadd(x + 1, x),
    "map_of_type": lambda x: x * len(set(map(type, [x, x]))),
    "bare_raise": raised_again,
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_program_goes_direct(name):
    assert_goes_direct(ORDINARY[name])


@pytest.mark.parametrize("look", [lambda x: x.state_dict(), lambda x: {**x.param_groups[0]}])
def test_a_step_that_goes_through_its_options_is_direct(look):
    weight = nn.Parameter(whole(3))
    optimizer = torch.optim.SGD([weight], lr=0.0)

    def step(x):
        optimizer.zero_grad()
        (weight * x).sum().backward()
        optimizer.step()
        return x * len(look(optimizer))

    assert_goes_direct(step)


def test_a_number_that_keeps_changing_is_given_as_the_reason():
    function = torch.compile(lambda x, step: x * step)
    for step in range(10):
        function(whole(3), step + 0.5)
    assert torch.stats(function).direct_calls or function._trace_cache.replay_reason


def holding_itself(x):
    items = [x + 1]
    items.append(items)
    return items


@pytest.mark.parametrize(
    "function", [holding_itself, lambda x: x * len(vars()), lambda x: x * type("A", (), {"a": 1}).a]
)
def test_the_reason_is_not_a_fault_of_the_analysis(function):
    compiled = torch.compile(function)
    repeated(compiled, whole(3))
    assert "analysing it raised" not in (compiled._trace_cache.replay_reason or "")


# Memory.


def is_freed(make):
    """`make()` gives something compiled, which stays, and a tensor that it has no more use for."""

    def test():
        compiled, tensor = make()
        reference = weakref.ref(tensor)
        del tensor
        gc.collect()
        assert reference() is None, compiled

    return test


@is_freed
def test_an_entry_does_not_keep_the_owner_of_a_built_in_method():
    function, weight = torch.compile(lambda x, get: x * get("weight")), whole(3)
    repeated(function, whole(3), {"weight": weight}.get)
    return function, weight


@is_freed
def test_an_entry_does_not_keep_what_a_class_once_held():
    class Rotary:
        table = whole(3)

    function, old = torch.compile(lambda x: x * Rotary.table), Rotary.table
    repeated(function, whole(3))
    Rotary.table = whole(3, seed=1)
    repeated(function, whole(3))
    return function, old


@is_freed
def test_a_compiled_module_does_not_keep_a_forward_that_was_removed():
    module, teacher = torch.compile(nn.Linear(3, 1)), nn.Linear(3, 1)
    module.forward = teacher.forward
    module.forward(whole(3))
    del module.forward
    return module, teacher.weight


@pytest.mark.parametrize("fault", ["freed inside", "freed outside", "overwritten"])
def test_a_backward_pass_that_fails_has_reached_the_same_leaves(fault):
    def observe(compile):
        weight, bias, seen = nn.Parameter(whole(3)), nn.Parameter(whole(3)), []

        @compile
        def function(x):
            loss = (x * weight + bias).sum()
            return loss.backward() or loss if fault == "freed inside" else loss

        def attempt():
            loss = function(x := whole(3))
            loss.backward() if fault == "freed outside" else x.add_(fault == "overwritten")
            try:
                loss.backward()
            except RuntimeError:
                seen.append((bias.grad.clone(), weight.grad is None))

        for _ in range(7):
            attempt()
        return function, seen

    function, seen = observe(torch.compile)
    assert_same(seen, observe(lambda function: function)[1])
    assert len(seen) == 7 and torch.stats(function).direct_calls >= 4


@as_in_eager
def test_a_tape_that_saved_only_a_number_is_freed_too(compile):
    function, seen = compile(lambda x: (x * 2).sum()), []
    for _ in range(5):
        loss = function(whole(3).requires_grad_())
        seen.append([outcome(loss.backward), outcome(loss.backward)])
    return seen
