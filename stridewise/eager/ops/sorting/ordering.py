"""Sorting, and choosing elements by their rank. NaN ranks above every number."""

from __future__ import annotations

from stridewise.eager.capturing.symbols import as_index
from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import operator
from stridewise.eager.core.layout import with_size, wrap_dim
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.core.spec import Spec
from stridewise.eager.hints import Any, Tensor
from stridewise.eager.ops.copying.copies import COPY
from stridewise.eager.ops.index.gathers import at_least_vector
from stridewise.eager.ops.reduction.extremes import ValuesAndIndices
from stridewise.eager.ops.reduction.reductions import without_halves

SHORT_ROW = 32  # Up to this length, a plain stable sort is the quickest way to any rank.
NAN_BITS = 0x7F800001  # Just above infinity, in float32.


def _integer_keys(xp: Any, rows: Any) -> Any:
    """32-bit integers that are ordered as the float32 values are."""
    magnitudes = xp.minimum(xp.abs(rows).view("int32"), NAN_BITS)  # Every NaN is the same.
    return magnitudes * (1 - 2 * (rows < 0).view("int8"))


def _sorted_positions(keys: Any, positions: Any, descending: bool) -> Any:
    """Pack each position beneath its 32-bit key, which makes the fast, unstable sort stable."""
    packed = (~keys if descending else keys).astype("int64", order="C")
    packed <<= 32
    packed |= positions
    packed.sort()
    packed &= 0xFFFFFFFF
    return packed


def stable_order(xp: Any, rows: Any, descending: bool) -> Any:
    size = rows.shape[-1]
    if rows.itemsize < 4 or not (rows.size and SHORT_ROW < size < 2**31):
        if descending:
            return size - 1 - xp.argsort(rows[..., ::-1], kind="stable")[..., ::-1]
        return xp.argsort(rows, kind="stable")
    if rows.dtype.char == "f":
        return _sorted_positions(_integer_keys(xp, rows), xp.arange(size), descending)
    if rows.dtype.kind == "i" and rows.min() >= -(2**31) and rows.max() < 2**31:
        return _sorted_positions(rows, xp.arange(size), descending)
    # Wider values are sorted unstably first. Where some tie, their ranks then serve as keys.
    order = xp.argsort(rows)
    ascending = xp.take_along_axis(rows, order, -1)
    earlier, rises = ascending[..., :-1], xp.ones(rows.shape, "bool")
    rises[..., 1:] = (earlier != ascending[..., 1:]) & (earlier == earlier)
    if rises.all():
        return order[..., ::-1] if descending else order
    return _sorted_positions(rises.cumsum(-1), order, descending)


def _partial_order(xp: Any, rows: Any, start: int, count: int, descending: bool) -> Any:
    """Partition out the elements of the wanted ranks, and sort only those."""
    size = rows.shape[-1]
    first = size - start - count if descending else start
    edges = {first} if first + count == size else {first or count - 1, first + count - 1}
    chosen = xp.sort(xp.argpartition(rows, sorted(edges))[..., first : first + count])
    values = xp.take_along_axis(rows, chosen, -1)
    order = xp.take_along_axis(chosen, stable_order(xp, values, descending), -1)
    # Of the elements that tie with the last or the first, a partition may have taken any.
    is_in_doubt = xp.zeros(rows.shape[:-1], "bool")
    for end in {-1, 0} if start and count > 1 else {-1}:
        edge = xp.take_along_axis(rows, order[..., end, None], -1)
        ties = [xp.count_nonzero(each == edge, -1) for each in (rows, values)]
        is_in_doubt |= (ties[0] != ties[1]) | (edge != edge)[..., 0]
    if is_in_doubt.any():
        redone = stable_order(xp, rows[is_in_doubt], descending)
        order[is_in_doubt] = redone[..., start : start + count]
    return order


def or_first_nan(xp: Any, rows: Any, order: Any) -> Any:
    """For each row that has NaN, the position of the first in the place of its one rank's."""
    is_nan = rows != rows
    first = xp.argmax(is_nan, -1, keepdims=True)
    return xp.where((first > 0) | is_nan[..., :1], first, order)


def _ranked_kernel(
    xp: Any, x: Any, start: int, *, dim: int, count: int, descending: bool, finds_nan: bool
) -> Any:
    rows, size, start = without_halves(x).swapaxes(dim, -1), x.shape[dim], int(start)
    if size > SHORT_ROW and 0 < 2 * count < size:
        order = _partial_order(xp, rows, start, count, descending)
    else:
        order = stable_order(xp, rows, descending)
        order = order if count == size else order[..., start : start + count].copy()
    return (or_first_nan(xp, rows, order) if finds_nan else order).swapaxes(dim, -1)


def _ranked_rule(x: Spec, start: object, *, dim: int, count: int, **how: bool) -> Spec:
    if x.dtype.is_complex:
        raise RuntimeError("complex numbers have no order to sort by")
    return x.new(with_size(x.shape, dim, count), dtypes.int64)


# The positions along `dim` of the elements that sorting would put at `start`, `start + 1`, ...
# Equal elements keep their order. `start` is an operand, so that it can change without compiling.
RANKED = Primitive(
    "ranked",
    "x, start",
    rule=_ranked_rule,
    kernel=_ranked_kernel,
    bounds=lambda x, start, dim, **ranks: (0, x.shape[dim] - 1),
    batching="leading",
)


def length_along(input: Tensor, dim: int) -> int:
    """A dimension's size, where a 0-d tensor counts as a vector of one element."""
    dim = wrap_dim(dim, input.ndim)
    return input.shape[dim] if input.ndim else 1


def ranked(
    input: Tensor,
    dim: int,
    start: int,
    count: int,
    descending: bool = False,
    finds_nan: bool = False,
) -> Tensor:
    dim, rows = wrap_dim(dim, input.ndim), at_least_vector(input)
    positions = RANKED(
        rows, start, dim=dim, count=count, descending=bool(descending), finds_nan=finds_nan
    )
    return positions if input.ndim or not count else positions.view(())


def chosen(input: Tensor, dim: int, positions: Tensor, keepdim: bool = True) -> ValuesAndIndices:
    """The elements at positions along a dimension. Without `keepdim` there is one to a row."""
    values = input.gather(dim, positions)
    if keepdim:
        return ValuesAndIndices(values, positions)
    return ValuesAndIndices(values.squeeze(dim), positions.squeeze(dim))


def _laid_out_as(input: Tensor, result: Tensor) -> Tensor:
    if input._spec.is_contiguous or not input._spec.is_dense:
        return result
    return COPY(result, like=result._spec.restrided(input.shape, input.stride()))


@operator()
def argsort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = False
) -> Tensor:
    """The positions that sort a dimension. Equal elements always keep their order."""
    return _laid_out_as(input, ranked(input, dim, 0, length_along(input, dim), descending))


@operator()
def sort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = False
) -> ValuesAndIndices:
    """Sort along a dimension. Equal elements always keep their order."""
    positions = argsort(input, dim, descending)
    return ValuesAndIndices(_laid_out_as(input, input.gather(dim, positions)), positions)


@operator()
def msort(input: Tensor) -> Tensor:
    """The values sorted along the first dimension."""
    return sort(input, 0).values


@operator()
def topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> ValuesAndIndices:
    """The `k` greatest or least elements along a dimension, the most extreme and earliest first."""
    k, size = as_index(k), length_along(input, dim)
    if not 0 <= k <= size:
        raise RuntimeError(f"selected index k out of range: {k} of {size} elements")
    return chosen(input, dim, ranked(input, dim, 0, k if input.ndim else 1, largest))


def nonempty_length(name: str, input: Tensor, dim: int) -> int:
    size = length_along(input, dim)
    if not size:
        raise IndexError(f"{name}(): Expected reduction dim {dim} to have non-zero size")
    return size


@operator()
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """The `k`-th least element along a dimension, counting from 1."""
    k, size = as_index(k), nonempty_length("kthvalue", input, dim)
    if not 1 <= k <= size:
        raise RuntimeError(f"kthvalue(): selected number k out of range: {k} of {size} elements")
    return chosen(input, dim, ranked(input, dim, k - 1, 1), keepdim)
