"""Index maps: for each position in a view, the position in its source."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Iterable, Sequence

from stridewise.eager.runtime import platform
from stridewise.ir import symbolic
from stridewise.ir.symbolic import Axis, Index

Shape = tuple[Index, ...]
Position = tuple[Index, ...]
# One index for each dimension of the source, in terms of `coordinates` of the view's shape.
IndexMap = tuple[Index, ...]
# The dimensions of a size other than 1, outermost in memory first.
Order = tuple[int, ...]


# An axis stays here for as long as any map refers to it.
_coordinates: weakref.WeakValueDictionary[tuple[int, Index], Axis] = weakref.WeakValueDictionary()
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


platform.at_fork(after_in_child=_renew_lock)


@functools.lru_cache(maxsize=1024)
def _coordinate(dim: int, size: Index) -> Axis:
    with _lock:
        return _coordinates.setdefault((dim, size), Axis(size))


def dimension_axes(shape: Shape) -> dict[int, Axis]:
    """The axis that stands for each dimension, in every map over this shape."""
    return {dim: _coordinate(dim, size) for dim, size in enumerate(shape) if size != 1}


def coordinates(shape: Shape) -> Position:
    """The identity map."""
    axes = dimension_axes(shape)
    return tuple([axes[dim].index if dim in axes else 0 for dim in range(len(shape))])


def apply(index_map: Iterable[Index], shape: Shape, position: Position) -> Position:
    """Where a position in a view of this shape lies in the source."""
    mapping = {axis: position[dim] for dim, axis in dimension_axes(shape).items()}
    return tuple([symbolic.recombine(symbolic.substitute(index, mapping)) for index in index_map])


def common_shape(first: Shape, second: Shape) -> Shape:
    """What two shapes of one rank broadcast to."""
    return tuple([other if size == 1 else size for size, other in zip(first, second, strict=True)])


def within(shape: Shape, position: Position) -> Position:
    """Where a position in a broadcast of this shape lies in the shape itself."""
    aligned = position[len(position) - len(shape) :]
    return tuple([0 if size == 1 else at for size, at in zip(shape, aligned)])


def shape_text(shape: Shape) -> str:
    return f"[{', '.join(symbolic.text(size, {}) for size in shape)}]"


def natural_order(shape: Shape) -> Order:
    return tuple([dim for dim, size in enumerate(shape) if size != 1])


def order_of(shape: Shape, strides: Sequence[Index]) -> Order:
    """The order that strides imply. Broadcast dimensions count as outermost."""
    steps = [symbolic.hint(stride) or float("inf") for stride in strides]
    return tuple(sorted(natural_order(shape), key=lambda dim: -steps[dim]))


def all_dims(order: Sequence[int], rank: int) -> list[int]:
    """An order with the dimensions of size 1 too, which go outermost."""
    return [*[dim for dim in range(rank) if dim not in order], *order]


def dense_strides(shape: Shape, order: Order) -> tuple[Index, ...]:
    strides: list[Index] = [0] * len(shape)
    step: Index = 1
    for dim in reversed(order):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def row_major_strides(shape: Shape) -> tuple[Index, ...]:
    return dense_strides(shape, natural_order(shape))


def address(position: Position, strides: Sequence[Index]) -> Index:
    return symbolic.recombine(symbolic.total([at * step for at, step in zip(position, strides)]))


def strided(shape: Shape, strides: Sequence[Index], offset: Index = 0) -> Index:
    """The address of each element of a strided view."""
    return address(coordinates(shape), strides) + offset


def row_major(shape: Shape) -> Index:
    return strided(shape, row_major_strides(shape))


@functools.lru_cache(maxsize=1024)  # The layers of a model ask the same.
def position_at(flat: Index, shape: Shape, order: Order) -> Position:
    """The inverse of `address` for a dense tensor."""
    position: list[Index] = [0] * len(shape)
    for dim in reversed(order[1:]):
        flat, position[dim] = symbolic.divide(flat, shape[dim])
    if order:
        position[order[0]] = flat
    return tuple(position)


@functools.lru_cache(maxsize=1024)
def as_strides(flat: Index, shape: Shape) -> tuple[tuple[Index, ...], Index] | None:
    """The strides and offset that give this address, if there are any."""
    strides: list[Index] = [0] * len(shape)
    for dim, axis in dimension_axes(shape).items():
        stride = symbolic.coefficient(flat, axis)
        if stride is None or not symbolic.is_nonnegative(stride):
            return None
        strides[dim], flat = stride, flat - stride * axis.index
    return tuple(strides), flat


def invert(
    index_map: IndexMap, shape: Shape, position: Position
) -> tuple[tuple[Index, ...], Position] | None:
    """Find a source's position in a view of it that is a box, possibly with steps.

    Returns the conditions under which it is in the view at all, each as an index that must not
    be negative, and its position there. Returns None for a view that is not a box.
    """
    axes = {axis: dim for dim, axis in dimension_axes(shape).items()}
    conditions: list[Index] = []
    inside: list[Index] = [0] * len(shape)
    for index, at in zip(index_map, position):
        if not symbolic.axes_of(index):
            conditions += [at - index, index - at]
            continue
        axis, *others = symbolic.axes_of(index)
        step = symbolic.coefficient(index, axis)
        if others or axis not in axes or not isinstance(step, int) or step < 1:
            return None
        distance = at - (index - step * axis.index)
        inside[axes.pop(axis)], between = symbolic.divide(distance, step)
        conditions += [distance, (axis.extent - 1) * step - distance, -between]
    if axes:
        return None
    return tuple([each for each in conditions if not symbolic.is_nonnegative(each)]), tuple(inside)
