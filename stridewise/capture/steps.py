"""Traces, stored as a trie: calls that do the same things walk the same steps.

Whatever is worked out about an operation is kept on its step, so the next call only looks it up.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from stridewise.eager.devices import Device
from stridewise.eager.dtypes import DType
from stridewise.eager.elementwise import Elementwise
from stridewise.eager.primitive import Attrs, Primitive
from stridewise.eager.source import SourceLine, user_line
from stridewise.eager.spec import OperandSpec, Spec
from stridewise.eager.writes import WRITE


class Version:
    """The contents of one storage at one moment."""

    __slots__ = ("step", "spec", "nbytes", "origin")

    def __init__(self, step: Step, spec: Spec, origin: Step | None = None) -> None:
        self.step = step  # What produced it.
        self.spec = spec  # Of the tensor that the storage was made for, or was first seen through.
        self.nbytes = spec.span * spec.dtype.itemsize
        self.origin = origin  # For a storage from outside the trace, the step that brought it in.


class Use(NamedTuple):
    """A tensor operand. An offset into an outside storage counts from where it was first seen."""

    version: Version | None  # None for a tensor without elements.
    spec: Spec
    offset: int


class Step:
    """An operation; with no primitive, the arrival of an input; with no parent, the start."""

    __slots__ = (
        "primitive", "operands", "attrs", "results", "several", "promoted", "source", "depth",
        "inputs_before", "numbers_before", "to_check", "is_routine", "weight", "children",
        "graphs", "device",
    )  # fmt: skip

    def __init__(
        self,
        parent: Step | None = None,
        primitive: Primitive | None = None,
        operands: Sequence[Use | type] = (),
        attrs: Attrs | None = None,
    ) -> None:
        self.primitive, self.operands, self.attrs = primitive, operands, attrs or {}
        self.results: tuple[Version, ...] = ()
        self.several = False
        self.promoted: DType | None = None
        self.source: SourceLine = user_line()
        self.depth: int = parent.depth + 1 if parent else 0
        self.device: Device | None = parent.device if parent else None  # Where the trace computes.
        # How many inputs, and how many Python numbers, the trace has taken before this step.
        self.inputs_before: int = parent.inputs_before + parent.is_input if parent else 0
        self.numbers_before: int = parent.numbers_before + parent.count_numbers() if parent else 0
        self.to_check: tuple[int, ...] = ()  # The operands whose values may make it fail.
        self.is_routine = False  # Taking it again needs nothing but a pending result.
        self.weight = 0  # Bounds the work of computing this step by itself.
        self.children: dict[tuple[Any, ...], Step] = {}
        self.graphs: dict[Any, Any] = {}  # What has been compiled of the trace that ends here.

    @classmethod
    def input(cls, parent: Step, spec: Spec) -> Step:
        step = cls(parent)
        step.results = (Version(step, spec, origin=step),)
        return step

    @classmethod
    def operation(
        cls, parent: Step, primitive: Primitive, operands: Sequence[Use | type], attrs: Attrs
    ) -> Step:
        """Raises what the primitive's shape rule raises."""
        step = cls(parent, primitive, operands, attrs)
        result = primitive.infer(step.specs, attrs)
        step.several = isinstance(result, tuple)
        if primitive is WRITE:
            old = step.reads[0]
            step.results = (Version(step, old.spec, old.origin),)
        else:
            step.results = tuple(
                Version(step, spec) for spec in (result if step.several else [result])
            )
        step.device = step.results[0].spec.device
        if isinstance(primitive, Elementwise):
            step.promoted = primitive.promoted(step.specs)
        return step

    @property
    def is_input(self) -> bool:
        return self.primitive is None and bool(self.results)

    @property
    def specs(self) -> list[OperandSpec]:
        return [each.spec if isinstance(each, Use) else each for each in self.operands]

    @property
    def reads(self) -> list[Version]:
        return [each.version for each in self.operands if isinstance(each, Use) and each.version]

    def count_numbers(self) -> int:
        return sum(isinstance(each, type) for each in self.operands)


def steps_behind(versions: Iterable[Version]) -> list[Step]:
    """The steps that the versions depend on, in the order in which they were recorded."""
    found: set[Step] = set()
    waiting = [version.step for version in versions]
    while waiting:
        step = waiting.pop()
        if step not in found:
            found.add(step)
            waiting += [version.step for version in step.reads]
    return sorted(found, key=lambda step: step.depth)
