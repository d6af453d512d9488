"""The CPU's `CodeGenerator`."""

from __future__ import annotations

from stridewise.codegen.cpu.executable import Code, Executable
from stridewise.codegen.cpu.linking import loops_of
from stridewise.codegen.cpu.products.chains.finding import Chain
from stridewise.codegen.cpu.running.launch import Launch
from stridewise.codegen.cpu.stored import code_for
from stridewise.codegen.launch import Callee
from stridewise.ir.graph import EagerKernel, Graph
from stridewise.ir.interpreter import Sizes, interpret
from stridewise.ir.loops import Call, Kernel
from stridewise.passes.pieces.structure import kernels_in
from stridewise.passes.pipeline import CPU_PASSES


class CpuGenerator:
    target = "cpu"
    passes = CPU_PASSES
    launch = staticmethod(Launch)
    interpret = staticmethod(interpret)

    def build(self, graph: Graph, verify: bool) -> Code:
        if not verify:
            return code_for(graph)
        # Verification has bounds on the errors of loops, but not on those of attention.
        return Executable(loops_of(graph), eager=kernels_in(graph.nodes), has_chains=False)

    def sources(self, code: Code, sizes: Sizes) -> dict[Kernel | Call, str]:
        whole = code if isinstance(code, Executable) else Executable(code.program)
        return {
            each: machine.source
            for step, machine in whole.kernels.items()
            for each in (step.replaces if isinstance(step, Chain) else [step])
        }

    def callee(self, kernel: EagerKernel) -> Callee:
        return kernel
