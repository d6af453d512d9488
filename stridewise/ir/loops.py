"""The loop IR: what to compute for one element, and which loops share a kernel.

It says nothing of vectors, threads or the order of loops. Each back end schedules for itself.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, ClassVar, NamedTuple

from stridewise.eager.capturing.source import SourceLine
from stridewise.eager.core.dtypes import DType, int32
from stridewise.ir import symbolic
from stridewise.ir.graph import EagerKernel, Graph, Node
from stridewise.ir.index_maps import Shape
from stridewise.ir.ops import INSTRUCTIONS, OPERATIONS
from stridewise.ir.symbolic import (
    Atom,
    Axis,
    Bounds,
    Index,
    Ranges,
    Substitution,
    Symbol,
    substitute,
)

COSTS = {name: instruction.cost for name, instruction in INSTRUCTIONS.items()}


@dataclasses.dataclass(eq=False)
class Buffer:
    """Memory that holds a tensor without gaps."""

    shape: Shape
    dtype: DType
    strides: tuple[Index, ...]
    node: Node | None = None  # The first value that it holds.

    @functools.cached_property
    def numel(self) -> Index:
        return symbolic.product(self.shape)

    @functools.cached_property
    def nbytes(self) -> Index:
        return self.numel * self.dtype.itemsize


class Expr:
    """The value of one element. Equal expressions are one object: CSE by hash-consing.

    op         operands           indices       detail
    constant                                    the number
    index                         the value
    load                          the address   the buffer, and how often it has been overwritten
    guarded    inside, outside    conditions    `inside` is evaluated only where none is negative
    unpack     its inputs' starts row, depth    its attributes; only as a factor of a `dot`
    dequantize its inputs' starts the address   the same
    segments   see `Segments`; only as the value of a segmented stage
    add, ...   its operands
    """

    __slots__ = ("op", "dtype", "operands", "indices", "detail", "axes", "__weakref__")
    _interned: ClassVar[MutableMapping[Any, Expr]] = weakref.WeakValueDictionary()
    op: str
    dtype: DType
    operands: tuple[Expr, ...]
    indices: tuple[Index, ...]
    detail: Any
    axes: frozenset[Axis]

    def __new__(
        cls,
        op: str,
        dtype: DType,
        operands: tuple[Expr, ...] = (),
        indices: tuple[Index, ...] = (),
        detail: Any = None,
    ) -> Expr:
        key = (op, dtype, operands, indices, repr(detail) if op == "constant" else detail)
        self = cls._interned.get(key)
        if self is None:
            self = super().__new__(cls)
            self.op, self.dtype, self.operands = op, dtype, operands
            self.indices, self.detail = indices, detail
            self.axes = symbolic.NO_AXES.union(
                *[operand.axes for operand in operands], *map(symbolic.axes_of, indices)
            )
            self = cls._interned.setdefault(key, self)  # Last, since other threads can see it.
        return self

    @property
    def access(self) -> Access:
        """What a load reads."""
        return Access(self.detail[0], self.indices[0])

    @property
    def cost(self) -> int:
        """Roughly the instructions that it computes with. Loads and indices count for none."""
        return COSTS.get(self.op, 0)

    def substituted(self, mapping: Substitution) -> Expr:
        if self not in mapping:
            operands = tuple([operand.substituted(mapping) for operand in self.operands])
            indices = tuple([substitute(index, mapping) for index in self.indices])
            detail = self.detail
            if self.op == "load" and detail[0] in mapping:  # Buffers can be replaced too.
                detail = mapping[detail[0]], detail[1]
            mapping[self] = (
                guarded(indices, *operands)
                if self.op == "guarded"
                else Expr(self.op, self.dtype, operands, indices, detail)
            )
        result: Expr = mapping[self]
        return result

    def lookups(self) -> Iterator[Lookup]:
        return lookups_in(*self.indices)


def guarded(conditions: Iterable[Index], inside: Expr, outside: Expr) -> Expr:
    open_questions = undecided(conditions, {})
    if not open_questions:
        return outside if open_questions is None else inside
    if inside is outside:
        return inside
    # Padding comes one side at a time, but one test will do for them all.
    if _pads_with(inside, outside):
        both = dict.fromkeys(open_questions + inside.indices)
        return Expr("guarded", inside.dtype, inside.operands, tuple(both))
    if _pads_with(outside, inside) and _exclude(open_questions, outside.indices):
        return outside
    return Expr("guarded", inside.dtype, (inside, outside), open_questions)


def _pads_with(expr: Expr, number: Expr) -> bool:
    is_padded = expr.op == "guarded" and expr.operands[1] is number and number.op == "constant"
    return is_padded and not any(expr.lookups())


def _exclude(first: Iterable[Index], second: Sequence[Index]) -> bool:
    """Whether two sets of conditions never hold at once."""
    return any(isinstance(total := a + b, int) and total < 0 for a in first for b in second)


def undecided(conditions: Iterable[Index], ranges: Ranges) -> tuple[Index, ...] | None:
    """The conditions that may or may not hold; None if one is certain not to."""
    remaining = tuple([each for each in conditions if not symbolic.is_nonnegative(each, ranges)])
    is_impossible = any(symbolic.is_nonnegative(-1 - each, ranges) for each in remaining)
    return None if is_impossible else remaining


class Lookup(Atom):
    """An index that is data. A negative one counts from the end.

    Its value was checked when the operation was recorded. Kernels clamp it all the same, so that
    no value whatever can take them outside a buffer.
    """

    __slots__ = ("value", "size")
    _interned: ClassVar[MutableMapping[Any, Lookup]] = weakref.WeakValueDictionary()

    def __init__(self, value: Expr, size: Index) -> None:
        super().__init__(value.axes)
        self.value, self.size = value, size

    @classmethod
    def of(cls, value: Expr, size: Index) -> Index:
        if size == 1:
            return 0
        if value.op == "index" and symbolic.is_within(value.indices[0], size):
            return value.indices[0]
        return cls._interned.setdefault((value, size), cls(value, size)).index

    @property
    def narrow(self) -> Expr:
        """The value before it was widened, if it was an int32 and the size fits in one."""
        value = self.value
        is_widened = value.op == "convert" and value.operands[0].dtype is int32
        return value.operands[0] if is_widened and symbolic.greatest(self.size) < 2**31 else value

    def bounds(self, ranges: Ranges) -> Bounds:
        return 0, self.size - 1

    def substituted(self, mapping: Substitution) -> Index:
        return Lookup.of(self.value.substituted(mapping), substitute(self.size, mapping))

    def parts(self) -> Iterable[Index]:
        return (self.size,)

    def text(self, names: Mapping[Any, str]) -> str:
        return f"clamp({names.get(self.value, '?')}, {symbolic.text(self.size, names)})"


def lookups_in(*indices: Index) -> Iterator[Lookup]:
    return (atom for index in indices for atom in symbolic.atoms_of(index) if type(atom) is Lookup)


class Access(NamedTuple):
    buffer: Buffer
    address: Index


class StageKind(enum.Enum):
    """What becomes of a stage's value at each point."""

    MAP = enum.auto()  # It is stored, in an element of its own.
    REDUCE = enum.auto()  # Those along `reduced` are combined, and the total is stored.
    SCAN = enum.auto()  # They are combined in order along `reduced`, and each total is stored.
    SCATTER = enum.auto()  # The address is data: points may collide, so their order matters.
    SEGMENTED = enum.auto()  # As REDUCE, but each row has only some of an axis: see `Segments`.


class Segments(NamedTuple):
    """The value of a segmented stage. A `row` takes the `term` of each `entry` within its bounds.

    With a `chunk`, a row takes the `total` of each whole chunk of entries instead. An earlier
    stage computes those: its `own` axis counts chunks, and it skips any that lie in no one row.
    """

    term: Expr
    first: Expr
    last: Expr  # The entry after the row's last.
    run: Expr  # How many rows from this one on are known to be a band: see `segment_dot`.
    total: Expr | None  # That of the entry's chunk.
    row: Axis
    entry: Axis
    own: Axis  # The outermost axis of the stage's buffer.
    chunk: int
    checks: bool  # Whether bounds and lookups that must be clamped are an error.

    @property
    def expr(self) -> Expr:
        """As an expression, in which whatever walks or rewrites those finds all its parts."""
        operands = tuple([each for each in self[:5] if each is not None])
        indices = self.row.index, self.entry.index, self.own.index
        return Expr("segments", self.term.dtype, operands, indices, (self.chunk, self.checks))


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """A value for `buffer[address]` at every point of `axes`."""

    buffer: Buffer
    address: Index
    value: Expr
    axes: tuple[Axis, ...]
    kind: StageKind = StageKind.MAP
    # The operation that combines values. A "dot" is a sum whose value is a product of two loads.
    # A scatter has a reduction, which takes in what the buffer held; with none, it overwrites.
    op: str | None = None
    reduced: tuple[Axis, ...] = ()
    is_optional: bool = False  # Its readers could compute its value for themselves.
    sources: tuple[SourceLine, ...] = ()
    node: Node | None = None  # What the buffer holds afterwards.

    @property
    def reduction(self) -> str | None:
        """Its operation, if it reduces."""
        return self.op if self.kind in (StageKind.REDUCE, StageKind.SEGMENTED) else None

    @property
    def is_segmented(self) -> bool:
        return self.kind is StageKind.SEGMENTED

    @property
    def segments(self) -> Segments:
        term, first, last, run, *total = self.value.operands
        (row,), (entry,), (own,) = map(symbolic.axes_of, self.value.indices)
        return Segments(
            term, first, last, run, next(iter(total), None), row, entry, own, *self.value.detail
        )

    @property
    def scatters(self) -> bool:
        return self.kind is StageKind.SCATTER

    @property
    def operands(self) -> tuple[Expr, ...]:
        """Its value, or for a scan of several operands, those that the value holds."""
        has_several = self.kind is StageKind.SCAN and self.op and OPERATIONS[self.op].arity > 1
        return self.value.operands if has_several else (self.value,)

    @property
    def combiner(self) -> str:
        """The instruction that joins two values; empty if none are joined."""
        return OPERATIONS[self.op].combiner if self.op else ""

    @functools.cached_property
    def exprs(self) -> list[Expr]:
        """Every expression that the stage evaluates, operands before their users."""
        ordered: dict[Expr, None] = {}
        for lookup in lookups_in(self.address):
            _visit(lookup.value, ordered)
        _visit(self.value, ordered)
        return list(ordered)

    @functools.cached_property
    def loads(self) -> list[Expr]:
        return [expr for expr in self.exprs if expr.op == "load"]

    @functools.cached_property
    def guards(self) -> list[Expr]:
        return [expr for expr in self.exprs if expr.op == "guarded"]

    @functools.cached_property
    def reads(self) -> list[Access]:
        return [load.access for load in self.loads]

    @functools.cached_property
    def write(self) -> Access:
        return Access(self.buffer, self.address)

    @functools.cached_property
    def indices(self) -> list[Index]:
        return [self.address, *[index for expr in self.exprs for index in expr.indices]]

    @functools.cached_property
    def points(self) -> int:
        if self.is_segmented:  # Its rows share the entries among them.
            return points(set(self.axes) - {self.segments.row, self.segments.own})
        return points(self.axes)

    @functools.cached_property
    def cost(self) -> int:
        """Roughly the instructions for one point."""
        return 1 + sum(1 if expr.indices else expr.cost for expr in self.exprs)

    @property
    def innermost(self) -> Axis:
        """The axis along which the stage writes neighbouring elements. It must have one."""
        return next(a for a in self.axes if symbolic.coefficient(self.address, a) == 1)

    def substituted(self, mapping: Substitution) -> Stage:
        """The stage with some axes replaced by expressions of others."""

        if not any(axis in mapping for axis in self.axes):
            return self
        return dataclasses.replace(
            self,
            address=substitute(self.address, mapping),
            value=self.value.substituted(mapping),
            axes=axes_replacing(self.axes, mapping),
            reduced=axes_replacing(self.reduced, mapping),
        )


def accesses_of(stages: Iterable[Stage]) -> list[Access]:
    return [access for stage in stages for access in (*stage.reads, stage.write)]


def _visit(expr: Expr, ordered: dict[Expr, None]) -> None:
    if expr not in ordered:
        for operand in expr.operands:
            _visit(operand, ordered)
        for lookup in expr.lookups() if expr.indices else ():
            _visit(lookup.value, ordered)
        ordered[expr] = None


def axes_replacing(axes: Iterable[Axis], mapping: Substitution) -> tuple[Axis, ...]:
    """The axes that take the place of each of these, outermost first."""
    replaced: list[Axis] = []
    for index in (mapping.get(axis, axis.index) for axis in axes):
        steps = {new: symbolic.coefficient(index, new) or 0 for new in symbolic.axes_of(index)}
        replaced += sorted(steps, key=lambda new: -symbolic.hint(steps[new]))
    return tuple(replaced)


def iterations(axes: Iterable[Axis]) -> Index:
    return symbolic.product([axis.extent for axis in axes])


def points(axes: Iterable[Axis]) -> int:
    """A typical number of iterations."""
    return symbolic.hint(iterations(axes))


class Phase(NamedTuple):
    """Stages that run together in one loop nest, once for each row."""

    axes: tuple[Axis, ...]
    stages: tuple[Stage, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """For each point of `rows`, the phases one after another.

    Rows are independent unless a stage scatters. A reduction runs over all its phase's axes.
    """

    rows: tuple[Axis, ...]
    phases: tuple[Phase, ...]
    private: frozenset[Buffer]  # Used nowhere else, so they need not be in memory.

    @property
    def name(self) -> str:
        """Its costliest operations, in order."""
        costs: dict[str, int] = {}
        for stage in self.stages:
            exprs = () if stage.reduction == "dot" else stage.exprs
            costs.update({expr.op: expr.cost for expr in exprs if expr.cost})
            if main := "scatter" if stage.scatters else stage.op:
                costs[main] = 1000
        chosen = sorted(costs, key=lambda op: -costs[op])[:4]
        return "_".join(op for op in costs if op in chosen) or "copy"

    @property
    def sources(self) -> tuple[SourceLine, ...]:
        """The user's lines that were fused into it."""
        return tuple(sorted({line for stage in self.stages for line in stage.sources}))

    @property
    def product(self) -> Stage | None:
        """Its matrix product, if it has one. All other stages are then elementwise."""
        return next((stage for stage in self.stages if stage.reduction == "dot"), None)

    @property
    def stages(self) -> list[Stage]:
        return [stage for phase in self.phases for stage in phase.stages]

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(access.buffer for access in accesses_of(self.stages)))

    @property
    def symbols(self) -> list[Symbol]:
        extents = [axis.extent for stage in self.stages for axis in stage.axes]
        return symbolic.symbols_in([*[i for stage in self.stages for i in stage.indices], *extents])

    def with_buffers(self, others: Mapping[Buffer, Buffer]) -> Kernel:
        """The same kernel, with other buffers in the place of some."""
        mapping: Substitution = dict(others)

        def moved(stage: Stage) -> Stage:
            address, value = substitute(stage.address, mapping), stage.value.substituted(mapping)
            buffer = others.get(stage.buffer, stage.buffer)
            return dataclasses.replace(stage, buffer=buffer, address=address, value=value)

        phases = [Phase(axes, tuple(map(moved, stages))) for axes, stages in self.phases]
        return dataclasses.replace(self, phases=tuple(phases))


class Operand(NamedTuple):
    """What an eager kernel is given: a strided view of a buffer, or with no buffer, a constant."""

    buffer: Buffer | None
    shape: Shape
    dtype: DType
    strides: tuple[Index, ...]
    offset: Index = 0
    value: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """An eager kernel between the generated ones. It allocates its own results."""

    kernel: EagerKernel
    operands: tuple[Operand, ...]
    results: dict[int, Buffer]  # Those that are used, by their position.
    source: SourceLine | None

    @property
    def name(self) -> str:
        return self.kernel.name

    @property
    def sources(self) -> tuple[SourceLine, ...]:
        return (self.source,) if self.source else ()

    @property
    def buffers(self) -> list[Buffer]:
        read = [operand.buffer for operand in self.operands if operand.buffer]
        return [*read, *self.results.values()]

    @property
    def symbols(self) -> list[Symbol]:
        sizes = [i for each in self.operands for i in (*each.shape, *each.strides, each.offset)]
        sizes += [i for each in self.results.values() for i in (*each.shape, *each.strides)]
        return symbolic.symbols_in(sizes)

    def with_buffers(self, others: Mapping[Buffer, Buffer]) -> Call:
        """The same call, with other buffers in the place of some."""
        operands = [
            x._replace(buffer=x.buffer and others.get(x.buffer, x.buffer)) for x in self.operands
        ]
        results = {position: others.get(x, x) for position, x in self.results.items()}
        return Call(self.kernel, tuple(operands), results, self.source)


@dataclasses.dataclass
class Program:
    """What the passes make of a graph."""

    inputs: list[Buffer]
    outputs: list[Buffer]
    steps: list[Kernel | Call]
    graph: Graph  # What it was lowered from.
