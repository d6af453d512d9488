"""State that is reached through no object: modules, caches, context variables and signatures."""

from __future__ import annotations

import builtins
import importlib._bootstrap
import importlib.util
import sys
from collections.abc import Sequence
from contextvars import ContextVar
from types import FrameType, FunctionType, MethodType
from typing import Any

from stridewise.capture.direct.guards import Guards
from stridewise.capture.direct.script import NotProved

_IMPORT = importlib._bootstrap._handle_fromlist  # type: ignore[attr-defined]
UNSET: Any = NotImplemented
AS_VALUES = 1  # The default `annotation_format`, which Python 3.14 added to `inspect.signature`.


def follow_import(guards: Guards, frame: FrameType, name: str, level: int) -> None:
    """Importing a module that is loaded only looks it up."""
    guards.pin(frame.f_builtins, "the builtins")
    guards.read_item(frame.f_builtins, "__import__")
    importer = frame.f_builtins["__import__"]
    if getattr(importer, "__self__", None) is not builtins or importer.__name__ != "__import__":
        raise NotProved("`__import__` has been replaced")
    if level:
        guards.read_item(frame.f_globals, "__package__")
        name = importlib.util.resolve_name("." * level + name, frame.f_globals["__package__"])
    guards.pin(sys.modules, "the modules")
    guards.pin(_IMPORT, "an import")
    for each in (name, name.partition(".")[0]):
        module = sys.modules.get(each)
        if module is None or getattr(vars(module).get("__spec__"), "_initializing", False):
            raise NotProved(f"it imports {each}, which is not loaded")
        guards.read_item(sys.modules, each)
    guards.read_item(vars(sys.modules[name]), "__path__")


def follow_signature(guards: Guards, function: Any, *options: Any) -> None:
    """`inspect.signature` is long and uses addresses, but of a function it reads only these."""
    if any(options[1:4]) or any(each != AS_VALUES for each in options[4:]):
        raise NotProved("it evaluates annotations")
    function = function.__func__ if type(function) is MethodType else function
    seen = set()
    while function is not None:
        if (
            type(function) is not FunctionType
            or function in seen
            or "__signature__" in vars(function)
        ):
            raise guards.opaque(function, f"the signature of a {type(function).__name__}")
        seen.add(function)
        for field in ("__code__", "__defaults__", "__kwdefaults__", "__annotations__", "__dict__"):
            guards.read_field(function, vars(FunctionType)[field])
            guards.open(getattr(function, field))
        function = vars(function).get("__wrapped__")


def follow_memoised(
    guards: Guards, function: Any, args: list[Any], keywords: Sequence[str]
) -> None:
    """A call that `functools.lru_cache` answers is a question, which a guard can ask too."""
    if id(function) not in guards.sources or not all(map(guards.is_key, args)):
        raise guards.opaque(function, "a cache")
    # With the same key and nothing added or cleared, asking runs none of the function's code.
    for each in (function, *args):
        guards.pin(each, "a cache")
    guards.read_answer(_misses_of, [function], misses := _misses_of(function))
    question = [function, tuple(keywords), *args]

    def guard_the_answer() -> None:
        if _misses_of(function) != misses:
            raise NotProved(f"it adds to the cache of `{function.__name__}`")
        guards.read_answer(_ask, question, _ask(*question))

    guards.after_instruction.append(guard_the_answer)


def _misses_of(function: Any) -> int:
    return int(type(function).cache_info(function).misses)


def _ask(function: Any, keywords: tuple[str, ...], *args: Any) -> Any:
    count = len(args) - len(keywords)
    return function(*args[:count], **dict(zip(keywords, args[count:])))


def follow_context_variable(guards: Guards, variable: ContextVar[Any], *others: Any) -> None:
    """A call may read one, and set it for a while."""
    if id(variable) not in guards.sources:
        return
    if any(id(each) in guards.sources and type(each).__name__ == "Token" for each in others):
        raise NotProved("it resets a context variable that its caller has set")
    guards.pin(variable, "a context variable")
    if variable in guards.context_variables:
        return
    before = guards.context_variables[variable] = variable.get(UNSET)
    guards.read_answer(ContextVar.get, [variable, UNSET], before)
    if before is UNSET:
        guards.read_answer(_default_of, [variable], _default_of(variable))


def _default_of(variable: ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return UNSET
