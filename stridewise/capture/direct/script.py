"""Generated Python. It holds none of the user's text: values go in as named constants."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from stridewise.eager.source import SourceLine

MISS = object()  # What an entry returns when the call is not one of its own.


class NotProved(Exception):
    """Why a function stays in the replay tier."""

    def __init__(self, reason: str, source: SourceLine | None = None) -> None:
        super().__init__(reason if source is None else f"{source}: {reason}")


class Script:
    """The body of `entry(args, kwargs)`: first guards, which only look, and then statements."""

    def __init__(self) -> None:
        self.guards: list[str] = []
        self.statements: list[str] = []
        self.constants: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._numbers = itertools.count()

    def constant(self, value: Any) -> str:
        if id(value) not in self._names:
            self._names[id(value)] = name = f"c{len(self.constants)}"
            self.constants[name] = value
        return self._names[id(value)]

    def variable(self) -> str:
        return f"v{next(self._numbers)}"

    def look_up(self, expression: str) -> str:
        if expression.isidentifier():
            return expression
        self.guards.append(f"{(name := self.variable())} = {expression}")
        return name

    def require(self, condition: str) -> None:
        self.guards.append(f"if not ({condition}): return MISS")

    def compute(self, expression: str) -> str:
        self.statements.append(f"{(name := self.variable())} = {expression}")
        return name

    def call(self, function: Callable[..., Any], *arguments: object) -> str:
        return f"{self.constant(function)}({', '.join(map(str, arguments))})"

    @property
    def source(self) -> str:
        guards = [f"        {line}" for line in self.guards]
        statements = [f"    {line}" for line in self.statements]
        # Something that has gone, or has another length, is a miss like any other.
        handler = ["    except (LookupError, AttributeError, ValueError):", "        return MISS"]
        return "\n".join(["def entry(args, kwargs):", "    try:", *guards, *handler, *statements])

    def function(self) -> Callable[[Any, Any], Any]:
        namespace = {**self.constants, "MISS": MISS, "__name__": __name__}
        exec(compile(self.source, "<stridewise entry>", "exec"), namespace)
        entry: Callable[[Any, Any], Any] = namespace.pop("entry")
        return entry


def listed(names: Any) -> str:
    """Items for a tuple or a list display, right for any number of them."""
    return "".join(f"{name}, " for name in names)
