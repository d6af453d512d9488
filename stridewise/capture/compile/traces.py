"""A trace as something that runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from stridewise.capture.compile.frozen import FrozenWeights, mixed_with_changes
from stridewise.capture.compile.graphs import CompiledGraph
from stridewise.capture.compile.rolling.translation import add_rolled
from stridewise.capture.compile.translate import Window, add_each, spec_of, translate
from stridewise.capture.replay.rematerialization import Method, Recipe
from stridewise.capture.replay.snapshots import snapshot
from stridewise.capture.replay.steps import Version
from stridewise.capture.replay.tracer import Input
from stridewise.eager.core.devices import CPU, META, Device
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.storage import Storage
from stridewise.eager.core.tensor import own, wrap
from stridewise.eager.runtime.backends import backend_of
from stridewise.eager.runtime.cgroups import memory_limit
from stridewise.eager.runtime.memory import Array, fits
from stridewise.ir.graph import Graph, Node, is_same_number, number_key
from stridewise.ir.symbolic import hint
from stridewise.passes.freezing.rewrite import freeze
from stridewise.passes.graph import partition

MOST_FROZEN = 0.25  # Of the memory that the process may use, for one graph's prepared weights.


class Demand(NamedTuple):
    """What is wanted of a trace: its live-outs."""

    outputs: tuple[Version, ...]
    writes: tuple[Version, ...] = ()  # The last versions of inputs.
    saved: tuple[Version, ...] = ()  # Held only by the tape, so they need not be stored.


class Freezing(NamedTuple):
    # The inputs that are expected to stay as they are, each with the bytes of its storage.
    weights: frozenset[tuple[int, int]] = frozenset()
    uses_winograd: bool = False
    most_for_now: float = math.inf  # In bytes. With more to prepare, that is put off.
    narrow: frozenset[int] = frozenset()  # Those that seem to hold only bfloat16 numbers.

    def covers(self, window: Window) -> bool:
        """Only a whole weight counts. A slice may move or grow, and each would need a copy."""
        return (window.number, hint(window.spec.span) * window.spec.dtype.itemsize) in self.weights

    def without(self, numbers: Collection[int]) -> Freezing:
        return self._replace(weights=frozenset(x for x in self.weights if x[0] not in numbers))


NO_FREEZING = Freezing()


class CompiledTrace:
    """Meets a demand. A Python number is built in until it is seen to change."""

    def __init__(
        self,
        compiler: Callable[[Graph, Device], CompiledGraph],
        demand: Demand,
        numbers: Sequence[Any],
        varying: frozenset[int],
        shared: dict[Any, Any],
        choose_kept: Callable[..., list[Node]] = partition.choose_kept,
        freezing: Freezing = NO_FREEZING,
        rolls: bool = False,
    ) -> None:
        """`shared` has one copy of each part that the function's other traces may have too."""
        self.varying: frozenset[int] = shared.setdefault(varying, varying)
        self.device = next(version.spec.device for versions in demand for version in versions)
        self.rolls, outputs = rolls, demand.outputs + demand.saved
        add = add_rolled if rolls and self.device is CPU else add_each
        graph, windows, variables, constants = translate(
            outputs, demand.writes, numbers, varying, add
        )
        self.windows: list[Window] = [shared.setdefault(each, each) for each in windows]
        self.variables: list[int] = [shared.setdefault(at, at) for at in variables]
        self.constants: list[tuple[int, Any]] = [
            shared.setdefault((at, number_key(numbers[at])), (at, numbers[at])) for at in constants
        ]
        # Results go to the outputs' and then the saved storages, at these places among them.
        self.stored = list(range(len(demand.outputs)))
        self.recomputed: list[int] = []
        self.method: Method | None = None
        self.saved_bytes = self.kept_bytes = 0
        self.kept: list[tuple[int, Spec]] = []  # By their place among the inputs and results.
        if demand.saved:
            self._split_off_recipe(graph, demand, choose_kept)
        self.freezing = freezing
        self.frozen: FrozenWeights | None = None
        self.is_put_off = False
        graph = self._freeze(graph, shared) if self.device is CPU else graph
        self.compiled = compiler(graph, self.device)

    def _freeze(self, graph: Graph, shared: dict[Any, Any]) -> Graph:
        numbers = {node: window.number for node, window in zip(graph.inputs, self.windows)}

        def seems_narrow(weight: Node) -> bool:
            return numbers[weight] in self.freezing.narrow

        while weights := [x for x, y in zip(graph.inputs, self.windows) if self.freezing.covers(y)]:
            result, preparations = freeze(graph, weights, self.freezing.uses_winograd, seems_narrow)
            nbytes = sum(map(partition.nbytes, result.inputs[len(graph.inputs) :]))
            if not preparations or nbytes > memory_limit() * MOST_FROZEN:
                break
            if nbytes > self.freezing.most_for_now:
                self.freezing, self.is_put_off = NO_FREEZING, True
                break
            frozen = FrozenWeights(preparations)
            frozen = shared.get(frozen.key, frozen)  # With what other traces have learnt.
            unsuitable = frozen.wasted_positions or mixed_with_changes(preparations, shared)
            if not unsuitable:
                self.frozen = shared[frozen.key] = frozen
                return result
            self.freezing = self.freezing.without({self.windows[at].number for at in unsuitable})
        return graph

    @property
    def frozen_windows(self) -> list[Window]:
        return [self.windows[at] for at in self.frozen.positions] if self.frozen else []

    @property
    def plain_launch(self) -> Callable[[list[Array]], list[Array]] | None:
        """What runs it on the `arguments` alone, if it never goes stale and calls no Python."""
        runner, is_frozen = self.compiled.runner, self.frozen or self.is_put_off
        return None if runner is None or is_frozen or self.compiled.executable.called else runner

    def prepared(self, inputs: Sequence[Input], arguments: list[Array]) -> list[Array]:
        """What the graph takes after the `arguments`."""
        return [] if self.frozen is None else self.frozen(*self._frozen_places(inputs), arguments)

    def admits(self, inputs: Iterable[Input], numbers: Sequence[Any]) -> bool:
        """Whether the weights suit it. If so, it must be the next to run on this thread."""
        if self.frozen is None or not self.frozen.narrows:
            return True
        inputs = list(inputs)
        return self.frozen.reserve(*self._frozen_places(inputs), self.arguments(inputs, numbers))

    def _frozen_places(self, inputs: Sequence[Input]) -> tuple[list[Storage], list[int]]:
        given = [(inputs[window.number], window.start) for window in self.frozen_windows]
        return [each.storage for each, _ in given], [each.offset + start for each, start in given]

    def _split_off_recipe(self, graph: Graph, demand: Demand, choose_kept: Any) -> None:
        versions, nodes = demand.outputs + demand.saved, [node for node, _ in graph.outputs]
        visible, saved = nodes[: len(demand.outputs)], nodes[len(demand.outputs) :]
        in_memory = {*graph.inputs, *visible} - graph.writes.keys()
        kept = choose_kept(graph, saved, in_memory)
        unclaimed = set(kept) - in_memory
        self.saved_bytes = sum(map(partition.nbytes, saved))
        self.kept_bytes = sum(map(partition.nbytes, unclaimed))
        for at, node in enumerate(saved, len(visible)):
            (self.stored if node in unclaimed else self.recomputed).append(at)
            unclaimed.discard(node)
        if self.recomputed:
            recipe = partition.recipe(graph, kept, [nodes[at] for at in self.recomputed])
            self.method = Method(recipe, tuple([versions[at].spec for at in self.recomputed]))
        results: list[Node] = [nodes[at] for at in self.stored]
        results += [each for each in kept if each in unclaimed]
        graph.outputs = [(node, node.order) for node in results]
        places = {node: at for at, node in enumerate(graph.inputs + results)}
        devices = [each.spec.device for each in self.windows] + [CPU] * len(self.variables)
        devices += [self.device] * len(results)
        self.kept = [(places[node], spec_of(node).on(devices[places[node]])) for node in kept]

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
            elif not given.offset + start and fits(given.storage.memory, spec):
                arrays.append(given.storage.memory)
            elif spec.device is META:
                arrays.append(None)
            else:
                view = backend_of(spec.device).view
                arrays.append(view(given.storage.bytes(), spec, given.offset + start))
        for at in self.variables:
            arrays.append(np.array(numbers[at]))
        return arrays

    def leave_recipe(
        self,
        places: Sequence[tuple[Storage, int]],
        arrays: Sequence[Array],
        storages: Sequence[Storage],
        new_recorder: Callable[[], AbstractContextManager[object]],
    ) -> Recipe:
        """Make the saved storages that a call did not compute pending over what it kept.

        `places` has the storage and offset of each of `kept_windows`, and `arrays` the call's
        arguments followed by its results.
        """
        assert self.method is not None
        first_result, kept, windows = len(self.windows) + len(self.variables), [], iter(places)
        for at, spec in self.kept:
            if at < len(self.windows):
                storage, offset = next(windows)
                is_shared = storage.sharing is not None and storage.sharing.is_live()
                tensor = wrap(storage, spec, offset)
                kept.append(snapshot(tensor) if is_shared else tensor)
            elif 0 <= at - first_result < len(self.stored):
                kept.append(wrap(storages[self.stored[at - first_result]], spec))
            else:
                kept.append(own(arrays[at], spec))
        return Recipe(self.method, kept, [storages[at] for at in self.recomputed], new_recorder)

    def count_arrays(self) -> int:
        """No fewer than a call's arguments and results."""
        return max([at + 1 for at, _ in self.kept], default=0)

    def kept_windows(self, inputs: Sequence[Input]) -> list[tuple[Storage, int]]:
        windows = [self.windows[at] for at, _ in self.kept if at < len(self.windows)]
        return [(inputs[w.number].storage, inputs[w.number].offset + w.start) for w in windows]
