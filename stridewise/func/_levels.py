"""The stack of levels, and the Transform key, which hands each primitive to the innermost.

A level *lowers* the operands, calls the primitive again on the level below, and *lifts* the
results. Every level has a tape of its own, made of the ordinary nodes. This file's level does no
more than that, which is all that `grad` needs; those of `vmap` and `jvp` extend it.

Views never come here. They are strides on a lifted storage, and become the same strides on its
root when they are lowered.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from stridewise.eager import pytree
from stridewise.eager.autograd import formulas, history
from stridewise.eager.autograd.function import Function, packed_like, run_function
from stridewise.eager.autograd.history import gradient_edge, is_differentiated
from stridewise.eager.autograd.modes import GradMode, is_grad_enabled
from stridewise.eager.autograd.nodes import Edge
from stridewise.eager.capturing.interrupts import recovers
from stridewise.eager.core import layout
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.core.primitive import HANDLERS, Attrs, Primitive, map_results
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.state import AUTOGRAD, TRANSFORM, ThreadState, local
from stridewise.eager.core.tensor import Tensor, wrap
from stridewise.eager.core.transforms import Lifted, lifted, released, severed
from stridewise.eager.core.writes import WRITE, write
from stridewise.eager.custom.operators import CustomOperator
from stridewise.eager.custom.schema import Arguments
from stridewise.eager.ops.aliasing.views import restride

Sever = Callable[[Tensor], Tensor]


class Layer(Lifted):
    """A storage of one level. Its tensors have the strides and offsets of views of the root."""

    __slots__ = ("level",)

    def __init__(self, level: Level, root: Tensor) -> None:
        super().__init__(None, root._storage.nbytes(), root.device)
        self.keys, self.level, self.root, self.has_batch = TRANSFORM, level, root, False

    def tensor(self, spec: Spec | None = None) -> Tensor:
        """The whole root, as a tensor of this level. Writes to either count for both."""
        tensor = wrap(self, spec or self.root._spec, self.root._offset)
        tensor._writes = self.root._write_counter()
        return tensor

    def lower(self, tensor: Tensor) -> Tensor:
        inner = self.window(tensor._spec, tensor._offset)
        return _constant_view(inner) if history.is_view_without_grad(tensor) else inner

    def window(self, spec: Spec, offset: int) -> Tensor:
        return view_of(self.root, spec, offset)

    def severed(self, sever: Sever) -> Layer:
        return type(self)(self.level, sever(self.root))

    def is_running(self) -> bool:
        thread = self.level.thread
        if thread is not None and thread is not local.state:
            raise RuntimeError(
                "a tensor from inside a function transform is used on another thread"
            )
        return thread is not None

    def is_differentiated(self, by_tape: bool) -> bool:
        return is_differentiated(self.root, by_tape)

    def write_released(self, target: Tensor, source: Any) -> Tensor:
        """Write to a tensor that has outlived the level."""
        return write(released(target), source)


def view_of(root: Tensor, spec: Spec, offset: int) -> Tensor:
    return root if spec is root._spec and offset == root._offset else restride(root, spec, offset)


def _constant_view(tensor: Tensor) -> Tensor:
    with GradMode(False):
        return restride(tensor, tensor._spec, tensor._offset)


def without_overlap(tensor: Tensor) -> Tensor:
    """A view is known only by where it lies, so elements that need gradients must lie apart."""
    spec = tensor._spec
    overlaps = not spec.is_dense and layout.may_overlap_itself(spec.shape, spec.strides)
    return tensor._clone_like(spec.new()) if overlaps else tensor


class Level:
    """One running transform."""

    transform = "grad"
    layer = Layer
    allows_backward = False

    def __init__(self) -> None:
        self.outer = local.state.level
        self.thread: ThreadState | None = None  # While it sees that thread's operations.
        self.keys_below = ~0  # The dispatch keys that the levels below it may use.

    @recovers
    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function on this level."""
        self.begin()
        try:
            return pytree.map_tensors(released, function(*args))
        finally:
            self.end()

    def begin(self) -> None:
        state = local.state
        self._included = state.included & TRANSFORM
        state.level, state.included, self.thread = self, state.included | TRANSFORM, state

    def end(self) -> None:
        state = local.state
        state.level, self.thread = self.outer, None
        state.included = state.included & ~TRANSFORM | self._included

    def below(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function on the level below, while this one is running."""
        state = local.state
        included, allowed = state.included & TRANSFORM, state.allowed
        state.level, state.allowed, self.thread = self.outer, allowed & self.keys_below, None
        if self.outer is None:
            state.included &= ~TRANSFORM
        try:
            return function(*args)
        finally:
            state.level, state.allowed, self.thread = self, allowed, state
            state.included |= included

    def layer_of(self, value: object) -> Any:
        """The storage of one of this level's own tensors, and otherwise None."""
        storage = lifted(value)
        return storage if isinstance(storage, Layer) and storage.level is self else None

    def owns(self, value: object) -> bool:
        return self.layer_of(value) is not None

    def lift(self, tensor: Tensor) -> Tensor:
        return self.layer(self, tensor).tensor()

    def lift_tree(self, tree: Any) -> Any:
        """Lift arguments, which makes them the function's to write to, unlike what it captures."""
        return pytree.map_tensors(lambda each: self.lift(released(each)), tree)

    def lower(self, value: Any) -> Any:
        """What a value is to the level below. Only this level's own tensors change."""
        layer = self.layer_of(value)
        return value if layer is None else layer.lower(value)

    def lower_tree(self, tree: Any) -> Any:
        return pytree.map_tensors(self.lower, tree)

    def random_streams(self) -> int:
        return 1 if self.outer is None else self.outer.random_streams()

    def apply(self, primitive: Primitive, operands: Sequence[Any], attrs: Attrs) -> Any:
        """Compute a primitive's results, and put them on this level's tape."""
        if primitive is WRITE:
            return self._write(*operands)
        edges = [*map(self._edge_of, operands)] if primitive.derivatives else []
        results = self.below(self.compute, primitive, operands, attrs)
        if any(edges):
            saved = [*map(self._savable, operands)]
            formulas.record(primitive, saved, attrs, as_tuple(results), edges)
        return results

    def compute(self, primitive: Primitive, operands: Sequence[Any], attrs: Attrs) -> Any:
        """From this level's operands to its results, by operations on the level below."""
        return map_results(self.lift, primitive(*map(self.lower, operands), **attrs))

    def store(self, target: Tensor, source: Any) -> None:
        """`compute`, for a write."""
        write(self.lower(target), self.lower(source))

    def _edge_of(self, value: Any) -> Edge | None:
        is_recorded = self.owns(value) and value._storage.keys & local.state.allowed & AUTOGRAD
        return gradient_edge(value) if is_recorded else None

    def _savable(self, value: Any) -> Any:
        """A saved tensor loses its handle's history, so its storage must hold all the rest."""
        if not self.owns(value):
            return self.lift(value) if isinstance(value, Tensor) else value
        if not history.is_view_without_grad(value):
            return value
        constant = severed(value, _constant_view)
        constant._writes = value._write_counter()
        return constant

    def _write(self, target: Tensor, source: Any) -> Tensor:
        edge = self._edge_of(source) if target.dtype.kind >= Kind.FLOAT else None
        if edge is not None and not self.owns(target):
            raise self.captured_error()
        is_recorded = edge is not None or self._edge_of(target) is not None
        if is_recorded:
            history.refuse_write_to_variable(target)
        self.below(self.store, target, source)
        if is_recorded:
            history.record_write(target, edge)
        return target

    def captured_error(self) -> RuntimeError:
        return RuntimeError(
            f"{self.transform}: an in-place operation would mutate a captured Tensor with values "
            "that are being differentiated; pass that tensor to the function, or clone() it there"
        )

    def apply_function(self, function: type[Function], args: Sequence[Any]) -> Any:
        args = pytree.map_tensors(released, list(args))
        if function.setup_context is Function.setup_context:
            if any(self.is_concerned(arg) for arg in args):
                raise RuntimeError(
                    f"{function.__name__} must override the setup_context staticmethod to be used "
                    f"with {self.transform}: forward then takes no context"
                )
            return self.below(self.forward, function, args)
        if not any(self.owns(arg) and history.requires_grad(arg) for arg in args):
            return self.below(self.forward, function, args)
        # `run_function` turns grad mode off, but the levels below must record the call too.
        mode = GradMode(is_grad_enabled())
        forward = mode(lambda *given: self.below(self.forward, function, given))
        return run_function(function, forward, [*map(self._savable, args)])

    def is_concerned(self, value: object) -> bool:
        """Whether this level has anything to do for an operand."""
        return self._edge_of(value) is not None

    def forward(self, function: type[Function], args: Sequence[Any]) -> Any:
        """`compute`, for a custom `Function`."""
        inner = self.lower_tree(list(args))
        returned = function.apply(*inner)
        return packed_like(returned, self._lift_outputs(as_tuple(returned), inner, args))

    def _lift_outputs(
        self, outputs: Sequence[Any], inner: Sequence[Any], args: Sequence[Any]
    ) -> list[Any]:
        """An output that is one of the lowered arguments is that argument again."""
        originals = {id(lowered): arg for lowered, arg in zip(inner, args)}
        return [
            originals[id(each)] if id(each) in originals else self._lift_output(each)
            for each in outputs
        ]

    def _lift_output(self, value: Any) -> Any:
        return self.lift(without_overlap(released(value))) if isinstance(value, Tensor) else value

    def call_operator(self, operator: CustomOperator, arguments: Arguments) -> Any:
        return self.below(self.operate, operator, pytree.map_tensors(released, arguments))

    def operate(self, operator: CustomOperator, arguments: Arguments) -> Any:
        """`compute`, for a custom operator."""
        returned = operator.run(self.lower_tree(arguments))
        return pytree.map_tensors(self._lift_output, returned)


def as_tuple(returned: Any) -> tuple[Any, ...]:
    return returned if isinstance(returned, tuple) else (returned,)


def _transform(primitive: Primitive, keys: int, operands: Sequence[Any], attrs: Attrs) -> Any:
    state, current = local.state, [*map(released, operands)]
    level = state.level
    if primitive is WRITE and current[0] is not operands[0]:
        return operands[0]._storage.write_released(operands[0], current[1])
    if not isinstance(level, Level):
        return write(*current) if primitive is WRITE else primitive(*current, **attrs)
    # The operator has been cast already, and the operators that a rule calls must not be.
    autocast, state.autocast = state.autocast, None
    try:
        return level.apply(primitive, current, attrs)
    finally:
        state.autocast = autocast


HANDLERS[TRANSFORM] = _transform
