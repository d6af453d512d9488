"""What a back end is: all that capture asks of a device in order to run a graph on it."""

from __future__ import annotations

import functools
from typing import Any, Protocol

from stridewise.codegen.cpu.generator import CpuGenerator
from stridewise.codegen.launch import Binding, Callee, Callees, Resumable
from stridewise.eager.core.devices import CPU, Device
from stridewise.eager.runtime.memory import Array
from stridewise.ir.graph import EagerKernel, Graph
from stridewise.ir.interpreter import Sizes
from stridewise.ir.loops import Call, Kernel
from stridewise.passes.pipeline import Pipeline


class CodeGenerator(Protocol):
    """`build` makes an executable of a graph, by way of its `passes`, and `launch` runs that.

    An executable serves every value of the symbolic sizes. Others read only `called`, the eager
    kernels that a launch needs callees for, and `program`, for which the passes may run again.
    """

    target: str
    passes: Pipeline

    def build(self, graph: Graph, verify: bool) -> Any:
        """The executable. If it is to be verified, each of its steps is one of its program's."""

    def launch(self, code: Any, binding: Binding, callees: Callees, one_by_one: bool) -> Resumable:
        """An executable at particular sizes. With `one_by_one`, each step can be run alone."""

    def sources(self, code: Any, sizes: Sizes) -> dict[Kernel | Call, str]:
        """The generated code of each step that has any, for `explain`."""

    def callee(self, kernel: EagerKernel) -> Callee:
        """What runs an eager kernel on this device."""

    def interpret(self, graph: Graph, inputs: list[Array]) -> list[Array]:
        """Run a graph that has no code."""


@functools.cache
def generator_for(device: Device) -> CodeGenerator:
    """Meta tensors get CUDA's, whose source can be looked at without a GPU or CuPy."""
    if device is CPU:
        return CpuGenerator()
    from stridewise.codegen.cuda.generator import CudaGenerator

    return CudaGenerator(device)
