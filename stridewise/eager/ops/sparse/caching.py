"""What follows from indices alone is worked out once, and kept until they change.

It is filed under their storage, so every sparse tensor that is made of the same indices finds it.
"""

from __future__ import annotations

import weakref
from typing import TypeVar

from stridewise.eager import pytree
from stridewise.eager.capturing import effects
from stridewise.eager.capturing.trust import internal, trusted
from stridewise.eager.core.state import TRANSFORM, local, recording
from stridewise.eager.core.storage import Storage
from stridewise.eager.hints import Any, Callable, Sequence, Size, Tensor
from stridewise.eager.runtime.backends import backend_of
from stridewise.eager.runtime.memory import Array

R = TypeVar("R")
Parts = tuple[Tensor, ...]
MOST_ENTRIES = 32  # For one storage, which may hold the indices of many tensors.

_entries: weakref.WeakKeyDictionary[Storage, dict[object, Entry]] = weakref.WeakKeyDictionary()


class Entry:
    """A result, which expires when its indices are written, or one of its own tensors is."""

    def __init__(self, parts: Parts, compares: bool) -> None:
        self.result: Any = None
        self._has_expired = False
        self._own: list[Storage] = []
        self._sources = [weakref.ref(part._storage) for part in parts]
        for part in parts:
            part._storage.add_dependent(self)
        # NumPy tells no one of its writes, so memory that it shares is compared with a copy.
        self._compares = compares
        self._copies = _copies_of(parts) if compares and not is_watched(parts) else None

    def keep(self, result: Any) -> None:
        leaves = pytree.flatten(result, pytree.exact)
        self._own = [each._storage for each in leaves if isinstance(each, Tensor)]
        for storage in self._own:
            storage.add_dependent(self)
        self.result = None if self._has_expired else result

    def expire(self) -> None:
        self._has_expired, self.result, self._own, self._copies = True, None, [], None

    def is_orphaned(self) -> bool:
        return any(source() is None for source in self._sources)

    def is_current(self, parts: Parts) -> bool:
        if not all(storage.is_watched for storage in self._own):
            return False
        if (copies := self._copies) is None:
            return not self._compares or is_watched(parts)
        with backend_of(parts[0].device).selected():
            is_same = all((x._raw_array() == copy).all() for x, copy in zip(parts, copies))
        if is_same and is_watched(parts):
            self._copies = None
        return is_same


def _copies_of(parts: Parts) -> list[Array]:
    with backend_of(parts[0].device).selected():
        return [part._raw_array().copy() for part in parts]


def is_watched(parts: Sequence[Tensor]) -> bool:
    """Whether every write to the indices is seen."""
    return all(part._storage.is_watched for part in parts)


def derived(function: Callable[..., R], parts: Parts, grid: Size, *options: Any) -> R:
    """`function(parts, grid, *options)`, which must be trusted, and give only new tensors.

    Direct calls look it up among their guards, so they serve any pattern.
    """
    result: R | None = None
    if are_settled(parts):
        result = effects.guarded(looked_up, function, grid, options, True, *parts)
    return _recorded(function, grid, options, *parts) if result is None else result


@internal
def are_settled(parts: Parts) -> bool:
    """Whether the indices have values, which a later call could find before it starts."""
    watcher = local.state.watcher
    return all(
        part._storage.recorder is None
        and not (part._storage.keys & TRANSFORM or part.is_meta)
        and (watcher is None or watcher.is_as_found(part))
        for part in parts
    )


def looked_up(
    function: Callable[..., Any], grid: Size, options: Any, compares: bool, *parts: Tensor
) -> Any:
    """The result, or None for bad indices. Unless it `compares`, it misses NumPy's writes."""
    try:
        with recording(local.state, None):
            return _cached(function, parts, grid, options, compares, None)
    except RuntimeError:
        return None


@trusted
def _recorded(function: Callable[..., R], grid: Size, options: Any, *parts: Tensor) -> R:
    """Indices that a compiled call makes become part of its graph, but only once."""
    recorder, storages = local.state.recorder, [part._storage for part in parts]
    is_plain = all(x.recorder is None or x.version is not None for x in storages)
    if recorder is None or local.state.level is not None or not (is_plain and is_watched(parts)):
        return function(parts, grid, *options)
    moment = weakref.ref(recorder), *[storage.version for storage in storages]
    result: R = _cached(function, parts, grid, options, False, moment)
    return result


def _cached(
    function: Callable[..., Any], parts: Parts, grid: Size, options: Any, compares: bool, when: Any
) -> Any:
    places = [(weakref.ref(part._storage), part._spec, part._offset) for part in parts]
    key = function, grid, options, compares, when, *places
    entries = _entries.setdefault(parts[-1]._storage, {})
    entry = entries.get(key)
    if entry is not None and (result := entry.result) is not None and entry.is_current(parts):
        return result
    for stale in [each for each, entry in list(entries.items()) if entry.is_orphaned()]:
        entries.pop(stale, None)
    if len(entries) >= MOST_ENTRIES:
        entries.clear()
    entry = Entry(parts, compares)
    entry.keep(result := function(parts, grid, *options))
    entries[key] = entry
    return result
