"""Expressions and indices as instructions, each computed once, as far out as it can be."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

from stridewise.codegen.cpu import access, operations
from stridewise.codegen.cpu.irregular import tables
from stridewise.codegen.cpu.llvm import I8, I32, I64, Function, Lines, Type, Value, Variable
from stridewise.codegen.cpu.schedule import SHUFFLED_STRIDES, Schedule
from stridewise.eager.core import dtypes
from stridewise.ir import loops, symbolic
from stridewise.ir.loops import Access, Buffer, Expr, Lookup
from stridewise.ir.symbolic import Atom, Axis, Division, Index, Quotient, Ranges


@dataclasses.dataclass
class Scope:
    """The body of a loop or of a branch."""

    positions: Mapping[Any, Value]  # Of the axes that it binds; for the vector axis, of lane 0.
    vector: Axis | None = None
    mask: Value | None = None  # The lanes that are in use; None for all.
    ranges: Ranges = dataclasses.field(default_factory=dict)
    assumed: frozenset[Index] = frozenset()  # Conditions that a branch has found to hold.
    aligned: Index | None = None  # An address that the loop keeps at the start of a vector.
    is_branch: bool = False  # Loads may be valid only here, so they cannot move out.
    known: dict[Any, Value] = dataclasses.field(default_factory=dict)
    before_child: Lines = dataclasses.field(default_factory=list)


class Evaluator:
    def __init__(
        self, function: Function, schedule: Schedule, pointers: Mapping[Buffer, Value]
    ) -> None:
        self.function, self.schedule, self.pointers = function, schedule, pointers
        self.scopes: list[Scope] = []
        self._writes = [stage.buffer for stage in schedule.stages]

    @property
    def scope(self) -> Scope:
        return self.scopes[-1]

    @contextlib.contextmanager
    def about_to_nest(self) -> Iterator[None]:
        """Wraps a loop or a branch, so that what does not vary in it can go before it."""
        self.scope.before_child = self.function.mark()
        yield

    @contextlib.contextmanager
    def inside(self, positions: Mapping[Any, Value], **changes: Any) -> Iterator[None]:
        outer = self.scope if self.scopes else Scope({})
        inherited = {name: getattr(outer, name) for name in ("vector", "mask", "ranges", "assumed")}
        self.scopes.append(Scope(positions, **{**inherited, **changes}))
        yield
        self.scopes.pop()

    def value(self, expr: Expr) -> Value:
        """A vector if the expression varies along the vector axis, and otherwise a scalar."""
        if expr.op == "constant":
            return operations.constant(self.function, expr.detail, expr.dtype)
        return self._shared(expr, expr.axes, True, lambda: self._compute(expr))

    def index(self, index: Index, every_lane: bool = False) -> Value:
        """An index in lane 0, or in every lane."""
        if isinstance(index, int):
            return self.function.constant(I64, index)
        every_lane &= self.scope.vector in index.axes
        has_data = any(loops.lookups_in(index))
        compute = functools.partial(self._sum, index, every_lane)
        return self._shared((index, every_lane), index.axes, has_data, compute)

    def store(self, place: Access, value: Value) -> None:
        buffer, address = place
        if self._writes.count(buffer) == 1 or buffer in self.schedule.registers:
            self.scope.known[place] = value
        if buffer in self.schedule.registers:
            return
        value = value.cast("zext", I8) if buffer.dtype is dtypes.bool_ else value
        stride, lanes, mask = self._stride(address), self.schedule.lanes, self.scope.mask
        if stride == 0:
            self.pointer(place).store(value)
        elif stride == 1 or stride in SHUFFLED_STRIDES:
            assert isinstance(stride, int) and self.scope.vector is not None
            aligned = self.scope.vector.index if self.scope.aligned is None else self.scope.aligned
            is_aligned = (address - aligned) % lanes == 0
            streaming = buffer in self.schedule.streamed and is_aligned
            access.store(self.pointer(place), value.splat(lanes), stride, mask, streaming)
        elif stride is not None and mask is None:
            access.store_lanes(self.pointer(place), value.splat(lanes), self.index(stride))
        else:
            access.scatter(self.pointer(place, every_lane=True), value.splat(lanes), mask)

    def load(self, place: Access) -> Value:
        for scope in reversed(self.scopes):
            if place in scope.known:
                return scope.known[place]
        element, stride = operations.memory_type(place.buffer.dtype), self._stride(place.address)
        vector = element.times(self.schedule.lanes)
        if stride == 0:
            value = self.pointer(place).load(element)
        elif stride in (1, -1) or stride in SHUFFLED_STRIDES:
            assert isinstance(stride, int)
            value = access.load(self.pointer(place), vector, stride, self.scope.mask)
        elif stride is not None and self.scope.mask is None:
            value = access.load_lanes(self.pointer(place), vector, self.index(stride))
        elif table := self._short_table(place, vector):
            start, length = table
            places = self.index(place.address - start, every_lane=True)
            value = tables.looked_up(
                self.pointer(Access(place.buffer, start)), length, places, vector
            )
        else:
            value = access.gather(self.pointer(place, every_lane=True), vector, self.scope.mask)
        return value.ne(0) if place.buffer.dtype is dtypes.bool_ else value

    def pointer(self, place: Access, every_lane: bool = False) -> Value:
        buffer, address = place
        if buffer in self.schedule.scratch:
            address = address - self.schedule.scratch[buffer].origin
        element = operations.memory_type(buffer.dtype)
        return self.pointers[buffer].offset(self.index(address, every_lane), element)

    def _short_table(self, place: Access, type: Type) -> tuple[Index, int] | None:
        """The start and length of the few elements that data picks from in this vector, if so."""
        buffer, address = place
        terms = symbolic.terms_of(address).items()
        varying = {x: c for x, c in terms if any(self.scope.vector in atom.axes for atom in x)}
        low, high = symbolic.bounds(within := symbolic.Polynomial(varying))
        longest = tables.longest_table(self.function.module.target, type)
        if low != 0 or not isinstance(high, int) or high >= longest or buffer in self._writes:
            return None
        is_table = any(loops.lookups_in(within)) and symbolic.is_within(address, buffer.numel)
        return (address - within, high + 1) if is_table else None

    def _stride(self, address: Index) -> Index | None:
        return symbolic.coefficient(address, self.scope.vector) if self.scope.vector else 0

    def _shared(
        self, key: object, axes: frozenset[Axis], reads: bool, compute: Callable[[], Value]
    ) -> Value:
        """Find a value, or compute it just inside the innermost loop that it varies in."""
        for scope in reversed(self.scopes):
            if key in scope.known:
                return scope.known[key]
        depth = self._depth(axes, reads)
        scopes, home = self.scopes, self.scopes[depth]
        if home is self.scope:
            home.known[key] = compute()
        else:
            self.scopes, place = scopes[: depth + 1], home.before_child
            with self.function.at(place):
                home.known[key] = compute()
            self.scopes, home.before_child = scopes, place
        return home.known[key]

    def _depth(self, axes: frozenset[Axis], reads: bool) -> int:
        for depth in range(len(self.scopes) - 1, 0, -1):
            scope = self.scopes[depth]
            if (reads and scope.is_branch) or not axes.isdisjoint(scope.positions):
                return depth
        return 0

    def _compute(self, expr: Expr) -> Value:
        return self._RULES.get(expr.op, Evaluator._instruction)(self, expr)

    def _instruction(self, expr: Expr) -> Value:
        return operations.apply(expr.op, expr.operands[-1].dtype, *map(self.value, expr.operands))

    def _convert(self, expr: Expr) -> Value:
        (source,) = expr.operands
        return operations.convert(self.value(source), source.dtype, expr.dtype)

    def _guarded(self, expr: Expr) -> Value:
        """Each side is evaluated only if some lane wants it, and loads only in those lanes."""
        inside, outside = expr.operands
        unknown = [each for each in expr.indices if each not in self.scope.assumed]
        conditions = loops.undecided(unknown, self.scope.ranges)
        if not conditions:
            return self.value(outside if conditions is None else inside)
        holds = functools.reduce(
            operator.and_, [self.index(each, True) >= 0 for each in conditions]
        )
        lanes = self.schedule.lanes if self.scope.vector in expr.axes else 1
        is_padding = outside.op == "constant"  # Then it needs no branch of its own.
        start = operations.constant(self.function, outside.detail if is_padding else 0, expr.dtype)
        result = Variable(start.splat(lanes))
        sides = [(inside, holds)] if is_padding else [(outside, ~holds), (inside, holds)]
        for side, wanted in sides:
            mask = self.scope.mask
            if wanted.type.lanes > 1:
                wanted = mask = wanted if mask is None else wanted & mask
            with self.about_to_nest(), self.function.when(wanted.any()):  # noqa: SIM117
                with self.inside({}, mask=mask, is_branch=True):
                    value = self.value(side)
                    result.set(
                        wanted.select(value, result.get()) if wanted.type.lanes > 1 else value
                    )
        return result.get()

    _RULES: ClassVar[dict[str, Callable[[Evaluator, Expr], Value]]] = {
        "load": lambda self, expr: self.load(expr.access),
        "index": lambda self, expr: self.index(expr.indices[0], every_lane=True),
        "guarded": _guarded,
        "convert": _convert,
    }

    def _sum(self, index: symbolic.Polynomial, every_lane: bool) -> Value:
        """Add the terms that vary in the innermost loop to the rest, computed outside it."""
        depth = self._depth(index.axes, False)
        inner = {
            term: factor
            for term, factor in index.terms.items()
            if term
            and self._depth(frozenset[Axis]().union(*[a.axes for a in term]), False) == depth
        }
        rest = index - symbolic.Polynomial(inner)
        summands = [] if rest == 0 else [self.index(rest, every_lane)]
        for term, factor in sorted(inner.items()):  # Equal indices must give equal text.
            product = functools.reduce(
                operator.mul, [self._atom(atom, every_lane) for atom in term]
            )
            summands.append(product if factor == 1 else product * factor)
        return functools.reduce(operator.add, summands)

    def _atom(self, atom: Atom, every_lane: bool) -> Value:
        if isinstance(atom, Lookup):
            return self._lookup(atom)
        if isinstance(atom, Division):
            return self._division(atom, every_lane)
        position = next(s.positions[atom] for s in reversed(self.scopes) if atom in s.positions)
        if every_lane and atom is self.scope.vector:
            return position + self.function.vector(I64, range(self.schedule.lanes))
        return position

    def _lookup(self, atom: Lookup) -> Value:
        """An index that was widened from int32 is clamped as that, and gathers twice the lanes."""
        is_narrow = atom.narrow is not atom.value
        value, size = self.value(atom.narrow), self.index(atom.size)
        size = size.cast("trunc", I32) if is_narrow else size
        if self.scope.vector in atom.axes:  # A constant that was just stored is still a scalar.
            value = value.splat(self.schedule.lanes)
        clamped = (value < 0).select(value + size, value).intrinsic("umin", size - 1)
        return clamped.cast("sext", I64) if is_narrow else clamped

    def _division(self, atom: Division, every_lane: bool) -> Value:
        dividend, divisor = self.index(atom.dividend, every_lane), self.index(atom.divisor)
        if not symbolic.is_nonnegative(atom.dividend):
            op = "floor_divide" if isinstance(atom, Quotient) else "remainder"
            return operations.apply(op, dtypes.int64, dividend, divisor)
        instruction = "udiv" if isinstance(atom, Quotient) else "urem"
        is_vector = dividend.type.lanes > 1
        if is_vector and all(symbolic.is_within(each, 2**31) for each in atom.parts()):
            # Vector units multiply 32-bit lanes by a reciprocal, but not 64-bit ones.
            narrow = divisor.cast("trunc", I32) if divisor.number is None else divisor.number
            return dividend.cast("trunc", I32).binary(instruction, narrow).cast("zext", I64)
        return dividend.binary(instruction, divisor)
