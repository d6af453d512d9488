"""Shapes and views. Each is a view just where NumPy's is."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from stridewise.capture.arrays.library import elements
from stridewise.capture.arrays.library.elements import axes_of, axis_of, reshaped, transposed
from stridewise.capture.arrays.library.table import like, miniature, remembered, translates, views
from stridewise.capture.arrays.tracing import integers
from stridewise.capture.arrays.tracing.context import Unsupported
from stridewise.capture.arrays.tracing.values import Array, Recipe, integer
from stridewise.ir import index_maps, symbolic
from stridewise.ir.index_maps import Shape


def _listed(items: tuple[Any, ...]) -> Any:
    """A method takes them one by one, or as a sequence."""
    return items[0] if len(items) == 1 and type(items[0]) in (tuple, list, type(None)) else items


def is_contiguous(x: Array) -> bool:
    order = index_maps.natural_order(x.shape)
    dense = index_maps.dense_strides(x.shape, order)
    gaps = [integers.expanded(x.strides[dim] - dense[dim] * x.dtype.itemsize) for dim in order]
    if not all(map(integers.is_settled, (*gaps, *x.shape))) and any(gap != 0 for gap in gaps):
        raise Unsupported("whether an array is contiguous changes in a loop")
    return all(integers.proves(gap) and integers.proves(-gap) for gap in gaps)


def row_major_copy(x: Array, dtype: Any = None) -> Array:
    return elements.copy_of(x, dtype or x.dtype, index_maps.natural_order(x.shape))


def _new_shape(x: Array, sizes: Any) -> Shape:
    indices = [
        integers.index_of(each) for each in (sizes if type(sizes) in (tuple, list) else [sizes])
    ]
    numel = integers.expanded(x.numel)
    if -1 in indices:
        rest = symbolic.product([integers.expanded(each) for each in indices if each != -1])
        whole, left = symbolic.divide(numel, rest) if rest != 0 else (0, 1)
        if left != 0:
            whole = integers.constant(numel) // integers.constant(rest)
        indices[indices.index(-1)] = whole
    shape = elements.shape_from(list(map(integer, indices)))
    integers.require_equal(symbolic.product(shape), numel, "a reshape changes the size")
    return shape


@views(np.reshape)
def _reshape(x: Array, shape: Any, order: str = "C") -> Array:
    if order != "C":
        raise Unsupported("a reshape is not in C's order")
    shape = _new_shape(x, shape)
    if [n for n in shape if n != 1] == [n for n in x.shape if n != 1] or is_contiguous(x):
        return reshaped(x, shape)
    sizes, strides = ([integers.constant(each) for each in part] for part in (x.shape, x.strides))
    hollow = np.lib.stride_tricks.as_strided(np.empty(1, x.dtype), sizes, strides)
    try:
        return reshaped(
            x, shape, hollow.reshape([*map(integers.constant, shape)], copy=False).strides
        )
    except ValueError:
        return row_major_copy(reshaped(x, shape))


@views("reshape")
def _reshape_method(x: Array, *shape: Any, order: str = "C") -> Array:
    return _reshape(x, _listed(shape) if shape else None, order)


@views(np.ravel, "ravel")
def _ravel(x: Array) -> Array:
    return _reshape(x, -1) if is_contiguous(x) else _flatten(x)


@translates("flatten")
def _flatten(x: Array) -> Array:
    return row_major_copy(elements.flat(x))


@views(np.transpose)
def _transpose(x: Array, axes: Any = None) -> Array:
    dims = range(x.ndim)[::-1] if axes is None else axes_of(axes, x.ndim)
    if len(dims) != x.ndim:
        raise Unsupported("the axes do not match the array")
    return transposed(x, dims)


@views("transpose")
def _transpose_method(x: Array, *axes: Any) -> Array:
    return _transpose(x, _listed(axes) if axes else None)


@views(np.swapaxes, "swapaxes")
def _swap(x: Array, axis1: Any, axis2: Any) -> Array:
    first, second = axis_of(axis1, x.ndim), axis_of(axis2, x.ndim)
    return transposed(x, [{first: second, second: first}.get(dim, dim) for dim in range(x.ndim)])


@views(np.matrix_transpose)
def _matrix_transpose(x: Array) -> Array:
    return _swap(x, -1, -2)


@views(np.moveaxis)
def moved(x: Array, source: Any, destination: Any) -> Array:
    places = dict(zip(axes_of(destination, x.ndim), axes_of(source, x.ndim), strict=True))
    others = iter([dim for dim in range(x.ndim) if dim not in places.values()])
    return transposed(x, [places[at] if at in places else next(others) for at in range(x.ndim)])


@views(np.expand_dims)
def expanded(x: Array, axis: Any) -> Array:
    rank, sizes = x.ndim + (len(axis) if type(axis) in (tuple, list) else 1), iter(x.shape)
    added = axes_of([axis] if axis is None else axis, rank)
    return reshaped(x, tuple([1 if dim in added else next(sizes) for dim in range(rank)]))


@views(np.squeeze, "squeeze")
def _squeeze(x: Array, axis: Any = None) -> Array:
    dims = axes_of(axis, x.ndim)
    for size in [x.shape[dim] for dim in dims if x.shape[dim] != 1]:
        integers.require(size - 2 if axis is None else -1, "a size is not 1")
    shape = tuple([n for dim, n in enumerate(x.shape) if n != 1 or dim not in dims])
    return x if shape == x.shape else reshaped(x, shape)


@views(np.atleast_1d)
def _at_least_1d(x: Array) -> Array:
    return x if x.shape else reshaped(x, (1,))


@views(np.atleast_2d)
def _at_least_2d(x: Array) -> Array:
    return x if x.ndim >= 2 else reshaped(x, (1, 1, *x.shape)[-2:])


@views(np.flip)
def flipped(x: Array, axis: Any = None) -> Array:
    dims, at = axes_of(axis, x.ndim), index_maps.coordinates(x.shape)
    if not x.shape:
        raise Unsupported("a 0-d array is flipped")
    return x.viewed(
        x.shape, tuple([x.shape[d] - 1 - i if d in dims else i for d, i in enumerate(at)])
    )


views(np.flipud)(lambda x: flipped(x, 0))
views(np.fliplr)(lambda x: flipped(x, 1))


def _read_only(x: Array) -> Array:
    return x.viewed(x.shape, index_maps.coordinates(x.shape), is_writeable=False)


@views(np.broadcast_to)
def _broadcast_to(x: Array, shape: Any) -> Array:
    return _read_only(elements.stretched(x, elements.shape_from(shape)))


@views(np.diagonal, "diagonal")
def diagonal(x: Array, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Array:
    return _read_only(writeable_diagonal(moved(x, (axis1, axis2), (-2, -1)), offset))


def writeable_diagonal(x: Array, offset: Any = 0) -> Array:
    """Of its last two dimensions."""
    k, (*batch, rows, columns) = integers.constant(integers.index_of(offset)), x.shape
    length = integers.larger(integers.smaller(rows - max(-k, 0), columns - max(k, 0)), 0)
    *at, i = index_maps.coordinates(shape := (*batch, integers.size_of(length, rows)))
    return x.viewed(shape, (*at, i + max(-k, 0), i + max(k, 0)))


@views(np.lib.stride_tricks.sliding_window_view)
def _windows(x: Array, window_shape: Any, axis: Any = None) -> Array:
    widths = dict(zip(axes_of(axis, x.ndim), elements.shape_from(window_shape), strict=True))
    counts = [integer(size - widths.get(dim, 1) + 1) for dim, size in enumerate(x.shape)]
    for dim, width in widths.items():
        integers.require(x.shape[dim] - width, "a window is larger than its array")
    at = index_maps.coordinates(shape := (*elements.shape_from(counts), *widths.values()))
    inside = dict(zip(widths, at[x.ndim :]))
    return _read_only(x.viewed(shape, tuple([at[d] + inside.get(d, 0) for d in range(x.ndim)])))


def _part(function: Any, at: int, value: Any) -> Any:
    if not isinstance(value, Array):
        raise Unsupported("it is given something else than an array")
    parts = elements.parts(value)
    if value.is_scalar:
        return like(function(miniature(value)), parts[at] if at < len(parts) else 0)
    if at >= len(parts):
        raise Unsupported("the imaginary part of a real array is read-only")
    return remembered(parts[at], Recipe(function, (value,), {}))


translates(np.real, is_pure=True)(lambda value: _part(np.real, 0, value))
translates(np.imag, is_pure=True)(lambda value: _part(np.imag, 1, value))
translates(np.shape, is_pure=True)(lambda x: tuple(map(integer, elements.as_array(x).shape)))


@translates(np.size, is_pure=True)
def _size(a: Any, axis: Any = None) -> Any:
    x = elements.as_array(a)
    return integer(x.numel if axis is None else x.shape[axis_of(axis, x.ndim)])


@translates(np.split)
def _split(x: Array, sections: Any, axis: Any = 0) -> list[Any]:
    dim = axis_of(axis, x.ndim)
    if type(sections) not in (tuple, list):
        if (count := integers.constant(integers.index_of(sections))) < 1:
            raise Unsupported("a split has no parts")
        size, left = integers.divided(integers.expanded(x.shape[dim]), count)
        integers.require(-left, "a split is not even")
        sections = [integer(size * at) for at in range(1, count)]
    ends = [None, *sections, None]
    return [x[(*[slice(None)] * dim, slice(*pair))] for pair in itertools.pairwise(ends)]
