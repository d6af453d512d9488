"""Layers that resample their input."""

from __future__ import annotations

from stridewise.eager.hints import Sequence, Tensor
from stridewise.nn import functional as F
from stridewise.nn.modules.base.layer import Layer, Sizes, settings

Scales = float | Sequence[float] | None

__all__ = ["Upsample", "UpsamplingNearest2d", "UpsamplingBilinear2d"]


@settings
class Upsample(Layer):
    """Interpolates to a size, or by a factor."""

    size: Sizes | None = None
    scale_factor: Scales = None
    mode: str = "nearest"
    align_corners: bool | None = None
    recompute_scale_factor: bool | None = None

    def _set_up(self) -> None:
        if isinstance(self.scale_factor, Sequence):
            self.scale_factor = tuple(map(float, self.scale_factor))
        elif self.scale_factor is not None:
            self.scale_factor = float(self.scale_factor)

    def forward(self, input: Tensor) -> Tensor:
        goal = self.size, self.scale_factor
        return F.interpolate(
            input, *goal, self.mode, self.align_corners, self.recompute_scale_factor
        )

    def extra_repr(self) -> str:
        by_size = self.scale_factor is None
        goal = f"size={self.size}" if by_size else f"scale_factor={self.scale_factor}"
        return f"{goal}, mode={self.mode!r}"


class UpsamplingNearest2d(Upsample):
    def __init__(self, size: Sizes | None = None, scale_factor: Scales = None) -> None:
        super().__init__(size, scale_factor, "nearest")


class UpsamplingBilinear2d(Upsample):
    def __init__(self, size: Sizes | None = None, scale_factor: Scales = None) -> None:
        super().__init__(size, scale_factor, "bilinear", align_corners=True)
