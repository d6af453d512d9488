"""The thread pool: workers written in LLVM IR, which never take Python's lock.

Each thread starts on its own share of a kernel's tasks, so that it finds its data in its own
cache next time, and then helps with the others' shares. The caller works too, and waits only for
workers that have joined in: one that the system has not scheduled delays nobody.

But one that is put off its core in the middle of a task does, for a whole time slice. So the pool
keeps an account of the time that workers save and cost, and rests them while it is overdrawn.

Nothing here relies on x86's order of memory. Every load and update is sequentially consistent and
every store releases, so a worker that sees `OPEN` sees the job, and a caller that sees `INSIDE`
fall sees the results. Where two threads each write one word and then read the other's (`INSIDE` and
`OPEN`; `SLEEPERS` and `GENERATION`), both writes are updates: a mere store could pass the load.
"""

from __future__ import annotations

import contextlib
import enum
import threading
from collections.abc import Iterator

import numpy as np

from stridewise.codegen.cpu.llvm import (
    F64,
    I32,
    I64,
    POINTER,
    VOID,
    Function,
    Module,
    Value,
    Variable,
)
from stridewise.eager.runtime import platform, threads

SPINS = 8000  # About 0.1 ms: long enough to bridge the Python between two kernels.
SPINS_PER_YIELD = 250
MOST_CREDIT = 20_000_000  # Nanoseconds. A quiet past excuses a few delays, and no more.
REST = 16  # The caller works alone for so many times as long as it was delayed,
LONGEST_REST = 200_000_000  # but then tries again.
STACK_BYTES = 1 << 23  # Kernels keep tiles on the stack, and some C libraries give threads little.
LINE = 8  # Words in a cache line.


class Word(enum.IntEnum):
    """The layout of the pool's memory. What one thread spins on has a cache line to itself."""

    THREADS = 0
    BUSY = 1
    OPEN = 2
    KERNEL = 3
    ARGUMENTS = 4
    TASKS = 5
    GRAIN = 6
    SHARES = 7
    GENERATION = LINE
    SLEEPERS = LINE + 1
    INSIDE = 2 * LINE
    STARTED = 3 * LINE
    CREDIT = 3 * LINE + 1
    RESTING_UNTIL = 3 * LINE + 2
    MUTEX = 4 * LINE
    WAKE = 6 * LINE
    CURSORS = 8 * LINE  # The next task of each share, a line apart.


class Shared:
    """Atomic access to the pool's memory."""

    def __init__(self, pool: Value) -> None:
        self.pool, self.function = pool, pool.function
        self._calls = pool.function.module.target.calls

    def address(self, word: int | Value) -> Value:
        return self.pool.offset(word, I64)

    def __getitem__(self, word: int | Value) -> Value:
        return self.function.emit(I64, f"load atomic i64, {self.address(word)} seq_cst, align 8")

    def __setitem__(self, word: int | Value, value: int | Value) -> None:
        operands = f"{self.function.integer(value)}, {self.address(word)}"
        self.function.do(f"store atomic {operands} release, align 8")

    def update(self, operation: str, word: int | Value, value: int | Value) -> Value:
        """Returns the old value."""
        operands = f"{self.address(word)}, {self.function.integer(value)}"
        return self.function.emit(I64, f"atomicrmw {operation} {operands} seq_cst")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self.function.call(VOID, self._calls.lock, self.address(Word.MUTEX))
        yield
        self.function.call(VOID, self._calls.unlock, self.address(Word.MUTEX))

    def sleep(self) -> None:
        """Give up the lock until woken, perhaps for no reason."""
        options = [self.function.constant(I32, each) for each in self._calls.wait_options]
        words = map(self.address, (Word.WAKE, Word.MUTEX))
        self.function.call(VOID, self._calls.wait, *words, *options)

    def wake_all(self) -> None:
        with self.locked():  # By now, a worker that has counted itself as a sleeper is one.
            pass
        self.function.call(VOID, self._calls.wake_all, self.address(Word.WAKE))

    def give_way(self) -> None:
        self.function.call(VOID, self._calls.give_way)


def define_pool(module: Module) -> None:
    _define_work(module)
    _define_worker(module)
    _define_run(module)


def _define_work(module: Module) -> None:
    """Claim and run tasks until no share has any left. Returns about how many."""
    function = module.define("work", I64, pool=POINTER, thread=I64)
    pool, thread = Shared(function.parameters[0]), function.parameters[1]
    kernel, arguments = (
        pool[word].cast("inttoptr", POINTER) for word in (Word.KERNEL, Word.ARGUMENTS)
    )
    tasks, grain, shares = pool[Word.TASKS], pool[Word.GRAIN], pool[Word.SHARES]
    done = Variable(tasks.like(0))
    with function.loop(0, shares) as turn:
        share = (thread + turn) % shares
        end = tasks * (share + 1) // shares
        with function.forever() as finished:
            begin = pool.update("add", share * LINE + Word.CURSORS, grain)
            function.require(begin < end, finished)
            function.call(VOID, kernel, arguments, begin, (begin + grain).at_most(end))
            done.set(done.get() + grain)
    function.leave(done.get().at_most(tasks))


def _define_worker(module: Module) -> None:
    function = module.define("worker", POINTER, pool=POINTER)
    pool = Shared(function.parameters[0])
    thread = pool.update("add", Word.STARTED, 1) + 1
    seen = Variable(function.constant(I64, 0))
    with function.forever():
        _wait_for_work(function, pool, seen.get(), may_spin=thread < pool[Word.THREADS])
        seen.set(pool[Word.GENERATION])
        # Announce first and look second: the caller closes first and counts second.
        pool.update("add", Word.INSIDE, 1)
        with function.when(pool[Word.OPEN].ne(0)), function.when(thread < pool[Word.SHARES]):
            function.call(I64, "work", pool.pool, thread)
        pool.update("sub", Word.INSIDE, 1)


def _wait_for_work(function: Function, pool: Shared, seen: Value, may_spin: Value) -> None:
    ready = function.label("ready")
    with function.when(may_spin), function.loop(0, SPINS // SPINS_PER_YIELD):
        with function.loop(0, SPINS_PER_YIELD):
            function.require(pool[Word.GENERATION].eq(seen), ready)
            _pause(function)
        pool.give_way()  # The caller may be waiting for this very core.
    with pool.locked():
        pool.update("add", Word.SLEEPERS, 1)
        with function.forever() as woken:
            function.require(pool[Word.GENERATION].eq(seen), woken)
            pool.sleep()
        pool.update("sub", Word.SLEEPERS, 1)
    function.jump(ready, ready)


def _define_run(module: Module) -> None:
    """Run all of a kernel's tasks, `grain` at a time."""
    function = module.define(
        "run", VOID, pool=POINTER, kernel=POINTER, arguments=POINTER, tasks=I64, grain=I64
    )
    memory, kernel, arguments, tasks, grain = function.parameters
    pool, alone = Shared(memory), function.label("alone")
    shares = pool[Word.THREADS].at_most((tasks + grain - 1) // grain)
    function.require(shares > 1, alone)
    started = _now(function)
    function.require(started >= pool[Word.RESTING_UNTIL], alone)
    function.require(pool.update("xchg", Word.BUSY, 1).eq(0), alone)  # Another caller has the pool.
    pool[Word.KERNEL], pool[Word.ARGUMENTS] = (p.cast("ptrtoint", I64) for p in (kernel, arguments))
    pool[Word.TASKS], pool[Word.GRAIN], pool[Word.SHARES] = tasks, grain, shares
    with function.loop(0, shares) as share:
        pool[share * LINE + Word.CURSORS] = tasks * share // shares
    pool[Word.OPEN] = 1
    pool.update("add", Word.GENERATION, 1)
    with function.when(pool[Word.SLEEPERS] > 0):
        pool.wake_all()
    own = function.call(I64, "work", memory, tasks.like(0))
    pool.update("xchg", Word.OPEN, 0)
    finished = _now(function)
    with function.forever() as drained:
        with function.loop(0, SPINS // 8):
            function.require(pool[Word.INSIDE].ne(0), drained)
            _pause(function)
        pool.give_way()
    # Half of what the workers did counts as saved, since threads slow one another down.
    saved = (finished - started) * (tasks - own) // (own.at_least(grain) * 2)
    _settle(pool, saved, finished)
    pool[Word.BUSY] = 0
    function.leave()
    function.jump(alone, alone)
    function.call(VOID, kernel, arguments, tasks.like(0), tasks)


def _settle(pool: Shared, saved: Value, waiting_since: Value) -> None:
    now = _now(pool.function)
    delay = now - waiting_since
    credit = pool[Word.CREDIT] + saved - delay
    pool[Word.CREDIT] = credit.at_least(0).at_most(MOST_CREDIT)
    with pool.function.when(credit < 0):
        pool[Word.RESTING_UNTIL] = now + (credit * -REST).at_most(LONGEST_REST)


def _now(function: Function) -> Value:
    """In nanoseconds, on the monotonic clock."""
    clock, time = function.module.target.calls.monotonic_clock, function.stack(I64, 2)
    if clock is None:
        function.call(I32, "QueryPerformanceCounter", time)
        function.call(I32, "QueryPerformanceFrequency", time.offset(1, I64))
        ticks, rate = (time.item(at, I64).cast("sitofp", F64) for at in (0, 1))
        return (ticks * 1e9 / rate).cast("fptosi", I64)
    function.call(I32, "clock_gettime", function.constant(I32, clock), time)
    return time.load(I64) * 10**9 + time.item(1, I64)


def _pause(function: Function) -> None:
    if function.module.target.is_x86:
        function.call(VOID, "llvm.x86.sse2.pause")
    else:
        function.call(VOID, "llvm.aarch64.hint", function.constant(I32, 1))


class Pool:
    """Starts the workers when they are first wanted, and again in the child of a fork."""

    def __init__(self, worker: int) -> None:
        self._worker = worker
        words = np.zeros(Word.CURSORS + (threads.MOST_THREADS + 1) * LINE, np.int64)
        self._words = words[-words.ctypes.data // 8 % LINE :]
        self.address: int = self._words.ctypes.data
        self._reset()
        platform.at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._threads = self._started = 1
        self._words[:] = 0
        platform.prepare_lock(self.address + 8 * Word.MUTEX, self.address + 8 * Word.WAKE)

    def prepare(self) -> None:
        """Have as many threads as `set_num_threads` says."""
        wanted = threads.get_num_threads()
        if wanted == self._threads:
            return
        with self._lock:
            while self._started < wanted:
                if not platform.start_thread(self._worker, self.address, STACK_BYTES):
                    break  # The others take over the shares of a thread that the system refused.
                self._started += 1
            self._words[Word.THREADS] = self._threads = wanted
