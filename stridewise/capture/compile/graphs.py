"""From a graph to something that runs, compiling as seldom as possible."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import cachetools

from stridewise.capture.compile import sizes
from stridewise.capture.compile.variants import Variant, eager_kernels
from stridewise.capture.compile.verification import Witness, run_verified
from stridewise.capture.events import Log
from stridewise.codegen.cpu import jit
from stridewise.codegen.generator import generator_for
from stridewise.codegen.launch import Binding, Callees, Resumable
from stridewise.eager.core.devices import CPU, META, Device
from stridewise.eager.runtime import profiling
from stridewise.eager.runtime.backends import backend_of
from stridewise.eager.runtime.memory import Array, flat_bytes
from stridewise.ir.graph import Graph
from stridewise.ir.interpreter import concrete_spec

MOST_STRUCTURES = 256
MOST_VARIANTS = 16  # For each structure.


Variants = collections.deque[tuple[Graph, Variant]]  # Each with the graph that it was made for.


class CompiledGraph:
    """A concrete graph, and the code that runs it. With no code, it is interpreted."""

    def __init__(
        self,
        graph: Graph,
        device: Device = CPU,
        variant: Variant | None = None,
        binding: Binding | None = None,
        verify: bool = False,
    ) -> None:
        self.graph, self.device, self.variant, self.binding = graph, device, variant, binding
        self.generator = generator_for(device)
        self.executable: Any = variant.executable if variant else None
        self._kernels = dict(zip(variant.kernels, eager_kernels(graph))) if variant else {}
        self.runner: Resumable | None = None
        if variant and self.executable and not verify and device is not META:
            try:
                self.runner = self._launch()
            except Exception as error:  # A GPU's kernels are compiled once the sizes are known.
                variant.fail(error)
                self.executable = None

    def __call__(self, inputs: list[Array], done: list[Any] | None = None) -> list[Array]:
        """Called again with the same `done`, an interrupted run goes on where it stopped."""
        done = [] if done is None else done
        if self.runner is None:
            return self._on_copies(inputs, done)
        if profiling.is_active():
            return self._launch(one_by_one=True).profiled(inputs, done)
        return self.runner.resume(inputs, done)

    def drop_graph(self) -> None:
        """Let the template stand for the graph, which is most of what one more shape would cost."""
        if self.runner and self.variant:  # Otherwise the interpreter or the verifier reads it.
            self.graph = self.variant.template.graph
            called = self.executable.called
            self._kernels = {key: own for key, own in self._kernels.items() if key in called}

    def _launch(self, one_by_one: bool = False, stand_ins: Callees | None = None) -> Resumable:
        """The code at this graph's sizes. `stand_ins` are called in place of its eager kernels."""
        assert self.binding
        callee = stand_ins.__getitem__ if stand_ins else self.generator.callee
        callees = {key: callee(own) for key, own in self._kernels.items()}
        return self.generator.launch(self.executable, self.binding, callees, one_by_one)

    def _on_copies(self, inputs: list[Array], done: list[Any]) -> list[Array]:
        """Interpret or verify the graph. No input changes before that has succeeded."""
        if self.device is META:
            return [None] * len(self.graph.outputs)  # Meta tensors have no memory.
        graph, backend = self.graph, backend_of(self.device)
        written = {at: node for at, node in enumerate(graph.inputs) if node in graph.writes}
        with backend.selected():
            if not done:
                copies = list(inputs)
                for at, node in written.items():
                    spec = concrete_spec(node.shape, node.dtype, node.strides, {})
                    copies[at] = backend.view(flat_bytes(inputs[at]).copy(), spec, 0)
                done.append((copies, self._evaluate(copies)))
            copies, outputs = done[0]
            for at in written:
                flat_bytes(inputs[at])[...] = flat_bytes(copies[at])
        return list(outputs)

    def _evaluate(self, inputs: list[Array]) -> list[Array]:
        if self.executable is None:
            return self.generator.interpret(self.graph, inputs)
        witnesses = {own: Witness(self.generator.callee(own)) for own in self._kernels.values()}
        launch = self._launch(one_by_one=True, stand_ins=witnesses)
        return run_verified(self.graph, launch, witnesses, inputs)


class ResizableGraph:
    """A graph with symbolic sizes, for whose every value one variant's code is right."""

    def __init__(self, graph: Graph, device: Device, variant: Variant, match: sizes.Match) -> None:
        self.device, self.variant, self.match = device, variant, match
        called = variant.executable.called
        pairs = zip(variant.kernels, eager_kernels(graph))
        self._kernels = {key: own for key, own in pairs if key in called}

    def launch(self, resize: Callable[[Any], Any]) -> Resumable:
        generator = generator_for(self.device)
        callees = {key: generator.callee(resize(own)) for key, own in self._kernels.items()}
        binding = resize(self.match).binding()
        return generator.launch(self.variant.executable, binding, callees, False)


class Compiler:
    """Compiles the graphs of one function. The options mean what they do in `compile`."""

    def __init__(self, dynamic: bool | None, verify: bool = False, log: Log | None = None) -> None:
        self.dynamic, self.verify, self.log = dynamic, verify, log or Log()
        self.compilations = 0
        self._seen = cachetools.LRUCache[object, Variants](MOST_STRUCTURES)  # By structure.

    def __call__(self, graph: Graph, device: Device = CPU) -> CompiledGraph:
        with jit.LOCK:
            structure = device.type, sizes.structure(graph)
            seen = self._seen.setdefault(structure, collections.deque(maxlen=MOST_VARIANTS))
            for _, variant in seen:
                if binding := variant.template.bind(graph):
                    compiled = CompiledGraph(graph, device, variant, binding, self.verify)
                    if binding.sizes or binding.constants:
                        compiled.drop_graph()
                    return compiled
            earlier, before = [each for each, _ in seen], jit.Library.compiled
            samples = [graph] if self.dynamic is False else [*earlier, graph]
            with profiling.span("compiling"):
                template = sizes.Template(samples, bool(self.dynamic))
                variant = Variant(template, generator_for(device), self.verify)
            seen.append((graph, variant))
            compiled = CompiledGraph(graph, device, variant, template.bind(graph), self.verify)
            self.compilations += 1
            self.log.graphs_compiled += 1
            self.log.kernels_compiled += jit.Library.compiled - before
            return compiled

    def resizable(
        self, graph: Graph, device: Device, sample: CompiledGraph
    ) -> ResizableGraph | None:
        """The code of a sample, for a graph that has symbolic numbers where that has plain ones."""
        variant = sample.variant
        with jit.LOCK:
            seen = [each for _, each in self._seen.get((device.type, sizes.structure(graph)), ())]
        if sample.runner is None or variant is None or variant not in seen:
            return None
        match = variant.template.match(graph)
        return match and ResizableGraph(graph, device, variant, match)

    def graphs(self) -> list[Graph]:
        """Those that were compiled, and are still remembered."""
        return [graph for seen in self._seen.values() for graph, _ in seen]
