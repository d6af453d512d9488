"""What the built-in optimizers share: the loop over parameters, and the form of a rule.

A step must record the same operations every time, so that it compiles once. So no rule reads a
tensor's value, and the numbers that change (a learning rate, a bias correction) all come from
`_factors` and are only ever plain operands: `alpha=` and `**` choose operations by their value.
"""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, dataclass_transform

import numpy as np

from stridewise.eager.autograd.modes import enable_grad, no_grad
from stridewise.eager.capturing import effects
from stridewise.eager.constructors import extract_parameters
from stridewise.eager.core import dtypes
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.core.wrappers import Wrapper
from stridewise.eager.functions import full, view_as_real, zeros_like
from stridewise.eager.generated.composites import Operands, may_fuse, run_fused
from stridewise.eager.ops.sparse.gradients import touched
from stridewise.optim.optimizer import Group, Optimizer, ParamsT, State

Factors = tuple[Any, ...]

NON_NEGATIVE = (
    "lr", "eps", "weight_decay", "momentum", "alpha", "lr_decay", "initial_accumulator_value",
    "momentum_decay",
)  # fmt: skip


class UpdateRule(Optimizer):
    """The loop over parameters. The options `foreach`, `fused` and `capturable` are only hints."""

    # What has a row for each row of a sparse gradient. None if gradients must be dense.
    _state_by_rows: tuple[str, ...] | None = None

    def _set_up(self, params: ParamsT, defaults: Group) -> None:
        """The body of the constructor that `options` makes."""
        if isinstance(defaults["lr"], Tensor) and defaults["lr"].numel() != 1:
            raise ValueError("Tensor lr must be 1-element")
        for name in NON_NEGATIVE:
            value = defaults.get(name, 0)
            values = [x for x in value if x is not None] if isinstance(value, Sequence) else [value]
            if not all(each >= 0 for each in values):
                raise ValueError(f"Invalid {name} value: {defaults[name]}; it cannot be negative")
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and (self.defaults | param_group).get("differentiable"):
            raise NotImplementedError("differentiable=True is not supported")
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient, and return the loss that `closure` gives."""
        loss = None
        if closure is not None:
            with enable_grad():
                loss = closure()
        with no_grad():
            for group in self.param_groups:
                # The rate may change freely between direct calls, so long as it stays a number.
                effects.guarded(_has_plain_rate, group)
                options = self._factor_options(group)
                for param in group["params"]:
                    if (grad := param.grad) is not None:
                        if self._state_by_rows is None and isinstance(grad, Wrapper):
                            raise _no_sparse_gradients(type(self).__name__)
                        grad = self._descent_gradient(param, grad, group)
                        self._step_one(param, grad, group, options)
        return loss

    def _packed(self) -> dict[str, Any]:
        saved = super()._packed()
        for key, state in saved["state"].items():
            if isinstance(state, dict) and isinstance(state.get("step"), int):
                saved["state"][key] = state | {
                    name: full((), state[name], dtype=dtypes.get_default_dtype(), device="cpu")
                    for name in self._numbers
                }
        return saved

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for each in self.state.values():
            if isinstance(each, dict) and "step" in each:
                each.update({name: float(each[name]) for name in self._numbers if name in each})
                each["step"] = int(each["step"])

    def _descent_gradient(self, param: Tensor, grad: Tensor, group: Group) -> Tensor:
        """The gradient of what is minimized, the penalty on weights included."""
        grad = -grad if group["maximize"] else grad
        if group.get("weight_decay") and not group.get("decoupled_weight_decay"):
            if isinstance(grad, Wrapper) and not isinstance(param, Wrapper):
                raise _no_sparse_gradients("weight_decay")
            grad = grad + param * group["weight_decay"]
        return grad

    def _step_one(self, param: Tensor, grad: Tensor, group: Group, options: Factors) -> None:
        state = self.state[param]
        if "step" not in state:
            state.update(step=0, **self._new_state(param, group))
        factors = self._next_factors(group, state, options)
        if not isinstance(grad, Wrapper):
            return self._update_parts(param, grad, state, group, factors)
        # A sparse gradient costs only its rows: they are taken out, updated and put back.
        key, values = touched(grad)
        part, parts = param[key], {name: state[name][key] for name in self._state_by_rows or ()}
        self._update_parts(part, values, parts, group, factors)
        param[key] = part
        for name, value in parts.items():
            state[name][key] = value

    def _update_parts(
        self, param: Tensor, grad: Tensor, state: State, group: Group, factors: Sequence[Any]
    ) -> None:
        if param.dtype.is_complex:
            # The real and imaginary parts are optimized as separate numbers.
            param, grad = view_as_real(param), view_as_real(grad)
            state = {k: view_as_real(v) if isinstance(v, Tensor) else v for k, v in state.items()}
        if not (may_fuse(param) and self._update_fused(param, grad, state, group, factors)):
            self._update(param, grad, state, group, *factors)

    def _update_fused(
        self, param: Tensor, grad: Tensor, state: State, group: Group, factors: Sequence[Any]
    ) -> bool:
        """Run `_update` as one kernel if that is possible. It is given nothing that changes."""
        tensors = {name: each for name, each in state.items() if isinstance(each, Tensor)}
        settings = {name: group[name] for name in self.defaults if name != "lr" and name in group}
        arguments = type(self), param, grad, tensors, settings, Operands(factors)
        return run_fused(_update_by, arguments, {}) is not NotImplemented

    def _next_factors(self, group: Group, state: State, options: Factors) -> Sequence[Any]:
        """Move the state's `_numbers` on by a step."""
        return effects.perform(_advance, group, state, self._factors, *options)

    @staticmethod
    def _factors(lr: Any, step: int, *options: Any) -> Factors:
        """All that depends on the learning rate or on the count of steps."""
        return (lr,)

    def _factor_options(self, group: Group) -> Factors:
        """What else `_factors` takes."""
        return ()

    def _new_state(self, param: Tensor, group: Group) -> State:
        raise NotImplementedError

    def _update(
        self, param: Tensor, grad: Tensor, state: State, group: Group, *factors: Any
    ) -> None:
        raise NotImplementedError


def _update_by(rule: type[UpdateRule], *arguments: Any) -> None:
    """`_update`, by an instance without attributes, since no kernel would see them change."""
    *others, factors = arguments
    rule._update(object.__new__(rule), *others, *factors)


Rule = TypeVar("Rule", bound=UpdateRule)


@dataclass_transform(eq_default=False)
def options(cls: type[Rule]) -> type[Rule]:
    """Give a rule an `__init__` that takes its annotated attributes: `params`, and the defaults."""
    Options = extract_parameters(cls)

    @functools.wraps(Options.__init__)
    def __init__(self: Rule, *args: Any, **kwargs: Any) -> None:
        defaults = dict(vars(Options(*args, **kwargs)))
        cls._set_up(self, defaults.pop("params"), defaults)

    cls.__init__ = __init__  # type: ignore[method-assign, assignment]
    return cls


def _no_sparse_gradients(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} does not support sparse gradients; SparseAdam, SGD and Adagrad do, without decay"
    )


def _has_plain_rate(group: Group) -> bool:
    return type(group["lr"]) is float or isinstance(group["lr"], numbers.Real)


def rate_of(group: Group) -> Factors:
    """A tensor of one element serves parameters of any shape."""
    lr = group["lr"]
    return (lr.reshape(()) if isinstance(lr, Tensor) else float(lr),)


def _advance(group: Group, state: State, factors: Callable[..., Factors], *options: Any) -> Factors:
    state["step"] += 1
    return factors(*rate_of(group), state["step"], *options)


def plain_number(option: Any) -> Any:
    """NumPy's scalars would spread their own types, and their precision."""
    return option if type(option) is float or isinstance(option, Tensor) else float(option)


def rounded_as_saved(number: float) -> float:
    """A state dict keeps such a number in the default dtype, and must lose nothing of it."""
    return number if dtypes.get_default_dtype() is dtypes.float64 else float(np.float32(number))


def zero_state(param: Tensor, **wanted: bool) -> State:
    return {name: zeros_like(param) for name, is_wanted in wanted.items() if is_wanted}


def update_mean(mean: Tensor, value: Tensor, decay: float) -> Tensor:
    """Take a value into a moving average, in place."""
    return mean.add_((value - mean) * (1 - decay))


def update_mean_square(mean: Tensor, value: Tensor, decay: float) -> Tensor:
    return mean.mul_(decay).add_(value * (1 - decay) * value)


class WithBetas(UpdateRule):
    """Adam and its relatives."""

    def _set_up(self, params: ParamsT, defaults: Group) -> None:
        betas = defaults["betas"]
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"Invalid betas: {betas}; they must be two numbers in [0, 1)")
        super()._set_up(params, defaults)

    def _factor_options(self, group: Group) -> Factors:
        return tuple(map(plain_number, (*group["betas"], group["weight_decay"])))

    def _take_in(
        self, param: Tensor, grad: Tensor, state: State, group: Group, decay: Any
    ) -> tuple[Tensor, Tensor]:
        """Let the weights decay, and give the new averages of the gradient and of its square."""
        beta1, beta2 = group["betas"]
        if group["weight_decay"] and group["decoupled_weight_decay"]:
            param.mul_(decay)
        mean = update_mean(state["exp_avg"], grad, beta1)
        return mean, update_mean_square(state["exp_avg_sq"], grad, beta2)
