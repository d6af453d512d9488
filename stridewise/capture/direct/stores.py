"""What a call has changed, of the objects that are older than it. An entry repeats the stores."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from stridewise.capture.direct import natives
from stridewise.capture.direct.classes import ABSENT
from stridewise.capture.direct.places import Item, Place, Source
from stridewise.capture.direct.script import NotProved

CHANGES_OBJECTS = "it changes Python objects in a way that only running it can repeat"

PRESENT = object()  # All that was read of a place is that it holds something.


def lasting_stores(
    sources: Iterable[Source], reads: Mapping[str, tuple[Place, Any]], writes: Mapping[str, Place]
) -> list[tuple[Place, Any]]:
    """What the call has left in the places that it wrote. Any other change refuses."""
    guarded = dict(reads)  # Each place that a guard reads, with what it held.
    for expression, place in writes.items():
        if place.owner.is_open and isinstance(place, Item):
            guarded[expression] = place, place.original()
    for expression, (place, old) in guarded.items():
        _refuse_changed(place, old, is_written=expression in writes)
        if expression in writes and place.owner.is_moved_on:  # The store may undo the effect.
            raise NotProved(f"{CHANGES_OBJECTS}: {place.owner.label}")
    stores = [
        (place, place.current())
        for expression, place in writes.items()
        if not (expression in guarded and natives.is_same(guarded[expression][1], place.current()))
    ]
    if any(value is ABSENT for _, value in stores):
        raise NotProved(CHANGES_OBJECTS)
    for source in sources:
        if source.is_open and source.is_moved_on:
            raise NotProved(f"{CHANGES_OBJECTS}: {source.label}")
        if source.is_open and source.is_written and isinstance(source.original, dict):
            own = {x.key: new for x, new in stores if x.owner is source and isinstance(x, Item)}
            refuse_other_contents(source, source.original | own)
        elif source.is_open:
            refuse_other_contents(source, source.original)
    return stores


def has_contents(source: Source, expected: Any) -> bool:
    found, expected = natives.contents_of(source.value), natives.contents_of(expected)
    return len(found) == len(expected) and all(map(natives.is_same, found, expected))


def refuse_other_contents(source: Source, expected: Any) -> None:
    if not has_contents(source, expected):
        raise NotProved(f"{CHANGES_OBJECTS}: {source.label}")


def _refuse_changed(place: Place, old: Any, is_written: bool) -> None:
    """A place may be given another object. With another value, the next call would be a miss."""
    new = place.current()
    if old is PRESENT:
        is_kept = new is not ABSENT
    else:
        is_object = old is not ABSENT and type(old) not in natives.VALUES
        is_kept = natives.is_same(old, new) or (is_written and is_object)
    if not is_kept:
        key = place.key if isinstance(place, Item) else None
        label = f"`{key}`" if type(key) is str else place.owner.label
        raise NotProved(f"{CHANGES_OBJECTS}: {label}")
