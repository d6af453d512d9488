"""Tracing nodes of PyTorch's graph as our own operations, on tensors that have no memory."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from stridewise._torch_backend.fallbacks import Unsupported
from stridewise._torch_backend.operators import counterpart
from stridewise._torch_backend.tensors import our_setting, spec_of
from stridewise._torch_backend.updates import Updates
from stridewise.capture.compile.cache import TraceCache
from stridewise.capture.compile.traces import CompiledTrace, Demand
from stridewise.capture.replay.admission import AdmittingTracer, ValueCheck
from stridewise.capture.replay.steps import Step, Version
from stridewise.capture.replay.tracer import RunsEagerly
from stridewise.eager.capturing.symbols import computed
from stridewise.eager.core import autocast, layout
from stridewise.eager.core.primitive import Attrs, Primitive
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.state import local, recording
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.core.writes import WRITE
from stridewise.eager.ops.copying.copies import COPY

aten = torch.ops.aten


class RegionTracer(AdmittingTracer):
    """Records what `compile` would. With no values at hand, it only notes what must be checked."""

    def __init__(self, cache: TraceCache) -> None:
        super().__init__(cache.root)
        self.cache = cache
        self.checks: list[ValueCheck] = []
        self.traces: list[CompiledTrace] = []

    def compiled(self, end: Step, demand: Demand) -> CompiledTrace:
        self.traces.append(self.cache.compiled(end, demand, self.numbers, ()))
        return self.traces[-1]

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        try:
            with recording(local.state, self), autocast.setting(None):
                yield
        except RunsEagerly as refusal:
            raise Unsupported(refusal.reason or "it cannot be recorded") from None

    def record(self, primitive: Primitive, operands: Sequence[Any], attrs: Attrs) -> Any:
        if primitive is WRITE and not operands[0].numel():
            return operands[0]
        return super().record(primitive, operands, attrs)

    def prepare(self, step: Step) -> None:
        super().prepare(step)
        self.cache.steps += 1

    def check_tensor(self, check: ValueCheck, tensor: Tensor) -> None:
        self.checks.append(check)

    def _written(self, target: Tensor, version: Version) -> Tensor:
        if target._storage in self.inputs:
            return super()._written(target, version)
        target._storage.version = version  # It may be a branch of an input: see `updates`.
        return target

    def flush(self, reason: str) -> None:
        raise Unsupported(reason)


def is_call(node: fx.Node) -> bool:
    return bool(node.op == "call_function")


def is_view(node: fx.Node) -> bool:
    return node.target is aten._unsafe_view.default or getattr(node.target, "is_view", False)


def trace_node(
    node: fx.Node, value_of: Callable[[fx.Node], Any], updates: Updates | None = None
) -> Any:
    """Call our counterpart of a node's operator. Arithmetic on sizes is plain Python."""
    args, kwargs = fx.node.map_aggregate(
        (node.args, node.kwargs),
        lambda each: value_of(each) if isinstance(each, fx.Node) else our_setting(each),
    )
    function = counterpart(node.target)
    if function is None:
        # Our symbols know Python's operators, and PyTorch's own functions do not know them.
        is_known = kwargs or node.target.__module__ == "_operator"
        return node.target(*args, **kwargs) if is_known else computed(node.target, *args)
    if node.target is aten.as_strided.default:
        args = (laid_out(args[0], node.args[0]), *args[1:])
    # FX has its own lists.
    args = [list(each) if isinstance(each, list) else each for each in args]
    if updates and (updated := updates.trace(node.target, *args, **kwargs)) is not None:
        return updated
    result = function(*args, **kwargs)
    if isinstance(result, Tensor) and not is_view(node) and node.target is not aten.copy_.default:
        # Some of our operators return their operand, which a later write could change.
        given = [value_of(each) for each in node.all_input_nodes]
        if any(isinstance(x, Tensor) and x._storage is result._storage for x in given):
            return result.clone()
    return result


def expected_spec(value: Tensor, node: fx.Node) -> Spec:
    """A dense layout for the value, with its dimensions in the order that PyTorch expects."""
    example = spec_of(node.meta["val"])
    # Between equal strides, a dimension of size 1 lies inside.
    ranks = [
        (step, size > 1, -dim)
        for dim, (size, step) in enumerate(zip(example.shape, example.strides))
    ]
    order = sorted(range(example.ndim), key=ranks.__getitem__)
    return example.restrided(value.shape, layout.dense_strides(value.shape, order))


def laid_out(value: Tensor, node: fx.Node) -> Tensor:
    """A copy of the value, laid out as PyTorch expects."""
    return COPY(value, like=expected_spec(value, node))
