"""To a graph, complex memory is real: each number is a pair along a further, last dimension."""

from __future__ import annotations

from stridewise.capture.replay.steps import Step, Use
from stridewise.eager.core.spec import Spec, is_complex, make_spec
from stridewise.eager.core.tensor import Tensor


def has_complex(step: Step) -> bool:
    return any(map(is_complex, [*step.specs, *[version.spec for version in step.results]]))


def real_spec(spec: Spec) -> Spec:
    """The same memory, as `view_as_real` sees it."""
    if not spec.dtype.is_complex:
        return spec
    strides = (*[2 * stride for stride in spec.strides], 1)
    return make_spec((*spec.shape, 2), spec.dtype.to_real(), spec.device, strides)


def in_reals(use: Use) -> Use:
    """An offset into an outside storage counts reals already: it may be seen both ways."""
    version, spec, offset = use
    if not spec.dtype.is_complex:
        return use
    return Use(version, real_spec(spec), offset if version and version.origin else 2 * offset)


def to_reals(offset: int, spec: Spec) -> int:
    """From a count of a tensor's own elements to one of real numbers."""
    return 2 * offset if spec.dtype.is_complex else offset


def from_reals(offset: int, spec: Spec) -> int:
    return offset // 2 if spec.dtype.is_complex else offset


def real_offset(tensor: Tensor) -> int:
    return to_reals(tensor._offset, tensor._spec)
