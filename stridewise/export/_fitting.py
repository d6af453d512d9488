"""One graph with symbolic sizes, from graphs of one structure at several sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stridewise.export._contents import Case, Check, Operation
from stridewise.export._sizes import Point, Region
from stridewise.ir import symbolic
from stridewise.ir.fitting import Fit, Samples
from stridewise.ir.symbolic import Index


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


class RegionFit(Fit):
    """Finds an expression of the dimensions that gives a number's value at every point."""

    has_many_samples = True

    def __init__(self, region: Region, points: Sequence[Point]) -> None:
        super().__init__()
        self.region, self.points, self._what = region, points, ""
        for symbol in region:
            if len(set(samples := tuple([point[symbol] for point in points]))) > 1:
                self._known[samples] = self._factors[samples] = symbol.index

    def number(self, samples: Samples, what: str) -> Index:
        self._what = what
        return self.size(samples)

    def _unexplained(self, samples: Samples, is_size: bool = True) -> Index:
        shown = ", ".join(map(str, list(dict.fromkeys(samples))[:6]))
        raise NoFit(f"{self._what} ({shown}, ...) is no sum, product or quotient of dimensions")

    def case(self, cases: Sequence[Case]) -> Case:
        twins = list(zip(*[case.operations for case in cases]))
        operations = [
            self._operation(x, twins[x[0].inputs[0]] if x[0].inputs else ()) for x in twins
        ]
        checks = list(map(_common_check, zip(*[case.checks for case in cases])))
        return _tidied(Case(self.region, operations, cases[0].outputs, cases[0].writes, checks))

    def _operation(self, twins: Sequence[Operation], sources: Sequence[Operation]) -> Operation:
        first = twins[0]
        self._what = f"a size at {first.source}"
        self._dense_strides(twins)
        shape, attrs = self.node(twins, sources)
        self._learn(tuple([symbolic.hint(each.numel) for each in twins]), symbolic.product(shape))
        if len({repr(each.attrs.get("value")) for each in twins}) > 1:
            values = tuple([int(each.attrs["value"]) for each in twins])
            size = self.number(values, f"a number at {first.source}")
            return first._replace(op="size", shape=shape, attrs={"size": size})
        return first._replace(shape=shape, attrs=attrs)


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
        key = at if operation.is_weight else (*operation[:5], repr(operation.attrs))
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
