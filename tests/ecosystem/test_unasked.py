"""`run --compile`. It cannot be undone, so the program has a process of its own."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import stridewise

PROGRAM = Path(__file__).with_name("unasked.py")


def run(*options):
    return subprocess.run(
        [sys.executable, "-m", "stridewise", "run", *options, PROGRAM],
        env={**os.environ, "PYTHONPATH": str(PROGRAM.parents[2])},
        capture_output=True,
        text=True,
    )


@pytest.fixture(scope="module")
def compiled():
    done = run("--compile", "--report")
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def report(compiled):
    lines = re.findall(r"^(\S+) +(\d+) +(\d+) +(\d+) *(.*)$", compiled.stderr, re.MULTILINE)
    return {name: (*map(int, counts), reason) for name, *counts, reason in lines}


def test_the_program_sees_what_it_does_in_eager_mode(compiled):
    eager = run()
    expected, actual = json.loads(eager.stdout), json.loads(compiled.stdout)
    assert actual["numbers"] == pytest.approx(expected["numbers"], rel=1e-4)
    assert actual["facts"] == expected["facts"]
    assert actual["freed"] == expected["freed"] == [True] * 3
    assert (expected["child"], actual["child"]) == (0, 1)
    assert not eager.stderr


@pytest.mark.parametrize("name", ["Hooked", "Adam.step", "Signs.step"])
def test_calls_become_direct(report, name):
    assert report[name] == (16, 8, 6, "")


def test_only_the_outermost_module_counts(report):
    assert "Linear" not in report and "Tanh" not in report
    assert report["Net"] == (19, 9, 6, "")  # Evaluating twice has compiled nothing.
    assert report["InClosure"] == report["InChild"] == (12, 4, 2, "")


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("MSELoss", "too few"),
        ("Meta", "`meta`"),
        ("Transform", "DataLoader"),
        ("Mapped", "transform"),
        ("Checkpointed", "checkpoint"),
        ("Disabled", "compiler.disable"),
        ("SGD.step", "closure"),
    ],
)
def test_what_cannot_pay_stays_eager(report, name, reason):
    _, compiled_calls, _, why = report[name]
    assert compiled_calls == 0 and reason in why


def test_a_small_module_that_stays_in_replay_goes_back_to_eager_mode(report):
    calls, compiled_calls, direct_calls, why = report["Noisy"]
    assert (calls, compiled_calls, direct_calls) == (80, 63, 0) and "random" in why


def test_a_report_needs_compiling():
    done = run("--report")
    assert done.returncode == 2 and "needs --compile" in done.stderr
    with pytest.raises(ValueError, match="needs compile=True"):
        stridewise.install_as_torch(report=True)
