"""Sizes that depend on values. Compiled code finds the size first, and then fills that shape."""

from __future__ import annotations

from stridewise.eager.capturing.reasons import Reason
from stridewise.eager.core import dtypes
from stridewise.eager.core.devices import CPU
from stridewise.eager.core.state import local
from stridewise.eager.hints import Any, Tensor

REMEDY = "keep the shape fixed, with a mask and torch.where"


def is_counted_first(input: Tensor) -> bool:
    """Whether operations on it are being recorded for the CPU's generated code."""
    state, spec = local.state, input._spec
    if state.recorder is None or state.level or spec.device is not CPU or not spec.numel:
        return False
    return not (spec.dtype.is_complex or spec.dtype in dtypes.LIMITED)


def deciding_values(values: Tensor, name: str) -> Any:
    """As `tolist`, for what decides the shape of an operator's result. It breaks the graph."""
    recorder = local.state.recorder
    assert recorder is not None
    return recorder.look_at(values, _reason(name)).tolist()


def deciding_size(count: Tensor, name: str) -> int:
    """The same for one count. It may be symbolic, so that a direct call serves every count."""
    recorder = local.state.recorder
    assert recorder is not None
    return recorder.size_from(count, _reason(name))


def _reason(name: str) -> Reason:
    return Reason(f"the shape of the result of {name} depends on values", REMEDY)


def is_evidently_below(indices: Tensor, size: int) -> bool:
    """Whether the operations that made them prove that they are all in `range(size)`."""
    recorder = local.state.recorder
    low, high = recorder.range_of(indices) if recorder else (None, None)
    return low is not None and high is not None and low >= 0 and high < size
