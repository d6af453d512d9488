"""Tensors that are kept for the backward pass."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from stridewise.eager.autograd.history import gradient_edge, set_producer
from stridewise.eager.autograd.modes import GradMode
from stridewise.eager.autograd.nodes import Edge
from stridewise.eager.core.state import AUTOGRAD, TRANSFORM, ThreadState, local
from stridewise.eager.core.tensor import Tensor


class Saver(Protocol):
    def name(self) -> str:
        """What errors call it."""


Original = Callable[[], Tensor | None]  # A weak reference.


class Rebindings:
    """Counts assignments to `.data`, so that those who saved many tensors need not look at each."""

    count = 0


class SavedTensor:
    """A tensor's values. It holds no history, so it makes no cycle.

    An operand is saved as itself: if it is given other `.data`, the backward pass sees that.
    """

    __slots__ = ("alias", "version", "original")

    def __init__(self, tensor: Tensor, is_operand: bool = False) -> None:
        self.original: Original | None = weakref.ref(tensor) if is_operand else None
        self.alias = tensor._alias(tensor._spec, tensor._offset)
        self.alias._array = tensor._array
        self.version = tensor._version
        tensor._storage.saves += 1

    def __del__(self) -> None:
        if type(self) is SavedTensor:
            self.alias._storage.saves -= 1

    def unpack(self, edge: Edge | None, saver: Saver) -> Tensor:
        """The tensor again; tied to `edge` if the backward pass is itself being recorded."""
        values = self._values(saver)
        if edge is None or not local.state.allowed & AUTOGRAD:
            return values
        tied = values._alias(values._spec, values._offset)
        set_producer(tied, edge)
        return tied

    def current(self) -> Tensor:
        alias, original = self.alias, self.original and self.original()
        if original is None or alias._storage.keys & TRANSFORM:
            return alias
        is_same = original._storage is alias._storage and original._spec is alias._spec
        if is_same and original._offset == alias._offset:
            return alias
        return original._alias(original._spec, original._offset)

    def _values(self, saver: Saver) -> Tensor:
        alias = self.current() if Rebindings.count else self.alias
        if alias._version != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: {alias.dtype.name}{list(alias.shape)}, saved by "
                f"{saver.name()}, is at version {alias._version}; expected version {self.version}"
            )
        return alias


class PackedTensor(SavedTensor):
    """A tensor that `saved_tensors_hooks` has turned into something else, so it has no alias."""

    __slots__ = ("packed", "unpack_hook")

    def __init__(
        self, tensor: Tensor, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]
    ) -> None:
        with GradMode(False):
            self.packed, self.unpack_hook = pack(tensor.detach()), unpack

    def _values(self, saver: Saver) -> Tensor:
        values = self.unpack_hook(self.packed)
        if not isinstance(values, Tensor):
            raise TypeError(f"an unpack hook must return a Tensor, not {type(values).__name__}")
        return values.detach()


def save(tensor: Tensor, is_operand: bool = False) -> SavedTensor:
    hooks = local.state.saving_hooks
    # Packing would detach a transform's tensor from the levels below it.
    if hooks is None or tensor._storage.keys & TRANSFORM:
        return SavedTensor(tensor, is_operand)
    return PackedTensor(tensor, *hooks)


class saved_tensors_hooks(contextlib.ContextDecorator):
    """Keep `pack_hook(tensor)` for each saved tensor, and restore it with `unpack_hook`."""

    def __init__(
        self, pack_hook: Callable[[Tensor], Any], unpack_hook: Callable[[Any], Tensor]
    ) -> None:
        self.pack_hook, self.unpack_hook = pack_hook, unpack_hook
        self._outer: dict[ThreadState, list[Any]] = {}

    def __enter__(self) -> None:
        state = local.state
        self._outer.setdefault(state, []).append(state.saving_hooks)
        state.saving_hooks = self.pack_hook, self.unpack_hook

    def __exit__(self, *exception: object) -> None:
        state = local.state
        state.saving_hooks = self._outer[state].pop()


class save_on_cpu(saved_tensors_hooks):
    """Keep saved tensors in the host's memory until they are needed. `pin_memory` is a hint."""

    def __init__(self, pin_memory: bool = False, device_type: str = "cuda") -> None:
        super().__init__(
            lambda tensor: (tensor.cpu(), tensor.device), lambda kept: kept[0].to(kept[1])
        )


class SavedForUser:
    """A tensor that goes back to a user's code: with its history, and if possible as itself."""

    __slots__ = ("values", "original", "edge")

    def __init__(self, tensor: Tensor, is_result: bool = False) -> None:
        self.values, self.original = save(tensor, not is_result), weakref.ref(tensor)
        self.edge = None if is_result else gradient_edge(tensor)

    def unpack(self, saver: Saver, result_edge: Edge | None = None) -> Tensor:
        """The saver supplies the edge of its own result, since keeping that would be a cycle."""
        with GradMode(True):
            tied = self.values.unpack(result_edge or self.edge, saver)
        original = self.original()
        return original if original is not None and original._storage is tied._storage else tied


def freed_error(saver: Saver) -> RuntimeError:
    return RuntimeError(
        f"Trying to backward through the graph a second time, but what {saver.name()} saved has "
        "been freed; pass retain_graph=True to the first call"
    )
