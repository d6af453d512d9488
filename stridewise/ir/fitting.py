"""Symbolic sizes from concrete graphs: fitting polynomials to the integers of like graphs.

Python computes real integers, so every trace is concrete. Where graphs differ only in those,
each one has a value in each graph, and this finds an expression that gives them all. It is only
a guess. `compile` checks it against every later graph, and `export` proves it for a whole range.
"""

from __future__ import annotations

import abc
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from stridewise.eager.core.dtypes import DType
from stridewise.ir import index_maps, symbolic
from stridewise.ir.graph import Graph, Node
from stridewise.ir.index_maps import Order, Shape
from stridewise.ir.ops import SCATTERS
from stridewise.ir.symbolic import Index, Quotient

Samples = tuple[int, ...]  # One integer, in each of the graphs.
Twins = Sequence[Any]  # One node in each of the graphs: its `shape`, `order` and `attrs` are read.

MOST_DIVISORS = 64  # How many are tried for one quotient.
MOST_SUMMANDS = 24
MOST_FACTORS = 4  # With few samples, a longer product is likely to be chance.


def integers_of(shape: Shape, attrs: dict[str, Any]) -> tuple[Index, ...]:
    """Those of a node that can follow the sizes."""
    return (*shape, *attrs["strides"], attrs["offset"]) if "strides" in attrs else shape


def sizes_of(twins: Twins) -> list[Samples]:
    return list(zip(*[map(symbolic.hint, each.shape) for each in twins]))


def add_resized(
    graph: Graph, op: str, inputs: list[Node], shape: Shape, dtype: DType, order: Order, attrs: Any
) -> Node:
    """Add a recorded operation at other sizes. Any index maps that it has follow from its shape."""
    if op == "iota":
        return graph.iota(shape)
    if op in SCATTERS:
        return graph.scatter(inputs[0], inputs[1:], order, attrs["accumulate"], op)
    return graph.add(op, inputs, shape, dtype, order, **attrs)


def quotient(dividend: Index, divisor: int) -> Index:
    """`dividend // divisor`, in a form that does not depend on the dimensions' ranges."""
    whole: Index = 0
    for term, factor in symbolic.terms_of(dividend).items():
        if not term or factor % divisor == 0:
            whole += symbolic.product([atom.index for atom in term]) * (factor // divisor)
    rest = dividend - whole * divisor
    return whole if isinstance(rest, int) else whole + Quotient.of(rest, divisor)


class Fit(abc.ABC):
    """Tries the simplest forms first. Equal samples get one expression, so shapes stay equal."""

    # Two samples fit nearly any line. So only with many may a form have several free coefficients.
    has_many_samples: bool

    def __init__(self) -> None:
        self._known: dict[Samples, Index] = {}
        self._factors: dict[Samples, Index] = {}  # Those that are not products of others.

    @abc.abstractmethod
    def _unexplained(self, samples: Samples, is_size: bool = True) -> Index:
        """What stands for a size, or for an offset, that no form fits."""

    def size(self, samples: Samples) -> Index:
        if samples in self._known:
            return self._known[samples]
        if (product := self._product(samples)) is not None:
            return self._learn(samples, product) if self.has_many_samples else product
        if len(samples) == 1:
            return samples[0]
        quotients = self._quotients(samples) if self.has_many_samples else ()
        guess = next(itertools.chain(self._sums(samples), quotients), None)
        return self._learn(samples, guess or self._unexplained(samples), is_factor=True)

    def node(self, twins: Twins, sources: Twins) -> tuple[Shape, dict[str, Any]]:
        """A node's shape and attributes. `sources` is its first input, if it has one."""
        shape, attrs = tuple(map(self.size, sizes_of(twins))), twins[-1].attrs
        if "strides" not in attrs:
            return shape, attrs
        dense = self._dense_strides(sources)
        strides = tuple(map(self._stride, zip(*[each.attrs["strides"] for each in twins])))
        offset = self._offset(tuple([each.attrs["offset"] for each in twins]), dense)
        return shape, {"strides": strides, "offset": offset}

    def _dense_strides(self, twins: Twins) -> list[tuple[Samples, Index]]:
        """Outermost first. They need no guessing, however many sizes they are a product of."""
        sizes, order = sizes_of(twins), twins[-1].order
        strides = index_maps.dense_strides(tuple(map(self.size, sizes)), order)
        samples: list[Any] = [*zip(*[index_maps.dense_strides(x, order) for x in zip(*sizes)])]
        for each in zip(samples, strides):
            self._learn(*each)
        return [(samples[dim], strides[dim]) for dim in order]

    def _stride(self, samples: Samples) -> Index:
        return -self.size(tuple([-x for x in samples])) if max(samples) < 0 else self.size(samples)

    def _offset(self, samples: Samples, dense: list[tuple[Samples, Index]]) -> Index:
        """Where a view starts, fitted one dimension of its source at a time."""
        if self.has_many_samples and (whole := self._product(samples)) is not None:
            return whole
        offset: Index = 0
        rests: Any = samples
        for steps, stride in dense:
            position, rests = zip(*map(divmod, rests, steps))
            if len(set(position)) == 1:
                offset += position[0] * stride
            elif self.has_many_samples:
                offset += self.size(position) * stride
            elif start := self._known.get(position) or next(self._sums(position), None):
                offset += start * stride
            else:
                return self._unexplained(samples, is_size=False)
        return offset

    def _learn(self, samples: Samples, size: Index, is_factor: bool = False) -> Index:
        if self.has_many_samples:
            if _is_constant(samples) or isinstance(size, int):
                return samples[0]
            is_factor |= samples not in self._known and not self._divisors(samples)
        if is_factor and min(samples) > 0:
            self._factors[samples] = size
        return self._known.setdefault(samples, size)

    def _divisors(self, samples: Samples) -> list[Samples]:
        return [x for x in self._factors if all(b and not a % b for a, b in zip(samples, x))]

    def _product(self, samples: Samples) -> Index | None:
        limits = [math.inf] if self.has_many_samples else range(MOST_FACTORS + 1)
        return next((each for most in limits for each in self._products(samples, most)), None)

    def _products(self, samples: Samples, most: float) -> Iterator[Index]:
        """At most so many factors, times a constant; or with many samples, times a line."""
        if _is_constant(samples):
            yield samples[0]
        if self.has_many_samples and samples in self._known:
            yield self._known[samples]
        for factor in self._divisors(samples) if most else ():
            rest = tuple([a // b for a, b in zip(samples, factor)])
            yield from (each * self._factors[factor] for each in self._products(rest, most - 1))
        if self.has_many_samples:
            yield from self._lines(samples, [*self._known])

    def _lines(self, samples: Samples, pool: list[Samples]) -> Iterator[Index]:
        """`a * known + b`."""
        rises = _rises(samples)
        for known in pool:
            if (slope := self._slope(rises, _rises(known))) is not None:
                yield self._known[known] * slope + (samples[0] - known[0] * slope)

    def _sums(self, samples: Samples) -> Iterator[Index]:
        """A line, or `a * known + b * known + c`, as the length of a concatenation is."""
        pool = [*self._factors][: MOST_SUMMANDS // 2]
        if self.has_many_samples:
            pool = list(dict.fromkeys([*self._factors, *reversed(self._known)]))[:MOST_SUMMANDS]
        yield from self._lines(samples, pool)
        target = _rises(samples)
        for first, second in itertools.combinations(pool, 2):
            u, v = _rises(first), _rises(second)
            a = self._slope(_without(target, v), _without(u, v)) if self.has_many_samples else 1
            b = None if a is None else self._slope([x - a * y for x, y in zip(target, u)], v)
            if a is not None and b is not None:
                rest = samples[0] - a * first[0] - b * second[0]
                yield self._known[first] * a + self._known[second] * b + rest

    def _quotients(self, samples: Samples) -> Iterator[Index]:
        """`a * ((known + b) // d) + c`, as the result of a strided window is."""
        for known, size in list(self._known.items())[:MOST_SUMMANDS]:
            low, high = known.index(min(known)), known.index(max(known))
            scale = math.gcd(*_rises(samples)) * (1 if samples[high] > samples[low] else -1)
            steps = [(value - samples[low]) // scale for value in samples]
            width, count = known[high] - known[low], steps[high]
            for divisor in range(max(width // (count + 1), 2), width + 2)[:MOST_DIVISORS]:
                needed = [divisor * step - value for step, value in zip(steps, known)]
                least, most = max(needed), min(needed) + divisor - 1
                if least <= most:  # From the middle, sampling the next jump halves the doubt.
                    yield quotient(size + (least + most) // 2, divisor) * scale + samples[low]

    def _slope(self, multiples: Sequence[int], units: Sequence[int]) -> int | None:
        """The integer by which all the units are multiplied. With few samples it has to be 1."""
        slope = next((a // b for a, b in zip(multiples, units) if b), None)
        fits = slope is not None and all(a == b * slope for a, b in zip(multiples, units))
        return slope if fits and (slope == 1 or self.has_many_samples) else None


def _is_constant(samples: Samples) -> bool:
    """A lone sample is no evidence of that, unless it is 0 or 1."""
    return len(set(samples)) == 1 and (len(samples) > 1 or samples[0] < 2)


def _rises(samples: Samples) -> list[int]:
    return [value - samples[0] for value in samples]


def _without(rises: list[int], other: list[int]) -> list[int]:
    """A step of Gaussian elimination: it leaves nothing of any multiple of `other`."""
    at = next(at for at, rise in enumerate(other) if rise)
    return [x * other[at] - y * rises[at] for x, y in zip(rises, other)]
