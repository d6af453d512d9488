"""Python's containers, cells, attributes and calls. Only what the region has made may change."""

from __future__ import annotations

import functools
import inspect
import math
import operator
import sys
import types
from typing import Any

import numpy as np

from stridewise.capture.arrays.library import creation, elements, indexing, selections, ufuncs
from stridewise.capture.arrays.library.iteration import forbid_iterators, items_of
from stridewise.capture.arrays.library.table import METHODS, miniature, translates
from stridewise.capture.arrays.python import operations as do
from stridewise.capture.arrays.tracing import integers
from stridewise.capture.arrays.tracing.context import (
    CHANGES_AN_OLDER_OBJECT,
    Unsupported,
    call,
    tracer,
)
from stridewise.capture.arrays.tracing.scalars import types_of
from stridewise.capture.arrays.tracing.values import (
    Abstract,
    Array,
    Cell,
    Either,
    Given,
    Integer,
    Made,
    Method,
    Number,
    Selected,
    integer,
    is_constant,
    is_made_by,
    mapped,
)

# No attribute of these ever changes.
_INERT = (np.dtype, np.finfo, np.iinfo, np.generic, int, float, complex, slice)
_UNIQUE = (bool, type, types.BuiltinFunctionType, np.ufunc)  # A given one has been pinned.


def _resolve(value: Any) -> Any:
    return tracer().sources.resolve(value)


def _known(value: Any) -> Any:
    """A key, or anything else that has to be a constant."""
    value = mapped(
        lambda x: integers.constant(x.index) if isinstance(x, Integer) else x,
        tracer().sources.resolve_all(value),
    )
    if not is_constant(value):
        raise Unsupported("Python needs a value")
    return value


def _needs_constants(*args: Any, **kwargs: Any) -> Any:
    raise Unsupported("Python needs a value")


translates(do.make_tuple, is_lazy=True)(do.make_tuple)
translates(do.make_list, is_lazy=True)(do.make_list)
translates(slice, is_lazy=True)(slice)
translates(np.dtype, np.finfo, np.iinfo, np.issubdtype, np.promote_types, is_pure=True)(
    _needs_constants
)
translates(
    format, str, do.make_text, math.factorial, math.comb, math.gcd, math.isqrt, is_pure=True
)(_needs_constants)


@translates(math.prod, is_lazy=True)
def _product(items: Any) -> Any:
    return functools.reduce(functools.partial(call, operator.mul), items_of(items), 1)


@translates(do.make_dict, is_lazy=True)
def _dict(*items: Any) -> dict[Any, Any]:
    return dict(zip(_known(items[::2]), items[1::2]))


@translates(do.make_dict_by_keys, is_lazy=True)
def _dict_by_keys(*items: Any) -> dict[Any, Any]:
    return dict(zip(_known(items[-1]), items[:-1]))


@translates(dict, is_lazy=True)
def _dict_by_keywords(**items: Any) -> dict[str, Any]:
    return items


def _grow(old: Any, new: Any) -> None:
    tracer().path.replace(old, new)


def _own(container: Any, kind: type) -> Any:
    if not isinstance(container, kind):
        raise Unsupported(CHANGES_AN_OLDER_OBJECT)
    return container


@translates(do.append_to, is_lazy=True)
def _append(item: Any, items: Any) -> None:
    forbid_iterators([item])
    _grow(items, [*_own(items, list), item])


@translates(do.extend, is_lazy=True)
def _extend(more: Any, items: Any) -> None:
    _grow(items, [*_own(items, list), *items_of(more)])


@translates(do.put_in, is_lazy=True)
def _put(key: Any, value: Any, items: Any) -> None:
    _grow(items, {**_own(items, dict), _known(key): value})


@translates(do.merge_keywords, is_lazy=True)
def _merge(more: Any, keywords: Any) -> None:
    _grow(keywords, dict(**_own(keywords, dict), **_own(_resolve(more), dict)))


@translates(operator.getitem, is_lazy=True)
def _get_item(container: Any, key: Any) -> Any:
    if isinstance(container, Given) and container.value is np.mgrid:
        tracer().sources.pinned(container)
        return call(creation.grid, key)
    container = _resolve(container)
    if isinstance(container, Given) and type(container.value) in (dict, list, tuple):
        if isinstance(key := _known(key), slice):
            raise Unsupported("a long sequence is sliced")
        return tracer().sources.item(container, key)
    if isinstance(container, Given):
        container = items_of(container)
    if isinstance(container, (tuple, list, dict, str)):
        if isinstance(key := _resolve(key), Abstract):
            key = integer(integers.index_of(key))
        return container[_known(key)]
    return call(indexing.get_item, container, key)


@translates(do.set_item, is_lazy=True)
def _set_item(value: Any, container: Any, key: Any) -> None:
    if isinstance(container, (list, dict)) and not isinstance(key := _known(key), slice):
        changed = container.copy()
        changed[key] = value
        _grow(container, changed)
    elif isinstance(_resolve(container), Array):
        call(operator.setitem, container, key, value)
    else:
        raise Unsupported(CHANGES_AN_OLDER_OBJECT)


@translates(do.is_in, is_lazy=True)
def _is_in(item: Any, container: Any) -> Any:
    item, container = _resolve(item), _resolve(container)
    if isinstance(container, dict):
        return _known(item) in container
    if is_made_by(container, range) and types_of(item) == (int,) and _known(container.args[2]) == 1:
        start, stop, _ = container.args
        return call(operator.and_, call(operator.le, start, item), call(operator.lt, item, stop))
    if (
        isinstance(item, Abstract)
        and types_of(item)
        and type(container) in (tuple, list, frozenset)
    ):
        numbers = _known([*container])
        if all(type(each) is int for each in numbers):
            matches = [call(bool, call(operator.eq, item, each)) for each in numbers]
            return functools.reduce(functools.partial(call, operator.or_), matches, False)
    return do.is_in(_known(item), _known(container))


@translates(operator.is_, is_lazy=True)
def _is(a: Any, b: Any) -> bool:
    if isinstance(a, Given) and b is None:
        sources = tracer().sources
        sources.script.require(f"{sources.name(a)} is {'' if a.value is None else 'not '}None")
        return a.value is None
    a, b = _resolve(a), _resolve(b)
    if a is None or b is None or all(isinstance(each, _UNIQUE) for each in (a, b)):
        return a is b
    raise Unsupported("the identity of two objects is asked for")


@translates(type, is_lazy=True)
def _type(value: Any) -> type:
    if isinstance(value, Given):
        return tracer().sources.guard_type(value)
    if isinstance(value, (Either, Made, Method, Cell)):
        raise Unsupported("a type is not known")
    return np.ndarray if isinstance(value, Selected) else type(miniature(value))


@translates(isinstance, is_lazy=True)
def _isinstance(value: Any, kinds: Any) -> bool:
    return issubclass(_type(value), _known(kinds))


def _of_types(function: Any, *args: Any) -> Any:
    return function(*_known(mapped(miniature, args)))


for _function in (np.isscalar, np.iscomplexobj, np.isrealobj, np.result_type, np.ndim):
    translates(_function, is_pure=True)(functools.partial(_of_types, _function))


@translates(do.make_cell, is_lazy=True)
def _make_cell(value: Any) -> Cell:
    tracer().path.cells[cell := Cell()] = value
    return cell


@translates(do.read_cell, is_lazy=True)
def _read_cell(cell: Any, name: Any) -> Any:
    if isinstance(cell, Given):
        return tracer().sources.part(cell, "cell_contents")
    if (value := tracer().path.cells[cell]) is do.UNBOUND:
        raise Unsupported("a variable has no value")
    return value


@translates(do.write_cell, is_lazy=True)
def _write_cell(value: Any, cell: Any) -> None:
    forbid_iterators([value])
    tracer().path.cells[_own(cell, Cell)] = value


@translates(do.make_function, is_lazy=True)
def _make_function(*operands: Any) -> Made:
    return Made(do.make_function, operands)


def _present(operands: tuple[Any, ...]) -> list[Any]:
    """A marker that was on the stack before the region is one still."""
    return [_resolve(x) if isinstance(x, Given) and x.value is do.NULL else x for x in operands]


@translates(do.invoke, is_lazy=True)
def _invoke(*operands: Any) -> Any:
    function, args, kwargs = do.callee_and_arguments(
        [*_present(operands[:-1]), _known(operands[-1])]
    )
    return call(function, *args, **kwargs)


@translates(do.invoke_unpacking, is_lazy=True)
def _invoke_unpacking(*operands: Any) -> Any:
    function, args, *kwargs = [each for each in _present(operands) if each is not do.NULL]
    return call(function, *items_of(args), **(_own(_resolve(kwargs[0]), dict) if kwargs else {}))


@translates(do.import_module, is_lazy=True)
def _import(level: Any, names: Any, namespace: Any, name: Any) -> Any:
    sources, name, names = tracer().sources, _known(name), _known(names)
    if _known(level) or name not in sys.modules:
        raise Unsupported(f"`{name}` is imported")
    return sources.item(sources.constant(sys.modules), name if names else name.partition(".")[0])


@translates(np.errstate)
def _errstate(**settings: Any) -> Made:
    if not set(_known([*settings.values()])) <= {"ignore", "warn"}:
        raise Unsupported("floating-point errors are to be raised")
    return Made(do.quietly, (settings,))


@translates(do.enter, is_lazy=True)
def _enter(manager: Any) -> list[Any]:
    if not is_made_by(manager, do.quietly):
        raise Unsupported("a `with` block is entered")
    return [Method(manager, "__exit__"), None]


@translates(do.set_attribute, is_lazy=True)
def _set_attribute(value: Any, target: Any, name: Any) -> None:
    if isinstance(array := _resolve(target), Array) and _known(name) in ("real", "imag"):
        call(operator.setitem, call(getattr, array, name), ..., value)
        return
    is_own = isinstance(target, Array) and (target.is_view or not target.memory.givens)
    if not is_own or _known(name) != "shape":
        raise Unsupported(CHANGES_AN_OLDER_OBJECT)
    if (view := call(np.reshape, target, value)).memory is not target.memory:
        raise Unsupported("NumPy raises AttributeError")
    _grow(target, view)


@translates(getattr, do.import_from, is_lazy=True)
def _get_attribute(owner: Any, name: Any) -> Any:
    sources, name, value = tracer().sources, _known(name), _resolve(owner)
    if isinstance(value, types.ModuleType) or _is_plain_in_a_class(value, name):
        return sources.part(sources.constant(value), name)
    if isinstance(value, Given):
        return _of_an_object(value, name)
    if isinstance(value, Abstract):
        return _of_an_array(value, name)
    if isinstance(value, _INERT) and (name == "type" or not callable(getattr(value, name))):
        return getattr(value, name)
    if isinstance(value, tuple) and name in getattr(value, "_fields", ()):
        return getattr(value, name)
    if isinstance(value, (list, dict, np.generic, Made)) or (
        isinstance(value, np.ufunc) and name in ufuncs.METHODS
    ):
        return Method(owner, name)
    raise Unsupported(f"the attribute `{name}` has no translation")


def _of_an_object(owner: Given, name: str) -> Any:
    sources = tracer().sources
    kind = sources.guard_type(owner)
    is_plain = not isinstance(kind.__getattribute__, types.FunctionType)
    if not is_plain or type(inspect.getattr_static(kind, name, None)) is not property:
        return sources.attribute(owner, name)
    found = sources.part(sources.constant(kind), name)
    sources.guard_type(found)
    return call(sources.part(found, "fget"), owner)


def _is_plain_in_a_class(owner: Any, name: str) -> bool:
    """Whether reading it runs no code, as with a constant or a static method."""
    if type(owner) is not type:
        return False
    found = inspect.getattr_static(owner, name)
    return not hasattr(type(found), "__get__") or isinstance(found, (staticmethod, classmethod))


def _of_an_array(value: Any, name: str) -> Any:
    if isinstance(value, Selected) and name in ("size", "dtype"):
        return selections.count(value) if name == "size" else value.values.dtype
    is_python = isinstance(value, (Integer, Number))
    if name in ("real", "imag") and not isinstance(value, Selected):
        part = call(getattr(np, name), elements.as_array(value) if is_python else value)
        return call(type(getattr(miniature(value), name)), part) if is_python else part
    if isinstance(value, Array):
        if name == "shape":
            return tuple(map(integer, value.shape))
        if name in ("size", "nbytes"):
            return integer(value.numel * (value.dtype.itemsize if name == "nbytes" else 1))
        if name in ("ndim", "dtype", "itemsize"):
            return getattr(miniature(value), name)
        if name in ("T", "mT"):
            if name == "T" and value.is_scalar:
                return value
            return call(np.transpose if name == "T" else np.matrix_transpose, value)
    if name in METHODS and (name == "conjugate" or not is_python):
        return Method(value, name)
    raise Unsupported(f"the attribute `{name}` has no translation")
