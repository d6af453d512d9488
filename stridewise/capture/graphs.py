"""From a graph to something that runs, compiling as seldom as possible."""

from __future__ import annotations

import collections
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from stridewise.capture import sizes
from stridewise.capture.events import CompilerWarning
from stridewise.capture.sizes import Binding, Template
from stridewise.codegen.cpu.executable import Executable, Launch
from stridewise.eager import profiling
from stridewise.eager.memory import Array
from stridewise.ir.graph import EagerKernel, Graph
from stridewise.ir.interpreter import interpret
from stridewise.passes.pipeline import optimise

MOST_STRUCTURES = 256
MOST_VARIANTS = 16  # For each structure.


class Variant:
    """A template's machine code, or why there is none."""

    def __init__(self, graphs: Sequence[Graph], all_sizes_vary: bool) -> None:
        self.template = Template(graphs, all_sizes_vary)
        self.executable: Executable | None = None
        self.failure: str | None = None
        try:
            self.executable = Executable(optimise(self.template.graph))
        except Exception as error:
            self.failure = f"the compiler failed ({type(error).__name__}: {error})"
            warnings.warn(f"{self.failure}; interpreting the graph", CompilerWarning, stacklevel=1)


class CompiledGraph:
    """A concrete graph, and the code that runs it."""

    def __init__(self, graph: Graph, variant: Variant, binding: Binding) -> None:
        self.graph, self.variant, self._binding = graph, variant, binding
        self.runner: Callable[[list[Array]], list[Array]] = functools.partial(interpret, graph)
        if variant.executable is not None:
            self.runner = self._launch(one_by_one=False)

    def __call__(self, inputs: list[Array]) -> list[Array]:
        if self.variant.executable is not None and profiling.is_active():
            return self._launch(one_by_one=True).profiled(inputs)
        return self.runner(inputs)

    def _launch(self, one_by_one: bool) -> Launch:
        assert self.variant.executable is not None
        kernels = dict(zip(_eager_kernels(self.variant.template.graph), _eager_kernels(self.graph)))
        return Launch(self.variant.executable, *self._binding, kernels, one_by_one)


def _eager_kernels(graph: Graph) -> list[EagerKernel]:
    return [node.attrs["kernel"] for node in graph.nodes if node.op == "call"]


class Compiler:
    """Compiles the graphs of one function. `dynamic` means what it does in `compile`."""

    def __init__(self, dynamic: bool | None) -> None:
        self.dynamic = dynamic
        self.compilations = self.kernels_compiled = 0
        self._seen: dict[Any, collections.deque[tuple[Graph, Variant]]] = {}

    def __call__(self, graph: Graph) -> CompiledGraph:
        if len(self._seen) >= MOST_STRUCTURES:
            del self._seen[next(iter(self._seen))]
        seen = self._seen.setdefault(
            sizes.structure(graph), collections.deque(maxlen=MOST_VARIANTS)
        )
        for _, variant in list(seen):
            if binding := variant.template.bind(graph):
                return CompiledGraph(graph, variant, binding)
        earlier = [] if self.dynamic is False else [each for each, _ in seen]
        variant = Variant([*earlier, graph], all_sizes_vary=bool(self.dynamic))
        seen.append((graph, variant))
        self.compilations += 1
        self.kernels_compiled += (
            len(set(variant.executable.kernels.values())) if variant.executable else 0
        )
        binding = variant.template.bind(graph)
        assert binding is not None
        return CompiledGraph(graph, variant, binding)
