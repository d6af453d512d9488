"""Threads, forks, interrupts and long runs."""

import concurrent.futures
import functools
import gc
import itertools
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest

import stridewise as torch
from stridewise.capture.compile import cache
from stridewise.eager.autograd.listeners import Listener
from stridewise.eager.capturing.interrupts import modes_of
from stridewise.eager.core.state import local
from stridewise.eager.core.storage import ACTIVE_RECORDERS
from stridewise.eager.runtime.platform import LASTING_LOCKS
from stridewise.ir import index_maps, symbolic
from stridewise.passes import pipeline
from tests.compiled import via_eager_kernel


def run_script(text):
    """Run a program in a process of its own, which must end cleanly and quietly."""
    program = "import stridewise as torch\ntorch.set_num_threads(4)\n" + textwrap.dedent(text)
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", program]
    root = Path(__file__).parents[2]
    ended = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, "")


def test_eight_threads_share_one_function():
    weight, barrier = torch.linspace(-1, 1, 300), threading.Barrier(8)

    def function(x, count, scale):
        count.add_(1)
        y = (x * weight * scale).softmax(-1)
        return (y * y).sum() if y.amax() > 0 else y.sum()

    def work(thread):
        count = torch.zeros(())
        barrier.wait()
        for call in range(15):
            x = torch.full((2 + 40 * (call % 4), 300), 1.0 + thread, requires_grad=True)
            results = compiled(x, count, 1 + call / 8), function(x, count.clone(), 1 + call / 8)
            torch.testing.assert_close(*results)
            torch.testing.assert_close(*[torch.autograd.grad(each, x) for each in results])
        return count.item()

    compiled, interval = torch.compile(function), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            assert list(pool.map(work, range(8))) == [15] * 8
    finally:
        sys.setswitchinterval(interval)
    assert torch.stats(compiled).calls == 120 and not ACTIVE_RECORDERS


def test_fork_while_other_threads_compile_and_run():
    run_script("""
        import itertools, os, signal, threading

        x, stop = torch.ones(400, 500), threading.Event()
        double = torch.compile(lambda x: (x * 2).sum(1))
        double(x)

        def keep_compiling():
            for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
                torch.compile(lambda x: (x + number).exp())(x)

        def keep_running():
            while not stop.is_set():
                assert double(x)[0] == 1000

        threads = [threading.Thread(target=each) for each in (keep_compiling, keep_running)]
        for thread in threads:
            thread.start()
        try:
            for turn in range(8):
                if not (child := os.fork()):
                    signal.alarm(60)
                    x.add_(1)
                    fresh = torch.compile(lambda x: x - turn)(x)
                    os._exit(0 if (double(x) == 2000).all() and (fresh == 2 - turn).all() else 1)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            stop.set()
    """)


def test_an_idle_pool_sleeps_and_exit_is_clean():
    run_script("""
        import atexit, pathlib, threading, time

        def states():
            files = pathlib.Path("/proc/self/task").glob("*/stat")
            return [file.read_text().rpartition(") ")[2][0] for file in files]

        x, compiled = torch.ones(400, 500), torch.compile(lambda x: x.exp().sum(1))
        compiled(x)
        assert any(time.sleep(0.05) or states().count("R") <= 1 for _ in range(200))

        def keep_running():
            while True:
                compiled(x)

        threading.Thread(target=keep_running, daemon=True).start()
        atexit.register(lambda: torch.compile(lambda x: x + 1)(x))
    """)


def interrupted(moment, function):
    """Call a function with Ctrl-C at one of the places where CPython looks for signals."""
    moments = itertools.count()

    def strike(frame, event, argument):
        if event in ("call", "c_return") and next(moments) == moment:
            raise KeyboardInterrupt

    modes, hook, sys.unraisablehook = modes_of(local.state), sys.unraisablehook, lambda lost: None
    try:
        sys.setprofile(strike)
        function()
        sys.setprofile(None)
    except KeyboardInterrupt:
        pass
    finally:
        sys.unraisablehook = hook
    assert modes_of(local.state) == modes and not ACTIVE_RECORDERS
    assert not any(lock._is_owned() for lock in LASTING_LOCKS)
    return next(moments) > moment


def training_step(a, b, weight, made):
    a.add_(1)
    made.append(((a + 0) * weight).tanh())
    b.add_(via_eager_kernel(a))
    made.append(b * 2)
    if made[0].sum() > 0:
        a.add_(via_eager_kernel(b))
        made.append(a + 0)


def check_interrupt_at(moment, compiled):
    a, b, weight, made = torch.zeros(3), torch.zeros(3), torch.ones(3, requires_grad=True), []
    has_struck = interrupted(
        moment, lambda: (compiled(a, b, weight, made), made[0].sum().backward())
    )
    stages = [[(0, 0), (1, 0)], [(1, 0), (1, 1)], [(1, 1), (2, 1)], [(2, 1)]]
    assert any((a == x).all() and (b == y).all() for x, y in stages[len(made)])
    for tensor, value in zip(made, (0.7615942, 2.0, 2.0)):
        torch.testing.assert_close(tensor, torch.full((3,), value))
    if weight.grad is not None:
        torch.testing.assert_close(weight.grad, torch.full((3,), 0.4199743))
    return has_struck


def test_an_interrupt_anywhere_in_a_warm_call():
    compiled = torch.compile(training_step)
    for _ in range(3):
        check_interrupt_at(10**9, compiled)
    struck = itertools.takewhile(lambda at: check_interrupt_at(at, compiled), itertools.count(0, 3))
    assert len(list(struck)) > 300


def test_an_interrupted_backward_pass_is_over():
    class Counter(Listener):
        calls = 0

        def __call__(self, unchanged):
            self.calls += 1

    weight = torch.ones(3, requires_grad=True)
    counter = Counter([weight])
    for moment in itertools.count():
        if not interrupted(moment, weight.sum().backward):
            break
        before = counter.calls
        weight.sum().backward()
        assert counter.calls == before + 1


def test_an_interrupted_direct_call_makes_all_its_writes_or_none():
    @torch.compile
    def function(a, b):
        b.add_(via_eager_kernel(a.add_(1).cumsum(0)))
        return a.add_(via_eager_kernel(b.cumsum(0))) * 2

    for _ in range(4):
        function(torch.zeros(2), torch.zeros(2))
    assert torch.stats(function).direct_calls
    outcomes = set()
    for moment in itertools.count():
        a, b = torch.zeros(2), torch.zeros(2)
        has_struck = interrupted(moment, functools.partial(function, a, b))
        outcomes.add((*a.tolist(), *b.tolist()))
        if not has_struck:
            break
    assert outcomes == {(0, 0, 0, 0), (2, 4, 1, 2)}


def test_the_garbage_collector_does_not_keep_a_function_in_replay():
    phases, thresholds = [], gc.get_threshold()
    compiled = torch.compile(lambda x: [[x * n] for n in range(20)][-1])
    gc.callbacks.append(lambda phase, details: phases.append(phase))
    gc.set_threshold(2)
    try:
        for _ in range(4):
            compiled(torch.ones(2))
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()
    assert phases and torch.stats(compiled).direct_calls == 2


def test_an_interrupt_while_compiling():
    for moment in itertools.count(0, 997):
        compiled = torch.compile(training_step)
        if not check_interrupt_at(moment, compiled):
            break
        check_interrupt_at(10**9, compiled)
    assert moment > 5000


def test_a_function_that_catches_the_interrupt_goes_on(monkeypatch):
    def impatient(*args, **options):
        monkeypatch.undo()
        raise KeyboardInterrupt

    @torch.compile
    def function(x):
        y = x.add_(1) * 2
        with pytest.raises(KeyboardInterrupt):
            y.tolist()
        return y + x

    monkeypatch.setattr(pipeline, "run_passes", impatient)
    assert function(torch.ones(2)).tolist() == [6, 6]


def blocks_gained(call, warm_up, count):
    """How many more objects there are after so many further calls."""
    totals = []
    for numbers in (range(warm_up), range(warm_up, warm_up + count)):
        for number in numbers:
            call(number)
        gc.collect()
        totals.append(sys.getallocatedblocks())
    return totals[1] - totals[0]


def test_memory_is_flat_over_calls_and_scalars():
    weight = torch.ones(8, requires_grad=True)
    compiled = torch.compile(lambda x, scale: (x * weight * scale).tanh().sum())
    assert blocks_gained(lambda n: compiled(torch.ones(8), n / 7).backward(), 100, 2000) < 500


def test_memory_is_flat_over_shapes(monkeypatch):
    monkeypatch.setattr(cache, "MOST_TRACES", 9)
    monkeypatch.setattr("stridewise.eager.core.primitive.CACHED_RULES", 10)
    monkeypatch.setattr("stridewise.eager.core.elementwise.CACHED_RULES", 10)
    compiled = torch.compile(lambda x: x.exp().sum())
    assert blocks_gained(lambda n: compiled(torch.ones(n + 2)), 1100, 1000) < 3000
    assert torch.stats(compiled).graphs_compiled <= 3


def test_code_outlives_the_linkers_of_later_code():
    run_script("""
        from stridewise.codegen.cpu import jit, kernels

        jit.LIBRARIES_PER_LINKER, kernels._cache = 2, type(kernels._cache)(1)
        x, first = torch.ones(400, 500), torch.compile(lambda x: (x * 2).sum())
        for number in range(20):
            assert first(x) == 400_000
            assert torch.compile(lambda x: x + number)(x)[0, 0] == 1 + number
    """)


def test_coordinates_last_just_as_long_as_their_maps():
    kept = index_maps.coordinates((123457,))
    for size in range(2, 3000):
        index_maps.coordinates((symbolic.Symbol("s", size).index,))
    gc.collect()
    assert len(index_maps._coordinates) < 2900
    assert index_maps.coordinates((123457,)) == kept
