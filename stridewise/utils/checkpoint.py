"""Trading time for memory: compute activations again in the backward pass, not keeping them."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from stridewise.eager.autograd.modes import enable_grad, is_grad_enabled
from stridewise.eager.autograd.saved import SavedForUser, SavedTensor, saved_tensors_hooks
from stridewise.eager.capturing.trust import never_trusted
from stridewise.eager.core import autocast
from stridewise.eager.core.state import local
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.ops.sparse.tensor import SparseTensor
from stridewise.eager.runtime.generator import default_generator

__all__ = ["CheckpointError", "checkpoint", "checkpoint_sequential"]

Context = AbstractContextManager[Any]


class CheckpointError(RuntimeError):
    """A checkpointed function did something else when it ran again."""


@never_trusted
def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    context_fn: Callable[[], tuple[Context, Context]] | None = None,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    **kwargs: Any,
) -> Any:
    """Call `function`, keeping only its arguments for the backward pass.

    The tape is recorded as usual, with placeholders for the saved tensors. That serves every
    use of PyTorch's reentrant variant too, so `use_reentrant` is only a hint, as `debug` is.
    """
    if determinism_check not in ("default", "none"):
        raise ValueError(f"determinism_check must be 'default' or 'none', not {determinism_check}")
    # A transform's tensors end with it, so the function could not run on them a second time.
    if not is_grad_enabled() or local.state.level is not None:
        return function(*args, **kwargs)
    first_context, context = (nullcontext(), nullcontext()) if context_fn is None else context_fn()
    contexts: list[Callable[[], Context]] = [
        functools.partial(autocast.setting, local.state.autocast),
        lambda: context,
    ]
    if preserve_rng_state:
        contexts.append(functools.partial(_random_stream_at, _random_state()))
    segment = _Segment(functools.partial(function, **kwargs), args, contexts, early_stop)
    with saved_tensors_hooks(segment.pack, segment.unpack), first_context:
        return function(*args, **kwargs)


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
) -> Any:
    """Apply functions in turn, as `segments` runs of which all but the last are checkpointed."""
    steps = list(functions)
    size = len(steps) // segments
    for segment in range(segments - 1):
        run = functools.partial(_apply_all, steps[segment * size : (segment + 1) * size])
        input = checkpoint(run, input, preserve_rng_state=preserve_rng_state)
    return _apply_all(steps[(segments - 1) * size :], input)


def _apply_all(steps: Sequence[Callable[[Any], Any]], value: Any) -> Any:
    for step in steps:
        value = step(value)
    return value


def _random_state() -> tuple[int, int]:
    return default_generator._seed, default_generator._position


@contextlib.contextmanager
def _random_stream_at(state: tuple[int, int]) -> Iterator[None]:
    current = _random_state()
    default_generator._seed, default_generator._position = state
    try:
        yield
    finally:
        default_generator._seed, default_generator._position = current


class _Placeholder:
    """Stands for a saved tensor. Once recomputed, that lives as long as its node needs it."""

    def __init__(self, tensor: Tensor) -> None:
        self.kind = tensor._spec.new()
        self.saved: SavedTensor | None = None


class _Finished(BaseException):
    """Ends a recomputation that has filled every placeholder."""


def _kept(arg: Any) -> Callable[[_Segment], Any]:
    """What gives an argument back, or raises if its values have been written to since."""
    if isinstance(arg, SparseTensor):
        wrap, values = arg._wrapping(), SavedForUser(arg._taped_part())
        return lambda segment: wrap(values.unpack(segment))
    if isinstance(arg, Tensor) and not arg.is_quantized:
        return SavedForUser(arg).unpack
    return lambda segment: arg


class _Segment:
    """One call of a checkpointed function."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        contexts: Sequence[Callable[[], Context]],
        stops_early: bool,
    ) -> None:
        self.function, self.contexts, self.stops_early = function, contexts, stops_early
        self.args = list(map(_kept, args))
        self.placeholders: list[weakref.ref[_Placeholder]] = []

    def name(self) -> str:
        return "checkpoint"

    def pack(self, tensor: Tensor) -> _Placeholder:
        placeholder = _Placeholder(tensor)
        self.placeholders.append(weakref.ref(placeholder))
        return placeholder

    def unpack(self, placeholder: _Placeholder) -> Tensor:
        if placeholder.saved is None:
            self._recompute()
        if placeholder.saved is None:
            raise CheckpointError("the function saved fewer tensors when it was recomputed")
        return placeholder.saved.unpack(None, self)

    def _recompute(self) -> None:
        with enable_grad():
            args = [restore(self) for restore in self.args]
        unfilled = self.placeholders[::-1]

        def fill(tensor: Tensor) -> Tensor:
            if not unfilled:
                raise CheckpointError("the function saved more tensors when it was recomputed")
            if placeholder := unfilled.pop()():
                if placeholder.kind is not tensor._spec.new():
                    raise CheckpointError("a recomputed tensor has another shape, dtype or device")
                placeholder.saved = SavedTensor(tensor)
            if self.stops_early and not unfilled:
                raise _Finished
            return tensor

        with contextlib.ExitStack() as stack:
            for context in self.contexts:
                stack.enter_context(context())
            with enable_grad(), saved_tensors_hooks(fill, lambda x: x), suppress(_Finished):
                self.function(*args)
