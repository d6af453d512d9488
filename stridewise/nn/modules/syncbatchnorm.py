"""Batch normalisation over the batches of all ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stridewise.eager import functions
from stridewise.eager.autograd.function import Function
from stridewise.eager.capturing.effects import guarded
from stridewise.eager.core.dtypes import computed_in
from stridewise.eager.hints import DeviceLike, DType, Tensor
from stridewise.nn.modules.batchnorm import _BatchNorm
from stridewise.nn.modules.module import Module

if TYPE_CHECKING:
    from stridewise.distributed import ProcessGroup

__all__ = ["SyncBatchNorm"]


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
