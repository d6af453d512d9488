"""PyTorch's wrapper for several devices in one process. Here it only calls the model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stridewise.eager.hints import DeviceLike
from stridewise.nn.modules.module import Module

__all__ = ["DataParallel"]


class DataParallel(Module):
    """Holds a model as `module`, so state-dict keys gain the prefix that they do in PyTorch."""

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike = None,
        dim: int = 0,
    ) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self.module(*inputs, **kwargs)
