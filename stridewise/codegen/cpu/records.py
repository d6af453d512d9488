"""Arrays of short records, such as complex numbers, points and small matrices.

A vector holds one field of many records. Where a loop touches several fields, it moves whole
records between memory and registers, once, and shuffles them apart or together.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence
from typing import NamedTuple

from stridewise.codegen.cpu import access, operations
from stridewise.codegen.cpu.evaluator import Evaluator
from stridewise.codegen.cpu.llvm import Value
from stridewise.eager.core import dtypes
from stridewise.ir import symbolic
from stridewise.ir.loops import Access, Buffer, Expr, Stage, StageKind
from stridewise.ir.symbolic import Axis, Index
from stridewise.passes.graph.writes import MOST_FIELDS


class Record(NamedTuple):
    """The accesses that differ only in a constant: their place."""

    buffer: Buffer
    start: Index
    length: int  # From one lane to the next.


class Records:
    """Runs one iteration of some stages: call `load` before each, and offer it to `store`."""

    def __init__(self, code: Evaluator, stages: Sequence[Stage]) -> None:
        self._code, self._vector = code, code.scope.vector
        self._stores = self._grouped_stores(stages)
        self._read_back = self._loads_of_stores(stages)
        self._loads = self._grouped_loads(stages)
        self._waiting: dict[Stage, Value] = {}

    def load(self, stage: Stage) -> None:
        """Make known the fields of each record that this stage is the first to read."""
        code = self._code
        for record, fields in self._loads.get(stage, ()):
            first, last = min(fields), max(fields)
            start = code.pointer(Access(record.buffer, record.start + first))
            type = operations.memory_type(record.buffer.dtype).times(code.schedule.lanes)
            values = access.load_fields(start, type, record.length, last - first, code.scope.mask)
            code.scope.known.update({load: values[at - first] for at, load in fields.items()})

    def store(self, stage: Stage) -> bool:
        """Whether the stage is taken care of. The last of a record's stores makes them all."""
        code, group = self._code, self._stores.get(stage)
        if group is None:
            return False
        self._waiting[stage] = code.value(stage.value).splat(code.schedule.lanes)
        code.scope.known.update(dict.fromkeys(self._read_back[stage], self._waiting[stage]))
        if all(each in self._waiting for each in group):
            values = [self._waiting[each] for each in group]
            access.store_fields(code.pointer(group[0].write), values, code.scope.mask)
        return True

    def _record(self, place: Access) -> tuple[Record, int] | None:
        buffer, address = place
        length = symbolic.coefficient(address, self._vector) if self._vector else None
        is_short = isinstance(length, int) and 2 <= length <= MOST_FIELDS
        if not is_short or buffer.dtype is dtypes.bool_ or buffer in self._code.schedule.registers:
            return None
        assert isinstance(length, int)
        constant = symbolic.terms_of(address).get((), 0)
        return Record(buffer, address - constant, length), constant

    def _grouped_loads(
        self, stages: Sequence[Stage]
    ) -> dict[Stage, list[tuple[Record, dict[int, Expr]]]]:
        """No write to its buffer comes between the loads of a group, and none is under a guard."""
        found: dict[tuple[Record, int], dict[int, tuple[Stage, Expr]]] = {}
        writes = collections.Counter[Buffer]()
        innermost: Collection[Axis] = self._code.scope.positions
        for stage in stages:
            for load in _unguarded_loads(stage):
                place = self._record(load.access)
                if place and not load.axes.isdisjoint(innermost) and not self._is_known(load):
                    fields = found.setdefault((place[0], writes[place[0].buffer]), {})
                    fields.setdefault(place[1], (stage, load))
            writes[stage.buffer] += 1
        groups = collections.defaultdict(list)
        for (record, _), fields in found.items():
            for window in _windows(fields, record.length):
                # A few fields of a long record are quicker to gather.
                if len(window) > 1 and 4 * len(window) >= record.length:
                    first = min((fields[at][0] for at in window), key=stages.index)
                    groups[first].append((record, {at: fields[at][1] for at in window}))
        return groups

    def _is_known(self, load: Expr) -> bool:
        sources = [*self._read_back.values(), *[scope.known for scope in self._code.scopes]]
        return any(load in each for each in sources)

    def _loads_of_stores(self, stages: Sequence[Stage]) -> dict[Stage, list[Expr]]:
        """For each grouped store, the later loads of just what it stores."""
        found: dict[Stage, list[Expr]] = {stage: [] for stage in self._stores}
        latest: dict[Access, Stage] = {}
        for stage in stages if found else ():
            for load in stage.loads:
                if load.access in latest:
                    found[latest[load.access]].append(load)
            group = self._stores.get(stage, ())
            latest = {
                at: x for at, x in latest.items() if x in group or at.buffer is not stage.buffer
            }
            latest |= {stage.write: stage} if group else {}
        return found

    def _grouped_stores(self, stages: Sequence[Stage]) -> dict[Stage, list[Stage]]:
        """A group has every field. In between, its buffer is touched only to read those back."""
        groups: dict[Stage, list[Stage]] = {}
        open_: dict[Buffer, tuple[Record, dict[int, Stage]]] = {}
        for stage in stages:
            for read in stage.reads:
                waiting = open_[read.buffer][1].values() if read.buffer in open_ else ()
                if not any(read == each.write for each in waiting):
                    open_.pop(read.buffer, None)
            is_plain = stage.kind is StageKind.MAP
            place, earlier = self._record(stage.write), open_.pop(stage.buffer, None)
            if place is None or not is_plain:
                continue
            record, at = place
            fields = earlier[1] if earlier and earlier[0] == record and at not in earlier[1] else {}
            fields[at] = stage
            if len(fields) < record.length:
                open_[stage.buffer] = record, fields
            elif max(fields) - min(fields) < record.length:
                group = [fields[each] for each in sorted(fields)]
                groups.update(dict.fromkeys(group, group))
        return groups


def _unguarded_loads(stage: Stage) -> list[Expr]:
    if not stage.guards:
        return stage.loads
    reached, guards = {stage.value}, set(stage.guards)
    for expr in reversed(stage.exprs):
        if expr in reached and expr not in guards:
            reached.update(expr.operands)
    return [load for load in stage.loads if load in reached]


def _windows(places: Collection[int], length: int) -> list[list[int]]:
    """The places in groups, of which none spans more than a record."""
    windows: list[list[int]] = []
    for place in sorted(places):
        if not windows or place >= windows[-1][0] + length:
            windows.append([])
        windows[-1].append(place)
    return windows
