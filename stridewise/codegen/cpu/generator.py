"""The CPU's `CodeGenerator`."""

from __future__ import annotations

from stridewise.codegen.cpu.executable import Executable
from stridewise.codegen.cpu.launch import Launch
from stridewise.codegen.launch import Callee
from stridewise.ir.graph import EagerKernel
from stridewise.ir.interpreter import Sizes, interpret
from stridewise.ir.loops import Call, Kernel
from stridewise.passes.pipeline import CPU_PASSES


class CpuGenerator:
    target = "cpu"
    passes = CPU_PASSES
    build = staticmethod(Executable)
    launch = staticmethod(Launch)
    interpret = staticmethod(interpret)

    def sources(self, code: Executable, sizes: Sizes) -> dict[Kernel | Call, str]:
        return {step: machine.source for step, machine in code.kernels.items()}

    def callee(self, kernel: EagerKernel) -> Callee:
        return kernel
