"""The base of all schedulers, and those that follow no curve of their own."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from typing import Any

from stridewise.eager.core.tensor import Tensor
from stridewise.optim.optimizer import Optimizer

__all__ = ["ChainedScheduler", "LRScheduler", "ReduceLROnPlateau", "SequentialLR"]

Rate = Any  # A float, or a tensor of one element.


class LRScheduler:
    """Subclass this and define `get_lr`. To resume, pass the last finished epoch."""

    _is_initial = False  # Whether the constructor is taking its step.
    _step_count = 0

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self.optimizer, self.last_epoch = checked(optimizer), last_epoch
        for position, group in enumerate(optimizer.param_groups):
            if last_epoch == -1:
                group.setdefault("initial_lr", _snapshot(group["lr"]))
            elif "initial_lr" not in group:
                raise KeyError(f"to resume, param_groups[{position}] needs an 'initial_lr'")
        self.base_lrs = [_snapshot(group["initial_lr"]) for group in optimizer.param_groups]
        self._initial_step()

    def get_lr(self) -> list[Rate]:
        """Compute each group's rate for the epoch `last_epoch`. Only `step` should call this."""
        raise NotImplementedError(f"{type(self).__name__} must implement get_lr")

    def get_last_lr(self) -> list[Rate]:
        """Each group's rate, as the last `step` set it. Tensors are copies."""
        return list(map(_snapshot, self._last_lr))

    def step(self, epoch: Any = None) -> None:
        """Go to the next epoch, or to the given one."""
        self._step_count += 1
        self._go_to(epoch)

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)

    def _go_to(self, epoch: Any) -> None:
        """Set the rates for an epoch, or with None for the next, without counting a step."""
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        if epoch is None:
            self._set_rates(self.get_lr())
        else:  # A scheduler that was written for PyTorch has another name for this.
            self._set_rates(getattr(self, "_get_closed_form_lr", self._rates_from_start)())

    def _rates_from_start(self) -> list[Rate]:
        """The rates for `last_epoch`, without relying on those of the epoch before."""
        return self.get_lr()

    def _initial_step(self) -> None:
        self._step_count, self._is_initial = 0, True
        self.step()
        self._is_initial = False

    def _rewind(self) -> None:
        """Take back the constructor's step."""
        self.last_epoch -= 1

    def _rates(self) -> list[Rate]:
        return [_snapshot(group["lr"]) for group in self.optimizer.param_groups]

    def _set_rates(self, rates: Sequence[Rate]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate.view(()) if isinstance(rate, Tensor) else rate)
            else:
                group["lr"] = rate
        self._last_lr = self._rates()


def checked(optimizer: Optimizer) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"{type(optimizer).__name__} is not an Optimizer")
    return optimizer


def per_group(optimizer: Optimizer, name: str, value: Any) -> list[Any]:
    """An option that is given once for all groups, or once for each."""
    count = len(checked(optimizer).param_groups)
    if not isinstance(value, (list, tuple)):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"expected {count} values for {name}, but got {len(value)}")
    return list(value)


def _snapshot(rate: Rate) -> Rate:
    return rate.clone() if isinstance(rate, Tensor) else rate


class _Combination(LRScheduler):
    """Several schedulers of one optimizer."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None) -> None:
        name = type(self).__name__
        if not schedulers:
            raise ValueError(f"{name} expects at least one scheduler")
        for scheduler in schedulers:
            if not hasattr(scheduler, "optimizer"):
                raise TypeError(f"{name} expects schedulers, but got {type(scheduler).__name__}")
            if isinstance(scheduler, ReduceLROnPlateau):
                raise ValueError(f"{name} cannot step ReduceLROnPlateau, which needs a metric")
            if scheduler.optimizer is not (optimizer or schedulers[0].optimizer):
                raise ValueError(f"{name} expects all schedulers to belong to the same optimizer")
        self.optimizer, self._schedulers = schedulers[0].optimizer, list(schedulers)
        self._last_lr = self._rates()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_schedulers": [s.state_dict() for s in self._schedulers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"_schedulers": self._schedulers})
        for scheduler, state in zip(self._schedulers, state_dict["_schedulers"]):
            scheduler.load_state_dict(state)

    def _rewind(self) -> None:
        for scheduler in self._schedulers:
            scheduler._rewind()

    def _go_to(self, epoch: Any) -> None:
        self.step(epoch)


class ChainedScheduler(_Combination):
    """Steps all of its schedulers, so that their factors multiply."""

    def __init__(
        self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None
    ) -> None:
        super().__init__(schedulers, optimizer)

    def step(self, epoch: Any = None) -> None:
        for scheduler in self._schedulers:
            scheduler.step(*_if_given(epoch))
        self._last_lr = self._rates()


class SequentialLR(_Combination):
    """Hands over to the next scheduler at each milestone."""

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        super().__init__(schedulers, optimizer)
        if len(milestones) != len(schedulers) - 1:
            raise ValueError(
                f"{len(schedulers)} schedulers need {len(schedulers) - 1} milestones, but got "
                f"{len(milestones)}"
            )
        self._milestones, self.last_epoch = list(milestones), last_epoch + 1
        # Every scheduler has set a first rate, and only that of epoch 0's is wanted.
        self._set_rates([group["initial_lr"] for group in optimizer.param_groups])
        self._rewind()
        self._schedulers[bisect.bisect_right(self._milestones, 0)]._initial_step()
        self._last_lr = self._rates()

    def step(self, epoch: Any = None) -> None:
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        current = bisect.bisect_right(self._milestones, self.last_epoch)
        elapsed = self.last_epoch - (self._milestones[current - 1] if current else 0)
        if current and not elapsed:
            self._schedulers[current]._go_to(0)
        else:
            self._schedulers[current].step(*_if_given(None if epoch is None else elapsed))
        self._last_lr = self._rates()


def _if_given(epoch: Any) -> tuple[Any, ...]:
    """A user's scheduler may have a `step` that takes no epoch."""
    return () if epoch is None else (epoch,)


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rates by `factor` when a metric has not improved for `patience` epochs."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: Sequence[float] | float = 0,
        eps: float = 1e-8,
    ) -> None:
        if factor >= 1:
            raise ValueError(f"factor must be less than 1, but got {factor}")
        if mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', not {mode!r}")
        if threshold_mode not in ("rel", "abs"):
            raise ValueError(f"threshold_mode must be 'rel' or 'abs', not {threshold_mode!r}")
        self.optimizer, self.min_lrs = optimizer, per_group(optimizer, "min_lr", min_lr)
        self.default_min_lr = None if isinstance(min_lr, (list, tuple)) else min_lr
        self.mode, self.factor, self.patience, self.eps = mode, factor, patience, eps
        self.threshold, self.threshold_mode, self.cooldown = threshold, threshold_mode, cooldown
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0
        self._last_lr = self._rates()

    @property
    def in_cooldown(self) -> bool:
        return self.cooldown_counter > 0

    def step(self, metrics: Any, epoch: int | None = None) -> None:  # type: ignore[override]
        """Take note of this epoch's metric."""
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self.num_bad_epochs += 1
        if self._improves(metric := float(metrics)):
            self.best, self.num_bad_epochs = metric, 0
        if self.in_cooldown:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self._reduce()
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
        self._last_lr = self._rates()

    def _improves(self, metric: float) -> bool:
        shift = -self.threshold if self.mode == "min" else self.threshold
        bar = self.best * (1 + shift) if self.threshold_mode == "rel" else self.best + shift
        return metric < bar if self.mode == "min" else metric > bar

    def _reduce(self) -> None:
        rates = [float(rate) for rate in self._rates()]
        if len(rates) != len(self.min_lrs):
            if self.default_min_lr is None:
                raise RuntimeError("min_lrs needs a value for each group that has been added")
            self.min_lrs = [self.default_min_lr] * len(rates)
        lower = [max(rate * self.factor, floor) for rate, floor in zip(rates, self.min_lrs)]
        self._set_rates([new if old - new > self.eps else old for old, new in zip(rates, lower)])
