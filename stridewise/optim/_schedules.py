"""Learning rates as functions of the epoch."""

from __future__ import annotations

import collections
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from stridewise.optim._scheduler import LRScheduler, Rate, per_group
from stridewise.optim.optimizer import Optimizer

__all__ = [
    "ConstantLR", "CosineAnnealingLR", "CosineAnnealingWarmRestarts", "CyclicLR", "ExponentialLR",
    "LambdaLR", "LinearLR", "MultiplicativeLR", "MultiStepLR", "OneCycleLR", "PolynomialLR",
    "StepLR",
]  # fmt: skip

Lambdas = Callable[[int], float] | Sequence[Callable[[int], float]]


class _ByFunctions(LRScheduler):
    """Has a function of the epoch for each group. Only callable objects have state to save."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Lambdas, last_epoch: int = -1) -> None:
        self.lr_lambdas = per_group(optimizer, "lr_lambda", lr_lambda)
        if not all(map(callable, self.lr_lambdas)):
            raise TypeError("lr_lambda must be a function, or a list of functions")
        super().__init__(optimizer, last_epoch)

    def state_dict(self) -> dict[str, Any]:
        states = [None if inspect.isroutine(f) else dict(vars(f)) for f in self.lr_lambdas]
        return super().state_dict() | {"lr_lambdas": states}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"lr_lambdas": self.lr_lambdas})
        for function, state in zip(self.lr_lambdas, state_dict["lr_lambdas"]):
            if state:
                vars(function).update(state)

    def _scaled(self, rates: Sequence[Rate]) -> list[Rate]:
        return [rate * function(self.last_epoch) for rate, function in zip(rates, self.lr_lambdas)]


class LambdaLR(_ByFunctions):
    """The initial rate times `lr_lambda(epoch)`."""

    def get_lr(self) -> list[Rate]:
        return self._scaled(self.base_lrs)


class MultiplicativeLR(_ByFunctions):
    """The previous rate times `lr_lambda(epoch)`."""

    def get_lr(self) -> list[Rate]:
        return self._rates() if self._is_initial else self._scaled(self._rates())


class _ByFactors(LRScheduler):
    """Scales the groups' current rates, so that it combines with whatever else changes them."""

    def get_lr(self) -> list[Rate]:
        ratio = self._ratio(self.last_epoch) if self.last_epoch else self._first_ratio()
        return [rate * ratio for rate in self._rates()]

    def _rates_from_start(self) -> list[Rate]:
        return [rate * self._factor(self.last_epoch) for rate in self.base_lrs]

    def _factor(self, epoch: int) -> float:
        """The rate at an epoch, as a multiple of the initial one."""
        raise NotImplementedError

    def _first_ratio(self) -> float:
        """`_ratio` at epoch 0. Nested in a `SequentialLR`, a scheduler takes that step again."""
        return self._factor(0)

    def _ratio(self, epoch: int) -> float:
        """The rate at an epoch, as a multiple of the one before."""
        before = self._factor(epoch - 1)
        return self._factor(epoch) / before if before and not self._is_initial else 1


class StepLR(_ByFactors):
    """Multiplies the rates by `gamma` every `step_size` epochs."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.gamma ** (epoch // self.step_size)

    def _ratio(self, epoch: int) -> float:
        return 1 if epoch % self.step_size else self.gamma


class MultiStepLR(_ByFactors):
    """Multiplies the rates by `gamma` at each milestone."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones, self.gamma = collections.Counter(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.gamma ** sum(count for at, count in self.milestones.items() if at <= epoch)

    def _ratio(self, epoch: int) -> float:
        return self.gamma ** self.milestones.get(epoch, 0)


class ExponentialLR(_ByFactors):
    """Multiplies the rates by `gamma` every epoch."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.gamma**epoch

    def _ratio(self, epoch: int) -> float:
        return 1 if self._is_initial else self.gamma

    def _first_ratio(self) -> float:
        return self._ratio(0)


class ConstantLR(_ByFactors):
    """Scales the rates by `factor` for the first `total_iters` epochs."""

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1.0 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not 0 <= factor <= 1:
            raise ValueError(f"factor must be between 0 and 1, but got {factor}")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.factor if epoch < self.total_iters else 1

    def _first_ratio(self) -> float:
        return self.factor

    def _ratio(self, epoch: int) -> float:
        return 1 / self.factor if epoch == self.total_iters and self.factor else 1


class LinearLR(_ByFactors):
    """Scales the rates by a factor that moves evenly to `end_factor` over `total_iters` epochs."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1.0 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError(
                "start_factor must be in (0, 1] and end_factor in [0, 1], but got "
                f"{start_factor} and {end_factor}"
            )
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return _along_line(self.start_factor, self.end_factor, _progress(epoch, self.total_iters))


class PolynomialLR(_ByFactors):
    """Scales the rates by `(1 - epoch / total_iters) ** power`."""

    def __init__(
        self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1
    ) -> None:
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return math.pow(1 - _progress(epoch, self.total_iters), self.power)

    def _first_ratio(self) -> float:
        return self._ratio(0)


def _progress(epoch: int, total: int) -> float:
    return min(epoch, total) / total if total else 0


def _along_line(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress


def _along_cosine(start: Rate, end: Rate, progress: float) -> Rate:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


class CosineAnnealingLR(LRScheduler):
    """Follows a cosine down to `eta_min` in `T_max` epochs, and then up again."""

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[Rate]:
        epoch, rates, floor = self.last_epoch, self._rates(), self.eta_min
        if self._is_initial:
            return rates
        before, now = (_along_cosine(1, 0, at / self.T_max) for at in (epoch - 1, epoch))
        if (epoch - 1) % (2 * self.T_max) == self.T_max:
            # At the bottom nothing is left to scale, so the way up starts from the initial rates.
            return [rate + (base - floor) * now for rate, base in zip(rates, self.base_lrs)]
        return [floor + (rate - floor) * now / before for rate in rates]

    def _rates_from_start(self) -> list[Rate]:
        progress = self.last_epoch / self.T_max
        return [_along_cosine(base, self.eta_min, progress) for base in self.base_lrs]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Follows a cosine down in `T_0` epochs, and starts again with `T_mult` times as many."""

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        for name, value in (("T_0", T_0), ("T_mult", T_mult)):
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} must be a positive integer, but got {value}")
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        super().__init__(optimizer, last_epoch)

    def step(self, epoch: Any = None) -> None:
        """Go to the next epoch, or to the given one, which may be a fraction."""
        if epoch is not None and epoch < 0:
            raise ValueError(f"expected a non-negative epoch, but got {epoch}")
        position = self.last_epoch + 1 if epoch is None else epoch
        self.T_i = self.T_0
        self.T_cur = position % self.T_0 if self.T_mult == 1 else position
        while self.T_cur >= self.T_i:
            self.T_cur, self.T_i = self.T_cur - self.T_i, self.T_i * self.T_mult
        super().step(math.floor(position))

    def get_lr(self) -> list[Rate]:
        return [_along_cosine(base, self.eta_min, self.T_cur / self.T_i) for base in self.base_lrs]


def _require_momentum(optimizer: Optimizer) -> None:
    if not optimizer.defaults.keys() & {"momentum", "betas"}:
        raise ValueError("cycle_momentum needs an optimizer with momentum or betas")


def _set_momentum(group: dict[str, Any], momentum: float) -> None:
    if "betas" in group:
        group["betas"] = (momentum, *group["betas"][1:])
    else:
        group["momentum"] = momentum


class CyclicLR(LRScheduler):
    """Goes up and down between `base_lr` and `max_lr`, while the momentum does the opposite.

    The peaks stay ("triangular"), halve each cycle ("triangular2") or shrink by `gamma` each step
    ("exp_range"). Or `scale_fn` scales them, given the count of cycles or else of steps.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: float | Sequence[float],
        max_lr: float | Sequence[float],
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.8,
        max_momentum: float | Sequence[float] = 0.9,
        last_epoch: int = -1,
    ) -> None:
        if scale_fn is None:
            if mode not in (modes := ("triangular", "triangular2", "exp_range")):
                raise ValueError(f"without a scale_fn, mode must be one of {modes}, not {mode!r}")
            scale_mode = "iterations" if mode == "exp_range" else "cycle"
        self.optimizer, self.max_lrs = optimizer, per_group(optimizer, "max_lr", max_lr)
        fall = step_size_up if step_size_down is None else step_size_down
        self.total_size = float(step_size_up + fall)
        self.step_ratio, self.mode, self.gamma = step_size_up / self.total_size, mode, gamma
        self._scale_fn_custom, self.scale_mode = scale_fn, scale_mode
        self.cycle_momentum = cycle_momentum
        if cycle_momentum:
            _require_momentum(optimizer)
            self.base_momentums = per_group(optimizer, "base_momentum", base_momentum)
            self.max_momentums = per_group(optimizer, "max_momentum", max_momentum)
            for group, low, high in self._momentum_ranges() if last_epoch == -1 else ():
                group.update(max_momentum=high, base_momentum=low)
        floors = per_group(optimizer, "base_lr", base_lr)
        if last_epoch == -1:
            self._set_rates(floors)
        super().__init__(optimizer, last_epoch)
        self.base_lrs = floors

    def _momentum_ranges(self) -> Iterable[tuple[dict[str, Any], float, float]]:
        return zip(self.optimizer.param_groups, self.base_momentums, self.max_momentums)

    def scale_fn(self, x: float) -> float:
        if self._scale_fn_custom is not None:
            return self._scale_fn_custom(x)
        if self.mode == "triangular2":
            return math.pow(0.5, x - 1)
        return math.pow(self.gamma, x) if self.mode == "exp_range" else 1.0

    def get_lr(self) -> list[Rate]:
        (cycles, steps), turn = divmod(self.last_epoch, self.total_size), self.step_ratio
        phase = steps / self.total_size
        height = phase / turn if phase < turn else (1 - phase) / (1 - turn)
        height *= self.scale_fn(int(cycles) + 1 if self.scale_mode == "cycle" else self.last_epoch)
        for group, low, high in self._momentum_ranges() if self.cycle_momentum else ():
            _set_momentum(group, high - (high - low) * height)
        return [low + (high - low) * height for low, high in zip(self.base_lrs, self.max_lrs)]

    def state_dict(self) -> dict[str, Any]:
        """Of a `scale_fn`, only a callable object has state to save."""
        custom = self._scale_fn_custom
        state = None if inspect.isroutine(custom) else getattr(custom, "__dict__", None)
        return super().state_dict() | {"_scale_fn_custom": state and state.copy()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"_scale_fn_custom": self._scale_fn_custom})
        if state := state_dict["_scale_fn_custom"]:
            vars(self._scale_fn_custom).update(state)


class OneCycleLR(LRScheduler):
    """Rises to `max_lr` and falls far below the start, while the momentum does the opposite."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        if not 0 <= pct_start <= 1:
            raise ValueError(f"pct_start must be between 0 and 1, but got {pct_start}")
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(f"anneal_strategy must be 'cos' or 'linear', not {anneal_strategy!r}")
        peaks = per_group(optimizer, "max_lr", max_lr)
        lows = per_group(optimizer, "base_momentum", base_momentum)
        highs = per_group(optimizer, "max_momentum", max_momentum)
        if cycle_momentum:
            _require_momentum(optimizer)
        self.total_steps = _total_steps(total_steps, epochs, steps_per_epoch)
        self.cycle_momentum, self._anneal_func_type = cycle_momentum, anneal_strategy
        self._schedule_phases = _phases(self.total_steps, pct_start, three_phase)
        new_groups = optimizer.param_groups if last_epoch == -1 else []
        for group, peak, low, high in zip(new_groups, peaks, lows, highs):
            start = peak / div_factor
            group.update(initial_lr=start, max_lr=peak, min_lr=start / final_div_factor)
            if cycle_momentum:
                group.update(max_momentum=high, base_momentum=low)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[Rate]:
        if self.last_epoch > self.total_steps:
            raise ValueError(f"tried to take step {self.last_epoch} of {self.total_steps}")
        for group in self.optimizer.param_groups if self.cycle_momentum else []:
            _set_momentum(group, self._annealed(group, "momentum"))
        return [self._annealed(group, "lr") for group in self.optimizer.param_groups]

    def _annealed(self, group: dict[str, Any], option: str) -> Rate:
        start, phase = 0, self._schedule_phases[0]
        for following in self._schedule_phases[1:]:
            if self.last_epoch > phase["end_step"]:
                start, phase = phase["end_step"], following
        along = _along_cosine if self._anneal_func_type == "cos" else _along_line
        length = phase["end_step"] - start
        progress = (self.last_epoch - start) / length if length else 1
        return along(group[phase[f"start_{option}"]], group[phase[f"end_{option}"]], progress)


def _total_steps(total: int | None, epochs: int | None, steps_per_epoch: int | None) -> int:
    factors = [epochs, steps_per_epoch] if total is None else [total]
    positive = [factor for factor in factors if isinstance(factor, int) and factor > 0]
    if positive != factors:
        raise ValueError("give total_steps, or epochs and steps_per_epoch, as positive integers")
    return math.prod(positive)


def _phases(total: int, rising_share: float, three_phase: bool) -> list[dict[str, Any]]:
    """For each phase, its last step and the options of a group that it moves between."""
    rise = rising_share * total
    turns = [(0.0, "initial_lr", "max_momentum"), (rise - 1, "max_lr", "base_momentum")]
    if three_phase:
        turns.append((2 * rise - 2, "initial_lr", "max_momentum"))
    turns.append((total - 1, "min_lr", "max_momentum"))
    names = ("start_lr", "start_momentum", "end_step", "end_lr", "end_momentum")
    return [dict(zip(names, (*start[1:], *end))) for start, end in itertools.pairwise(turns)]
