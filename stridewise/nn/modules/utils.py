"""Small helpers that programs import from here."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any


def _ntuple(count: int) -> Callable[[Any], tuple[Any, ...]]:
    """A function that repeats a single value `count` times, and leaves several as they are."""
    return lambda value: tuple(value) if isinstance(value, Iterable) else (value,) * count


_single, _pair, _triple, _quadruple = map(_ntuple, (1, 2, 3, 4))


def consume_prefix_in_state_dict_if_present(state_dict: dict[str, Any], prefix: str) -> None:
    """Strip a wrapper's prefix, such as "module.", from the keys, in place."""
    _strip(state_dict, prefix)
    versions = getattr(state_dict, "_metadata", {})  # By the paths of the modules.
    if (wrapped := prefix.removesuffix(".")) in versions:
        versions[""] = versions.pop(wrapped)
    _strip(versions, prefix)


def _strip(table: dict[str, Any], prefix: str) -> None:
    for key in [key for key in table if key.startswith(prefix)]:
        table[key.removeprefix(prefix)] = table.pop(key)
