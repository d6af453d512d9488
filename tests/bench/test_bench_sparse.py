import pytest

from benchmarks.harness import report, suite
from benchmarks.harness.engines import ENGINES, OURS
from benchmarks.sparse.workloads import SPARSE
from stridewise.bench.measures import relative_error


@pytest.mark.parametrize("workload", SPARSE, ids=lambda workload: workload.name)
@pytest.mark.parametrize("name", [OURS, "torch", "scipy"])
def test_engines_compute_the_same_in_every_format(name, workload):
    engine, inputs = ENGINES[name], workload.arrays("tiny")
    pytest.importorskip(engine.package)
    expected = suite.reference(workload, inputs)
    for options in engine.variants(workload):
        actual = engine.to_numpy(engine.bind(workload, inputs, options)())
        assert [each.dtype for each in actual] == [each.dtype for each in expected]
        assert max(map(relative_error, actual, expected)) <= report.TOLERANCE
