"""Graphs and loops as text. `parser` reads a graph's back."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

from stridewise.eager.core.devices import CPU
from stridewise.eager.core.spec import Spec
from stridewise.ir import index_maps, symbolic
from stridewise.ir.graph import EagerKernel, Graph, Node, usual_specs
from stridewise.ir.index_maps import Order, Shape, shape_text
from stridewise.ir.loops import Call, Expr, Kernel, Program, Stage
from stridewise.ir.ops import DECODERS, OPERATIONS, Attribute
from stridewise.ir.repeats import loop_in, loop_of
from stridewise.ir.routines import Jump, Label, Let, Pick, Point, Routine, Run, Step, flattened
from stridewise.ir.symbolic import Axis, Index

LETTERS = "ijklmnpqrstuvw"
Names = dict[Any, str]


def _axis_name(number: int) -> str:
    return LETTERS[number] if number < len(LETTERS) else f"i{number}"


def _listed(indices: Iterable[Index], names: Names) -> str:
    return ", ".join(symbolic.text(index, names) for index in indices)


def text(ir: Graph | Program, sources: bool = False) -> str:
    return graph_text(ir, sources) if isinstance(ir, Graph) else program_text(ir)


def graph_text(graph: Graph, sources: bool = False) -> str:
    names = {node: f"%{number}" for number, node in enumerate(graph.nodes)}
    symbols = {each.name: each for each in symbolic.symbols_in(all_indices(graph.nodes))}
    lines = [
        f"symbol {name} hint={each.hint} least={each.least} most={each.most}"
        for name, each in sorted(symbols.items())
    ]
    for node in graph.nodes:
        order = _order_text(node.order, index_maps.natural_order(node.shape))
        kind = (
            "" if "kernel" in node.attrs else f": {node.dtype.name}{shape_text(node.shape)}{order}"
        )
        operation = f"{node.op} {', '.join(names.get(x, '?') for x in node.inputs)}".strip()
        details = [attribute_text(node, name, symbols) for name in node.attrs]
        comment = f"  # {node.source}" if sources and node.source else ""
        lines.append(" ".join([f"{names[node]}{kind} = {operation}", *details]) + comment)
        if loop := loop_of(node):
            lines.append(textwrap.indent(graph_text(loop.body, sources), "  "))
    lines += [f"{names[target]} <- {names[value]}" for target, value in graph.writes.items()]
    outputs = [names[node] + _order_text(order, node.order) for node, order in graph.outputs]
    return "\n".join([*lines, f"return {', '.join(outputs)}".strip()])


def axis_names(shape: Shape, taken: Container[str]) -> dict[Axis, str]:
    """The names of a shape's dimensions in an index map. Symbols have the names in `taken`."""
    letters = {axis: _axis_name(dim) for dim, axis in index_maps.dimension_axes(shape).items()}
    return {axis: f"{name}_" if name in taken else name for axis, name in letters.items()}


def all_indices(nodes: Iterable[Node]) -> Iterator[Index]:
    for node in nodes:
        for value in (node.shape, *node.attrs.values()):
            items = value if isinstance(value, tuple) else (value,)
            yield from (each for each in items if isinstance(each, symbolic.Polynomial))


def _order_text(order: Order, usual: Order) -> str:
    return "" if order == usual else f" in order {order}"


def attribute_text(node: Node, name: str, symbols: Container[str]) -> str:
    value = node.attrs[name]
    match node.operation.attrs.get(name):  # The verifier prints faulty graphs too.
        case Attribute.MAP | Attribute.INDEX:
            indices = value if isinstance(value, tuple) else [value]
            return f"[{_listed(indices, axis_names(node.viewed, symbols))}]"
        case Attribute.NUMBER:
            return "undefined" if value is None else _value_text(value)
        case Attribute.KERNEL:
            return _call_text(value, node.inputs)
    return f"{name}={_value_text(value)}"


def _call_text(kernel: EagerKernel, inputs: Sequence[Node]) -> str:
    if loop := loop_in(kernel):
        # All of it, since the text of a body is the key to its code.
        kept = ", ".join("all" if len(x) == loop.count else str(x) for x in loop.kept)
        return f"repeat {loop.count} times: carried={loop.carried} fed={loop.fed} kept=[{kept}]"
    if not (kernel.specs or kernel.results):  # One of NumPy's own functions.
        return kernel.name
    specs = ", ".join(map(_value_text, kernel.specs))
    name = kernel.primitive.name + ("" if kernel.specs == usual_specs(inputs) else f"({specs})")
    attrs = [f"{key}={_value_text(value)}" for key, value in kernel.attrs.items()]
    results = kernel.results if kernel.several else kernel.results[0]
    return " ".join([name, *attrs, "->", _value_text(results)])


def _value_text(value: object) -> str:
    match value:
        case Spec():
            facts = [f"strides={value.strides}"] * (value.strides != value.new().strides)
            facts += [f"device='{value.device}'"] * (value.device is not CPU)
            kind = value.dtype.name + shape_text(value.shape)
            return f"{kind}({', '.join(facts)})" if facts else kind
        case tuple() if not hasattr(value, "_fields"):
            return f"({', '.join(map(_value_text, value))}{',' * (len(value) == 1)})"
        case float() if math.isnan(value) and math.copysign(1, value) < 0:
            return "-nan"
        case type():
            return value.__name__
    return repr(value) if isinstance(value, str) else str(value)


def kernel_text(kernel: Kernel, buffer_names: Names | None = None) -> str:
    """Without names for buffers, the text is the same for all kernels that do the same."""
    given = buffer_names or {}
    names: Names = {b: given.get(b, f"b{number}") for number, b in enumerate(kernel.buffers)}
    axes = dict.fromkeys([*kernel.rows, *[axis for phase in kernel.phases for axis in phase.axes]])
    names.update({axis: _axis_name(number) for number, axis in enumerate(axes)})
    lines = [_loop_text(kernel.rows, names)] if kernel.rows else []
    numbers = itertools.count()
    for phase in kernel.phases:
        indent = "  " * bool(kernel.rows)
        if phase.axes:
            lines.append(indent + _loop_text(phase.axes, names))
            indent += "  "
        scope = dict(names)
        for stage in phase.stages:
            lines += [indent + line for line in _stage_lines(stage, scope, numbers)]
    return "\n".join(lines)


def _loop_text(axes: Iterable[Axis], names: Names) -> str:
    return "for " + ", ".join(f"{names[a]} < {symbolic.text(a.extent, names)}" for a in axes) + ":"


def _stage_lines(stage: Stage, names: Names, numbers: Iterator[int]) -> Iterator[str]:
    for expr in stage.exprs:
        if expr in names:
            continue
        if expr.op in ("constant", "load"):
            names[expr] = _expr_text(expr, names)
        else:
            names[expr] = f"v{next(numbers)}"
            yield f"{names[expr]} = {_expr_text(expr, names)}"
    sign = "+=" if stage.scatters and stage.combiner == "add" else f"{stage.op or ''}="
    address = symbolic.text(stage.address, names)
    yield f"{names[stage.buffer]}[{address}] {sign} {names[stage.value]}"


def _expr_text(expr: Expr, names: Names) -> str:
    operands = [names[operand] for operand in expr.operands]
    if expr.op == "load":
        return f"{names[expr.detail[0]]}[{_listed(expr.indices, names)}]"
    if expr.op == "index":
        return _listed(expr.indices, names)
    if expr.op == "guarded":
        conditions = " and ".join(f"{symbolic.text(each, names)} >= 0" for each in expr.indices)
        return f"{operands[0]} if {conditions} else {operands[1]}"
    if expr.op == "segments":
        (term, first, last, run, *total), (chunk, checks) = operands, expr.detail
        row, entry, own = [symbolic.text(each, names) for each in expr.indices]
        notes = [f"{own} is a chunk of {chunk} in {row}"] * (own != row) + ["checked"] * checks
        notes += [f"{run} rows in a band"] * bool(expr.operands[3].axes)
        notes += [f"{each} for a chunk of {chunk}" for each in total]
        return ", ".join([f"{term} if {first} <= {entry} < {last}", *notes])
    if expr.op in DECODERS:
        buffers = [names[operand.detail[0]] for operand in expr.operands]
        attrs = [f"{name}={value}" for name, value in expr.detail]
        return f"{expr.op}({', '.join(buffers + attrs)})[{_listed(expr.indices, names)}]"
    name = expr.dtype.name if OPERATIONS[expr.op].gives_any else expr.op  # A cast or a constant.
    return f"{name}({', '.join(operands) or expr.detail})"


def buffer_names(program: Program) -> Names:
    names: Names = {buffer: f"in{number}" for number, buffer in enumerate(program.inputs)}
    names.update({buffer: f"out{number}" for number, buffer in enumerate(program.outputs)})
    others = dict.fromkeys(b for step in program.steps for b in step.buffers if b not in names)
    return names | {buffer: f"t{number}" for number, buffer in enumerate(others)}


def step_text(step: Kernel | Call, names: Names) -> str:
    if isinstance(step, Kernel):
        return kernel_text(step, names)
    operands = [names[each.buffer] if each.buffer else str(each.value) for each in step.operands]
    results = ", ".join(names[buffer] for buffer in step.results.values())
    return f"{results} = call {step.name}({', '.join(operands)})"


def routine_text(routine: Routine, given: Names) -> str:
    """Of one that has been lowered. `given` has names for some of its buffers."""
    names = given if isinstance(given, Numbered) else Numbered(given)
    steps = [step for step in flattened(routine.steps) if not isinstance(step, Run)]
    texts = [(step, _control_text(step, names)) for step in steps]
    return "\n".join(x if type(step) is Label else textwrap.indent(x, "  ") for step, x in texts)


class Numbered(dict[Any, str]):
    """Labels and buffers get their names as they are met."""

    def __missing__(self, key: object) -> str:
        prefix = "L" if isinstance(key, Label) else "w"
        self[key] = prefix + str(sum(name.startswith(prefix) for name in self.values()))
        return self[key]


def _control_text(step: Step, names: Names) -> str:
    match step:
        case Label():
            return f"{names[step]}:"
        case Jump(target, condition):
            return f"goto {names[target]}" + (
                f" if {_nested(condition, names)}" if condition else ""
            )
        case Let(symbol, value):
            return (
                f"{symbol.name} = {_nested(value, names) if type(value) is Expr else names[value]}"
            )
        case Point(alias, target):
            return f"{names[alias]} -> {names[target]}"
        case Pick(alias, choices, at):
            count = sum(each is not None for each in choices)
            return f"{names[alias]} -> one of {count} by {symbolic.text(at, {})}"
    assert isinstance(step, (Kernel, Call))
    return step_text(step, {buffer: names[buffer] for buffer in step.buffers})


def _nested(expr: Expr, names: Names) -> str:
    operands = {each: _nested(each, names) for each in expr.operands}
    return _expr_text(expr, operands or names)


def program_text(program: Program) -> str:
    names = buffer_names(program)
    return "\n\n".join(step_text(step, names) for step in program.steps)
