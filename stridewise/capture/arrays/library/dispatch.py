"""A call during a trace: it is folded, translated by the table, or followed into its code."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.capture.arrays.library import (
    calls,
    elements,
    indexing,
    numbers,
    objects,
    products,
    selections,
    statistics,
    ufuncs,
)
from stridewise.capture.arrays.library.table import METHODS, TABLE, Entry, like
from stridewise.capture.arrays.python import operations
from stridewise.capture.arrays.tracing.context import Unsupported, tracer
from stridewise.capture.arrays.tracing.sources import DTYPES
from stridewise.capture.arrays.tracing.values import (
    Array,
    Cell,
    Either,
    Given,
    Made,
    Method,
    Selected,
    children,
    is_constant,
    is_made_by,
    mapped,
)

FAMILIES = objects, products, statistics  # Importing them fills the table.
# Their results do not depend on which of two types a number has.
_IGNORE_TYPES = (range, indexing.get_item, operator.setitem, bool, float)
_TAKE_OBJECTS = (bool, operator.not_, itertools.product)  # They look only at what they know.
_OF_LISTS = {"append": operations.append_to, "extend": operations.extend}
MOST_FOLDED = 1 << 22  # Bytes of a constant array.


def call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    sources = tracer().sources
    function = sources.resolve(function)
    if isinstance(function, Method):
        return _method(function, args, kwargs)
    if isinstance(function, (Given, Made)):
        return calls.follow(function, args, kwargs)
    if id(function) not in TABLE:
        statistics.add_special_functions()
    entry = TABLE.get(id(function)) or ufuncs.entry_for(function)
    if entry is None:
        raise Unsupported(f"`{_name_of(function)}` has no translation")
    if entry.is_lazy:
        return _by_rule(entry, args, kwargs)
    if function in (max, min) and len(args) == 1 and not kwargs:
        return calls.extreme_item(function, args[0])
    if function in (operator.add, operator.mul) and numbers.is_of_sequences(args):
        return numbers.on_sequences(function, args)
    args, kwargs = sources.resolve_all((tuple(args), kwargs))
    return _translate(entry, args, kwargs)


def _name_of(function: Any) -> str:
    module, name = getattr(function, "__module__", None), getattr(function, "__name__", function)
    is_qualified = module and module != "builtins" and not module.startswith(("_", "stridewise"))
    return f"{module}.{name}" if is_qualified else str(name)


def _by_rule(entry: Entry, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A rule has only the parameters that it knows what to do with."""
    try:
        return entry.rule(*args, **kwargs)
    except TypeError as error:
        problem = f"`{_name_of(entry.function)}` has no translation for these arguments"
        raise Unsupported(problem) from error


def _translate(entry: Entry, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    function = entry.function
    if entry.is_pure and is_constant((args, kwargs)):
        return mapped(_folded, function(*args, **kwargs))
    if any(isinstance(each, Selected) for each in (*args, *kwargs.values())):
        return selections.call(function, args, kwargs)
    if function not in _TAKE_OBJECTS:
        _refuse_objects(function, (args, kwargs))
    if function not in _IGNORE_TYPES:
        if any(isinstance(each, Either) for each in args):
            return numbers.for_each_type(function, args, kwargs)
        numbers.settle_types(args, kwargs)
    return _by_rule(entry, args, kwargs)


def _refuse_objects(function: Any, value: Any) -> None:
    """A rule may hand its operands to NumPy or to Python, which would look at our stand-ins."""
    if isinstance(value, (Given, Made, Method, Cell)):
        what = f"a {type(value.value).__name__}" if isinstance(value, Given) else "an object"
        raise Unsupported(f"`{_name_of(function)}` has no translation for {what}")
    for each in children(value) or ():
        _refuse_objects(function, each)


def _folded(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    if value.nbytes > MOST_FOLDED or value.dtype not in DTYPES or not value.flags.writeable:
        raise Unsupported("a constant array is too large or too odd to be kept")
    return like(value, value)


def _method(method: Method, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    sources = tracer().sources
    owner, name = sources.resolve(method.owner), method.name
    if isinstance(owner, (Array, Selected, Either, np.generic)) and name in METHODS:
        return call(METHODS[name], [owner, *args], kwargs)
    if isinstance(owner, np.ufunc) and name in ufuncs.METHODS:
        args, kwargs = sources.resolve_all((tuple(args), kwargs))
        _refuse_objects(owner, (args, kwargs))
        if name != "at":  # Its result has the dtype of its target.
            numbers.settle_types(args, kwargs)
        return ufuncs.METHODS[name](owner, *args, **kwargs)
    if isinstance(method.owner, list) and name in _OF_LISTS:
        return call(_OF_LISTS[name], [*args, owner], kwargs)
    if isinstance(owner, dict) and name in ("items", "values", "keys") and not (args or kwargs):
        return Made(operations.view_of, (method.owner, name))
    if isinstance(owner, dict) and name == "get" and is_constant(key := sources.resolve(args[0])):
        return owner.get(key, *args[1:], **kwargs)
    if is_made_by(owner, operations.quietly):
        return None
    if name == "conjugate" and not args:
        is_complex = elements.as_array(owner).dtype.kind == "c"
        return call(complex, [call(np.conj, [owner], {})], {}) if is_complex else owner
    raise Unsupported(f"the method `{name}` has no translation")
