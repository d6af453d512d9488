"""Weights that are views of one memory, so that a write through one name shows under the others."""

from __future__ import annotations

from collections.abc import Mapping

from stridewise.eager.core import dtypes
from stridewise.eager.core.storage import Storage
from stridewise.eager.core.tensor import Tensor, wrap
from stridewise.serialization.tree import byte_range

Group = dict[str, Tensor]  # The tensors on one storage, by name.


def groups_of(tensors: Mapping[str, Tensor]) -> list[Group]:
    groups: dict[Storage, Group] = {}
    for name, tensor in tensors.items():
        groups.setdefault(tensor._storage, {})[name] = tensor
    return list(groups.values())


def may_overlap(a: Tensor, b: Tensor) -> bool:
    """Whether the ranges of memory that they span have a byte in common."""
    starts, ends = zip(byte_range(a), byte_range(b))
    return a._storage is b._storage and bool(max(starts) < min(ends))


def memory_of(group: Group) -> tuple[Tensor, dict[str, int]]:
    """The bytes that a group spans, and at which of them each tensor starts."""
    tensors = list(group.values())
    starts, ends = zip(*map(byte_range, tensors))
    first = min(starts) - min(starts) % max(each.element_size() for each in tensors)
    spec = tensors[0]._spec.new((max(ends) - first,), dtypes.uint8)
    offsets = {name: start - first for name, start in zip(group, starts)}
    return wrap(tensors[0]._storage, spec, first), offsets


def copied(group: Group) -> Group:
    """The same views, of a copy of their memory."""
    memory, starts = memory_of(group)
    copy = memory.clone()
    return {
        name: copy._alias(x._spec, starts[name] // x.element_size()) for name, x in group.items()
    }
