"""Layers that normalise each channel of each sample."""

from __future__ import annotations

from stridewise.eager.hints import DeviceLike, DType, Tensor
from stridewise.nn import functional as F
from stridewise.nn.modules.batchnorm import _LazyNormBase, _NormBase

__all__ = [
    "InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d", "LazyInstanceNorm1d",
    "LazyInstanceNorm2d", "LazyInstanceNorm3d",
]  # fmt: skip


class _InstanceNorm(_NormBase):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: DeviceLike = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias
        )

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        is_batched = input.ndim == self._ranks[-1]
        batch = input if is_batched else input.unsqueeze(0)
        if self.affine and batch.shape[1] != self.num_features:
            raise ValueError(f"expected {self.num_features} channels, but got {batch.shape[1]}")
        by_input = self.training or not self.track_running_stats
        state = self.running_mean, self.running_var, self.weight, self.bias
        output = F.instance_norm(batch, *state, by_input, self.momentum or 0.0, self.eps)
        return output if is_batched else output.squeeze(0)


class InstanceNorm1d(_InstanceNorm):
    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    _ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    _ranks = (4, 5)


class _LazyInstanceNorm(_LazyNormBase):
    def _size_in(self, input: Tensor) -> int:
        self._check_input_dim(input)
        return input.shape[-self._ranks[0]]  # The batch is optional.


class LazyInstanceNorm1d(_LazyInstanceNorm, InstanceNorm1d):
    """An `InstanceNorm1d` that counts the channels of its first input."""

    cls_to_become = InstanceNorm1d


class LazyInstanceNorm2d(_LazyInstanceNorm, InstanceNorm2d):
    """An `InstanceNorm2d` that counts the channels of its first input."""

    cls_to_become = InstanceNorm2d


class LazyInstanceNorm3d(_LazyInstanceNorm, InstanceNorm3d):
    """An `InstanceNorm3d` that counts the channels of its first input."""

    cls_to_become = InstanceNorm3d
