"""Copies of shared memory, which another library may change before a deferred read runs."""

from __future__ import annotations

from typing import Any

from stridewise.eager.core.storage import Storage
from stridewise.eager.core.tensor import Tensor, wrap
from stridewise.eager.runtime.backends import backend_of
from stridewise.eager.runtime.memory import Array


def snapshot(tensor: Tensor) -> Tensor:
    """A copy with the same strides."""
    spec = tensor._spec
    backend = backend_of(spec.device)
    copy = backend.allocate(spec.new((spec.span,)))
    backend.assign(copy.view(_bits(tensor).dtype), _bits(tensor))
    return wrap(Storage(copy, copy.nbytes, spec.device), spec)


class Snapshots:
    """Reads that find the same bytes get the same copy, so that the graph sees one input."""

    def __init__(self) -> None:
        self._latest: dict[tuple[Any, ...], Tensor] = {}

    def of(self, tensor: Tensor) -> Tensor:
        key = (tensor._storage, tensor._spec, tensor._offset)
        copy = self._latest.get(key)
        if copy is None or not _have_same_bits(copy, tensor):
            copy = self._latest[key] = snapshot(tensor)
        return copy


def _have_same_bits(a: Tensor, b: Tensor) -> bool:
    with backend_of(a.device).selected():
        return bool((_bits(a) == _bits(b)).all())


def _bits(tensor: Tensor) -> Array:
    """All the memory from a tensor's first element to its last, as integers."""
    itemsize = tensor.dtype.itemsize
    start = tensor._offset * itemsize
    return tensor._storage.bytes()[start : start + tensor._spec.span * itemsize].view(
        f"u{min(itemsize, 8)}"
    )
