"""Cover every allowed size with a few graphs, or say why that cannot be done.

A region of sizes gets one graph if the model's traces at samples of it have one structure, an
expression fits each of their numbers, and no comparison that the model makes has two outcomes in
it. Otherwise the region is cut where the model changes, as it does between sizes 1 and 2.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

from stridewise.export import _sizes
from stridewise.export._contents import Case, Contents
from stridewise.export._dims import Dim, Hint
from stridewise.export._errors import ExportError
from stridewise.export._fitting import NoFit, RegionFit, structure
from stridewise.export._sizes import Point, Region, Undecided, point_text
from stridewise.export._tracing import Subject, Trace
from stridewise.export._verification import CaseVerifier, Invalid
from stridewise.export._vocabulary import DIVISIONS
from stridewise.export._watching import SizeWatch
from stridewise.ir import symbolic
from stridewise.ir.fitting import integers_of
from stridewise.ir.symbolic import Index, Symbol

MOST_CASES = 64
FEW_POINTS = 12  # A region this small is traced at every point.
MOST_TRACED = 256  # And one this small, if the model uses a size in a way that cannot be followed.
MOST_ROUNDS = 24
READ = "a size that the model reads"
# A `Dim` without a `max` gets the first of these at which every tensor could exist.
CEILINGS = [1 << bits for bits in range(24, 0, -2)]
HUGE = 1 << 16  # It also stops short of any change in the graph beyond this, as to 64-bit indices.
FARTHEST = 1 << 16  # A size that works up to here is taken to have no limit.


class Cut(Exception):
    """A region must be divided between two points, which are neighbours along one dimension."""

    def __init__(self, near: Point, far: Point, symbol: Symbol, reason: str) -> None:
        super().__init__(reason)
        self.symbol, self.point = symbol, max(near, far, key=lambda point: point[symbol])

    def halves(self, region: Region) -> list[Region]:
        values, at = region[self.symbol], self.point[self.symbol]
        parts = range(values.start, at), range(at, values.stop)
        return [{**region, self.symbol: part} for part in parts]


class TooLarge(ExportError):
    """Some allowed sizes are so large that they had better not be."""


def explore(subject: Subject) -> Contents:
    signature, explorer = subject.signature, Explorer(subject)
    result = explorer.trace(signature.example).result
    for ceiling in CEILINGS:
        region = {
            symbol: range(dim.min, 1 + (max(ceiling, symbol.hint) if dim.max is None else dim.max))
            for symbol, dim in signature.dims.items()
        }
        try:
            cases = explorer.cases(region)
            break
        except TooLarge:
            if ceiling == CEILINGS[-1] or None not in [dim.max for dim in signature.dims.values()]:
                raise
    used = {x.key for case in cases for x in case.operations if x.is_weight}
    weights = subject.weights.kept(used, {x.key for case in cases for x in case.written()})
    return Contents(region, signature.arguments, signature.inputs, result, weights, cases)


class Explorer:
    def __init__(self, subject: Subject) -> None:
        self.subject, self.example = subject, subject.signature.example
        self._unbounded = [s for s, dim in subject.signature.dims.items() if dim.max is None]
        self._traces: dict[tuple[int, ...], Trace | Exception] = {}

    def cases(self, region: Region) -> list[Case]:
        waiting, cases, cuts = [region], list[Case](), list[Cut]()
        while waiting:
            try:
                cases.append(self._case(region := waiting.pop()))
            except Cut as cut:
                if any(cut.point[symbol] > max(HUGE, symbol.hint) for symbol in self._unbounded):
                    raise TooLarge(str(cut)) from None
                waiting += cut.halves(region)
                cuts.append(cut)
                if len(cases) + len(waiting) > MOST_CASES:
                    # Nearly every model changes at a size of 1, so those cuts are not to blame.
                    cause = max(cuts, key=lambda each: each.point[each.symbol])
                    raise ExportError(
                        f"{cause.symbol.name} cannot be dynamic: the model needs more than "
                        f"{MOST_CASES} graphs, since {cause}; narrow the Dim, or leave it static"
                    ) from None
        return cases[::-1]

    def trace(self, point: Point) -> Trace:
        outcome = self.attempt(point)
        if isinstance(outcome, Trace):
            return outcome
        if point == self.example:
            raise outcome
        if "can't allocate memory" in str(outcome) or "calculation overflowed" in str(outcome):
            raise TooLarge(f"when {point_text(point)}: {outcome}; give a Dim a smaller max")
        good, bad, symbol = border(self.example, point, self._works)
        raise ExportError(
            f"the model works when {point_text(good)}, but not when {point_text(bad)}: "
            f"{self.attempt(bad)}; narrow the Dim, as with "
            f"Dim({symbol.name!r}, {'max' if bad[symbol] > good[symbol] else 'min'}={good[symbol]})"
        ) from outcome

    def _works(self, point: Point) -> bool:
        return isinstance(self.attempt(point), Trace)

    def attempt(self, point: Point) -> Trace | Exception:
        key = tuple([point[symbol] for symbol in self.example])
        if key not in self._traces:
            try:
                self._traces[key] = trace = self.subject.trace(point, SizeWatch())
                if repr(trace.result) != repr(self.trace(self.example).result):
                    raise ExportError("its result has another form, or other plain values")
            except Exception as error:
                self._traces[key] = error
        return self._traces[key]

    def _case(self, region: Region) -> Case:
        traces, wanted = list[Trace](), _samples(region, self.example)
        for _ in range(MOST_ROUNDS):
            for point in wanted:
                traces.append(self.trace(point))
                self._require_alike(traces[0], traces[-1])
            try:
                fit, case = _fitted(region, traces)
            except NoFit as problem:
                raise self._cut_at_bend(region, traces, str(problem)) from None
            doubts = [*self._doubts_of_model(fit, traces), *_jumps(_sizes_of(case), region)]
            doubts += _zeros_of_divisors(case)
            invalid = self._invalid(case)
            doubts += [invalid.point] if invalid and invalid.point else []
            sampled = {point_text(point) for point in fit.points}
            wanted = [
                x for key, x in {point_text(x): x for x in doubts}.items() if key not in sampled
            ]
            if not wanted:
                if invalid:
                    raise _refusal(region, f"its graph cannot be verified: {invalid}")
                return case
        raise _refusal(region, "its sizes follow no simple rule")

    def _cut_at_bend(self, region: Region, traces: list[Trace], problem: str) -> Cut:
        """A size such as that of `x[:100]` follows one rule up to a point, and then another."""
        fitting = traces[:1]
        for trace in sorted(traces[1:], key=lambda each: sum(each.point.values())):
            if not _fits(region, [*fitting, trace]):
                break
            fitting.append(trace)

        def goes_on(point: Point) -> bool:
            self._require_alike(fitting[0], self.trace(point))
            return _fits(region, [*fitting, self.trace(point)])

        return Cut(*border(fitting[0].point, trace.point, goes_on), problem)

    def _invalid(self, case: Case) -> Invalid | None:
        try:
            CaseVerifier(case, self.subject.signature.inputs, self.subject.weights.found).verify()
        except Invalid as invalid:
            return invalid
        return None

    def _require_alike(self, first: Trace, other: Trace) -> None:
        if _difference(first, other):
            near, far, symbol = border(
                first.point, other.point, lambda point: not _difference(first, self.trace(point))
            )
            how = _difference(self.trace(near), self.trace(far))
            reason = f"{how} between {point_text(near)} and {point_text(far)}"
            raise Cut(near, far, symbol, reason)

    def _doubts_of_model(self, fit: RegionFit, traces: list[Trace]) -> list[Point]:
        """Points that must be traced because of what the model's own code does with sizes."""
        region, start = fit.region, traces[0].point
        reads = list(zip(*[trace.reads for trace in traces]))
        if len(traces) == _sizes.volume(region) or all(len(set(each)) == 1 for each in reads):
            return []
        watch = SizeWatch([fit.number(each, READ) for each in reads])
        try:
            self.subject.trace(start, watch)
        except Exception as error:
            watch.escapes.append(f"it needs a plain int ({type(error).__name__}: {error})")
        for guard, line in watch.guards.items():
            try:
                point = _sizes.where_negative(guard, region)
            except Undecided:
                watch.escapes.append(f"{line} makes a comparison that cannot be decided")
                continue
            if point is not None:
                near, far, symbol = border(start, point, _holds(guard))
                reason = f"a comparison at {line} changes at {point_text(far)}"
                raise Cut(near, far, symbol, reason)
        if not watch.escapes:
            return list(_jumps([*watch.expected, *watch.quotients], region))
        if _sizes.volume(region) > MOST_TRACED:
            raise ExportError(
                f"a dynamic size would be fixed at one value: {watch.escapes[0]}. Keep it a "
                f"size or a tensor, or allow at most {MOST_TRACED} shapes, so that each is traced"
            )
        return list(_sizes.points_of(region))


def _fitted(region: Region, traces: list[Trace]) -> tuple[RegionFit, Case]:
    fit = RegionFit(region, [trace.point for trace in traces])
    case = fit.case([trace.case for trace in traces])
    for samples in zip(*[trace.reads for trace in traces]):
        fit.number(samples, READ)
    return fit, case


def _fits(region: Region, traces: list[Trace]) -> bool:
    try:
        _fitted(region, traces)
    except NoFit:
        return False
    return True


def _holds(guard: Index) -> Callable[[Point], bool]:
    return lambda point: bool(symbolic.evaluate(guard, point) >= 0)


def _refusal(region: Region, problem: str) -> Exception:
    """With few points, each can have a graph of its own."""
    varying = [symbol for symbol, values in region.items() if len(values) > 1]
    if varying and _sizes.volume(region) <= MOST_CASES:
        low, symbol = _sizes.lowest(region), varying[0]
        return Cut(low, low | {symbol: low[symbol] + 1}, symbol, problem)
    names = " and ".join(symbol.name for symbol in varying)
    return ExportError(f"{names} cannot be dynamic: {problem}" if varying else problem)


def _difference(first: Trace, second: Trace) -> str | None:
    """In what two traces differ, other than in numbers that may follow the sizes."""
    a, b = first.case, second.case
    for x, y in itertools.zip_longest(a.operations, b.operations):
        if x is None or y is None or structure(x) != structure(y):
            line = (x and x.source) or (y and y.source)
            return f"{line or 'an input'} does something else"
    ends = [(x.outputs, x.writes, [check[:3] for check in x.checks]) for x in (a, b)]
    is_alike = ends[0] == ends[1] and len(first.reads) == len(second.reads)
    return None if is_alike else "the model takes another path"


def border(start: Point, end: Point, holds: Callable[[Point], bool]) -> tuple[Point, Point, Symbol]:
    """Neighbours between which something stops holding, and the dimension in which they differ."""
    for symbol in start:
        if not holds(start | {symbol: end[symbol]}):
            break
        start = start | {symbol: end[symbol]}
    good, bad = start[symbol], end[symbol]
    step = 1 if bad > good else -1
    guesses = [bad - step, good + step]  # Most changes are at one end of a range.
    while abs(bad - good) > 1:
        low, high = sorted((good, bad))
        middle = guesses.pop() if guesses else math.isqrt(low * high)
        middle = min(max(middle, low + 1), high - 1)
        good, bad = (middle, bad) if holds(start | {symbol: middle}) else (good, middle)
    return start | {symbol: good}, start | {symbol: bad}, symbol


def _samples(region: Region, example: Point) -> list[Point]:
    """Both ends of each dimension and some points between, small ones first.

    A model that loops over a size is then found out before it has to loop a million times.
    """
    if _sizes.volume(region) <= FEW_POINTS:
        return list(_sizes.points_of(region))
    low, top = _sizes.lowest(region), {symbol: values[-1] for symbol, values in region.items()}
    points = [low, top, _sizes.nearest(region, example)]
    for symbol, values in region.items():
        points += [low | {symbol: value} for value in (*values[1:2], values[-1])]
    for turn, power in enumerate((0.0, 0.25, 0.5, 0.75)):
        # Unequal steps keep the dimensions from being taken for one another.
        steps = [
            int(len(x) ** power) + (2 + turn) * (at + 1) for at, x in enumerate(region.values())
        ]
        points.append({s: x[step % len(x)] for (s, x), step in zip(region.items(), steps)})
    distinct = {point_text(point): point for point in points}.values()
    return sorted(distinct, key=lambda point: sum(point.values()))


def _sizes_of(case: Case) -> Iterator[Index]:
    for operation in case.operations:
        yield from (*integers_of(operation.shape, operation.attrs), operation.attrs.get("size", 0))


def _zeros_of_divisors(case: Case) -> Iterator[Point]:
    """Where a size that divides integers changes its sign. Eager mode raises if it is 0 there."""
    low = _sizes.lowest(case.region)
    for operation in case.operations:
        if operation.op in DIVISIONS and not operation.dtype.is_floating_point:
            divisor = case.operations[operation.inputs[1]]
            while divisor.op in ("convert", "as_strided"):
                divisor = case.operations[divisor.inputs[0]]
            if (size := divisor.attrs.get("size")) is not None:
                margin = (size if symbolic.evaluate(size, low) > 0 else -size) - 1
                if (point := _sizes.where_negative(margin, case.region)) is not None:
                    yield border(low, point, _holds(margin))[1]


def _jumps(sizes: Iterable[Index], region: Region) -> Iterator[Point]:
    """Both sides of the first steps of each quotient, which samples far apart leave in doubt."""
    low = _sizes.lowest(region)
    for atom in sorted({atom for size in set(sizes) for atom in _sizes.quotients_in(size)}):
        for symbol in _sizes.symbols_in(atom.index):
            start, end = low, low | {symbol: region[symbol][-1]}
            for _ in range(2):
                is_level = _is_level(atom.index, symbolic.evaluate(atom.index, start))
                if not is_level(end):
                    before, start, _ = border(start, end, is_level)
                    yield from (before, start)


def _is_level(size: Index, level: int) -> Callable[[Point], bool]:
    return lambda point: bool(symbolic.evaluate(size, point) == level)


def resolve_hints(subject: Subject) -> dict[str, Dim | None]:
    """A `Dim`, by name, for each `Dim.AUTO` and `Dim.DYNAMIC`, from trying which sizes work.

    These are only guesses at the ranges. The program is then made and verified like any other.
    """
    explorer, hints = Explorer(subject), subject.signature.hints
    explorer.trace(explorer.example)
    groups: dict[object, list[Symbol]] = {}
    for symbol in hints:  # Sizes that cannot change alone may have to stay equal.
        key = symbol if _can_change(explorer, [symbol]) else symbol.hint
        groups.setdefault(key, []).append(symbol)
    resolved: dict[str, Dim | None] = {}
    for group in groups.values():
        dim = _widest(explorer, group) if _can_change(explorer, group) else None
        for symbol in group:
            if dim is None and hints[symbol] is Hint.DYNAMIC:
                raise ExportError(f"{symbol.name} is DYNAMIC, but the model needs {symbol.hint}")
            resolved[symbol.name] = dim
    return resolved


def _attempt(explorer: Explorer, group: list[Symbol], size: int) -> Trace | None:
    outcome = explorer.attempt(explorer.example | dict.fromkeys(group, size))
    return outcome if isinstance(outcome, Trace) else None


def _can_change(explorer: Explorer, group: list[Symbol]) -> bool:
    """A size of 1 proves nothing, since it broadcasts."""
    neighbours = [group[0].hint + step for step in (1, -1)]
    return any(_attempt(explorer, group, size) for size in neighbours if size > 1)


def _widest(explorer: Explorer, group: list[Symbol]) -> Dim:
    first = group[0]

    def last_that_works(good: int, bad: int) -> int:
        ends = {first: good}, {first: bad}
        return border(*ends, lambda at: bool(_attempt(explorer, group, at[first])))[0][first]

    size, lowest = first.hint, min(first.hint, 1)
    least = lowest if _attempt(explorer, group, lowest) else last_that_works(size, lowest)
    usual = len(explorer.trace(explorer.example).case.operations)
    while size < FARTHEST:
        trace = _attempt(explorer, group, 4 * size + 1)
        if trace is None:
            return Dim(first.name, min=least, max=last_that_works(size, 4 * size + 1))
        if len(trace.case.operations) > 16 * usual + 1000:
            break  # It loops over the size, so going on would only take long.
        size = 4 * size + 1
    return Dim(first.name, min=least)
