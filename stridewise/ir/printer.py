"""Both representations as text."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from stridewise.eager.dtypes import DType
from stridewise.ir import index_maps, symbolic
from stridewise.ir.graph import Graph, Node
from stridewise.ir.index_maps import Shape
from stridewise.ir.loops import Call, Expr, Kernel, Program, Stage
from stridewise.ir.symbolic import Axis, Index

LETTERS = "ijklmnpqrstuvw"
Names = dict[Any, str]


def _axis_name(number: int) -> str:
    return LETTERS[number] if number < len(LETTERS) else f"i{number}"


def _listed(indices: Iterable[Index], names: Names) -> str:
    return ", ".join(symbolic.text(index, names) for index in indices)


def _type_text(dtype: DType, shape: Shape) -> str:
    return f"{dtype.name}[{_listed(shape, {})}]"


def text(ir: Graph | Program, sources: bool = False) -> str:
    return graph_text(ir, sources) if isinstance(ir, Graph) else program_text(ir)


def graph_text(graph: Graph, sources: bool = False) -> str:
    names = {node: f"%{number}" for number, node in enumerate(graph.nodes)}
    lines = []
    for node in graph.nodes:
        natural = node.order == index_maps.natural_order(node.shape) or node.op == "view"
        order = "" if natural else f" in order {node.order}"
        kind = "" if node.op == "call" else f": {_type_text(node.dtype, node.shape)}{order}"
        operation = " ".join([node.op, ", ".join(names.get(x, "?") for x in node.inputs)]).strip()
        comment = f"  # {node.source}" if sources and node.source else ""
        lines.append(" ".join([f"{names[node]}{kind} = {operation}", *_details(node)]) + comment)
    lines += [f"{names[target]} <- {names[value]}" for target, value in graph.writes.items()]
    return "\n".join(
        [*lines, f"return {', '.join(names[node] for node, _ in graph.outputs)}".strip()]
    )


def _details(node: Node) -> Iterator[str]:
    is_write = node.op in ("update", "store")
    shape = node.attrs.get("viewed", node.inputs[1].shape if is_write else node.shape)
    names = {axis: _axis_name(dim) for dim, axis in index_maps.dimension_axes(shape).items()}
    for name, value in node.attrs.items():
        if name in ("map", "index"):
            yield f"[{_listed(value if name == 'map' else [value], names)}]"
        elif name != "viewed":
            yield str(value) if name in ("value", "kernel") else f"{name}={value}"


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
    sign = f"{stage.reduction}=" if stage.reduction else "+=" if stage.accumulates else "="
    address = symbolic.text(stage.address, names)
    yield f"{names[stage.buffer]}[{address}] {sign} {names[stage.value]}"


def _expr_text(expr: Expr, names: Names) -> str:
    operands = [names[operand] for operand in expr.operands]
    if expr.op == "constant":
        return f"{expr.dtype.name}({expr.detail})"
    if expr.op == "load":
        return f"{names[expr.detail[0]]}[{_listed(expr.indices, names)}]"
    if expr.op == "index":
        return _listed(expr.indices, names)
    if expr.op == "guarded":
        conditions = " and ".join(f"{symbolic.text(each, names)} >= 0" for each in expr.indices)
        return f"{operands[0]} if {conditions} else {operands[1]}"
    return f"{expr.dtype.name if expr.op == 'convert' else expr.op}({', '.join(operands)})"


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


def program_text(program: Program) -> str:
    names = buffer_names(program)
    return "\n\n".join(step_text(step, names) for step in program.steps)
