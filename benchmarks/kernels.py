"""Time the kernel suite on every engine that is installed."""

from benchmarks.harness import suite
from stridewise.bench.workloads import KERNELS

if __name__ == "__main__":
    suite.main("kernels", KERNELS, __doc__)
