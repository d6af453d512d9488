"""Reading what is older than a region. Each read adds a guard, and a way to the value."""

from __future__ import annotations

import inspect
import types
from collections.abc import Hashable
from typing import Any

import numpy as np

from stridewise.capture.arrays.choosing import package_of
from stridewise.capture.arrays.python.operations import (
    UNBOUND,
    Counting,
    Marker,
    Namespace,
    advanced,
)
from stridewise.capture.arrays.tracing.context import Unsupported
from stridewise.capture.arrays.tracing.integers import Argument
from stridewise.capture.arrays.tracing.scalars import LARGEST
from stridewise.capture.arrays.tracing.values import (
    PYTHON_NUMBERS,
    Array,
    Given,
    Made,
    Memory,
    Method,
    Number,
    integer,
    mapped,
)
from stridewise.capture.direct.script import Script
from stridewise.eager.core import dtypes
from stridewise.eager.core.dtypes import DType
from stridewise.ir import index_maps, symbolic
from stridewise.ir.index_maps import Shape
from stridewise.ir.symbolic import Index

DTYPES = frozenset(map(np.dtype, "?bBhHiIlLqQefdFD"))
MOST_ITEMS = 256  # Of a list or a dict that is read item by item.
MOST_SPECIALIZATIONS = 6
LEAST_HINT, LARGEST_INDEX = 32, 2**31
_BY_VALUE = (bool, str, bytes, type(None), type(...))
_BY_IDENTITY = (type, types.ModuleType, np.ufunc, np.dtype, Marker, types.CodeType)
_FIELD = type(inspect.Attribute.name)  # What reads a field of a named tuple.
_PLAIN_GETTERS = (_FIELD, types.MemberDescriptorType, types.FunctionType, staticmethod, classmethod)


class History:
    """The numbers that one place has been given. One is a constant until it is seen to change."""

    def __init__(self, dynamic: bool | None) -> None:
        self.dynamic, self._first, self._changed = dynamic, dict[Hashable, str](), set[Hashable]()
        self.specializations = 0  # Regions that have built in numbers that are known to change.

    def may_specialize(self) -> bool:
        return self.specializations < MOST_SPECIALIZATIONS

    def varies(self, key: Hashable, value: Any) -> bool:
        if self._first.setdefault(key, repr(value)) != repr(value):
            self._changed.add(key)
        return key in self._changed


def real_dtype(dtype: np.dtype[Any]) -> DType:
    if dtype not in DTYPES:
        raise Unsupported(f"there is no generated code for the dtype {dtype}")
    return dtypes.from_numpy(np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype)


def memory_for(shape: Shape, dtype: np.dtype[Any], order: index_maps.Order) -> Memory:
    if dtype.kind == "c":
        shape, order = (*shape, 2), (*order, len(shape))
    return Memory(shape, real_dtype(dtype), order, is_in_loop=False)


def whole_of(memory: Memory, dtype: np.dtype[Any], is_scalar: bool = False) -> Array:
    """The array that a memory was made for."""
    rank = len(memory.shape) - (dtype.kind == "c")
    strides = tuple([step * memory.dtype.itemsize for step in memory.buffer.strides[:rank]])
    shape = memory.shape[:rank]
    return Array(
        memory, shape, index_maps.coordinates(shape), strides, dtype, is_scalar, not is_scalar
    )


class Sources:
    def __init__(self, history: History, is_at_start: bool) -> None:
        self.script, self._history = Script(), history
        self._is_at_start = is_at_start  # Later, a float is likely to be a result, and to change.
        self.inputs: dict[Memory, str] = {}  # With an expression for the array at its address.
        self.symbols: list[Argument] = []
        self._by_value: dict[int, Index] = {}
        self._derived: dict[Hashable, Index] = {}
        self._arrays: dict[int, Array] = {}
        self._givens: dict[str, Given] = {}
        self.has_variables = False  # Whether it has left any number or size of the call open.

    def given(self, expression: str, value: Any) -> Given:
        return self._givens.setdefault(expression, Given(expression, value))

    def constant(self, value: Any) -> Given:
        """An object that is known already, so that its parts can be read."""
        return self.given(self.script.constant(value, id(value)), value)

    def variable(self, expression: str, value: Any) -> Given:
        """One of the frame's own, or an item of its stack."""
        given = self.given(expression, value)
        given.is_variable = True
        return given

    def name(self, given: Given) -> str:
        given.expression = self.script.look_up(given.expression)
        return given.expression

    def guard(self, index: Index) -> None:
        self.script.require(f"{symbolic.text(index, {})} >= 0")

    def guard_type(self, given: Given) -> type:
        kind = type(given.value)
        self.script.require(f"type({self.name(given)}) is {self.script.constant(kind)}")
        return kind

    def pinned(self, given: Given) -> Any:
        """The very object."""
        self.script.require(
            f"{self.name(given)} is {self.script.constant(given.value, id(given.value))}"
        )
        return given.value

    def part(self, given: Given, name: str) -> Given:
        """An attribute that is known to be plain."""
        expression = self.script.call(getattr, self.name(given), self.script.constant(name))
        return self.given(expression, getattr(given.value, name))

    def item(self, given: Given, key: Any) -> Given:
        return self.given(f"{self.name(given)}[{self.script.constant(key)}]", given.value[key])

    def attribute(self, given: Given, name: str) -> Given:
        """Of an object that runs no code to give it."""
        kind = self.guard_type(given)
        found = inspect.getattr_static(kind, name, None)
        is_computed = hasattr(type(found), "__get__") and type(found) not in _PLAIN_GETTERS
        is_stored = inspect.getattr_static(given.value, name, UNBOUND) is not UNBOUND
        if is_computed or not is_stored or isinstance(kind.__getattribute__, types.FunctionType):
            raise Unsupported(f"`{kind.__name__}.{name}` is computed when it is read")
        return self.part(given, name)

    def global_(self, globals: dict[str, Any], builtins: dict[str, Any], name: str) -> Given:
        script, key = self.script, self.script.constant(name)
        if name not in globals:
            script.require(f"{key} not in {script.constant(globals, id(globals))}")
        namespace = globals if name in globals else builtins
        return self.given(f"{script.constant(namespace, id(namespace))}[{key}]", namespace[name])

    def resolve(self, value: Any) -> Any:
        """What a given stands for. The items of a container, and other objects, stay givens."""
        if not isinstance(value, Given):
            return value
        if not value.resolved:
            value.resolved.append(self._resolved(value))
        return value.resolved[0]

    def resolve_all(self, value: Any, depth: int = 8) -> Any:
        """Containers are copied on the way, so the result is only good for reading."""

        def leaf(each: Any) -> Any:
            found = self.resolve(each)
            return found if found is each or not depth else self.resolve_all(found, depth - 1)

        return mapped(leaf, value)

    def _resolved(self, given: Given) -> Any:
        value, name, kind = given.value, self.name(given), type(given.value)
        if kind in _BY_VALUE:
            self.script.require(self.script.equality(name, value))
            return value
        if isinstance(value, _BY_IDENTITY) or (callable(value) and _is_of_a_library(value)):
            return self.pinned(given)
        self.guard_type(given)
        if kind is np.ndarray:
            return self._array(given)
        if kind in PYTHON_NUMBERS or (isinstance(value, np.generic) and value.dtype in DTYPES):
            return self._number(given)
        if kind in (tuple, list, dict) and len(value) <= MOST_ITEMS:
            return self.items(given)
        if kind in (slice, range):
            parts = tuple([self.resolve(self.part(given, x)) for x in ("start", "stop", "step")])
            return slice(*parts) if kind is slice else Made(range, parts)
        if kind is Counting:
            at = self.part(given, "position")
            position = self._symbol(self.name(at), at.value, 0, LARGEST_INDEX)
            return Made(advanced, (self.resolve(self.part(given, "numbers")), integer(position)))
        if kind is types.BuiltinMethodType:
            return Method(self.part(given, "__self__"), self.resolve(self.part(given, "__name__")))
        return Namespace(self.pinned(self.part(given, "globals"))) if kind is Namespace else given

    def items(self, given: Given) -> Any:
        value, name = given.value, self.name(given)
        if isinstance(value, dict):
            if not all(type(key) in (str, int) for key in value):
                return given
            self.script.require(f"(*{name},) == {self.script.constant((*value,))}")
            return {key: self.item(given, key) for key in value}
        self.script.require(f"len({name}) == {len(value)}")
        items = [self.item(given, at) for at in range(len(value))]
        return items if isinstance(value, list) else tuple(items)

    def _number(self, given: Given) -> Any:
        value, name, kind = given.value, self.name(given), type(given.value)
        varies = self._history.varies(self.script.path_of(name), value)
        is_open = varies or (kind is not int and not self._is_at_start)
        if not is_open or (kind is int and abs(value) >= LARGEST):
            self.script.require(self.script.equality(name, value))
            return value
        self.has_variables |= self._is_at_start
        if kind is int and abs(value) <= LARGEST_INDEX:
            return integer(self._shared_symbol(name, value, -LARGEST_INDEX, LARGEST_INDEX))
        if kind is int:
            self.script.require(f"abs({name}) < {LARGEST}")
        dtype = np.dtype(PYTHON_NUMBERS.get(kind, kind))
        memory = memory_for((), dtype, ())
        self.inputs[memory] = self.script.call(np.array, name, self.script.constant(dtype))
        scalar = whole_of(memory, dtype, is_scalar=True)
        return Number(kind, scalar) if kind in PYTHON_NUMBERS else scalar

    def _symbol(self, expression: str, value: int, least: int, most: int) -> Index:
        symbol = Argument(f"s{len(self.symbols)}", max(value, LEAST_HINT), least, most)
        symbol.value = value
        self.has_variables |= self._is_at_start
        self.symbols.append(symbol)
        self.script.guards.append(f"{symbol.name} = {expression}")
        self.script.require(f"{least} <= {symbol.name} <= {most}")
        return symbol.index

    def _shared_symbol(self, expression: str, value: int, least: int, most: int) -> Index:
        """Numbers that are equal now are expected to stay so."""
        if value < 2:
            return self._symbol(expression, value, least, most)
        if value not in self._by_value:
            self._by_value[value] = self._symbol(expression, value, max(least, 0), most)
        self.script.require(f"{expression} == {self._by_value[value]}")
        return self._by_value[value]

    def derived(self, expression: str, least: int, most: int) -> Index:
        if expression not in self._derived:
            value = eval(expression, {each.name: each.value for each in self.symbols})
            self._derived[expression] = self._symbol(expression, value, least, most)
        return self._derived[expression]

    def _array(self, given: Given) -> Array:
        value, name, script = given.value, self.name(given), self.script
        if (known := self._arrays.get(id(value))) is not None:
            script.require(f"{name} is {self.name(known.memory.givens[0])}")
            if len(known.memory.partners) > 1:
                raise Unsupported("an array that has been swapped with another has a second name")
        else:
            script.require(f"{name}.dtype == {script.constant(value.dtype)}")
            script.require(
                f"{name}.ndim == {value.ndim} and {'not ' * (not value.size)}{name}.size"
            )
            if not value.size:
                raise Unsupported("an array is empty")
            known = self._arrays[id(value)] = self._new_array(name, value)
        known.memory.givens.append(given)
        return known

    def _new_array(self, name: str, value: Any) -> Array:
        order = index_maps.order_of(value.shape, value.strides)
        dense = index_maps.dense_strides(value.shape, order)
        if any(value.strides[dim] != dense[dim] * value.itemsize for dim in order):
            return self._strided_array(name, value)
        shape = tuple([self._size(name, dim, size) for dim, size in enumerate(value.shape)])
        array = whole_of(memory_for(shape, value.dtype, order), value.dtype)
        if order == index_maps.natural_order(shape):
            self.script.require(f"{name}.flags.c_contiguous")
        for dim in order if order != index_maps.natural_order(shape) else ():
            self.script.require(f"{name}.strides[{dim}] == {array.strides[dim]}")
        self.script.require(f"{name}.shape == {shape}")
        self.inputs[array.memory] = name
        return array

    def _size(self, name: str, dim: int, size: int) -> Index:
        history = self._history
        varies = history.varies((self.script.path_of(name), dim), size) or history.dynamic
        if size < 2 or not varies or history.dynamic is False:
            return size
        # Far beyond its typical size, code deserves to be scheduled again.
        return self._shared_symbol(f"{name}.shape[{dim}]", size, 2, max(16 * size, 4096))

    def _strided_array(self, name: str, value: Any) -> Array:
        """Its memory is all that lies between its lowest and its highest element."""
        shape, script = value.shape, self.script
        script.require(f"{name}.shape == {shape} and {name}.strides == {value.strides}")
        if any(stride % value.itemsize for stride in value.strides):
            raise Unsupported("an array's strides are no multiples of its elements")
        steps = [stride // value.itemsize for stride in value.strides]
        reaches = [step * (size - 1) for step, size in zip(steps, shape)]
        memory = memory_for((sum(map(abs, reaches)) + 1,), value.dtype, (0,) * any(reaches))
        flips = tuple([slice(None, None, -1 if step < 0 else 1) for step in steps])
        self.inputs[memory] = f"{name}[{script.constant(flips, repr(flips))}]"
        address = index_maps.strided(shape, steps, -sum(min(each, 0) for each in reaches))
        return Array(memory, shape, (address,), value.strides, value.dtype)

    def table(self, values: Any) -> Array:
        """A constant array, which nothing may write."""
        values = np.array(values, order="C")
        memory = memory_for(values.shape, values.dtype, index_maps.natural_order(values.shape))
        self.inputs[memory] = self.script.constant(values, id(values))
        return whole_of(memory, values.dtype)


def _is_of_a_library(function: Any) -> bool:
    """Whether it is one of the functions that stay the same object."""
    if isinstance(function, types.BuiltinFunctionType):
        return isinstance(function.__self__, (types.ModuleType, type(None)))
    if isinstance(function, types.MethodType) or package_of(function) not in ("numpy", "scipy"):
        return False
    return hasattr(function, "__name__")  # A polynomial has none, and its contents can change.
