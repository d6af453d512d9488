import pytest

from benchmarks.harness import report
from benchmarks.harness.engines import OURS
from benchmarks.sparse.workloads import SPARSE
from stridewise.bench.measures import relative_error
from tests.bench.variants import results_of


@pytest.mark.parametrize("workload", SPARSE, ids=lambda workload: workload.name)
@pytest.mark.parametrize("name", [OURS, "torch", "scipy"])
def test_engines_compute_the_same_in_every_format(name, workload):
    for actual, expected in results_of(name, workload):
        assert [each.dtype for each in actual] == [each.dtype for each in expected]
        assert max(map(relative_error, actual, expected)) <= report.TOLERANCE
