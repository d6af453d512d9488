"""The machine's other ceiling: how fast all its cores together multiply and add."""

import concurrent.futures
import ctypes
import functools

import numpy as np

from benchmarks.harness.bandwidth import CORES
from stridewise.bench.measures import timed
from stridewise.codegen.cpu import jit
from stridewise.codegen.cpu.llvm import F32, F64, I64, POINTER, VOID, Module, Variable
from stridewise.codegen.cpu.target import host

CHAINS = 12  # Enough to hide the instruction's latency, and few enough for 16 registers.
STEPS = 2_000_000


def ceiling(dtype):
    """Operations per second of independent multiply-adds, in registers, on the widest vectors."""
    element = F64 if dtype == np.float64 else F32
    lanes = host().vector_bits // element.bits
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    kernel = signature(_library(element.times(lanes)).address("chains"))
    blocks = [np.zeros((CHAINS + 1) * lanes, dtype) for _ in range(CORES)]
    with concurrent.futures.ThreadPoolExecutor(CORES) as pool:

        def trial():
            list(pool.map(lambda block: kernel(block.ctypes.data, STEPS), blocks))

        return 2 * lanes * CHAINS * STEPS * CORES / min(timed(trial)[0] for _ in range(8))


@functools.cache
def _library(vector):
    """The numbers come from memory and return to it, so that LLVM can fold nothing."""
    module = Module(host())
    function = module.define("chains", VOID, block=POINTER, steps=I64)
    block, steps = function.parameters
    factor, *places = (block.offset(index, vector) for index in range(CHAINS + 1))
    x, chains = factor.load(vector), [Variable(place.load(vector)) for place in places]
    with function.loop(0, steps):
        for chain in chains:
            y = chain.get()
            chain.set(y.intrinsic("fma", x, x) if host().has_fma else y * x + x)
    for place, chain in zip(places, chains):
        place.store(chain.get())
    return jit.Library(jit.object_code(str(module), host()), ["chains"])
