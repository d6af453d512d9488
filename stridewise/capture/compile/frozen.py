"""Keeping what was made of weights for just as long as they do not change.

A storage tells its `Prepared` values of every write, and of every way out of our sight. Where a
change could go unseen, they are made again for each call. So freezing never changes a result; a
bad guess at what is a weight only costs time, until the trace is compiled without it.

A narrowed copy can be made only of some values. So a graph that reads one is chosen only once the
copy is at hand.
"""

from __future__ import annotations

import collections
import functools
import threading
import weakref
from collections.abc import Collection, MutableMapping, Sequence
from typing import Any, ClassVar

import numpy as np

from stridewise.eager.core.storage import Storage
from stridewise.eager.runtime import platform
from stridewise.eager.runtime.memory import Array
from stridewise.passes.freezing.preparations import Inexact, Narrowed, Preparation, are_narrow
from stridewise.passes.freezing.rewrite import LEAST_NARROWED

WORTHWHILE_CALLS = 16  # Preparing takes about as long as it saves in so many.
MOST_WASTED = 3  # So many times weights may change sooner than that.
SAMPLED = 32  # Elements of a weight, to guess whether it is narrow.

_lock = threading.RLock()
platform.release_in_children(_lock)


class Prepared:
    """One preparation of particular weights. All graphs that need it share it."""

    _known: ClassVar[MutableMapping[object, Prepared]] = weakref.WeakValueDictionary()

    def __init__(self, storages: Sequence[Storage]) -> None:
        self.array: Array = None
        self.is_current = True
        self.users: list[weakref.ref[Arguments]] = []
        own = weakref.ref(self)
        self._deaths = [weakref.ref(each, functools.partial(_expire, own)) for each in storages]
        for storage in storages:
            storage.add_dependent(self)

    @classmethod
    def of(
        cls, preparation: Preparation, storages: list[Storage], places: object, arrays: list[Array]
    ) -> tuple[Prepared, Array, bool]:
        """With its array, and whether that had to be made."""
        key = preparation.key, places
        known = cls._known.get(key)
        if known is not None and (array := known.array) is not None and known.is_current:
            return known, array, False
        made = cls._known[key] = cls(storages)  # First, so that it hears of a write meanwhile.
        made.array = array = preparation(arrays)
        if not (made.is_current and all(storage.is_watched for storage in storages)):
            made.expire()
        return made, array, True

    def expire(self) -> None:
        self.is_current, self.array = False, None
        for user in self.users:
            if (arguments := user()) is not None:
                arguments.arrays = None


def _expire(reference: weakref.ref[Prepared], dead: object) -> None:
    if (prepared := reference()) is not None:
        prepared.expire()


class Arguments:
    """All that one graph needs of particular weights. It has no arrays once any has expired."""

    __slots__ = ("arrays", "calls", "_parts", "__weakref__")

    def __init__(self, parts: list[Prepared], arrays: list[Array]) -> None:
        self.arrays: list[Array] | None = arrays
        self.calls, self._parts = 0, parts
        for part in parts:
            part.users = [*[each for each in part.users if each()], weakref.ref(self)]
        if not all(part.is_current for part in parts):
            self.arrays = None


class FrozenWeights:
    """The inputs that a trace's graph takes beyond the trace's own."""

    def __init__(self, preparations: list[Preparation]) -> None:
        self.preparations = preparations
        self.positions = sorted({at for each in preparations for at in each.takes})
        self.key = FrozenWeights, *[(each.key, each.takes) for each in preparations]
        self._changing: set[int] = set()  # The positions of weights that were not worth freezing.
        self.is_wasteful = False
        self.narrows = any(isinstance(each.form, Narrowed) for each in preparations)
        self._reserved = threading.local()
        self._wasted = 0
        self._arguments: dict[tuple[int, ...], Arguments] = {}

    def __call__(
        self, storages: Sequence[Storage], offsets: Sequence[int], arrays: list[Array]
    ) -> list[Array]:
        """The storages and offsets are those at `positions`. The arrays are all the graph's."""
        reserved: list[Array] | None = vars(self._reserved).pop("arrays", None)
        if reserved is not None:
            return reserved
        if (prepared := self.at_hand(storages, offsets)) is not None:
            return prepared
        with _lock:
            places = dict(zip(self.positions, zip(storages, offsets)))
            return self._prepare((*map(id, storages), *offsets), places, arrays)

    def at_hand(self, storages: Sequence[Storage], offsets: Sequence[int]) -> list[Array] | None:
        """The same, if nothing has to be made."""
        known = self._arguments.get((*map(id, storages), *offsets))
        if known is None or (prepared := known.arrays) is None:
            return None
        known.calls += 1
        return prepared

    def reserve(
        self, storages: Sequence[Storage], offsets: Sequence[int], arrays: list[Array]
    ) -> bool:
        """Whether these weights can be narrowed. If so, that is what this thread is given next."""
        self._reserved.arrays = None
        if not all(storage.is_watched for storage in storages):
            return False
        try:
            self._reserved.arrays = self(storages, offsets, arrays)
        except Inexact:
            return False
        return True

    @property
    def wasted_positions(self) -> Collection[int]:
        """Those of the weights that it has given up on."""
        return (self._changing or self.positions) if self.is_wasteful else ()

    @property
    def arrays(self) -> list[Array]:
        """All that it keeps now."""
        return [array for each in list(self._arguments.values()) for array in each.arrays or ()]

    def _prepare(
        self, key: tuple[int, ...], places: dict[int, tuple[Storage, int]], arrays: list[Array]
    ) -> list[Array]:
        expired = [each for each in self._arguments.values() if each.arrays is None]
        is_slice = any(offset for _, offset in places.values())  # Where a whole weight once was.
        was_wasted = is_slice or any(each.calls < WORTHWHILE_CALLS for each in expired)
        parts, prepared = [], []
        for preparation in self.preparations:
            own = [places[at] for at in preparation.takes]
            where = tuple([(id(storage), offset) for storage, offset in own])
            weights = [arrays[at] for at in preparation.takes]
            part, array, is_new = Prepared.of(preparation, [x for x, _ in own], where, weights)
            parts.append(part)
            prepared.append(array)
            self._changing.update(preparation.takes if is_new and was_wasted else ())
        self._wasted = self._wasted + 1 if was_wasted else max(self._wasted - bool(expired), 0)
        self.is_wasteful |= self._wasted >= MOST_WASTED
        current = {key: each for key, each in self._arguments.items() if each.arrays is not None}
        self._arguments = current | {key: Arguments(parts, prepared)}
        return prepared


def seems_narrow(storage: Storage) -> bool:
    """Whether some of its words are bfloat16 numbers if read as float32, and not just zeros."""
    count, rest = divmod(storage.nbytes(), 4)
    if rest or count < LEAST_NARROWED or not isinstance(storage.memory, np.ndarray):
        return False
    sample = storage.bytes().view(np.uint32)[:: count // SAMPLED + 1]
    return are_narrow(sample) and bool(sample.any())


def mixed_with_changes(preparations: list[Preparation], seen: dict[Any, Any]) -> set[int]:
    """The positions of weights that an earlier trace put through the same work with other numbers.

    `weight / len(x)` and `zeros(len(x), n) @ weight` would need a copy for every length.
    """
    numbers = collections.defaultdict(list)
    for each in preparations:
        numbers[each.takes, each.outline].append(each.constants)
    changed = [key for key, own in numbers.items() if seen.setdefault(key, {*own}) != {*own}]
    return {at for takes, _ in changed for at in takes}
