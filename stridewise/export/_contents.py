"""What an exported program consists of. It mirrors the stored format, field by field."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

from stridewise.eager.capturing.source import SourceLine
from stridewise.eager.core.dtypes import DType
from stridewise.eager.core.tensor import Tensor
from stridewise.export._sizes import Point, Region
from stridewise.export._trees import Tree
from stridewise.ir import index_maps, symbolic
from stridewise.ir.index_maps import Order, Shape
from stridewise.ir.symbolic import Index

ERRORS = {each.__name__: each for each in (IndexError, RuntimeError, ValueError)}


class Operation(NamedTuple):
    """One line of a graph, in the terms of `_vocabulary`. It names its inputs by their places."""

    op: str
    inputs: tuple[int, ...]
    shape: Shape
    dtype: DType
    order: Order
    attrs: dict[str, Any]
    source: SourceLine | None

    @property
    def is_weight(self) -> bool:
        return self.op == "weight"

    @property
    def is_given(self) -> bool:
        """Whether its memory comes from outside the graph."""
        return self.is_weight or self.op == "input"

    @property
    def key(self) -> Any:
        """An input's number, or a weight's name."""
        return self.attrs["name" if self.is_weight else "number"]

    @property
    def numel(self) -> Index:
        return symbolic.product(self.shape)

    @property
    def strides(self) -> tuple[Index, ...]:
        return index_maps.dense_strides(self.shape, self.order)


class Check(NamedTuple):
    """An error that depends on values, such as an index that is out of range."""

    failed: int  # The operation that says whether to raise it.
    culprit: int  # The operation whose value replaces the `{}` of the message.
    error: str
    message: str


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """The graph that serves one region of sizes."""

    region: Region
    operations: list[Operation]
    outputs: list[int]
    writes: list[tuple[int, int]]  # An input or a weight, and the value that it ends up with.
    checks: list[Check]

    def behind(self, places: Iterable[int]) -> list[int]:
        """These operations and all that they depend on, in order."""
        needed = set(places)
        for at in reversed(range(len(self.operations))):
            if at in needed:
                needed.update(self.operations[at].inputs)
        return sorted(needed)

    def written(self) -> list[Operation]:
        return [self.operations[target] for target, _ in self.writes]


class Input(NamedTuple):
    """A tensor among the arguments. Each size is a number, or `a * dimension + b`."""

    name: str
    shape: Shape
    dtype: DType


class Weight(NamedTuple):
    kind: str  # "parameter", "buffer", or "constant" for what no state dict holds.
    tensor: Tensor  # It may share memory with others. Only one that no graph takes may have gaps.
    aliases: tuple[str, ...] = ()  # Its other names, if it is tied.


@dataclasses.dataclass(frozen=True, eq=False)
class Contents:
    """The hints of the region's symbols are the example's sizes."""

    region: Region
    arguments: dict[str, Tree]
    inputs: list[Input]
    result: Tree
    weights: dict[str, Weight]
    cases: list[Case]

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: weight.tensor for name, weight in self.weights.items()}

    def case_at(self, point: Point) -> Case | None:
        covers = (c for c in self.cases if all(point[s] in c.region[s] for s in self.region))
        return next(covers, None)

    def written(self) -> set[Any]:
        """The keys of the inputs and weights that some case writes to."""
        return {each.key for case in self.cases for each in case.written()}
