"""`autograd.Function`: an operation whose backward pass the user writes."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from stridewise.eager.autograd import history
from stridewise.eager.autograd.history import gradient_edge, set_producer
from stridewise.eager.autograd.modes import GradMode, is_grad_enabled
from stridewise.eager.autograd.nodes import Edge, Gradients, Node
from stridewise.eager.autograd.saved import SavedForUser, freed_error
from stridewise.eager.capturing.trust import never_trusted, trusted, trusted_transform
from stridewise.eager.core import transforms
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.state import TRANSFORM, local
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.core.wrappers import Wrapper, taped

F = TypeVar("F", bound=Callable[..., Any])


class FunctionCtx:
    """What `forward` leaves for `backward`. Any other attribute may be set on it too."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._to_save: Sequence[Tensor | None] = ()
        self._wrappings: dict[int, Callable[[Tensor], Tensor]] = {}  # Of those saved by a part.
        self._for_forward: Sequence[Tensor | None] = ()
        self._dirty: Sequence[Tensor] = ()
        self._non_differentiable: Sequence[Tensor] = ()
        self._edges: Sequence[Edge | None] = ()  # As they were before `forward` ran.
        self._materializes_grads = True
        self._node: Callable[[], FunctionBackward | None] = lambda: None  # A weak reference.

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors until `backward` has run, and check that nothing overwrites them."""
        for position, tensor in enumerate(tensors):
            if tensor is not None and not isinstance(tensor, Tensor):
                raise TypeError(
                    f"save_for_backward can only save tensors, but argument {position} is of "
                    f"type {type(tensor).__name__}"
                )
        self._wrappings = _wrappings_of(tensors)
        self._to_save = tuple([taped(each) for each in tensors]) if self._wrappings else tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `jvp`, which finds them in `saved_tensors`."""
        self._for_forward = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Declare the inputs that `forward` changed in place. It must return them."""
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Declare the outputs that have no gradient."""
        self._non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """Choose whether `backward` gets zeros, or None, for an output that was not used."""
        self._materializes_grads = value

    @property
    @trusted_transform
    def saved_tensors(self) -> tuple[Any, ...]:
        node = self._node()
        return () if node is None else _wrapped(node.unpack_saved(), self._wrappings)


def _wrappings_of(values: Sequence[Any]) -> dict[int, Callable[[Tensor], Tensor]]:
    return {at: each._wrapping() for at, each in enumerate(values) if isinstance(each, Wrapper)}


def _wrapped(parts: Sequence[Any], wrappings: dict[int, Callable[[Tensor], Tensor]]) -> Any:
    return tuple([wrappings[at](x) if at in wrappings else x for at, x in enumerate(parts)])


class Function:
    """Subclass this with static `forward` and `backward` methods, and call `apply`.

    `forward` takes a context as its first argument, unless `setup_context` is defined.
    Function transforms need `setup_context`. `func.jvp` also needs a static method `jvp`, and
    `func.vmap` one called `vmap`, or else `generate_vmap_rule`.
    """

    generate_vmap_rule = False

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("a custom autograd.Function must implement forward")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> Any:
        raise NotImplementedError("setup_context is not implemented")

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        raise NotImplementedError("a custom autograd.Function must implement backward or vjp")

    vjp = backward

    @staticmethod
    def jvp(ctx: Any, *grad_inputs: Any) -> Any:
        raise NotImplementedError("a custom autograd.Function must implement jvp for forward mode")

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> Any:
        raise NotImplementedError("a custom autograd.Function must implement vmap to be batched")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(f"call {type(self).__name__}.apply(...), not an instance of the class")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Run `forward`, and put `backward` on the tape."""
        takes_context = cls.setup_context is Function.setup_context
        if kwargs or not takes_context:
            args = _positional(cls.forward, takes_context, args, kwargs)
        if any(isinstance(arg, Wrapper) for arg in args):
            return _apply_to_wrappers(cls, args)
        if _meets_a_transform(*[arg for arg in args if isinstance(arg, Tensor)]):
            return _apply_in_transform(cls, args)
        return run_function(cls, cls.forward, args)


# A compiled call watches `apply` as it does the user's code, but for the parts with a declaration.


@trusted
def _meets_a_transform(*tensors: Tensor) -> bool:
    return local.state.level is not None or any(x._storage.keys & TRANSFORM for x in tensors)


@never_trusted
def _apply_in_transform(function: type[Function], args: Sequence[Any]) -> Any:
    if (level := local.state.level) is not None:
        return level.apply_function(function, args)
    return run_function(function, function.forward, [*map(transforms.released, args)])


@never_trusted
def _apply_to_wrappers(function: type[Function], args: Sequence[Any]) -> Any:
    """The tape has their parts, and the function's own code has the wrappers."""
    given, returned = _wrappings_of(args), dict[int, Callable[[Tensor], Tensor]]()
    shells = {at: args[at].detach() for at in given}
    results: dict[int, Any] = {}

    def forward(ctx: FunctionCtx, *parts: Any) -> Any:
        if function.setup_context is Function.setup_context:
            result = function.forward(ctx, *args)
        else:
            function.setup_context(ctx, tuple(args), result := function.forward(*args))
        outputs = result if isinstance(result, tuple) else (result,)
        returned.update(_wrappings_of(outputs))
        results.update({at: outputs[at].detach() for at in returned})
        return packed_like(result, list(map(taped, outputs)))

    def backward(ctx: FunctionCtx, *gradients: Any) -> Any:
        answers = backward_of(function)(ctx, *_converted(gradients, results, "_gradient_of_whole"))
        answers = answers if isinstance(answers, tuple) else (answers,)
        return _converted(answers, shells, "_gradient_of_part")

    on_parts = type(function.__name__, (Function,), {"backward": staticmethod(backward)})
    result = run_function(on_parts, forward, list(map(taped, args)))
    outputs = result if isinstance(result, tuple) else (result,)
    return packed_like(result, _wrapped(outputs, returned))


def _converted(gradients: Sequence[Any], wrappers: dict[int, Any], method: str) -> tuple[Any, ...]:
    return tuple([
        getattr(wrappers[at], method)(each) if at in wrappers and each is not None else each
        for at, each in enumerate(gradients)
    ])  # fmt: skip


@trusted
def _requires_grad(tensor: Tensor) -> bool:
    return history.requires_grad(tensor)


@trusted
def _count_write(tensor: Tensor) -> None:
    tensor._write_counter()[0] += 1


@trusted_transform
def _note_edges(ctx: FunctionCtx, args: Sequence[Any]) -> None:
    ctx._edges = [gradient_edge(arg) for arg in args if isinstance(arg, Tensor)]


@trusted_transform
def _put_on_tape(
    function: type[Function],
    ctx: FunctionCtx,
    args: Sequence[Any],
    outputs: Sequence[Any],
    observe: Callable[[FunctionCtx], None] | None,
) -> list[Any]:
    node, ctx._edges = FunctionBackward(function, ctx, ctx._edges, args, outputs), ()
    _finish_forward(ctx, observe)
    return node.adopt(args, outputs)


def _finish_forward(ctx: FunctionCtx, observe: Callable[[FunctionCtx], None] | None) -> None:
    if observe is not None:
        observe(ctx)
    ctx._for_forward = ()


def run_function(
    function: type[Function],
    forward: Callable[..., Any],
    args: Sequence[Any],
    observe: Callable[[FunctionCtx], None] | None = None,
) -> Any:
    """Call `forward` off the tape, and put the function's `backward` on it.

    `observe` sees the context before that lets go of its tensors.
    """
    needs = [isinstance(arg, Tensor) and _requires_grad(arg) for arg in args]
    ctx = FunctionCtx(tuple(needs))
    records = any(needs) and is_grad_enabled()
    if records:
        _note_edges(ctx, args)
    with GradMode(False):
        if function.setup_context is Function.setup_context:
            returned = forward(ctx, *args)
        else:
            returned = forward(*args)
            function.setup_context(ctx, tuple(args), returned)
    outputs = returned if isinstance(returned, tuple) else (returned,)
    _note_writes(ctx, args, outputs)
    if records:
        results = _put_on_tape(function, ctx, args, outputs, observe)
    else:
        _finish_forward(ctx, observe)
        results = [_untracked(output, ctx) for output in outputs]
    return packed_like(returned, results)


def packed_like(returned: Any, results: Sequence[Any]) -> Any:
    """The results as a tuple of the same type, or alone, if that is how they were returned."""
    if not isinstance(returned, tuple):
        return results[0]
    return getattr(type(returned), "_make", tuple)(results)


def backward_of(function: type[Function]) -> Callable[..., Any]:
    return function.backward if function.vjp is Function.vjp else function.vjp


def _positional(
    forward: Callable[..., Any], takes_context: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, ...]:
    """All arguments in order, since `backward` answers them by position."""
    bound = inspect.signature(forward).bind(*[None] * takes_context, *args, **kwargs)
    bound.apply_defaults()
    if bound.kwargs:
        raise TypeError(f"apply() takes no keyword-only arguments, but got {list(bound.kwargs)}")
    return bound.args[takes_context:]


def _is_among(value: object, values: Sequence[object]) -> bool:
    return any(value is each for each in values)


def _note_writes(ctx: FunctionCtx, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    for tensor in ctx._dirty:
        if not (_is_among(tensor, inputs) and _is_among(tensor, outputs)):
            raise RuntimeError("a tensor marked as dirty must be both an input and an output")
        _count_write(tensor)  # It may have been written through NumPy.


def _untracked(output: Any, ctx: FunctionCtx) -> Any:
    is_tracked = isinstance(output, Tensor) and _requires_grad(output)
    return output.detach() if is_tracked and not _is_among(output, ctx._dirty) else output


class FunctionBackward(Node):
    """One call of a `Function`."""

    __slots__ = ("function", "ctx", "input_specs", "is_tensor_output", "saved", "saved_results")

    runs_without_gradients = True

    def __init__(
        self,
        function: type[Function],
        ctx: FunctionCtx,
        edges: Sequence[Edge | None],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
    ) -> None:
        super().__init__(edges, [each._spec for each in outputs if isinstance(each, Tensor)])
        self.function, self.ctx = function, ctx
        self.input_specs = [each._spec if isinstance(each, Tensor) else None for each in inputs]
        self.is_tensor_output = [isinstance(each, Tensor) for each in outputs]
        self.saved: list[SavedForUser | None] | None = []
        self.saved_results: list[int | None] = []  # Which result each saved tensor is, if any.
        ctx._node = weakref.ref(self)

    def __getattr__(self, name: str) -> Any:
        """A `grad_fn` shows what was set on its context."""
        return getattr(object.__getattribute__(self, "ctx"), name)

    def name(self) -> str:
        return f"{self.function.__name__}Backward"

    def adopt(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """Become the producer of the outputs, and save what the context was asked to."""
        ctx, results = self.ctx, list(outputs)
        places = [place for place, is_tensor in enumerate(self.is_tensor_output) if is_tensor]
        produced: dict[int, int] = {}
        for result, place in enumerate(places):
            output = outputs[place]
            if output.dtype.kind < Kind.FLOAT or _is_among(output, ctx._non_differentiable):
                results[place] = _untracked(output, ctx)
                continue
            if _is_among(output, ctx._dirty):
                self._adopt_written(output, result)
            else:
                others = [*inputs, *outputs[:place], *outputs[place + 1 :]]
                results[place] = self._adopt_new(output, result, others)
            produced[id(results[place])] = result
        self.saved_results = [produced.get(id(tensor)) for tensor in ctx._to_save]
        self.save(ctx._to_save)
        ctx._to_save = ctx._dirty = ctx._non_differentiable = ()
        return results

    def save(self, tensors: Sequence[Tensor | None]) -> None:
        self.saved = [
            None if tensor is None else SavedForUser(tensor, is_result=result is not None)
            for tensor, result in zip(tensors, self.saved_results)
        ]

    def _adopt_written(self, tensor: Tensor, result: int) -> None:
        history.refuse_write_to_variable(tensor)
        if tensor._base is None:
            set_producer(tensor, (self, result))
        else:
            history.record_write(tensor, (self, result))

    def _adopt_new(self, output: Tensor, result: int, others: Sequence[Any]) -> Tensor:
        is_input = _is_among(output, others[: len(self.input_specs)])
        if is_input or history.requires_grad(output):
            with GradMode(False):
                output = output.view(output.shape)  # The tensor itself keeps its own history.
        if output._base is not None:
            storages = [each._storage for each in others if isinstance(each, Tensor)]
            if _is_among(output._storage, storages) or history.requires_grad(output._base):
                history.restrict(output, f"inside the custom Function {self.function.__name__}")
            else:
                output._base = None  # A view of a temporary is as good as a new tensor.
        set_producer(output, (self, result))
        return output

    def unpack_saved(self) -> tuple[Tensor | None, ...]:
        if self.saved is None:
            raise freed_error(self)
        edges = [None if result is None else (self, result) for result in self.saved_results]
        pairs = zip(self.saved, edges)
        return tuple([saved.unpack(self, edge) if saved else None for saved, edge in pairs])

    def release(self) -> None:
        if self.saved:
            self.saved = None

    def apply(self, gradients: Gradients, needed: Sequence[bool]) -> Gradients:
        if self.ctx._materializes_grads:
            gradients = self.with_zeros(gradients)
        remaining = iter(gradients)
        given = [next(remaining) if is_tensor else None for is_tensor in self.is_tensor_output]
        returned = backward_of(self.function)(self.ctx, *given)
        answers = returned if isinstance(returned, tuple) else (returned,)
        count = len(self.input_specs)
        if len(answers) < count or any(extra is not None for extra in answers[count:]):
            raise RuntimeError(
                f"function {self.name()} returned an incorrect number of gradients "
                f"(expected {count}, got {len(answers)})"
            )
        for position, (answer, spec) in enumerate(zip(answers, self.input_specs)):
            if answer is not None:
                self._check_answer(position, answer, spec)
        return [answer for answer, spec in zip(answers, self.input_specs) if spec is not None]

    def _check_answer(self, position: int, answer: object, spec: Spec | None) -> None:
        complaint = f"function {self.name()} returned an invalid gradient at index {position}"
        if spec is None:
            raise RuntimeError(f"{complaint}: the input is not a tensor, so it must be None")
        if not isinstance(answer, Tensor):
            raise TypeError(f"{complaint}: expected a Tensor or None, not {type(answer).__name__}")
        sizes = zip(reversed(spec.shape), reversed(answer.shape))
        broadcasts = answer.ndim >= spec.ndim and all(own in (1, size) for own, size in sizes)
        if self.ctx.needs_input_grad[position] and not broadcasts:
            raise RuntimeError(
                f"{complaint}: got {list(answer.shape)} but expected a shape compatible with "
                f"{list(spec.shape)}"
            )


class _Undifferentiable(Function):
    """Passes on the first `count` tensors, as if they depended on the rest in an unknown way."""

    generate_vmap_rule = True

    @staticmethod
    def forward(count: int, *tensors: Any) -> Any:
        return tuple([None if tensor is None else tensor.detach() for tensor in tensors[:count]])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        raise RuntimeError(
            "trying to differentiate twice a function that was marked with @once_differentiable"
        )


def once_differentiable(backward: F) -> F:
    """Mark a `backward` that the tape cannot follow, so that a second derivative is an error."""

    @functools.wraps(backward)
    def guarded(ctx: Any, *gradients: Any) -> Any:
        with GradMode(False):
            returned = backward(ctx, *gradients)
        if not is_grad_enabled():
            return returned
        answers = returned if isinstance(returned, tuple) else (returned,)
        return _Undifferentiable.apply(len(answers), *answers, *gradients)

    return cast(F, guarded)
