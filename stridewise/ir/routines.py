"""Routines: graphs with control flow between them, which run as one native function.

A graph is functional and straight. A routine is neither: it runs graphs on buffers, gives symbols
new values, and jumps. A rolled loop of tensor code becomes one, and so does a NumPy function.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from stridewise.eager.core import dtypes
from stridewise.ir import symbolic
from stridewise.ir.graph import Graph
from stridewise.ir.loops import Buffer, Call, Expr, Kernel
from stridewise.ir.symbolic import Atom, Division, Index, Quotient, Symbol


class Label:
    """A place among the steps."""

    __slots__ = ()


class Jump(NamedTuple):
    target: Label
    condition: Expr | None = None  # A bool without axes. With none, the jump is always taken.


class Let(NamedTuple):
    """Give a symbol the value of an int64 without axes, or the address of a buffer."""

    symbol: Symbol
    value: Expr | Buffer


class Point(NamedTuple):
    """From here on, `alias` is another name for the memory that `target` names now."""

    alias: Buffer
    target: Buffer


class Pick(NamedTuple):
    """Point to the choice that an index selects, if there is one. The routine is given them all."""

    alias: Buffer
    choices: tuple[Buffer | None, ...]
    at: Index


@dataclasses.dataclass(eq=False)
class Run:
    """A graph, with a buffer for each of its inputs and outputs. The passes fill in its `steps`."""

    graph: Graph
    inputs: list[Buffer]
    outputs: list[Buffer]
    steps: list[Step] = dataclasses.field(default_factory=list)


Step: TypeAlias = "Label | Jump | Let | Point | Pick | Run | Kernel | Call"


@dataclasses.dataclass(eq=False)
class Routine:
    """A loop's steps are together, from a label to the last jump back to it."""

    given: list[Buffer]  # By the caller. All others are the routine's own.
    steps: list[Step]
    limits: dict[Symbol, Index]  # The greatest value of each symbol that it sets and sizes follow.


def flattened(steps: Iterable[Step]) -> Iterator[Step]:
    """Each run, and then its own steps."""
    for step in steps:
        yield step
        if isinstance(step, Run):
            yield from flattened(step.steps)


def exchange(first: Buffer, second: Buffer) -> list[Step]:
    """Swap what two buffers hold, without a copy."""
    spare = dataclasses.replace(first)
    return [Point(spare, first), Point(first, second), Point(second, spare)]


def integer(index: Index) -> Expr:
    return Expr("index", dtypes.int64, indices=(index,))


def is_less(first: Index, second: Index) -> Expr:
    return Expr("lt", dtypes.bool_, (integer(first), integer(second)))


def scalar_in(buffer: Buffer) -> Expr:
    return Expr("load", buffer.dtype, (), (0,), (buffer, 0))


def upper_bound(size: Index, limits: Mapping[Symbol, Index]) -> Index:
    """What a size cannot exceed, in the symbols that have no limit. No atom of it is negative."""

    def varies(atom: Atom) -> bool:
        return any(each in limits for each in symbolic.atoms_of(atom.index))

    def most(atom: Atom) -> Index:
        if isinstance(atom, Symbol) and atom in limits:
            return upper_bound(limits[atom], limits)
        if isinstance(atom, Division) and varies(atom):
            is_by_a_number = isinstance(atom, Quotient) and isinstance(atom.divisor, int)
            return upper_bound(atom.dividend, limits) // (atom.divisor if is_by_a_number else 1)
        return atom.index

    return symbolic.total(
        symbolic.product(map(most, term)) * factor
        for term, factor in symbolic.terms_of(size).items()
        if factor > 0 or not any(map(varies, term))
    )
