"""Kernels of scientific NumPy, written as their users write them."""

from benchmarks.arrays import algebra, discrete, learning, physics, solvers, stencils
from benchmarks.arrays.kernel import KERNELS

__all__ = ["KERNELS", "algebra", "discrete", "learning", "physics", "solvers", "stencils"]
