"""Adam for tables of which each step uses a few rows."""

from __future__ import annotations

import math
from typing import Any

from stridewise.eager.core.tensor import Tensor
from stridewise.eager.core.wrappers import Wrapper
from stridewise.optim._update_rule import (
    Factors,
    WithBetas,
    options,
    plain_number,
    update_mean,
    update_mean_square,
    zero_state,
)
from stridewise.optim.optimizer import Group, ParamsT, State


@options
class SparseAdam(WithBetas):
    """Adam for sparse gradients. Only the rows that one has move, and only their averages decay."""

    params: ParamsT
    lr: float | Tensor = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    maximize: bool = False

    _state_by_rows = "exp_avg", "exp_avg_sq"

    def _set_up(self, params: ParamsT, defaults: Group) -> None:
        if not (defaults["lr"] > 0 and defaults["eps"] > 0):
            raise ValueError("the learning rate and eps of SparseAdam must be positive")
        super()._set_up(params, defaults)
        if any(isinstance(x, Wrapper) or x.is_complex() for x in self._parameters()):
            raise ValueError("SparseAdam needs parameters that are dense and real")

    def _step_one(self, param: Tensor, grad: Tensor, group: Group, options: Factors) -> None:
        if not grad.is_sparse:
            raise RuntimeError("SparseAdam does not support dense gradients; use Adam instead")
        super()._step_one(param, grad, group, options)

    def _factor_options(self, group: Group) -> Factors:
        return tuple(map(plain_number, group["betas"]))

    def _new_state(self, param: Tensor, group: Group) -> State:
        return zero_state(param, exp_avg=True, exp_avg_sq=True)

    def _update(
        self, param: Tensor, grad: Tensor, state: State, group: Group, *factors: Any
    ) -> None:
        beta1, beta2 = group["betas"]
        mean = update_mean(state["exp_avg"], grad, beta1)
        square = update_mean_square(state["exp_avg_sq"], grad, beta2)
        param.sub_(mean * factors[0] / (square.sqrt() + group["eps"]))

    @staticmethod
    def _factors(lr: Any, step: int, *options: Any) -> Factors:
        beta1, beta2 = options
        return (lr * math.sqrt(1 - beta2**step) / (1 - beta1**step),)
