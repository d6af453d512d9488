"""Where a tensor lives."""

from __future__ import annotations

from typing import ClassVar

from stridewise.eager.capturing.trust import trusted
from stridewise.eager.core.state import local
from stridewise.eager.cuda import runtime as cuda

KNOWN_TYPES = {"cpu", "meta", "cuda", "mps", "xpu"}
AVAILABLE_TYPES = {"cpu", "meta"}  # Those that can hold a tensor on any machine.


@trusted
class Device:
    """A device such as `cpu` or `cuda:0`. As a context, it is the default for new tensors."""

    __slots__ = ("type", "index", "_outer")
    _interned: ClassVar[dict[tuple[str, int | None], Device]] = {}
    type: str
    index: int | None
    _outer: dict[int, list[Device | None]]

    def __new__(cls, type: str | int | Device, index: int | None = None) -> Device:
        if isinstance(type, Device):
            return type
        if isinstance(type, int):
            type = f"cuda:{type}"
        if not isinstance(type, str):
            raise TypeError(f"a device is a string such as 'cpu', not {type!r}")
        name, colon, number = type.partition(":")
        if name not in KNOWN_TYPES or (colon and not number.isdigit()):
            known = ", ".join(sorted(KNOWN_TYPES))
            raise RuntimeError(f"invalid device string {type!r}: expected one of {known}")
        if index is not None and (colon or index < 0):
            raise RuntimeError(f"invalid device index {index} for {type!r}")
        device = super().__new__(cls)
        device.type, device.index, device._outer = name, int(number) if colon else index, {}
        return cls._interned.setdefault((device.type, device.index), device)

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        index = "" if self.index is None else f", index={self.index}"
        return f"device(type={self.type!r}{index})"

    def __enter__(self) -> Device:
        state, resolved = local.state, resolve(self)
        self._outer.setdefault(id(state), []).append(state.default_device)
        state.default_device = resolved
        return self

    def __exit__(self, *exception: object) -> None:
        state = local.state
        state.default_device = self._outer[id(state)].pop()


CPU = Device("cpu")
META = Device("meta")
DeviceLike = Device | str | int | None


def resolve(device: DeviceLike, default: Device | None = None) -> Device:
    """Interpret a `device=` argument."""
    if device is None:
        return default or local.state.default_device or CPU
    device = Device(device)
    if device.type == "cpu":
        return CPU
    if device.type not in AVAILABLE_TYPES:
        if device.type == "cuda":
            return Device("cuda", cuda.checked_index(device.index))
        raise unavailable(device.type)
    return META if device.type == "meta" else Device(device.type, device.index or 0)


def unavailable(device_type: str) -> RuntimeError:
    available = ", ".join(sorted(AVAILABLE_TYPES))
    return RuntimeError(f"Stridewise has no backend for '{device_type}'; it has {available}")
