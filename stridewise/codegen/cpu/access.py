"""Moving vectors between memory and registers. A lane that is masked off touches nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from stridewise.codegen.cpu.llvm import I1, I32, I64, VOID, Number, Type, Value, Variable

LINE_BYTES = 64


class Matrix(NamedTuple):
    """Elements in memory, with a stride for each direction."""

    start: Value
    row: Number
    column: Number
    element: Type

    def at(self, row: Number, column: Number) -> Value:
        down = self.start.offset(row * self.row, self.element)
        return down.offset(column * self.column, self.element)

    def vector(self, row: Number, column: Number, lanes: int, mask: Value | None) -> Value:
        """Neighbours in a row."""
        type = self.element.times(lanes)
        return load_strided(self.at(row, column), type, self.column, mask)

    def from_(self, row: Number, column: Number) -> Matrix:
        return self._replace(start=self.at(row, column))

    def transposed(self) -> Matrix:
        return self._replace(row=self.column, column=self.row)


def load(start: Value, type: Type, stride: int, mask: Value | None) -> Value:
    """Lane `i` comes from `start[i * stride]`, for a short stride."""
    lanes = type.lanes
    if stride == 1:
        return start.load(type) if mask is None else _masked("load", start, type, mask)
    if stride == -1:
        lowest = start.offset(1 - lanes, type)
        return _reversed(load(lowest, type, 1, None if mask is None else _reversed(mask)))
    return load_fields(start, type, stride, 0, mask)[0]


def load_strided(start: Value, type: Type, stride: Number, mask: Value | None) -> Value:
    """The same for any stride, which need not be known yet."""
    if isinstance(stride, int) and stride == 1:
        return load(start, type, 1, mask)
    steps = start.function.vector(I64, range(type.lanes)) * stride
    return gather(start.offset(steps, type), type, mask)


def load_lanes(start: Value, type: Type, stride: Value) -> Value:
    """A lane at a time. Gathers and scatters are microcode, and take longer than that."""
    vector, element = start.function.constant(type, 0), type.times(1)
    for lane in range(type.lanes):
        vector = vector.with_lane(lane, start.item(stride * lane, element))
    return vector


def store_lanes(start: Value, vector: Value, stride: Value) -> None:
    for lane in range(vector.type.lanes):
        start.offset(stride * lane, vector.type.times(1)).store(vector.lane(lane))


def load_fields(
    start: Value, type: Type, length: int, last: int, mask: Value | None
) -> list[Value]:
    """A vector for each field of some records. Those behind the `last` may hold anything."""
    lanes = type.lanes
    end, vectors = (lanes - 1) * length + last + 1, []  # Memory may end there too.
    for at in range(0, lanes * length, lanes):
        if mask is not None:
            wanted = _of_records(mask, at, length, last)
            vectors.append(_masked("load", start.offset(at, type), type, wanted))
        elif (excess := at + lanes - end) > 0:
            earlier = start.item(at - excess, type)
            vectors.append(earlier.shuffle([min(x + excess, lanes - 1) for x in range(lanes)]))
        else:
            vectors.append(start.item(at, type))
    return deinterleaved(vectors)


def store_fields(start: Value, fields: Sequence[Value], mask: Value | None) -> None:
    """Whole records, from a vector for each field."""
    type, length = fields[0].type, len(fields)
    for number, vector in enumerate(interleaved(fields)):
        at = number * type.lanes
        wanted = None if mask is None else _of_records(mask, at, length, length - 1)
        store(start.offset(at, type), vector, 1, wanted, False)


def deinterleaved(vectors: Sequence[Value]) -> list[Value]:
    """From consecutive records, which have as many fields as there are vectors, to the fields."""
    count, lanes = len(vectors), vectors[0].type.lanes
    if count % 2 or count == 2:
        return [_picked(vectors, range(field, count * lanes, count)) for field in range(count)]
    halves = zip(*[deinterleaved(vectors[at : at + 2]) for at in range(0, count, 2)])
    return [field for pair in zip(*map(deinterleaved, halves)) for field in pair]


def interleaved(fields: Sequence[Value]) -> list[Value]:
    """The inverse of `deinterleaved`."""
    count, lanes = len(fields), fields[0].type.lanes
    if count % 2 or count == 2:
        places = [at % count * lanes + at // count for at in range(count * lanes)]
        return [_picked(fields, places[at : at + lanes]) for at in range(0, len(places), lanes)]
    halves = zip(interleaved(fields[::2]), interleaved(fields[1::2]))
    return [vector for pair in halves for vector in interleaved(pair)]


def _picked(vectors: Sequence[Value], places: Sequence[int]) -> Value:
    """Lanes from anywhere in several vectors. One shuffle takes in each further vector."""
    lanes = len(places)
    first, *others = dict.fromkeys(place // lanes for place in places)
    result, picks = vectors[first], [place % lanes for place in places]
    for other in others:
        picks = [lanes + x % lanes if x // lanes == other else y for x, y in zip(places, picks)]
        result, picks = result.shuffle(picks, vectors[other]), list(range(lanes))
    return result if picks == list(range(lanes)) else result.shuffle(picks)


def _of_records(mask: Value, start: int, length: int, last: int) -> Value:
    """From a mask of records, that of a vector of their memory, with the fields up to `last`."""
    lanes = mask.type.lanes
    places = [divmod(at, length) for at in range(start, start + lanes)]
    return mask.shuffle([x if field <= last else lanes for x, field in places], mask.like(False))


def store(start: Value, value: Value, stride: int, mask: Value | None, streaming: bool) -> None:
    """Streaming goes past the cache, and needs an address that is aligned to the vector."""
    type = value.type
    if stride != 1:
        mask = start.function.constant(I1.times(type.lanes), True) if mask is None else mask
        for at in range(0, type.lanes * stride, type.lanes):
            repeated = value.shuffle([lane // stride for lane in range(at, at + type.lanes)])
            # Where a constant mask leaves one lane of a register, LLVM may store the wrong element.
            wanted = _of_records(mask, at, stride, 0) ^ start.function.opaque_false()
            _masked("store", start.offset(at, type), type, wanted, repeated)
    elif mask is not None:
        _masked("store", start, type, mask, value)
    elif streaming:
        alignment = min(type.lanes * type.bits // 8, 64)
        start.function.do(f"store {value}, {start}, align {alignment}, !nontemporal !{{i32 1}}")
    else:
        start.store(value)


def load_rows(starts: Sequence[Value], type: Type, count: Value | None) -> list[Value]:
    """A vector from each address, or only its first `count` lanes."""
    if count is None:
        return [start.load(type) for start in starts]
    # Masked loads from memory are much slower than plain ones, even with every lane in use.
    function = count.function
    rows = [Variable(function.constant(type, 0)) for _ in starts]
    for is_whole in (True, False):
        with function.when(count >= type.lanes if is_whole else count < type.lanes):
            mask = None if is_whole else lanes_below(count, type.lanes)
            for row, start in zip(rows, starts):
                row.set(load(start, type, 1, mask))
    return [row.get() for row in rows]


def lanes_below(count: Value, lanes: int) -> Value:
    """The mask of the first `count` lanes."""
    limit = count.at_most(lanes).cast("trunc", I32)
    return count.function.vector(I32, range(lanes)) < limit


def mask_for(count: Value, lanes: int) -> Value | None:
    """The same, or None if they are known to be all."""
    return None if count.number == lanes else lanes_below(count, lanes)


def whole_and_rest(
    count: Value, lanes: int, is_whole: bool = False
) -> Iterator[tuple[Value, Value | None]]:
    """Yields inside a loop over whole vectors, and then for the masked one that may be left."""
    function = count.function
    whole = count & -lanes if count.number is None else count.like(count.number // lanes * lanes)
    if whole.number != 0:
        with function.loop(0, whole, lanes) as position:
            yield position, None
    if not is_whole and (count.number is None or count.number % lanes):
        with function.when(whole < count):
            yield whole, lanes_below(count - whole, lanes)


def gather(pointers: Value, type: Type, mask: Value | None) -> Value:
    return _masked("gather", pointers, type, mask)


def scatter(pointers: Value, value: Value, mask: Value | None) -> None:
    _masked("scatter", pointers, value.type, mask, value)


def transposed(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square of vectors: interleaving halves log2(n) times is a transposition."""
    count, half = len(rows), len(rows) // 2
    low = [lane // 2 + lane % 2 * count for lane in range(count)]
    high = [lane + half for lane in low]
    for _ in range(half.bit_length()):
        rows = [
            rows[at].shuffle(lanes, rows[at + half]) for at in range(half) for lanes in (low, high)
        ]
    return list(rows)


def each_folded(vectors: list[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Lane `i` combines those of vector `i`. Two share each step, which halves the shuffles."""
    count = len(vectors)

    def neighbours(a: Value, b: Value | None = None) -> Value:
        lanes = a.type.lanes * (1 if b is None else 2)
        return combine(a.shuffle(range(0, lanes, 2), b), a.shuffle(range(1, lanes, 2), b))

    while len(vectors) > 1:
        vectors = list(map(neighbours, vectors[::2], vectors[1::2]))
    while vectors[0].type.lanes > count:
        vectors = [neighbours(vectors[0])]
    return vectors[0]


def _masked(
    kind: str, where: Value, type: Type, mask: Value | None, value: Value | None = None
) -> Value:
    function = where.function
    name = f"llvm.masked.{kind}.{type.suffix}.{where.type.suffix}"
    alignment = function.constant(I32, type.bits // 8)
    mask = function.constant(I1.times(type.lanes), True) if mask is None else mask
    if kind == "load" and function.module.target.has_masks_in_vectors:
        # Given a constant mask, LLVM may load the unused lanes after all, from past a buffer's end.
        mask = mask ^ function.opaque_false()
    if kind == "store" and not type.is_float:
        # Given a mask of one lane, LLVM stores a narrowed integer at its old width, over the next.
        mask = mask ^ function.opaque_false()
    if value is None:
        return function.call(type, name, where, alignment, mask, function.constant(type, 0))
    return function.call(VOID, name, value, where, alignment, mask)


def _reversed(vector: Value) -> Value:
    return vector.shuffle(range(vector.type.lanes - 1, -1, -1))
