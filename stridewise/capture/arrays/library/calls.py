"""Following a call into a Python function, and a generator expression into what takes it in."""

from __future__ import annotations

import operator
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

from stridewise.capture.arrays.library import iteration
from stridewise.capture.arrays.library.table import translates
from stridewise.capture.arrays.python import operations
from stridewise.capture.arrays.python.frames import Frame
from stridewise.capture.arrays.python.listing import RESUMABLE, Fold, listing_of
from stridewise.capture.arrays.tracing.context import Unsupported, call, tracer
from stridewise.capture.arrays.tracing.values import Given, Made, is_made_by
from stridewise.capture.function import CompiledFunction

# `(item for item in items)`, by which any iterable is folded as a generator is.
_EACH: types.CodeType = (item for item in range(0)).gi_code  # type: ignore[attr-defined]


class _Function(NamedTuple):
    code: types.CodeType
    globals: dict[str, Any]
    builtins: dict[str, Any]
    parts: dict[str, Any]  # Its defaults and its closure, by their names.

    def frame(self, args: Sequence[Any], kwargs: dict[str, Any], fold: Fold | None = None) -> Frame:
        defaults, kwdefaults, closure = (
            tracer().sources.resolve(self.parts.get(name))
            for name in ("defaults", "kwdefaults", "closure")
        )
        listing = listing_of(self.code, fold)
        variables = listing.binder(defaults, kwdefaults)(*args, **kwargs)
        variables.update(enumerate(closure or (), listing.first_free))
        return Frame(listing, self.globals, self.builtins, variables)


def _function_of(value: Given | Made) -> _Function:
    sources = tracer().sources
    if isinstance(value, Made):
        if value.maker is not operations.make_function:
            raise Unsupported("something is called that is no function")
        *values, code, namespace, names = value.args
        parts = dict(zip(sources.resolve_all(names), values))
        globals, builtins = sources.resolve(namespace).globals, tracer().path.frame.builtins
        return _Function(sources.resolve(code), globals, builtins, parts)
    if (kind := sources.guard_type(value)) is not types.FunctionType:
        raise Unsupported(f"a {kind.__name__} is called")
    code, globals = (sources.pinned(sources.part(value, x)) for x in ("__code__", "__globals__"))
    parts = {x: sources.part(value, f"__{x}__") for x in ("defaults", "kwdefaults", "closure")}
    return _Function(code, globals, value.value.__builtins__, parts)


def follow(callee: Given | Made, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    sources = tracer().sources
    kind = sources.guard_type(callee) if isinstance(callee, Given) else None
    if isinstance(callee, Given) and kind is types.MethodType:
        owner = sources.part(callee, "__self__")
        return call(sources.part(callee, "__func__"), owner, *args, **kwargs)
    if isinstance(callee, Given) and kind is CompiledFunction:
        return call(sources.part(callee, "_uncompiled"), *args, **kwargs)
    function = _function_of(callee)
    if function.code.co_name == "<genexpr>":
        return Made(operations.start_generator, (callee, *args))
    if function.code.co_flags & RESUMABLE:
        raise Unsupported("a generator is made")
    if function.code.co_varnames[:1] != (".0",):  # A comprehension reads its iterator just once.
        iteration.forbid_iterators([*args, *kwargs.values()])
    return tracer().inline(function.frame(args, kwargs))


def _folded(items: Any, fold: Fold, start: Any) -> Any:
    if is_made_by(items, operations.start_generator):
        function, items = _function_of(items.args[0]), items.args[1]
    else:
        function, items = _Function(_EACH, {}, {}, {}), call(operations.iterate, items)
    frame = function.frame([items], {}, fold)
    frame.variables[frame.listing.total] = start
    return tracer().inline(frame)


@translates(sum, is_lazy=True)
def _sum(items: Any, /, start: Any = 0) -> Any:
    return _folded(items, Fold(operator.add), start)


translates(any, is_lazy=True)(lambda items, /: _folded(items, Fold(stops_at=True), False))
translates(all, is_lazy=True)(lambda items, /: _folded(items, Fold(stops_at=False), True))


def _appended(items: tuple[Any, ...], item: Any) -> tuple[Any, ...]:
    return (*items, item)


@translates(iteration.generated, is_lazy=True)
def _generated(generator: Made) -> Any:
    return _folded(generator, Fold(_appended), ())


def _larger(best: Any, item: Any) -> Any:
    return item if best is operations.NULL else call(max, best, item)


def _smaller(best: Any, item: Any) -> Any:
    return item if best is operations.NULL else call(min, best, item)


for _step in (_appended, _larger, _smaller):
    translates(_step, is_lazy=True)(_step)


def extreme_item(pick: Any, items: Any) -> Any:
    """`max` or `min`, of one iterable."""
    best = _folded(items, Fold(_larger if pick is max else _smaller), operations.NULL)
    if best is operations.NULL:
        raise Unsupported("an empty sequence has no extreme")
    return best
