"""Generated Python. It holds none of the user's text: values go in as named constants."""

from __future__ import annotations

import copy
import itertools
import re
from collections.abc import Callable, Hashable
from typing import Any

from stridewise.capture.direct import natives
from stridewise.eager.capturing.source import SourceLine

Entry = Callable[[Any, Any], Any]

MOST_ENTRIES = 8
MOST_PREDICTIONS = 8

MISS = object()  # What an entry returns when the call is not one of its own.

# Something that has gone or has another length, or a number that cannot be computed with, is a
# miss like any other.
_MISSES = "(LookupError, AttributeError, ValueError, ArithmeticError, TypeError)"
_HEADING = "def entry(args, kwargs):"
_NAME = re.compile(r"\b[cv]\d+\b")
_ASSIGNMENT = re.compile(r"v\d+ = ")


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
        self.lock: Any = None  # If there is one, it is held from the first guard to the end.
        self.passing: list[str] = []  # Variables that hold memory which later graphs could use.
        self.modules: set[str] = set()  # The variables that hold one.
        self.written: set[str] = set()  # And those whose objects the statements change.
        self._names: dict[Hashable, str] = {}
        self._conditions: set[str] = set()
        self._numbers = itertools.count()
        self._origins: dict[str, Any] = {}  # Of each name: an expression, or a constant's key.
        self._paths: dict[str, int] = {}
        self.reason_for_constants: str | None = None  # Why it serves only some sizes.
        self.resizer: Callable[[Any, Hashable], str] | None = None  # If it has symbols.

    def with_guards(self, guards: list[str]) -> Script:
        other = copy.copy(self)
        other.guards, other.constants, other._names = guards, {**self.constants}, {**self._names}
        return other

    def constant(self, value: Any, key: Hashable = None) -> str:
        """`key` says what matters of a value that each call makes anew."""
        key = natives.key_of(value) if key is None else key
        if key not in self._names:
            self._names[key] = name = f"c{len(self.constants)}"
            self.constants[name], self._paths[name] = value, hash(key)
        return self._names[key]

    def sized(self, value: Any, key: Hashable = None) -> str:
        """A constant, unless it follows the script's symbols."""
        if type(value) is int:
            return str(value)
        return (self.resizer or self.constant)(value, key)

    def variable(self, origin: str = "") -> str:
        self._origins[name := f"v{next(self._numbers)}"] = origin
        return name

    def path_of(self, expression: str) -> int:
        """The same in any script that finds a value in the same way."""
        for name in _NAME.findall(expression):
            if name not in self._paths:
                self._paths[name] = self.path_of(self._origins.get(name, ""))
        return hash(_NAME.sub(lambda name: str(self._paths[name[0]]), expression))

    def look_up(self, expression: str) -> str:
        if expression.isidentifier():
            return expression
        self.guards.append(f"{(name := self.variable(expression))} = {expression}")
        return name

    def require(self, condition: str) -> None:
        if condition not in self._conditions:
            self._conditions.add(condition)
            self.guards.append(self.miss_unless(condition))

    def miss_unless(self, condition: str) -> str:
        return f"if not ({condition}): return MISS"

    def equality(self, name: str, value: Any) -> str:
        """The condition that a scalar is the same as this one."""
        kind, old = type(value), self.constant(value)
        if kind in (int, str, bytes) or (kind is float and value and value == value):
            return f"type({name}) is {kind.__name__} and {name} == {old}"
        return f"{name} is {old} or {self.call(natives.is_same, name, old)}"

    def speculate(self) -> None:
        """Make the statements so far a part of the guards. Nothing that they do may show."""
        self.guards += self.statements
        self.statements = []

    def compute(self, expression: str) -> str:
        self.statements.append(f"{(name := self.variable())} = {expression}")
        return name

    def call(self, function: Callable[..., Any], *arguments: object) -> str:
        return f"{self.constant(function)}({', '.join(map(str, arguments))})"

    @property
    def source(self) -> str:
        handler = [f"except {_MISSES}:", "    return MISS"]
        lines, count = self._letting_go(self.guards + self.statements), len(self.guards)
        body = ["try:", *_indented(lines[:count] or ["pass"]), *handler, *lines[count:]]
        if self.lock is not None:
            body = [f"with {self.constant(self.lock)}:", *_indented(body)]
        return "\n".join([_HEADING, *_indented(body)])

    def _letting_go(self, lines: list[str]) -> list[str]:
        """Each of the `passing` variables is deleted by the first plain line that is past it."""
        if not self.passing:
            return lines
        last = {name: at for at, line in enumerate(lines) for name in _NAME.findall(line)}
        dead: dict[int, list[str]] = {}
        for name in filter(last.__contains__, self.passing):
            dead.setdefault(last[name] + 1, []).append(name)
        result, waiting = [], list[str]()
        for at, line in enumerate(lines):
            waiting += dead.get(at, ())
            if waiting and _ASSIGNMENT.match(line):
                line, waiting = f"del {', '.join(waiting)}; {line}", []
            result.append(line)
        return result

    def bare_function(self) -> Entry:
        """For an entry to call among its guards. Without a handler, it compiles twice as fast."""
        return self.function("\n    ".join([_HEADING, *self.guards, *self.statements]))

    def fingerprint(self) -> Hashable:
        """Equal for scripts that do just the same, so long as the first's constants live."""
        return self.source, tuple(self._names)

    def function(self, source: str | None = None) -> Entry:
        code = compile(source or self.source, "<stridewise entry>", "exec")
        namespace = {**self.constants, "MISS": MISS, "__name__": __name__}
        exec(code, namespace)
        entry: Entry = namespace.pop("entry")
        return entry


class Entries:
    """The entries in use, newest first. A script becomes one only when two calls have written it.

    So each entry has predicted a replayed call exactly: its graph, where every input and number
    came from, its effects and its results.
    """

    __slots__ = ("in_use", "_predictions")

    def __init__(self) -> None:
        self.in_use: tuple[Entry, ...] = ()  # Replaced whole, since other threads may be in it.
        self._predictions: dict[Hashable, object] = {}  # With the constants that they name.

    def offer(self, script: Script, finish: Callable[[Script], Script] = lambda same: same) -> bool:
        """Returns whether it is now in use."""
        fingerprint = script.fingerprint()
        if self._predictions.pop(fingerprint, None) is None:
            latest = [*self._predictions.items(), (fingerprint, script.constants)]
            self._predictions = dict(latest[-MOST_PREDICTIONS:])
            return False
        self.in_use = (finish(script).function(), *self.in_use)[:MOST_ENTRIES]
        return True


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def listed(names: Any) -> str:
    """Items for a tuple or a list display, right for any number of them."""
    return "".join(f"{name}, " for name in names)
