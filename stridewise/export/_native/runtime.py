"""The part of an object file that every model has: weights, memory, threads and messages.

The handle on the weights is the file's own bytes. A spare word in its header keeps the last run's
arena, whose pages the next run then need not fault in again.
"""

from __future__ import annotations

from stridewise.codegen.cpu.llvm import (
    I8,
    I32,
    I64,
    POINTER,
    VOID,
    Function,
    Module,
    Value,
    Variable,
)
from stridewise.codegen.cpu.running.pool import (
    LINE,
    STACK_BYTES,
    Shared,
    Word,
    define_pool,
)
from stridewise.codegen.cpu.target import Target
from stridewise.eager.runtime.memory import ALIGNMENT
from stridewise.eager.runtime.platform import ATTRIBUTE_WORDS
from stridewise.eager.runtime.threads import MOST_THREADS
from stridewise.export._native import processors
from stridewise.export._native.interface import MESSAGES, Status
from stridewise.export._native.weights import CHECKSUM, FINGERPRINT, FIRST_SUMMED, WeightFile

POOL, WORKERS = "pool.memory", "pool.workers"
GLOBALS = f"""
@{POOL} = global [{Word.CURSORS + (MOST_THREADS + 1) * LINE} x i64] zeroinitializer, align 64
@{WORKERS} = global i64 -1
"""
SPARE_ARENA = 2


def address_of(function: Function, name: str) -> Value:
    return Value(function, POINTER, f"@{name}")


def fail_unless(condition: Value, status: Status) -> None:
    with condition.function.when(~condition, rarely=True):
        condition.function.leave(condition.function.constant(I32, status))


def define_runtime(module: Module, name: str, weights: WeightFile, kernels: Target) -> None:
    define_pool(module)
    _define_load(module.define(f"{name}_load", I32, path=POINTER, result=POINTER), weights, kernels)
    _define_free(module.define(f"{name}_free", VOID, weights=POINTER))
    _define_take_arena(module.define("take.arena", POINTER, weights=POINTER, nbytes=I64))
    _define_return_arena(module.define("return.arena", VOID, weights=POINTER, arena=POINTER))
    _define_set_threads(module.define(f"{name}_set_threads", I32, count=I32))
    _define_message(module.define(f"{name}_message", POINTER, status=I32))


def _string(function: Function, name: str, text: str) -> Value:
    return function.module.table(function, f"text.{name}", I8, [*text.encode(), 0])


def _allocate(nbytes: Value) -> Value:
    whole = nbytes + (ALIGNMENT - 1) & -ALIGNMENT  # macOS refuses any other size.
    return nbytes.function.call(POINTER, "aligned_alloc", nbytes.like(ALIGNMENT), whole)


def _define_load(function: Function, weights: WeightFile, kernels: Target) -> None:
    """No kernel runs without the weights, so this is where the processor is checked."""
    path, result = function.parameters
    fail_unless(result.ne(0), Status.ERROR_ARGUMENT)
    result.store(result.like(0))
    fail_unless(path.ne(0), Status.ERROR_ARGUMENT)
    fail_unless(processors.is_supported(function, kernels), Status.ERROR_PROCESSOR)
    file = function.call(POINTER, "fopen", path, _string(function, "mode", "rb"))
    fail_unless(file.ne(0), Status.ERROR_FILE)
    nbytes = function.constant(I64, weights.nbytes)
    memory = _allocate(nbytes)
    with function.when(memory.eq(0)):
        function.call(I32, "fclose", file)
        function.leave(function.constant(I32, Status.ERROR_MEMORY))
    is_whole = function.call(I64, "fread", memory, nbytes.like(1), nbytes, file).eq(nbytes)
    is_whole &= function.call(I32, "fgetc", file) < 0
    function.call(I32, "fclose", file)
    with function.when(is_whole):
        total = Variable(nbytes.like(0))
        with function.loop(FIRST_SUMMED, weights.nbytes // 8) as at:
            total.set(total.get() + memory.offset(at, I64).load(I64) * (2 * at + 1))
        words = Shared(memory)
        with function.when(
            words[FINGERPRINT].eq(weights.fingerprint) & words[CHECKSUM].eq(total.get())
        ):
            words[SPARE_ARENA] = 0
            result.store(memory)
            function.leave(function.constant(I32, Status.OK))
    function.call(VOID, "free", memory)
    function.leave(function.constant(I32, Status.ERROR_WEIGHTS))


def _exchange_spare(weights: Value, block: Value) -> Value:
    """Atomic, so that runs at the same time each get an arena of their own."""
    old = Shared(weights).update("xchg", SPARE_ARENA, block.cast("ptrtoint", I64))
    return old.cast("inttoptr", POINTER)


def _define_free(function: Function) -> None:
    (weights,) = function.parameters
    with function.when(weights.ne(0)):
        function.call(VOID, "free", _exchange_spare(weights, weights.like(0)))
        function.call(VOID, "free", weights)


def _define_take_arena(function: Function) -> None:
    """An arena is a block of memory but for its first cache line, which holds its capacity."""
    weights, nbytes = function.parameters
    spare = _exchange_spare(weights, weights.like(0))
    with function.when(spare.ne(0)), function.when(nbytes.compare("ule", spare.load(I64))):
        function.leave(spare.offset(ALIGNMENT))
    function.call(VOID, "free", spare)
    block = _allocate(nbytes.intrinsic("umin", 1 << 62) + ALIGNMENT)
    with function.when(block.ne(0)):
        block.store(nbytes)
        function.leave(block.offset(ALIGNMENT))
    function.leave(block)


def _define_return_arena(function: Function) -> None:
    weights, arena = function.parameters
    function.call(VOID, "free", _exchange_spare(weights, arena.offset(-ALIGNMENT)))


def _define_set_threads(function: Function) -> None:
    fail_unless(function.parameters[0] > 0, Status.ERROR_ARGUMENT)
    count = function.parameters[0].cast("sext", I64).at_most(MOST_THREADS)
    pool, workers = Shared(address_of(function, POOL)), address_of(function, WORKERS)
    with function.when(workers.load(I64) < 0):
        for name, word in (("mutex", Word.MUTEX), ("cond", Word.WAKE)):
            function.call(I32, f"pthread_{name}_init", pool.address(word), workers.like(0))
        workers.store(count.like(0))
    attributes, handle = function.stack(I64, ATTRIBUTE_WORDS), function.stack(I64)
    function.call(I32, "pthread_attr_init", attributes)
    function.call(I32, "pthread_attr_setstacksize", attributes, count.like(STACK_BYTES))
    with function.forever() as done:
        function.require(workers.load(I64) + 1 < count, done)
        arguments = handle, attributes, address_of(function, "worker"), pool.pool
        function.require(function.call(I32, "pthread_create", *arguments).eq(0), done)
        function.call(I32, "pthread_detach", handle.load(I64))
        workers.store(workers.load(I64) + 1)
    function.call(I32, "pthread_attr_destroy", attributes)
    pool[Word.THREADS] = available = count.at_most(workers.load(I64) + 1)
    fail_unless(available.eq(count), Status.ERROR_THREADS)
    function.leave(function.constant(I32, Status.OK))


def _define_message(function: Function) -> None:
    for status, message in MESSAGES.items():
        with function.when(function.parameters[0].eq(status)):
            function.leave(_string(function, status.name, message))
    function.leave(_string(function, "unknown", "there is no such status"))
