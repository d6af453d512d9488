"""Limited-memory BFGS: Newton's method with a curvature estimated from recent steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stridewise.eager.autograd.modes import enable_grad, no_grad
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.functions import cat, view_as_real, zeros_like
from stridewise.optim._line_search import LineSearch, Probe
from stridewise.optim.optimizer import Group, Optimizer, ParamsT, State


class LBFGS(Optimizer):
    """Each `step` makes up to `max_iter` iterations, and calls the closure for every loss."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        if not lr >= 0:
            raise ValueError(f"Invalid lr value: {lr}; it cannot be negative")
        defaults = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
        }
        super().__init__(params, defaults)
        if len(self.param_groups) != 1:
            raise ValueError("LBFGS doesn't support per-parameter options (parameter groups)")

    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """Minimize `closure`, which computes the loss and gradients. Returns its first loss."""
        (group,) = self.param_groups
        if group["line_search_fn"] not in (None, "strong_wolfe"):
            raise RuntimeError("only the 'strong_wolfe' line search is supported")
        state = self.state[group["params"][0]]
        with no_grad():
            objective = _Objective(group["params"], closure)
            first_loss, gradient = objective.evaluate()
            state.setdefault("n_iter", 0)
            if not _largest(gradient) <= group["tolerance_grad"]:
                _minimize(objective, float(first_loss), gradient, state, group)
        state["func_evals"] = state.get("func_evals", 0) + objective.evaluations
        return first_loss


class _Objective:
    """The loss as a function of one real vector that holds all parameters."""

    def __init__(self, params: list[Tensor], closure: Callable[[], Any]) -> None:
        self.params, self.closure, self.evaluations = params, closure, 0

    def evaluate(self) -> tuple[Any, Tensor]:
        with enable_grad():
            loss = self.closure()
        self.evaluations += 1
        grads = [zeros_like(x) if x.grad is None else x.grad.to_dense() for x in self.params]
        return loss, cat([_real(grad).reshape(-1) for grad in grads])

    def move(self, change: Tensor) -> None:
        start = 0
        for param in map(_real, self.params):
            param.add_(change.narrow(0, start, param.numel()).view(param.shape))
            start += param.numel()

    def probe(self, direction: Tensor, step: float) -> Probe:
        """Look along a direction, and come back."""
        origin = [param.clone() for param in self.params]
        self.move(direction * step)
        loss, gradient = self.evaluate()
        for param, values in zip(self.params, origin):
            param.copy_(values)
        return Probe(step, float(loss), gradient, _dot(gradient, direction))


def _minimize(
    objective: _Objective, loss: float, gradient: Tensor, state: State, group: Group
) -> None:
    tolerance, searches = group["tolerance_change"], group["line_search_fn"] is not None
    for iteration in range(1, group["max_iter"] + 1):
        state["n_iter"] += 1
        step = float(group["lr"])
        if state["n_iter"] == 1:
            state.update(old_dirs=[], old_stps=[], ro=[], H_diag=1)
            step *= min(1.0, 1 / float(gradient.abs().sum()))
        else:
            _remember_last_step(gradient, state, group["history_size"])
        direction = _direction(gradient, state)
        state.update(d=direction, t=step, prev_flat_grad=gradient, prev_loss=loss)
        start = Probe(0.0, loss, gradient, _dot(gradient, direction))
        if start.slope > -tolerance:
            return
        if searches:
            budget = group["max_eval"] - objective.evaluations
            step, loss, gradient, _ = _search(objective, direction, start, step, budget)
            state["t"] = step
        objective.move(direction * step)
        if iteration == group["max_iter"]:
            return
        if not searches:
            value, gradient = objective.evaluate()
            loss = float(value)
        if (
            objective.evaluations >= group["max_eval"]
            or _largest(gradient) <= group["tolerance_grad"]
            or _largest(direction * step) <= tolerance
            or abs(loss - start.loss) < tolerance
        ):
            return


def _search(
    objective: _Objective, direction: Tensor, start: Probe, step: float, budget: int
) -> Probe:
    search = LineSearch(lambda step: objective.probe(direction, step), start, budget)
    return search.run(step, resolution=1e-9 / (_largest(direction) or 1))


def _remember_last_step(gradient: Tensor, state: State, history_size: int) -> None:
    """Keep the step and the gradient's change, if they show a positive curvature."""
    change, step = gradient - state["prev_flat_grad"], state["d"] * state["t"]
    curvature = _dot(change, step)
    if curvature > 1e-10:
        for name, newest in (("old_dirs", change), ("old_stps", step), ("ro", 1 / curvature)):
            state[name] = [*state[name], newest][-history_size:]
        state["H_diag"] = curvature / _dot(change, change)


def _direction(gradient: Tensor, state: State) -> Tensor:
    """Apply the estimated inverse Hessian to the negative gradient: the two-loop recursion."""
    history = list(zip(state["old_dirs"], state["old_stps"], state["ro"]))
    direction, weights = -gradient, []
    for change, step, scale in reversed(history):
        weights.append(_dot(step, direction) * scale)
        direction -= change * weights[-1]
    direction *= state["H_diag"]
    for change, step, scale in history:
        direction += step * (weights.pop() - _dot(change, direction) * scale)
    return direction


def _real(tensor: Tensor) -> Tensor:
    return view_as_real(tensor) if tensor.dtype.is_complex else tensor


def _dot(a: Tensor, b: Tensor) -> float:
    return float(a @ b)


def _largest(vector: Tensor) -> float:
    return float(vector.abs().amax())
