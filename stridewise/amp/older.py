"""What `cpu.amp` and `cuda.amp` export: the same classes, with the device filled in."""

from __future__ import annotations

from typing import Any, ClassVar

from stridewise.amp.autocast_mode import autocast
from stridewise.amp.grad_scaler import GradScaler
from stridewise.eager.core.dtypes import DType


class DeviceAutocast(autocast):
    _device_type: ClassVar[str]

    def __init__(
        self, enabled: bool = True, dtype: DType | None = None, cache_enabled: bool = True
    ) -> None:
        super().__init__(self._device_type, dtype, enabled, cache_enabled)


class DeviceGradScaler(GradScaler):
    _device_type: ClassVar[str]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self._device_type, *args, **kwargs)
