"""Tensors from Python data and NumPy arrays, and back."""

from __future__ import annotations

import numpy as np

from stridewise.eager import devices, dtypes, sharing
from stridewise.eager.autograd.history import is_tracked
from stridewise.eager.backends import HOST
from stridewise.eager.declare import function, method
from stridewise.eager.hints import Any, DeviceLike, DType, Tensor
from stridewise.eager.spec import make_spec
from stridewise.eager.state import local
from stridewise.eager.tensor import own


@function
def tensor(
    data: Any,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A copy of numbers, nested sequences, an array or a tensor."""
    if isinstance(data, Tensor):
        return data.detach().to(device, dtype, copy=True).requires_grad_(requires_grad)
    array = np.asarray(data)
    found = dtypes.from_numpy(array.dtype.newbyteorder("="))
    natural = found if isinstance(data, np.ndarray) else dtypes.default_of(found.kind)
    spec = make_spec(array.shape, dtypes.resolve(dtype, natural))
    copy = HOST.allocate(spec)
    local.state.quietly(np.copyto, copy, array, "unsafe")
    return own(copy, spec).to(devices.resolve(device)).requires_grad_(requires_grad)


@function
def from_numpy(ndarray: Any) -> Tensor:
    """A tensor that shares the array's memory."""
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"expected np.ndarray (got {type(ndarray).__name__})")
    return sharing.borrow(ndarray)


@method
def numpy(input: Tensor, *, force: bool = False) -> Any:
    """An array that shares the tensor's memory."""
    if is_tracked(input) and not force:
        raise RuntimeError(
            "Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy() instead."
        )
    if input.device is not devices.CPU and not force:
        raise TypeError(f"can't convert a tensor on {input.device} to NumPy; use .cpu() first")
    return sharing.lend(input.detach().cpu(), "numpy() needs a tensor's memory")
