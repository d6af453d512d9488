"""From a template to machine code."""

from __future__ import annotations

from typing import Any

from stridewise.capture.compile import sizes
from stridewise.codegen.generator import CodeGenerator
from stridewise.eager.capturing.reasons import Reason
from stridewise.ir.graph import EagerKernel, Graph
from stridewise.passes.pieces.structure import kernels_in


class Variant:
    """A template's machine code, or why there is none."""

    def __init__(self, template: sizes.Template, generator: CodeGenerator, verify: bool) -> None:
        self.template, self.kernels = template, eager_kernels(template.graph)
        self.executable: Any = None  # The back end's `Executable`.
        self.failure: str | None = None
        try:
            self.executable = generator.build(template.graph, verify)
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self.executable = None
        self.failure = Reason(
            f"the compiler failed ({type(error).__name__}: {error})",
            "results are still right, but please report this",
        )


def eager_kernels(graph: Graph) -> list[EagerKernel]:
    return kernels_in(graph.nodes)
