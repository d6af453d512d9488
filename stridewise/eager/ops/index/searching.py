"""Finding values: in sorted sequences, in sets, and among a tensor's own elements."""

from __future__ import annotations

import math

from stridewise.eager.autograd.history import is_tracked
from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import function, operator
from stridewise.eager.core.layout import wrap_dim
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.core.spec import Spec, common_device
from stridewise.eager.hints import Any, Operand, Tensor
from stridewise.eager.ops.copying.joins import cat
from stridewise.eager.ops.index.gathers import pick, put
from stridewise.eager.ops.index.masks import TRUE_POSITIONS
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.reduction.reductions import without_halves
from stridewise.eager.ops.shared.promotion import dtype_of, widened
from stridewise.eager.ops.shared.sizes import deciding_size, is_counted_first
from stridewise.eager.ops.shared.validation import require_real
from stridewise.eager.ops.sorting.ordering import stable_order
from stridewise.eager.runtime.memory import is_on_gpu

PIVOTS = 16  # Comparing with so many costs a few gathers.
MOST_COLUMNS = 16  # Of slices that compiled code sorts, which takes a sort for each.


def _search_rule(edges: Spec, values: Spec, *, right: bool) -> Spec:
    common_device((edges, values))
    if not edges.ndim:
        raise RuntimeError("searchsorted(): the sorted sequence must have at least one dimension")
    if edges.ndim > 1 and (values.ndim, values.shape[:-1]) != (edges.ndim, edges.shape[:-1]):
        raise RuntimeError(
            f"searchsorted(): sequences {list(edges.shape)} and values {list(values.shape)} must "
            "agree in all but the last dimension"
        )
    return values.new(dtype=dtypes.int64)


def _search_kernel(xp: Any, edges: Any, values: Any, *, right: bool) -> Any:
    if edges.ndim == 1:
        return xp.searchsorted(edges, values, "right" if right else "left")
    # Bisect every row at once, deciding one bit of the answer in each step.
    size, found = edges.shape[-1], xp.zeros(values.shape, "int64")
    for bit in reversed(range(size.bit_length())):
        trial = xp.minimum(found + (1 << bit), size)
        edge = xp.take_along_axis(edges, trial - 1, -1)
        found = xp.where(_precedes(edge, values, right), trial, found)
    return found


def _precedes(edge: Any, value: Any, right: bool) -> Any:
    """For arrays or tensors. NaN comes after every number, as it does when they are sorted."""
    return (edge <= value) | (value != value) if right else ~(edge >= value) & (edge == edge)


def _search_decomposition(edges: Tensor, values: Tensor, right: bool) -> Tensor:
    """Every value is compared with a few pivots. Only the steps after that need gathers."""
    size, stride = edges.shape[-1], 1
    if not size:
        return values.new_zeros(values.shape, dtype=dtypes.int64)
    while size > PIVOTS * stride:
        stride *= 2
    pivots = edges[..., stride - 1 :: stride]
    passed = _precedes(
        pivots if edges.ndim == 1 else pivots.unsqueeze(-2), values[..., None], right
    )
    found: Tensor = passed.sum(-1, dtype=dtypes.int32 if size < 2**30 else dtypes.int64) * stride
    while stride := stride // 2:
        trial = (found + stride).clamp(max=size)
        edge = pick(edges, [trial - 1]) if edges.ndim == 1 else edges.gather(-1, trial - 1)
        found = where(_precedes(edge, values, right), trial, found)
    return found.long()


SEARCHSORTED = Primitive(
    "searchsorted",
    "edges, values",
    rule=_search_rule,
    kernel=_search_kernel,
    decomposition=_search_decomposition,
    bounds=lambda edges, values, right: (0, edges.shape[-1]),
    batching="search",
)


def _comparable(name: str, *operands: Operand) -> list[Tensor]:
    """The operands rounded to their common dtype, and then widened for a kernel."""
    require_real(name, *operands)
    dtype = dtype_of(*operands)
    return widened(dtype, *[each.to(dtype) for each in widened(dtype, *operands)])


@function
def searchsorted(
    sorted_sequence: Tensor,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Where each value would be inserted to keep the last dimension sorted."""
    if side not in (None, "left", "right") or (side == "left" and right):
        raise RuntimeError(f"searchsorted(): side={side!r} is invalid, or opposes right={right}")
    if sorter is not None:
        if sorter.shape != sorted_sequence.shape or sorter.dtype is not dtypes.int64:
            raise RuntimeError("searchsorted(): sorter must be int64, with the sequence's shape")
        sorted_sequence = sorted_sequence.gather(-1, sorter)
    edges, values = _comparable("searchsorted", sorted_sequence, input)
    found = SEARCHSORTED(edges, values, right=bool(right) or side == "right")
    return found.to(dtypes.int32) if out_int32 else found


@function
def bucketize(
    input: Operand, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    """Which of the intervals between sorted boundaries each value is in."""
    if boundaries.ndim != 1:
        raise RuntimeError(f"bucketize(): boundaries must be a vector, not {boundaries.ndim}-D")
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


def _isin_decomposition(x: Tensor, members: Tensor, invert: bool) -> Tensor:
    members = members.reshape(-1)
    if members.shape[0] <= 4 * PIVOTS:
        is_member = (x[..., None] == members).any(-1)
    else:
        members = members.sort().values
        places = SEARCHSORTED(members, x, right=False).clamp(max=members.shape[0] - 1)
        is_member = pick(members, [places]) == x
    return ~is_member if invert else is_member


FEW_MEMBERS = 8


def _isin_kernel(xp: Any, x: Any, members: Any, invert: bool) -> Any:
    """For a few members, such as the tokens that end a text, NumPy's table costs ten times more."""
    if is_on_gpu(x) or not 0 < members.size <= FEW_MEMBERS:
        return xp.isin(x, members, invert=invert)
    first, *others = members.ravel()
    found = x == first
    for member in others:
        found |= x == member
    return ~found if invert else found


ISIN = Primitive(
    "isin",
    "x, members",
    rule=lambda x, members, invert: x.new(dtype=dtypes.bool_),
    kernel=_isin_kernel,
    decomposition=_isin_decomposition,
    batching="membership",
)


@function
def isin(
    elements: Operand, test_elements: Operand, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    """Whether each element is among the test elements."""
    return ISIN(*_comparable("isin", elements, test_elements), invert=bool(invert))


def _run_starts(xp: Any, rows: Any) -> Any:
    """Which rows differ from the one before."""
    starts = xp.ones(len(rows), "bool")
    starts[1:] = (rows[1:] != rows[:-1]).any(1) if rows.ndim > 1 else rows[1:] != rows[:-1]
    return starts


def _unique_kernel(xp: Any, x: Any, *, consecutive: bool, locate: bool) -> Any:
    """The distinct slices along the first dimension, which of them each slice is, and counts."""
    keys, order = without_halves(x), None
    if x.ndim > 1:
        keys = keys.reshape(len(x), math.prod(x.shape[1:]))
    if not consecutive and x.ndim == 1 and not locate:
        unsorted, keys = keys, xp.sort(keys)
        if keys.dtype.kind == "f" and (is_zero := keys == 0).any():  # The first gives the sign.
            keys[is_zero] = unsorted[xp.argmax(unsorted == 0)]
    elif not consecutive and x.size:
        order = xp.lexsort(keys.T[::-1]) if x.ndim > 1 else stable_order(xp, keys, False)
        keys = keys[order]
    starts = _run_starts(xp, keys)
    distinct = keys[starts].astype(x.dtype, copy=False)
    inverse = xp.cumsum(starts) - 1 if locate else xp.empty(0, "int64")
    if locate and order is not None:
        inverse[order] = inverse.copy()
    counts = xp.diff(xp.flatnonzero(starts), append=len(x))
    return distinct.reshape(len(distinct), *x.shape[1:]), inverse, counts


UNIQUE = Primitive("unique", "x", rule=None, kernel=_unique_kernel)


def _counted_unique(slices: Tensor, consecutive: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The same as `UNIQUE`, in operations that compile."""
    size = slices.shape[0]
    rows, order = slices.reshape(size, -1), slices._new_arange(size)
    for number, column in enumerate([] if consecutive else reversed(rows.unbind(1))):
        order = order[column[order].argsort()] if number else column.argsort()
    keys = rows if consecutive else rows[order]
    starts = cat([rows.new_ones(1, dtype=dtypes.bool_), (keys[1:] != keys[:-1]).any(1).bool()])
    first = TRUE_POSITIONS(starts, size=deciding_size(starts.sum(), "unique"))
    runs = starts.cumsum(0) - 1
    places = order.clamp(0, size - 1)  # Its range was forgotten at the break. This spares a check.
    inverse = runs if consecutive else put(runs.new_empty(size), [places], runs, False)
    counts = cat([first[1:], first.new_full((1,), size)]) - first
    return keys[first].flatten().view(-1, *slices.shape[1:]), inverse, counts


def _unique(input: Tensor, dim: int | None, consecutive: bool, inverse: bool, counts: bool) -> Any:
    require_real("unique", input)
    if dim is None:
        slices = input.reshape(-1)
    elif not input.ndim:
        raise IndexError(f"Dimension specified as {dim} but tensor has no dimensions")
    else:
        dim = wrap_dim(dim, input.ndim)
        slices = input.movedim(dim, 0)
    is_narrow = consecutive or math.prod(slices.shape[1:]) <= MOST_COLUMNS
    if is_counted_first(slices) and is_narrow and not is_tracked(slices):
        values, places, tallies = _counted_unique(slices, consecutive)
    else:
        values, places, tallies = UNIQUE.several(
            slices, consecutive=consecutive, locate=bool(inverse)
        )
    results = [values if dim is None else values.movedim(0, dim)]
    if inverse:
        results.append(places.view(input.shape) if dim is None else places)
    if counts:
        results.append(tallies)
    return tuple(results) if inverse or counts else results[0]


@operator(out=False)
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct elements or slices, always sorted; if asked, with each one's place and count."""
    return _unique(input, dim, False, return_inverse, return_counts)


@operator(out=False)
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """One element or slice from each run of equal ones."""
    return _unique(input, dim, True, return_inverse, return_counts)
