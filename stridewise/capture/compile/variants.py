"""From a template to machine code."""

from __future__ import annotations

from typing import Any

from stridewise.capture.compile import sizes
from stridewise.codegen.generator import CodeGenerator
from stridewise.eager.capturing.reasons import Reason
from stridewise.ir.graph import EagerKernel, Graph
from stridewise.passes.pipeline import optimise


class Variant:
    """A template's machine code, or why there is none."""

    def __init__(self, template: sizes.Template, generator: CodeGenerator, verify: bool) -> None:
        self.template, self.kernels = template, eager_kernels(template.graph)
        self.executable: Any = None  # The back end's `Executable`.
        self.failure: str | None = None
        try:
            program = optimise(template.graph, generator.passes)
            # Verification has bounds on the errors of loops, but not on those of attention.
            self.executable = generator.build(program, self.kernels if verify else [])
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self.executable = None
        self.failure = Reason(
            f"the compiler failed ({type(error).__name__}: {error})",
            "results are still right, but please report this",
        )


def eager_kernels(graph: Graph) -> list[EagerKernel]:
    return [node.attrs["kernel"] for node in graph.nodes if node.call is node]
