"""Which operations can wait for a graph, and what must be checked before they do."""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence
from typing import Any, NamedTuple

from stridewise.capture.compile.translate import NUMBER_DTYPES, is_fusible
from stridewise.capture.replay.ranges import (
    RULES,
    Range,
    Ranges,
    allowed_indices,
    elements_of,
    is_valid_index,
)
from stridewise.capture.replay.rematerialization import RECALL
from stridewise.capture.replay.steps import Step, Use
from stridewise.capture.replay.tracer import RunsEagerly, Tracer
from stridewise.eager.core import layout
from stridewise.eager.core.devices import CPU, META, Device
from stridewise.eager.core.primitive import Attrs, Primitive
from stridewise.eager.core.spec import OperandSpec, Spec
from stridewise.eager.core.state import local
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.core.writes import WRITE
from stridewise.eager.ops.algebra.matrices import LinAlgError
from stridewise.eager.runtime.backends import BACKENDS, backend_of

CHEAP_TO_PEEK = 64  # Up to this many steps are computed twice, rather than end a graph.


class ValueCheck(NamedTuple):
    """An operand whose values may make its operation fail: an index, a divisor or a class."""

    step: Step
    position: int

    def __call__(self, values: Any) -> None:
        """Raise what eager mode would raise."""
        self.by_itself()(values)

    @property
    def is_of_a_factorization(self) -> bool:
        allowed = self.step.attrs.get("allowed")
        return allowed is not None and allowed.error is LinAlgError

    def by_itself(self) -> OperandCheck:
        step = self.step
        assert step.primitive is not None and step.device is not None
        attrs = tuple(step.attrs.items())
        return OperandCheck(step.primitive, tuple(step.specs), attrs, self.position, step.device)


class OperandCheck(NamedTuple):
    """The same, apart from any trace."""

    primitive: Primitive
    specs: tuple[OperandSpec, ...]
    attrs: tuple[tuple[str, Any], ...]
    position: int
    device: Device

    def __call__(self, values: Any) -> None:
        check, attrs = backend_of(self.device).check, dict(self.attrs)
        local.state.quietly(check, self.primitive, self.specs, self.position, values, attrs)


class AdmittingTracer(Tracer):
    """Records what a graph can compute, and raises `RunsEagerly` of all else."""

    takes_meta = False  # Whether meta tensors are recorded, to see what they would run.
    followed: Container[str] = RULES  # The operations that a proof of an index may go through.

    def start(self, root: Step) -> None:
        super().start(root)
        self._checked: dict[Hashable, Range] = {}

    def new_step(self, key: Any, primitive: Primitive, uses: list[Any], attrs: Attrs) -> Step:
        _refuse_unrecordable(primitive, uses, self.takes_meta)
        return super().new_step(key, primitive, uses, attrs)

    def prepare(self, step: Step) -> None:
        """Refuse a new step by its results, or work out what to check each time it is taken."""
        primitive = step.primitive
        assert primitive is not None
        for version in step.results if primitive is not WRITE else ():
            _refuse_spec(version.spec, self.takes_meta)
            if not version.spec.is_dense:
                raise RunsEagerly("its result has gaps", "use a contiguous tensor")
        own_weight = 1 if is_fusible(primitive) else CHEAP_TO_PEEK + 1
        step.weight = min(
            own_weight + sum([each.step.weight for each in set(step.reads)]), CHEAP_TO_PEEK + 1
        )
        if primitive.check is not None and step.device is not META:
            step.to_check = tuple(primitive.positions_to_check(step.specs))

    def check(self, step: Step, operands: Sequence[Any]) -> None:
        for at in step.to_check:
            if not isinstance(operands[at], Tensor):
                ValueCheck(step, at)(operands[at])
                continue
            ranges = Ranges(self.numbers, self.sources, self.followed, self._checked)
            if not is_valid_index(step, at, ranges):
                self.check_tensor(ValueCheck(step, at), operands[at])
                self._note_checked(step, at)

    def _note_checked(self, step: Step, position: int) -> None:
        """So that an index, and those that are derived from it, are checked just once."""
        use, allowed = step.operands[position], allowed_indices(step, position)
        if allowed is not None and isinstance(use, Use) and self.followed is RULES:
            self._checked[elements_of(use)] = allowed

    def check_tensor(self, check: ValueCheck, tensor: Tensor) -> None:
        """Make the check now, or see to it that it is made when there are values."""
        raise NotImplementedError


def _refuse_unrecordable(primitive: Primitive, uses: Sequence[Any], takes_meta: bool) -> None:
    """What can be told before the shape rule runs."""
    if primitive.rule is None:
        raise RunsEagerly(
            "the shape of its result depends on values",
            "keep the shape fixed, with a mask and torch.where",
        )
    if primitive.may_fail:
        raise RunsEagerly(
            "it can fail on some values",
            "moving it before or after the compiled code keeps the graph whole",
        )
    for use in uses:
        if isinstance(use, tuple):
            version, spec, _ = use
            _refuse_spec(spec, takes_meta)
            if version is not None and version.spec.dtype.to_real() is not spec.dtype.to_real():
                raise RunsEagerly(
                    "it reads the bytes of one dtype as another",
                    "convert with .to(dtype), or take the view before the call",
                )
        elif use not in NUMBER_DTYPES and use is not complex:
            raise RunsEagerly  # Eager mode has the error for it.
    if primitive is WRITE:
        target = uses[0][1]
        if not target.numel:
            raise RunsEagerly
        if layout.may_overlap_itself(target.shape, target.strides):
            raise RunsEagerly("its target overlaps itself", "use a contiguous tensor")


def _refuse_spec(spec: Spec, takes_meta: bool) -> None:
    if spec.device is META and not takes_meta:
        raise RunsEagerly
    if spec.device is not CPU and spec.device.type in BACKENDS:
        raise RunsEagerly(f"there is no compiler for {spec.device}", "move the tensors to the CPU")


def crosses_devices(step: Step) -> bool:
    """Whether it needs a copy between devices. A 0-d CPU tensor goes anywhere, like a number."""
    foreign = [x for x in step.specs if isinstance(x, Spec) and x.device is not step.device]
    return step.primitive is not RECALL and any(x.ndim or x.device is not CPU for x in foreign)
