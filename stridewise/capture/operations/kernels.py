"""An operation's launch at particular sizes. See `eager.generated.table.Kernel`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stridewise.capture.compile.sizes import Match
from stridewise.capture.replay.admission import OperandCheck
from stridewise.codegen.cpu.executable import Code
from stridewise.codegen.cpu.running.launch import Launch
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.tensor import Tensor, own
from stridewise.eager.runtime.generator import default_generator
from stridewise.eager.runtime.memory import Array

INT64 = range(-(2**63), 2**63)


class Wiring(NamedTuple):
    """Where a graph's inputs come from: the operands, and then each draw's seed and start."""

    tensors: list[int]  # The driver takes only an array's address, where its window starts.
    numbers: list[int]
    integers: list[int]  # Those that the caller gives, which may not fit.
    writes: dict[int, int]
    apart: list[tuple[int, int]]  # Tensors that must share no memory.
    returns: type | None  # The kind of sequence, if it is one.


class Result(NamedTuple):
    """A tensor in the memory of one of a launch's outputs."""

    output: int
    spec: Spec
    offset: int
    is_view: bool


class Sized(NamedTuple):
    """All that follows the operands' sizes, but for the code's own."""

    outputs: list[Spec]
    results: list[Result | int | None]  # An integer stands for that operand itself.
    checks: list[tuple[OperandCheck, int]]
    draws: list[tuple[int | None, int]]  # Which operand the generator is, if any, and a count.


class OperationKernel:
    def __init__(self, code: Code, match: Match, wiring: Wiring, sized: Sized) -> None:
        self._launch = Launch(code, match.binding(), {}, one_by_one=False)
        self._tensors, self._numbers, self._integers, self.writes, self._apart, kind = wiring
        self._outputs, self._results, self._checks, self._draws = sized
        self._join = getattr(kind, "_make", kind)
        is_lone = kind is None and self._outputs
        self._is_plain = is_lone and self._results == [Result(0, self._outputs[0], 0, False)]

    def suits(self, values: Sequence[Any]) -> bool:
        for at in self._integers:
            if values[at] not in INT64:
                return False
        for written, other in self._apart:
            if np.may_share_memory(values[written], values[other]):
                return False
        for check, at in self._checks:
            try:
                check(values[at])
            except (IndexError, RuntimeError, ValueError):
                return False  # The function itself raises this, if it comes to that element.
        return True

    def __call__(self, values: Sequence[Any]) -> list[Array]:
        inputs = [*map(values.__getitem__, self._tensors)]
        for at, count in self._draws:
            values = [*values, *(default_generator if at is None else values[at])._reserve(count)]
        for at in self._numbers:
            inputs.append(np.array(values[at]))
        return self._launch(inputs)

    def returned(self, arrays: Sequence[Array], operands: Sequence[Any]) -> Any:
        if self._is_plain:
            return _adopted(arrays[0], self._outputs[0])
        wholes = list(map(_adopted, arrays, self._outputs))
        results = [
            operands[each] if isinstance(each, int) else each and _part_of(wholes, each)
            for each in self._results
        ]
        return results[0] if self._join is None else self._join(results)


def _adopted(array: Array, spec: Spec) -> Tensor:
    """An output's bytes lie as the spec says, but its array may have another shape or dtype."""
    tensor = own(array, spec)
    is_alike = array.shape == spec.shape and array.strides == spec.byte_strides
    if not is_alike or array.dtype is not spec.dtype.numpy:
        tensor._array = None
    return tensor


def _part_of(wholes: list[Tensor], result: Result) -> Tensor:
    whole = wholes[result.output]
    if result.spec is whole._spec and not result.is_view:
        return whole
    part = whole._alias(result.spec, result.offset)
    part._base = whole if result.is_view else None
    return part
