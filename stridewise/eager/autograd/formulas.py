"""The Autograd key: put a primitive on the tape, saving only what its formulas ask for.

A formula is tensor code, so it can be differentiated again. Its parameters say what it needs:

    grad       the result's gradient; for several results, a tuple, with zeros for unused ones
    out        the result, or the tuple of results
    x          the operand that the schema calls `x`; for `*xs`, a list
    x_spec     that operand's spec alone, which keeps no memory alive; for `*xs`, a list
    dim        the attribute of that name
    position   in the formula for `*xs`, which of them the gradient is for

A formula filed under several names, as in "a, b" or "*xs", returns a gradient for each.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from stridewise.eager.autograd import history
from stridewise.eager.autograd.history import gradient_edge, set_producer
from stridewise.eager.autograd.nodes import Edge, Gradients, Node, Sums
from stridewise.eager.autograd.saved import SavedTensor, freed_error, save
from stridewise.eager.autograd.sums import GradientSum, conform, gradient_layout
from stridewise.eager.core import layout
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.core.primitive import HANDLERS, Attrs, Formula, Primitive, View, specs_of
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.state import AUTOGRAD
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.core.writes import WRITE
from stridewise.eager.generated import composites
from stridewise.eager.generated.primitives import has_generated_code


class Rule(NamedTuple):
    """A formula, and the operands whose gradients it gives."""

    formula: Formula
    parameters: tuple[str, ...]
    served: list[int]
    is_joint: bool  # Whether one call gives them all.


class Derivation:
    """The formulas to run, and what to save for them, when the `tracked` operands require grad."""

    def __init__(self, primitive: Primitive, tracked: tuple[bool, ...]) -> None:
        self.places: dict[str, int | slice] = {}
        for position, name in enumerate(primitive.operand_names):
            self.places[name.lstrip("*")] = slice(position, None) if name[0] == "*" else position
        self.rules: list[Rule] = []
        for names, formula in (primitive.derivatives or {}).items():
            parameters = formula.__code__.co_varnames[: formula.__code__.co_argcount]
            served = self._positions(names.replace("*", "").split(", "), len(tracked))
            if any(tracked[position] for position in served):
                self.rules.append(Rule(formula, parameters, served, "," in names or "*" in names))
        needs = {name for rule in self.rules for name in rule.parameters}
        self.saves = sorted(self._positions(needs, len(tracked)))
        self.saves_result = "out" in needs
        differentiable = {position for rule in self.rules for position in rule.served}
        self.without_formula = [
            at for at, is_tracked in enumerate(tracked) if is_tracked and at not in differentiable
        ]
        self.is_fusible = has_generated_code(primitive)

    def answers(self, needed: Sequence[bool], arguments: dict[str, Any]) -> list[Tensor | None]:
        answers: list[Tensor | None] = [None] * len(needed)
        for formula, parameters, served, is_joint in self.rules:
            wanted = [position for position in served if needed[position]]
            if not wanted:
                continue
            given = {name: arguments[name] for name in parameters if name != "position"}
            if is_joint:
                for position, answer in zip(served, formula(**given)):
                    answers[position] = answer
                continue
            for position in wanted:
                if "position" in parameters:
                    given["position"] = position - served[0]
                answers[position] = formula(**given)
        return answers

    def _positions(self, names: Iterable[str], count: int) -> list[int]:
        places = [self.places[name] for name in names if name in self.places]
        runs = [range(count)[at if isinstance(at, slice) else slice(at, at + 1)] for at in places]
        return [position for run in runs for position in run]


derivation_of = functools.lru_cache(maxsize=1024)(Derivation)


def _conformed_answers(
    derivation: Derivation, needed: Sequence[bool], given: dict[str, Any], specs: Sequence[Any]
) -> Gradients:
    """With the sums over what was broadcast, which would each be one more pass."""
    answers = zip(derivation.answers(needed, given), needed, specs)
    return [conform(x, spec) if wanted and x is not None else None for x, wanted, spec in answers]


class PrimitiveBackward(Node):
    """One call of a primitive."""

    __slots__ = ("primitive", "derivation", "attrs", "specs", "operands", "results", "stand_in")

    def __init__(
        self,
        primitive: Primitive,
        derivation: Derivation,
        operands: Sequence[Any],
        attrs: Attrs,
        results: Sequence[Tensor],
        edges: Sequence[Edge | None],
    ) -> None:
        super().__init__(edges, [result._spec for result in results])
        self.primitive, self.derivation, self.attrs = primitive, derivation, attrs
        self.specs = specs_of(operands)
        self.operands: dict[int, Any] | None = {}
        for at in derivation.saves:
            operand = operands[at]
            self.operands[at] = save(operand, True) if isinstance(operand, Tensor) else operand
        self.results = list(map(save, results)) if derivation.saves_result else []
        self.stand_in: Node | None = None  # The node that its results name as their producer.

    def name(self) -> str:
        return self.primitive.name.title().replace("_", "") + "Backward0"

    def follow_result(self, result: int, target: Tensor) -> None:
        if self.results and type(self.results[result]) is SavedTensor:
            self.results[result] = SavedTensor(target)

    def is_freed_by_a_pass(self) -> bool:
        saves_tensors = self.results or any(
            type(self.specs[at]) is Spec for at in self.derivation.saves
        )
        # PyTorch saves a factor as a tensor even if it is a number, so a second pass fails there.
        return bool(saves_tensors) or self.primitive.name == "mul"

    def release(self) -> None:
        if self.is_freed_by_a_pass():
            self.operands, self.results = None, []

    def apply(self, gradients: Gradients, needed: Sequence[bool]) -> Gradients:
        if self.operands is None:
            raise freed_error(self)
        given = self._arguments(gradients, needed)
        if self.derivation.is_fusible and self._may_fuse(gradients):
            arguments = self.derivation, tuple(needed), given, self.specs
            fused: Gradients = composites.run_fused(_conformed_answers, arguments, {})
            if fused is not NotImplemented:
                return fused
        return self.derivation.answers(needed, given)

    def _may_fuse(self, gradients: Gradients) -> bool:
        assert self.operands is not None
        if not composites.may_fuse(*gradients, *self.specs):
            return False
        # The number in `x * t` may differ at each call, and each value would be traced anew.
        saves_numbers = any(isinstance(self.specs[at], type) for at in self.operands)
        return not (saves_numbers and self.primitive.lowers_to)

    def _arguments(self, gradients: Gradients, needed: Sequence[bool]) -> dict[str, Any]:
        given = {}
        for _, parameters, served, _ in self.derivation.rules:
            if any(map(needed.__getitem__, served)):
                for name in parameters:
                    if name not in given and name != "position":
                        given[name] = self._argument(name, gradients)
        return given

    def _argument(self, name: str, gradients: Gradients) -> Any:
        derivation = self.derivation
        if name == "grad":
            return gradients[0] if len(gradients) == 1 else self.with_zeros(gradients)
        if name == "out":
            results = [
                saved.unpack(self._own_edge(at), self) for at, saved in enumerate(self.results)
            ]
            return results[0] if len(results) == 1 else tuple(results)
        if name in derivation.places:
            place = derivation.places[name]
            if isinstance(place, int):
                return self._operand(place)
            return [self._operand(position) for position in range(len(self.edges))[place]]
        if name in self.attrs:
            return self.attrs[name]
        return self.specs[derivation.places[name.removesuffix("_spec")]]

    def _operand(self, position: int) -> Any:
        assert self.operands is not None
        saved = self.operands[position]
        return saved.unpack(self.edges[position], self) if isinstance(saved, SavedTensor) else saved

    def _own_edge(self, result: int) -> Edge | None:
        is_differentiable = self.result_specs[result].dtype.kind >= Kind.FLOAT
        return (self.stand_in or self, result) if is_differentiable else None


class ViewBackward(PrimitiveBackward):
    """One view. If it takes a part, its gradient needs no zeros around it."""

    __slots__ = ()

    def propagate(self, incoming: Sequence[GradientSum], outgoing: Sums) -> None:
        gradient, (total,) = incoming[0].value, outgoing
        (whole,), (part,) = self.specs, self.result_specs
        assert total is not None and isinstance(whole, Spec)
        if gradient is not None and _is_part(part, whole) and total.takes_part(whole):
            total.add_to_part(gradient_layout(total.spec), self._view_of, gradient)
        else:
            super().propagate(incoming, outgoing)

    def _view_of(self, whole: Tensor) -> Tensor:
        return self.primitive(whole, **self.attrs)


def _is_part(view: Spec, source: Spec) -> bool:
    is_smaller = view.numel < source.numel and view.dtype is source.dtype
    return is_smaller and not layout.may_overlap_itself(view.shape, view.strides)


def saves_first_operand(primitive: Primitive, operands: Sequence[Any]) -> bool:
    """Whether a call now would keep its first operand for the backward pass."""
    return 0 in derivation_of(primitive, tuple(map(history.is_tracked, operands))).saves


def _autograd(primitive: Primitive, keys: int, operands: Sequence[Any], attrs: Attrs) -> Any:
    if primitive.derivatives is None and primitive is not WRITE:
        return primitive.dispatch(keys, operands, attrs)
    if primitive is WRITE:
        history.refuse_write_to_variable(operands[0])
    edges = [gradient_edge(each) if isinstance(each, Tensor) else None for each in operands]
    if not any(edges):
        return primitive.dispatch(keys, operands, attrs)
    returned = primitive.dispatch(keys, operands, attrs)
    if primitive is not WRITE:
        results = returned if isinstance(returned, tuple) else (returned,)
        record(primitive, operands, attrs, results, edges)
    elif returned._spec.dtype.kind >= Kind.FLOAT:
        history.record_write(returned, edges[1])
    return returned


def record(
    primitive: Primitive,
    operands: Sequence[Any],
    attrs: Attrs,
    results: Sequence[Tensor],
    edges: list[Edge | None],
) -> None:
    """Make a call that has been run the producer of its results."""
    derivation = derivation_of(primitive, tuple(map(bool, edges)))
    tracked = [at for at, result in enumerate(results) if result._spec.dtype.kind >= Kind.FLOAT]
    if not (derivation.rules and tracked):
        return
    for position in derivation.without_formula:
        edges[position] = None
    kind = ViewBackward if type(primitive) is View else PrimitiveBackward
    node = kind(primitive, derivation, operands, attrs, results, edges)
    for at in tracked:
        set_producer(results[at], (node, at))


HANDLERS[AUTOGRAD] = _autograd
