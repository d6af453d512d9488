"""Putting a custom operator on the tape, with the backward pass that its author registered."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from stridewise.eager.autograd.function import Function
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.custom.schema import Arguments
from stridewise.eager.custom.templates import Template, tensors_in
from stridewise.eager.pytree import derived, flatten, map_leaves

if TYPE_CHECKING:
    from stridewise.eager.custom.operators import CustomOperator


class Derivative:
    """Translates between an operator's nested arguments and the flat tensors of a `Function`."""

    def __init__(
        self,
        operator: CustomOperator,
        backward: Callable[..., Any],
        setup_context: Callable[..., Any] | None,
    ) -> None:
        self.operator, self.backward, self.setup_context = operator, backward, setup_context
        members = {
            "forward": staticmethod(self._forward),
            "setup_context": staticmethod(self._setup_context),
            "backward": staticmethod(self._backward),
            "generate_vmap_rule": True,
        }
        self.function: Any = type(operator.name.replace("::", "_"), (Function,), members)

    def __call__(self, arguments: Arguments) -> Any:
        forms = _Forms(Template(arguments))
        results = self.function.apply(*tensors_in(arguments), forms)
        return forms.results.filled(results)

    def _forward(self, *inputs: Any) -> tuple[Tensor, ...]:
        *tensors, forms = inputs
        output = self.operator.run(forms.arguments.filled(tensors))
        forms.results = Template(output)
        return tuple(tensors_in(output))

    def _setup_context(self, ctx: Any, inputs: tuple[Any, ...], results: tuple[Any, ...]) -> None:
        *tensors, forms = inputs
        ctx._forms = forms
        if self.setup_context is not None:
            arguments, output = forms.arguments.filled(tensors), forms.results.filled(results)
            args, keywords = self.operator.schema.split(arguments)
            with self._needs_by_argument(ctx):
                if keywords:
                    self.setup_context(ctx, args, keyword_only_inputs=keywords, output=output)
                else:
                    self.setup_context(ctx, args, output)

    def _backward(self, ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        given = ctx._forms.results.filled(gradients)
        with self._needs_by_argument(ctx):
            returned = self.backward(ctx, *(given if isinstance(given, tuple) else (given,)))
        answers = returned if isinstance(returned, tuple) else (returned,)
        places = self._places(ctx)
        if len(answers) != len(places):
            raise RuntimeError(
                f"the backward of {self.operator.name} must return {len(places)} gradients, one "
                f"for each positional argument, but returned {len(answers)}"
            )
        flat = [None] * len(ctx.needs_input_grad)
        for place, answer in zip(places, answers):
            for position, gradient in zip(flatten(place, derived), flatten(answer, derived)):
                if isinstance(position, _Position):
                    flat[position] = gradient
        return tuple(flat)

    def _places(self, ctx: Any) -> tuple[Any, ...]:
        """The positional arguments, with each tensor replaced by its position."""
        positions = map(_Position, range(len(ctx.needs_input_grad)))
        return self.operator.schema.split(ctx._forms.arguments.filled(positions))[0]

    @contextlib.contextmanager
    def _needs_by_argument(self, ctx: Any) -> Iterator[None]:
        """Show `needs_input_grad` as the user expects it: one entry for each argument."""
        flat, places = ctx.needs_input_grad, self._places(ctx)
        ctx.needs_input_grad = map_leaves(
            lambda at: isinstance(at, _Position) and flat[at], places, derived
        )
        try:
            yield
        finally:
            ctx.needs_input_grad = flat


class _Forms:
    """How one call's tensors are nested."""

    results: Template  # Known once the operator has run.

    def __init__(self, arguments: Template) -> None:
        self.arguments = arguments


class _Position(int):
    """Which of the flat inputs a tensor is."""
