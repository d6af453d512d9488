"""Turning functional updates of an input back into writes, so that a cache's row costs one row.

PyTorch spells `cache[i] = row` as an updated copy of the whole cache, and a last `copy_` of that
into the input. Here the copy is a *branch*: a new storage whose contents start as the same version,
which costs nothing. Copying a branch back to where it left only hands its version over.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from stridewise._torch_backend.operators import sliced
from stridewise.capture.replay.steps import Version
from stridewise.capture.replay.tracer import Tracer
from stridewise.eager.core import layout
from stridewise.eager.core.storage import Storage
from stridewise.eager.core.tensor import Tensor

aten = torch.ops.aten

# These have a method that works in place.
INDEXED = (aten.index_put, aten.index_copy, aten.index_add, aten.scatter, aten.scatter_add)
# These put their second operand in place of a view of their first.
VIEWS: dict[Any, Callable[..., Tensor]] = {
    aten.select_scatter: Tensor.select,
    aten.slice_scatter: sliced,
}


class Departure(NamedTuple):
    """Where a branch left. Outside the footprint, it still has that version's contents."""

    version: Version | None
    footprint: tuple[Any, ...]


class Updates:
    def __init__(self, tracer: Tracer, targets: Iterable[Tensor]) -> None:
        """`targets` are the inputs that the region ends by writing to."""
        self._tracer = tracer
        self._originals = {x._storage: tracer.use_input(x)[0] for x in targets if x.numel()}
        self._departures: dict[Storage, Departure] = {}

    def trace(self, operator: Any, base: Any = None, /, *args: Any, **kwargs: Any) -> Tensor | None:
        """The result, if the operator updates a target or a branch of one."""
        kind = getattr(operator, "overloadpacket", None)
        if not (isinstance(base, Tensor) and self._version(base) and base.numel()):
            return None
        if kind is aten.copy_:
            return self._copy(base, args[0])
        if layout.may_overlap_itself(base.shape, base.stride()):
            return None
        if kind in INDEXED:
            updated: Tensor = getattr(self._branch(base), f"{kind.__name__}_")(*args, **kwargs)
            return updated
        if kind in VIEWS:
            branch = self._branch(base)
            self._copy(VIEWS[kind](branch, *args[1:], **kwargs), args[0])
            return branch
        return None

    def _version(self, tensor: Tensor) -> Version | None:
        storage = tensor._storage
        return storage.version if storage in self._departures else self._originals.get(storage)

    def _branch(self, tensor: Tensor) -> Tensor:
        version, footprint = self._version(tensor), _footprint(tensor)
        assert version is not None
        branch = self._tracer.pending(version)._alias(tensor._spec, tensor._offset)
        earlier = self._departures.get(tensor._storage)
        goes_on = earlier is not None and earlier.footprint == footprint
        self._departures[branch._storage] = (goes_on and earlier) or Departure(version, footprint)
        return branch

    def _copy(self, target: Tensor, source: Tensor) -> Tensor:
        departure = Departure(self._version(target), _footprint(target))
        if self._departures.get(source._storage) == departure and _place(source) == _place(target):
            return self._tracer._written(target, source._storage.version)
        return target.copy_(source)


def _place(tensor: Tensor) -> tuple[Any, ...]:
    steps = [step for size, step in zip(tensor.shape, tensor.stride()) if size > 1]
    return tensor._offset, tensor.shape, steps


def _footprint(tensor: Tensor) -> tuple[Any, ...]:
    """Which elements of its storage a tensor covers, in whatever order."""
    if tensor._spec.is_dense:
        return tensor._offset, tensor.numel()
    steps = [(step, size) for step, size in zip(tensor.stride(), tensor.shape) if size > 1]
    return tensor._offset, sorted(steps)
