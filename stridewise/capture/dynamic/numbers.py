"""Which of the sizes and numbers that a call finds become symbols, and which stay constants."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from stridewise.capture.direct import natives
from stridewise.capture.direct.places import Source
from stridewise.capture.direct.script import NotProved, Script
from stridewise.capture.direct.tensors import TensorGuards
from stridewise.capture.dynamic.history import History
from stridewise.capture.dynamic.program import Program
from stridewise.capture.dynamic.variables import FOLLOWED, Variables
from stridewise.eager.core.tensor import Tensor

MOST_VARIABLES = 256
GREATEST = 2**53


class Numbers:
    """The guard builder's part in symbols. Without `variables`, it only keeps the history."""

    def __init__(
        self,
        script: Script,
        tensors: TensorGuards,
        history: History,
        has_variables: bool,
        open_list: Callable[[Any], None],
    ) -> None:
        self._script, self._tensors, self._history = script, tensors, history
        self.variables = Variables(Program(tensors.known), open_list) if has_variables else None
        self._older: set[int] = set()  # The variables that the call has found, and not made.
        self.has_late_sizes = False  # Those that values decide are symbols too.

    @property
    def has_symbols(self) -> bool:
        has_sizes = any(known.varying for known in self._tensors.known.values())
        return bool(self._older) or has_sizes or self.has_late_sizes

    def note_late_sizes(self, sizes: tuple[int, ...]) -> None:
        self.has_late_sizes = self._history.sizes_vary(sizes) and self.variables is not None

    def is_variable(self, value: Any) -> bool:
        return self.variables is not None and id(value) in self.variables.program.variables

    def has_variables(self, value: Any) -> bool:
        """Whether it is one, or a tuple with one."""
        if self.variables is not None and issubclass(type(value), tuple):
            return any(map(self.has_variables, tuple.__iter__(value)))
        return self.is_variable(value)

    def is_same(self, a: Any, b: Any) -> bool:
        """Whether they will be the same in a later call too."""
        is_steady = a is b or not (self.has_variables(a) or self.has_variables(b))
        return is_steady and natives.is_same(a, b)

    def fix(self, values: Iterable[Any]) -> None:
        """Code that is not watched is about to depend on any numbers among these."""
        if self.variables is not None and not self.variables.is_accounted_for:
            self.variables.fix(values)

    def varying_in(self, name: str, tensor: Tensor) -> frozenset[int]:
        varying = self._history.varying_integers(self._script.path_of(name), tensor._spec)
        return varying if self.variables else frozenset()

    def varied(self, expression: str, value: Any) -> Any:
        """What to put in a place instead of its value: a variable, if that number changes."""
        if type(value) not in FOLLOWED or self.is_variable(value):
            return value
        varies = self._history.number_varies(self._script.path_of(expression), value)
        has_room = len(self._older) < MOST_VARIABLES and abs(value) < GREATEST
        if varies and has_room and self.variables is not None:
            self._older.add(id(value := self.variables.program.variable(value)))
        return value

    def vary_item(self, source: Source, key: Any, expression: str) -> None:
        """Do so in a dict or a list that the call has not read there yet."""
        table, original = source.value, source.original
        old = table.get(key) if type(table) is dict else table[key]
        if original is not None and not (type(table) is dict and original.get(key) is old):
            return
        # No other thread can run between the last test and the assignment.
        if (new := self.varied(expression, old)) is not old and table[key] is old:
            table[key] = new
            if original is not None:
                original[key] = new

    def bind(self, expression: str, variable: Any) -> None:
        """A later call may find any number of the same type by this expression."""
        if self.variables is None or id(variable) not in self._older:
            raise NotProved("it finds a size of its own in an object that it has not written to")
        script, program = self._script, self.variables.program
        own = program.variables[id(variable)]
        if own in program.inputs:
            return script.require(f"{expression} is {program.inputs[own][0]}")
        name, kind = script.look_up(expression), type(variable).__name__
        script.require(f"type({name}) is {kind} and abs({name}) < {GREATEST}")
        program.inputs[own] = name, program.originals[id(variable)][1]
