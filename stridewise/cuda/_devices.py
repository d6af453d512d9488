"""Which GPUs there are, and which is current."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from stridewise.eager import upcalls
from stridewise.eager.core.devices import Device, DeviceLike, resolve
from stridewise.eager.core.state import local
from stridewise.eager.cuda import runtime
from stridewise.eager.runtime.backends import GPUS, Backend, backend_of

__all__ = [
    "current_device", "device", "device_count", "get_device_capability", "get_device_name",
    "get_device_properties", "init", "is_available", "is_bf16_supported", "is_initialized",
    "set_device", "synchronize",
]  # fmt: skip


class DeviceProperties(NamedTuple):
    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int


def gpu(device: DeviceLike) -> Device:
    """Interpret a `device` argument, where None is the current GPU."""
    named = Device("cuda" if device is None else device)
    if named.type != "cuda":
        raise ValueError(f"Expected a cuda device, but got: {named}")
    return resolve(named)


def catch_up(reason: str) -> None:
    """Launch what `compile` has deferred, since what comes next is ordered after it."""
    if (recorder := local.state.recorder) is not None:
        recorder.flush(reason)


def is_available() -> bool:
    """Whether CuPy is installed and finds a GPU."""
    return runtime.device_count() > 0


def is_initialized() -> bool:
    """Whether a GPU has been used."""
    return bool(GPUS)


def init() -> None:
    backend_of(gpu(None))


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return is_available() and (including_emulation or get_device_capability() >= (8, 0))


def device_count() -> int:
    return runtime.device_count()


def current_device() -> int:
    return runtime.current_index()


def set_device(device: DeviceLike) -> None:
    """Choose the GPU that plain "cuda" means on this thread. A negative index changes nothing."""
    if not (isinstance(device, int) and device < 0):
        runtime.library().cuda.runtime.setDevice(gpu(device).index)


@contextlib.contextmanager
def device(device: DeviceLike) -> Iterator[None]:
    """`set_device` for the length of a block."""
    if isinstance(device, int) and device < 0:
        yield
        return
    before = current_device()
    set_device(device)
    try:
        yield
    finally:
        set_device(before)


def get_device_properties(device: DeviceLike = None) -> DeviceProperties:
    found = runtime.library().cuda.runtime.getDeviceProperties(gpu(device).index)
    numbers = [found[key] for key in ("major", "minor", "totalGlobalMem", "multiProcessorCount")]
    return DeviceProperties(found["name"].decode(), *numbers)


def get_device_name(device: DeviceLike = None) -> str:
    return get_device_properties(device).name


def get_device_capability(device: DeviceLike = None) -> tuple[int, int]:
    properties = get_device_properties(device)
    return properties.major, properties.minor


def synchronize(device: DeviceLike = None) -> None:
    """Wait for all of a GPU's work. Without a GPU there is none."""
    if is_available():
        catch_up("synchronize() waits for the GPU")
        runtime.library().cuda.Device(gpu(device).index).synchronize()


def _new_backend(device: Device) -> Backend:
    from stridewise.eager.cuda.backend import CudaBackend  # Most programs need not load it.

    return CudaBackend(device)


upcalls.cuda_backend = _new_backend
