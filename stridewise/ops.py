"""Operators by name: `ops.namespace.name(...)`, or one overload such as `name.default`.

The namespace `aten` holds the built-in functions.
"""

from __future__ import annotations

import functools
from typing import Any

from stridewise.eager.core.declare import FUNCTIONS
from stridewise.eager.custom.operators import OPERATORS

__all__: list[str] = []

_BUILT_IN_OVERLOADS = ("default", "Tensor", "Scalar")


def _overloads_of(name: str) -> dict[str, Any]:
    namespace, _, base = name.partition("::")
    if namespace == "aten":
        return dict.fromkeys(_BUILT_IN_OVERLOADS, FUNCTIONS[base]) if base in FUNCTIONS else {}
    return {
        qualified.partition(".")[2] or "default": operator
        for qualified, operator in OPERATORS.items()
        if qualified.partition(".")[0] == name
    }


class _Overloads:
    """The operators of one name. A call goes to the first whose schema takes its arguments."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"<overloads of {self._name}>"

    def __getattr__(self, overload: str) -> Any:
        if overload.startswith("__") or overload not in _overloads_of(self._name):
            raise AttributeError(f"the operator has no overload named {overload!r}")
        return _overloads_of(self._name)[overload]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        *earlier, last = dict.fromkeys(_overloads_of(self._name).values())
        for operator in earlier:
            if operator.accepts(args, kwargs):
                return operator(*args, **kwargs)
        return last(*args, **kwargs)


_overloads_named = functools.cache(_Overloads)  # One object for a name, so that it can be a key.


class _Namespace:
    def __init__(self, namespace: str) -> None:
        self._namespace = namespace

    def __repr__(self) -> str:
        return f"<operators of {self._namespace}>"

    def __getattr__(self, name: str) -> _Overloads:
        if name.startswith("__") or not _overloads_of(f"{self._namespace}::{name}"):
            raise AttributeError(f"the namespace has no operator named {name!r}")
        return _overloads_named(f"{self._namespace}::{name}")


def __getattr__(namespace: str) -> _Namespace:
    if namespace.startswith("__"):
        raise AttributeError(namespace)
    return _Namespace(namespace)
