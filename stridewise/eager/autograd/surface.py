"""The attributes and methods through which a tensor shows its history."""

from __future__ import annotations

import weakref

from stridewise.eager.autograd import engine, history
from stridewise.eager.autograd.history import history_of, producer
from stridewise.eager.autograd.nodes import Leaf, Node, RemovableHandle, ResultHooks
from stridewise.eager.autograd.saved import Rebindings
from stridewise.eager.capturing.effects import Access, note_gradient
from stridewise.eager.capturing.trust import never_trusted
from stridewise.eager.core import transforms
from stridewise.eager.core.declare import attribute, method, operator
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.core.state import AUTOGRAD, TRANSFORM, local
from stridewise.eager.core.tensor import wrap
from stridewise.eager.hints import Any, Callable, Iterable, Tensor
from stridewise.eager.runtime.derived import refuse_change_of_derived


@method
def requires_grad_(input: Tensor, requires_grad: bool = True) -> Tensor:
    """Choose whether operations on this leaf are recorded."""
    if input._storage.keys & TRANSFORM and (outside := transforms.released(input)) is not input:
        # It has outlived a transform, whose tape no one will walk again.
        edge = producer(outside)
        input._point_at(outside)._base = outside._base
        if not (edge and isinstance(edge[0], Leaf) and edge[0].variable is input):
            input._history = None
            if edge:
                history.set_producer(input, edge)
    if producer(input) is not None:
        if not requires_grad:
            raise RuntimeError(
                "you can only change requires_grad flags of leaf variables; use .detach()"
            )
    elif requires_grad:
        if input.dtype.kind < Kind.FLOAT:
            raise RuntimeError("only floating-point and complex Tensors can require gradients")
        history.make_variable(input)
    elif input._history is not None:
        input._history.is_variable = False
    return input


def requires_grad(input: Tensor) -> bool:
    return history.requires_grad(input)


def _set_requires_grad(input: Tensor, value: bool) -> None:
    if not isinstance(value, bool):
        raise RuntimeError(f"requires_grad must be a bool, not {type(value).__name__}")
    if producer(input) is not None:
        raise RuntimeError("you can only change requires_grad flags of leaf variables")
    requires_grad_(input, value)


def grad(input: Tensor) -> Tensor | None:
    note_gradient(input, Access.READ)
    return input._history.grad if input._history else None


def _set_grad(input: Tensor, gradient: Tensor | None) -> None:
    if gradient is not None:
        if not isinstance(gradient, Tensor):
            raise TypeError(f"a gradient must be a Tensor or None, not {type(gradient).__name__}")
        if gradient is input:
            raise RuntimeError("can't assign a tensor as its own grad")
        for field in ("shape", "dtype", "device"):
            if (given := getattr(gradient, field)) != (own := getattr(input, field)):
                raise RuntimeError(f"cannot assign a gradient of {field} {given} to one of {own}")
    note_gradient(input, Access.WRITE)
    history_of(input).grad = gradient


def data(input: Tensor) -> Tensor:
    """The same memory, outside the tape and with a version counter of its own."""
    if input._storage.keys & TRANSFORM:
        return transforms.severed(input, data)
    return wrap(input._storage, input._spec, input._offset, input._array)


def _set_data(input: Tensor, other: Tensor) -> None:
    if not isinstance(other, Tensor):
        raise TypeError(f"Variable data has to be a tensor, but got {type(other).__name__}")
    refuse_change_of_derived(input)
    if local.state.level is not None and input._storage.keys & TRANSFORM:
        raise RuntimeError("cannot assign to .data inside a function transform; use copy_()")
    other = transforms.plain(other, "assigning to .data needs the values of a tensor")
    if history.requires_grad(input):
        if other.dtype.kind < Kind.FLOAT:
            raise RuntimeError("the data of a tensor that requires grad must be floating-point")
        other._storage.keys |= AUTOGRAD
    input._point_at(other)._base = None
    Rebindings.count += 1


attribute(requires_grad, _set_requires_grad)
attribute(grad, _set_grad, lambda input: _set_grad(input, None))
attribute(data, _set_data)


@attribute
@never_trusted
def grad_fn(input: Tensor) -> Node | None:
    edge = producer(input)
    return edge[0] if edge else None


@attribute
@never_trusted
def output_nr(input: Tensor) -> int:
    """Which of its `grad_fn`'s results this is."""
    edge = producer(input)
    return edge[1] if edge else 0


@attribute
def is_leaf(input: Tensor) -> bool:
    return producer(input) is None


@attribute
@never_trusted
def retains_grad(input: Tensor) -> bool:
    return producer(input) is not None and _hooks(input).retainer is not None


@operator(out=False)
def detach(input: Tensor) -> Tensor:
    """The same memory and version counter, outside the tape."""
    if input._storage.keys & TRANSFORM:
        detached = transforms.severed(input, detach)
        detached._writes = input._write_counter()
        return detached
    return input._alias(input._spec, input._offset)


@operator(out=False)
def detach_(input: Tensor) -> Tensor:
    if input._base is not None:
        raise RuntimeError("Can't detach views in-place; use detach() instead")
    if input._storage.keys & TRANSFORM:
        input._point_at(detach(input))
    if input._history is not None:
        input._history.edge, input._history.is_variable = None, False
    return input


@method
def backward(
    input: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensor | Iterable[Tensor] | None = None,
) -> None:
    """Add this tensor's gradient to the `.grad` of the leaves that it came from."""
    engine.backward(input, gradient, retain_graph, create_graph, inputs)


@method
@never_trusted
def register_hook(input: Tensor, hook: Callable[[Tensor], Any]) -> RemovableHandle:
    """Call `hook` on this tensor's gradient; what it returns replaces the gradient."""
    return RemovableHandle(_hooks(input).transforms, hook)


@method
@never_trusted
def register_post_accumulate_grad_hook(
    input: Tensor, hook: Callable[[Tensor], Any]
) -> RemovableHandle:
    """Call `hook` on this leaf each time that its `.grad` has been updated."""
    state = history_of(input)
    if not state.is_variable or producer(input) is not None:
        raise RuntimeError("post accumulate grad hooks need a leaf that requires grad")
    if state.after_accumulation is None:
        state.after_accumulation = {}
    return RemovableHandle(state.after_accumulation, hook)


@method
@never_trusted
def retain_grad(input: Tensor) -> None:
    """Fill `.grad` although this tensor is not a leaf."""
    hooks = _hooks(input)
    if producer(input) is not None:
        hooks.retainer = weakref.ref(input)


def _hooks(tensor: Tensor) -> ResultHooks:
    if edge := producer(tensor):
        return edge[0].hooks_of(edge[1])
    state = history_of(tensor)
    if not state.is_variable:
        raise RuntimeError("cannot watch the gradient of a tensor that doesn't require grad")
    if state.hooks is None:
        state.hooks = ResultHooks()
    return state.hooks
