"""Optimizers that look at a parameter as a whole. `_update_rule` says what a rule may do."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY
from typing import Any

from stridewise.eager.capturing import effects
from stridewise.eager.core.dtypes import finfo
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.functions import addmm, zeros_like
from stridewise.optim._update_rule import (
    Factors,
    UpdateRule,
    options,
    plain_number,
    rate_of,
    update_mean,
)
from stridewise.optim.optimizer import Group, ParamsT, State


class _WholeRule(UpdateRule):
    """Its weights decay apart from their gradient."""

    def _descent_gradient(self, param: Tensor, grad: Tensor, group: Group) -> Tensor:
        if param.dtype.is_complex:
            raise RuntimeError(f"{type(self).__name__} does not support complex parameters")
        return -grad if group.get("maximize") else grad


def _root_mean_square(tensor: Tensor) -> Tensor:
    return tensor.norm() / math.sqrt(tensor.numel() or 1)


@options
class Adafactor(_WholeRule):
    """Keeps a matrix's squared gradients only by row and by column (Shazeer and Stern)."""

    params: ParamsT
    lr: float | Tensor = 1e-2
    beta2_decay: float = -0.8
    eps: tuple[float | None, float] = (None, 1e-3)
    d: float = 1.0
    weight_decay: float = 0.0
    _: KW_ONLY
    foreach: bool | None = None
    maximize: bool = False

    def _set_up(self, params: ParamsT, defaults: Group) -> None:
        if not defaults["beta2_decay"] <= 0:
            raise ValueError(
                f"Invalid beta2_decay: {defaults['beta2_decay']}; it must be at most 0"
            )
        if not defaults["d"] >= 1:
            raise ValueError(f"Invalid d: {defaults['d']}; it must be at least 1")
        super()._set_up(params, defaults)

    def _new_state(self, param: Tensor, group: Group) -> State:
        if param.ndim < 2:
            return {"variance": zeros_like(param)}
        *batch, rows, columns = param.shape
        return {
            "row_var": param.new_zeros((*batch, rows, 1)),
            "col_var": param.new_zeros((*batch, 1, columns)),
        }

    def _update(
        self, param: Tensor, grad: Tensor, state: State, group: Group, *factors: Any
    ) -> None:
        (decay, share, rate), (floor, least_scale) = factors, group["eps"]
        floor = finfo(param.dtype).eps if floor is None else floor
        scale, square = _root_mean_square(param).clamp(min=least_scale), grad * grad

        def averaged(name: str, value: Tensor) -> Tensor:
            mean: Tensor = state[name]
            return mean.add_((value - mean) * share)

        if param.ndim < 2:
            variance = averaged("variance", square)
        else:
            rows = averaged("row_var", square.mean(-1, keepdim=True))
            columns = averaged("col_var", square.mean(-2, keepdim=True))
            variance = rows * columns / rows.mean(-2, keepdim=True).clamp(min=floor)
        change = grad * variance.clamp(min=floor * floor).rsqrt()
        excess = (_root_mean_square(change) / group["d"]).clamp(min=1)
        if group["weight_decay"]:
            param.mul_(decay)
        param.sub_(change * (scale * rate / excess))

    def _factor_options(self, group: Group) -> Factors:
        return plain_number(group["weight_decay"]), plain_number(group["beta2_decay"])

    @staticmethod
    def _factors(lr: Any, step: int, *options: Any) -> Factors:
        (weight_decay, beta2_decay), ceiling = options, 1 / math.sqrt(step)
        rate = lr.clamp(max=ceiling) if isinstance(lr, Tensor) else min(lr, ceiling)
        return 1.0 - lr * weight_decay, step**beta2_decay, rate


@options
class Muon(_WholeRule):
    """Momentum, made nearly orthogonal by Newton-Schulz steps in bfloat16 (Jordan et al.)."""

    params: ParamsT
    lr: float | Tensor = 1e-3
    weight_decay: float = 0.1
    momentum: float = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    eps: float = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: str | None = None

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if problem := _unsuited_to_muon(param_group):
            self.param_groups.pop()
            raise ValueError(f"Muon {problem}")

    def _step_one(self, param: Tensor, grad: Tensor, group: Group, options: Factors) -> None:
        state, momentum, (rows, columns) = self.state[param], group["momentum"], param.shape
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = zeros_like(grad)
        mean = update_mean(state["momentum_buffer"], grad, momentum)
        direction = grad + (mean - grad) * momentum if group["nesterov"] else mean
        if group["adjust_lr_fn"] == "match_rms_adamw":
            gain = 0.2 * math.sqrt(max(rows, columns))
        else:
            gain = math.sqrt(max(1, rows / columns))
        decay, rate = effects.perform(
            _muon_factors, group, plain_number(group["weight_decay"]), gain
        )
        param.mul_(decay).sub_(_orthogonalized(direction, group).to(param.dtype) * rate)


def _unsuited_to_muon(group: Group) -> str | None:
    if shapes := [list(param.shape) for param in group["params"] if param.ndim != 2]:
        return f"takes only matrices, but got a parameter of shape {shapes[0]}"
    if (adjustment := group["adjust_lr_fn"]) not in (None, "original", "match_rms_adamw"):
        return f"takes 'original' or 'match_rms_adamw' as adjust_lr_fn, not {adjustment!r}"
    if len(group["ns_coefficients"]) != 3 or group["ns_steps"] >= 100:
        return "takes three ns_coefficients, and fewer than 100 ns_steps"
    return None


def _muon_factors(group: Group, weight_decay: float, gain: float) -> Factors:
    (lr,) = rate_of(group)
    return 1.0 - lr * weight_decay, lr * gain


def _orthogonalized(matrix: Tensor, group: Group) -> Tensor:
    """Each step applies an odd polynomial to the singular values, which draws them towards 1."""
    (linear, cubic, quintic), is_tall = group["ns_coefficients"], len(matrix) > matrix.shape[1]
    wide = (matrix.T if is_tall else matrix).bfloat16()  # Its Gram matrix is the smaller one.
    wide = wide / wide.norm().clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = wide @ wide.T
        wide = addmm(wide, addmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return wide.T if is_tall else wide
