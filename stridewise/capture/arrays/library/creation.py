"""New arrays, and copies."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from stridewise.capture.arrays.library import elements, views
from stridewise.capture.arrays.library.elements import as_array, positions, shape_from
from stridewise.capture.arrays.library.table import computes, like, modelled, translates
from stridewise.capture.arrays.tracing import integers
from stridewise.capture.arrays.tracing.context import (
    NEEDS_THE_SIZE,
    NeedsConstant,
    Unsupported,
    call,
)
from stridewise.capture.arrays.tracing.scalars import types_of
from stridewise.capture.arrays.tracing.sources import DTYPES, real_dtype
from stridewise.capture.arrays.tracing.values import Array, Integer, integer
from stridewise.ir import index_maps
from stridewise.ir.index_maps import Shape

ANYTHING = object()  # What `empty` fills with. None would not do: NumPy takes that for NaN.


def filled(shape: Shape, value: Any, dtype: Any) -> Array:
    dtype = np.dtype(dtype)
    if value is not ANYTHING:
        return elements.stretched(as_array(value, dtype), shape)
    return elements.from_node(
        elements.constant_node(None, (*shape, *[2] * (dtype.kind == "c")), real_dtype(dtype)), dtype
    )


def _new(value: Any, shape: Any, dtype: Any = None, order: str = "C") -> Any:
    shape = shape_from(shape)
    model = np.empty([2] * len(shape), dtype, order)  # type: ignore[call-overload]
    return like(model, filled(shape, value, model.dtype))


def _new_like(value: Any, model: Any, x: Any, dtype: Any = None, order: str = "K") -> Array:
    return filled(as_array(x).shape, value, model.dtype)


for _value, _plain, _like in (
    (ANYTHING, np.empty, np.empty_like),
    (0, np.zeros, np.zeros_like),
    (1, np.ones, np.ones_like),
):
    translates(_plain)(functools.partial(_new, _value))
    computes(_like)(functools.partial(_new_like, _value))
translates(np.ndarray)(lambda shape, dtype=float: _new(ANYTHING, shape, dtype))


@translates(np.full)
def _full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Any:
    return _new(fill_value, shape, as_array(fill_value).dtype if dtype is None else dtype, order)


@computes(np.full_like)
def _full_like(model: Any, x: Any, fill_value: Any, dtype: Any = None) -> Array:
    return filled(as_array(x).shape, fill_value, model.dtype)


@computes(np.copy, "copy")
def _copy(model: Any, x: Any, order: str = "K") -> Any:
    return x


@translates("astype", np.astype, is_pure=True)
def _as_type(x: Array, dtype: Any, *, copy: bool = True) -> Any:
    return x if not copy and x.dtype == dtype else like(modelled(lambda y: y.astype(dtype), x), x)


@translates(np.array, is_pure=True)
def _array(value: Any, dtype: Any = None, *, copy: Any = True, order: str = "K") -> Any:
    if copy is not True:
        raise Unsupported("`array` may make no copy")
    model = modelled(np.array, value, dtype, order=order)
    if type(value) in (tuple, list):
        rows = [as_array(each, model.dtype) for each in value]
        value = call(np.stack, [elements.reshaped(row, row.shape) for row in rows])
    return like(model, as_array(value, model.dtype))


@translates(np.asarray, np.asanyarray, is_pure=True)
def _as_array(value: Any, dtype: Any = None) -> Any:
    is_ready = (
        isinstance(value, Array) and not value.is_scalar and (dtype is None or value.dtype == dtype)
    )
    return value if is_ready else _array(value, dtype)


@translates(np.ascontiguousarray)
def _contiguous(x: Array, dtype: Any = None) -> Array:
    if not x.shape:
        raise Unsupported("a 0-d array gains a dimension")
    is_ready = (dtype is None or x.dtype == dtype) and views.is_contiguous(x)
    return x if is_ready else views.row_major_copy(x, dtype)


def _scalar_type(kind: type, value: Any = 0) -> Any:
    if types_of(value):
        convert = elements.in_range if isinstance(value, Array) else as_array
        return like(modelled(kind, value), convert(value, np.dtype(kind)))
    return _as_array(value, kind) if as_array(value).shape else like(kind(0), value)


for _dtype in DTYPES:
    translates(_dtype.type, is_pure=True)(functools.partial(_scalar_type, _dtype.type))


def _counted(start: Any, stop: Any, step: Any) -> Array:
    start, stop, step = integers.index_of(start), integers.index_of(stop), integers.step_of(step)
    shape = shape_from(integer(integers.larger(integers.steps_between(start, stop, step), 0)))
    return elements.iota(shape, start + step * index_maps.coordinates(shape)[0])


@translates(np.arange)
def _arange(*ends: Any, dtype: Any = None) -> Any:
    is_whole = all(type(each) in (int, Integer) for each in ends)
    if not (is_whole and np.dtype(dtype or int).itemsize == 8):
        known = [integers.constant(x.index) if type(x) is Integer else x for x in ends]
        return call(_constant_range, *known, dtype=dtype)
    start, stop, step = (0, *ends, 1) if len(ends) == 1 else (*ends, 1)[: max(len(ends), 3)]
    return like(np.empty(2, dtype or int), _counted(start, stop, step))


def _constant_range(*ends: Any, dtype: Any) -> Any:
    return np.arange(*ends, dtype=dtype)


@translates(_constant_range, is_pure=True)
def _unknown_range(*ends: Any, dtype: Any = None) -> Any:
    raise NeedsConstant(NEEDS_THE_SIZE)


@translates(np.linspace, is_pure=True)
def _linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, dtype: Any = None
) -> Any:
    wide = modelled(np.linspace, start, stop, 2)
    if wide.ndim != 1 or np.dtype(dtype or float).kind != "f":
        raise Unsupported("`linspace` is given arrays, or asked for integers")
    shape, (start, stop) = shape_from(num), (as_array(each, wide.dtype) for each in (start, stop))
    integers.require(shape[0] - 2, "`linspace` has too few points")
    at, last = positions(shape, 0), integer(shape[0] - bool(endpoint))
    points = elements.cast(at, wide.dtype) * ((stop - start) / last) + start
    return like(np.empty(2, dtype or wide.dtype), elements.select(at == last, stop, points))


def _band(compare: Any, N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    shape, k = shape_from((N, N if M is None else M)), integer(integers.index_of(k))
    return like(np.empty((2, 2), dtype), compare(positions(shape, 1) - positions(shape, 0), k))


translates(np.eye)(functools.partial(_band, np.equal))
translates(np.tri)(functools.partial(_band, np.less_equal))
translates(np.identity)(lambda n, dtype=float: call(np.eye, n, dtype=dtype))


def _triangle(compare: Any, model: Any, m: Any, k: Any = 0) -> Array:
    m = as_array(m)
    is_kept = compare(positions(m.shape[-2:], 1) - positions(m.shape[-2:], 0), k)
    return elements.select(is_kept, m, as_array(0, m.dtype))


computes(np.triu)(functools.partial(_triangle, np.greater_equal))
computes(np.tril)(functools.partial(_triangle, np.less_equal))


@translates(np.diag, is_pure=True)
def _diag(v: Array, k: Any = 0) -> Any:
    if v.ndim == 2:
        return call(np.diagonal, v, k)
    (size,), offset = v.shape, integers.constant(integers.index_of(k))
    square = call(np.zeros, [integer(size + abs(offset))] * 2, v.dtype)
    elements.assign(views.writeable_diagonal(square, offset), v)
    return square


@translates(np.fill_diagonal)
def _fill_diagonal(a: Array, val: Any) -> None:
    if a.ndim != 2 or types_of(val) is None:
        raise Unsupported("`fill_diagonal` has no translation for these operands")
    elements.assign(views.writeable_diagonal(a), val)


def _spread(vectors: list[Array]) -> list[Array]:
    """Each along a dimension of its own."""
    ones = [1] * len(vectors)
    return [
        elements.reshaped(x, (*ones[:at], *x.shape, *ones[at + 1 :]))
        for at, x in enumerate(vectors)
    ]


@computes(np.meshgrid)
def _meshgrid(model: Any, *vectors: Any, indexing: str = "xy", sparse: bool = False) -> list[Array]:
    grids = _spread([elements.flat(as_array(each)) for each in vectors])
    if indexing == "xy" and len(grids) > 1:
        grids = [views.moved(each, 0, 1) for each in grids]
    return grids if sparse else elements.broadcast(*grids)


def grid(key: Any) -> Any:
    return np.mgrid[key]


@translates(grid)
def _grid(key: Any) -> Any:
    slices = key if type(key) is tuple else (key,)
    ends = [
        (0 if x.start is None else x.start, x.stop, 1 if x.step is None else x.step) for x in slices
    ]
    if not all(type(each) in (int, Integer) for three in ends for each in three):
        return call(_constant_grid, key)
    grids = elements.broadcast(*_spread([_counted(*each) for each in ends]))
    return views.row_major_copy(call(np.stack, grids) if type(key) is tuple else grids[0])


def _constant_grid(key: Any) -> Any:
    return np.mgrid[key]


translates(_constant_grid, is_pure=True)(_unknown_range)


@translates(np.indices)
def _indices(dimensions: Any, dtype: Any = int) -> Any:
    shape = shape_from(dimensions)
    return views.row_major_copy(
        call(np.stack, [positions(shape, dim) for dim in range(len(shape))]), dtype
    )


@translates(np.fromfunction, is_lazy=True)
def _from_function(function: Any, shape: Any, *, dtype: Any = float) -> Any:
    return call(function, *call(np.indices, shape, dtype))
