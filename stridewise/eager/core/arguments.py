"""NumPy's ways to spell an argument, which no operator's body and no handler has to know of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.eager.core.overrides import PLAIN_TYPES

NUMPY_SPELLINGS: dict[str, str] = {"axis": "dim", "keepdims": "keepdim"}
# It is their own parameter.
WITH_AXIS = ("fake_quantize_per_channel_affine", "quantize_per_channel", "segment_reduce")
SUBTRACTIONS = ("sub", "sub_", "rsub")


def standardised(
    name: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of the operator `name`, with Python's numbers and PyTorch's keywords."""
    plain = [each if type(each) in PLAIN_TYPES else _as_number(name, each) for each in args]
    named = {}
    for keyword, value in kwargs.items():
        spelling = keyword if name in WITH_AXIS else NUMPY_SPELLINGS.get(keyword, keyword)
        named[spelling] = value if type(value) in PLAIN_TYPES else _as_number(name, value)
    return tuple(plain), named


def _as_number(name: str, value: Any) -> Any:
    """NumPy's scalars, and instances of subclasses such as `IntEnum`, become Python's numbers."""
    if not isinstance(value, (np.generic, int, float)):
        return value
    if isinstance(value, np.bool_) and name in SUBTRACTIONS:
        return float(value)  # A bool cannot be subtracted, but PyTorch reads NumPy's as a float.
    return value.item() if isinstance(value, np.generic) else value.real
