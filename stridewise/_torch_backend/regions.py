"""A part of a graph that is all ours. It keeps a plan for each set of shapes that it meets."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import torch
from cachetools import FIFOCache
from torch import fx

from stridewise._torch_backend import support
from stridewise._torch_backend.dynamic import Entries
from stridewise._torch_backend.fallbacks import Fallback, Report, Unsupported, eager_parts
from stridewise._torch_backend.plans import CompiledRegion
from stridewise._torch_backend.pools import Pools
from stridewise._torch_backend.tensors import example_of
from stridewise._torch_backend.tracing import (
    RegionTracer,
    expected_spec,
    is_call,
    laid_out,
    trace_node,
)
from stridewise._torch_backend.updates import Updates
from stridewise.capture.compile.cache import TraceCache
from stridewise.codegen.cpu import jit
from stridewise.eager.core.storage import Storage
from stridewise.eager.core.tensor import Tensor

MOST_SHAPES = 512
METADATA = (
    torch.Tensor.size,
    torch.Tensor.stride,
    operator.attrgetter("dtype"),
    torch.Tensor.is_neg,
)


class Region:
    """Takes tensors and then numbers, and returns new tensors."""

    def __init__(self, graph: fx.Graph, report: Report) -> None:
        self._graph, self._report = graph, report
        self._placeholders = graph.find_nodes(op="placeholder")
        self._tensor_count = sum(not support.is_number(node) for node in self._placeholders)
        # As in `compile`, a size or a number that changes becomes a parameter of the machine code.
        self._cache = TraceCache("a graph from torch.compile")
        # A hit changes nothing in this kind of cache, so it needs no lock.
        self._codes: MutableMapping[object, CompiledRegion | None] = FIFOCache(MOST_SHAPES)
        self._entries = Entries()
        self._reported: set[Fallback] = set()
        self._pools = Pools()

    def __call__(self, arguments: Sequence[Any]) -> Sequence[torch.Tensor]:
        tensors, numbers = arguments[: self._tensor_count], arguments[self._tensor_count :]
        key = (repr(numbers), *[(*map(read, tensors),) for read in METADATA])
        try:
            code = self._codes[key]
        except KeyError:
            code = self._compile(key, arguments)
        results = None if code is None else self._pools.run(code, tensors)
        # If an index or a divisor is bad, PyTorch raises its own error for it.
        return self._in_pytorch(*arguments) if results is None else results

    def _compile(self, key: tuple[Any, ...], arguments: Sequence[Any]) -> CompiledRegion | None:
        with jit.LOCK:
            if (code := self._entries.bind(arguments)) is not None:
                self._codes[key] = code
                return code
            try:
                code = self._trace(tracer := RegionTracer(self._cache), example_of(arguments))
                fallbacks = eager_parts(tracer.traces[0].compiled)
            except Exception as error:
                reason = str(error) if isinstance(error, Unsupported) else f"we raised {error!r}"
                code = None
                fallbacks = [Fallback("graph", f"PyTorch runs it at these sizes, as {reason}")]
            else:
                self._entries.generalise(self._trace, tracer, arguments)
            self._codes[key] = code
            self._cache.end_call()
        for fallback in fallbacks:
            if fallback not in self._reported:
                self._report(fallback)
                self._reported.add(fallback)
        return code

    def _trace(self, tracer: RegionTracer, stand_ins: Sequence[Any]) -> CompiledRegion:
        values = dict(zip(self._placeholders, stand_ins))
        copies = self._graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        updates = Updates(tracer, [values[node.args[0]] for node in copies])
        with tracer.active():
            for node in filter(is_call, self._graph.nodes):
                values[node] = trace_node(node, values.__getitem__, updates)
            taken: set[Storage] = set()
            (returned,) = self._graph.output_node().args
            results = [_handed_over(values[node], node, taken) for node in returned]
        return CompiledRegion(tracer, stand_ins[: self._tensor_count], results)

    @functools.cached_property
    def _in_pytorch(self) -> Callable[..., Sequence[torch.Tensor]]:
        forward: Callable[..., Sequence[torch.Tensor]] = fx.GraphModule({}, self._graph).forward
        return forward


def _handed_over(value: Tensor, node: fx.Node, taken: set[Storage]) -> Tensor:
    """The value in a storage of its own, as PyTorch expects it. Most are so already."""
    spec, storage = expected_spec(value, node), value._storage
    steps = zip(spec.shape, spec.strides, value.stride())
    fits = value.dtype is spec.dtype and all(size == 1 or a == b for size, a, b in steps)
    is_new = storage.version is not None and storage.version.origin is None
    if not (fits and is_new and storage.nbytes() == value.nbytes) or storage in taken:
        return laid_out(value, node)
    taken.add(storage)
    return value._alias(spec, 0)
