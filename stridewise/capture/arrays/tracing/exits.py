"""Leaving a region: the Python that turns its results back into real values."""

from __future__ import annotations

import operator
import types
from typing import Any

import numpy as np

from stridewise.capture.arrays.library import elements, numbers
from stridewise.capture.arrays.python.frames import RETURNED
from stridewise.capture.arrays.python.operations import UNBOUND
from stridewise.capture.arrays.tracing import integers
from stridewise.capture.arrays.tracing.context import Unsupported
from stridewise.capture.arrays.tracing.paths import Path, new_number
from stridewise.capture.arrays.tracing.tracer import Tracer
from stridewise.capture.arrays.tracing.values import (
    Array,
    Cell,
    Either,
    Given,
    Integer,
    Made,
    Memory,
    Method,
    Number,
    Selected,
    children,
    integer,
)
from stridewise.capture.direct.script import listed
from stridewise.ir import index_maps, routines
from stridewise.ir.routines import Let
from stridewise.ir.symbolic import Index


class Exits:
    """`lines` allocate what the routine writes to. Each of `ways` then leaves by one exit."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._script = tracer, tracer.sources.script
        self.outputs: dict[Memory, str] = {}
        self.lines: list[str] = []
        self.status: Array = new_number((np.int64,))  # The number of the exit, from 1.
        self.outputs[self.status.memory] = self._line(
            self.lines, self._script.call(np.zeros, (), "'int64'")
        )
        self.ways = [self._way(number, path) for number, (path, _) in enumerate(tracer.exits, 1)]

    def _line(self, lines: list[str], expression: str) -> str:
        lines.append(f"{(name := self._script.variable())} = {expression}")
        return name

    def _way(self, number: int, path: Path) -> list[str]:
        """It leaves the variables and the stack as they should be, and returns the position."""
        self._tracer.enter(path)
        frame, first = path.frame, self._tracer.first
        self._lines: list[str] = []
        self._names: dict[int, str] = {}
        self._held = list[Any]()  # So that their ids stay theirs, and their memory is stored.
        changed = {
            x: y
            for x, y in frame.variables.items()
            if y is not first.variables.get(x) or _has_moved(y)
        }
        variables = {slot: self._name(value) for slot, value in changed.items()}
        stack = listed(map(self._name, frame.stack))
        lines = [*self._lines, f"kwargs[:] = [{stack}]"]
        if frame.position != RETURNED:
            lines += [f"args[{slot}] = {name}" for slot, name in variables.items()]
            emptied = frame.live - frame.variables.keys()
            lines += [f"args.pop({slot}, None)" for slot in sorted(emptied)]
        path.block.flush()  # Only then is it known that nothing has failed.
        path.block.overwrite(self.status.memory, elements.contents(elements.as_array(number)))
        path.block.leave(path.block.writer.end)
        return [*lines, f"return {number - 1}"]

    def _name(self, value: Any) -> str:
        if isinstance(value, Given) and _has_moved(value):
            return self._name(value.resolved[0])
        if isinstance(value, Given):
            return self._tracer.sources.name(value)
        if id(value) not in self._names:
            self._held.append(value)
            if isinstance(value, Cell):  # It may hold a function that holds it.
                self._names[id(value)] = name = self._line(
                    self._lines, self._script.call(types.CellType)
                )
                if (contents := self._tracer.path.cells[value]) is not UNBOUND:
                    self._lines.append(f"{name}.cell_contents = {self._name(contents)}")
            else:
                self._names[id(value)] = self._line(self._lines, self._expression(value))
        return self._names[id(value)]

    def _expression(self, value: Any) -> str:
        call, constant = self._script.call, self._script.constant
        match value:
            case Integer() if integers.is_settled(index := integers.expanded(value.index)):
                return str(index)
            case Integer():
                return f"{self._scalar(value)}.item()"
            case Number():
                return f"scalar({self._scalar(value)}, {constant(value.type)})"
            case Either():
                choice = f"{constant(value.types)}[{self._scalar(value.is_second)}.item()]"
                return f"scalar({self._scalar(value.scalar)}, {choice})"
            case Array():
                return f"scalar({self._scalar(value)})" if value.is_scalar else self._array(value)
            case Made():
                return call(value.maker, *map(self._name, value.args))
            case Method() | Selected():
                maker = getattr if isinstance(value, Method) else operator.getitem
                return call(maker, *map(self._name, value.parts()))
        if (items := children(value)) is None:
            return constant(value, id(value))
        names = listed(map(self._name, items))
        if isinstance(value, dict):
            return call(dict, call(zip, constant((*value,), id(value)), f"[{names}]"))
        return call(type(value), f"[{names}]" if type(value) in (tuple, list) else names)

    def _scalar(self, value: Any) -> str:
        """A copy of its own, so that the routine can keep the number in a register."""
        copy = numbers.stored(value)
        return self._allocated(copy.memory, copy)

    def _array(self, array: Array) -> str:
        if array.recipe:
            function, args, kwargs = array.recipe
            keywords = [f"**{self._name(kwargs)}"] if kwargs else []
            return f"{self._name(function)}({listed([*map(self._name, args), *keywords])})"
        if array.is_view:
            raise Unsupported("a view cannot be made again")
        memory = array.memory
        candidates = [self._allocated(each, array) for each in memory.partners]
        if len(candidates) > 1:
            self._tracer.path.block.flush()
            symbol = integers.variable("n", 0, integers.ANY)
            self._tracer.path.block.emit(Let(symbol, memory.buffer))
            candidates = [
                self._script.call(_at_address, self._name(Integer(symbol.index)), *candidates)
            ]
        if all(map(integers.is_settled, array.shape)):
            return candidates[0]
        shape, strides = (self._name(tuple(map(integer, x))) for x in (array.shape, array.strides))
        return self._script.call(_cut_to_size, candidates[0], shape, strides)

    def _allocated(self, memory: Memory, model: Array) -> str:
        if memory.givens:
            return self._tracer.sources.name(memory.givens[0])
        if memory not in self.outputs:
            shape, dtype = model.shape, self._script.constant(model.dtype)
            order = [dim for dim in memory.order if dim < len(shape)]
            if not all(map(integers.is_settled, shape)):
                room: Index = routines.upper_bound(model.numel, self._tracer.writer.limits)
                shape, order = (room,), [0]
            if order == sorted(order):
                allocation = self._script.call(np.empty, shape, dtype)
            else:
                allocation = self._script.call(_empty_in_order, shape, dtype, order)
            self.outputs[memory] = self._line(self.lines, allocation)
        return self.outputs[memory]


def _has_moved(value: Any) -> bool:
    """Whether it is an argument whose place another array may have taken."""
    found = value.resolved[0] if isinstance(value, Given) and value.resolved else None
    return isinstance(found, Array) and len(found.memory.partners) > 1


def scalar_in(array: Any, kind: type | None = None) -> Any:
    if kind is None:
        return array[()]
    value = array.item()
    return kind(value if np.dtype(kind).kind == "c" else value.real)


def _at_address(address: int, *arrays: Any) -> Any:
    return next(each for each in arrays if each.ctypes.data == address)


def _cut_to_size(room: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    return np.ndarray(shape, room.dtype, room, 0, strides).copy("K")


def _empty_in_order(shape: tuple[int, ...], dtype: Any, order: list[int]) -> Any:
    """It owns its memory, as a result of NumPy's does."""
    dims = index_maps.all_dims(order, len(shape))
    steps = [len(dims) - dims.index(dim) for dim in range(len(shape))]
    model = np.lib.stride_tricks.as_strided(np.empty(1, dtype), shape, steps)
    return np.empty_like(model)
