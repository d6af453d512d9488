"""One way through a function, and how two ways become one again.

Numbers that differ go through a scalar that both paths write. Arrays that differ are not copied:
their buffers change places.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from stridewise.capture.arrays.library import elements
from stridewise.capture.arrays.python.frames import Frame
from stridewise.capture.arrays.tracing import scalars
from stridewise.capture.arrays.tracing.blocks import Block
from stridewise.capture.arrays.tracing.context import Unsupported, tracer
from stridewise.capture.arrays.tracing.scalars import Types
from stridewise.capture.arrays.tracing.sources import memory_for, whole_of
from stridewise.capture.arrays.tracing.values import (
    Abstract,
    Array,
    Cell,
    Either,
    Given,
    Integer,
    Made,
    Memory,
    Number,
    children,
    leaves,
    with_children,
)
from stridewise.ir import routines
from stridewise.ir.graph import is_same_number
from stridewise.ir.loops import Expr

Key = tuple[Hashable, ...]  # Where in a path's state a value is.
State = dict[Key, Any]


class Mismatch(Exception):
    """Two states cannot become one."""


@dataclasses.dataclass(eq=False)
class Path:
    block: Block
    frames: list[Frame]  # The last is the one that runs.
    cells: dict[Cell, Any]
    loops: dict[tuple[int, int], Any]  # Those that it is in, by their frame's depth and their top.
    has_jumped_back: bool = False

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    def fork(self, condition: Expr) -> Path:
        frames = [frame.copy() for frame in self.frames]
        return Path(self.block.fork(condition), frames, {**self.cells}, {**self.loops})

    def forget_the_dead(self) -> None:
        """What no variable holds is not stored. Older objects stay: they may own something."""
        frame, live = self.frame, self.frame.live
        for slot, value in list(frame.variables.items()):
            if slot not in live and not isinstance(value, Given):
                del frame.variables[slot]

    def forget_cells(self, older: set[Cell], result: Any) -> None:
        """Those of a call that has ended, unless a closure has left it."""
        held = [[frame.variables, frame.stack] for frame in self.frames]
        kept, waiting = set[Cell](), [*older, *leaves([held, result])]
        while waiting:
            if isinstance(cell := waiting.pop(), Cell) and cell not in kept:
                kept.add(cell)
                waiting += leaves(self.cells[cell])
        self.cells = {cell: value for cell, value in self.cells.items() if cell in kept}

    def transform(self, function: Callable[[Key, Any], Any]) -> None:
        """Replace each value in the running frame and the cells. A list or a dict is one."""
        visit = functools.partial(_transformed, function)
        frame = self.frame
        frame.variables = {x: visit((x,), y) for x, y in _live_variables(frame).items()}
        frame.stack = [visit(("stack", at), value) for at, value in enumerate(frame.stack)]
        self.cells = {x: visit(("cell", at), y) for at, (x, y) in enumerate(self.cells.items())}

    def state(self) -> State:
        found: State = {}
        self.transform(found.setdefault)
        return found

    def replace(self, old: Any, new: Any) -> None:
        """An object has been changed, for all who hold it."""
        visit = functools.partial(_replaced, {id(old): new})
        holders = [[frame.variables, frame.stack] for frame in self.frames]
        for frame, both in zip(self.frames, visit(holders)):
            frame.variables, frame.stack = both
        self.cells = {cell: visit(value) for cell, value in self.cells.items()}

    def references(self) -> collections.Counter[Memory]:
        held = [[_live_variables(frame), frame.stack] for frame in self.frames]
        return collections.Counter(_memories([held, self.cells]))


def _live_variables(frame: Frame) -> dict[int, Any]:
    return {slot: value for slot, value in frame.variables.items() if slot in frame.live}


def _transformed(function: Callable[[Key, Any], Any], key: Key, value: Any) -> Any:
    items = None if isinstance(value, (list, dict)) else children(value)
    if not items:
        return function(key, value)
    own = (*key, type(value), len(items))
    parts = [_transformed(function, (*own, at), each) for at, each in enumerate(items)]
    return with_children(value, parts)


def _replaced(rebuilt: dict[int, Any], value: Any) -> Any:
    if id(value) not in rebuilt and (items := children(value)):
        rebuilt[id(value)] = new = with_children(value, [_replaced(rebuilt, x) for x in items])
        if isinstance(value, Made):
            _forbid_growth(value, new)
    return rebuilt.get(id(value), value)


def _forbid_growth(old: Made, new: Made) -> None:
    """`reversed` counts from the end that a list had, and a loop through a dict would raise."""
    for before, after in zip(old.args, new.args):
        is_fixed = isinstance(before, (list, dict) if old.maker is reversed else dict)
        if is_fixed and len(before) != len(after):
            raise Unsupported("a list or a dict grows while a loop goes through it")


def _memories(value: Any) -> Iterator[Memory]:
    for leaf in leaves(value):
        if isinstance(leaf, Array):
            yield leaf.memory
        elif isinstance(leaf, Given) and leaf.resolved and leaf.resolved[0] is not leaf:
            yield from _memories(leaf.resolved[0])


def is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b) or isinstance(a, (list, dict, Given, Cell, Either)):
        return a is b
    if isinstance(a, Array):
        return a.is_same_view(b)
    if isinstance(a, Integer):
        return bool(a.index == b.index)
    if isinstance(a, Number):
        return a.type is b.type and a.scalar.memory is b.scalar.memory
    if isinstance(a, (float, np.floating)):
        return is_same_number(a, b)
    return not isinstance(a, Abstract) and repr(a) == repr(b) and bool(a == b)


class Differences:
    """Between the state that a path is to have, and the one that it has."""

    def __init__(self, target: State, state: State) -> None:
        if target.keys() != state.keys():
            raise Mismatch
        self.numbers: dict[Key, Types] = {}
        self.arrays: list[tuple[Memory, Memory]] = []
        for key, wanted in target.items():
            if wanted is state[key]:
                continue
            try:
                wanted, value = map(tracer().sources.resolve, (wanted, state[key]))
            except Unsupported:
                raise Mismatch from None
            if is_same(wanted, value):
                continue
            if types := scalars.joined(scalars.types_of(wanted), scalars.types_of(value)):
                self.numbers[key] = types
            elif _are_alike(wanted, value):
                self.arrays.append((wanted.memory, value.memory))
            else:
                raise Mismatch

    def check_arrays(self, target: collections.Counter[Memory], path: Path) -> None:
        """A buffer may change places only if just one value on each side knows of it."""
        counts, sources = path.references(), {source for _, source in self.arrays}
        for wanted, source in self.arrays:
            if (target[wanted], counts[source], counts[wanted]) != (1, 1, wanted in sources):
                raise Mismatch
        group = {x for pair in self.arrays for memory in pair for x in memory.partners}
        given = [memory for memory in group if memory.givens]
        for wanted, source in self.arrays if given else ():
            # What is made anew in each trip would overwrite the caller's array.
            members = _connected([wanted, source], self.arrays)
            if any(x.givens for x in members) and any(x.is_in_loop for x in members):
                raise Mismatch
        if any(len(x.givens) > 1 or not x.givens[0].is_variable for x in given):
            raise Mismatch

    def exchange_arrays(self, block: Block) -> None:
        block.flush()
        places = {source: source for _, source in self.arrays}  # Where each one's contents are now.
        for wanted, source in self.arrays:
            if (place := places.pop(source)) is not wanted:
                for step in routines.exchange(wanted.buffer, place.buffer):
                    block.emit(step)
                places = {each: place if at is wanted else at for each, at in places.items()}
                partners = list(dict.fromkeys(wanted.partners + place.partners))
                for each in partners:
                    each.group = partners
                if any(x.givens for x in partners) and any(x.is_written for x in partners):
                    block.writer.has_written = True


def _connected(start: list[Memory], pairs: list[tuple[Memory, Memory]]) -> set[Memory]:
    found: set[Memory] = set()
    while start:
        if (memory := start.pop()) not in found:
            found.add(memory)
            start += [*memory.partners, *[x for pair in pairs if memory in pair for x in pair]]
    return found


def _are_alike(a: Any, b: Any) -> bool:
    def layout(x: Array) -> object:
        return x.dtype, x.shape, x.map, x.memory.shape, x.memory.order

    are_whole = all(isinstance(x, Array) and not (x.is_view or x.is_scalar) for x in (a, b))
    is_dense = are_whole and a.memory.shape[: a.ndim] == a.shape and len(a.map) == a.ndim
    return is_dense and layout(a) == layout(b)


def new_number(types: Types) -> Any:
    """One that paths can write."""
    dtype, flag = scalars.dtype_for(types[-1]), np.dtype(bool)
    scalar, is_second = (whole_of(memory_for((), x, ()), x, is_scalar=True) for x in (dtype, flag))
    return scalars.number_of(types, scalar, is_second)


def assign_numbers(targets: State, values: State) -> None:
    """All at once, since a value may be another's target."""
    resolve, block = tracer().sources.resolve, tracer().path.block
    writes = [x for key, target in targets.items() for x in _writes(target, resolve(values[key]))]
    for memory, node in writes:
        block.overwrite(memory, node)


def _writes(target: Any, value: Any) -> Iterator[tuple[Memory, Any]]:
    scalar = target if isinstance(target, Array) else target.scalar
    yield scalar.memory, elements.contents(elements.held_exactly(value, scalar.dtype))
    if isinstance(target, Either):
        flag = elements.as_array(elements.is_of_type(value, target.types[1]))
        yield target.is_second.memory, elements.contents(flag.copy())


def merge(path: Path, other: Path) -> bool:
    """Returns whether the first now stands for both."""
    mine, theirs, trace = path.state(), other.state(), tracer()
    try:
        if (
            path.loops != other.loops
            or [*path.cells] != [*other.cells]
            or not _share_callers(path, other)
        ):
            raise Mismatch
        differences = Differences(mine, theirs)
        differences.check_arrays(path.references(), other)
    except Mismatch:
        return False
    values = [
        (trace.sources.resolve(x[key]), types)
        for key, types in differences.numbers.items()
        for x in (mine, theirs)
    ]
    if not all(scalars.fits(*each) for each in values):
        return False
    numbers = {key: new_number(types) for key, types in differences.numbers.items()}
    for trace.path, state in ((other, theirs), (path, mine)):
        assign_numbers(numbers, state)
    path.transform(numbers.get)
    del mine, theirs, state, values
    other.transform(numbers.get)
    path.block.flush()
    differences.exchange_arrays(other.block)
    path.block.join(other.block)
    return True


def _share_callers(path: Path, other: Path) -> bool:
    """A callee may have changed one of their lists."""

    def held(each: Path) -> list[int]:
        return [
            id(x) for frame in each.frames[:-1] for x in (*frame.variables.values(), *frame.stack)
        ]

    return held(path) == held(other)
