import functools
import html.parser
import types
import warnings

import numpy as np
import pytest

import stridewise as torch
from stridewise.capture.compile import cache
from stridewise.capture.events import CompilerWarning
from stridewise.capture.explain import costs
from stridewise.eager.capturing import reasons
from stridewise.eager.core.primitive import PRIMITIVES
from stridewise.passes import pipeline


def line_of(function, offset):
    return function.__code__.co_firstlineno + offset


def eventful(x, picks):
    y = x * 2
    if y.sum() > 0:
        y = y[(x @ picks).long()]
    return (y + 1).nonzero()


def test_each_event_has_a_line_and_a_remedy():
    report = torch.explain(eventful)(torch.ones(4), torch.zeros(4, 4))
    assert [each.source.line for each in report.breaks] == [line_of(eventful, n) for n in (2, 4)]
    assert [each.source.line for each in report.splits] == [line_of(eventful, 3)]
    assert "torch.where" in report.breaks[0].remedy
    for event in (*report.breaks, *report.splits, *report.fallbacks):
        assert event.remedy != reasons.OTHERWISE
        assert f"test_explain.py:{event.source.line}: {event.reason}; {event.remedy}" in str(report)


def scaled(x, factor=2.5, squash=torch.tanh):
    return squash(x * factor)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ([torch.ones(5, 3)], "a size changed from (4, 3) to (5, 3)"),
        ([torch.ones(4, 3), 3.5], "a scalar changed from 2.5 to 3.5"),
        ([torch.ones(4, 3).double()], "a dtype changed from float32 to float64"),
        ([torch.ones(4, 3), 2.5, torch.exp], "an operation changed from tanh to exp"),
        ([torch.ones(3, 4).t()], "a layout changed from dimension order (0, 1) to (1, 0)"),
    ],
)
def test_recompiles_have_causes(arguments, reason):
    compiled = torch.compile(scaled)
    compiled(torch.ones(4, 3))
    compiled(*arguments)
    report = torch.explain(compiled)(torch.ones(4, 3))
    (recompile,) = report.recompiles
    assert (recompile.reason, recompile.source.line) == (reason, line_of(scaled, 1))
    assert recompile.remedy != reasons.OTHERWISE and str(recompile) in str(report)


def test_the_graphs_of_a_first_call_are_not_recompiles():
    compiled, arguments = torch.compile(eventful), (torch.ones(4), torch.zeros(4, 4))
    compiled(*arguments)
    assert torch.stats(compiled).graphs_compiled > 1
    assert torch.explain(compiled)(*arguments).recompiles == []


def test_the_ir_after_each_pass():
    passes = torch.explain(lambda x: x.t().exp().sum(1))(torch.ones(8, 9)).passes
    assert " ".join(each.name for each in passes) == (
        "remove_dead_nodes map_views simplify reshape_reductions remove_dead_nodes "
        "drop_overwritten write_in_place lower fuse"
    )
    assert "as_strided" in passes[0].text and "as_strided" not in passes[-3].text
    assert "sum=" in passes[-1].text


class Tags(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.found = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))


def test_the_page_draws_groups_and_escapes_the_users_text(tmp_path):
    names = {}
    exec(compile("f = lambda x: (x.exp() * x).frexp()[0].sum()", "<blink>.py", "exec"), names)
    names["f"].__name__ = "<marquee>"
    report = torch.explain(names["f"])(torch.ones(6, requires_grad=True))
    report.save_html(tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text(encoding="utf-8")
    tags = Tags(text).found
    assert not {"script", "link", "blink", "marquee"} & {tag for tag, _ in tags}
    assert "&lt;blink&gt;.py:1" in text and "http" not in text
    boxes = [attributes["class"] for tag, attributes in tags if tag == "rect"]
    assert boxes.count("kernel") == len(report.kernels) + len(report.backward.kernels)
    assert all(html.escape(kernel.loops) in text for kernel in report.kernels)


class Doubler(torch.nn.Module):
    def forward(self, x):
        return x * 2

    @torch.compile
    def halve(self, x):
        return x / 2


def test_stats_of_methods_and_modules():
    wrapped, in_place = torch.compile(Doubler()), Doubler()
    in_place.compile()
    for compiled in (wrapped, in_place, in_place.halve):
        for _ in range(3):
            compiled(torch.ones(2))
        assert (torch.stats(compiled).calls, torch.stats(compiled).graphs_compiled) == (3, 1)
    for plain in (Doubler(), scaled, 3):
        with pytest.raises(TypeError, match="what compile returned"):
            torch.stats(plain)


def test_stats_count_backward_but_no_cached_kernel():
    def kernels_compiled():
        compiled = torch.compile(lambda x: (x * 0.8137).sin())
        result = compiled(torch.ones(11, requires_grad=True))
        forward = torch.stats(compiled).kernels_compiled
        result.sum().backward()
        return forward, torch.stats(compiled).kernels_compiled

    assert [kernels_compiled(), kernels_compiled()] == [(1, 2), (0, 0)]


def test_nested_and_abandoned_calls_count(monkeypatch):
    monkeypatch.setattr(cache, "PATIENCE", 3)
    inner = torch.compile(lambda x: x + 1)
    outer = torch.compile(lambda x: inner(inner(x)), dynamic=False)
    with pytest.warns(CompilerWarning, match="runs eagerly.*a size changed") as caught:
        for size in range(2, 8):
            assert outer(torch.zeros(size)).tolist() == [2] * size
    assert (torch.stats(outer).calls, torch.stats(inner).calls, len(caught)) == (6, 12, 1)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_foreign_arrays_warn_once(library):
    x = pytest.importorskip(library).ones(3)
    compiled = torch.compile(functools.partial(lambda given: given["x"] * 2))  # No plain function.
    with pytest.warns(CompilerWarning, match="nothing was compiled") as caught:
        assert [compiled({"x": x}).tolist() for _ in range(3)] == [[2, 2, 2]] * 3
    assert [each.filename for each in caught] == [__file__]


def test_views_and_python_values_do_not_warn():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert torch.compile(lambda x, unused: x.t())(torch.ones(2, 3), np.ones(1)).shape == (3, 2)
        assert torch.compile(lambda x: x.tolist())(torch.ones(1)) == [1]
        assert torch.compile(torch.from_numpy)(np.ones(1)).item() == 1
        assert torch.compile(lambda x: (torch.tensor(x) * 2).item())(np.ones(1)) == 2


def test_a_failing_compiler_warns_once_for_each_function(monkeypatch):
    monkeypatch.setattr(pipeline, "run_passes", lambda *args, **options: 1 / 0)
    with pytest.warns(CompilerWarning, match="ZeroDivisionError.*interpreted") as caught:
        for compiled in (torch.compile(torch.square), torch.compile(torch.square)):
            for shape in ((2,), (2, 2)):
                x = torch.full(shape, 3.0, requires_grad=True)
                compiled(x).sum().backward()
                assert (x.grad == 6).all()
    assert len(caught) == 2


def test_costs_name_each_line_and_its_kind_of_work(monkeypatch):
    def program(x):
        y = x @ x
        z = torch.linalg.eigvalsh(y)
        return z.exp().sum()

    clock, kernel = [0.0], PRIMITIVES["eigvalsh"].kernel

    def slow(*args, **kwargs):
        clock[0] += 1000
        return kernel(*args, **kwargs)

    def now():
        clock[0] += 1
        return clock[0]

    monkeypatch.setattr(PRIMITIVES["eigvalsh"], "kernel", slow)
    monkeypatch.setattr(costs, "time", types.SimpleNamespace(perf_counter=now))
    report, first = torch.explain(program)(torch.eye(200)), program.__code__.co_firstlineno
    lines = {cost.what: [each.line - first for each in cost.lines] for cost in report.costs}
    assert (lines["a matrix product"], lines["eigvalsh"]) == ([1], [2])
    assert report.costs[0].what == "eigvalsh"
    assert f"What took longest\n  eigvalsh at test_explain.py:{first + 2}, " in str(report)
    assert "What took longest" not in str(torch.explain(program)(torch.eye(8)))
