"""Adam's relatives. `_update_rule` says what a rule may do."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY
from typing import Any

from stridewise.eager.capturing import effects
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.functions import maximum
from stridewise.optim._update_rule import (
    Factors,
    WithBetas,
    options,
    plain_number,
    rate_of,
    rounded_as_saved,
    update_mean,
    zero_state,
)
from stridewise.optim.optimizer import Group, ParamsT, State


@options
class Adamax(WithBetas):
    """The gradient's moving average, divided by its largest recent size (Kingma and Ba)."""

    params: ParamsT
    lr: float | Tensor = 2e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0
    foreach: bool | None = None
    _: KW_ONLY
    maximize: bool = False
    differentiable: bool = False
    capturable: bool = False

    def _new_state(self, param: Tensor, group: Group) -> State:
        return zero_state(param, exp_avg=True, exp_inf=True)

    def _update(
        self, param: Tensor, grad: Tensor, state: State, group: Group, *factors: Any
    ) -> None:
        (beta1, beta2), peak = group["betas"], state["exp_inf"]
        mean = update_mean(state["exp_avg"], grad, beta1)
        peak.copy_(maximum(peak * beta2, grad.abs() + group["eps"]))
        param.sub_(mean * factors[0] / peak)

    @staticmethod
    def _factors(lr: Any, step: int, *options: Any) -> Factors:
        return (lr / (1 - options[0] ** step),)


@options
class NAdam(WithBetas):
    """Adam with Nesterov's momentum, which warms up (Dozat)."""

    params: ParamsT
    lr: float | Tensor = 2e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0
    momentum_decay: float = 4e-3
    decoupled_weight_decay: bool = False
    _: KW_ONLY
    foreach: bool | None = None
    maximize: bool = False
    capturable: bool = False
    differentiable: bool = False

    _numbers = ("step", "mu_product")

    def _new_state(self, param: Tensor, group: Group) -> State:
        return {"mu_product": 1.0} | zero_state(param, exp_avg=True, exp_avg_sq=True)

    def _next_factors(self, group: Group, state: State, options: Factors) -> Any:
        warming = plain_number(group["momentum_decay"])
        return effects.perform(_advance_nadam, group, state, warming, *options)

    def _update(
        self, param: Tensor, grad: Tensor, state: State, group: Group, *factors: Any
    ) -> None:
        decay, correction, grad_rate, mean_rate = factors
        mean, square = self._take_in(param, grad, state, group, decay)
        scale = square.sqrt() * correction + group["eps"]
        param.sub_((grad * grad_rate + mean * mean_rate) / scale)


def _advance_nadam(group: Group, state: State, warming: float, *options: Any) -> Factors:
    (lr,), (beta1, beta2, weight_decay) = rate_of(group), options
    step = state["step"] = state["step"] + 1
    now, following = (float(beta1) * (1 - 0.96 ** (t * warming) / 2) for t in (step, step + 1))
    product = state["mu_product"] = rounded_as_saved(state["mu_product"] * rounded_as_saved(now))
    return (
        1.0 - lr * weight_decay,
        1 / math.sqrt(1 - beta2**step),
        lr * (1 - now) / (1 - product),
        lr * following / (1 - product * following),
    )


@options
class RAdam(WithBetas):
    """Adam that trusts the gradient's variance only as far as it has seen enough (Liu et al.)."""

    params: ParamsT
    lr: float | Tensor = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0
    decoupled_weight_decay: bool = False
    _: KW_ONLY
    foreach: bool | None = None
    maximize: bool = False
    capturable: bool = False
    differentiable: bool = False

    def _new_state(self, param: Tensor, group: Group) -> State:
        return zero_state(param, exp_avg=True, exp_avg_sq=True)

    def _update(
        self, param: Tensor, grad: Tensor, state: State, group: Group, *factors: Any
    ) -> None:
        decay, rate, is_rectified = factors
        mean, square = self._take_in(param, grad, state, group, decay)
        # Chosen in the graph, so that the first steps need no graph of their own.
        adapts = param.new_ones(()) * is_rectified > 0
        param.sub_(mean * rate / (square.sqrt() + group["eps"]).where(adapts, 1))

    @staticmethod
    def _factors(lr: Any, step: int, *options: Any) -> Factors:
        beta1, beta2, weight_decay = options
        decay, rate, filled = 1.0 - lr * weight_decay, lr / (1 - beta1**step), 1 - beta2**step
        # How many gradients the average of the squares amounts to: in the end, and now.
        limit = 2 / (1 - beta2) - 1
        length = limit - 2 * step * beta2**step / filled
        if length <= 5:
            return decay, rate, 0.0
        trust = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
        return decay, rate * math.sqrt(trust * filled), 1.0
