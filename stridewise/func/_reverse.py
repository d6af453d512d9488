"""Reverse mode: run a function on a level of its own, and then walk that level's tape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from stridewise.eager import pytree
from stridewise.eager.autograd import engine
from stridewise.eager.autograd.history import make_variable, requires_grad
from stridewise.eager.autograd.modes import GradMode, is_grad_enabled
from stridewise.eager.capturing.trust import trusted_transform
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.core.state import AUTOGRAD
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.core.transforms import released
from stridewise.func._arrays import by_arrays, selects_arrays
from stridewise.func._calls import (
    Argnums,
    Function,
    Selection,
    named_after,
    split_aux,
    tensors_like,
    tensors_of,
)
from stridewise.func._levels import Level, without_overlap


class Tape(Level):
    """A level that records whatever the grad mode outside it, which the levels below still obey."""

    def __init__(self) -> None:
        super().__init__()
        self.keys_below = ~0 if is_grad_enabled() else ~AUTOGRAD

    def variables(self, primals: Sequence[Tensor]) -> list[Tensor]:
        return [make_variable(self.lift(without_overlap(released(each)))) for each in primals]

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        with GradMode(True, inference=False):
            return super().run(function, *args)

    def pull_back(
        self,
        outputs: Sequence[Any],
        variables: Sequence[Tensor],
        cotangents: Sequence[Tensor | None],
        retain_graph: bool = False,
        create_graph: bool | None = None,
    ) -> Sequence[Tensor | None]:
        """The variables' gradients, with None for those that are surely zero.

        The level has ended by now, so what its nodes saved is lowered as the formulas use it, and
        they run on whichever levels are running instead.
        """
        pairs = [
            (output, cotangent)
            for output, cotangent in zip(outputs, cotangents)
            if cotangent is not None and self.owns(output) and requires_grad(output)
        ]
        if not pairs:
            return [None] * len(variables)
        ends, seeds = zip(*pairs)
        create_graph = is_grad_enabled() if create_graph is None else create_graph
        gradients = engine.grad(
            ends, variables, [*map(released, seeds)], retain_graph, create_graph, allow_unused=True
        )
        return [*map(released, gradients)]


class Linearization:
    """One call of a function, which can be differentiated by the selected arguments."""

    def __init__(
        self, transform: str, func: Function, selection: Selection, kwargs: Any, has_aux: bool
    ) -> None:
        self.primals = _differentiable_inputs(transform, selection.values)
        tape = self._tape = Tape()
        self._variables = tape.variables(self.primals)
        variables = pytree.unflatten(selection.values, self._variables)
        args, kwargs = selection.replaced(variables, tape.lift_tree), tape.lift_tree(kwargs)
        output, aux = split_aux(transform, tape.run(lambda: func(*args, **kwargs)), has_aux)
        self._outputs = pytree.flatten(output)
        self.output, self.aux = pytree.map_tensors(released, (output, aux))

    def pull_back(
        self, cotangents: Sequence[Tensor], retain_graph: bool, create_graph: bool | None = None
    ) -> list[Tensor]:
        found = self._tape.pull_back(
            self._outputs, self._variables, cotangents, retain_graph, create_graph
        )
        return [
            primal.new_zeros(primal.shape) if gradient is None else gradient
            for gradient, primal in zip(found, self.primals)
        ]


def _differentiable_inputs(transform: str, tree: Any) -> list[Tensor]:
    primals = pytree.flatten(tree)
    for primal in primals:
        if not isinstance(primal, Tensor):
            raise ValueError(
                f"{transform}: can only differentiate by Tensors, not by a {type(primal).__name__}"
            )
    return require_inexact(transform, "inputs", primals)


def require_inexact(transform: str, what: str, tree: Any) -> list[Tensor]:
    tensors = tensors_of(transform, f"the {what}", tree)
    for tensor in tensors:
        if tensor.dtype.kind < Kind.FLOAT:
            raise RuntimeError(
                f"{transform}: the {what} must be floating-point or complex, but one is "
                f"{tensor.dtype.name}"
            )
    return tensors


@trusted_transform
def vjp(func: Function, *primals: Any, has_aux: bool = False) -> Any:
    """`func(*primals)`, and a function from the output's cotangents to those of the primals.

    With `has_aux`, `func` returns `(output, aux)`, and `aux` is a third result.
    """
    if not primals:
        raise RuntimeError("vjp: expected at least one primal")
    selection = Selection(primals, tuple(range(len(primals))))
    call = Linearization("vjp", func, selection, {}, has_aux)
    require_inexact("vjp", "outputs", call.output)
    models = pytree.map_leaves(lambda output: output._spec, call.output)

    @trusted_transform
    def vjp_fn(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        seeds = tensors_like("vjp", "cotangents", cotangents, models)
        return selection.answer(call.pull_back(seeds, retain_graph, create_graph))

    return (call.output, vjp_fn, call.aux) if has_aux else (call.output, vjp_fn)


def _gradient(
    transform: str, func: Function, argnums: Argnums, has_aux: bool, args: Any, kwargs: Any
) -> Any:
    """The gradient, the value and any auxiliary result."""
    selection = Selection(args, argnums)
    if selects_arrays(selection, args):
        return by_arrays(
            lambda f, *tensors: _gradient(transform, f, argnums, has_aux, tensors, {}),
            func,
            selection,
            kwargs,
        )
    call = Linearization(transform, func, selection, kwargs, has_aux)
    value = call.output
    if not isinstance(value, Tensor):
        raise RuntimeError(
            f"{transform}: expected the function to return a Tensor, not {type(value).__name__}; "
            "to return more, pass has_aux=True"
        )
    if value.ndim or value.dtype.is_complex:
        raise RuntimeError(
            f"{transform}: expected the function to return a real scalar Tensor, but got "
            f"{value.dtype.name}{list(value.shape)}; use vjp or jacrev for other outputs"
        )
    gradients = call.pull_back([value.new_ones(())], retain_graph=False)
    return selection.answer(gradients), value, call.aux


@trusted_transform
def grad_and_value(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """As `grad`, but the function returns `(gradient, value)` or `(gradient, (value, aux))`."""

    @named_after("grad_and_value", func)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        gradient, value, aux = _gradient("grad_and_value", func, argnums, has_aux, args, kwargs)
        return gradient, (value, aux) if has_aux else value

    return differentiated


@trusted_transform
def grad(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """A function for the gradient of the scalar `func`, by the arguments that `argnums` names.

    With `has_aux`, `func` returns `(value, aux)`, and the new function `(gradient, aux)`.
    """

    @named_after("grad", func)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        gradient, _, aux = _gradient("grad", func, argnums, has_aux, args, kwargs)
        return (gradient, aux) if has_aux else gradient

    return differentiated
