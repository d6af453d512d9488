"""Random NumPy functions, and the fuzzer itself on stand-ins for `compile` with known faults."""

import argparse

import numpy as np
import pytest

import stridewise
from stridewise.capture.explain.stats import Stats
from tools.fuzz_arrays import command
from tools.fuzz_arrays.comparison import compare, expectation
from tools.fuzz_arrays.oracle import Unfit
from tools.fuzz_arrays.program import Program

INPUTS = "def inputs(seed, n, m):\n    return np.linspace(0, 1, n * m).reshape(n, m),"


def program(*statements):
    return Program("\n    ".join(["def f(x):", *statements]), INPUTS, ((0, 3, 4),))


def spoil(monkeypatch, fault):
    monkeypatch.setattr(stridewise, "compile", lambda f, options: lambda x: fault(f(x), x))
    monkeypatch.setattr(stridewise, "stats", lambda _: Stats(0, 0, 0, 0))


@pytest.mark.parametrize("seed", range(25))
def test_a_random_function_does_what_numpy_does(seed):
    failure = command.check(argparse.Namespace(no_shrink=True), seed).failure
    assert failure is None, failure


@pytest.mark.parametrize(
    ("topic", "fault"),
    [
        ("values", lambda result, x: result + 1e-8),
        ("values", lambda result, x: x.fill(0) or result),
        ("type", lambda result, x: result.tolist()),
        ("dtype", lambda result, x: result.astype("float32")),
        ("shape", lambda result, x: result[None]),
        ("order", lambda result, x: np.asfortranarray(result)),
        ("aliasing", lambda result, x: x),
        ("aliasing", lambda result, x: x[:]),
        ("exception", lambda result, x: x[9]),
    ],
)
def test_a_fault_is_found(monkeypatch, topic, fault):
    spoil(monkeypatch, fault)
    assert compare(program("return x * 1")).mismatch.topic == topic


@pytest.mark.parametrize(
    "body", ["return x * 0.3183 > 0.3183", "return 1 / x", "while x.size: pass"]
)
def test_a_call_with_no_sure_answer_is_left_out(body):
    unsure = program(body)
    with pytest.raises(Unfit), np.errstate(all="ignore"):
        expectation(unsure, unsure.load(), unsure.calls[0])


def test_a_failure_becomes_a_short_script(monkeypatch, capsys):
    spoil(monkeypatch, lambda result, x: x.clip(None, 1, out=x) is None or result)
    short = command.shortest(program("y = x + 1", "x *= 2", "z = -y", "return y, z"), "values")
    assert short.function == "def f(x):\n    x *= 2"
    exec(short.script(), {})
    assert "compiled, call (0, 3, 4)" in capsys.readouterr().out
