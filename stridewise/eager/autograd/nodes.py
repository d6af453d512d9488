"""The tape: each node turns the gradients of an operation's results into its operands'."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from stridewise.eager.spec import Spec
from stridewise.eager.tensor import Tensor

Gradients = Sequence[Tensor | None]
Edge = tuple["Node", int]  # A node, and which of its results is meant.
Hooks = dict[int, Callable[..., Any]]

_ticks = itertools.count()


def zeros(spec: Spec) -> Tensor:
    """Zeros with the layout of a dense spec."""
    # Operators are declared on top of autograd, so they can only be imported this late.
    from stridewise.eager.ops.factories import FULL

    return FULL(0, like=spec)


class Node:
    """A `grad_fn`."""

    __slots__ = ("edges", "result_specs", "tick", "result_hooks", "__weakref__")

    def __init__(self, edges: Sequence[Edge | None], result_specs: Sequence[Spec]) -> None:
        self.edges = edges  # Where each operand's gradient goes.
        self.result_specs = result_specs
        # Operands exist before their results, so descending ticks are a topological order.
        self.tick = next(_ticks)
        self.result_hooks: dict[int, ResultHooks] | None = None

    def apply(self, gradients: Gradients, needed: Sequence[bool]) -> Gradients:
        """One gradient for each edge. The engine sums it to the operand's shape and dtype."""
        raise NotImplementedError

    def release(self) -> None:
        """Free what was saved for `apply`."""

    def name(self) -> str:
        return type(self).__name__

    def with_zeros(self, gradients: Gradients) -> tuple[Tensor, ...]:
        """The results' gradients, with zeros for those that have none."""
        return tuple(
            zeros(spec.new()) if gradient is None else gradient
            for gradient, spec in zip(gradients, self.result_specs)
        )

    def hooks_of(self, result: int) -> ResultHooks:
        if self.result_hooks is None:
            self.result_hooks = {}
        return self.result_hooks.setdefault(result, ResultHooks())

    @property
    def next_functions(self) -> tuple[tuple[Node | None, int], ...]:
        return tuple(edge or (None, 0) for edge in self.edges)

    def __repr__(self) -> str:
        return f"<{self.name()} object at {id(self):#x}>"


class ResultHooks:
    """What users asked to happen to the gradient of one tensor."""

    __slots__ = ("transforms", "retainer")

    def __init__(self) -> None:
        self.transforms: Hooks = {}
        self.retainer: Callable[[], Tensor | None] | None = None  # A weak reference.


class Leaf(Node):
    """The end of the tape at a tensor that the user made."""

    __slots__ = ("variable",)

    def __init__(self, variable: Tensor) -> None:
        super().__init__((), (variable._spec,))
        self.variable = variable

    def name(self) -> str:
        return "AccumulateGrad"


class RemovableHandle:
    """Takes a hook away again."""

    def __init__(self, hooks: Hooks, hook: Callable[..., Any]) -> None:
        self._hooks, self.id = hooks, next(_ticks)
        hooks[self.id] = hook

    def remove(self) -> None:
        self._hooks.pop(self.id, None)

    def __enter__(self) -> RemovableHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
