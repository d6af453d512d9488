"""Run the kernel suite and the model suite in one run, and draw them in one chart."""

from benchmarks.harness import suite
from benchmarks.workloads.model_workloads import MODELS
from stridewise.bench.workloads import KERNELS

if __name__ == "__main__":
    suite.main("overview", (*KERNELS, *MODELS), __doc__)
