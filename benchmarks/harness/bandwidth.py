"""The machine's ceiling: how fast all its cores together move a working set of some size."""

import concurrent.futures
import ctypes
import functools
import itertools
import os

import stridewise
from stridewise.bench.measures import timed
from stridewise.codegen.cpu import jit
from stridewise.codegen.cpu.llvm import F32, I64, POINTER, VOID, Module
from stridewise.codegen.cpu.target import host

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
BYTES_PER_TRIAL = CORES * 2**28
PAGE = 1024  # In floats.


def ceiling(nbytes):
    """Bytes per second of the best of a copy and a triad, with plain or streaming stores."""
    with concurrent.futures.ThreadPoolExecutor(CORES) as pool:
        rivals = itertools.product((2, 3), (False, True))
        return max(_rate(pool, nbytes, rival[0], _library(*rival)) for rival in rivals)


def reading_ceiling(nbytes):
    """Bytes per second of only reading, by the best number of streams for each core."""
    with concurrent.futures.ThreadPoolExecutor(CORES) as pool:
        return max(_rate(pool, nbytes, arrays, _reader(arrays)) for arrays in (1, 2, 4, 8))


def _rate(pool, nbytes, arrays, library):
    length = max(nbytes // (4 * arrays * CORES * PAGE), 1) * PAGE
    moved = 4 * arrays * CORES * length
    repeats = max(BYTES_PER_TRIAL // moved, 1)
    blocks = [stridewise.ones(max(arrays * length, 16 * PAGE)) for _ in range(CORES)]
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    kernel = signature(library.address("stream"))

    def trial():
        list(pool.map(lambda block: kernel(block.data_ptr(), length, repeats), blocks))

    return moved * repeats / min(timed(trial)[0] for _ in range(3))


@functools.cache
def _library(arrays, streaming):
    """`a = b` for two arrays, and `a = b + 3 * c` for three. They lie end to end, aligned."""

    def step(function, vector, a, b, c):
        value = b.load(vector) if arrays == 2 else b.load(vector) + 3 * c.load(vector)
        hint = ", !nontemporal !{i32 1}" if streaming else ""
        function.do(f"store {value}, {a}, align {4 * vector.lanes}{hint}")

    return _sweep(3, step)


@functools.cache
def _reader(arrays):
    def step(function, vector, *places):
        for place in places:
            function.emit(vector, f"load volatile {vector}, {place}, align 4")

    return _sweep(arrays, step)


def _sweep(arrays, step):
    """A kernel that calls `step` with the address of each vector in each array."""
    module, vector = Module(host()), F32.times(host().vector_bits // 32)
    function = module.define("stream", VOID, block=POINTER, length=I64, repeats=I64)
    block, length, repeats = function.parameters
    with function.loop(0, repeats), function.loop(0, length, vector.lanes) as position:
        step(function, vector, *(block.offset(position + length * n, F32) for n in range(arrays)))
    return jit.Library(jit.object_code(str(module), host()), ["stream"])
