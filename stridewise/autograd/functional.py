"""Derivatives of a function at a point. Each takes a tensor or a tuple, and answers in kind.

With `strict`, an output that does not depend on an input is an error, and otherwise its
derivative is zero. With `create_graph`, the results can be differentiated again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from stridewise.eager.autograd.engine import grad
from stridewise.eager.autograd.modes import enable_grad
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.functions import ones_like, stack, zeros_like

__all__ = ["hessian", "hvp", "jacobian", "jvp", "vhp", "vjp"]

Tensors = Tensor | tuple[Tensor, ...]
Function = Callable[..., Any]


class _Call:
    """A function evaluated on the tape, at inputs of its own."""

    def __init__(self, func: Function, inputs: Tensors, create_graph: bool, strict: bool) -> None:
        self.create_graph, self.strict = create_graph, strict
        # A view, so that a tensor that is passed twice, or also captured, counts separately.
        self.inputs = [
            x.view(x.shape) if create_graph and x.requires_grad else x.detach().requires_grad_()
            for x in _listed(inputs, "inputs")
        ]
        self.returned = func(*self.inputs)
        self.outputs = _listed(self.returned, "outputs of the function")

    def pull_back(
        self,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        vectors: Sequence[Tensor],
        create_graph: bool,
    ) -> list[Tensor]:
        """The product of `vectors` and the Jacobian."""
        live = [pair for pair in zip(outputs, vectors) if pair[0].requires_grad]
        found: Sequence[Tensor | None] = [None] * len(inputs)
        if live:
            ends, seeds = zip(*live)
            found = grad(ends, inputs, seeds, True, create_graph, allow_unused=True)
        if self.strict and (len(live) < len(outputs) or any(each is None for each in found)):
            raise RuntimeError(
                "an output of the function, or of its derivative, is independent of an input; "
                "this is not allowed with strict=True"
            )
        return [
            zeros_like(x, requires_grad=create_graph) if each is None else each
            for each, x in zip(found, inputs)
        ]

    def push_forward(self, outputs: Sequence[Tensor], vectors: Sequence[Tensor]) -> list[Tensor]:
        """The product of the Jacobian and `vectors`: a pull-back is linear, so transpose that."""
        probes = [zeros_like(y, requires_grad=y.requires_grad) for y in outputs]
        pulled = self.pull_back(outputs, self.inputs, probes, create_graph=True)
        live = [probe for probe in probes if probe.requires_grad]
        pushed = iter(self.pull_back(pulled, live, vectors, self.create_graph) if live else ())
        return [next(pushed) if probe.requires_grad else probe for probe in probes]

    def gradient(self) -> list[Tensor]:
        if not isinstance(self.returned, Tensor) or self.returned.numel() != 1:
            raise RuntimeError("the function should return a single Tensor of a single element")
        return self.pull_back(self.outputs, self.inputs, [ones_like(self.returned)], True)

    def jacobian(self, output: Tensor) -> list[Tensor]:
        """For each input, a tensor with the output's dimensions followed by the input's."""
        positions = output._new_arange(output.numel()).view(output.shape)
        rows = [
            self.pull_back([output], self.inputs, [(positions == at).to(output)], self.create_graph)
            for at in range(output.numel())
        ]
        shapes = [output.shape + x.shape for x in self.inputs]
        if not rows:
            return [x.new_zeros(shape) for x, shape in zip(self.inputs, shapes)]
        return [stack(column).view(shape) for column, shape in zip(zip(*rows), shapes)]

    def answer(self, products: Sequence[Tensor], like: Tensors) -> tuple[Any, Any]:
        outputs = [y if self.create_graph else y.detach() for y in self.outputs]
        products = [each if self.create_graph else each.detach() for each in products]
        return _packed(outputs, self.returned), _packed(products, like)


def _listed(tensors: Tensors, what: str) -> list[Tensor]:
    listed = list(tensors) if isinstance(tensors, tuple) else [tensors]
    for each in listed:
        if not isinstance(each, Tensor):
            raise TypeError(
                f"the {what} must be a Tensor or a tuple of Tensors, not {type(each).__name__}"
            )
    return listed


def _packed(values: Sequence[Any], like: Tensors) -> Any:
    return tuple(values) if isinstance(like, tuple) else values[0]


def _vectors(v: Tensors | None, models: Sequence[Tensor]) -> list[Tensor]:
    if v is None:
        if len(models) != 1 or models[0].numel() != 1:
            raise RuntimeError("v can only be omitted where it has a single element")
        return [ones_like(models[0])]
    vectors = _listed(v, "v")
    given, expected = ([list(each.shape) for each in side] for side in (vectors, models))
    if given != expected:
        raise RuntimeError(f"v has invalid size: should be {expected} but got {given}")
    return vectors


@enable_grad()
def vjp(
    func: Function,
    inputs: Tensors,
    v: Tensors | None = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """The function's outputs, and the product of `v` and its Jacobian."""
    call = _Call(func, inputs, create_graph, strict)
    vectors = _vectors(v, call.outputs)
    return call.answer(call.pull_back(call.outputs, call.inputs, vectors, create_graph), inputs)


@enable_grad()
def jvp(
    func: Function,
    inputs: Tensors,
    v: Tensors | None = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """The function's outputs, and the product of its Jacobian and `v`."""
    call = _Call(func, inputs, create_graph, strict)
    return call.answer(call.push_forward(call.outputs, _vectors(v, call.inputs)), call.returned)


@enable_grad()
def vhp(
    func: Function,
    inputs: Tensors,
    v: Tensors | None = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """A scalar function's output, and the product of `v` and its Hessian."""
    call = _Call(func, inputs, create_graph, strict)
    vectors = _vectors(v, call.inputs)
    return call.answer(call.pull_back(call.gradient(), call.inputs, vectors, create_graph), inputs)


@enable_grad()
def hvp(
    func: Function,
    inputs: Tensors,
    v: Tensors | None = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """A scalar function's output, and the product of its Hessian and `v`."""
    call = _Call(func, inputs, create_graph, strict)
    return call.answer(call.push_forward(call.gradient(), _vectors(v, call.inputs)), inputs)


@enable_grad()
def jacobian(
    func: Function,
    inputs: Tensors,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """The derivative of each output by each input. `vectorize` and `strategy` are only hints."""
    _check_strategy(strategy)
    call = _Call(func, inputs, create_graph, strict)
    return _packed([_packed(call.jacobian(y), inputs) for y in call.outputs], call.returned)


@enable_grad()
def hessian(
    func: Function,
    inputs: Tensors,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    """A scalar function's second derivative by each pair of inputs."""
    _check_strategy(outer_jacobian_strategy)
    call = _Call(func, inputs, create_graph, strict)
    return _packed([_packed(call.jacobian(each), inputs) for each in call.gradient()], inputs)


def _check_strategy(strategy: str) -> None:
    if strategy not in ("forward-mode", "reverse-mode"):
        raise AssertionError(f"a strategy is 'forward-mode' or 'reverse-mode', not {strategy!r}")
