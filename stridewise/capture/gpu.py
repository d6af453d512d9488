"""Graphs that become CUDA C."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from stridewise.capture.graphs import CompiledGraph, Variant, eager_kernels
from stridewise.capture.sizes import Binding
from stridewise.codegen.cuda.executable import DeviceCall, Executable, Launch
from stridewise.eager.backends import HOST, backend_of
from stridewise.eager.devices import Device
from stridewise.eager.memory import Array, flat_bytes, is_on_gpu, on_host
from stridewise.ir.graph import EagerKernel, Graph, Node, rewrite
from stridewise.ir.interpreter import concrete_spec
from stridewise.ir.loops import Buffer, Call, Kernel, Program
from stridewise.passes.pipeline import CUDA_PASSES, Observer, optimise


class PlannedGraph(CompiledGraph):
    """Source that is only looked at, for which neither a GPU nor CuPy is needed."""

    target = "cuda"

    @staticmethod
    def optimise(graph: Graph, observe: Observer | None = None) -> Program:
        return optimise(graph, CUDA_PASSES, observe)

    @classmethod
    def build(cls, graph: Graph, verify: bool) -> Any:
        return Executable(cls.optimise(graph))

    def sources(self) -> dict[Kernel | Call, str]:
        assert self.binding is not None
        kernels = self.executable.kernels(self.binding.sizes)
        return {kernel: generated.source for kernel, generated in kernels.items()}

    def __call__(self, inputs: list[Array], done: list[Any] | None = None) -> list[Array]:
        return [None] * len(self.graph.outputs)  # Meta tensors have no memory.

    def launch(self, one_by_one: bool = False, stand_ins: Any = None) -> Any:
        return None


class GpuGraph(PlannedGraph):
    """The interpreter and the verifier work on the host, so for them the data goes there."""

    def __init__(
        self,
        graph: Graph,
        device: Device,
        variant: Variant | None = None,
        binding: Binding | None = None,
        verify: bool = False,
    ) -> None:
        try:
            super().__init__(graph, device, variant, binding, verify)
        except Exception as error:  # Kernels are compiled once the sizes are known.
            assert variant is not None
            variant.fail(error)
            self.executable, self.runner = None, None
        if self.runner is None:
            self.graph = rewrite(graph, self._with_host_arrays)

    __call__ = CompiledGraph.__call__

    def launch(
        self, one_by_one: bool = False, stand_ins: Mapping[EagerKernel, Any] | None = None
    ) -> Any:
        """With stand-ins, which only the verifier has, it takes and gives the host's arrays."""
        assert self.variant and self.binding
        own: list[Any] = [
            DeviceCall(each, self.device)
            if stand_ins is None
            else functools.partial(self._through_host, stand_ins[each], each.results)
            for each in eager_kernels(self.graph)
        ]
        kernels = dict(zip(eager_kernels(self.variant.template.graph), own))
        launch = Launch(self.executable, self.device, *self.binding, kernels, one_by_one)
        return launch if stand_ins is None else MirroredLaunch(launch, self)

    def to_device(self, arrays: Sequence[Array], nodes: Sequence[Node]) -> list[Array]:
        """Copies with the nodes' layouts."""
        specs = [concrete_spec(node.shape, node.dtype, node.strides, {}) for node in nodes]
        return self._laid_out(arrays, specs)

    def _laid_out(self, arrays: Sequence[Array], specs: Sequence[Any]) -> list[Array]:
        conform = backend_of(self.device).conform
        return [conform(array, spec.on(self.device), ()) for array, spec in zip(arrays, specs)]

    def _through_host(self, kernel: Any, results: Any, arrays: Sequence[Array]) -> list[Array]:
        return self._laid_out(kernel(list(map(on_host, arrays))), results)

    def _with_host_arrays(self, graph: Graph, node: Node, inputs: list[Node]) -> Node | None:
        if node.op != "call":
            return graph.like(node, node.op, inputs, unique=True, **node.attrs)
        kernel = HostedKernel(**vars(node.attrs["kernel"]), device=self.device)
        return graph.like(node, "call", inputs, unique=True, kernel=kernel)

    def _on_copies(self, inputs: list[Array], done: list[Any]) -> list[Array]:
        if not done:
            copies = list(map(_downloaded, inputs, self.graph.inputs))
            done.append((copies, self._evaluate(copies)))
        (copies, outputs), backend = done[0], backend_of(self.device)
        with backend.selected():
            for node, array, copy in zip(self.graph.inputs, inputs, copies):
                if node in self.graph.writes:
                    flat_bytes(array).set(flat_bytes(copy))
        return [backend.upload(flat_bytes(array)) for array in outputs]


@dataclasses.dataclass(frozen=True, eq=False)
class HostedKernel(EagerKernel):
    """It runs on a GPU, as it does in eager mode, but takes and gives the host's arrays."""

    device: Device

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        return list(map(on_host, DeviceCall(self, self.device)(arrays)))


class MirroredLaunch:
    """A launch as the verifier sees it: on arrays of the host, which the GPU has copies of."""

    def __init__(self, launch: Launch, compiled: GpuGraph) -> None:
        self._launch, self._compiled = launch, compiled
        self._inputs: list[Array] = []

    def in_steps(
        self, inputs: list[Array], done: list[Any]
    ) -> Iterator[tuple[Kernel | Call, Callable[[], None]]]:
        self._inputs = self._compiled.to_device(inputs, self._compiled.graph.inputs)
        return self._launch.in_steps(self._inputs, done)

    def contents(self, buffer: Buffer, done: list[Any]) -> Array:
        return on_host(self._launch.contents(buffer, done))

    def resume(self, inputs: list[Array], done: list[Any]) -> list[Array]:
        outputs = self._launch.resume(self._inputs, done)
        for array, mirror in zip(inputs, self._inputs):
            array[...] = on_host(mirror)
        return [on_host(flat_bytes(each)).view(each.dtype) for each in outputs]


def _downloaded(array: Array, node: Node) -> Array:
    """A copy with the node's shape and layout, in whatever shape its bytes were given."""
    flat = flat_bytes(array)
    spec = concrete_spec(node.shape, node.dtype, node.strides, {})
    return HOST.view(on_host(flat) if is_on_gpu(flat) else flat.copy(), spec, 0)
