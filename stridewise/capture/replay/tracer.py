"""Recording: an operation becomes a step, and its result a lazy tensor over a pending storage.

A view is only metadata, so it is not recorded. A write gives its storage a new version, which is
all the functionalization that is needed.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from stridewise.capture.replay.ranges import DEEPEST, UNKNOWN, Range, Ranges
from stridewise.capture.replay.reals import real_offset, real_spec
from stridewise.capture.replay.steps import Key, Step, Use, Version
from stridewise.capture.replay.trie import trie_of
from stridewise.eager.autograd.history import requires_grad
from stridewise.eager.capturing.effects import Varying
from stridewise.eager.capturing.reasons import OTHERWISE, Reason
from stridewise.eager.core import dtypes
from stridewise.eager.core.primitive import Attrs, Primitive
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.state import AUTOGRAD, CAPTURE, local
from stridewise.eager.core.storage import WEIGHT, Storage
from stridewise.eager.core.tensor import Tensor, wrap
from stridewise.eager.core.writes import WRITE
from stridewise.eager.runtime.memory import Array


class RunsEagerly(Exception):
    """An operation cannot be recorded. With no reason, that loses nothing worth reporting."""

    def __init__(self, reason: str | None = None, remedy: str = OTHERWISE) -> None:
        self.reason = None if reason is None else Reason(reason, remedy)


class Input:
    """A storage from outside the trace. It is taken as real, and its offset counts reals."""

    __slots__ = ("storage", "offset", "array", "version", "is_weight")

    def __init__(self, tensor: Tensor, version: Version) -> None:
        self.storage, self.offset = tensor._storage, real_offset(tensor)
        # Of the tensor that it was first seen through, or None.
        self.array: Array = None if tensor._spec.dtype.is_complex else tensor._array
        self.version = version
        # One that is being trained will not stay as it is.
        self.is_weight = self.storage.role is WEIGHT and not (
            local.state.allowed & AUTOGRAD and requires_grad(tensor)
        )


class Tracer:
    """Follows one path through a trie of traces, and adds to it where it is new."""

    backward_scope: Callable[[], AbstractContextManager[object]] | None = None
    writing: AbstractContextManager[object] = nullcontext()
    followed: Container[str] = ()  # The operations that a proof of a range may go through.

    def __init__(self, root: Step) -> None:
        self.start(root)

    def start(self, root: Step) -> None:
        self.step = root
        self.inputs: dict[Storage, Input] = {}  # In order of arrival.
        self.numbers: list[Any] = []
        self.sources: dict[int, tuple[int, int]] = {}  # Of those that effects gave, by position.
        # Weak, so that what the program has dropped by the time the trace runs is never stored.
        self.made: list[weakref.ref[Storage]] = []

    def record(self, primitive: Primitive, operands: Sequence[Any], attrs: Attrs) -> Any:
        uses: list[Any] = []
        numbers: list[Any] = []
        sources = {}
        for operand in operands:
            if not isinstance(operand, Tensor):
                if type(operand) is Varying:
                    sources[len(self.numbers) + len(numbers)] = operand.source
                    operand = operand.value
                if type(operand) is int and not -(2**63) <= operand < 2**63:
                    raise RunsEagerly("an integer does not fit in 64 bits", "pass it as a float")
                uses.append(operand.__class__)
                numbers += (operand.real, operand.imag) if type(operand) is complex else (operand,)
                continue
            storage = operand._storage
            if storage.recorder is self and storage.version is not None:
                uses.append((storage.version, operand._spec, operand._offset))
            else:
                uses.append(self.use_input(operand))
        key = (primitive, dtypes._default, *uses, *attrs.items())
        step = (
            self.step.children.get(key)
            or self._unpacked(key)
            or self.new_step(key, primitive, uses, attrs)
        )
        if step.to_check:
            self.check(step, operands)
        self.step = step
        self.numbers += numbers
        if sources:
            self.sources |= sources
        if primitive is WRITE:
            return self._written(operands[0], step.results[0])
        if step.several:
            return tuple(map(self.pending, step.results))
        return self.pending(step.results[0])

    def new_step(self, key: Any, primitive: Primitive, uses: list[Any], attrs: Attrs) -> Step:
        operands = [Use(*each) if isinstance(each, tuple) else each for each in uses]
        step = Step.operation(self.step, key, primitive, operands, attrs)
        self.prepare(step)
        return self._remembered(step)

    def _unpacked(self, key: Key) -> Step | None:
        trie = trie_of(self.step)
        return None if trie is None else trie.unpack(self.step, key)

    def _remembered(self, step: Step) -> Step:
        trie = trie_of(self.step)
        return step if trie is None else trie.add(step)

    def prepare(self, step: Step) -> None:
        """Called on a new step, before it joins the trie."""

    def check(self, step: Step, operands: Sequence[Any]) -> None:
        """Called each time that a step with `to_check` is taken."""

    def use_input(self, tensor: Tensor) -> tuple[Version | None, Spec, int]:
        spec = tensor._spec
        if not spec.numel:
            return None, spec, 0
        known = self.inputs.get(tensor._storage)
        if known is None:
            key = (real_spec(spec),)
            step = self.step.children.get(key) or self._unpacked(key)
            step = step or self._remembered(Step.input(self.step, *key))
            known = self.inputs[tensor._storage] = Input(tensor, step.results[0])
            self.step = step  # With no call since the input was added, where Ctrl-C could strike.
        return known.version, spec, real_offset(tensor) - known.offset

    def pending(self, version: Version) -> Tensor:
        spec = version.spec
        storage = Storage(None, version.nbytes, spec.device)
        storage.recorder, storage.keys, storage.version = self, CAPTURE, version
        self.made.append(weakref.ref(storage))
        return wrap(storage, spec)

    def _written(self, target: Tensor, version: Version) -> Tensor:
        storage = target._storage
        if version.origin is None:
            storage.version = version
        else:
            self.inputs[storage].version = version
            storage.recorder = self
            storage.keys |= CAPTURE
        return target

    def perform(self, effect: Callable[..., Sequence[Any]], args: Sequence[Any]) -> Sequence[Any]:
        raise RuntimeError("a decomposition must have no effects")

    def note_obstacle(self, reason: str) -> None:
        pass

    def note_warning(self) -> None:
        pass

    def look_at(self, tensor: Tensor, reason: str) -> Array:
        return tensor._read(reason)

    def size_from(self, count: Tensor, reason: str) -> int:
        return int(self.look_at(count, reason).item())

    def range_of(self, tensor: Tensor) -> Range:
        storage = tensor._storage
        version = storage.version if storage.recorder is self else None
        if version is None or version.spec.dtype is not tensor.dtype:
            return UNKNOWN
        use = Use(version, tensor._spec, tensor._offset)
        return Ranges(self.numbers, self.sources, self.followed, {}).of(use, DEEPEST)

    def uses(self, storage: Storage) -> bool:
        return storage.recorder is self or storage in self.inputs

    def flush(self, reason: str) -> None:
        raise RuntimeError(f"a decomposition must not read values: {reason}")
