"""CUDA's `CodeGenerator`, and how a graph's eager kernels run on a GPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from stridewise.codegen.cuda.executable import Executable, Launch
from stridewise.codegen.launch import Binding, Callee, Callees, host_copy
from stridewise.eager.core.devices import Device
from stridewise.eager.core.spec import OperandSpec, Spec
from stridewise.eager.core.state import local
from stridewise.eager.runtime.backends import backend_of
from stridewise.eager.runtime.memory import Array, flat_bytes, on_host
from stridewise.ir.graph import EagerKernel, Graph, Node, as_pairs, from_pairs, rewrite
from stridewise.ir.interpreter import Sizes, interpret
from stridewise.ir.loops import Call, Kernel
from stridewise.passes.pipeline import CUDA_PASSES, optimise


class CudaGenerator:
    target = "cuda"
    passes = CUDA_PASSES

    def __init__(self, device: Device) -> None:
        self.device = device

    def build(self, graph: Graph, verify: bool) -> Executable:
        return Executable(optimise(graph, self.passes))

    def launch(self, code: Any, binding: Binding, callees: Callees, one_by_one: bool) -> Launch:
        return Launch(code, self.device, binding, callees, one_by_one)

    def sources(self, code: Executable, sizes: Sizes) -> dict[Kernel | Call, str]:
        sources: dict[Kernel | Call, str] = {call: x.source for call, x in code.attention.items()}
        return sources | {kernel: x.source for kernel, x in code.kernels(sizes).items()}

    def callee(self, kernel: EagerKernel) -> Callee:
        return DeviceCall(kernel, self.device)

    def interpret(self, graph: Graph, inputs: list[Array]) -> list[Array]:
        """The interpreter works on the host, so the data goes there and back."""
        copies, backend = list(map(host_copy, inputs, graph.inputs)), backend_of(self.device)
        outputs = interpret(rewrite(graph, self._with_host_arrays), copies)
        for node, array, copy in zip(graph.inputs, inputs, copies):
            if node in graph.writes:
                backend.assign(flat_bytes(array), flat_bytes(copy))
        return [backend.upload(flat_bytes(array)) for array in outputs]

    def _with_host_arrays(self, graph: Graph, node: Node, inputs: list[Node]) -> Node:
        attrs = node.attrs
        if kernel := attrs.get("kernel"):
            attrs = {"kernel": HostedKernel(**vars(kernel), device=self.device)}
        return graph.like(node, node.op, inputs, unique=True, **attrs)


@dataclasses.dataclass(frozen=True)
class DeviceCall:
    """An eager kernel on a GPU. It takes arrays from anywhere."""

    kernel: EagerKernel
    device: Device

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        kernel, backend = self.kernel, backend_of(self.device)
        specs, results = kernel.specs, kernel.results
        if results[0].device is not self.device:  # It is part of a decomposition.
            specs = tuple([x.on(self.device) if isinstance(x, Spec) else x for x in specs])
            results = tuple([spec.on(self.device) for spec in results])
        operands = [self._operand(array, spec) for array, spec in zip(arrays, specs)]
        result = results if kernel.several else results[0]
        run = kernel.primitive.run
        computed = local.state.quietly(run, backend, specs, operands, kernel.attrs, result)
        return list(map(as_pairs, computed)) if kernel.several else [as_pairs(computed)]

    def _operand(self, array: Array, spec: OperandSpec) -> Any:
        array = from_pairs(array, spec)
        if not isinstance(spec, Spec):
            return array.item()
        return backend_of(spec.device).upload(array)


@dataclasses.dataclass(frozen=True, eq=False)
class HostedKernel(EagerKernel):
    """It runs on a GPU, as it does in eager mode, but takes and gives the host's arrays."""

    device: Device

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        return list(map(on_host, DeviceCall(self, self.device)(arrays)))
