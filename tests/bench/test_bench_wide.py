import json
import math
import re
import time

import numpy as np
import pytest

from benchmarks import eager
from benchmarks.harness import suite, worker
from benchmarks.harness.engines import ENGINES, OURS
from benchmarks.wide import PROGRAMS
from benchmarks.wide.program import as_a_sample, but_for_near_ties


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.name)
@pytest.mark.parametrize("name", [OURS, "eager", "torch"])
@pytest.mark.sweep(one_in=3)
def test_engines_compute_the_same(name, program):
    engine, inputs = ENGINES[name], program.arrays("tiny")
    pytest.importorskip(engine.package)
    actual = engine.to_numpy(engine.bind(program, inputs, {})())
    expected = suite.reference(program, inputs)
    assert worker.worst_error(program, actual, expected) <= program.tolerance


def test_breaks_and_direct_calls_are_reported(tmp_path, capsys):
    arguments = "--sizes tiny --workloads mu_law connected_components --engines compiled --rounds 1"
    suite.main("wide", PROGRAMS, "", arguments=[*arguments.split(), f"--output={tmp_path}"])
    rows = json.loads((tmp_path / "wide.json").read_text())["rows"]
    facts = {row["workload"]: row["engines"][OURS] for row in rows}
    assert facts["mu_law"]["is_direct"]
    assert facts["connected_components"]["breaks"]
    assert "| direct |" in capsys.readouterr().out


def test_a_call_is_stopped_at_its_limit():
    with pytest.raises(worker.OverTheLimit), worker.time_limit(0.01):
        time.sleep(60)


def test_the_lenient_measures_still_fail():
    expected = np.random.default_rng(0).normal(size=1000)
    one_wrong = np.where(np.arange(1000) == 3, 9, expected)
    assert but_for_near_ties(one_wrong, expected) == 0
    assert but_for_near_ties(np.where(np.arange(1000) < 9, 9, expected), expected) > 1
    assert as_a_sample(expected[::-1], expected) == 0
    assert as_a_sample(expected + 0.5, expected) == math.inf


def test_eager_mode_is_compared_with_pytorchs():
    pytest.importorskip("torch")
    arguments = ["--sizes=tiny", "--workloads=mu_law", "--rounds=1"]
    lines, faults = eager.against_pytorch(["wide"], arguments)
    assert not faults
    assert re.fullmatch(r"- wide: [\d.]+x PyTorch eager .* on mu_law \(tiny\)\)", lines[-1])
