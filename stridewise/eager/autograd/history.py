"""How a tensor is tied to the tape, through views and in-place writes too.

A write through a view is a new step in the history of the view's *base*. Any other view of that
base finds out from the version counter that its own history is stale, and derives a new one.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import NamedTuple

from stridewise.eager import layout
from stridewise.eager.autograd.nodes import Edge, Gradients, Hooks, Leaf, Node, ResultHooks
from stridewise.eager.spec import Spec
from stridewise.eager.state import AUTOGRAD, local
from stridewise.eager.tensor import Tensor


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


def is_tracked(value: object) -> bool:
    """Whether an operation on this value would go on the tape now."""
    return (
        isinstance(value, Tensor)
        and bool(value._storage.keys & local.state.allowed & AUTOGRAD)
        and requires_grad(value)
    )


def requires_grad(tensor: Tensor) -> bool:
    history = tensor._history
    return (history is not None and history.is_variable) or producer(tensor) is not None


def producer(tensor: Tensor) -> Edge | None:
    """The operation that the tensor's current values came from."""
    history, base = tensor._history, tensor._base
    if base is not None and tensor._version != (history.version if history else 0):
        _renew_view(tensor, base)
        history = tensor._history
    return history.edge if history else None


def _renew_view(view: Tensor, base: Tensor) -> None:
    """Derive a view's history again, because its memory has been written."""
    history = view._history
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
        leaf = Leaf(tensor)
        history.leaf = weakref.ref(leaf)
    return leaf, 0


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


def note_view(view: Tensor, source: Tensor) -> None:
    """Restrict a new view if the tape does not lead from it to its base."""
    if restriction := _restriction_of(source):
        history_of(view).restriction = restriction
    elif not local.state.allowed & AUTOGRAD and requires_grad(source):
        restrict(view, "in no_grad mode")


def restrict(view: Tensor, origin: str) -> None:
    assert view._base is not None
    history_of(view).restriction = Restriction(origin, producer(view._base))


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


class Region:
    """Where a view lies in its base, without keeping either's memory alive."""

    __slots__ = ("base", "view", "base_offset", "view_offset")

    def __init__(self, base: Tensor, view: Tensor) -> None:
        self.base, self.base_offset = base._spec, base._offset
        self.view, self.view_offset = view._spec, view._offset

    def stand_ins(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Zeros laid out as the base, and the view of them."""
        real = self.base.dtype.to_real()
        end = max(_end(self.base, self.base_offset), _end(self.view, self.view_offset))
        start = min(_start(self.base, self.base_offset), _start(self.view, self.view_offset))
        start -= start % 2  # Keeps complex numbers on even offsets.
        memory = like.new_zeros(end - start, dtype=real)
        return (
            _window(memory, self.base, _start(self.base, self.base_offset) - start),
            _window(memory, self.view, _start(self.view, self.view_offset) - start),
        )

    def spread(self, gradient: Tensor) -> Tensor:
        """The base's gradient, given the view's."""
        base, view = self.stand_ins(gradient)
        _accumulate(view, gradient)
        if not layout.may_overlap_itself(self.base.shape, self.base.strides):
            return base
        # Elements of the base that are one in memory share its gradient equally.
        counts, _ = self.stand_ins(gradient)
        _accumulate(counts, gradient.new_ones(self.base.shape))
        return base / counts


def _start(spec: Spec, offset: int) -> int:
    """An offset, counted in real numbers."""
    return offset * (2 if spec.dtype.is_complex else 1)


def _end(spec: Spec, offset: int) -> int:
    return _start(spec, offset + spec.span)


def _window(memory: Tensor, spec: Spec, start: int) -> Tensor:
    if not spec.dtype.is_complex:
        return memory.as_strided(spec.shape, spec.strides, start)
    pairs = memory.as_strided((*spec.shape, 2), (*[2 * step for step in spec.strides], 1), start)
    return pairs._view_as_complex()


def _accumulate(view: Tensor, values: Tensor) -> None:
    """`view += values` for zeros, also where several elements of the view are one in memory."""
    if not layout.may_overlap_itself(view.shape, view.stride()):
        view.copy_(values)
        return
    span = view._spec.span
    addresses = view._new_arange(span).as_strided(view.shape, view.stride())
    view.as_strided((span,), (1,)).index_put_((addresses,), values, accumulate=True)


class RegionBackward(Node):
    """Any view, known only by where it lies in its base."""

    __slots__ = ("region",)

    def __init__(self, edges: Sequence[Edge | None], region: Region) -> None:
        super().__init__(edges, [region.view])
        self.region = region

    def name(self) -> str:
        return "AsStridedBackward0"

    def apply(self, gradients: Gradients, needed: Sequence[bool]) -> Gradients:
        (gradient,) = gradients
        assert gradient is not None
        return [self.region.spread(gradient)]


class CopyBackwards(Node):
    """A whole tensor was overwritten."""

    __slots__ = ()

    def apply(self, gradients: Gradients, needed: Sequence[bool]) -> Gradients:
        (gradient,) = gradients
        assert gradient is not None
        return [None, gradient]


class CopySlices(Node):
    """Part of a tensor was overwritten: that part's gradient goes to the source instead."""

    __slots__ = ("region",)

    def __init__(self, edges: Sequence[Edge | None], region: Region) -> None:
        super().__init__(edges, [region.base])
        self.region = region

    def apply(self, gradients: Gradients, needed: Sequence[bool]) -> Gradients:
        (gradient,) = gradients
        assert gradient is not None
        base, view = self.region.stand_ins(gradient)
        base.copy_(gradient)
        written = view.clone() if needed[1] else None
        view.zero_()
        return [base, written]


class SavedTensor:
    """A tensor kept for the backward pass. It holds no history, so it makes no cycle."""

    __slots__ = ("alias", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.alias = tensor._alias(tensor._spec, tensor._offset)
        self.alias._array = tensor._array
        self.version = tensor._version

    def unpack(self, edge: Edge | None, saver: Node) -> Tensor:
        """The tensor again; tied to `edge` if the backward pass is itself being recorded."""
        alias = self.alias
        if alias._version != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: {alias.dtype.name}{list(alias.shape)}, saved by "
                f"{saver.name()}, is at version {alias._version}; expected version {self.version}"
            )
        if edge is None or not local.state.allowed & AUTOGRAD:
            return alias
        tied = alias._alias(alias._spec, alias._offset)
        set_producer(tied, edge)
        return tied


def freed_error(node: Node) -> RuntimeError:
    return RuntimeError(
        f"Trying to backward through the graph a second time, but what {node.name()} saved has "
        "been freed; pass retain_graph=True to the first call"
    )
