"""Arrays that are put together from others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.capture.arrays.library import callbacks, elements, views
from stridewise.capture.arrays.library.creation import ANYTHING, filled
from stridewise.capture.arrays.library.elements import as_array, axis_of, reshaped
from stridewise.capture.arrays.library.table import computes, translates
from stridewise.capture.arrays.tracing import integers
from stridewise.capture.arrays.tracing.context import Unsupported, call
from stridewise.capture.arrays.tracing.scalars import types_of
from stridewise.capture.arrays.tracing.values import Array, integer
from stridewise.ir import index_maps, symbolic
from stridewise.ir.symbolic import Index


def part_of(x: Array, dim: int, start: Index, length: Index) -> Array:
    """The caller knows that it lies inside."""
    at = list(index_maps.coordinates(shape := (*x.shape[:dim], length, *x.shape[dim + 1 :])))
    at[dim] += start
    return x.viewed(shape, tuple(at))


def joined(arrays: list[Array], dim: int, dtype: Any) -> Array:
    length, shape = symbolic.total(each.shape[dim] for each in arrays), [*arrays[0].shape]
    shape[dim] = integers.size_of(length, length)
    start: Index = 0
    whole = filled(tuple(shape), ANYTHING, dtype)
    for each in arrays:
        for size, wanted in zip(
            each.shape[:dim] + each.shape[dim + 1 :], shape[:dim] + shape[dim + 1 :]
        ):
            integers.require_equal(size, wanted, "the arrays cannot be joined")
        elements.assign(part_of(whole, dim, start, each.shape[dim]), elements.cast(each, dtype))
        start += each.shape[dim]
    return whole


def _arrays(sequence: Any) -> list[Array]:
    if type(sequence) not in (tuple, list):
        raise Unsupported("the rows of an array are joined")
    return list(map(as_array, sequence))


@computes(np.concatenate)
def _concatenate(model: Any, arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Array:
    if axis is None:
        return joined(list(map(elements.flat, _arrays(arrays))), 0, model.dtype)
    return joined(_arrays(arrays), axis_of(axis, model.ndim), model.dtype)


@computes(np.append)
def _append(model: Any, arr: Any, values: Any, axis: Any = None) -> Array:
    return _concatenate(model, [arr, values], axis)


@computes(np.stack)
def _stack(model: Any, arrays: Any, axis: Any = 0) -> Array:
    return _concatenate(model, [views.expanded(each, axis) for each in _arrays(arrays)], axis)


@computes(np.hstack)
def _hstack(model: Any, arrays: Any) -> Array:
    return joined(
        [reshaped(x, x.shape or (1,)) for x in _arrays(arrays)], int(model.ndim > 1), model.dtype
    )


@computes(np.vstack)
def _vstack(model: Any, arrays: Any) -> Array:
    return joined(
        [reshaped(x, (1, 1, *x.shape)[-model.ndim :]) for x in _arrays(arrays)], 0, model.dtype
    )


@computes(np.column_stack)
def _column_stack(model: Any, arrays: Any) -> Array:
    return joined(
        [reshaped(x, (*x.shape, 1, 1)[: model.ndim]) for x in _arrays(arrays)], 1, model.dtype
    )


@computes(np.roll)
def _roll(model: Any, a: Any, shift: Any, axis: Any = None) -> Array:
    x = as_array(a)
    if axis is None:
        return reshaped(_roll(model, elements.flat(x), shift, 0), x.shape)
    shifts, axes = ([*each] if type(each) in (tuple, list) else [each] for each in (shift, axis))
    count = max(len(shifts), len(axes))  # One of them may be repeated.
    for by, dim in zip((shifts * count)[:count], axes * count):
        x = _rolled(x, integers.index_of(by), axis_of(dim, x.ndim))
    return x


def _rolled(x: Array, by: Index, dim: int) -> Array:
    size = x.shape[dim]
    if integers.proves(-1 - by):
        by += size
    if not (integers.proves(by) and integers.proves(size - by)):
        integers.require(size - 1, "an empty array is rolled")
        by = integers.divided(by, size)[1]
    rolled = filled(x.shape, ANYTHING, x.dtype)
    for source, target, length in ((size - by, 0, by), (0, by, size - by)):
        if length != 0:
            named = integers.size_of(length, size)
            elements.assign(part_of(rolled, dim, target, named), part_of(x, dim, source, named))
    return rolled


def _repeated(x: Array, counts: Sequence[Index], is_tiled: bool) -> Array:
    pairs = [(n, size) if is_tiled else (size, n) for n, size in zip(counts, x.shape)]
    ones = [(1, size) if is_tiled else (size, 1) for size in x.shape]
    spread = elements.stretched(reshaped(x, sum(ones, ())), sum(pairs, ()))
    return reshaped(spread, elements.shape_from([integer(a * b) for a, b in pairs]))


@translates(np.repeat, "repeat", is_pure=True)
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Array:
    x, dim = (
        (elements.flat(as_array(a)), 0) if axis is None else (as_array(a), axis_of(axis, a.ndim))
    )
    (count,) = elements.shape_from(integer(integers.index_of(repeats)))
    return views.row_major_copy(
        _repeated(x, [count if at == dim else 1 for at in range(x.ndim)], False)
    )


@translates(np.tile, is_pure=True)
def _tile(a: Any, reps: Any) -> Array:
    x, counts = as_array(a), elements.shape_from(reps)
    if set(counts) <= {1}:
        raise Unsupported("nothing is tiled")
    x = reshaped(x, (1,) * (len(counts) - x.ndim) + x.shape)
    return views.row_major_copy(_repeated(x, (1,) * (x.ndim - len(counts)) + counts, True))


@translates(np.pad, is_pure=True)
def _pad(array: Array, pad_width: Any, mode: str = "constant", **options: Any) -> Any:
    value = options.get("constant_values", 0)
    is_plain = mode in ("constant", "edge", "wrap") and not options.keys() - {"constant_values"}
    if not is_plain or types_of(value) is None or (options and mode != "constant"):
        return callbacks.called(np.pad, array, pad_width, mode, **options)
    widths = np.broadcast_to(np.array(pad_width), (array.ndim, 2)).tolist()
    model = np.pad(np.ones([2] * array.ndim, order="F" if _is_fortran(array) else "C"), pad_width)
    x = array
    for dim, (before, after) in enumerate(widths):
        size = x.shape[dim]
        integers.require(
            size - (max(before, after) if mode == "wrap" else 1), "the padding is too wide"
        )
        sides = [_margin(x, dim, n, mode, value, at) for at, n in enumerate((before, after)) if n]
        x = joined([*sides[: bool(before)], x, *sides[bool(before) :]], dim, x.dtype)
    return elements.copy_of(x, x.dtype, index_maps.order_of(x.shape, model.strides))


def _is_fortran(x: Array) -> bool:
    return not views.is_contiguous(x) and views.is_contiguous(call(np.transpose, x))


def _margin(x: Array, dim: int, width: int, mode: str, value: Any, is_after: int) -> Array:
    shape, size = (*x.shape[:dim], width, *x.shape[dim + 1 :]), x.shape[dim]
    if mode == "wrap":
        return part_of(x, dim, 0 if is_after else size - width, width)
    edge = part_of(x, dim, size - 1 if is_after else 0, 1)
    return elements.stretched(edge, shape) if mode == "edge" else filled(shape, value, x.dtype)
