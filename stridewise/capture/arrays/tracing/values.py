"""What stands for a value while a function is traced. A constant stands for itself.

None of them ever changes, so two paths can share them. What an array holds is kept by each path.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from stridewise.capture.arrays.tracing.context import Unsupported, call
from stridewise.eager.core.dtypes import DType
from stridewise.ir import index_maps, symbolic
from stridewise.ir.index_maps import IndexMap, Order, Position, Shape
from stridewise.ir.loops import Buffer
from stridewise.ir.symbolic import Index

PYTHON_NUMBERS: dict[type, Any] = {
    bool: np.bool_,
    int: np.int64,
    float: np.float64,
    complex: np.complex128,
}


class Given:
    """A real object that is older than the region. No guard looks at it until something uses it."""

    def __init__(self, expression: str, value: Any) -> None:
        self.expression, self.value = expression, value
        self.resolved: list[Any] = []  # What it stands for, once that has been asked.
        self.is_variable = False  # Any other, such as a global, can be looked up again.


class Memory:
    """The elements that an array and its views share. A complex number is a pair of reals."""

    def __init__(self, shape: Shape, dtype: DType, order: Order, is_in_loop: bool) -> None:
        self.shape, self.dtype, self.order, self.is_in_loop = shape, dtype, order, is_in_loop
        self.buffer = Buffer(shape, dtype, index_maps.dense_strides(shape, order))
        self.givens: list[Given] = []  # If it is the caller's, by each of its names.
        self.is_written = False
        self.group: list[Memory] = []  # Not itself alone: in a cycle, it would seem to be in use.

    @property
    def partners(self) -> list[Memory]:
        """Itself, and those whose places it may have taken."""
        return self.group or [self]


def _forward(function: Callable[..., Any]) -> Any:
    return lambda *operands: call(function, *operands)


def _both_ways(function: Callable[..., Any]) -> tuple[Any, Any]:
    return _forward(function), lambda self, other: call(function, other, self)


class Abstract:
    """Operators and NumPy's functions work on it, so the library can be written in NumPy."""

    __hash__ = object.__hash__
    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __matmul__, __rmatmul__ = _both_ways(operator.matmul)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __lt__ = _forward(operator.lt)
    __le__ = _forward(operator.le)
    __eq__ = _forward(operator.eq)
    __ne__ = _forward(operator.ne)
    __gt__ = _forward(operator.gt)
    __ge__ = _forward(operator.ge)
    __neg__ = _forward(operator.neg)
    __abs__ = _forward(operator.abs)
    __invert__ = _forward(operator.invert)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return call(ufunc if method == "__call__" else Method(ufunc, method), *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return call(function, *args, **kwargs)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise Unsupported("NumPy needs the values of an array")

    def __bool__(self) -> bool:
        if not isinstance(truth := call(bool, self), bool):
            raise Unsupported("Python needs the value of a condition")
        return truth

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return call(getattr, self, name)

    def __getitem__(self, key: Any) -> Any:
        return call(operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        call(operator.setitem, self, key, value)

    def __iter__(self) -> Iterator[Any]:
        yield from call(tuple, self)


class Recipe(NamedTuple):
    """The call that made a view, and can make it again from real values."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Array(Abstract):
    """An ndarray, or one of NumPy's scalars."""

    memory: Memory
    shape: Shape
    map: IndexMap  # Into its memory. If it is complex, all but the last index.
    strides: tuple[Index, ...]  # In bytes, as NumPy has them.
    dtype: np.dtype[Any]
    is_scalar: bool = False
    is_writeable: bool = True
    is_view: bool = False
    recipe: Recipe | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Index:
        return symbolic.product(self.shape)

    def viewed(self, shape: Shape, position: Position, **changes: Any) -> Array:
        """`position` is where each of the view's elements is in this array."""
        if "strides" not in changes:
            address, axes = (
                index_maps.address(position, self.strides),
                index_maps.dimension_axes(shape),
            )
            steps = [
                symbolic.coefficient(address, axes[x]) if x in axes else 0
                for x in range(len(shape))
            ]
            changes["strides"] = tuple([step or 0 for step in steps])
        index_map = index_maps.apply(self.map, self.shape, position)
        changes = {"map": index_map, "is_scalar": False, "recipe": None, **changes}
        return dataclasses.replace(self, shape=shape, is_view=True, **changes)

    def is_same_view(self, other: Array) -> bool:
        def facts(x: Array) -> object:
            return x.memory, x.shape, x.map, x.dtype, x.is_scalar, x.is_writeable, x.is_view

        return facts(self) == facts(other)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Integer(Abstract):
    """A Python int that is a polynomial of symbols, such as sizes and the counters of loops."""

    index: Index


def integer(index: Index) -> Any:
    return index if isinstance(index, int) else Integer(index)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Number(Abstract):
    """Any other Python number. The scalar holds it exactly, in whatever dtype."""

    type: type
    scalar: Array


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Either(Abstract):
    """A number whose type depends on the path that was taken, as a sum's does that starts at 0."""

    types: tuple[type, type]
    scalar: Array  # In the second's dtype, which holds the first exactly.
    is_second: Array


class Cell:
    """Of a variable that an inner function uses. Each path knows what it holds."""


@dataclasses.dataclass(frozen=True, eq=False)
class Compound:
    """An object that is made of values, and can be made again from real ones."""

    def parts(self) -> list[Any]:
        return [getattr(self, field.name) for field in dataclasses.fields(self)]


@dataclasses.dataclass(frozen=True, eq=False)
class Made(Compound):
    """What `maker(*args)` gives: a range, an iterator, a function or a context manager."""

    maker: Callable[..., Any]
    args: tuple[Any, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Method(Compound):
    owner: Any
    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call(self, *args, **kwargs)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Selected(Abstract, Compound):
    """`values[mask]`, whose size is not known. Much can be done without it."""

    values: Array
    mask: Array


def is_made_by(value: Any, *makers: Any) -> bool:
    return isinstance(value, Made) and any(value.maker is each for each in makers)


def children(value: Any) -> list[Any] | None:
    """None for what is no container."""
    if isinstance(value, (tuple, list)):
        return [*value]
    if isinstance(value, Compound):
        return value.parts()
    if isinstance(value, slice):
        return [value.start, value.stop, value.step]
    return [*value.values()] if isinstance(value, dict) else None


def with_children(value: Any, items: list[Any]) -> Any:
    """The container itself, if they are the ones that it has."""
    if all(map(operator.is_, items, children(value) or ())):
        return value
    if isinstance(value, dict):
        return dict(zip(value, items))
    return type(value)(items) if type(value) in (tuple, list) else type(value)(*items)


def leaves(value: Any) -> Iterator[Any]:
    if (items := children(value)) is None:
        yield value
    for item in items or ():
        yield from leaves(item)


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """With each leaf replaced."""
    items = children(value)
    if items is None:
        return function(value)
    return with_children(value, [mapped(function, item) for item in items])


def is_constant(value: Any) -> bool:
    if isinstance(value, (Abstract, Given, Cell, Compound)):
        return False
    return all(map(is_constant, children(value) or ()))
