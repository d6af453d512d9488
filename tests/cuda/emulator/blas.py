"""The stand-in's cuBLAS, which reads matrices by columns from bare addresses, as BLAS does."""

import ctypes

import ml_dtypes
import numpy as np

from tests.cuda.emulator.driver import by_name, getDevice
from tests.cuda.emulator.machine import machine, require

DATA_TYPES = {"CUDA_R_32F": 0, "CUDA_R_16F": 2, "CUDA_R_16BF": 14}
DTYPES = {0: np.dtype("float32"), 2: np.dtype("float16"), 14: np.dtype(ml_dtypes.bfloat16)}
PLAIN, TRANSPOSED, FULL, TF32, ANY_ALGORITHM = 0, 1, 68, 77, -1
FIRST_HANDLE = 1000


def get_cublas_handle():
    return FIRST_HANDLE + getDevice()


def memory_at(address, shape, dtype, steps=None):
    """NumPy refuses an array that leaves the block."""
    block = machine.block_at(address)
    require(block.device_id == getDevice(), "a library is given another device's memory")
    strides = steps and [step * dtype.itemsize for step in steps]
    return np.ndarray(shape, dtype, np.asarray(block), address - block.ptr, strides)


def _matrices(address, kind, leading, stride, count, rows, columns, turn=PLAIN):
    require(turn in (PLAIN, TRANSPOSED), "an unknown operation")
    rows, columns = (columns, rows) if turn else (rows, columns)
    require(0 < rows <= leading < 2**31 and stride >= 0, "a leading dimension is invalid")
    stored = memory_at(address, (count, rows, columns), DTYPES[kind], (stride, 1, leading))
    return stored.mT if turn else stored


def _in_tf32(x):
    return ((x.view("uint32") + 0x1000) & 0xFFFFE000).view("float32")


def gemmStridedBatchedEx(
    handle, transa, transb, m, n, k, alpha, A, Atype, lda, strideA, B, Btype, ldb, strideB,
    beta, C, Ctype, ldc, strideC, batchCount, computeType, algo,
):  # fmt: skip
    require(all(type(each) is int for each in list(locals().values())), "all must be ints")
    require(handle == get_cublas_handle() and algo == ANY_ALGORITHM, "a bad handle or algorithm")
    require(Atype == Btype and Ctype in (Atype, 0), "cuBLAS does not mix these types")
    require(computeType == FULL or (computeType, Atype) == (TF32, 0), "a bad type to compute in")
    require(ctypes.c_float.from_address(beta).value == 0, "only a beta of zero is emulated")
    machine.work(f"gemm of {'TF32' if computeType == TF32 else DTYPES[Atype].name}")
    a = _matrices(A, Atype, lda, strideA, batchCount, m, k, transa).astype("float32")
    b = _matrices(B, Btype, ldb, strideB, batchCount, k, n, transb).astype("float32")
    with np.errstate(all="ignore"):
        product = _in_tf32(a) @ _in_tf32(b) if computeType == TF32 else a @ b
        product *= ctypes.c_float.from_address(alpha).value
        _matrices(C, Ctype, ldc, strideC, batchCount, m, n)[...] = product


def gemmEx(
    handle, transa, transb, m, n, k, alpha, A, Atype, lda, B, Btype, ldb, beta, C, Ctype, ldc,
    computeType, algo,
):  # fmt: skip
    operands = A, Atype, lda, 0, B, Btype, ldb, 0, beta, C, Ctype, ldc, 0
    gemmStridedBatchedEx(handle, transa, transb, m, n, k, alpha, *operands, 1, computeType, algo)


CUBLAS = by_name(gemmEx, gemmStridedBatchedEx) | {
    "CUBLAS_OP_N": PLAIN,
    "CUBLAS_OP_T": TRANSPOSED,
    "CUBLAS_COMPUTE_32F": FULL,
    "CUBLAS_COMPUTE_32F_FAST_TF32": TF32,
    "CUBLAS_GEMM_DEFAULT": ANY_ALGORITHM,
}
