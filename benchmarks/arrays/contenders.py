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
LEAST_CALLS, MOST_CALLS = 3, 50

_entry = None


def load(contender):
    """Import a compiler and start it on another function, so that no kernel pays for that."""
    if contender == OURS:
        stridewise.compile(_trivial)(np.ones(3))
    elif contender != NUMPY:
        import numba

        warnings.simplefilter("ignore", numba.NumbaPerformanceWarning)
        numba.njit(_trivial, parallel=contender == PARALLEL)(np.ones(3))


class Entry:
    """A contender's version of a kernel, with its arguments and what NumPy makes of them."""

    def __init__(self, contender, kernel, function, size):
        self.contender, self.kernel, self.function = contender, kernel, function
        self.arguments = kernel.arguments(size)
        after = copies(self.arguments)
        self.expected = outcome(kernel.function(*after), after)
        self.written = [not np.array_equal(old, new) for old, new in zip(self.arguments, after)]
        self.kept = copies(self.arguments)

    def call(self):
        """Its time, and its outcome."""
        fresh = [
            copies([x])[0] if is_written else x for x, is_written in zip(self.kept, self.written)
        ]
        start = time.perf_counter()
        result = self.function(*fresh)
        return time.perf_counter() - start, outcome(result, fresh)

    def fault(self, actual):
        check_types = self.contender == OURS  # Numba unboxes scalars.
        return difference(actual, self.expected, check_types=check_types)


def prepare(contender, name, size):
    """Make and check the first calls. None if the contender has no version of the kernel."""
    global _entry
    _entry, kernel = None, KERNELS[name]
    if (function := _version(contender, kernel.function)) is None:
        return None
    _entry = Entry(contender, kernel, function, size)
    first_call, actual = _entry.call()
    found = {"first_call": first_call, "fault": _entry.fault(actual)}
    for _ in range(WARM_UP_CALLS):
        _entry.call()
    return found


def measure(seconds):
    """The median time of a call, in one round."""
    _entry.call()  # The others have emptied the caches, and its threads are asleep.
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < LEAST_CALLS or (len(times) < MOST_CALLS and time.perf_counter() < deadline):
        times.append(_entry.call()[0])
    return statistics.median(times)


def conclude():
    """Any fault of a late call, and for ours how it was compiled."""
    found = {"fault": fault} if (fault := _entry.fault(_entry.call()[1])) else {}
    if _entry.contender == OURS:
        found |= _how_compiled(_entry.kernel.function, _entry.function, _entry.arguments)
    return found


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
