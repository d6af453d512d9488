"""A run of steps in a small part of their memory.

Most of a step is the same at all sizes. That part, its outline, is one object for all the traces
of a function. The rest is a few pointers in one flat tuple.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from stridewise.capture.replay.steps import Key, Step, Use, Version
from stridewise.eager.capturing.source import SourceLine
from stridewise.eager.core.devices import Device
from stridewise.eager.core.dtypes import DType
from stridewise.eager.core.primitive import Primitive


class Outline(NamedTuple):
    """A step without its specs, offsets and attributes' values. Versions appear as numbers."""

    primitive: Primitive | None
    default_dtype: DType | None
    operands: tuple[int | type | None, ...]
    attr_names: tuple[str, ...]
    origins: tuple[int | None, ...]  # For each result, the first version of its outside storage.
    several: bool
    promoted: DType | None
    source: SourceLine
    device: Device | None
    inputs_before: int
    numbers_before: int
    to_check: tuple[int, ...]
    is_routine: bool
    weight: int


class PackedSteps:
    """Steps of which each is the child of the one before."""

    __slots__ = ("_outlines", "_details")

    def __init__(self, steps: Sequence[Step], shared: dict[Any, Any]) -> None:
        """Of equal outlines, the one in `shared` is used."""
        self._outlines = tuple([shared.setdefault(each, each) for each in map(_outline, steps)])
        self._details = tuple([detail for step in steps for detail in _details(step)])

    def unpack(self, parent: Step) -> list[Step]:
        """Equal steps, behind a step that is equal to the one that they were behind."""
        versions, details, steps = _versions_up_to(parent), iter(self._details), []
        for outline in self._outlines:
            parent = _unpacked(outline, details, parent, versions)
            steps.append(parent)
        return steps


def _outline(step: Step) -> Outline:
    operands = [
        (each.version.number if each.version else None) if isinstance(each, Use) else each
        for each in step.operands
    ]
    origins = [each.origin.versions_before if each.origin else None for each in step.results]
    return Outline(
        step.primitive, step.key[1] if step.primitive else None, tuple(operands),
        tuple(step.attrs), tuple(origins), step.several, step.promoted, step.source, step.device,
        step.inputs_before, step.numbers_before, step.to_check, step.is_routine, step.weight,
    )  # fmt: skip


def _details(step: Step) -> Iterator[Any]:
    for each in step.operands:
        if isinstance(each, Use):
            yield from (each.spec, each.offset)
    yield from step.attrs.values()
    yield from [version.spec for version in step.results]


def _versions_up_to(last: Step) -> list[Version]:
    """All of a trace's versions, each at its number."""
    versions: list[Version] = []
    step: Step | None = last
    while step is not None:
        versions += step.results[::-1]
        step = step.parent
    return versions[::-1]


def _unpacked(
    outline: Outline, details: Iterator[Any], parent: Step, versions: list[Version]
) -> Step:
    """The step's results join `versions`. This runs for each operation of a call, so it is flat."""
    step = Step.__new__(Step)
    (
        step.primitive, default_dtype, numbers, attr_names, origins, step.several, step.promoted,
        step.source, step.device, step.inputs_before, step.numbers_before, step.to_check,
        step.is_routine, step.weight,
    ) = outline  # fmt: skip
    step.parent, step.depth, step.versions_before = parent, parent.depth + 1, len(versions)
    step.children, step.branch, step.ending = {}, None, None
    operands: list[Any] = []
    for each in numbers:
        if isinstance(each, type):
            operands.append(each)
        else:
            version = None if each is None else versions[each]
            operands.append(tuple.__new__(Use, (version, next(details), next(details))))
    step.operands, step.attrs = operands, dict(zip(attr_names, details)) if attr_names else {}
    for number in origins:
        origin = None if number is None else versions[number].step if step.primitive else step
        versions.append(Version(step, len(versions), next(details), origin))
    step.results = tuple(versions[step.versions_before :])
    key: Key = (step.primitive, default_dtype, *operands, *step.attrs.items())
    step.key = key if step.primitive else (step.results[0].spec,)
    return step
