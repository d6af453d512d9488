"""Time matrix products alone against NumPy and PyTorch, each in a process of its own."""

from benchmarks.harness import suite
from benchmarks.workloads.matmul_workloads import PRODUCTS

if __name__ == "__main__":
    suite.main("matmul", PRODUCTS, __doc__, engines=("compiled", "numpy", "torch"))
