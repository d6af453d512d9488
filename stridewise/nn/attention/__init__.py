"""Choosing how `scaled_dot_product_attention` is computed."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator, Sequence

from stridewise.nn.functional.attention import may_use_blocks

__all__ = ["SDPBackend", "sdpa_kernel"]


class SDPBackend(enum.Enum):
    """`MATH` has all the scores at once. The others all mean our one kernel, which has not."""

    ERROR = -1
    MATH = 0
    FLASH_ATTENTION = 1
    EFFICIENT_ATTENTION = 2
    CUDNN_ATTENTION = 3
    OVERRIDEABLE = 4


@contextlib.contextmanager
def sdpa_kernel(
    backends: Sequence[SDPBackend] | SDPBackend, set_priority: bool = False
) -> Iterator[None]:
    """Allow only these backends. What the kernel cannot do falls back on `MATH` all the same."""
    allowed = list(backends) if isinstance(backends, (list, tuple)) else [backends]
    if not allowed or not all(isinstance(each, SDPBackend) for each in allowed):
        raise TypeError(f"sdpa_kernel takes an SDPBackend or a list of them, not {backends!r}")
    considered = allowed[:1] if set_priority else allowed
    before, wanted = may_use_blocks.get(), any(x is not SDPBackend.MATH for x in considered)
    if wanted == before:  # A change would keep a compiled call from being direct.
        yield
        return
    may_use_blocks.set(wanted)
    try:
        yield
    finally:
        may_use_blocks.set(before)
