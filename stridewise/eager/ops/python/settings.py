"""Settings that programs choose at their start."""

from __future__ import annotations

from stridewise.eager.capturing.effects import Setting
from stridewise.eager.capturing.reasons import Reason
from stridewise.eager.core import devices
from stridewise.eager.core.declare import operator
from stridewise.eager.core.state import local
from stridewise.eager.cuda import runtime
from stridewise.eager.hints import Device, DeviceLike

setting = operator(method=False, out=False, verbatim=True)

PRECISIONS = ("highest", "high", "medium")
MATMUL_PRECISION = Setting("highest")
_deterministic = Setting(False)


@setting
def set_default_device(device: DeviceLike) -> None:
    """Choose where this thread's factories put tensors. None restores the CPU."""
    local.state.default_device = None if device is None else devices.resolve(device)


@setting
def get_default_device() -> Device:
    return devices.resolve(None)


@setting
def set_float32_matmul_precision(precision: str) -> None:
    """Below "highest", a GPU may round the factors of float32 products to TF32. A CPU does not."""
    if precision not in PRECISIONS:
        raise ValueError(f"unknown precision {precision!r}: expected one of {PRECISIONS}")
    recorder = local.state.recorder
    # A GPU's products read it when they run, so those that were put off must run first.
    if recorder is not None and precision != MATMUL_PRECISION.get() and runtime.device_count():
        recorder.flush(Reason("the precision of products changes", "set it outside the function"))
    MATMUL_PRECISION.set(precision)


@setting
def get_float32_matmul_precision() -> str:
    return MATMUL_PRECISION.get()


@setting
def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Demand the same results on every run. It is a hint: only a GPU's atomic sums vary."""
    _deterministic.set(bool(mode))


@setting
def are_deterministic_algorithms_enabled() -> bool:
    return _deterministic.get()
