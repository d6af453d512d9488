"""One graph with symbolic sizes, from graphs of one structure at several sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from stridewise.export._contents import Case, Check, Operation
from stridewise.export._sizes import Point, Region, quotient
from stridewise.ir import symbolic
from stridewise.ir.symbolic import Index

Samples = tuple[int, ...]  # One number, at each of the points.

MOST_DIVISORS = 64  # How many are tried for one quotient.
MOST_SUMMANDS = 24


class NoFit(Exception):
    """No size has these values. The message says what they are."""


def structure(operation: Operation) -> tuple[Any, ...]:
    """All that an operation is, apart from the numbers that may follow the sizes."""
    op, inputs, shape, dtype, order, attrs, _ = operation
    fixed = {name: value for name, value in attrs.items() if name not in ("strides", "offset")}
    if op == "constant" and _is_whole(attrs["value"]):
        fixed = {}
    return op, inputs, [min(symbolic.hint(size), 2) for size in shape], dtype, order, repr(fixed)


def _is_whole(value: Any) -> bool:
    is_float = type(value) is float and value.is_integer() and repr(value) != "-0.0"
    return type(value) is int or (is_float and abs(value) < 2**53)


class Fit:
    """Finds an expression that gives a number's value at every point, simplest forms first."""

    def __init__(self, region: Region, points: Sequence[Point]) -> None:
        self.region, self.points = region, points
        self._known: dict[Samples, Index] = {}
        self._factors: dict[Samples, Index] = {}  # Those that are not products of others.
        for symbol in region:
            samples = tuple([point[symbol] for point in points])
            if len(set(samples)) > 1:
                self._known[samples] = self._factors[samples] = symbol.index

    def size(self, samples: Samples, what: str) -> Index:
        size = self._product(samples)
        if size is None:
            guesses = itertools.chain(self._sums(samples), self._quotients(samples))
            if (size := next(guesses, None)) is None:
                shown = ", ".join(map(str, list(dict.fromkeys(samples))[:6]))
                raise NoFit(f"{what} ({shown}, ...) is no sum, product or quotient of dimensions")
        return self._learn(samples, size)

    def case(self, cases: Sequence[Case]) -> Case:
        operations: list[Operation] = []
        for twins in zip(*[case.operations for case in cases]):
            operations.append(self._operation(twins, operations))
        checks = list(map(_common_check, zip(*[case.checks for case in cases])))
        return _tidied(Case(self.region, operations, cases[0].outputs, cases[0].writes, checks))

    def _operation(self, twins: Sequence[Operation], earlier: list[Operation]) -> Operation:
        first, what = twins[0], f"a size at {twins[0].source}"
        shape = tuple([self.size(each, what) for each in zip(*[x.shape for x in twins])])
        operation = first._replace(shape=shape)
        for size in (*operation.strides, operation.numel):  # These need no guessing.
            self._learn(self._values(size), size)
        if "strides" in first.attrs:
            strides = [self.size(x, what) for x in zip(*[x.attrs["strides"] for x in twins])]
            offsets = tuple([each.attrs["offset"] for each in twins])
            offset = self._offset(offsets, earlier[first.inputs[0]], what)
            return operation._replace(attrs={"strides": tuple(strides), "offset": offset})
        if first.op == "constant" and len({repr(each.attrs["value"]) for each in twins}) > 1:
            values = tuple([int(each.attrs["value"]) for each in twins])
            size = self.size(values, f"a number at {first.source}")
            return operation._replace(op="size", attrs={"size": size})
        return operation

    def _offset(self, samples: Samples, source: Operation, what: str) -> Index:
        """Where a view starts, fitted one dimension of its source at a time."""
        offset = self._product(samples)
        if offset is None:
            offset = 0
            for stride in [source.strides[dim] for dim in source.order]:
                position, samples = zip(*map(divmod, samples, self._values(stride)))
                offset = offset + self.size(position, what) * stride
        return offset

    def _values(self, size: Index) -> Samples:
        if isinstance(size, int):
            return (size,) * len(self.points)
        return tuple([symbolic.evaluate(size, point) for point in self.points])

    def _learn(self, samples: Samples, size: Index) -> Index:
        """Equal numbers always get the same expression, so that shapes can be compared."""
        if isinstance(size, int) or len(set(samples)) == 1:
            return samples[0]
        if samples not in self._known and min(samples) > 0 and not self._divisors(samples):
            self._factors[samples] = size
        return self._known.setdefault(samples, size)

    def _divisors(self, samples: Samples) -> list[Samples]:
        return [x for x in self._factors if all(b and not a % b for a, b in zip(samples, x))]

    def _product(self, samples: Samples) -> Index | None:
        """Some known factors, times `a * known + b`."""
        if len(set(samples)) == 1:
            return samples[0]
        if samples in self._known:
            return self._known[samples]
        for factor in self._divisors(samples):
            rest = self._product(tuple([a // b for a, b in zip(samples, factor)]))
            if rest is not None:
                return rest * self._factors[factor]
        rises = _rises(samples)
        for known, size in self._known.items():
            if (slope := _ratio(rises, _rises(known))) is not None:
                return size * slope + (samples[0] - known[0] * slope)
        return None

    def _sums(self, samples: Samples) -> Iterator[Index]:
        """`a * known + b * known + c`, as the length of a concatenation is."""
        pool = list(dict.fromkeys([*self._factors, *reversed(self._known)]))[:MOST_SUMMANDS]
        target = _rises(samples)
        for first, second in itertools.combinations(pool, 2):
            u, v = _rises(first), _rises(second)
            at = next(at for at, rise in enumerate(v) if rise)
            # Eliminating the second leaves the first one's factor.
            a = _ratio(*[[x * v[at] - y * w[at] for x, y in zip(w, v)] for w in (target, u)])
            b = None if a is None else _ratio([x - a * y for x, y in zip(target, u)], v)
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


def _rises(samples: Samples) -> list[int]:
    return [value - samples[0] for value in samples]


def _ratio(multiples: Sequence[int], units: Sequence[int]) -> int | None:
    """The integer by which all the units are multiplied, if there is one."""
    ratio = next((a // b for a, b in zip(multiples, units) if b), None)
    fits = ratio is not None and all(a == b * ratio for a, b in zip(multiples, units))
    return ratio if fits else None


def _common_check(twins: Sequence[Check]) -> Check:
    """A message that names a changing size loses its ending."""
    first = twins[0]
    if len({each.message for each in twins}) == 1:
        return first
    place = first.message[first.message.rindex(" (at ") :]
    return first._replace(message="the index or value {} is out of range" + place)


def _tidied(case: Case) -> Case:
    """Without what tracing leaves in so that structures agree: repeats, and views of the whole."""
    operations: list[Operation] = []
    places: dict[int, int] = {}
    known: dict[object, int] = {}
    checked = [at for check in case.checks for at in check[:2]]
    for at in case.behind([*case.outputs, *checked, *[value for _, value in case.writes]]):
        operation = case.operations[at]
        operation = operation._replace(inputs=tuple([places[each] for each in operation.inputs]))
        if operation.inputs and _changes_nothing(operation, operations[operation.inputs[0]]):
            places[at] = operation.inputs[0]
            continue
        # Two literals with the same contents are one weight, but may be written apart.
        key = at if operation.op == "weight" else (*operation[:5], repr(operation.attrs))
        places[at] = known.setdefault(key, len(operations))
        if places[at] == len(operations):
            operations.append(operation)
    checks = [
        Check(places[failed], places[culprit], *rest) for failed, culprit, *rest in case.checks
    ]
    return Case(
        case.region,
        operations,
        [places[at] for at in case.outputs],
        [(places[target], places[value]) for target, value in case.writes],
        list(dict.fromkeys(checks)),
    )


def _changes_nothing(operation: Operation, source: Operation) -> bool:
    if operation[2:5] != source[2:5]:
        return False
    if operation.op == "convert":  # As in capture, a copy of what others can see stays.
        return source.op not in ("input", "weight", "as_strided", "write", "scatter")
    return operation.op == "as_strided" and (*operation.attrs.values(),) == (source.strides, 0)
