"""Reasoning about sizes, indices and counters.

A question is settled by the ranges of its symbols if it can be. What that leaves to the arguments'
sizes becomes a guard. Anything else is computed, or checked, when the routine runs.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from stridewise.capture.arrays.tracing.context import (
    NEEDS_THE_SIZE,
    NeedsConstant,
    Unsupported,
    block,
    tracer,
)
from stridewise.capture.arrays.tracing.scalars import types_of
from stridewise.capture.arrays.tracing.values import Array, Either, Integer, Number
from stridewise.eager.core import dtypes
from stridewise.ir import routines, symbolic
from stridewise.ir.loops import Expr
from stridewise.ir.routines import Let
from stridewise.ir.symbolic import Index, Symbol

ANY = 2**63 - 1
MOST_TRIPS = 2**40
LARGEST = 2**32  # A size that may be larger is taken to be unbounded.
TYPICAL = 16  # For a size or a count that is data.


class Argument(Symbol):
    """A size or an int that the region is given, and that has been seen to change."""

    __slots__ = ("value",)
    value: int  # In the call that is being traced.


class Variable(Symbol):
    """One that the routine sets. Its bounds are in older symbols, and so is any definition."""

    __slots__ = ("low", "high", "definition")
    low: Index
    high: Index
    definition: Index | None


def interval(index: Index) -> tuple[int, int]:
    """Numbers that it lies between."""
    low = high = 0
    for term, factor in symbolic.terms_of(index).items():
        ends = [factor]
        for atom in term:
            assert isinstance(atom, Symbol)
            ends = [x * y for x in (min(ends), max(ends)) for y in (atom.least, atom.most)]
        low, high = low + min(ends), high + max(ends)
    return low, high


def variable(prefix: str, low: Index, high: Index, typical: int | None = None) -> Variable:
    writer = block().writer
    typical = (symbolic.hint(low) + symbolic.hint(high)) // 2 if typical is None else typical
    least, most = max(interval(low)[0], -ANY - 1), min(interval(high)[1], ANY)
    symbol = Variable(f"{prefix}{writer.symbols}", typical, least, most)
    symbol.low, symbol.high, symbol.definition = low, high, None
    writer.symbols += 1
    return symbol


def let(value: Expr, low: Index, high: Index, typical: int | None = None) -> Index:
    """A symbol for an expression, which the caller knows to lie between two bounds."""
    known = block().known
    if value not in known:
        known[value] = symbol = variable("n", low, high, typical)
        block().emit(Let(symbol, value))
    index: Index = known[value].index
    return index


def _instruction(op: str, *operands: Index) -> Expr:
    return Expr(op, dtypes.int64, tuple(map(routines.integer, operands)))


def _variables(index: Index) -> list[Variable]:
    return [each for each in symbolic.symbols_in([index]) if isinstance(each, Variable)]


def is_settled(index: Index) -> bool:
    """Whether the region's arguments decide it."""
    return not _variables(index)


def expanded(index: Index) -> Index:
    """With each named size replaced by what it is."""
    definitions = {x: x.definition for x in _variables(index) if x.definition is not None}
    return symbolic.substitute(index, definitions) if definitions else index


def least(index: Index) -> Index | None:
    """A lower bound that is settled. The newest variable goes first: its bounds have others."""
    while variables := _variables(index):
        newest, slope, rest = max(variables), dict[Any, int](), index
        for term, factor in symbolic.terms_of(index).items():
            if newest in term:
                slope[term[: term.index(newest)] + term[term.index(newest) + 1 :]] = factor
        steep = symbolic.total(math.prod([x.index for x in term]) * c for term, c in slope.items())
        rest = index - steep * newest.index
        if newest.definition is not None:
            index = rest + steep * newest.definition
        elif proves(steep):
            index = rest + steep * newest.low
        elif proves(-steep):
            index = rest + steep * newest.high
        else:
            return None
    return index


def _now(index: Index) -> int:
    symbols: list[Any] = symbolic.symbols_in([index])
    return int(symbolic.evaluate(index, {each: each.value for each in symbols}))


def proves(index: Index) -> bool:
    """Whether it is never negative. False means "perhaps it is"."""
    if interval(index)[0] >= 0 or block().known.get(("holds", index)):
        return True
    low = least(index)
    if low is None or _now(low) < 0:
        return False
    if not symbolic.is_nonnegative(low):
        tracer().sources.guard(low)
    return True


def decide(index: Index) -> bool | None:
    """Whether it is at least 0; None if that is known only when the routine runs."""
    return True if proves(index) else False if proves(-1 - index) else None


def require(index: Index, problem: str) -> None:
    """That it is at least 0. If it is not, NumPy takes the call."""
    holds = decide(index)
    if holds is False:
        raise Unsupported(problem)
    if holds is None:
        block().fail_if(routines.is_less(index, 0))
        block().known["holds", index] = True


def require_equal(first: Index, second: Index, problem: str) -> Index:
    """Returns the simpler."""
    if (difference := expanded(first) - expanded(second)) != 0:
        require(difference, problem)
        require(-difference, problem)
    return min(first, second, key=lambda x: (not is_settled(x), not isinstance(x, int)))


def constant(index: Index) -> int:
    """Its value, for which alone the region is then good."""
    if not is_settled(index := expanded(index)):
        raise NeedsConstant("a size or a number that changes in a loop is needed to compile it")
    value = _now(index)
    assert proves(index - value) and proves(value - index)
    return value


def _extreme(op: str, first: Index, second: Index, pick: Callable[..., int]) -> Index:
    if (is_above := decide(first - second)) is not None or proves(second - first):
        return first if bool(is_above) == (pick is max) else second
    (low, other_low), (high, other_high) = zip(interval(first), interval(second))
    bounds = (second, max(high, other_high)) if pick is max else (min(low, other_low), second)
    typical = pick(symbolic.hint(first), symbolic.hint(second))
    return let(_instruction(op, first, second), bounds[0], bounds[1], typical)


def smaller(index: Index, bound: Index) -> Index:
    return _extreme("minimum", index, bound, min)


def larger(index: Index, bound: Index) -> Index:
    return _extreme("maximum", index, bound, max)


def divided(dividend: Index, divisor: Index) -> tuple[Index, Index]:
    """`divmod`, by a number that is known to be positive."""
    if divisor == 1:
        return dividend, 0
    if isinstance(divisor, int) and all(
        factor % divisor == 0 for term, factor in symbolic.terms_of(dividend).items() if term
    ):
        return dividend // divisor, dividend % divisor
    (low, high), (smallest, largest) = interval(dividend), interval(divisor)
    ends = [x // max(y, 1) for x in (low, high) for y in (smallest, largest)]
    if is_settled(dividend) and is_settled(divisor):
        derived = tracer().sources.derived
        rest = derived(f"({dividend}) % ({divisor})", 0, largest - 1)
        return derived(f"({dividend}) // ({divisor})", min(ends), max(ends)), rest
    typical = symbolic.hint(dividend) // max(symbolic.hint(divisor), 1)
    whole = let(_instruction("floor_divide", dividend, divisor), min(ends), max(ends), typical)
    return whole, let(_instruction("remainder", dividend, divisor), 0, divisor - 1)


def step_of(value: Any) -> Index:
    """Of a range or a slice. One that changes in a loop has to be positive."""
    if is_settled(step := expanded(index_of(value))):
        if not (number := constant(step)):
            raise Unsupported("a step is 0")
        return number
    low, high = interval(step)
    if 1 <= low <= high <= MOST_TRIPS and symbolic.hint(step) >= 2:
        return step
    if proves(-step):
        raise NeedsConstant("a negative step changes in a loop")
    require(step - 1, "a step is not positive")
    step = moderate(step)
    # A symbol of its own, whose range says so.
    return let(_instruction("maximum", step, 1), 1, interval(step)[1], max(symbolic.hint(step), 2))


def is_backward(step: Index) -> bool:
    return isinstance(step, int) and step < 0


def steps_between(start: Index, stop: Index, step: Index) -> Index:
    """The length of a range, or if it is empty, some number below 1."""
    span, stride = (start - stop, -step) if is_backward(step) else (stop - start, step)
    return divided(span + stride - 1, stride)[0]


def from_the_start(index: Index, size: Index) -> Index:
    """A negative index counts from the end."""
    if (is_plain := decide(index)) is not None:
        return index if is_plain else index + size
    choices = routines.is_less(index, 0), routines.integer(index + size), routines.integer(index)
    low, high = interval(index)
    return let(Expr("where", dtypes.int64, choices), low, max(high, interval(size)[1]), 0)


def size_of(index: Index, limit: Index | None = None) -> Index:
    """What stands for it in a shape. It is not negative, nor above any limit.

    The passes take a size to be a number above 0, or to be typically above 1. So any other gets a
    symbol of its own, which also says how much memory to set aside.
    """
    if is_settled(index := expanded(index)):
        if _now(index) > 0:
            return _settled_size(index)
        limit = 1
    if (bound := least(-index)) is not None and _now(-bound) <= LARGEST:
        limit = -bound if limit is None or _now(-bound) < _now(-(least(-limit) or 0)) else limit
    if limit is None:
        raise NeedsConstant(NEEDS_THE_SIZE)
    known = block().known
    if ("size", index) not in known:
        typical = min(max(symbolic.hint(index), TYPICAL), symbolic.hint(limit))
        known["size", index] = symbol = variable("n", 0, limit, max(typical, 2))
        symbol.definition = index
        block().writer.limits[symbol] = larger(limit, 0) if is_settled(limit) else limit
        block().emit(Let(symbol, routines.integer(index)))
    named: Index = known["size", index].index
    return named


def _settled_size(index: Index) -> Index:
    if not proves(index - 2):
        return constant(index)
    if symbolic.hint(index) >= 2:
        return index
    return tracer().sources.derived(str(index), 2, interval(index)[1])


def index_of(value: Any) -> Index:
    """`operator.index`, of anything that has one."""
    if isinstance(value, Integer):
        return value.index
    if isinstance(value, (int, np.integer)):
        return int(value)
    types = types_of(value) or ()
    scalar = value.scalar if isinstance(value, (Number, Either)) else value
    is_whole = isinstance(scalar, Array) and not scalar.shape and scalar.dtype.kind in "iu"
    if not (is_whole or types == (int,)) or bool in types:
        raise Unsupported("an integer is expected")
    if scalar.dtype == np.uint64:  # The upper half must not pass for negative numbers.
        block().fail_if(routines.is_less(_loaded(scalar), 0))
    return _loaded(scalar)


def _loaded(scalar: Array) -> Index:
    if not scalar.is_scalar or ("scalar", scalar.memory) not in block().known:
        graph = block().graph
        node = graph.view(block().read(scalar.memory), (), scalar.map)
        memory = block().allocate(graph.add("convert", [node], (), dtypes.int64))
        block().flush()
        symbol = block().known["scalar", scalar.memory] = variable("n", -ANY - 1, ANY, 0)
        block().emit(Let(symbol, routines.scalar_in(memory.buffer)))
    index: Index = block().known["scalar", scalar.memory].index
    return index


def moderate(index: Index) -> Index:
    """The same number, known to be small enough to compute with."""
    low, high = interval(index)
    if low >= -MOST_TRIPS and high <= MOST_TRIPS:
        return index
    for bound in (-MOST_TRIPS, MOST_TRIPS):
        ends = (index, bound) if bound < 0 else (bound, index)
        block().fail_if(routines.is_less(*ends))
    return let(routines.integer(index), -MOST_TRIPS, MOST_TRIPS, symbolic.hint(index))
