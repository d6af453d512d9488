"""The layout of what operations on images return."""

from __future__ import annotations

from stridewise.eager.core.layout import suggested_format
from stridewise.eager.core.spec import Spec
from stridewise.eager.hints import MemoryFormat, Sequence


def image_format(*specs: Spec) -> MemoryFormat:
    """Channels-last if one of the operands is, which operations on images keep."""
    for spec in specs:
        found = suggested_format(spec.shape, spec.strides)
        if found is not MemoryFormat.contiguous_format and not spec.is_contiguous:
            return found
    return MemoryFormat.contiguous_format


def image_spec(shape: Sequence[int], *operands: Spec) -> Spec:
    """The spec of a result that has the operands' rank and keeps their format."""
    return operands[0].new(shape).in_format(image_format(*operands))
