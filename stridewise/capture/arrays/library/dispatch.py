"""A call during a trace: it is folded, translated by the table, or followed into its code."""

from __future__ import annotations

import operator
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.capture.arrays.library import (
    elements,
    indexing,
    iteration,
    numbers,
    objects,
    products,
    selections,
    statistics,
    ufuncs,
)
from stridewise.capture.arrays.library.table import METHODS, TABLE, Entry, like
from stridewise.capture.arrays.python import operations
from stridewise.capture.arrays.python.frames import Frame
from stridewise.capture.arrays.python.listing import RESUMABLE, listing_of
from stridewise.capture.arrays.tracing.context import Unsupported, tracer
from stridewise.capture.arrays.tracing.sources import DTYPES
from stridewise.capture.arrays.tracing.values import (
    Array,
    Either,
    Given,
    Made,
    Method,
    Selected,
    is_constant,
    is_made_by,
    mapped,
)

FAMILIES = objects, products, statistics  # Importing them fills the table.
# Their results do not depend on which of two types a number has.
_IGNORE_TYPES = (range, indexing.get_item, operator.setitem, bool, float)
MOST_FOLDED = 1 << 22  # Bytes of a constant array.


def call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    sources = tracer().sources
    function = sources.resolve(function)
    if isinstance(function, Method):
        return _method(function, args, kwargs)
    if isinstance(function, (Given, Made)):
        return _python_function(function, args, kwargs)
    if id(function) not in TABLE:
        statistics.add_special_functions()
    entry = TABLE.get(id(function)) or ufuncs.entry_for(function)
    if entry is None:
        raise Unsupported(f"`{_name_of(function)}` has no translation")
    if entry.is_lazy:
        return _by_rule(entry, args, kwargs)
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
    if function not in _IGNORE_TYPES:
        if any(isinstance(each, Either) for each in args):
            return numbers.for_each_type(function, args, kwargs)
        numbers.settle_types(args, kwargs)
    return _by_rule(entry, args, kwargs)


def _folded(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    if value.nbytes > MOST_FOLDED or value.dtype not in DTYPES or not value.flags.writeable:
        raise Unsupported("a constant array is too large or too odd to be kept")
    return like(value, value)


def _method(method: Method, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    owner, name = tracer().sources.resolve(method.owner), method.name
    if isinstance(owner, (Array, Selected, Either, np.generic)) and name in METHODS:
        return call(METHODS[name], [owner, *args], kwargs)
    if isinstance(owner, np.ufunc):
        args, kwargs = tracer().sources.resolve_all((tuple(args), kwargs))
        return ufuncs.METHODS[name](owner, *args, **kwargs)
    if isinstance(method.owner, list) and name in ("append", "extend"):
        return call(
            operations.append_to if name == "append" else operations.extend, [*args, owner], kwargs
        )
    if isinstance(owner, dict) and name in ("get", "items", "values", "keys") and not kwargs:
        keys = [tracer().sources.resolve(each) for each in args[:1]]
        if is_constant(keys):
            return (
                owner.get(*keys, *args[1:])
                if name == "get"
                else Made(operations.view_of, (method.owner, name))
            )
    if is_made_by(owner, operations.quietly):
        return None
    if name == "conjugate" and not args:
        return (
            owner
            if elements.as_array(owner).dtype.kind != "c"
            else call(complex, [call(np.conj, [owner], {})], {})
        )
    raise Unsupported(f"the method `{name}` has no translation")


def _python_function(function: Given | Made, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    sources = tracer().sources
    if isinstance(function, Made):
        if function.maker is not operations.make_function:
            raise Unsupported("something is called that is no function")
        *values, code, namespace, names = function.args
        parts, globals = (
            dict(zip(sources.resolve_all(names), values)),
            sources.resolve(namespace).globals,
        )
        code, builtins = sources.resolve(code), tracer().path.frame.builtins
    elif (kind := sources.guard_type(function)) is types.MethodType:
        return call(
            sources.part(function, "__func__"), [sources.part(function, "__self__"), *args], kwargs
        )
    elif kind.__name__ == "CompiledFunction":
        return call(sources.part(function, "_uncompiled"), args, kwargs)
    elif kind is types.FunctionType:
        code, globals = (
            sources.pinned(sources.part(function, x)) for x in ("__code__", "__globals__")
        )
        parts = {
            x: sources.part(function, f"__{x}__") for x in ("defaults", "kwdefaults", "closure")
        }
        builtins = function.value.__builtins__
    else:
        raise Unsupported(f"a {kind.__name__} is called")
    if code.co_flags & RESUMABLE:
        raise Unsupported("a generator is made")
    if code.co_varnames[:1] != (".0",):  # A comprehension goes through its iterator just once.
        iteration.forbid_iterators([*args, *kwargs.values()])
    listing = listing_of(code)
    defaults, kwdefaults, closure = (
        sources.resolve(parts.get(x)) for x in ("defaults", "kwdefaults", "closure")
    )
    variables = listing.binder(defaults, kwdefaults)(*args, **kwargs)
    variables.update(enumerate(closure or (), listing.first_free))
    return tracer().inline(Frame(listing, globals, builtins, variables))
