"""Averaging a model's weights over its training: evenly (SWA), or exponentially (EMA)."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from stridewise.eager import functions
from stridewise.eager.autograd.modes import no_grad
from stridewise.eager.hints import DeviceLike, Tensor
from stridewise.nn.modules.batchnorm import _BatchNorm
from stridewise.nn.modules.module import Module
from stridewise.optim._scheduler import LRScheduler, Rate, per_group
from stridewise.optim.optimizer import Optimizer

__all__ = [
    "SWALR", "AveragedModel", "get_ema_avg_fn", "get_ema_multi_avg_fn", "get_swa_avg_fn",
    "get_swa_multi_avg_fn", "update_bn",
]  # fmt: skip

# Both take the average, the new value, and how many values the average has.
Average = Callable[[Tensor, Tensor, Any], Tensor]
AverageInPlace = Callable[[Sequence[Tensor], Sequence[Tensor], Any], None]


class _Even:
    def __call__(self, average: Tensor, value: Tensor, count: Any) -> Tensor:
        moved: Tensor = average + (value - average) / (count + 1)
        return moved


class _Exponential:
    def __init__(self, decay: float) -> None:
        if not 0 <= decay <= 1:
            raise ValueError(f"Invalid decay value: {decay}; it must be in [0, 1]")
        self.decay = decay

    def __call__(self, average: Tensor, value: Tensor, count: Any) -> Tensor:
        return average + (value - average) * (1 - self.decay)


class _InPlace:
    def __init__(self, average: Average) -> None:
        self.average = average

    def __call__(self, averages: Sequence[Tensor], values: Sequence[Tensor], count: Any) -> None:
        with no_grad():
            for average, value in zip(averages, values):
                average.copy_(self.average(average, value, count))


def get_swa_avg_fn() -> Average:
    """An `avg_fn` that gives all values the same weight."""
    return _Even()


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    """An `avg_fn` in which the weight of the older values shrinks by `decay` at each update."""
    return _Exponential(decay)


def get_swa_multi_avg_fn() -> AverageInPlace:
    """`get_swa_avg_fn`, as a `multi_avg_fn`."""
    return _InPlace(_Even())


def get_ema_multi_avg_fn(decay: float = 0.999) -> AverageInPlace:
    """`get_ema_avg_fn`, as a `multi_avg_fn`."""
    return _InPlace(_Exponential(decay))


class AveragedModel(Module):
    """Holds a copy of a model as `module`, whose parameters are averages of the model's.

    Its buffers are averaged too with `use_buffers`, and otherwise follow the model's.
    """

    n_averaged: Tensor

    def __init__(
        self,
        model: Module,
        device: DeviceLike = None,
        avg_fn: Average | None = None,
        multi_avg_fn: AverageInPlace | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn is not None and multi_avg_fn is not None:
            raise AssertionError("give only one of avg_fn and multi_avg_fn")
        self.module = copy.deepcopy(model) if device is None else copy.deepcopy(model).to(device)
        self.register_buffer("n_averaged", functions.tensor(0, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def update_parameters(self, model: Module) -> None:
        """Take the model's present values into the average. The first time, copy them."""
        pairs = list(zip(self.module.parameters(), model.parameters()))
        buffers = list(zip(self.module.buffers(), model.buffers()))
        groups: dict[Any, list[tuple[Tensor, Tensor]]] = {}
        with no_grad():
            for own, value in pairs + buffers if self.use_buffers else pairs:
                pair = own.detach(), value.detach().to(own.device)
                groups.setdefault((own.device, own.dtype), []).append(pair)
            for group in groups.values():
                self._take_in([own for own, _ in group], [value for _, value in group])
            for own, value in () if self.use_buffers else buffers:
                own.copy_(value)
            self.n_averaged.add_(1)

    def _take_in(self, averages: list[Tensor], values: list[Tensor]) -> None:
        count = self.n_averaged.to(averages[0].device)
        update = self.multi_avg_fn or _InPlace(self.avg_fn or _Even())
        if isinstance(update, _InPlace) and isinstance(update.average, (_Even, _Exponential)):
            # These do no harm on the first update, so the count is never read and no graph breaks.
            for average, value in zip(averages, values):
                moved = update.average(average, value, count).to(average.dtype)
                average.copy_(moved.where(count > 0, value))
        elif count:
            update(averages, values, count)
        else:
            for average, value in zip(averages, values):
                average.copy_(value)


@no_grad()
def update_bn(loader: Iterable[Any], model: Module, device: DeviceLike = None) -> None:
    """Make the running statistics of a model's batch norms those of one pass over the data."""
    momenta = {each: each.momentum for each in model.modules() if isinstance(each, _BatchNorm)}
    if not momenta:
        return
    was_training = model.training
    for norm in momenta:
        norm.reset_running_stats()
        norm.momentum = None
    try:
        model.train()
        for batch in loader:
            input = batch[0] if isinstance(batch, (list, tuple)) else batch
            model(input if device is None else input.to(device))
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        model.train(was_training)


class SWALR(LRScheduler):
    """Moves the rates to `swa_lr` in `anneal_epochs`, along "cos" or "linear", and stays there."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: float | Sequence[float],
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(f"anneal_strategy must be 'cos' or 'linear', not {anneal_strategy!r}")
        if not isinstance(anneal_epochs, int) or anneal_epochs < 0:
            raise ValueError(f"anneal_epochs must be an integer from 0 up, not {anneal_epochs}")
        for rate, group in zip(per_group(optimizer, "swa_lr", swa_lr), optimizer.param_groups):
            group["swa_lr"] = rate
        self.anneal_epochs, self._anneal_strategy = anneal_epochs, anneal_strategy
        super().__init__(optimizer, last_epoch)

    def _remaining(self, step: int) -> float:
        """The share of the way to `swa_lr` that is still to go."""
        done = min(max(step / self.anneal_epochs, 0), 1) if self.anneal_epochs else 1
        return (1 + math.cos(math.pi * done)) / 2 if self._anneal_strategy == "cos" else 1 - done

    def get_lr(self) -> list[Rate]:
        before, now = self._remaining(self._step_count - 2), self._remaining(self._step_count - 1)
        kept = now / before if before else 0
        groups = self.optimizer.param_groups
        return [group["swa_lr"] + (group["lr"] - group["swa_lr"]) * kept for group in groups]
