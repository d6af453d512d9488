import json

import numpy as np
import pytest

from benchmarks import eager
from benchmarks.harness import report, suite
from benchmarks.harness.engines import ENGINES, OURS
from benchmarks.workloads.training_workloads import TRAINING
from stridewise.bench import measures
from stridewise.bench.measures import relative_error
from stridewise.bench.workloads import KERNELS, cases
from tests.bench.variants import results_of

TINY = cases([*KERNELS, *TRAINING], ["tiny"])
each_case = pytest.mark.parametrize("case", TINY, ids=lambda case: case.workload.name)


@each_case
@pytest.mark.parametrize("name", [OURS, "eager", "torch"])
def test_engines_compute_the_same(name, case):
    for actual, expected in results_of(name, case.workload, case.size):
        assert [each.dtype for each in actual] == [np.float32] * len(expected)
        assert max(map(relative_error, actual, expected)) <= report.TOLERANCE


@pytest.mark.skipif(not ENGINES["jax.jit"].is_installed, reason="needs JAX")
def test_jax_computes_the_same(tmp_path):
    # In a process of its own, as JAX makes every later fork warn.
    arguments = ["--sizes=tiny", "--engines=jax.jit", "--rounds=1", f"--output={tmp_path}"]
    suite.main("all", [*KERNELS, *TRAINING], "", arguments=arguments)
    rows = json.loads((tmp_path / "all.json").read_text())["rows"]
    assert len(rows) == len(TINY)
    assert all(row["engines"]["jax.jit"]["error"] <= report.TOLERANCE for row in rows)


@each_case
def test_workloads_compile_whole(case):
    found = ENGINES[OURS].inspect(case.workload, case.workload.arrays(case.size))
    assert (found["breaks"], found["fallbacks"]) == (0, 0)


def test_a_run_writes_its_results(tmp_path, capsys):
    arguments = "--sizes tiny --workloads stencil --engines compiled eager --rounds 2 --output"
    suite.main("kernels", KERNELS, "", arguments=[*arguments.split(), str(tmp_path)])
    results = json.loads((tmp_path / "kernels.json").read_text())
    (row,) = results["rows"]
    assert row["least_bytes"] == 2 * 6 * 21 * 4
    assert [len(each["samples"]) for each in row["engines"].values()] == [2, 2]
    assert (list(results["speedups"]), results["faults"]) == (["eager"], [])
    assert capsys.readouterr().out == (tmp_path / "kernels.md").read_text()


def row_of(size, seconds, **facts):
    engines = {name: {"seconds": each, "error": 0, **facts} for name, each in seconds.items()}
    return {"workload": "w", "size": size, "engines": engines, "failures": {}}


def test_geometric_means_leave_out_the_fixed_size():
    rows = [
        row_of("small", {OURS: 1, "torch": 2, "torch.compile": 9}),
        row_of("large", {OURS: 2, "torch": 16, "torch.compile": 2}),
        row_of("fixed", {OURS: 1, "torch": 1000, "torch.compile": 1000}),
    ]
    expected = {"torch": 4, "torch.compile": 3, report.BEST_PEER: 2**0.5}
    assert report.speedups(rows) == pytest.approx(expected)


def test_wrong_results_breaks_and_failures_are_faults():
    row = row_of("small", {OURS: 1}, error=0.5, breaks=2) | {"failures": {"torch": "it raised"}}
    assert report.faults([row]) == [
        "w (small), torch: it raised",
        "w (small), compiled: relative error 5.0e-01",
        "w (small), compiled: 2 breaks",
    ]


def test_eager_tables_have_every_operation(monkeypatch):
    monkeypatch.setattr(measures, "BATCH_SECONDS", 0)
    text = eager.tables(side=9, rounds=1)
    assert all(f"| {name} " in text for name in eager.LARGE)
