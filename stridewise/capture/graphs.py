"""From a graph to something that runs, compiling as seldom as possible."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

import cachetools

from stridewise.capture import sizes
from stridewise.capture.events import Log
from stridewise.capture.sizes import Binding, Template
from stridewise.codegen.cpu import jit
from stridewise.codegen.cpu.executable import Executable, Launch
from stridewise.eager import profiling
from stridewise.eager.devices import CPU, Device
from stridewise.eager.memory import Array
from stridewise.ir.graph import EagerKernel, Graph
from stridewise.ir.interpreter import interpret
from stridewise.ir.loops import Call, Kernel, Program
from stridewise.passes.pipeline import CPU_PASSES, Observer, optimise

MOST_STRUCTURES = 256
MOST_VARIANTS = 16  # For each structure.


class Variant:
    """A template's machine code, or why there is none."""

    def __init__(self, template: Template, back_end: type[CompiledGraph], verify: bool) -> None:
        self.template, self.kernels = template, eager_kernels(template.graph)
        self.executable: Any = None  # The back end's `Executable`.
        self.failure: str | None = None
        try:
            self.executable = back_end.build(template.graph, verify)
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self.executable = None
        self.failure = f"the compiler failed ({type(error).__name__}: {error})"


Variants = collections.deque[tuple[Graph, Variant]]  # Each with the graph that it was made for.


class CompiledGraph:
    """A concrete graph, and the code that runs it. With no code, it is interpreted.

    This is the CPU's back end. Those for other devices are its subclasses, in `capture.gpu`.
    """

    target = "cpu"

    def __init__(
        self,
        graph: Graph,
        device: Device = CPU,
        variant: Variant | None = None,
        binding: Binding | None = None,
        verify: bool = False,
    ) -> None:
        self.graph, self.device, self.variant, self.binding = graph, device, variant, binding
        self.executable: Any = variant.executable if variant else None
        self._kernels = dict(zip(variant.kernels, eager_kernels(graph))) if variant else {}
        self.runner = self.launch() if self.executable and not verify else None

    @staticmethod
    def optimise(graph: Graph, observe: Observer | None = None) -> Program:
        """The passes that this back end wants."""
        return optimise(graph, CPU_PASSES, observe)

    @classmethod
    def build(cls, graph: Graph, verify: bool) -> Any:
        # Verification has bounds on the errors of loops, but not on those of attention.
        return Executable(cls.optimise(graph), eager=eager_kernels(graph) if verify else ())

    def sources(self) -> dict[Kernel | Call, str]:
        """The generated code of each kernel."""
        return {kernel: machine.source for kernel, machine in self.executable.kernels.items()}

    def __call__(self, inputs: list[Array], done: list[Any] | None = None) -> list[Array]:
        """Called again with the same `done`, an interrupted run goes on where it stopped."""
        done = [] if done is None else done
        if self.runner is None:
            return self._on_copies(inputs, done)
        if profiling.is_active():
            return self.launch(one_by_one=True).profiled(inputs, done)
        return self.runner.resume(inputs, done)

    def launch(
        self, one_by_one: bool = False, stand_ins: Mapping[EagerKernel, Any] | None = None
    ) -> Launch:
        """The code at this graph's sizes. `stand_ins` are called in place of its eager kernels."""
        assert self.variant and self.executable and self.binding
        kernels = {key: stand_ins[own] if stand_ins else own for key, own in self._kernels.items()}
        return Launch(self.executable, *self.binding, kernels, one_by_one)

    def drop_graph(self) -> None:
        """Let the template stand for the graph, which is most of what one more shape would cost."""
        # The interpreter and the verifier read the graph, and so does a GPU's `launch`.
        if self.runner is not None and self.variant is not None and self.device is CPU:
            self.graph = self.variant.template.graph
            steps = self.executable.program.steps
            called = {each.kernel for each in steps if isinstance(each, Call)}
            self._kernels = {key: own for key, own in self._kernels.items() if key in called}

    def _on_copies(self, inputs: list[Array], done: list[Any]) -> list[Array]:
        """Interpret or verify the graph. No input changes before that has succeeded."""
        if not done:
            copies = [
                array.copy("K") if node in self.graph.writes else array
                for node, array in zip(self.graph.inputs, inputs)
            ]
            done.append((copies, self._evaluate(copies)))
        copies, outputs = done[0]
        for node, array, copy in zip(self.graph.inputs, inputs, copies):
            if node in self.graph.writes:
                array[...] = copy
        return list(outputs)

    def _evaluate(self, inputs: list[Array]) -> list[Array]:
        if self.executable is None:
            return interpret(self.graph, inputs)
        from stridewise.capture.verification import run_verified

        return run_verified(self, inputs)


def back_end_for(device: Device) -> type[CompiledGraph]:
    if device is CPU:
        return CompiledGraph
    from stridewise.capture import gpu

    return gpu.GpuGraph if device.type == "cuda" else gpu.PlannedGraph


def interpreted(graph: Graph, device: Device) -> CompiledGraph:
    return back_end_for(device)(graph, device)


def eager_kernels(graph: Graph) -> list[EagerKernel]:
    return [node.attrs["kernel"] for node in graph.nodes if node.op == "call"]


class Compiler:
    """Compiles the graphs of one function. The options mean what they do in `compile`."""

    def __init__(self, dynamic: bool | None, verify: bool = False, log: Log | None = None) -> None:
        self.dynamic, self.verify, self.log = dynamic, verify, log or Log()
        self.compilations = 0
        self._seen = cachetools.LRUCache[object, Variants](MOST_STRUCTURES)  # By structure.

    def __call__(self, graph: Graph, device: Device = CPU) -> CompiledGraph:
        back_end = back_end_for(device)
        with jit.LOCK:
            structure = back_end, sizes.structure(graph)
            seen = self._seen.setdefault(structure, collections.deque(maxlen=MOST_VARIANTS))
            for _, variant in seen:
                if binding := variant.template.bind(graph):
                    compiled = back_end(graph, device, variant, binding, self.verify)
                    if binding.sizes or binding.constants:
                        compiled.drop_graph()
                    return compiled
            earlier, before = [each for each, _ in seen], jit.Library.compiled
            samples = [graph] if self.dynamic is False else [*earlier, graph]
            with profiling.span("compiling"):
                variant = Variant(Template(samples, bool(self.dynamic)), back_end, self.verify)
            seen.append((graph, variant))
            compiled = back_end(graph, device, variant, variant.template.bind(graph), self.verify)
            self.compilations += 1
            self.log.graphs_compiled += 1
            self.log.kernels_compiled += jit.Library.compiled - before
            return compiled

    def graphs(self) -> list[Graph]:
        """Those that were compiled, and are still remembered."""
        return [graph for seen in self._seen.values() for graph, _ in seen]
