"""Calling a program compiled and plain, and finding how the two differ."""

import itertools
import warnings
from typing import NamedTuple

import numpy as np

import stridewise
from tools.fuzz_arrays.oracle import Unfit, Watch


class Mismatch(NamedTuple):
    topic: str
    detail: str


class Outcome(NamedTuple):
    """What a call leaves behind, by name."""

    error: Exception | None
    values: dict


class Comparison(NamedTuple):
    mismatch: Mismatch | None
    reached: tuple[str, ...] = ()


def run(function, arguments):
    values = {f"argument {at}": each for at, each in enumerate(arguments)}
    for name, each in list(values.items()):
        if isinstance(each, np.ndarray) and each.base is not None:
            values[f"the base of {name}"] = each.base
    try:
        result = function(*arguments)
    except Exception as error:
        return Outcome(error, values)
    if isinstance(result, tuple):
        return Outcome(None, {f"result {at}": each for at, each in enumerate(result)} | values)
    return Outcome(None, {"the result": result} | values)


def expectation(program, namespace, call):
    """NumPy's outcome and the tolerance for floats. Raises `Unfit` if another could be right."""
    watch = Watch()
    watched = run(watch.function(program), namespace["inputs"](*call))
    for each in watched.values.values():
        watch.seen(each)
    expected = run(namespace["f"], namespace["inputs"](*call))
    is_unsure = watch.margin <= watch.tolerance or difference(watched, expected, watch.tolerance)
    if is_unsure or isinstance(expected.error, NameError):
        raise Unfit
    return expected, watch.tolerance


def compare(program):
    namespace, expected = program.load(), {}
    with warnings.catch_warnings(action="ignore"):
        for call in program.calls:
            try:
                expected[call] = expectation(program, namespace, call)
            except Unfit:
                continue
    with warnings.catch_warnings(record=True) as issued:
        warnings.simplefilter("always")
        compiled = stridewise.compile(namespace["f"], options={"race": False})
        # All calls come first, so that one that spoils the result of an earlier one is found.
        actual = {call: run(compiled, namespace["inputs"](*call)) for call in expected}
        for call, outcome in actual.items():
            if found := difference(outcome, *expected[call]):
                return Comparison(found._replace(detail=f"call {call}: {found.detail}"))
    failures = [str(each.message) for each in issued if "compiler failed" in str(each.message)]
    if failures:
        return Comparison(Mismatch("compiler", failures[0]))
    return _how_it_ran(namespace, compiled, actual)


def _how_it_ran(namespace, compiled, outcomes):
    returning = [call for call, outcome in outcomes.items() if outcome.error is None]
    reached = {
        "raised": len(returning) < len(outcomes),
        "had direct calls": stridewise.stats(compiled).direct_calls,
    }
    if returning:
        try:
            with warnings.catch_warnings(action="ignore"):
                report = stridewise.explain(namespace["f"])(*namespace["inputs"](*returning[0]))
        except Exception as error:
            return Comparison(Mismatch("explain", repr(error)))
        reached["had a graph"] = report.compiled
        reached["ran with no break"] = report.compiled and not report.breaks
    return Comparison(None, tuple(what for what, is_so in reached.items() if is_so))


def difference(actual, expected, tolerance):
    if type(actual.error) is not type(expected.error):
        return Mismatch("exception", f"{actual.error!r}, but NumPy has {expected.error!r}")
    if actual.values.keys() != expected.values.keys():
        return Mismatch("results", f"{[*actual.values]}, but NumPy has {[*expected.values]}")
    for name, wanted in expected.values.items():
        got = actual.values[name]
        for (topic, ours), (_, theirs) in zip(_traits(got), _traits(wanted)):
            if ours != theirs:
                return Mismatch(topic, f"{name} has {ours}, but NumPy's has {theirs}")
        if not _is_close(np.asarray(got), np.asarray(wanted), tolerance):
            return Mismatch("values", f"{name} is {got!r}, but NumPy's is {wanted!r}")
    for (pair, ours), (_, theirs) in zip(_aliasing(actual), _aliasing(expected)):
        if ours != theirs:
            return Mismatch("aliasing", f"{pair} are {ours}, but NumPy's are {theirs}")
    return None


def _traits(value):
    yield "type", type(value)
    if isinstance(value, np.ndarray):
        yield "dtype", value.dtype
        yield "shape", value.shape
        yield "order", {"C": value.flags.c_contiguous, "F": value.flags.f_contiguous}
        yield "writeable", {"writeable": value.flags.writeable}


def _is_close(actual, expected, tolerance):
    if expected.dtype.kind not in "fc":
        return np.array_equal(actual, expected)
    wide = actual.astype(complex), expected.astype(complex)
    return np.allclose(*wide, rtol=0, atol=tolerance, equal_nan=True)


def _aliasing(outcome):
    arrays = [item for item in outcome.values.items() if isinstance(item[1], np.ndarray)]
    for (first, a), (second, b) in itertools.combinations(arrays, 2):
        relation = "one object" if a is b else "overlapping" if np.shares_memory(a, b) else "apart"
        yield f"{first} and {second}", relation
