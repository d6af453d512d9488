"""Who runs the kernels, and how one is measured. Each contender has a process of its own."""

import dis
import statistics
import time
import warnings

import numpy as np

import stridewise
from benchmarks.arrays import KERNELS
from benchmarks.arrays.kernel import copies, difference, outcome

NUMPY, OURS, SERIAL, PARALLEL = CONTENDERS = ("numpy", "ours", "numba", "numba-parallel")
WARM_UP_CALLS = 3  # Ours may try NumPy against its own code in these.
LEAST_CALLS, MOST_CALLS = 5, 50


def load(contender):
    """Import a compiler and start it on another function, so that no kernel pays for that."""
    if contender == OURS:
        stridewise.compile(_trivial)(np.ones(3))
    elif contender != NUMPY:
        import numba

        warnings.simplefilter("ignore", numba.NumbaPerformanceWarning)
        numba.njit(_trivial, parallel=contender == PARALLEL)(np.ones(3))


def measure(contender, name, size, seconds):
    """The times of a contender on a kernel, and any fault. None if it has no version of it."""
    kernel = KERNELS[name]
    function = _version(contender, kernel.function)
    if function is None:
        return None
    arguments = kernel.arguments(size)
    after = copies(arguments)
    expected = outcome(kernel.function(*after), after)
    written = [not np.array_equal(old, new) for old, new in zip(arguments, after)]
    kept = copies(arguments)

    def call():
        fresh = [
            copies([each])[0] if is_written else each for each, is_written in zip(kept, written)
        ]
        start = time.perf_counter()
        result = function(*fresh)
        return time.perf_counter() - start, outcome(result, fresh)

    def fault(actual):
        return difference(actual, expected, check_types=contender == OURS)  # Numba unboxes scalars.

    first_call, actual = call()
    first_fault = fault(actual)
    for _ in range(WARM_UP_CALLS):
        call()
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < LEAST_CALLS or (len(times) < MOST_CALLS and time.perf_counter() < deadline):
        elapsed, actual = call()
        times.append(elapsed)
    found = {"seconds": statistics.median(times), "first_call": first_call}
    found["fault"] = first_fault or fault(actual)
    return found | (
        _how_compiled(kernel.function, function, arguments) if contender == OURS else {}
    )


def _how_compiled(function, compiled, arguments):
    stats = stridewise.stats(compiled)
    report = stridewise.explain(function)(*copies(arguments))
    direct = f"{stats.direct_calls}/{stats.calls}"
    return {"breaks": len(report.breaks), "fallbacks": len(report.fallbacks), "direct": direct}


def _version(contender, function):
    if contender == NUMPY:
        return function
    if contender == OURS:
        return stridewise.compile(function)
    import numba

    from benchmarks.arrays import for_numba

    function = getattr(for_numba, function.__name__, function)
    if contender == PARALLEL and not _is_parallel(function):
        return None
    return numba.njit(
        function,
        parallel=contender == PARALLEL,
        fastmath={"reassoc", "contract"},
        error_model="numpy",
    )


def _is_parallel(function):
    """Numba spreads `prange` and whole-array code. In serial loops, threads only cost it time."""
    has_loop = any(each.opname == "FOR_ITER" for each in dis.get_instructions(function))
    return "prange" in function.__code__.co_names or not has_loop


def _trivial(x):
    return x + 1
