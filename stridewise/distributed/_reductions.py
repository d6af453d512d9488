"""The reductions, and the form in which MPI must get numbers to compute each as PyTorch does."""

from __future__ import annotations

import enum
from collections.abc import Sequence

import numpy as np

from stridewise.eager.core import dtypes
from stridewise.eager.core.dtypes import DType, Kind
from stridewise.eager.core.spec import make_spec
from stridewise.eager.runtime import memory
from stridewise.eager.runtime.memory import Array


class ReduceOp(enum.Enum):
    """How the ranks' values are combined."""

    SUM = 0
    AVG = 1
    PRODUCT = 2
    MIN = 3
    MAX = 4
    BAND = 5
    BOR = 6
    BXOR = 7


ORDERING = (ReduceOp.MIN, ReduceOp.MAX)
BITWISE = (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)


class Reduction:
    """One reduction on one dtype. Half types travel as float32, and so are rounded only once."""

    def __init__(self, op: ReduceOp, dtype: DType) -> None:
        if not isinstance(op, ReduceOp):
            raise TypeError(f"op must be a ReduceOp, not {type(op).__name__}")
        refused = (ReduceOp.AVG,) if dtype.kind < Kind.FLOAT else BITWISE
        if op in refused or (dtype.is_complex and op in ORDERING):
            raise RuntimeError(f"cannot use ReduceOp.{op.name} with {dtype.name}")
        self.op, self.dtype = op, dtype
        self.name = {ReduceOp.AVG: "SUM", ReduceOp.PRODUCT: "PROD"}.get(op, op.name)  # In MPI.
        self._carrier = dtypes.computed_in(dtype)
        if dtype is dtypes.bool_:
            self._carrier, self.name = dtypes.uint8, "BOR" if op is ReduceOp.SUM else self.name
        # What MPI makes of a NaN depends on the order, so the ranks could get different answers.
        self._compares_bits = dtype.is_floating_point and op in ORDERING

    def encode(self, arrays: Sequence[Array]) -> Array:
        """The arrays' elements in one new flat array."""
        flat = packed(arrays, self._carrier)
        if not self._compares_bits:
            return flat
        flat[np.isnan(flat)] = np.copysign(np.nan, 1 if self.op is ReduceOp.MAX else -1)
        return _ordered(flat.view(f"i{flat.itemsize}"))

    def decode(self, flat: Array, ranks: int) -> Array:
        if self._compares_bits:
            flat = _ordered(flat).view(self._carrier.numpy)
        if self.op is ReduceOp.AVG:
            flat /= ranks
        return flat.astype(self.dtype.numpy, copy=False)


def packed(arrays: Sequence[Array], dtype: DType) -> Array:
    """The elements of arrays of any layout, one after another."""
    flat, start = memory.allocate(make_spec((sum(each.size for each in arrays),), dtype)), 0
    for array in arrays:
        flat[start : start + array.size].reshape(array.shape)[...] = array
        start += array.size
    return flat


def _ordered(bits: Array) -> Array:
    """Between the bits of floats and integers that are in the same order, either way."""
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)
