"""Layers that normalise each channel, and can keep running statistics for evaluation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from stridewise.eager import functions
from stridewise.eager.autograd.function import Function
from stridewise.eager.capturing.effects import guarded
from stridewise.eager.core import dtypes
from stridewise.eager.core.dtypes import computed_in
from stridewise.eager.hints import DeviceLike, DType, Tensor
from stridewise.nn import functional as F
from stridewise.nn.modules.lazy import LazyLayer
from stridewise.nn.modules.module import Module
from stridewise.nn.modules.normalization import _Affine

if TYPE_CHECKING:
    from stridewise.distributed import ProcessGroup


__all__ = [
    "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "LazyBatchNorm1d", "LazyBatchNorm2d",
    "LazyBatchNorm3d", "SyncBatchNorm",
]  # fmt: skip


class _NormBase(_Affine):
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None
    _ranks: ClassVar[tuple[int, ...]]  # Of the inputs that are accepted.
    _version = 2
    _shown = (
        "{num_features}, eps={eps}, momentum={momentum}, affine={affine}, bias={bias}, "
        "track_running_stats={track_running_stats}"
    )

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self._add_affine((num_features,), affine, bias, device, dtype)
        statistics = {
            "running_mean": functions.zeros(num_features, device=device, dtype=dtype),
            "running_var": functions.ones(num_features, device=device, dtype=dtype),
            "num_batches_tracked": functions.zeros((), device=device, dtype=dtypes.int64),
        }
        for name, tensor in statistics.items():
            self.register_buffer(name, tensor if track_running_stats else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        for tensor, value in (
            (self.running_mean, 0),
            (self.running_var, 1),
            (self.num_batches_tracked, 0),
        ):
            if tensor is not None and self.track_running_stats:
                tensor.fill_(value)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        super().reset_parameters()

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim not in self._ranks:
            expected = " or ".join([f"{rank}D" for rank in self._ranks])
            raise ValueError(f"expected {expected} input (got {input.ndim}D input)")

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *reports: Any
    ) -> None:
        # Many published checkpoints are older than the counter.
        count = self.num_batches_tracked
        if count is not None and local_metadata.get("version", 1) < 2:
            count = functions.tensor(0) if count.is_meta else count
            state_dict.setdefault(f"{prefix}num_batches_tracked", count)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *reports)


class _BatchNorm(_NormBase):
    """Training uses the batch's statistics, and evaluation the running ones.

    With `momentum=None`, those are a plain average of all batches.
    """

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        mean, var, count = self.running_mean, self.running_var, self.num_batches_tracked
        if self.training and self.track_running_stats and count is not None:
            count.add_(1)
        if not self.training or mean is None or var is None:
            return self._normalize(input, mean, var, mean is None, 0.0)
        if not self.track_running_stats:
            return self._normalize(input, None, None, True, 0.0)
        if self.momentum is not None or count is None:
            return self._normalize(input, mean, var, True, self.momentum or 0.0)
        # The momentum is `1 / count`, and reading that as a number would break a graph.
        batch_mean, batch_var = mean.clone(), var.clone()
        output = self._normalize(input, batch_mean, batch_var, True, 1.0)
        mean.add_((batch_mean - mean) / count)
        var.add_((batch_var - var) / count)
        return output

    def _normalize(
        self,
        input: Tensor,
        mean: Tensor | None,
        var: Tensor | None,
        by_batch: bool,
        momentum: float,
    ) -> Tensor:
        return F.batch_norm(input, mean, var, self.weight, self.bias, by_batch, momentum, self.eps)


class BatchNorm1d(_BatchNorm):
    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    _ranks = (5,)


class _LazyNormBase(LazyLayer, _NormBase):
    _inferred = "num_features"

    def __init__(
        self,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def _size_in(self, input: Tensor) -> int:
        self._check_input_dim(input)
        return input.shape[1]

    def _shapes_for(self, size: int) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(("weight", "bias", "running_mean", "running_var"), (size,))


class LazyBatchNorm1d(_LazyNormBase, BatchNorm1d):
    """A `BatchNorm1d` that counts the channels of its first input."""

    cls_to_become = BatchNorm1d


class LazyBatchNorm2d(_LazyNormBase, BatchNorm2d):
    """A `BatchNorm2d` that counts the channels of its first input."""

    cls_to_become = BatchNorm2d


class LazyBatchNorm3d(_LazyNormBase, BatchNorm3d):
    """A `BatchNorm3d` that counts the channels of its first input."""

    cls_to_become = BatchNorm3d


def _distributed() -> Any:
    """Most programs need not load it. `guarded` keeps the import from the direct tier's sight."""
    from stridewise import distributed

    return distributed


class _SumOverRanks(Function):
    """Every rank's loss depends on the sum, so the gradient is a sum over the ranks too."""

    @staticmethod
    def forward(context: Any, input: Tensor, group: ProcessGroup | None) -> Tensor:
        context.group, total = group, input.clone()
        guarded(_distributed).all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(gradient, context.group), None


class SyncBatchNorm(_BatchNorm):
    """In training, takes its statistics over the whole group. The batches' sizes may differ."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: ProcessGroup | None = None,
        device: DeviceLike = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias
        )
        self.process_group = process_group

    @classmethod
    def convert_sync_batchnorm(
        cls, module: Module, process_group: ProcessGroup | None = None
    ) -> Module:
        """Replace each batch norm in a model with one of these, on the same tensors."""
        if not isinstance(module, _BatchNorm):
            for name, child in list(module._modules.items()):
                if child is not None:
                    module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
            return module
        options = module.eps, module.momentum, module.affine, module.track_running_stats
        converted = cls(module.num_features, *options, process_group)
        for name in (*module._parameters, *module._buffers):
            setattr(converted, name, getattr(module, name))
        return converted.train(module.training)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2:
            raise ValueError(f"expected at least 2D input (got {input.ndim}D input)")
        if input.shape[1] != self.num_features:
            raise ValueError(f"expected {self.num_features} channels, but got {input.shape[1]}")

    def _normalize(
        self,
        input: Tensor,
        mean: Tensor | None,
        var: Tensor | None,
        by_batch: bool,
        momentum: float,
    ) -> Tensor:
        group, dist = self.process_group, guarded(_distributed)
        if not (self.training and dist.is_initialized() and dist.get_world_size(group) > 1):
            return super()._normalize(input, mean, var, by_batch, momentum)
        x = input.to(computed_in(input.dtype)).movedim(1, -1)
        dims = tuple(range(x.ndim - 1))
        own_count = x.new_full((1,), x.numel() // self.num_features)
        totals = _SumOverRanks.apply(functions.cat([x.sum(dims), own_count]), group)
        count = totals[-1].detach()
        batch_mean = totals[:-1] / count
        # A second pass, since the mean of the squares would cancel against the mean's square.
        centred = x - batch_mean
        squares = _SumOverRanks.apply(centred.square().sum(dims), group)
        for running, value in ((mean, batch_mean), (var, squares / (count - 1))):
            if running is not None:
                running.lerp_(value.detach().to(running.dtype), momentum)
        output = centred * (squares / count + self.eps).rsqrt()
        output = output if self.weight is None else output * self.weight
        output = output if self.bias is None else output + self.bias
        normalized: Tensor = output.movedim(-1, 1).to(input.dtype)
        return normalized
