"""The level of `autograd.forward_ad`: that of `jvp`, but with no tape of its own.

Its tensors go on the ordinary tape, and keep their place there when they are lowered. So a
backward pass may run inside the level, where it carries tangents, or after it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stridewise.eager import pytree
from stridewise.eager.autograd import history
from stridewise.eager.autograd.function import (
    Function,
    FunctionCtx,
    packed_like,
    run_function,
)
from stridewise.eager.autograd.history import gradient_edge, producer, set_producer
from stridewise.eager.autograd.nodes import Edge
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.state import AUTOGRAD, local
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.core.transforms import released
from stridewise.func._contexts import LooseContext
from stridewise.func._forward import Dual, ForwardLevel
from stridewise.func._levels import as_tuple, without_overlap


def _tied(tensor: Tensor, to: Tensor) -> Tensor:
    if edge := gradient_edge(to):
        set_producer(tensor, edge)
    return tensor


class TiedDual(Dual):
    __slots__ = ()

    def tensor(self, spec: Spec | None = None) -> Tensor:
        return _tied(super().tensor(spec), self.root)

    def lower(self, tensor: Tensor) -> Tensor:
        return _tied(self.root._alias(tensor._spec, tensor._offset), tensor)

    def is_differentiated(self, by_tape: bool) -> bool:
        return bool(by_tape and self.keys & AUTOGRAD) or super().is_differentiated(by_tape)

    def write_released(self, target: Tensor, source: Any) -> Tensor:
        if local.state.allowed & AUTOGRAD:
            history.refuse_write_to_variable(target)
        lowered = self.lower(target)
        before = producer(lowered)
        super().write_released(lowered, source)
        _follow_write(target, lowered, before)
        return target


def _follow_write(target: Tensor, lowered: Tensor, before: Edge | None) -> None:
    if producer(lowered) != before:
        history.record_write(target, producer(lowered))


class DualLevel(ForwardLevel):
    transform = "forward_ad"
    layer = TiedDual

    def __init__(self) -> None:
        super().__init__()
        self.allows_backward = self.outer is None

    def make_dual(self, primal: Tensor, tangent: Tensor) -> Tensor:
        if self.tangent_of(primal) is not None or self.tangent_of(tangent) is not None:
            raise RuntimeError("make_dual(): the tensor or its tangent is a dual tensor already")
        lowered: list[Tensor] = [self.lower(released(each)) for each in (primal, tangent)]
        dual: Tensor = self.below(self._paired, *lowered)
        return dual

    def _paired(self, primal: Tensor, tangent: Tensor) -> Tensor:
        # The copy has a place on the tape for itself, which a write may then change.
        primal = primal.clone() if history.is_tracked(primal) else primal.detach()
        layer = TiedDual(self, without_overlap(primal))
        if tangent._spec is layer.root._spec and not tangent._offset:
            layer.tangent = tangent
        else:
            layer.set_tangent(tangent)
        return layer.tensor()

    def _edge_of(self, value: Any) -> Edge | None:
        records = isinstance(value, Tensor) and local.state.allowed & AUTOGRAD
        return gradient_edge(value) if records else None

    def _savable(self, value: Any) -> Any:
        """An operand with no tangent is saved as it would be outside."""
        return value

    def _write(self, target: Tensor, source: Any) -> Tensor:
        if self.owns(target):
            return super()._write(target, source)
        self.below(self.store, target, source)
        return target

    def captured_error(self) -> RuntimeError:
        return RuntimeError(
            "forward_ad: cannot write a dual value into a tensor that was made before the level; "
            "clone() that tensor inside it, or write after it has ended"
        )

    def apply_function(self, function: type[Function], args: Sequence[Any]) -> Any:
        return self.below(self.forward, function, pytree.map_tensors(released, list(args)))

    def forward(self, function: type[Function], args: Sequence[Any]) -> Any:
        if self.outer is not None:
            return super().forward(function, args)
        inner = self.lower_tree(list(args))
        before = [producer(x) if self.owns(arg) else None for arg, x in zip(args, inner)]
        ctx = LooseContext(())

        def copy_context(original: FunctionCtx) -> None:
            vars(ctx).update(vars(original))

        returned = run_function(function, function.forward, inner, copy_context)
        for arg, lowered, edge in zip(args, inner, before):
            if self.owns(arg):
                _follow_write(arg, lowered, edge)
        outputs = as_tuple(returned)
        if all(self.tangent_of(arg) is None for arg in args):
            return packed_like(returned, self._lift_outputs(outputs, inner, args))
        results = self.push_through(function, ctx, args, inner, outputs)
        if (node := ctx._node()) is not None:  # Its backward pass needs the tangents too.
            duals = dict(zip(map(id, (*inner, *outputs)), (*args, *results)))
            node.save([duals.get(id(each), each) for each in ctx._to_save])
        return packed_like(returned, results)
