"""The running totals of scans: down rows, one in each lane, or along the lanes of one row."""

from __future__ import annotations

from collections.abc import Sequence

from stridewise.codegen.cpu import operations
from stridewise.codegen.cpu.llvm import I1, I32, Function, Value
from stridewise.eager.core import dtypes
from stridewise.ir.loops import Stage
from stridewise.ir.ops import OPERATIONS

# What some neighbouring elements do to a total: they multiply it, if it is a recurrence, and then
# the last value is joined to it.
Step = tuple[Value, ...]


class Scanner:
    """Rounding errors pile up along a scan, so float32 runs in float64, as it does eagerly."""

    def __init__(self, function: Function, stage: Stage, lanes: int) -> None:
        assert stage.op is not None
        operation, self._lanes, self._stored = OPERATIONS[stage.op], lanes, stage.buffer.dtype
        rounds = self._stored.is_floating_point and operation.combiner in ("add", "mul")
        self._combiner, self._dtype = operation.combiner, dtypes.float64 if rounds else self._stored
        identities = [1] * (operation.arity - 1) + [operation.identity(self._dtype)]
        self._identity = [operations.constant(function, x, self._dtype) for x in identities]
        # The lanes that are scanned as a tree. Eight float32 factors cannot overflow in float64,
        # and float64 itself has no bits to spare for another order.
        fitting = function.module.target.vector_bits // (8 * max(self._dtype.itemsize, 4))
        is_serial = rounds and self._stored is dtypes.float64 and operation.arity == 1
        self._width = 1 if is_serial else min(lanes, fitting)

    def start(self, is_along: bool) -> Value:
        return self._identity[-1].splat(self._width if is_along else self._lanes)

    def across(self, total: Value, values: Sequence[Value], is_first: Value) -> tuple[Value, Value]:
        """The new total of each row, and the same as it is stored."""
        total = self._applied(self._widened(values), total, is_first)
        return total, operations.convert(total, self._dtype, self._stored)

    def along(
        self, total: Value, values: Sequence[Value], is_first: Value, mask: Value | None
    ) -> tuple[Value, Value]:
        """The row's new total, in every lane, and its totals up to each of these values."""
        step, width, parts = self._widened(values), self._width, []
        if mask is not None:
            step = tuple(map(mask.select, step, self._identity))
        for first in range(0, self._lanes, width):
            lanes = range(first, first + width)
            part = step if width == self._lanes else tuple([x.shuffle(lanes) for x in step])
            prefixes = self._prefixes(part)
            parts.append(self._applied(prefixes, total, is_first))
            # Only this one operation waits for the total before.
            whole = [x.shuffle([width - 1] * width) if width > 1 else x for x in prefixes]
            total, is_first = self._applied(tuple(whole), total, is_first), is_first.like(False)
        return total, operations.convert(_concatenated(parts), self._dtype, self._stored)

    def _widened(self, values: Sequence[Value]) -> Step:
        wide = [operations.convert(value, self._stored, self._dtype) for value in values]
        return tuple([value.splat(self._lanes) for value in wide])

    def _applied(self, step: Step, total: Value, is_first: Value) -> Value:
        if len(step) == 1:
            return operations.apply(self._combiner, self._dtype, total, step[0])
        factor, term = step  # The first factor multiplies nothing, so it may be anything.
        return is_first.select(term, factor * total + term)

    def _prefixes(self, step: Step) -> Step:
        """Each lane's step after all those before it, by doubling how far it reaches."""
        lanes, never = range(self._width), step[0].function.constant(I1, False)
        for reach in (1 << level for level in range(self._width.bit_length() - 1)):
            *factors, term = [x.shuffle([max(lane - reach, 0) for lane in lanes]) for x in step]
            joined = [*[each * step[0] for each in factors], self._applied(step, term, never)]
            picks = [lane + self._width * (lane >= reach) for lane in lanes]
            step = tuple([old.shuffle(picks, new) for old, new in zip(step, joined)])
        return step


def _concatenated(parts: list[Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    first, second = _concatenated(parts[: len(parts) // 2]), _concatenated(parts[len(parts) // 2 :])
    if first.type.lanes > 1:
        return first.shuffle(range(2 * first.type.lanes), second)
    pair = first.splat(2)
    return pair.function.emit(pair.type, f"insertelement {pair}, {second}, {I32} 1")
