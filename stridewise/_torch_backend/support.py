"""Whether a node of PyTorch's graph can be ours. Tracing it alone, on examples, tells."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from stridewise._torch_backend.fallbacks import Unsupported
from stridewise._torch_backend.operators import counterpart
from stridewise._torch_backend.tensors import example_of, spec_of
from stridewise._torch_backend.tracing import RegionTracer, is_call, is_view, trace_node
from stridewise.capture.compile.cache import TraceCache
from stridewise.capture.replay.steps import steps_behind
from stridewise.eager.core.tensor import Tensor

aten = torch.ops.aten

NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
BY_STRIDES = (
    aten.as_strided.default,
    aten.as_strided_copy.default,
    aten.as_strided_scatter.default,
)
# It is tagged as random, for a dropout that it never has.
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default


def is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), NUMBERS)


def is_arithmetic(node: fx.Node) -> bool:
    """Whether it is a Python function of sizes and other numbers."""
    is_python = not isinstance(node.target, torch._ops.OperatorBase)
    return is_python and all(map(is_number, (node, *node.all_input_nodes)))


def probe(node: fx.Node) -> list[fx.Node]:
    """The operands whose values can make the node fail. Raises if the node cannot be ours."""
    _refuse_by_operator(node)
    tracer = RegionTracer(TraceCache(node.name))
    try:
        _refuse_by_layout(node)
        examples = {each: example_of(each.meta["val"]) for each in node.all_input_nodes}
        with tracer.active():
            result = trace_node(node, examples.__getitem__)
        _compare(result, example_of(node.meta["val"]))
    except Unsupported:
        raise
    except Exception as error:
        raise Unsupported(f"ours refuses it ({type(error).__name__}: {error})") from error
    uses: list[Any] = [step.operands[position] for step, position in tracer.checks]
    behind = steps_behind(use.version for use in uses)
    checked = [each.storage for each in tracer.inputs.values() if each.version.origin in behind]
    return [each for each, x in examples.items() if isinstance(x, Tensor) and x._storage in checked]


def _refuse_by_operator(node: fx.Node) -> None:
    operator = node.target
    is_random = torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())
    if is_random and operator is not ATTENTION:
        raise Unsupported("random numbers come from PyTorch's generator")
    if counterpart(operator) is None:
        raise Unsupported("we have no such operator")
    if operator._schema.is_mutable and operator is not aten.copy_.default:
        raise Unsupported("it changes its operand")


def _refuse_by_layout(node: fx.Node) -> None:
    """What we compute is dense, and starts its storage. PyTorch's need not, which may show."""
    if node.target is aten.copy_.default:
        # Gaps may belong to another input, which a write of the whole span would undo.
        target = node.args[0]
        if target.op != "placeholder" or not spec_of(target.meta["val"]).is_dense:
            raise Unsupported("it writes to a tensor that has gaps")
    elif node.target in BY_STRIDES:
        source = node.args[0]
        is_computed = is_call(source) and not source.meta["val"]._is_view()
        if not (node.target is aten.as_strided.default and is_computed and _is_plain(source)):
            raise Unsupported("it depends on how PyTorch's memory is laid out")
    elif not is_view(node) and not _is_plain(node):
        is_returned = node.graph.output_node() in node.users
        if is_returned or any(node.graph.find_nodes(op=node.op, target=x) for x in BY_STRIDES):
            raise Unsupported("its result is only a part of its storage")


def _is_plain(node: fx.Node) -> bool:
    value = node.meta["val"]
    if not isinstance(value, torch.Tensor):
        return True
    return spec_of(value).is_dense and not example_of(value.storage_offset())


def _compare(ours: Any, expected: Any) -> None:
    if isinstance(expected, list):
        for pair in zip(ours, expected, strict=True):
            _compare(*pair)
    elif isinstance(expected, Tensor) and ours is not None:
        is_alike = (ours.shape, ours.dtype) == (expected.shape, expected.dtype)
        if not is_alike:
            raise Unsupported(f"ours gives {ours._spec}, and PyTorch expects {expected._spec}")
