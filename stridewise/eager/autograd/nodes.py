"""The tape: each node turns the gradients of an operation's results into its operands'."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from stridewise.eager import upcalls
from stridewise.eager.autograd import anomaly
from stridewise.eager.autograd.sums import GradientSum
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.state import local
from stridewise.eager.core.tensor import Tensor

Gradients = Sequence[Tensor | None]
Sums = Sequence[GradientSum | None]  # For each edge; None where no gradient is needed.
Edge = tuple["Node", int]  # A node, and which of its results is meant.
Hooks = dict[int, Callable[..., Any]]

_ticks = itertools.count()


class Node:
    """A `grad_fn`."""

    __slots__ = ("edges", "result_specs", "tick", "result_hooks", "notes", "scope", "__weakref__")

    stands_for_others = False  # Whether to ask it for `unfolded`.
    runs_without_gradients = False  # Whether to call `apply` even if every gradient is None.

    def __init__(self, edges: Sequence[Edge | None], result_specs: Sequence[Spec]) -> None:
        self.edges = edges  # Where each operand's gradient goes.
        self.result_specs = result_specs
        # Operands exist before their results, so descending ticks are a topological order.
        self.tick: float = next(_ticks)
        self.result_hooks: dict[int, ResultHooks] | None = None
        self.notes: NodeNotes | None = None
        # The nodes of one compiled call share a scope, in which their backward pass is compiled.
        recorder = local.state.recorder
        self.scope = None if recorder is None else recorder.backward_scope
        if anomaly.Settings.enabled:
            self.metadata["traceback_"] = anomaly.user_stack()

    def apply(self, gradients: Gradients, needed: Sequence[bool]) -> Gradients:
        """One gradient for each edge. The engine sums it to the operand's shape and dtype."""
        raise NotImplementedError

    def send(self, gradients: Gradients, outgoing: Sums) -> None:
        """Add what `apply` answers to the operands' sums."""
        if self.runs_without_gradients or any(each is not None for each in gradients):
            needed = [total is not None for total in outgoing]
            for total, answer in zip(outgoing, self.apply(gradients, needed)):
                if total is not None and answer is not None:
                    total.add(answer)

    def propagate(self, incoming: Sequence[GradientSum], outgoing: Sums) -> None:
        """`send`, which a node that concerns only part of a tensor can do at that part's cost."""
        self.send([total.value for total in incoming], outgoing)

    def unfolded(self) -> Sequence[Node]:
        """The nodes that this one stands for, oldest first, if the pass must go through those."""
        return ()

    def inner_results(self, unfolded: Sequence[Node]) -> Sequence[Edge]:
        """Which of those nodes' results are this one's, after the results of the last."""
        return ()

    def follow_result(self, result: int, target: Tensor) -> None:
        """A result has been written to `target`, as the last step of an in-place operation."""

    def release(self) -> None:
        """Free what was saved for `apply`."""

    def name(self) -> str:
        return type(self).__name__

    def with_zeros(self, gradients: Gradients) -> tuple[Tensor, ...]:
        """The results' gradients, with zeros for those that have none."""
        return tuple(
            upcalls.zeros(spec.new()) if gradient is None else gradient
            for gradient, spec in zip(gradients, self.result_specs)
        )

    def hooks_of(self, result: int) -> ResultHooks:
        if self.result_hooks is None:
            self.result_hooks = {}
        return self.result_hooks.setdefault(result, ResultHooks())

    def hooked_results(self) -> Iterable[tuple[int, ResultHooks]]:
        return sorted(self.result_hooks.items()) if self.result_hooks else ()

    def take_notes(self) -> NodeNotes:
        if self.notes is None:
            self.notes = NodeNotes()
        return self.notes

    def register_prehook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(grad_outputs)` before this node runs. It may return other gradients."""
        return RemovableHandle(self.take_notes().pre_hooks, hook)

    def register_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(grad_inputs, grad_outputs)` afterwards. It may return other `grad_inputs`."""
        return RemovableHandle(self.take_notes().hooks, hook)

    @property
    def metadata(self) -> dict[Any, Any]:
        return self.take_notes().metadata

    @property
    def next_functions(self) -> tuple[tuple[Node | None, int], ...]:
        return tuple(edge or (None, 0) for edge in self.edges)

    def __repr__(self) -> str:
        return f"<{self.name()} object at {id(self):#x}>"


class NodeNotes:
    """What users have attached to a node."""

    __slots__ = ("pre_hooks", "hooks", "metadata")

    def __init__(self) -> None:
        self.pre_hooks: Hooks = {}
        self.hooks: Hooks = {}
        self.metadata: dict[Any, Any] = {}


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

    def hooked_results(self) -> Iterable[tuple[int, ResultHooks]]:
        history = self.variable._history
        return [(0, history.hooks)] if history and history.hooks else ()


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
