"""To a graph, complex memory is real: each number is a pair along a further, last dimension."""

from __future__ import annotations

from stridewise.eager.core.spec import OperandSpec, Spec, make_spec
from stridewise.eager.core.tensor import Tensor


def is_complex(spec: OperandSpec) -> bool:
    return spec.dtype.is_complex if isinstance(spec, Spec) else spec is complex


def real_spec(spec: Spec) -> Spec:
    """The same memory, as `view_as_real` sees it."""
    if not spec.dtype.is_complex:
        return spec
    strides = (*[2 * stride for stride in spec.strides], 1)
    return make_spec((*spec.shape, 2), spec.dtype.to_real(), spec.device, strides)


def to_reals(offset: int, spec: Spec) -> int:
    """From a count of a tensor's own elements to one of real numbers."""
    return 2 * offset if spec.dtype.is_complex else offset


def from_reals(offset: int, spec: Spec) -> int:
    return offset // 2 if spec.dtype.is_complex else offset


def real_offset(tensor: Tensor) -> int:
    return to_reals(tensor._offset, tensor._spec)
