"""Sparse matrices with rows of every length. They hold small whole numbers: sums are exact."""

import numpy as np

import stridewise as torch
from tests.compiled import whole

LAYOUTS = "coo", "csr", "csc"


def matrix(rows, columns, count, layout="csr", seed=0, hub=0.3, dtype=torch.float32):
    """One row has a share `hub` of the entries, duplicates included, and some rows have none."""
    random = np.random.default_rng(seed)
    heads = (rows * random.random(count) ** 2).astype(np.int64) // 3 * 3
    heads[random.random(count) < hub] = rows // 2
    indices = torch.tensor(np.stack([heads, random.integers(columns, size=count)]))
    a = torch.sparse_coo_tensor(indices, whole(count, seed=seed, dtype=dtype), (rows, columns))
    return a if layout == "coo" else getattr(a, f"to_sparse_{layout}")()


def blocks(rows, columns, block, layout="bsr", dtype=torch.float32):
    kept = torch.tensor(np.random.default_rng(0).random((rows, columns)) < 0.4)
    mask = kept.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return getattr(whole(*mask.shape, dtype=dtype) * mask, f"to_sparse_{layout}")(block)
