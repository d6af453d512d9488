"""Making what an entry needs at each size: specs, launches, checks and templates of the tape."""

from __future__ import annotations

import copy
import dataclasses
import enum
import functools
from collections.abc import Callable, Hashable, Iterable
from types import FunctionType
from typing import Any

from stridewise.capture.compile.graphs import ResizableGraph
from stridewise.capture.compile.traces import CompiledTrace
from stridewise.capture.direct import natives
from stridewise.capture.direct.script import Script
from stridewise.capture.dynamic.program import NeedsConstants
from stridewise.capture.dynamic.symints import SymFloat, SymNumber
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.core.spec import Size, Spec, make_spec
from stridewise.ir.fitting import add_resized
from stridewise.ir.graph import Graph, Node

MOST_SIZES = 256  # For each entry. The least recently used are made again.

_CONSTANTS = (enum.Enum, type, FunctionType, Primitive)


class Resize:
    """Copies a value, with a plain number for each symbolic one. What it does not know refuses."""

    def __init__(self, value_of: Callable[[SymNumber], Any]) -> None:
        self._value_of = value_of
        self._specs: dict[Spec, Spec] = {}

    def __call__(self, value: Any) -> Any:
        kind = type(value)
        if kind in natives.VALUES and kind is not Size:
            return value
        if issubclass(kind, SymNumber):
            return self._value_of(value)
        if kind is Spec:
            if value not in self._specs:
                shape, strides = self(value.shape), self(value.strides)
                self._specs[value] = make_spec(shape, value.dtype, value.device, strides)
            return self._specs[value]
        if kind in (tuple, list, Size):
            return kind(map(self, value))
        if kind is dict:
            return dict(zip(value, map(self, value.values())))
        return value if issubclass(kind, _CONSTANTS) else resized(value, self)

    def later(self, value: Any) -> Callable[[], Any]:
        """For what is large, and seldom needed."""
        return functools.cache(functools.partial(self, value))

    def fields(self, value: Any, names: Iterable[str]) -> Any:
        twin = copy.copy(value)
        for name in names:
            object.__setattr__(twin, name, self(getattr(value, name)))
        return twin


class Rehearsal(Resize):
    """Finds the symbolic numbers in a value, and gives it at the sizes that were watched."""

    def __init__(self) -> None:
        self.found = found = dict[int, SymNumber]()
        super().__init__(lambda number: found.setdefault(id(number), number).value)

    def later(self, value: Any) -> Callable[[], Any]:
        sample = self(value)
        return lambda: sample


@functools.singledispatch
def resized(value: Any, resize: Resize) -> Any:
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)._make(map(resize, value))  # type: ignore[attr-defined]
    if dataclasses.is_dataclass(value):
        return resize.fields(value, [field.name for field in dataclasses.fields(value)])
    raise NeedsConstants(f"an operation has a {type(value).__name__}, which cannot be resized")


@resized.register
def _resized_graph(graph: Graph, resize: Resize) -> Graph:
    return resized_with_nodes(graph, resize)[0]


def resized_with_nodes(graph: Graph, resize: Resize) -> tuple[Graph, dict[Node, Node]]:
    new = Graph()
    copies = {x: new.input(resize(x.shape), x.dtype, x.order) for x in graph.inputs}
    for node in graph.nodes:
        if node not in copies:
            new.source, inputs = node.source, [copies[each] for each in node.inputs]
            attrs = {} if node.op == "iota" else node.attrs
            attrs = resize({k: v for k, v in attrs.items() if k not in ("map", "viewed")})
            new._known.clear()  # Nodes that happen to be equal at these sizes stay apart.
            shape = resize(node.shape)
            copies[node] = add_resized(new, node.op, inputs, shape, node.dtype, node.order, attrs)
    new.end_like(graph, copies)
    return new, copies


@resized.register
def _resized_launch(graph: ResizableGraph, resize: Resize) -> Any:
    return graph.launch(resize)


@resized.register
def _resized_trace(trace: CompiledTrace, resize: Resize) -> Any:
    """As much as leaving a recipe needs."""
    return resize.fields(trace, ("method", "kept"))


class Resizer:
    """Gives an entry the values that depend on its symbols, and remembers them for each size."""

    def __init__(
        self,
        script: Script,
        has_changing_floats: bool,
        late_in: Callable[..., frozenset[str]] = lambda *texts: frozenset(),
    ) -> None:
        self._script, self._expressions = script, dict[int, tuple[str, Any]]()
        self._by_size = _Table(script.variable(), MOST_SIZES)
        # Such floats seldom come again.
        self._by_float = _Table(script.variable(), 2) if has_changing_floats else self._by_size
        # Sizes that values decide change each by itself, so each has a table of its own.
        self._late_in, self._by_late_sizes = late_in, dict[frozenset[str], _Table]()

    def __call__(self, value: Any, key: Hashable = None) -> str:
        """An expression for a value at the sizes of a later call."""
        if isinstance(value, SymNumber):
            return value.text
        if type(value) in natives.NUMBERS:
            return self._script.constant(value)
        if id(value) not in self._expressions:
            rehearsal = Rehearsal()
            sample, found = rehearsal(value), rehearsal.found
            table = self._by_float if SymFloat in map(type, found.values()) else self._by_size
            if late := self._late_in(*[each.text for each in found.values()]):
                if late not in self._by_late_sizes:
                    self._by_late_sizes[late] = _Table(self._script.variable(), MOST_SIZES)
                table = self._by_late_sizes[late]
            text = table.add(value, found, key) if found else self._script.constant(sample, key)
            self._expressions[id(value)] = text, value
        return self._expressions[id(value)][0]

    def guards(self) -> list[str]:
        tables = dict.fromkeys((self._by_size, self._by_float, *self._by_late_sizes.values()))
        return [each.look_up(self._script) for each in tables if each.values]


class _Table:
    def __init__(self, name: str, capacity: int) -> None:
        self._name, self._capacity = name, capacity
        self.values: list[Any] = []
        self._keys: list[Any] = []  # Equal for calls that are alike but for their sizes.
        self._numbers: dict[int, SymNumber] = {}

    def add(self, value: Any, numbers: dict[int, SymNumber], key: Hashable) -> str:
        self.values.append(value)
        self._numbers |= numbers
        self._keys.append(key if type(value) is ResizableGraph else type(value))
        return f"{self._name}[{len(self.values) - 1}]"

    def look_up(self, script: Script) -> str:
        values, identities = self.values, list(self._numbers)

        @functools.lru_cache(self._capacity)
        def at_sizes(*numbers: Any) -> Any:
            given = dict(zip(identities, numbers))
            return Resize(lambda number: given[id(number)])(values)

        texts = [each.text for each in self._numbers.values()]
        # 0.0 and -0.0 would be one key.
        texts += [f"repr({x.text})" for x in self._numbers.values() if type(x) is SymFloat]
        function = script.constant(at_sizes, (self._name, *self._keys))
        return f"{self._name} = {function}({', '.join(texts)})"
