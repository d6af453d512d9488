"""Reaching an operation's code at a new size without tracing it again.

Operations that differ only in sizes within one bucket have one *pattern*. Traced once more with
`SymInt`s, one of them gives guards on those sizes, and all that follows from them. This only
saves time: the code is what tracing would have led to.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from stridewise.capture.direct.script import MISS, Script, listed
from stridewise.capture.dynamic.resizing import Rehearsal, Resize
from stridewise.capture.dynamic.shadow import strides_like
from stridewise.capture.dynamic.symints import Assumptions
from stridewise.capture.operations.buckets import TINY, is_round, symbol_for
from stridewise.eager.core import dtypes
from stridewise.eager.core.spec import Size, Spec
from stridewise.eager.generated.table import Operation, Slot, map_arguments


class Pattern:
    """An operation, with its tensors' sizes taken out wherever they occur in its arguments."""

    def __init__(self, operation: Operation) -> None:
        self._operation, self._arguments = operation, (operation.args, operation.kwargs)
        specs: list[Spec] = []
        map_arguments(lambda leaf: specs.extend(_specs_in(leaf)), self._arguments)
        self.dimensions = {size for spec in specs for size in spec.shape}
        self._tokens: dict[int, Any] = {}
        self.key = operation.function, dtypes._default, self._keyed(self._arguments)
        self.sizes = list(self._tokens)

    def with_symbols(self, assumptions: Assumptions) -> Operation:
        symbols = {x: assumptions.size(f"args[{at}]", x) for at, x in enumerate(self.sizes)}

        def size(value: int) -> Any:
            return symbols.get(value, value)

        def replaced(leaf: Any) -> Any:
            if type(leaf) is Slot:
                return Slot(replaced(leaf.spec))
            if type(leaf) is Spec:
                return leaf.restrided(*_layout(leaf, size))
            if type(leaf) is Size:
                return Size(map(size, leaf))
            return size(leaf) if type(leaf) is int and leaf in self.dimensions else leaf

        args, kwargs = map_arguments(replaced, self._arguments)
        return dataclasses.replace(self._operation, args=args, kwargs=kwargs)

    def _keyed(self, value: Any) -> tuple[Any, ...]:
        kind = type(value)
        if kind is Slot:
            return kind, self._keyed(value.spec)
        if kind is Spec:
            return value.dtype, *map(tuple, _layout(value, self._token))
        if kind is Size:
            return kind, *map(self._token, value)
        if isinstance(value, (tuple, list, dict)):
            return kind, *map(self._keyed, value.items() if isinstance(value, dict) else value)
        if kind is int and value in self.dimensions:
            return kind, self._token(value)
        return kind, value.hex() if kind is float else value

    def _token(self, size: int) -> Any:
        if size <= TINY or is_round(size):
            return size
        if size not in self._tokens:
            self._tokens[size] = symbol_for(len(self._tokens), size).index
        return self._tokens[size]


def _specs_in(leaf: Any) -> list[Spec]:
    spec = leaf.spec if type(leaf) is Slot else leaf
    return [spec] if type(spec) is Spec else []


def _layout(spec: Spec, size: Callable[[int], Any]) -> tuple[list[Any], list[Any]]:
    shape = list(map(size, spec.shape))
    return shape, strides_like(spec, shape, lambda dim: size(spec.strides[dim]))


class Family:
    """A value with symbolic numbers, for the sizes that meet all that was assumed in making it."""

    def __init__(self, value: Any, assumptions: Assumptions) -> None:
        rehearsal, script = Rehearsal(), Script()
        self.sample = rehearsal(value)  # At the sizes that were traced.
        self._value, self._numbers = value, list(rehearsal.found)
        script.guards += [f"{name} = {source}" for name, source in assumptions.reads.items()]
        script.guards += assumptions.guards(script)
        script.statements.append(f"return ({listed(x.text for x in rehearsal.found.values())})")
        self._evaluate = script.function()

    def at(self, sizes: list[int]) -> Any:
        """`MISS` if the sizes are not among its own."""
        if (values := self._evaluate(sizes, None)) is MISS:
            return MISS
        given = dict(zip(self._numbers, values))
        return Resize(lambda number: given[id(number)])(self._value)
