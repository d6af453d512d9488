"""The steps that traces are made of.

Whatever is worked out about an operation is kept on its step, so the next call only looks it up.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from stridewise.eager.capturing.source import SourceLine, user_line
from stridewise.eager.core.devices import Device
from stridewise.eager.core.dtypes import DType
from stridewise.eager.core.elementwise import Elementwise
from stridewise.eager.core.primitive import Attrs, Primitive
from stridewise.eager.core.spec import OperandSpec, Spec
from stridewise.eager.core.writes import WRITE

if TYPE_CHECKING:
    from stridewise.capture.compile.traces import CompiledTrace
    from stridewise.capture.replay.trie import Branch

Key = tuple[Any, ...]  # What tells a step from the other children of its parent.


class Version:
    """The contents of one storage at one moment.

    It holds steps weakly, so as to make no cycle. A trace's last step keeps all the others alive.
    """

    __slots__ = ("_step", "number", "spec", "nbytes", "_origin")

    def __init__(self, step: Step, number: int, spec: Spec, origin: Step | None = None) -> None:
        self._step, self._origin = weakref.ref(step), weakref.ref(origin) if origin else None
        self.number = number  # How many versions its trace had before it.
        self.spec = spec  # Of the tensor that the storage was made for, or was first seen through.
        self.nbytes = spec.span * spec.dtype.itemsize

    @property
    def step(self) -> Step:
        """What produced it."""
        step = self._step()
        assert step is not None, "a version has outlived its trace"
        return step

    @property
    def origin(self) -> Step | None:
        """For a storage from outside the trace, the step that brought it in."""
        return self._origin() if self._origin else None


class Use(NamedTuple):
    """A tensor operand. An offset into an outside storage counts from where it was first seen."""

    version: Version | None  # None for a tensor without elements.
    spec: Spec
    offset: int


class Ending(NamedTuple):
    """A trace that only gives these outputs, in one native call. Nothing else need be looked up."""

    outputs: list[Version]
    trace: CompiledTrace
    launch: Callable[[list[Any]], list[Any]]


class Step:
    """An operation; with no primitive, the arrival of an input; with no parent, the start."""

    __slots__ = (
        "primitive", "operands", "attrs", "results", "several", "promoted", "source", "depth",
        "inputs_before", "numbers_before", "to_check", "is_routine", "weight", "children",
        "device", "parent", "key", "branch", "versions_before", "ending", "__weakref__",
    )  # fmt: skip

    def __init__(
        self,
        parent: Step | None = None,
        key: Key = (),
        primitive: Primitive | None = None,
        operands: Sequence[Use | type] = (),
        attrs: Attrs | None = None,
    ) -> None:
        self.parent, self.key = parent, key
        self.primitive, self.operands, self.attrs = primitive, operands, attrs or {}
        self.results: tuple[Version, ...] = ()
        self.several = False
        self.promoted: DType | None = None
        self.source: SourceLine = user_line()
        self.depth: int = parent.depth + 1 if parent else 0
        self.device: Device | None = parent.device if parent else None  # Where the trace computes.
        # How many inputs, Python numbers and versions the trace has had before this step.
        self.inputs_before: int = parent.inputs_before + parent.is_input if parent else 0
        self.numbers_before: int = parent.numbers_before + parent.count_numbers() if parent else 0
        self.versions_before: int = parent.versions_before + len(parent.results) if parent else 0
        self.to_check: tuple[int, ...] = ()  # The operands whose values may make it fail.
        self.is_routine = False  # Taking it again needs nothing but a pending result.
        self.weight = 0  # Bounds the work of computing this step by itself.
        self.children: dict[Key, Step] = {}
        self.branch: Branch | None = None  # Its place in a trie, if it has joined one.
        self.ending: Ending | None = None  # How the last trace that ended here was run.

    @classmethod
    def input(cls, parent: Step, spec: Spec) -> Step:
        step = cls(parent, (spec,))
        step.results = (Version(step, step.versions_before, spec, origin=step),)
        return step

    @classmethod
    def operation(
        cls,
        parent: Step,
        key: Key,
        primitive: Primitive,
        operands: Sequence[Use | type],
        attrs: Attrs,
    ) -> Step:
        """Raises what the primitive's shape rule raises."""
        step = cls(parent, key, primitive, operands, attrs)
        result = primitive.infer(step.specs, attrs)
        step.several = isinstance(result, tuple)
        if primitive is WRITE:
            old = step.reads[0]
            step.results = (Version(step, step.versions_before, old.spec, old.origin),)
        else:
            specs = enumerate(result if step.several else [result], step.versions_before)
            step.results = tuple([Version(step, number, spec) for number, spec in specs])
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
        """A complex one is two: its parts."""
        operands = self.operands
        return len(operands) - [*map(type, operands)].count(Use) + operands.count(complex)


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
