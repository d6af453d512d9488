"""What the dtypes that are meant for storing data cannot do."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from stridewise.eager.core import dtypes
from stridewise.eager.core.spec import Spec

# With so few numbers, and often no infinity, most formulas would be far off.
TAKE_FLOAT8 = frozenset({
    "abs", "add", "cat", "copy", "empty", "eq", "flip", "full", "index", "index_put", "isfinite",
    "isinf", "isnan", "mul", "ne", "recall", "roll", "where", "write",
})  # fmt: skip


def check_dtypes(primitive: str, specs: Iterable[object], attrs: Mapping[str, Any]) -> None:
    """Refuse a primitive by its operands and results."""
    is_custom = "::" in primitive
    takes_float8 = is_custom or (primitive in TAKE_FLOAT8 and not attrs.get("accumulate"))
    tensors = [spec for spec in specs if isinstance(spec, Spec)]
    for dtype in [spec.dtype for spec in tensors if spec.dtype in dtypes.LIMITED]:
        if any(spec.device.type == "cuda" for spec in tensors):
            raise NotImplementedError(
                f"{dtype.name} tensors are not supported on CUDA; convert them on the CPU"
            )
        if dtype in dtypes.FLOAT8 and not takes_float8:
            raise NotImplementedError(
                f"{primitive} is not implemented for {dtype.name} tensors; use .float() first"
            )
