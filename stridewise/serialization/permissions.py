"""The classes and functions that the caller lets `load` use, beside those for plain data."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

# By itself, or with the name that files have for it.
Global = Callable[..., Any] | tuple[Callable[..., Any], str]

_allowed: list[Global] = []


def add_safe_globals(safe_globals: Iterable[Global]) -> None:
    """Let files call these, with any arguments, and set the state of their instances."""
    _allowed.extend(_checked(safe_globals))


def get_safe_globals() -> list[Global]:
    """What has been allowed."""
    return list(dict.fromkeys(_allowed))


def clear_safe_globals() -> None:
    """Take back all that has been allowed."""
    _allowed.clear()


@contextlib.contextmanager
def safe_globals(safe_globals: Iterable[Global]) -> Iterator[None]:
    """`add_safe_globals`, until the block ends."""
    added = _checked(safe_globals)
    _allowed.extend(added)  # Again if it is there, so that blocks may overlap.
    try:
        yield
    finally:
        for each in added:
            with contextlib.suppress(ValueError):
                _allowed.remove(each)


def by_name() -> dict[str, Any]:
    pairs = (each if isinstance(each, tuple) else (each, _name_of(each)) for each in _allowed)
    return {name: member for member, name in pairs}


def _name_of(member: Any) -> str:
    return f"{member.__module__}.{member.__qualname__}"


def _checked(entries: Iterable[Global]) -> list[Global]:
    listed = list(entries)
    for each in listed:
        is_pair = isinstance(each, tuple) and len(each) == 2 and isinstance(each[1], str)
        if not (is_pair or (callable(each) and hasattr(each, "__qualname__"))):
            raise TypeError(f"expected a class, a function or one with its name, not {each!r}")
    return listed
