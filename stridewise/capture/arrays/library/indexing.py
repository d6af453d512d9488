"""Reading and writing by integers, slices, arrays of indices and masks."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np

from stridewise.capture.arrays.library import elements, selections, ufuncs
from stridewise.capture.arrays.library.elements import as_array
from stridewise.capture.arrays.library.table import like, miniature, remembered, translates
from stridewise.capture.arrays.tracing import integers
from stridewise.capture.arrays.tracing.context import NEEDS_THE_SIZE, Unsupported, block
from stridewise.capture.arrays.tracing.integers import from_the_start, index_of, larger, smaller
from stridewise.capture.arrays.tracing.scalars import types_of
from stridewise.capture.arrays.tracing.values import Array, Recipe, leaves
from stridewise.ir import index_maps
from stridewise.ir.graph import Node
from stridewise.ir.index_maps import Shape
from stridewise.ir.symbolic import Index

OUT_OF_BOUNDS = "an index is out of bounds"
_SCATTERS = {
    np.add: "scatter",
    np.multiply: "scatter_prod",
    np.maximum: "scatter_amax",
    np.minimum: "scatter_amin",
}


class Lookup(NamedTuple):
    """What a key comes to: a view, and perhaps arrays of indices into its leading dimensions."""

    view: Array
    indices: list[Array]  # Of one shape.
    place: int  # Where the dimensions of that shape go among the others.

    @property
    def shape(self) -> Shape:
        """With those of the indices first."""
        return self.indices[0].shape + self.view.shape[len(self.indices) :]

    @property
    def dims(self) -> list[int]:
        """Which of them each of the result's is."""
        rank, others = self.indices[0].ndim, range(self.indices[0].ndim, len(self.shape))
        return [*others[: self.place], *range(rank), *others[self.place :]]

    @property
    def nodes(self) -> list[Node]:
        return list(map(elements.node_of, self.indices))


def _step(key: slice) -> Index:
    return 1 if key.step is None else integers.step_of(key.step)


def _sliced(key: slice, size: Index) -> tuple[Index, Index, Index]:
    """The first position, the step and the length."""
    is_backward = integers.is_backward(step := _step(key))
    low, high = (-1, size - 1) if is_backward else (0, size)

    def end(given: Any, default: Index) -> Index:
        if given is None:
            return default
        return smaller(larger(from_the_start(index_of(given), size), low), high)

    start = end(key.start, high if is_backward else low)
    stop = end(key.stop, low if is_backward else high)
    span = larger(start - stop if is_backward else stop - start, 0)
    length = integers.steps_between(0, span, -step if is_backward else step)
    return start, step, size if length == size else integers.size_of(length, size)


def _position(key: Any, size: Index) -> Index:
    if bool in (types_of(key) or ()) or isinstance(key, np.bool_):
        raise Unsupported("an index is a bool")
    position = from_the_start(index_of(key), size)
    integers.require(position, OUT_OF_BOUNDS)
    integers.require(size - 1 - position, OUT_OF_BOUNDS)
    return position


def _spelt_out(key: Any, rank: int) -> list[Any]:
    """With an item for each dimension. An ellipsis stays: it keeps arrays of indices apart."""
    items = [
        as_array(x) if type(x) in (list, tuple) else x
        for x in (key if type(key) is tuple else (key,))
    ]
    missing = rank - sum(x is not None and x is not Ellipsis for x in items)
    dots = [at for at, each in enumerate(items) if each is Ellipsis]
    if missing < 0 or len(dots) > 1:
        raise Unsupported("an array has too many indices")
    at = dots[0] if dots else len(items)
    return [*items[:at], *[slice(None)] * missing, *items[at:]]


def _is_array(key: Any) -> bool:
    return isinstance(key, Array) and not key.is_scalar


def _look_up(x: Array, key: Any) -> Lookup:
    items, sizes = _spelt_out(key, x.ndim), iter(x.shape)
    shape: list[Index] = []
    moves: list[tuple[Index, Index, int]] = []  # For each of the array's dimensions.
    arrays: dict[int, Array] = {}  # By the view's dimension.
    advanced: dict[int, int] = {}  # By their place in the key, how many dimensions come before.
    for at, each in enumerate(items):
        if each is None or each is Ellipsis:
            shape += [1] * (each is None)
            continue
        if not isinstance(each, slice):
            advanced[at] = len(shape)
        if _is_array(each):
            arrays[len(shape)], each = each, slice(None)
        if isinstance(each, slice):
            start, step, length = _sliced(each, next(sizes))
            moves.append((start, step, len(shape)))
            shape.append(length)
        else:
            moves.append((_position(each, next(sizes)), 0, 0))
    axes = (*index_maps.coordinates(tuple(shape)), 0)
    view = x.viewed(tuple(shape), tuple([start + step * axes[dim] for start, step, dim in moves]))
    if not arrays:
        return Lookup(view, [], 0)
    view = elements.transposed(
        view, [*arrays, *[dim for dim in range(view.ndim) if dim not in arrays]]
    )
    indices = elements.broadcast(*map(_checked, arrays.values(), view.shape))
    are_together = max(advanced) - min(advanced) == len(advanced) - 1
    return Lookup(view, indices, advanced[min(advanced)] if are_together else 0)


def _checked(indices: Array, size: Index) -> Array:
    if indices.dtype.kind not in "iu":
        raise Unsupported(NEEDS_THE_SIZE)
    integers.require(size - 1, OUT_OF_BOUNDS)
    wide, limit = elements.cast(indices, np.int64), elements.iota((), size)
    elements.check((wide >= -limit) & (wide < limit))
    return wide


def _mask_in(key: Any) -> Array | None:
    """If the key is a mask for the leading dimensions, and no more."""
    first, *rest = key if type(key) is tuple and key else (key,)
    is_whole = all(
        each is Ellipsis or (type(each) is slice and all(x is None for x in leaves(each)))
        for each in rest
    )
    is_mask = _is_array(first) and first.dtype == bool and first.shape
    return first if is_mask and is_whole and len(rest) < 2 else None


def get_item(x: Any, key: Any) -> Any:
    if not _is_array(x):
        raise Unsupported("something is indexed that is no array")
    if (mask := _mask_in(key)) is not None and selections.can_select(x, mask, key):
        return selections.select(x, mask)
    found, items = _look_up(x, key), key if type(key) is tuple else (key,)
    if found.indices:
        return like(miniature(x)[_small_key(key, x.shape)], _gathered(found))
    if found.view.shape or any(each is Ellipsis for each in items):
        return remembered(found.view, Recipe(operator.getitem, (x, key), {}))
    return elements.copy_of(found.view, x.dtype, is_scalar=True)


translates(get_item)(get_item)


def _small_key(key: Any, shape: Shape) -> tuple[Any, ...]:
    """For the miniature of an array with this shape."""
    sizes = iter(shape)
    items = _spelt_out(key, len(shape))
    return tuple([x if x is None or x is Ellipsis else _small_item(x, next(sizes)) for x in items])


def _small_item(item: Any, size: Index) -> Any:
    if isinstance(item, slice):  # A part of length 1 has no say in the layout.
        _, step, length = _sliced(item, size)
        return (
            slice(1) if length == 1 else slice(None, None, -1 if integers.is_backward(step) else 1)
        )
    return np.zeros_like(miniature(as_array(item))) if not types_of(item) else 0


def _gathered(found: Lookup) -> Array:
    graph = block().graph
    nodes = [
        graph.add("gather", [x, *found.nodes], found.shape, x.dtype)
        for x in elements.planes(found.view)
    ]
    return elements.transposed(elements.from_parts(nodes), found.dims)


@translates(operator.setitem)
def _set_item(x: Array, key: Any, value: Any) -> None:
    elements.require_writeable(x)
    others = len(key) - 1 if type(key) is tuple else 0
    if (mask := _mask_in(key)) is not None and mask.ndim + others <= x.ndim:
        if types_of(value) is None and as_array(value).ndim > x.ndim - mask.ndim:
            raise Unsupported(NEEDS_THE_SIZE)
        selections.assign_where(x, mask, value)
    elif (found := _look_up(x, key)).indices:
        scatter("scatter", found, value, accumulate=False)
    else:
        elements.assign(found.view, value)


def scatter(op: str, found: Lookup, value: Any, accumulate: bool) -> None:
    view, dims = found.view, found.dims
    elements.require_writeable(view)
    if isinstance(value, Array) and value.memory is view.memory:
        raise Unsupported("an array is scattered into itself")  # NumPy may see its own writes.
    values = elements.value_for(view, value, tuple([found.shape[dim] for dim in dims]))
    nodes = elements.planes(elements.transposed(values, np.argsort(dims).tolist()))
    indices = found.nodes
    for part, node in zip(elements.parts(view), nodes):
        block().write(
            view.memory,
            op,
            [node, *indices],
            map=part.map,
            viewed=view.shape,
            accumulate=accumulate,
        )


def _at(ufunc: np.ufunc, x: Array, key: Any, value: Any) -> None:
    elements.require_writeable(x)
    found, values = _look_up(x, key), as_array(value)
    if type(value) is int and x.dtype.kind == "i" and ufunc in (np.add, np.subtract, np.multiply):
        values = elements.cast(values, x.dtype)  # These wrap alike at any width.
    is_exact = (
        np.result_type(x.dtype, values.dtype) == x.dtype
        and x.dtype.kind in "iuf"
        and x.dtype != np.float16
    )
    if ufunc is np.subtract and is_exact:
        ufunc, values = np.add, -elements.cast(values, x.dtype)
    if ufunc not in _SCATTERS or not found.indices or not is_exact:
        raise Unsupported(f"`{ufunc.__name__}.at` has no translation for these operands")
    scatter(_SCATTERS[ufunc], found, values, accumulate=True)


ufuncs.METHODS["at"] = _at


@translates(np.take, "take")
def _take(x: Array, indices: Any, axis: Any = None) -> Any:
    source, dim = (elements.flat(x), 0) if axis is None else (x, elements.axis_of(axis, x.ndim))
    taken = get_item(
        source, (*[slice(None)] * dim, indices if types_of(indices) else as_array(indices))
    )
    return elements.copy_of(taken, x.dtype, index_maps.natural_order(taken.shape), not taken.shape)


@translates("fill")
def _fill(x: Array, value: Any) -> None:
    if types_of(value) is None:
        raise Unsupported("an array is filled with something else than a number")
    elements.assign(x, value)


@translates(np.copyto)
def _copy_to(target: Array, source: Any) -> None:
    np.copyto(miniature(target), miniature(source))
    elements.assign(target, source)
