"""DLPack, the protocol by which array libraries share memory.

NumPy makes and reads the capsules. It knows neither bfloat16 nor 8-bit floats, so those cross as
integers, and the capsule's type code is changed on the way. On a GPU, CuPy does all of that.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from stridewise.eager.capturing.reasons import needs_memory
from stridewise.eager.core import dtypes
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.cuda import interchange as gpu
from stridewise.eager.runtime import sharing
from stridewise.eager.runtime.capsules import HOST_DEVICE, UNVERSIONED, header_of, is_named

UNSIGNED = 1
TYPE_CODES = {
    dtypes.bfloat16: 4,
    dtypes.float8_e4m3fn: 10,
    dtypes.float8_e4m3fnuz: 11,
    dtypes.float8_e5m2: 12,
    dtypes.float8_e5m2fnuz: 13,
    dtypes.float8_e8m0fnu: 14,
}
DISGUISED = {(code, 8 * dtype.itemsize): dtype for dtype, code in TYPE_CODES.items()}
VERSION = (1, 0)


def export(tensor: Tensor, max_version: tuple[int, int] | None, copy: bool) -> object:
    """A capsule that keeps the tensor's memory alive, and lent, until its consumer is done."""
    array = sharing.lend(tensor, needs_memory("DLPack"))
    if not (array.flags.writeable or copy):
        # The protocol has a flag for this, but consumers ignore it.
        raise BufferError("this tensor shares the memory of a read-only array; clone() it first")
    code = TYPE_CODES.get(tensor.dtype)
    array = array.view(f"u{array.itemsize}") if code else array
    capsule = array.__dlpack__(max_version=max_version, copy=copy)
    if code:
        header_of(capsule).type_code = code
    return capsule


class _Offer:
    """Hands NumPy or CuPy a capsule that has already been made."""

    def __init__(self, capsule: object, device: tuple[int, int] = HOST_DEVICE) -> None:
        self.capsule, self.device = capsule, device

    def __dlpack__(self, **options: Any) -> Any:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device


def consume(source: Any) -> Tensor:
    """A tensor over the memory of a capsule, or of an object that can make one."""
    if hasattr(source, "__dlpack_device__") and source.__dlpack_device__()[0] == gpu.DLPACK_TYPE:
        return gpu.from_dlpack(source)  # CuPy asks for the capsule, so as to name its stream.
    capsule = _capsule_of(source) if hasattr(source, "__dlpack__") else source
    header = header_of(capsule)
    if header.device_type == gpu.DLPACK_TYPE:
        return gpu.from_dlpack(_Offer(capsule, (header.device_type, header.device_index)))
    dtype = DISGUISED.get((header.type_code, header.bits))
    # An old capsule cannot say that it is read-only, so only one that the user made is written to.
    read_only = capsule is not source if is_named(capsule, UNVERSIONED) else None
    if dtype:
        header.type_code = UNSIGNED
    array = np.from_dlpack(_Offer(capsule))
    return sharing.borrow(array.view(dtype.numpy) if dtype else array, read_only)


def _capsule_of(source: Any) -> object:
    try:
        return source.__dlpack__(max_version=VERSION)
    except TypeError:  # The producer is older than the keyword.
        return source.__dlpack__()
