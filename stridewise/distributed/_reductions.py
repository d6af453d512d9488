"""The reductions, and the form in which MPI must get numbers to compute each as PyTorch does."""

from __future__ import annotations

import enum
from collections.abc import Sequence

import numpy as np

from stridewise.distributed import _nccl
from stridewise.eager.core import dtypes
from stridewise.eager.core.devices import Device
from stridewise.eager.core.dtypes import DType, Kind
from stridewise.eager.core.spec import make_spec
from stridewise.eager.runtime.backends import backend_of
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

    def __init__(self, op: ReduceOp, dtype: DType, device: Device) -> None:
        if not isinstance(op, ReduceOp):
            raise TypeError(f"op must be a ReduceOp, not {type(op).__name__}")
        refused = (ReduceOp.AVG,) if dtype.kind < Kind.FLOAT else BITWISE
        if op in refused or (dtype.is_complex and op in ORDERING):
            raise RuntimeError(f"cannot use ReduceOp.{op.name} with {dtype.name}")
        self.op, self.dtype, self._device = op, dtype, device
        self.name = {ReduceOp.AVG: "SUM", ReduceOp.PRODUCT: "PROD"}.get(op, op.name)  # In MPI.
        self._carrier = dtypes.computed_in(dtype)
        if dtype is dtypes.bool_:
            self._carrier, self.name = dtypes.uint8, "BOR" if op is ReduceOp.SUM else self.name
        # What MPI makes of a NaN depends on the order, so the ranks could get different answers.
        self._compares_bits = dtype.is_floating_point and op in ORDERING

    @property
    def suits_nccl(self) -> bool:
        if self.dtype.is_complex:
            return self.name == "SUM"
        return self.name in _nccl.OPERATIONS and self._carrier.name in _nccl.TYPES

    def encode(self, arrays: Sequence[Array]) -> Array:
        """The arrays' elements in one new flat array."""
        flat = packed(arrays, self._carrier, self._device)
        if not self._compares_bits:
            return flat
        xp, bits = backend_of(self._device).xp, f"i{flat.itemsize}"
        nan = flat.dtype.type(np.copysign(np.nan, 1 if self.op is ReduceOp.MAX else -1))
        return self._ordered(xp.where(xp.isnan(flat), nan.view(bits), flat.view(bits)))

    def decode(self, flat: Array, ranks: int) -> Array:
        if self._compares_bits:
            flat = self._ordered(flat).view(self._carrier.numpy)
        if self.op is ReduceOp.AVG:
            flat /= ranks
        return converted(flat, self.dtype)

    def _ordered(self, bits: Array) -> Array:
        """Between the bits of floats and integers that are in the same order, either way."""
        xp, all_but_sign = backend_of(self._device).xp, bits.dtype.type(np.iinfo(bits.dtype).max)
        return xp.where(bits < 0, xp.bitwise_xor(bits, all_but_sign), bits)


def converted(flat: Array, dtype: DType) -> Array:
    return flat if flat.dtype == dtype.numpy else flat.astype(dtype.numpy)


def packed(arrays: Sequence[Array], dtype: DType, device: Device) -> Array:
    """The elements of arrays of any layout, one after another."""
    spec = make_spec((sum(each.size for each in arrays),), dtype, device)
    flat, start = backend_of(device).allocate(spec), 0
    for array in arrays:
        flat[start : start + array.size].reshape(array.shape)[...] = array
        start += array.size
    return flat
