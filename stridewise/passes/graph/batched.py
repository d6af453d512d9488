"""The calls whose generated code solves a small problem in each lane of a vector."""

from __future__ import annotations

import math
import operator

from stridewise.eager.core.spec import Spec
from stridewise.eager.ops.algebra.matrices import LARGEST_SMALL
from stridewise.ir.graph import EagerKernel

TRANSFORMS = "fourier_lines"
ALGEBRA = ("solve", "solve_triangular", "cholesky", "cholesky_solve", "det", "slogdet", "adjugate")
FEW_MATRICES = 4  # So few leave most lanes idle, which pays only while the work is slight.
SLIGHT_WORK = 1 << 15


def is_batched(kernel: EagerKernel) -> bool:
    if kernel.primitive.name not in ALGEBRA:
        return kernel.name == TRANSFORMS
    size, solution = matrix_size(kernel), kernel.results[0]
    if not (size <= LARGEST_SMALL and size and solution.numel):
        return False
    if len(kernel.specs) == 1 or size * size * solution.shape[-1] <= SLIGHT_WORK:
        return True
    return math.prod(solution.shape[:-2]) > FEW_MATRICES


def matrix_size(kernel: EagerKernel) -> int:
    matrices = kernel.specs[0]
    assert isinstance(matrices, Spec)
    return matrices.shape[-1]


def fixed_in_code(kernel: EagerKernel) -> tuple[object, ...]:
    """Its name, the size of its matrices, and all its attributes but a result's shape."""
    attrs = [each for each in kernel.attrs.items() if each[0] != "shape"]
    size = None if kernel.name == TRANSFORMS else operator.index(matrix_size(kernel))
    return kernel.name, size, *attrs
