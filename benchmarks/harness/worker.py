"""What runs in an engine's own process. Arrays arrive in files, as they may be large."""

import contextlib
import gc
import itertools
import math
import re
import signal
from pathlib import Path

import numpy as np

from benchmarks.harness.engines import ENGINES
from stridewise.bench.measures import median_seconds, relative_error, seconds_per_call, timed

_prepared = None


class OverTheLimit(BaseException):
    """Not an `Exception`, which a compiler would take for a failure of its own, and go on."""


@contextlib.contextmanager
def time_limit(seconds):
    """Raises `OverTheLimit` in a body that runs for longer. None is no limit."""

    def stop(*_):
        raise OverTheLimit

    previous = signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, seconds or 0, 1)  # Again, if a finalizer swallows it.
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def save(path, arrays):
    np.savez(path, *arrays)


def load(path):
    with np.load(path) as archive:
        return list(archive.values())


def prepare(name, workload, inputs_path, expected_path, first_call_limit=None):
    """Compile and check a workload, and keep its fastest variant for `measure`."""
    global _prepared
    _prepared = None
    engine, inputs, expected = ENGINES[name], load(inputs_path), load(expected_path)
    engine.forget()
    calls, facts = {}, {}
    for variant, options in enumerate(engine.variants(workload)):
        calls[variant] = engine.bind(workload, inputs, options)
        with time_limit(first_call_limit):
            first_call, result = timed(calls[variant])
        error = worst_error(workload, engine.to_numpy(result), expected)
        facts[variant] = {"options": options, "first_call": first_call, "error": error}
        for _ in range(2):  # An engine may specialise further on its next calls.
            calls[variant]()
    seconds = median_seconds(calls, rounds=3) if len(calls) > 1 else {0: 0}
    fastest = min(seconds, key=seconds.get)
    _prepared = calls[fastest]
    inspected = engine.observe(_prepared) | engine.inspect(workload, inputs)
    inspected["is_avx2"] = engine.is_held_to_avx2()
    gc.collect()
    # Later variants find some of their code compiled already.
    return facts[fastest] | {"first_call": facts[0]["first_call"]} | inspected


def measure():
    _prepared()  # The other engines have emptied the caches, and its threads are asleep.
    return seconds_per_call(_prepared)


def peak_bytes(name, workload, inputs_path, options):
    """How far three calls raise the resident memory above the inputs. Needs a fresh process."""
    engine = ENGINES[name]
    engine.bind(workload, workload.arrays("tiny"), options)()  # This loads the compiler.
    engine.forget()
    call = engine.bind(workload, load(inputs_path), options)
    gc.collect()
    try:
        Path("/proc/self/clear_refs").write_text("5")  # Linux then starts its peak afresh.
    except OSError:
        return None
    before = _peak_resident_bytes()
    for _ in range(3):
        call()
    return _peak_resident_bytes() - before


def _peak_resident_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def worst_error(workload, actual, expected):
    if len(actual) != len(expected):
        return math.inf
    usual = itertools.repeat(getattr(workload, "error", relative_error))
    measures = itertools.chain(getattr(workload, "measures", ()), usual)
    return max(measure(*pair) for measure, *pair in zip(measures, actual, expected))
