"""Exchange with `scipy.sparse`."""

from __future__ import annotations

import operator

import numpy as np

from stridewise.eager import functions
from stridewise.eager.capturing.trust import never_trusted
from stridewise.eager.hints import Any, Layout, Tensor
from stridewise.eager.ops.sparse.conversions import in_layout
from stridewise.eager.ops.sparse.tensor import SparseTensor
from stridewise.eager.runtime.late_imports import scipy_module


@never_trusted
def from_scipy(matrix: Any) -> Tensor:
    """A sparse tensor that shares the memory of a CSR, CSC or BSR array, or the values of a COO.

    Other formats become CSR. Compressed indices that are unsorted or repeat are tidied in a copy.
    """
    sparse = scipy_module("sparse")
    if not sparse.issparse(matrix):
        raise TypeError(f"from_scipy() needs a SciPy sparse array, not {type(matrix).__name__}")
    if matrix.format == "coo" or matrix.ndim != 2:
        matrix = matrix.tocoo()
        indices, values = np.array(matrix.coords, np.int64), matrix.data
        return functions.sparse_coo_tensor(indices, values, matrix.shape, device="cpu")
    matrix = matrix if matrix.format in ("csr", "csc", "bsr") else matrix.tocsr()
    tensor = _over_compressed(matrix)  # First, since SciPy would believe any index.
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
        tensor = _over_compressed(matrix)
    return tensor


def _over_compressed(matrix: Any) -> Tensor:
    count, layout = operator.index(matrix.indptr[-1]), Layout[f"sparse_{matrix.format}"]
    parts = matrix.indptr, matrix.indices[:count], matrix.data[:count]
    return functions.sparse_compressed_tensor(*parts, matrix.shape, layout=layout, device="cpu")


@never_trusted
def to_scipy(input: Tensor) -> Any:
    """A SciPy sparse array that shares a matrix's memory. BSC, which SciPy lacks, becomes BSR."""
    sparse = scipy_module("sparse")
    if not isinstance(matrix := input, SparseTensor):
        raise NotImplementedError("sparse.to_scipy needs a sparse tensor; use .to_sparse() first")
    if matrix.ndim != 2 or matrix.dense_dim():
        raise RuntimeError("to_scipy() needs a matrix, with no batch and no dense dimension")
    if matrix.layout is Layout.sparse_bsc:
        matrix = in_layout(matrix, Layout.sparse_bsr)
    pattern, values = matrix._pattern, matrix._entries.numpy()
    pattern.check()
    if matrix.is_sparse:
        return sparse.coo_array((values, tuple(matrix._indices().numpy())), tuple(matrix.shape))
    starts, others = [part.numpy() for part in pattern.parts]
    kind = getattr(sparse, f"{matrix.layout.name.removeprefix('sparse_')}_array")
    result = kind((values, others, starts), tuple(matrix.shape))
    # SciPy copies what looks like a small part of a larger array.
    result.data, result.indices, result.indptr = values, others, starts
    return result
