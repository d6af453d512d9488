"""What a function keeps for each shape, and that it goes with the function."""

import collections
import contextlib
import gc
import random
import threading
import weakref

import pytest

import stridewise as torch
from stridewise.capture.compile import cache
from stridewise.capture.compile.graphs import CompiledGraph
from stridewise.capture.compile.traces import CompiledTrace
from stridewise.capture.replay import trie
from stridewise.capture.replay.rematerialization import Method
from stridewise.capture.replay.steps import Step, Version
from stridewise.eager.runtime.memory import BlockCache
from stridewise.ir.graph import Graph
from tests.compiled import assert_same, noise, via_eager_kernel

F = torch.nn.functional


@pytest.fixture
def packs_at_once(monkeypatch):
    """Only the call that is under way has steps."""
    monkeypatch.setattr(trie, "USUAL_STEPS", 0)
    monkeypatch.setattr(trie, "RECENT_CALLS", 0)


def replayed(function):
    """Compiled so that its Python runs on every call."""
    calls = iter(int, 1)
    return torch.compile(lambda *arguments: (next(calls), function(*arguments))[1])


def census():
    return collections.Counter(map(type, gc.get_objects()))


@contextlib.contextmanager
def no_collector():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def loss_of(table, tokens):
    """It has a checked index, an eager kernel, two results of one step, and an empty operand."""
    hidden = F.layer_norm(table[tokens + 1], (6,)).tanh()
    hidden = torch.cat([hidden.cumsum(0), hidden[:0]]) @ table.t()
    return hidden.sort(-1).values.softmax(-1)[1:, 2].sum() / len(tokens)


def step_of(table, tokens):
    (gradient,) = torch.autograd.grad(loss_of(table, tokens), table)
    with torch.no_grad():
        table[1:].sub_(gradient[1:], alpha=0.1)
    return table.detach() * 1


def forward(function, table, tokens):
    with torch.no_grad():
        return function(table, tokens)


def with_gradient(function, table, tokens):
    return torch.autograd.grad(function(table, tokens), table)[0]


def whole(function, table, tokens):
    return function(table, tokens)


every_use = pytest.mark.parametrize(
    ("body", "use"), [(loss_of, forward), (loss_of, with_gradient), (step_of, whole)]
)


def new_table():
    return torch.arange(30.0).sin().view(5, 6).clone().requires_grad_()


def tokens_of(length):
    return torch.arange(length) * 7 % 4


@every_use
def test_a_packed_trace_gives_eager_results_and_is_not_made_again(
    body, use, packs_at_once, monkeypatch
):
    compiled, ours, theirs = replayed(body), new_table(), new_table()
    lengths = [*range(9, 21)]

    def go_round():
        for length in random.Random(0).sample(lengths, len(lengths)):
            tokens = tokens_of(length)
            torch.testing.assert_close(use(compiled, ours, tokens), use(body, theirs, tokens))

    go_round()
    monkeypatch.delattr(Step, "operation")
    monkeypatch.delattr(cache, "CompiledTrace")
    go_round()
    go_round()


def test_a_packed_trace_still_checks_indices_and_numbers(packs_at_once):
    compiled, x = replayed(lambda x, at, scale: x[at + 1] * scale), torch.arange(4.0)
    for scale in (2.0, 2.0, 3.0, 0.0, -0.0, 3):
        assert_same(compiled(x, torch.tensor([0, 2]), scale), x[[1, 3]] * scale)
        with pytest.raises(IndexError):
            compiled(x, torch.tensor([0, 3]), scale)


def test_traces_that_part_anywhere_are_told_apart_when_packed(packs_at_once):
    def body(x, choices):
        values = [x]
        for operation, left, right in choices:
            values.append(operation(values[left % len(values)], values[right % len(values)]))
        return values[-1]

    choose, compiled, x = random.Random(0), replayed(body), noise(3)
    moves = [(torch.sub, 0, -1), (torch.sub, -1, 0), (torch.mul, -1, -2)]
    programs = [choose.choices(moves, k=choose.randint(1, 4)) for _ in range(20)]
    for program in choose.choices(programs, k=200):
        assert_same(compiled(x, program), body(x, program))


def test_a_call_outlives_the_packing_of_its_steps(packs_at_once, monkeypatch):
    monkeypatch.setattr(trie, "MOST_RECENT_STEPS", 0)

    def body(x, interlude):
        y = x.exp() + 1
        interlude()
        return y * x

    def on_another_thread():
        thread = threading.Thread(target=compiled, args=(torch.ones(4), int))
        thread.start()
        thread.join()

    compiled, x = replayed(body), noise(4)
    for interlude in (int, on_another_thread, int, on_another_thread, int):
        torch.testing.assert_close(compiled(x, interlude), body(x, int))


def test_what_recent_calls_used_is_not_packed(monkeypatch):
    monkeypatch.setattr(trie, "USUAL_STEPS", 0)
    monkeypatch.delattr(trie, "PackedSteps")
    compiled = replayed(lambda x: x.exp().sum().item() * x)
    for length in [2, 3, 4] * 10:
        assert compiled(torch.ones(length)).shape == (length,)


@every_use
def test_a_new_length_keeps_no_steps_and_no_graph(body, use, monkeypatch):
    monkeypatch.setattr(trie, "USUAL_STEPS", 0)
    compiled, table, counts = replayed(body), new_table(), []
    for lengths in (range(40, 60), range(60, 100)):
        for length in lengths:
            use(compiled, table, tokens_of(length))
        gc.collect()
        counts.append(census())
    gained = counts[1] - counts[0]
    assert gained[CompiledTrace] >= 40 and gained[Step] == gained[Version] == 0
    assert gained[Graph] == gained[Method]  # A recipe is a small graph.


def test_a_profile_of_shared_code_calls_eager_kernels_at_its_own_sizes():
    compiled = replayed(lambda x: via_eager_kernel(x.cumsum(0)) * 2)
    for length in range(3, 9):
        with torch.profiler.profile():
            assert compiled(torch.ones(length)).tolist() == [*range(2, 2 * length + 1, 2)]


@every_use
def test_traces_go_with_their_function_without_the_cycle_collector(body, use):
    table = new_table()
    with no_collector():
        before, compiled = census(), replayed(body)
        for length in range(9, 15):
            use(compiled, table, tokens_of(length))
        assert census()[Step] > before[Step]
        del compiled
        left = census() - before
    assert not [kind for kind in (Step, Version, CompiledTrace, CompiledGraph) if left[kind]]


@pytest.mark.parametrize("order", [sorted, lambda sizes: random.Random(0).sample(sizes, 300)])
def test_blocks_do_not_pile_up_as_sizes_change(order):
    blocks, given = BlockCache(), []
    for nbytes in order(range(20_000, 320_000, 1000)):
        block, offset = blocks.take(nbytes)
        assert block.size >= offset + nbytes
        given.append(weakref.ref(block))
        del block
    kept = {id(block): block.size for each in given if (block := each()) is not None}
    assert sum(kept.values()) < 4 * 320_000


def test_a_loop_over_similar_sizes_stops_needing_new_blocks():
    blocks = BlockCache()

    def go_round():
        together = [blocks.take(nbytes)[0] for nbytes in (20_000, 24_000, 28_000)]
        assert len(set(map(id, together))) == 3
        references = [*map(weakref.ref, together)]
        del together
        return [*references, weakref.ref(blocks.take(29_000)[0])]

    rounds = [go_round() for _ in range(8)]
    assert {id(each()) for each in rounds[-1]} == {id(each()) for each in rounds[-2]}
    assert all(each() is not None for each in rounds[-2])
