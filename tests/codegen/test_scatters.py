"""Generated scatters and histograms, and results whose sizes depend on values."""

import pytest

import stridewise as torch
from tests.codegen.irregular import assert_generated, awkward, indices, on_threads
from tests.compiled import assert_same, compilations, noise, outcome, whole


@pytest.mark.parametrize("width", [(), (3,), (4,), (40,), (4, 8)])
def test_updates_keep_the_order_of_eager_mode(width):
    def scatters(x, at, values):
        return x.index_add(0, at, values.sin() * 0 + values), x.index_copy(0, at, values)

    assert_generated(scatters, noise(150, *width), indices(150, 700), noise(700, *width, seed=1))


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amax", "amin"])
def test_reductions(reduce, dim):
    def scatter(x, at, values):
        return x.scatter_reduce(dim, at, values, reduce, include_self=False)

    assert_generated(scatter, whole(21, 23), indices(9, 20, 19), awkward(20, 19) + 0.5)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.bfloat16])
def test_other_dtypes_in_place(dtype):
    def scatter(x, at, values):
        x = x.clone()
        x[1:].scatter_reduce_(0, at, values, "amax")
        return x.scatter_(0, at[:5], values[:5])

    assert_generated(
        scatter, whole(12, dtype=dtype), indices(9, 50), whole(50, seed=1, dtype=dtype)
    )


@pytest.mark.parametrize(("bins", "count", "width"), [(7, 70_001, ()), (900, 3000, (32,))])
def test_no_result_depends_on_the_number_of_threads(bins, count, width):
    def sums(at, values):
        return values.new_zeros(bins, *width).index_add_(0, at, values)

    operands = indices(bins, count), noise(count, *width)
    first, *others = [on_threads(threads, sums, *operands) for threads in (1, 2, 7)]
    assert_same(others, [first, first], exact=True)
    torch.testing.assert_close(first, sums(*operands), atol=1e-3, rtol=1e-4)


def test_a_crowded_target_is_copied_for_the_threads():
    def crowd(x, at, values):
        x = x.clone()
        x[2:].index_add_(0, at, values)
        return x, x.scatter_reduce(0, at, values, "amin")

    report = assert_generated(crowd, -torch.zeros(12), indices(8, 40_003), whole(40_003))
    assert any(kernel.loops.startswith("for i < 2, j < 20002") for kernel in report.kernels)


def test_histograms():
    def histograms(x, edges):
        buckets = torch.bucketize(x, edges)
        counts = buckets.bincount(minlength=10), buckets.bincount(x.nan_to_num(0, 0, 0), 12)
        return *counts, x.histc(7, -3, 4), *x.histogram(5, range=(-2, 5))

    assert_generated(histograms, awkward(500), torch.arange(-4.0, 5))
    assert_generated(lambda x: (x.histc(9), *x.histogram(4)), noise(500))


def test_a_bad_histogram_raises_as_it_does_eagerly():
    for function, x in [(torch.bincount, torch.tensor([1, -1])), (torch.histc, awkward(500))]:
        assert outcome(torch.compile(function), x) is outcome(function, x) is RuntimeError


def test_bincount_is_called_directly_while_minlength_suffices():
    compiled = torch.compile(lambda x: x.bincount(minlength=20) * 2)
    for seed, limit in enumerate([20, 5, 9, 12, 30]):
        x = indices(limit, 100, seed=seed)
        assert_same(compiled(x), x.bincount(minlength=20) * 2)
    assert torch.stats(compiled).direct_calls == 2


@pytest.mark.parametrize("threshold", [-9, 0, 5, 99])
def test_masks(threshold):
    def chosen(x):
        mask = x.nan_to_num(0, 0, 0) > threshold
        written = x.clone()
        written[mask] = x[mask] * 2
        return (
            written,
            mask.nonzero(),
            *torch.where(mask.t()),
            x.masked_select(mask[0]),
            x[mask[:, 0]],
        )

    x = awkward(13, 11)
    assert_same(torch.compile(chosen)(x), chosen(x), exact=True)
    assert not torch.explain(chosen)(x).fallbacks


@pytest.mark.parametrize("size", [3, 500])
def test_nonzero_static(size):
    assert_generated(lambda x: x.nonzero_static(size=size), whole(9, 20))


def routed(x, weights):
    chosen, out = (x[:, :3] + torch.arange(3) / 4).argmax(1), torch.zeros_like(x)
    for expert, weight in enumerate(weights):
        (tokens,) = torch.where(chosen == expert)
        out.index_add_(0, tokens, x[tokens] @ weight)
    return out


def test_a_size_that_depends_on_values_is_not_compiled_each_time():
    compiled, weights, counts = torch.compile(routed), whole(3, 8, 8), []
    for seed in range(30):
        x = whole(90, 8, seed=seed)
        assert_same(compiled(x, weights), routed(x, weights))
        counts.append(compilations(compiled))
    assert counts[-1] == counts[15] <= 8


def test_routing_is_direct_while_the_counts_repeat():
    compiled, weights, x = torch.compile(routed), whole(3, 8, 8), whole(90, 8)
    for given in [x, x, x, x.flip(0), x + 2, whole(90, 8, seed=1), x]:
        assert_same(compiled(given, weights), routed(given, weights))
    assert torch.stats(compiled).direct_calls >= 3


def by_count(x, weights):
    chosen = x[x[:, 0] > 0]
    return chosen[: len(chosen) // 2] * len(chosen), chosen.shape, x + (chosen.shape[0] > 40)


def counts_in_tensors(x, weights):
    first = torch.tensor([len(x[x[:, 0] > 0]) // 2])
    return x[first], torch.tensor([len(x[x[:, 1] > 0]) * 0.5, len(x)])


def masked_twice(x, weights):
    out = x.clone()
    out[x > 0] = x[x > 0] * 2 + (x * 3)[x > 0]
    return out, x.long().unique(), x[0].repeat_interleave(x[1].abs().long() + 1)


def masked_gradient(x, weights):
    weight = weights[0].detach().requires_grad_()
    return torch.autograd.grad((x @ weight).relu()[x[:, 0] > 0].square().sum(), weight)


@pytest.mark.parametrize(
    "function", [routed, by_count, counts_in_tensors, masked_twice, masked_gradient]
)
@pytest.mark.parametrize("growth", [0, 1])
def test_a_direct_call_serves_counts_that_it_has_not_seen(function, growth):
    compiled, weights = torch.compile(function), whole(3, 8, 8)
    for seed in range(24):
        x = whole(90 + growth * seed, 8, seed=seed)
        assert_same(compiled(x, weights), function(x, weights))
    assert torch.stats(compiled).direct_calls >= 8
    for chosen in (0, 1, 2, 90):  # The first two are constants to the compiler.
        x = -whole(90, 8).abs()
        x[:chosen, 0] = 1
        assert_same(compiled(x, weights), function(x, weights))


def test_the_backward_pass_of_a_direct_call_has_its_count():
    def loss(x, weight):
        mask = x[:, 0] > 0
        return ((x @ weight).relu()[mask] - x[mask]).square().sum()

    compiled, weight = torch.compile(loss), whole(8, 8).requires_grad_()
    for seed in range(16):
        x = whole(90, 8, seed=seed)
        assert_same(*[torch.autograd.grad(each(x, weight), weight) for each in (compiled, loss)])
    assert torch.stats(compiled).direct_calls >= 8


@pytest.mark.parametrize("name", ["unique", "unique_consecutive"])
@pytest.mark.parametrize("dim", [None, 0])
def test_distinct_elements(name, dim):
    def distinct(x):
        find = getattr(x, name)
        return find(dim=dim), *find(dim=dim, return_inverse=True, return_counts=True)

    x = awkward(60, 2, spread=1)
    assert_same(torch.compile(distinct)(x), distinct(x), exact=True)
    assert not torch.explain(distinct)(x).fallbacks


def test_repeats_that_are_data():
    def repeat(x, counts, total=None):
        return x.repeat_interleave(counts, 0, output_size=total)

    x, counts = noise(30, 2), indices(4, 30)
    assert_generated(repeat, x, counts.int(), int(counts.sum()))
    for arguments in [(counts,), (counts * 0,), (counts - 1,), (counts, 5)]:
        assert_same(outcome(torch.compile(repeat), x, *arguments), outcome(repeat, x, *arguments))


@pytest.mark.parametrize("columns", [1, 3])
def test_distinct_rows_of_a_transposed_matrix_are_contiguous(columns):
    x = torch.arange(4 * columns).view(columns, 4).t()
    assert torch.compile(lambda x: x.unique_consecutive(dim=0))(x).stride() == (columns, 1)
