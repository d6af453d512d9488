"""Running a benchmark's workload in this process."""

import pytest

from benchmarks.harness import suite
from benchmarks.harness.engines import ENGINES


def results_of(name, workload, size="tiny"):
    """For each of the engine's variants, its results and the reference's."""
    engine, inputs = ENGINES[name], workload.arrays(size)
    pytest.importorskip(engine.package)
    expected = suite.reference(workload, inputs)
    for options in engine.variants(workload):
        yield engine.to_numpy(engine.bind(workload, inputs, options)()), expected
