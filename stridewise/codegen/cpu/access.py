"""Moving vectors between memory and registers. A lane that is masked off touches nothing."""

from __future__ import annotations

from collections.abc import Sequence

from stridewise.codegen.cpu.llvm import I1, I32, VOID, Type, Value, Variable


def load(start: Value, type: Type, stride: int, mask: Value | None) -> Value:
    """Lane `i` comes from `start[i * stride]`, for a short stride."""
    lanes = type.lanes
    if stride == 1:
        return start.load(type) if mask is None else _masked("load", start, type, mask)
    if stride == -1:
        lowest = start.offset(1 - lanes, type)
        return _reversed(load(lowest, type, 1, None if mask is None else _reversed(mask)))
    if mask is None:
        whole = start.load(type.times((lanes - 1) * stride + 1))
    else:
        whole = _masked("load", start, type.times(lanes * stride), _spread(mask, stride))
    return whole.shuffle(range(0, lanes * stride, stride))


def store(start: Value, value: Value, stride: int, mask: Value | None, streaming: bool) -> None:
    """Streaming goes past the cache, and needs an address that is aligned to the vector."""
    type = value.type
    if stride != 1:
        mask = start.function.constant(I1.times(type.lanes), True) if mask is None else mask
        repeated = value.shuffle([lane // stride for lane in range(type.lanes * stride)])
        _masked("store", start, repeated.type, _spread(mask, stride), repeated)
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


def _spread(mask: Value, stride: int) -> Value:
    """The mask of a vector `stride` times as long, with only every `stride`th lane in use."""
    lanes = mask.type.lanes
    picks = [lanes if lane % stride else lane // stride for lane in range(lanes * stride)]
    return mask.shuffle(picks, mask.like(False))
