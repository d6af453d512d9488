"""How a tensor is tied to the tape, through views and in-place writes too.

A write through a view is a new step in the history of the view's *base*. Any other view of that
base finds out from the version counter that its own history is stale, and derives a new one.
"""

from __future__ import annotations

import threading
import weakref
from typing import NamedTuple

from stridewise.eager.autograd.nodes import Edge, Hooks, Leaf, ResultHooks
from stridewise.eager.autograd.regions import CopyBackwards, CopySlices, Region, RegionBackward
from stridewise.eager.capturing.trust import trusted
from stridewise.eager.core.state import AUTOGRAD, TRANSFORM, local
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.core.transforms import lifted

WITHOUT_GRAD = "in no_grad mode"

_making_leaf = threading.Lock()  # Two threads must not give one variable two nodes.


class Restriction(NamedTuple):
    """Marks a view whose history is not its base's, so that no write can be put on the tape."""

    origin: str
    base_edge: Edge | None  # The base's producer when the view was made.

    def error(self, event: str) -> RuntimeError:
        return RuntimeError(
            f"a view was created {self.origin} and {event} modified inplace with grad mode "
            "enabled, which would give wrong gradients; clone() the view first"
        )


class History:
    """A tensor's autograd state."""

    __slots__ = (
        "edge", "version", "restriction", "is_variable", "leaf", "grad", "hooks",
        "after_accumulation",
    )  # fmt: skip

    def __init__(self) -> None:
        self.edge: Edge | None = None  # The operation that produced the tensor.
        self.version = 0  # For a view: the version at which `edge` was right.
        self.restriction: Restriction | None = None
        self.is_variable = False  # A leaf that requires grad.
        self.leaf: weakref.ref[Leaf] | None = None  # Weak, since the node holds the tensor.
        self.grad: Tensor | None = None
        self.hooks: ResultHooks | None = None  # A variable's hooks outlive any one tape.
        self.after_accumulation: Hooks | None = None


def history_of(tensor: Tensor) -> History:
    if tensor._history is None:
        tensor._history = History()
    return tensor._history


def make_variable(tensor: Tensor) -> Tensor:
    history_of(tensor).is_variable = True
    tensor._storage.keys |= AUTOGRAD
    return tensor


@trusted
def is_tracked(value: object) -> bool:
    """Whether an operation on this value would be differentiated now."""
    if not isinstance(value, Tensor) or not (keys := value._storage.keys):
        return False
    records = local.state.allowed & AUTOGRAD
    if keys & TRANSFORM:
        return is_differentiated(value, bool(records))
    return bool(keys & records) and requires_grad(value)


def is_differentiated(tensor: Tensor, by_tape: bool = True) -> bool:
    """Whether the tensor has a tangent or, with `by_tape`, requires grad, at a running level."""
    storage = lifted(tensor)
    if by_tape and (storage is None or storage.is_running()) and requires_grad(tensor):
        return True
    return storage is not None and storage.is_differentiated(by_tape)


def requires_grad(tensor: Tensor) -> bool:
    history = tensor._history
    return (history is not None and history.is_variable) or producer(tensor) is not None


def producer(tensor: Tensor) -> Edge | None:
    """The operation that the tensor's current values came from."""
    history = tensor._history
    if tensor._base is not None and tensor._version != (history.version if history else 0):
        renew_view(tensor)
        history = tensor._history
    return history.edge if history else None


def renew_view(view: Tensor) -> None:
    """Derive a view's history again from its base's, around a write to their memory."""
    history, base = view._history, view._base
    if base is None:
        return
    if history is not None and history.restriction is not None:
        if producer(base) is not history.restriction.base_edge and local.state.allowed & AUTOGRAD:
            raise history.restriction.error("its base or another view of its base has been")
        return
    # A view that was made before its base became a variable stays outside the tape.
    base_edge = gradient_edge(base) if history and history.edge else producer(base)
    if base_edge is not None and view.dtype.to_real() is base.dtype.to_real():
        set_producer(view, (RegionBackward([base_edge], Region(base, view)), 0))


def gradient_edge(tensor: Tensor) -> Edge | None:
    """Where the tensor's gradient must be sent, or None if it needs none."""
    edge, history = producer(tensor), tensor._history
    if edge is not None or history is None or not history.is_variable:
        return edge
    leaf = history.leaf() if history.leaf else None
    if leaf is None or leaf.result_specs[0] is not tensor._spec:
        leaf = _leaf_of(tensor, history)
    return leaf, 0


def _leaf_of(variable: Tensor, history: History) -> Leaf:
    """The variable's node. Assigning to `.data` ends the old one, unless only strides change."""
    with _making_leaf:
        leaf = history.leaf() if history.leaf else None
        if leaf is None or leaf.result_specs[0].new() is not variable._spec.new():
            leaf = Leaf(variable)
            history.leaf = weakref.ref(leaf)
        return leaf


def set_producer(tensor: Tensor, edge: Edge) -> None:
    history = history_of(tensor)
    if history.edge is not None and history.edge[0].result_hooks:
        # `retain_grad` follows the tensor to its newest value; hooks stay with the old one.
        old = history.edge[0].hooks_of(history.edge[1])
        edge[0].hooks_of(edge[1]).retainer, old.retainer = old.retainer, None
    history.edge, history.version = edge, tensor._version
    tensor._storage.keys |= AUTOGRAD


def record_write(target: Tensor, source_edge: Edge | None) -> None:
    """Put `target[...] = source` on the tape."""
    base = target if target._base is None else target._base
    if base is target:
        set_producer(target, (CopyBackwards([producer(base), source_edge], [base._spec]), 0))
    else:
        set_producer(base, (CopySlices([producer(base), source_edge], Region(base, target)), 0))
        if (edge := producer(target)) and edge[0].result_hooks:
            renew_view(target)  # At once, or `retain_grad` would watch the old values.


def inherit_producer(target: Tensor, result: Tensor) -> None:
    """After a temporary was written to the whole target, take the copy out of its history."""
    edge = producer(result)
    if edge is not None and target._base is None and target.dtype is result.dtype:
        set_producer(target, edge)


def note_view(made: Tensor | tuple[Tensor, ...], source: Tensor) -> None:
    """Restrict new views if the tape does not lead from them to their base."""
    if restriction := _restriction_of(source):
        for view in made if isinstance(made, tuple) else (made,):
            history_of(view).restriction = restriction
    elif not local.state.allowed & AUTOGRAD and is_differentiated(source):
        for view in made if isinstance(made, tuple) else (made,):
            restrict(view, WITHOUT_GRAD)


def restrict(view: Tensor, origin: str) -> None:
    assert view._base is not None
    history_of(view).restriction = Restriction(origin, producer(view._base))


def is_view_without_grad(tensor: Tensor) -> bool:
    """Whether the tensor is a view that was made under `no_grad`, and so is a constant."""
    restriction = _restriction_of(tensor)
    return restriction is not None and restriction.origin == WITHOUT_GRAD


def _restriction_of(tensor: Tensor) -> Restriction | None:
    history = tensor._history
    return None if history is None or tensor._base is None else history.restriction


def refuse_write_to_variable(target: Tensor) -> None:
    """Raise unless a write to the tensor can be put on the tape."""
    if restriction := _restriction_of(target):
        raise restriction.error("is being")
    base = target if target._base is None else target._base
    if producer(base) is None and (requires_grad(target) or requires_grad(base)):
        raise RuntimeError(
            f"{'a leaf' if base is target else 'a view of a leaf'} Variable that requires grad is "
            "being used in an in-place operation; do it under no_grad(), or on a clone()"
        )
