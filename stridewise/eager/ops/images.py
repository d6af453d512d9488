"""The layout of what operations on images return."""

from __future__ import annotations

from stridewise.eager.hints import MemoryFormat, Sequence
from stridewise.eager.spec import Spec


def _has_channels_innermost(spec: Spec) -> bool:
    """Whether the dimensions lie in channels-last order, with or without gaps."""
    if spec.ndim not in (4, 5) or not (spec.numel and spec.strides[1]) or spec.is_contiguous:
        return False
    order = [dim for dim in (1, *range(spec.ndim - 1, 1, -1), 0) if spec.shape[dim] > 1]
    steps = [spec.strides[dim] for dim in order]
    return spec.strides[1] == min(spec.strides) and steps == sorted(steps)


def image_format(*specs: Spec) -> MemoryFormat:
    """Channels-last if one of the operands is, which operations on images keep."""
    for spec in specs:
        if _has_channels_innermost(spec):
            return MemoryFormat.channels_last if spec.ndim == 4 else MemoryFormat.channels_last_3d
    return MemoryFormat.contiguous_format


def image_spec(shape: Sequence[int], *operands: Spec) -> Spec:
    """The spec of a result that has the operands' rank and keeps their format."""
    result = operands[0].new(shape)
    return result.restrided(shape, result.strides_in(image_format(*operands)))
