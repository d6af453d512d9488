"""A report as one HTML page, which needs no script and no network."""

from __future__ import annotations

from collections.abc import Iterator
from html import escape
from typing import TYPE_CHECKING

from stridewise.capture.explain.drawing import draw

if TYPE_CHECKING:
    from stridewise.capture.explain.report import Report

STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2330; background: #fff;
       max-width: 920px; margin: 2em auto; padding: 0 1em; }
pre, svg { font: 13px ui-monospace, Menlo, Consolas, monospace; }
pre { background: #f4f5f7; padding: .8em; border-radius: 6px; overflow-x: auto; }
summary { cursor: pointer; }
svg { max-width: 100%; height: auto; }
rect.inputs { fill: #f4f5f7; stroke: #aab0bb; }
rect.kernel { fill: #e6f2fb; stroke: #2f7fbf; }
rect.call { fill: #fdf1de; stroke: #c98413; stroke-dasharray: 5 3; }
text.title { font-weight: bold; }
path { fill: none; stroke: #66707f; }
"""


def page(report: Report) -> str:
    head = f'<meta charset="utf-8">{_tag("title", report.name)}<style>{STYLE}</style>'
    opening = f'<!DOCTYPE html>\n<html lang="en"><head>{head}</head><body>'
    return "\n".join([opening, *_body(report), "</body></html>\n"])


def _body(report: Report) -> Iterator[str]:
    yield _tag("h1", report.name) + _tag("p", report.summary)
    for title, notes in report.notes().items():
        yield _tag("h2", title) + f"<ul>{''.join(_tag('li', note) for note in notes)}</ul>"
    names = {kernel.ir: kernel.name for kernel in report.kernels}
    for number, compiled in enumerate(report.compiled):
        yield _tag("h2", f"Graph {number}")
        if compiled.executable is not None:
            yield draw(compiled.executable.program, names)
        yield _folded("as captured", report.graphs[number])
        for each in report.passes:
            if each.graph == number:
                yield _folded(f"after {each.name}", each.text)
    if report.kernels:
        yield _tag("h2", "Kernels")
    for kernel in report.kernels:
        yield _tag("h3", kernel.heading) + _tag("pre", kernel.loops)
        yield _folded("CUDA C" if kernel.target == "cuda" else "LLVM IR", kernel.source)
    if report.backward is not None:
        yield _tag("p", report.savings)
        yield from _body(report.backward)


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"


def _folded(title: str, text: str) -> str:
    return f"<details>{_tag('summary', title)}{_tag('pre', text)}</details>"
