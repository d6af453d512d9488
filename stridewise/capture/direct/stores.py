"""What a call has changed, of the objects that are older than it. An entry repeats the stores."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from stridewise.capture.direct import natives
from stridewise.capture.direct.classes import ABSENT, is_fixed, look_up
from stridewise.capture.direct.places import Elements, Field, Item, Place, Removal, Source
from stridewise.capture.direct.script import NotProved
from stridewise.eager.core.tensor import Tensor

if TYPE_CHECKING:
    from stridewise.capture.direct.guards import Guards

CHANGES_OBJECTS = "it changes Python objects in a way that only running it can repeat"

PRESENT = object()  # All that was read of a place is that it holds something.

Store = tuple[Item | Field | Elements | Removal, Any]  # With the value that it gets.
IsSame = Callable[[Any, Any], bool]


def lasting_stores(guards: Guards) -> list[Store]:
    """What the call has left in older objects. A change that no store would repeat refuses."""
    stores: list[Store] = [*_of_places(guards)]
    for source in guards.sources.values():
        if source.is_open and source.is_moved_on:
            raise NotProved(f"{CHANGES_OBJECTS}: {source.label}")
        if source.is_open and not has_contents(source, source.original, guards.numbers.is_same):
            stores += _of_open_container(guards, source)
        elif source.appended and not source.is_open:
            added = natives.contents_of(source.value)[source.length :]
            if len(added) != source.appended:  # Another thread has been at it.
                raise NotProved(f"{CHANGES_OBJECTS}: {source.label}")
            stores.append((Elements(guards.script, source, 0, None), added))
    return stores


def _of_places(guards: Guards) -> Iterator[Store]:
    for expression, (place, old) in guards.reads.items():
        if not (place.owner.is_open and isinstance(place, Item)):
            _refuse_changed(guards, place, old, is_written=expression in guards.writes)
    items = [(id(x.owner), x.key) for x in guards.writes.values() if isinstance(x, Item)]
    if len(set(items)) < len(items):  # As 1 and True are. A counter would be raised twice.
        raise NotProved("it writes to one item under two keys")
    for expression, place in guards.writes.items():
        is_guarded, new = expression in guards.reads, place.current()
        if is_guarded and place.owner.is_moved_on:  # The store may undo the effect.
            raise NotProved(f"{CHANGES_OBJECTS}: {place.owner.label}")
        if place.owner.is_open and isinstance(place, Item):
            continue
        if is_guarded and guards.numbers.is_same(guards.reads[expression][1], new):
            continue
        if new is ABSENT:
            raise NotProved(CHANGES_OBJECTS)
        yield place, new


def _of_open_container(guards: Guards, source: Source) -> list[Store]:
    """All that it held is guarded, so a later call needs just the same changes."""
    base, old = natives.container_of(source.value), source.original
    if not source.name.isidentifier() or not (base is list or base in natives.MAPPINGS):
        raise NotProved(f"{CHANGES_OBJECTS}: {source.label}")
    staying = set(map(id, natives.contents_of(source.value)))
    for each in natives.contents_of(old):
        if id(each) not in staying:
            refuse_visible_end(each)
    if base is list:
        return _of_list(guards, source, old, natives.contents_of(source.value))
    new = dict(base.items(source.value))
    keys = [key for key in old if key in new] + [key for key in new if key not in old]
    if not all(map(guards.is_key, [*old, *new])) or not all(map(natives.is_same_plain, keys, new)):
        raise NotProved(f"{CHANGES_OBJECTS}: {source.label}")
    script, names = guards.script, {key: str(guards.name_of(key)) for key in [*old, *new]}
    stores: list[Store] = [(Removal(script, source, names[x]), None) for x in old if x not in new]
    for key, value in new.items():
        if not guards.numbers.is_same(old.get(key, ABSENT), value):
            stores.append((Item(script, source, key, names[key]), value))
    return stores


def _of_list(guards: Guards, source: Source, old: list[Any], new: list[Any]) -> list[Store]:
    """Only what has changed is stored, since other threads may be changing the rest."""
    script = guards.script
    changed = [at for at, pair in enumerate(zip(old, new)) if not guards.numbers.is_same(*pair)]
    stores: list[Store] = [(Elements(script, source, at, at + 1), [new[at]]) for at in changed]
    if len(new) != len(old):
        stop = len(old) if len(new) < len(old) else None
        stores.append((Elements(script, source, len(new), stop), new[len(old) :]))
    return stores


def has_contents(source: Source, expected: Any, is_same: IsSame) -> bool:
    found, expected = natives.contents_of(source.value), natives.contents_of(expected)
    return len(found) == len(expected) and all(map(is_same, found, expected))


def refuse_other_contents(source: Source, expected: Any, is_same: IsSame) -> None:
    if not has_contents(source, expected, is_same):
        raise NotProved(f"{CHANGES_OBJECTS}: {source.label}")


def refuse_visible_end(dropped: Any) -> None:
    """A direct call would drop it later than the function does."""
    has_finalizer = look_up(type(dropped), "__del__") is not ABSENT
    is_fleeting = not (issubclass(type(dropped), Tensor) or is_fixed(dropped))
    if is_fleeting and (has_finalizer or weakref.getweakrefcount(dropped)):
        raise NotProved("it drops an object whose end can be seen")


def _refuse_changed(guards: Guards, place: Place, old: Any, is_written: bool) -> None:
    new = place.current()
    is_kept = new is not ABSENT if old is PRESENT else guards.numbers.is_same(old, new)
    if not (is_kept or is_written):
        key = place.key if isinstance(place, Item) else None
        label = f"`{key}`" if type(key) is str else place.owner.label
        raise NotProved(f"{CHANGES_OBJECTS}: {label}")
