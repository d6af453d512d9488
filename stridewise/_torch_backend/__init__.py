"""`torch.compile(model, backend="stridewise")`. Nothing outside this package imports PyTorch.

PyTorch captures the program, differentiates it, and hands over functional graphs of ATen operators.

    operators   which of our operators each of those is; PyTorch decomposes those that we lack
    support     whether a node can be ours, found by tracing it alone
    partition   runs of such nodes become regions, and the rest stays with PyTorch
    regions     a region is traced and compiled, and remembered for each set of shapes
    dynamic     once its sizes change, a trace with symbols serves the sizes to come
    plans       a compiled region runs machine code on the memory of PyTorch's tensors
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import stridewise._torch_backend.requirement  # noqa: F401

# isort: split
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition

from stridewise._torch_backend.decompositions import decompositions
from stridewise._torch_backend.partition import with_regions

__all__ = ["backend"]


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """What `torch.compile` calls with each graph that it captures. `mode` changes nothing."""
    settings = {"on_fallback": lambda fallback: None, **(options or {})}
    report = settings.pop("on_fallback")
    if settings:
        raise ValueError(
            f"the stridewise back end has only the option 'on_fallback': {[*settings]}"
        )
    if not callable(report):
        raise TypeError(f"the option 'on_fallback' must be a function, not {type(report).__name__}")

    def compile_graph(aten_module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        return make_boxed_func(with_regions(aten_module, report).forward)

    compiled: Callable[..., Any] = aot_autograd(
        fw_compiler=compile_graph,
        decompositions=decompositions(),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,  # So that writing a row of a cache costs one row.
    )(module, example_inputs)
    return compiled
