"""A compiled function behaves as the eager one does, whatever its Python is."""

import contextlib
import functools
import io
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import stridewise as torch
from stridewise.capture.events import CompilerWarning, GraphBreakError
from stridewise.capture.replay import recorder
from stridewise.passes import pipeline
from tests.compiled import as_in_eager, assert_same, noise, outcome, repeated, whole

# Aliases and writes


@as_in_eager
def test_arguments_that_come_to_overlap(compile):
    @compile
    def bump(first, second):
        old = second * 2
        first += 1
        return old + second

    seen = [bump(whole(6), whole(6)) for _ in range(4)]
    for shift in (0, 2, 6, 5, 0):
        line = whole(12)
        seen += [bump(line[shift : shift + 6], line[:6]), line]
    return seen


@as_in_eager
def test_two_tensors_over_one_array(compile):
    @compile
    def shift(first, second):
        old = second + 0
        first.mul_(2)
        return old, second + 0

    array = np.arange(4.0)
    return repeated(shift, torch.from_numpy(array), torch.from_numpy(array)), array.tolist()


@as_in_eager
def test_writes_through_views_reach_every_alias(compile):
    @compile
    def scribble(x):
        corner = x[1:, 1:]
        x.t()[::2] += 1
        corner.diagonal().mul_(3)
        x.view(-1)[3:9] = corner.sum()
        return corner, corner * 1

    x = whole(4, 5)
    seen = [(scribble(x)[1], x.clone(), x._version) for _ in range(4)]
    scribble(x)[0].zero_()
    return seen, x


@as_in_eager
def test_old_values_are_read_before_they_are_overwritten(compile):
    @compile
    def stir(square, line, other):
        before = square.t() * 1
        square.copy_(square.t() - square[-1])
        line[:-3] = line[3:] + line.flip(0)[3:]
        kept = other.clone()
        other.copy_(line)
        line.copy_(kept)
        line[torch.tensor([1, 2, 3])] = line[:3] * 2
        return before

    args = whole(21, 21), whole(50), whole(50, seed=1)
    return [(stir(*args), [each.clone() for each in args]) for _ in range(4)]


@as_in_eager
def test_results_have_memory_of_their_own(compile):
    same = compile(lambda x: [x.clone(), x * 1, x * 1, x.sum(()), torch.ones(3), torch.ones(3)])
    x = whole(3)
    results = [each for call in repeated(same, x) for each in call]
    for number, result in enumerate(results):
        result += number
    return x, results


@as_in_eager
def test_layouts_follow_the_arguments(compile):
    f = compile(lambda x: (x.abs(), x.contiguous() is x, x.reshape(-1), x.mT + 1, x.amax(0)))
    base = whole(6, 4, 4)
    views = base[:3], base[3:], base[::2], base[:3].mT, base[:1].expand(3, 4, 4), base[:3]
    return [repeated(f, each) for each in views]


@as_in_eager
def test_metadata_changes_in_place(compile):
    @compile
    def reshape(x):
        doubled = x * 2
        doubled.t_().unsqueeze_(0)
        grown = x + 1
        grown.resize_(8)[6:] = 7
        x.data = x * 3
        return doubled, grown, x + 1, torch.add(x, 1, out=torch.empty(0))

    return [reshape(whole(2, 3)) for _ in range(4)]


@as_in_eager
def test_bytes_read_as_another_dtype(compile):
    @compile
    def flip_signs(x):
        x += 1
        x.view(torch.int32).bitwise_xor_(-(2**31))
        return x * 2, (x * 3).view(torch.uint8) + 1

    return repeated(flip_signs, whole(5))


@as_in_eager
def test_memory_that_numpy_changes(compile):
    array = np.ones(3, "float32")
    shared = torch.from_numpy(array)

    @compile
    def poke(x):
        early = x + shared
        array[0] += 1
        lent = x.numpy()
        middle = x * shared
        lent[1] += 1
        x += 1
        return early, middle, float(lent[2])

    return repeated(poke, whole(3))


# Python's own state and effects


@as_in_eager
def test_state_that_changes_between_calls(compile):
    class Settings:
        gain = 2

    settings, terms, bias = Settings(), {"list": [1.0]}, 0.5
    f = compile(lambda x: x * settings.gain + sum(terms["list"]) + terms.get("more", bias))
    x = whole(3, dtype=torch.int64)
    seen = repeated(f, x)
    for change in (
        lambda: setattr(Settings, "gain", 3),
        lambda: setattr(settings, "gain", whole(3)),
        lambda: settings.gain.neg_(),
        lambda: terms["list"].append(4.0),
    ):
        change()
        seen += repeated(f, x)
    bias = 9.0
    seen += repeated(f, x)
    terms["more"] = -1
    return seen, repeated(f, x)


@as_in_eager
def test_numbers_that_are_equal_but_not_the_same(compile):
    f = compile(lambda flags, x, k: (flags + k, x / k))
    flags, x = torch.tensor([False, True]), torch.tensor([-1.0, 2.0])
    return [repeated(f, flags, x, k) for k in (1, True, 1.0, 0.0, -0.0, 0, float("nan"), 2**62)]


@as_in_eager
def test_the_default_dtype_is_followed(compile):
    f, seen = compile(lambda x: (x / 3, torch.ones(2))), []
    try:
        for dtype in (torch.float32, torch.float64, torch.float32):
            torch.set_default_dtype(dtype)
            seen += repeated(f, torch.arange(3))
    finally:
        torch.set_default_dtype(torch.float32)
    return seen


@as_in_eager
def test_side_effects_happen_once_for_each_call(compile):
    log, printed, draws, ticks = [], io.StringIO(), random.Random(0), iter(range(9))
    table = functools.cache(lambda: torch.arange(3.0))

    @compile
    def noisy(x):
        log.append(x + next(ticks))
        print(x * 2, file=printed)
        return table().add_(1) * draws.random()

    return repeated(noisy, whole(3)), log, printed.getvalue(), table()


@as_in_eager
def test_random_draws_are_neither_merged_nor_dropped(compile):
    @compile
    def draw(x):
        torch.rand(3)
        return torch.rand(9) - torch.rand(9), torch.randn(5), torch.nn.functional.dropout(x)

    return repeated(draw, torch.ones(40)), torch.rand(2)


# Breaks


@as_in_eager
def test_breaks_in_loops_and_with_blocks(compile):
    @compile
    def shrink(x, rounds):
        with contextlib.ExitStack() as stack, torch.no_grad():
            stack.callback(rounds.mul_, 10)
            while x.abs().max() > 0.5:
                x = x / 2
                rounds += 1
            return x[x > 0] + len(x.tolist())

    rounds = [torch.zeros(()) for _ in range(6)]
    return [shrink(noise(5) * k, each) for k, each in zip((1, 1, 1, 9, 0, 70), rounds)], rounds


@as_in_eager
def test_generators(compile):
    closed = []

    @compile
    def running(x):
        try:
            while x.sum() < 40:
                x = x * 2 + ((yield x + 1) or 0)
        except KeyError:
            yield -x
        finally:
            closed.append(x * 1)

    first, second, third = (running(torch.ones(3)) for _ in range(3))
    seen = [next(first), next(second), first.send(3), second.throw(KeyError()), next(third)]
    third.close()
    return (
        seen,
        list(first),
        list(second),
        closed,
        compile(lambda x: list(running(x)))(whole(1) + 9),
    )


def test_explain_lists_breaks_and_fallbacks_with_their_lines():
    def body(x):
        scale = x.sum().item()
        return torch.special.airy_ai(x * scale) + 1

    report, first = torch.explain(body)(whole(9)), body.__code__.co_firstlineno
    assert [each.source.line for each in report.breaks] == [first + 1]
    assert [(each.op, each.source.line) for each in report.fallbacks] == [("airy_ai", first + 2)]
    assert len(report.kernels) == 3
    assert all("define void" in kernel.source for kernel in report.kernels)
    assert f"test_replay.py:{first + 1}" in str(report)


@pytest.mark.parametrize("read", [bool, float, repr, torch.nonzero, torch.Tensor.numpy])
def test_fullgraph_names_the_line_of_a_break(read):
    def body(x):
        total = x.sum()
        return read(total)

    with pytest.raises(GraphBreakError, match=f"test_replay.py:{body.__code__.co_firstlineno + 2}"):
        torch.compile(body, fullgraph=True)(whole(3))


def test_fullgraph_cannot_be_silenced_and_allows_checked_indices():
    @torch.compile(fullgraph=True)
    def sly(x):
        with contextlib.suppress(RuntimeError):
            (x + 1).tolist()

    with pytest.raises(GraphBreakError):
        sly(whole(3))
    pick = torch.compile(lambda x, index: x[index.add_(1) * 2], fullgraph=True)
    assert pick(torch.arange(9), torch.tensor([0, 2])).tolist() == [2, 6]


@pytest.mark.parametrize("longest", range(2, 12))
def test_a_trace_can_be_cut_anywhere(longest, monkeypatch):
    def body(w, x):
        loss = (w * (x + 1)).sin().sum()
        x.mul_(2)
        loss.backward()
        return loss, w.grad, x

    monkeypatch.setattr(recorder, "LONGEST_TRACE", longest)
    results = [f(noise(5).requires_grad_(), whole(5)) for f in (torch.compile(body), body)]
    assert_same(*results)


# Errors


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda x, i: x + x[:2], RuntimeError),
        (lambda x, i: x @ x, RuntimeError),
        (lambda x, i: x.view(7), RuntimeError),
        (lambda x, i: x.sum(2), IndexError),
        (lambda x, i: i.add_(0.5), RuntimeError),
        (lambda x, i: x & x, NotImplementedError),
        (lambda x, i: x + "one", TypeError),
        (lambda x, i: x[x], IndexError),
        (lambda x, i: x[i + 3], IndexError),
        (lambda x, i: x[torch.arange(4)], IndexError),
        (lambda x, i: x[x.argmax(1)], IndexError),
        (lambda x, i: x.gather(0, i[None] - 1), RuntimeError),
        (lambda x, i: x.index_add_(0, i * 2**40, x[:2]), RuntimeError),
        (lambda x, i: i // (i - 1), RuntimeError),
        (lambda x, i: i % 0, RuntimeError),
        (lambda x, i: torch.nn.functional.cross_entropy(x[:2], i + 4), IndexError),
    ],
)
def test_a_mistake_raises_though_its_result_is_unused(mistake, error):
    def body(x, i):
        mistake(x, i)

    x, i = torch.arange(15.0).view(3, 5), torch.tensor([0, 1])
    assert outcome(body, x, i) is error
    assert repeated(outcome, torch.compile(body), x, i) == [error] * 4


@as_in_eager
def test_an_error_keeps_the_writes_before_it_and_no_others(compile):
    escaped = []

    @compile
    def risky(before, after, index):
        before += 1
        escaped.append(before * 2)
        picked = before[index]
        after += 1
        return picked

    before, after = torch.zeros(4), torch.zeros(4)
    seen = [outcome(risky, before, after, torch.tensor([at])) for at in (0, 1, 2, 3, 4, -4, -5)]
    return seen, before, after, escaped


@as_in_eager
def test_an_error_can_be_caught_inside(compile):
    @compile
    def divide(a, b):
        try:
            return a // (b - 1)
        except RuntimeError:
            return -a

    return [divide(torch.tensor([7, -7]), torch.tensor([3, b])) for b in (2, 2, 2, 2, 1, -1)]


def test_a_failing_compiler_interprets_with_one_warning(monkeypatch):
    def broken(*args):
        raise KeyError("a fault")

    def body(x):
        calls.append(None)
        x[1:] += x[:-1].cumsum(0)
        return x.softmax(0), torch.rand(2) > 2

    monkeypatch.setattr(pipeline, "run_passes", broken)
    calls, compiled, ours, theirs = [], torch.compile(body), whole(5), whole(5)
    with pytest.warns(CompilerWarning, match="a fault") as caught:
        results = repeated(compiled, ours)
    assert (len(caught), len(calls)) == (1, 4)
    assert_same([results, ours], [repeated(body, theirs), theirs])


def test_a_function_that_never_repeats_itself_runs_eagerly():
    def body(x, steps):
        for _ in range(steps):
            x = x + 1
        return x

    compiled = torch.compile(body)
    with pytest.warns(CompilerWarning, match="runs eagerly") as caught:
        results = [compiled(torch.tensor(0), steps).item() for steps in range(1, 50)]
    assert (len(caught), results) == (1, list(range(1, 50)))


# Custom operators


@torch.library.custom_op("replay::strides", mutates_args=())
def strides_of(x: torch.Tensor) -> torch.Tensor:
    return torch.tensor(x.stride())


@torch.library.custom_op("replay::accumulate", mutates_args=("total",))
def accumulate(total: torch.Tensor, x: torch.Tensor, scale: float) -> None:
    total += x * scale


strides_of.register_fake(lambda x: x.new_empty(x.ndim, dtype=torch.int64))


@as_in_eager
def test_a_custom_operator_sees_the_layouts_of_eager_mode(compile):
    @compile
    def body(x):
        y = torch.zeros(4, 3)
        y[1:] = x.t() * 2
        return [strides_of(each) for each in (torch.ones(2, 3), x.t(), x.t() + 1, y[1:])]

    return repeated(body, whole(3, 3))


@as_in_eager
def test_a_custom_operator_writes_in_its_turn(compile):
    @compile
    def body(total, x, scale):
        before = total * 1
        accumulate(total[1:], x + 1, scale)
        return before, total * 2

    total = torch.zeros(4)
    return [body(total, whole(3), scale) for scale in (1.0, 1.0, 1.0, 1.0, 2.5)], total


# Threads


@as_in_eager
def test_threads_compile_and_call_at_once(compile):
    body = compile(lambda x: (x - x.amax(1, keepdim=True)).t().contiguous().sum(1))
    barrier = threading.Barrier(6)

    def work(number):
        barrier.wait()
        return [body(whole(200 + number % 3, 301, seed=number)) for _ in range(10)]

    with ThreadPoolExecutor(6) as pool:
        return list(pool.map(work, range(6)))


@as_in_eager
def test_another_thread_reads_and_writes_what_is_pending(compile):
    @compile
    def body(x):
        doubled = x * 2
        seen = pool.submit(lambda: (doubled + 1).tolist()).result()
        tripled = x * 3
        pool.submit(x.add_, 1).result()
        return seen, tripled, x + doubled

    with ThreadPoolExecutor(1) as pool:
        return repeated(body, whole(4))


def test_a_scatter_into_overlapping_windows_counts_every_update():
    def function(x):
        line = x + 1
        line.unfold(0, 2, 1).index_add_(0, torch.tensor([0, 1]), torch.ones(2, 2))
        return line

    assert torch.compile(function)(torch.zeros(3)).tolist() == [2, 3, 2]


def test_targets_between_a_valid_and_an_ignored_one_are_checked():
    def loss(x):
        return torch.nn.functional.cross_entropy(x, torch.arange(8), ignore_index=7)

    with pytest.raises(IndexError):
        torch.compile(loss)(torch.zeros(8, 3))
