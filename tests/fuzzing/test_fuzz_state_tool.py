"""The state fuzzer itself, tried on stand-ins for `compile` whose faults are known."""

import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import stridewise as torch
from stridewise.capture.events import CompilerWarning
from stridewise.capture.explain.stats import Stats
from tools.fuzz_state import command
from tools.fuzz_state.comparison import compare
from tools.fuzz_state.writer import write_program

PROGRAM = """
import types, warnings
import stridewise as torch
x, state = torch.ones(2), types.SimpleNamespace(log=[], zero=0.0)
unused = 1
def body():
    {}
    return x * 2
f = compile(body)
for _ in range(2):
    result = f()
    see()
"""


@pytest.fixture
def compile_with(monkeypatch):
    def install(compiler):
        monkeypatch.setattr(torch, "compile", compiler)
        monkeypatch.setattr(torch, "stats", lambda _: Stats(0, 0, 0, 0))

    return install


def skipping_the_second_call(function):
    results = []

    def skipping():
        results.append(results[0].clone() if results else function())
        return results[-1]

    return skipping


def test_eager_mode_agrees_with_itself_and_is_left_as_it_was(compile_with):
    def settings():
        modes = torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()
        return modes, repr(torch.tensor(1 / 3)), torch.get_rng_state().tolist(), warnings.filters[:]

    compile_with(lambda function: function)
    before = settings()
    assert [seed for seed in range(150) if compare(write_program(seed)).mismatch] == []
    assert settings() == before


@pytest.mark.parametrize(
    ("effect", "shown_by"),
    [
        ("state.log.append(1)", "log"),
        ("state.zero = -state.zero", "zero"),
        ("x.grad = torch.ones(2)", "id(x.grad)"),
        ("torch.rand(1)", "generator"),
        ("torch.set_grad_enabled(not torch.is_grad_enabled())", "is_grad_enabled"),
        ("warnings.warn('again')", "warnings"),
        ("state.log.append(1); assert len(state.log) < 2", "error"),
    ],
)
def test_a_dropped_effect_is_found(compile_with, effect, shown_by):
    compile_with(skipping_the_second_call)
    mismatch = compare(PROGRAM.format(effect)).mismatch
    assert mismatch.call == 2 and shown_by in mismatch.expression


@pytest.mark.parametrize(("factor", "is_found"), [(1 + 2e-7, False), (1.001, True)])
def test_only_rounding_is_forgiven(compile_with, factor, is_found):
    compile_with(lambda function: lambda: function() * factor)
    assert (compare(PROGRAM.format("pass")).mismatch is not None) == is_found


def test_a_failure_of_the_compiler_is_found(compile_with):
    def failing():
        warnings.warn("the compiler failed (KeyError: 1)", CompilerWarning, stacklevel=1)

    compile_with(lambda function: lambda: failing() or function())
    assert "compiler failed" in str(compare(PROGRAM.format("pass")).mismatch)


def test_a_failure_becomes_a_short_script(compile_with):
    compile_with(skipping_the_second_call)
    source = PROGRAM.format("state.log.append(1)")
    script = command.shortest_script(0, source, compare(source).mismatch)
    assert "unused" not in script
    arguments = [sys.executable, "-c", script, "--eager"]
    printed = subprocess.check_output(arguments, text=True, cwd=Path(torch.__file__).parents[1])
    assert printed.splitlines() == ["IndexError('list index out of range')", "1"]
