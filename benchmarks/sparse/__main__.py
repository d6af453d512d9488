"""Time sparse products and solvers against PyTorch and SciPy, each in its best format."""

from benchmarks.harness import suite
from benchmarks.harness.engines import OURS
from benchmarks.sparse.workloads import SPARSE

if __name__ == "__main__":
    suite.main("sparse", SPARSE, __doc__, engines=(OURS, "eager", "torch", "scipy"), rounds=5)
