"""A trace as something that runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stridewise.capture.graphs import Compiler
from stridewise.capture.recipes import Method
from stridewise.capture.steps import Version
from stridewise.capture.tracer import Input
from stridewise.capture.translate import spec_of, translate
from stridewise.eager.backends import HOST
from stridewise.eager.memory import Array
from stridewise.eager.spec import Spec
from stridewise.eager.storage import Storage
from stridewise.eager.tensor import Tensor, wrap
from stridewise.ir.graph import Graph, Node
from stridewise.passes import partition


class Demand(NamedTuple):
    """What is wanted of a trace."""

    outputs: tuple[Version, ...]
    writes: tuple[Version, ...] = ()  # The last versions of inputs.
    saved: tuple[Version, ...] = ()  # Held only by the tape, so they need not be stored.


class CompiledTrace:
    """Meets a demand. A Python number is built in until it is seen to change."""

    def __init__(
        self, compiler: Compiler, demand: Demand, numbers: Sequence[Any], varying: frozenset[int]
    ) -> None:
        self.varying = varying
        translation = translate(demand.outputs + demand.saved, demand.writes, numbers, varying)
        graph, self.windows, self.variables, constants = translation
        self.constants = [(at, numbers[at]) for at in constants]
        # Results go to the outputs' and then the saved storages, at these places among them.
        self.stored = list(range(len(demand.outputs)))
        self.recomputed: list[int] = []
        self.method: Method | None = None
        self.saved_bytes = self.kept_bytes = 0
        self._kept: list[tuple[int, Spec]] = []  # By their place among the inputs and results.
        if demand.saved:
            self._split_off_recipe(graph, demand)
        self.compiled = compiler(graph)

    def _split_off_recipe(self, graph: Graph, demand: Demand) -> None:
        versions, nodes = demand.outputs + demand.saved, [node for node, _ in graph.outputs]
        visible, saved = nodes[: len(demand.outputs)], nodes[len(demand.outputs) :]
        in_memory = {*graph.inputs, *visible} - graph.writes.keys()
        kept = partition.choose_kept(graph, saved, in_memory)
        unclaimed = set(kept) - in_memory
        self.saved_bytes, self.kept_bytes = (
            sum(map(partition.nbytes, x)) for x in (saved, unclaimed)
        )
        for at, node in enumerate(saved, len(visible)):
            (self.stored if node in unclaimed else self.recomputed).append(at)
            unclaimed.discard(node)
        if self.recomputed:
            recipe = partition.recipe(graph, kept, [nodes[at] for at in self.recomputed])
            self.method = Method(recipe, tuple([versions[at].spec for at in self.recomputed]))
        results: list[Node] = [nodes[at] for at in self.stored] + [
            each for each in kept if each in unclaimed
        ]
        graph.outputs = [(node, node.order) for node in results]
        places = {node: at for at, node in enumerate(graph.inputs + results)}
        self._kept = [(places[node], spec_of(node)) for node in kept]

    def changed(self, numbers: Sequence[Any]) -> list[int]:
        """The positions of the numbers that are no longer what was built in."""
        return [
            at
            for at, old in self.constants
            if numbers[at] is not old and not is_same_number(numbers[at], old)
        ]

    def arguments(self, inputs: Sequence[Input], numbers: Sequence[Any]) -> list[Array]:
        arrays = []
        for number, spec, start, is_first_seen in self.windows:
            given = inputs[number]
            if is_first_seen and given.array is not None:
                arrays.append(given.array)
            else:
                arrays.append(HOST.view(given.storage.bytes(), spec, given.offset + start))
        return arrays + [np.array(numbers[at]) for at in self.variables]

    def kept(
        self, inputs: Sequence[Input], arrays: Sequence[Array], stored: Sequence[Storage]
    ) -> list[Tensor]:
        """What the recipe needs, given the call's arguments followed by its results."""
        first_result, tensors = len(self.windows) + len(self.variables), []
        for at, spec in self._kept:
            if at < len(self.windows):
                given = inputs[self.windows[at].number]
                tensors.append(wrap(given.storage, spec, given.offset + self.windows[at].start))
            elif 0 <= at - first_result < len(stored):
                tensors.append(wrap(stored[at - first_result], spec))
            else:
                tensors.append(wrap(Storage(arrays[at], arrays[at].nbytes, spec.device), spec))
        return tensors


def is_same_number(a: Any, b: Any) -> bool:
    """Equality, except that zeros of different signs differ and NaN is itself."""
    if a == b:
        return bool(a) or math.copysign(1, a) == math.copysign(1, b)
    return bool(a != a and b != b)
