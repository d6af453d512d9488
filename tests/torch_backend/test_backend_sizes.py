"""New sizes are bound to a symbolic trace, and give what PyTorch does."""

import itertools

import pytest

torch = pytest.importorskip("torch")

from torch.testing import assert_close  # noqa: E402

from stridewise._torch_backend import dynamic, regions  # noqa: E402

F = torch.nn.functional


@pytest.fixture
def traces(monkeypatch):
    """The type of each tracer that a region is given."""
    seen, trace = [], regions.Region._trace

    def noted(region, tracer, stand_ins):
        seen.append(type(tracer))
        return trace(region, tracer, stand_ins)

    monkeypatch.setattr(regions.Region, "_trace", noted)
    return seen


def test_training_at_new_lengths_traces_nothing(compile, traces, fallbacks):
    table, weight = torch.randn(30, 8, requires_grad=True), torch.randn(8, 8, requires_grad=True)

    def loss(tokens):
        x = F.layer_norm(table[tokens] + table[torch.arange(tokens.size(1))], (8,))
        heads = (x @ weight).unflatten(-1, (2, 4)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return mixed.transpose(1, 2).flatten(2).square().mean(1).sum()

    compiled = compile(loss, dynamic=True)
    for length in (11, 13, 12, 17, 29, 20):
        if length == 12:
            traces.clear()
        tokens = torch.randint(30, (3, length))
        results = [
            [y := f(tokens), *torch.autograd.grad(y, (table, weight))] for f in (compiled, loss)
        ]
        assert_close(*results, atol=1e-4, rtol=1e-4)
    assert not traces
    with pytest.raises(IndexError, match="out of bounds"):
        compiled(torch.full((3, 14), 30))


def test_a_cache_that_grows_is_traced_a_few_times(compile, traces):
    def step(cache, row):
        cache = torch.cat([cache, row])
        return cache, (row @ cache.T / cache.size(0) ** 0.5).softmax(-1) @ cache

    compiled, cache = compile(step, dynamic=True), torch.randn(0, 4)
    for _ in range(40):
        expected = step(cache, row := torch.randn(1, 4))
        assert_close(compiled(cache, row), expected)
        cache = expected[0]
    assert len(traces) < 16


def test_a_changing_position_is_written_in_place(compile, traces):
    def write(cache, row, position):
        cache[position] = row * position
        return cache[: position + 1].sum(0)

    compiled, ours, theirs = compile(write, dynamic=True), torch.zeros(30, 4), torch.zeros(30, 4)
    for position in [*range(30), 1, 4]:
        row = torch.randn(4)
        assert_close(compiled(ours, row, position), write(theirs, row, position))
    assert_close(ours, theirs)
    assert len(traces) < 20


def mixed(a, b):
    joined = torch.cat([a, b.flip(0)])[1:7:2]
    return a @ b.T, joined.sum(0), (a.t().reshape(-1) * b.size(0))[::3] + 1, a[-2:].exp()


def region_of(function, *examples):
    """A region that has no guards of PyTorch's before it, so that it meets every size."""
    graph = torch.fx.experimental.proxy_tensor.make_fx(function, tracing_mode="symbolic")(*examples)
    return regions.Region(graph.graph, lambda fallback: None)


def test_sizes_that_cross_zero_one_and_each_other(traces, monkeypatch):
    monkeypatch.setattr(dynamic, "FREE_ATTEMPTS", 1000)
    torch.manual_seed(0)
    region = region_of(mixed, torch.randn(9, 5), torch.randn(8, 5))
    sizes = [(9, 9, 4), (10, 10, 5), *itertools.product((11, 3, 1, 0, 12), (11, 1, 12), (5, 11))]
    for rows, others, width in sizes:
        a, b = torch.randn(rows, width), torch.randn(others, width)
        assert_close(region([a, b]), mixed(a, b), atol=1e-4, rtol=1e-4)
    assert traces.count(regions.RegionTracer) < len(sizes) - 5


def test_other_layouts_and_dtypes_are_not_taken_for_new_sizes(traces):
    def double(x):
        return (x * 2,)

    region, whole = region_of(double, torch.randn(5, 4)), torch.randn(20, 20)
    for rows in range(5, 9):
        plain = torch.randn(rows, 4)
        for x in (plain, whole[:rows, :4], whole[:4, :rows].T, plain[0].expand(rows, 4)):
            assert_close(region([x]), double(x))
    assert_close(region([x := torch.randn(9, 4)._neg_view()]), double(x))
    assert traces.count(regions.RegionTracer) <= 9


def test_a_region_that_cannot_have_symbols_is_traced_at_each_size(compile, traces, monkeypatch):
    monkeypatch.setattr("stridewise.capture.compile.graphs.Compiler.resizable", lambda *args: None)
    compiled = compile(lambda x: x.exp(), dynamic=True)
    for size in range(2, 12):
        assert_close(compiled(x := torch.randn(size)), x.exp())
    assert traces.count(regions.RegionTracer) == 10 and traces.count(dynamic.SymbolicTracer) == 3
