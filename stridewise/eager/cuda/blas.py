"""Matrix products through cuBLAS itself, since CuPy's `matmul` widens batches of half types."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from stridewise.eager.ops.python.settings import MATMUL_PRECISION
from stridewise.eager.runtime.memory import Array

DATA_TYPES = {"float16": "CUDA_R_16F", "bfloat16": "CUDA_R_16BF", "float32": "CUDA_R_32F"}
MOST = 2**31 - 1  # Sizes and leading dimensions are ints.


class Factor(NamedTuple):
    """Matrices as cuBLAS reads them: lines without gaps, `leading` elements apart."""

    array: Array
    by_columns: bool
    leading: int
    stride: int  # From one matrix to the next.


def matmul(xp: Any, a: Array, b: Array) -> Array:
    """The precision is read at each call, so a compiled graph follows it too."""
    has_vector = 1 in (*a.shape[-2:], b.shape[-1])  # PyTorch's `dot` and `mv` never round.
    may_round = a.dtype == "float32" and not has_vector and MATMUL_PRECISION.get() != "highest"
    if a.dtype.itemsize == 2 or may_round:
        return product(xp, a, b, a.dtype, tf32=may_round)
    return xp.matmul(a, b)


def product(
    xp: Any, a: Array, b: Array, dtype: Any, scale: float = 1.0, tf32: bool = False
) -> Array:
    """`scale * a @ b`, added up in float32 and rounded once, to `dtype`. Neither may be empty."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    (rows, depth), columns, count = a.shape[-2:], b.shape[-1], math.prod(batch)
    if max(rows, depth, columns, count) > MOST:
        raise RuntimeError(f"cuBLAS cannot multiply {a.shape} by {b.shape}: a size exceeds {MOST}")
    result, cublas = xp.empty((*batch, rows, columns), dtype), xp.cuda.cublas
    # cuBLAS writes by columns, so it is asked for the transpose: b.T @ a.T.
    factors = [_factor(xp, xp.broadcast_to(x, (*batch, *x.shape[-2:]))) for x in (b, a)]
    turns = [cublas.CUBLAS_OP_T if each.by_columns else cublas.CUBLAS_OP_N for each in factors]
    first, second, out = (
        (x.array.data.ptr, getattr(xp.cuda.runtime, DATA_TYPES[x.array.dtype.name]), x.leading)
        + (x.stride,) * (count > 1)
        for x in (*factors, Factor(result, False, columns, rows * columns))
    )
    alpha, beta = np.array(scale, np.float32), np.array(0, np.float32)
    problem = xp.cuda.get_cublas_handle(), *turns, columns, rows, depth
    operands = alpha.ctypes.data, *first, *second, beta.ctypes.data, *out
    arithmetic = cublas.CUBLAS_COMPUTE_32F_FAST_TF32 if tf32 else cublas.CUBLAS_COMPUTE_32F
    if count > 1:
        cublas.gemmStridedBatchedEx(
            *problem, *operands, count, arithmetic, cublas.CUBLAS_GEMM_DEFAULT
        )
    else:
        cublas.gemmEx(*problem, *operands, arithmetic, cublas.CUBLAS_GEMM_DEFAULT)
    return result


def _factor(xp: Any, array: Array) -> Factor:
    """Where it lies if cuBLAS can describe that, and otherwise a copy."""
    *batch, down, across = zip(array.shape, [step // array.itemsize for step in array.strides])
    batch = [(size, step) for size, step in batch if size > 1]
    stride = batch[-1][1] if batch else 0
    is_even = all(outer == size * step for (_, outer), (size, step) in itertools.pairwise(batch))
    for by_columns, (lines, gap), (length, step) in (False, down, across), (True, across, down):
        leading = gap if lines > 1 else length
        if is_even and stride >= 0 and (step == 1 or length == 1) and length <= leading <= MOST:
            return Factor(array, by_columns, leading, stride)
    return Factor(array.copy(order="C"), False, array.shape[-1], math.prod(array.shape[-2:]))
