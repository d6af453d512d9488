"""What instructions do to values, where the `operator` module has no function for it.

Operands come in the order that they have on the stack.
"""

from __future__ import annotations

import itertools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np


class Marker:
    """Something on the stack that is no value."""


NULL, UNBOUND = Marker(), Marker()  # Beside a function that is no method; in an empty variable.
# What a function is made with, by the bit that says so.
FUNCTION_PARTS = {1: "defaults", 2: "kwdefaults", 4: "annotations", 16: "annotate", 8: "closure"}


class Namespace:
    """A module's globals, on their way to a new function. Nothing is to look into them."""

    def __init__(self, globals: dict[str, Any]) -> None:
        self.globals = globals


class Counting:
    """An iterator over a range, of which a region can take over what is left."""

    __slots__ = ("numbers", "position")

    def __init__(self, numbers: range, position: int) -> None:
        self.numbers, self.position = numbers, position

    def __iter__(self) -> Counting:
        return self

    def __next__(self) -> int:
        if self.position >= len(self.numbers):
            raise StopIteration
        self.position += 1
        return self.numbers[self.position - 1]


def iterate(items: Iterable[Any]) -> Iterable[Any]:
    """Unlike one from `iter`, this iterator is a loop's own: nothing else can advance it."""
    return iter(items)


def advanced(items: Iterable[Any], position: int) -> Iterable[Any]:
    """An iterator that has yielded so many."""
    if type(items) is range:
        return Counting(items, position)
    iterator = iter(items)
    next(itertools.islice(iterator, position, position), None)  # Now, before a list can shrink.
    return iterator


def callee_and_arguments(operands: Sequence[Any]) -> tuple[Any, list[Any], dict[str, Any]]:
    """Of a call, whose operands end with the names of its keywords."""
    function, *args, names = [each for each in operands if each is not NULL]
    count = len(args) - len(names)
    return function, args[:count], dict(zip(names, args[count:]))


def invoke(*operands: Any) -> Any:
    function, args, kwargs = callee_and_arguments(operands)
    return function(*args, **kwargs)


def invoke_unpacking(*operands: Any) -> Any:
    function, args, *kwargs = [each for each in operands if each is not NULL]
    return function(*args, **(kwargs[0] if kwargs else {}))


def start_generator(function: Any, iterator: Any) -> Any:
    """That of a generator expression. None of its code runs yet."""
    return function(iterator)


def make_function(*operands: Any) -> Callable[..., Any]:
    *values, code, namespace, names = operands
    parts = dict(zip(names, values))
    closure = parts.pop("closure", None)
    function = types.FunctionType(
        code, namespace.globals, None, parts.pop("defaults", None), closure
    )
    if "annotations" in parts:
        parts["annotations"] = make_dict(*parts["annotations"])
    for name, value in parts.items():
        setattr(function, f"__{name}__", value)
    return function


def make_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def make_list(*items: Any) -> list[Any]:
    return [*items]


def make_set(*items: Any) -> set[Any]:
    return {*items}


def make_dict(*items: Any) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2]))


def make_dict_by_keys(*items: Any) -> dict[Any, Any]:
    return dict(zip(items[-1], items[:-1]))


def make_text(*parts: str) -> str:
    return "".join(parts)


def make_cell(value: Any) -> types.CellType:
    return types.CellType() if value is UNBOUND else types.CellType(value)


def read_cell(cell: types.CellType, name: str) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        raise unbound(name) from None


def write_cell(value: Any, cell: types.CellType) -> None:
    cell.cell_contents = value


def unbound(name: str) -> UnboundLocalError:
    return UnboundLocalError(f"the variable {name!r} is read before it has a value")


def import_module(level: int, names: Any, namespace: Namespace, name: str) -> Any:
    return __import__(name, namespace.globals, None, names, level)


def import_from(module: Any, name: str) -> Any:
    try:
        return getattr(module, name)
    except AttributeError:
        raise ImportError(f"{module.__name__!r} has no {name!r} to import") from None


def set_item(value: Any, target: Any, key: Any) -> None:
    target[key] = value


def set_attribute(value: Any, target: Any, name: str) -> None:
    setattr(target, name, value)


def is_in(item: Any, container: Any) -> bool:
    return item in container


def append_to(item: Any, items: list[Any]) -> None:
    items.append(item)


def extend(more: Iterable[Any], items: list[Any]) -> None:
    items.extend(more)


def add_to(item: Any, items: set[Any]) -> None:
    items.add(item)


def put_in(key: Any, value: Any, items: dict[Any, Any]) -> None:
    items[key] = value


def update(more: Any, items: Any) -> None:
    items.update(more if isinstance(items, set) else {**more})


def merge_keywords(more: Any, keywords: dict[str, Any]) -> None:
    keywords.update(dict(**keywords, **more))


def unpack(items: Iterable[Any], count: int) -> list[Any]:
    taken = list(itertools.islice(items, count + 1))
    if len(taken) != count:
        amount = "too many" if len(taken) > count else "not enough"
        raise ValueError(f"{amount} values to unpack (expected {count})")
    return taken


def unpack_with_rest(items: Iterable[Any], before: int, after: int) -> list[Any]:
    taken = list(items)
    if (end := len(taken) - after) < before:
        raise ValueError(f"not enough values to unpack (expected at least {before + after})")
    return [*taken[:before], taken[before:end], *taken[end:]]


def view_of(items: dict[Any, Any], name: str) -> Any:
    """Its keys, values or items."""
    return getattr(items, name)()


def quietly(settings: dict[str, str]) -> Any:
    return np.errstate(**settings)  # type: ignore[arg-type]


def enter(manager: Any) -> list[Any]:
    """The start of a `with` block: what ends it, and its value."""
    return [manager.__exit__, manager.__enter__()]


def fail(error: Any, *cause: Any) -> None:
    if cause:
        raise error from cause[0]
    raise error
