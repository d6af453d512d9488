"""A program as an SVG picture: one row for each operation, and a box around each fusion group."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from html import escape
from typing import NamedTuple

from stridewise.ir.graph import Node
from stridewise.ir.index_maps import shape_text
from stridewise.ir.loops import Call, Kernel, Program

ROW, GAP = 22, 10
GUTTER = 130  # The edges run to the left of the rows.
COLUMNS = (GUTTER + 16, GUTTER + 290, GUTTER + 560)  # The operation, its type, and the user's line.
WIDTH = GUTTER + 760


class Group(NamedTuple):
    title: str
    kind: str  # Its class in the style sheet.
    nodes: list[Node]  # One that is cheap to compute can be in several groups.


def draw(program: Program, kernel_names: Mapping[Kernel | Call, str]) -> str:
    heights: dict[Node, int] = {}  # Of the row that last gave each value.
    names: dict[Node, str] = {}
    boxes, edges, rows, top = [], [], [], 1
    for group in _groups(program, kernel_names):
        height = ROW * (len(group.nodes) + 1) + 6
        boxes.append(
            f'<rect class="{group.kind}" x="{GUTTER - 14}" y="{top}" rx="6" '
            f'width="{WIDTH - GUTTER + 13}" height="{height}"/>'
            f'<text class="title" x="{COLUMNS[0]}" y="{top + 17}">{escape(group.title)}</text>'
        )
        for number, node in enumerate(group.nodes, 1):
            y = top + ROW * number + ROW // 2 + 1
            edges += [_edge(heights[each], y) for each in _operands(node) if each in heights]
            heights[node] = y
            names.setdefault(node, f"%{len(names)}")
            rows.append(_row(node, names, y))
        top += height + GAP
    size = f'width="{WIDTH}" height="{top}" viewBox="0 0 {WIDTH} {top}"'
    return "\n".join([f'<svg role="img" {size}>', *boxes, *edges, *rows, "</svg>"])


def _groups(program: Program, kernel_names: Mapping[Kernel | Call, str]) -> Iterator[Group]:
    inputs = [buffer.node for buffer in program.inputs if buffer.node]
    in_memory = set(inputs)
    if inputs:
        yield Group("inputs", "inputs", inputs)
    for step in program.steps:
        if isinstance(step, Call):
            results = [buffer.node for buffer in step.results.values() if buffer.node]
            yield Group(step.name, "call", _behind(results, in_memory))
        else:
            results = [stage.node for stage in step.stages if stage.node]
            yield Group(kernel_names[step], "kernel", _behind(results, in_memory))
        in_memory.update(results)


def _behind(results: list[Node], in_memory: set[Node]) -> list[Node]:
    """What a step computes on the way to its results, operands before their users."""
    found: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in found:
            for operand in _operands(node):
                if operand not in in_memory and not operand.is_constant:
                    visit(operand)
            found[node] = None

    for result in results:
        visit(result)
    return list(found)


def _operands(node: Node) -> tuple[Node, ...]:
    return (node.call or node).inputs


def _edge(start: int, end: int) -> str:
    """The further it goes, the wider it swings."""
    bend = GUTTER - min(6 + 5 * (end - start) ** 0.5, 1.3 * GUTTER)
    return f'<path d="M{GUTTER} {start}C{bend:.0f} {start} {bend:.0f} {end} {GUTTER} {end}"/>'


def _row(node: Node, names: Mapping[Node, str], y: int) -> str:
    operands = ", ".join(names.get(each) or _constant_text(each) for each in _operands(node))
    cells = (
        f"{names[node]} = {node.callee or node.op} {operands}",
        node.dtype.name + shape_text(node.shape),
        str(node.source or ""),
    )
    texts = [f'<text x="{x}" y="{y + 4}">{escape(cell)}</text>' for x, cell in zip(COLUMNS, cells)]
    return "".join([f'<circle cx="{GUTTER}" cy="{y}" r="3.5"/>', *texts])


def _constant_text(constant: Node) -> str:
    return "empty" if constant.is_undefined else f"{constant.number:g}"
