"""Optimizers that update each element by itself. `_update_rule` says what a rule may do."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

from stridewise.eager.capturing import effects
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.core.wrappers import Wrapper
from stridewise.eager.functions import maximum, zeros_like
from stridewise.eager.generated.composites import may_fuse
from stridewise.optim._update_rule import (
    Factors,
    UpdateRule,
    WithBetas,
    options,
    plain_number,
    rate_of,
    rounded_as_saved,
    update_mean,
    update_mean_square,
    zero_state,
)
from stridewise.optim.optimizer import Group, ParamsT, State


@options
class SGD(UpdateRule):
    """Gradient descent, optionally with classical or Nesterov momentum."""

    params: ParamsT
    lr: float | Tensor = 1e-3
    momentum: float = 0
    dampening: float = 0
    weight_decay: float = 0
    nesterov: bool = False
    _: KW_ONLY
    maximize: bool = False
    foreach: bool | None = None
    differentiable: bool = False
    fused: bool | None = None

    _state_by_rows = ()

    def _set_up(self, params: ParamsT, defaults: Group) -> None:
        if defaults["nesterov"] and (defaults["momentum"] <= 0 or defaults["dampening"] != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        super()._set_up(params, defaults)

    def _step_one(self, param: Tensor, grad: Tensor, group: Group, options: Factors) -> None:
        state = self.state[param] if group["momentum"] else {}
        factors = effects.perform(rate_of, group)
        is_ready = not group["momentum"] or state.get("momentum_buffer") is not None
        may = is_ready and not isinstance(grad, Wrapper) and may_fuse(param)
        if not (may and self._update_fused(param, grad, state, group, factors)):
            self._update(param, grad, state, group, *factors)

    def _update(
        self, param: Tensor, grad: Tensor, state: State, group: Group, *factors: Any
    ) -> None:
        momentum, dampening = group["momentum"], group["dampening"]
        if momentum:
            velocity = state.get("momentum_buffer")
            if velocity is None:
                velocity = state["momentum_buffer"] = grad.clone()
            else:
                velocity.mul_(momentum).add_(grad * (1 - dampening) if dampening else grad)
            if velocity.is_sparse:  # Or it would keep every row of every step.
                velocity = state["momentum_buffer"] = velocity.coalesce()
            grad = grad + velocity * momentum if group["nesterov"] else velocity
        param.sub_(grad * factors[0])


@options
class Adam(WithBetas):
    """The gradient's moving average, divided by the root of its square's (Kingma and Ba)."""

    params: ParamsT
    lr: float | Tensor = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0
    amsgrad: bool = False
    _: KW_ONLY
    foreach: bool | None = None
    maximize: bool = False
    capturable: bool = False
    differentiable: bool = False
    fused: bool | None = None
    decoupled_weight_decay: bool = False

    def _new_state(self, param: Tensor, group: Group) -> State:
        return zero_state(param, exp_avg=True, exp_avg_sq=True, max_exp_avg_sq=group["amsgrad"])

    def _update(
        self, param: Tensor, grad: Tensor, state: State, group: Group, *factors: Any
    ) -> None:
        decay, correction, rate = factors
        mean, square = self._take_in(param, grad, state, group, decay)
        if group["amsgrad"]:
            square = state["max_exp_avg_sq"].copy_(maximum(state["max_exp_avg_sq"], square))
        param.sub_(mean * rate / (square.sqrt() * correction + group["eps"]))

    @staticmethod
    def _factors(lr: Any, step: int, *options: Any) -> Factors:
        beta1, beta2, weight_decay = options
        # Both averages start at zero, and are scaled up to make good that bias.
        return (
            1.0 - lr * weight_decay,
            1 / math.sqrt(1 - beta2**step),
            lr / (1 - beta1**step),
        )


@options
class AdamW(Adam):
    """Adam with a weight decay that bypasses the averages (Loshchilov and Hutter)."""

    params: ParamsT
    lr: float | Tensor = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 1e-2
    amsgrad: bool = False
    _: KW_ONLY
    maximize: bool = False
    foreach: bool | None = None
    capturable: bool = False
    differentiable: bool = False
    fused: bool | None = None

    def _set_up(self, params: ParamsT, defaults: Group) -> None:
        super().__init__(params, **defaults, decoupled_weight_decay=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True  # The state may be one that Adam saved.


@options
class RMSprop(UpdateRule):
    """The gradient, divided by the root of its square's moving average."""

    params: ParamsT
    lr: float | Tensor = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0
    momentum: float = 0
    centered: bool = False
    capturable: bool = False
    foreach: bool | None = None
    maximize: bool = False
    differentiable: bool = False

    def _new_state(self, param: Tensor, group: Group) -> State:
        has_momentum, is_centered = group["momentum"] > 0, group["centered"]
        return zero_state(
            param, square_avg=True, momentum_buffer=has_momentum, grad_avg=is_centered
        )

    def _update(
        self, param: Tensor, grad: Tensor, state: State, group: Group, *factors: Any
    ) -> None:
        square = update_mean_square(state["square_avg"], grad, group["alpha"])
        if group["centered"]:
            mean = update_mean(state["grad_avg"], grad, group["alpha"])
            square = square - mean * mean
        change = grad / (square.sqrt() + group["eps"])
        if group["momentum"]:
            change = state["momentum_buffer"].mul_(group["momentum"]).add_(change)
        param.sub_(change * factors[0])


@options
class Adagrad(UpdateRule):
    """The gradient, divided by the root of the sum of all its squares so far."""

    params: ParamsT
    lr: float | Tensor = 1e-2
    lr_decay: float = 0
    weight_decay: float = 0
    initial_accumulator_value: float = 0
    eps: float = 1e-10
    foreach: bool | None = None
    _: KW_ONLY
    maximize: bool = False
    differentiable: bool = False
    fused: bool | None = None

    _state_by_rows = ("sum",)

    def _set_up(self, params: ParamsT, defaults: Group) -> None:
        super()._set_up(params, defaults)
        for group in self.param_groups:
            for param in group["params"]:
                self.state[param].update(step=0, **self._new_state(param, group))

    def _new_state(self, param: Tensor, group: Group) -> State:
        start = self.defaults["initial_accumulator_value"]
        return {"sum": zeros_like(param).fill_(start * (1 + 1j if param.dtype.is_complex else 1))}

    def _update(
        self, param: Tensor, grad: Tensor, state: State, group: Group, *factors: Any
    ) -> None:
        squares = state["sum"].add_(grad * grad)
        param.sub_(grad * factors[0] / (squares.sqrt() + group["eps"]))

    def _factor_options(self, group: Group) -> Factors:
        return (plain_number(group["lr_decay"]),)

    @staticmethod
    def _factors(lr: Any, step: int, *options: Any) -> Factors:
        return (lr / (1 + (step - 1) * options[0]),)


@options
class Adadelta(UpdateRule):
    """The gradient, scaled by how large recent steps were for their gradients (Zeiler)."""

    params: ParamsT
    lr: float | Tensor = 1.0
    rho: float = 0.9
    eps: float = 1e-6
    weight_decay: float = 0
    foreach: bool | None = None
    _: KW_ONLY
    capturable: bool = False
    maximize: bool = False
    differentiable: bool = False

    def _set_up(self, params: ParamsT, defaults: Group) -> None:
        if not 0 <= defaults["rho"] <= 1:
            raise ValueError(f"Invalid rho value: {defaults['rho']}; it must be in [0, 1]")
        super()._set_up(params, defaults)

    def _new_state(self, param: Tensor, group: Group) -> State:
        return zero_state(param, square_avg=True, acc_delta=True)

    def _update(
        self, param: Tensor, grad: Tensor, state: State, group: Group, *factors: Any
    ) -> None:
        rho, eps = group["rho"], group["eps"]
        square = update_mean_square(state["square_avg"], grad, rho)
        change = (state["acc_delta"] + eps).sqrt() / (square + eps).sqrt() * grad
        update_mean_square(state["acc_delta"], change, rho)
        param.sub_(change * factors[0])


@options
class ASGD(UpdateRule):
    """Gradient descent whose state `ax` averages the parameters after step `t0` (Polyak)."""

    params: ParamsT
    lr: float | Tensor = 1e-2
    lambd: float = 1e-4
    alpha: float = 0.75
    t0: float = 1e6
    weight_decay: float = 0
    foreach: bool | None = None
    maximize: bool = False
    differentiable: bool = False
    capturable: bool = False

    _numbers = ("step", "eta", "mu")

    def _new_state(self, param: Tensor, group: Group) -> State:
        return {"eta": 0.0, "mu": 1.0, "ax": zeros_like(param)}

    def _next_factors(self, group: Group, state: State, options: Factors) -> Sequence[Any]:
        settings = map(plain_number, (group["lambd"], group["alpha"], group["t0"]))
        return effects.perform(_advance_asgd, group, state, *settings)

    def _update(
        self, param: Tensor, grad: Tensor, state: State, group: Group, *factors: Any
    ) -> None:
        decay, rate, share, is_averaging = factors
        param.mul_(decay).sub_(grad * rate)
        mean = state["ax"].mul_(is_averaging)  # From zero, a share of 1 makes an exact copy.
        mean.add_((param - mean) * share)


def _advance_asgd(group: Group, state: State, lambd: float, alpha: float, t0: float) -> Factors:
    """Each step uses the rate and the share that the one before has left."""
    lr = float(group["lr"])
    rate, share = state["eta"] if state["step"] else rounded_as_saved(lr), state["mu"]
    step = state["step"] = state["step"] + 1
    state["eta"] = rounded_as_saved(lr / (1 + lambd * lr * step) ** alpha)
    state["mu"] = rounded_as_saved(1 / max(1, step - t0))
    return 1 - lambd * rate, rate, share, float(share != 1)


@options
class Rprop(UpdateRule):
    """Steps that grow while the gradient keeps its sign, and shrink when it turns (Riedmiller)."""

    params: ParamsT
    lr: float | Tensor = 1e-2
    etas: tuple[float, float] = (0.5, 1.2)
    step_sizes: tuple[float, float] = (1e-6, 50)
    _: KW_ONLY
    capturable: bool = False
    foreach: bool | None = None
    maximize: bool = False
    differentiable: bool = False

    def _set_up(self, params: ParamsT, defaults: Group) -> None:
        if not 0 < defaults["etas"][0] < 1 < defaults["etas"][1]:
            raise ValueError(f"Invalid etas: {defaults['etas']}; they must lie on either side of 1")
        super()._set_up(params, defaults)

    def _new_state(self, param: Tensor, group: Group) -> State:
        size = rate_of(group)[0] * (1 + 1j if param.dtype.is_complex else 1)
        return {"prev": zeros_like(param), "step_size": zeros_like(param).add_(size)}

    def _update(
        self, param: Tensor, grad: Tensor, state: State, group: Group, *factors: Any
    ) -> None:
        (shrink, grow), size, agreement = group["etas"], state["step_size"], grad * state["prev"]
        changed = (size * grow).where(agreement > 0, (size * shrink).where(agreement < 0, size))
        size.copy_(changed.clamp(*group["step_sizes"]))
        state["prev"].copy_(grad.masked_fill(agreement < 0, 0))  # After a turn, it rests a step.
        param.sub_(state["prev"].sign() * size)
