"""Generated sorts, selections and searches. Every position is that of eager mode."""

import numpy as np
import pytest

import stridewise as torch
from stridewise.codegen.cpu.irregular.networks import comparators
from tests.codegen.irregular import assert_generated, awkward, indices, on_threads
from tests.compiled import assert_same, compilations, noise

WIDTHS = [torch.float32, torch.float64]


@pytest.mark.parametrize("size", range(1, 14))
def test_a_network_sorts_all_zeros_and_ones(size):
    columns = [np.arange(2**size) >> bit & 1 for bit in range(size)]
    for low, high in comparators(size):
        columns[low], columns[high] = columns[low] & columns[high], columns[low] | columns[high]
    assert (np.diff(columns, axis=0) >= 0).all()


@pytest.mark.parametrize("dtype", WIDTHS)
@pytest.mark.parametrize(
    ("shape", "dim"), [((21, 9), 1), ((5, 19), 0), ((3, 70), 1), ((300, 2), 0), ((1500,), 0)]
)
def test_ties_nan_and_zeros(shape, dim, dtype):
    def ranks(x):
        return *x.sort(dim, descending=True), *x.topk(3, dim, largest=False), *x.kthvalue(4, dim)

    assert_generated(ranks, awkward(*shape, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.int64, torch.half])
def test_other_dtypes(dtype):
    x = awkward(9, 45, dtype=dtype)
    assert_generated(lambda x: (x.argsort(1), *x.topk(2, 1), x.argsort(0, descending=True)), x)


@pytest.mark.parametrize("dtype", WIDTHS)
def test_selection_from_long_rows(dtype):
    rising = torch.arange(5000.0)
    rows = [noise(5000), awkward(5000), awkward(5000, spread=900), rising, -rising, rising * 0]
    x = torch.stack(rows).to(dtype)
    assert_generated(lambda x: (*x.topk(40), *x.topk(1), *x.kthvalue(3000), *x.median(1)), x)


def test_eager_mode_takes_the_earliest_of_equal_elements():
    x = awkward(8, 300)
    for largest in (False, True):
        expected = x.argsort(descending=largest)
        assert torch.equal(x.topk(20, largest=largest).indices, expected[:, :20])
    assert torch.equal(x.kthvalue(100).indices, x.argsort()[:, 99])


def test_wide_keys_that_differ_only_in_their_last_bits():
    close = 1 + torch.tensor(np.random.default_rng(0).integers(0, 90, 700)).double() * 2**-52
    extremes = torch.tensor([2**63 - 1, -(2**63), 0])
    floats = torch.cat([close, -close, torch.tensor([1e300, -1e300]).double()])
    assert_generated(lambda x: (x.argsort(), x.topk(90).indices), floats)
    assert_generated(lambda x: x.argsort(), torch.cat([awkward(99, dtype=torch.int64), extremes]))


def test_strided_rows_and_constants():
    def ranks(x):
        return x[:, ::2].argsort(2), x[:, 0, :7].argsort(1), x.mT.topk(2), x.new_ones(5).argsort()

    assert_generated(ranks, awkward(6, 40, 50))


@pytest.mark.parametrize("size", [12, 200])
def test_a_rank_can_change_without_compiling(size):
    compiled, x = torch.compile(lambda x, k: x.kthvalue(k)), awkward(9, size)
    for k in (3, 5, 1, 12, 7):
        assert_same(compiled(x, k), x.kthvalue(k), exact=True)
    assert compilations(compiled) == 2


def test_one_kernel_serves_every_size():
    def ranks(x):
        return *x.sort(), *x.topk(2), *x.median(1)

    compiled = torch.compile(ranks)
    for shape in [(40, 50), (45, 57), (2, 3), (33, 700), (300, 17)]:
        assert_same(compiled(awkward(*shape)), ranks(awkward(*shape)), exact=True)
    assert compilations(compiled) == 2


@pytest.mark.parametrize("shape", [(1,), (20,), (333,), (4, 70)])
def test_binary_search(shape):
    def search(edges, values):
        return torch.searchsorted(edges, values), torch.searchsorted(edges, values, right=True)

    edges = awkward(*shape, spread=40).sort().values
    assert_generated(search, edges, awkward(*shape[:-1], 150, seed=1, spread=45))


@pytest.mark.parametrize("count", [0, 5, 100])
def test_membership(count):
    assert_generated(torch.isin, awkward(7, 30, spread=90), awkward(count, seed=1, spread=90))


def test_sampling_draws_what_eager_mode_does():
    def sample(logits):
        weights = logits.softmax(-1)
        return weights.multinomial(1), weights.multinomial(5), weights.multinomial(9, True)

    def seeded(function):
        torch.manual_seed(0)
        return function(noise(6, 200))

    assert_same(seeded(torch.compile(sample)), seeded(sample))


@pytest.mark.parametrize(
    ("dtype", "spread"),
    [
        (torch.int64, 0),
        (torch.int64, 900),
        (torch.int32, 10**6),
        (torch.float64, 10**4),
        (torch.float32, 50),
    ],
)
def test_threads_share_one_long_row(dtype, spread):
    x = awkward(70_001, dtype=dtype, spread=spread)
    x = x / 3 if dtype.is_floating_point else x
    for threads in (1, 3):
        assert_same(on_threads(threads, torch.argsort, x), x.argsort())


@pytest.mark.parametrize("dtype", WIDTHS)
def test_a_median_is_the_first_nan(dtype):
    assert_generated(
        lambda x: (*x.median(0), *x.median(1), x.median()), awkward(9, 50, dtype=dtype)
    )


@pytest.mark.parametrize("length", [3, 32, 70, 256])
def test_short_tables(length):
    def look_up(table, at):
        odd = table[1:, 1::2][0, at % (length // 2)]
        return table[0][at], table.int().gather(1, at.abs() % length), odd

    assert_generated(look_up, 99 * noise(3, length), indices(2 * length, 3, 53) - length)


def test_classes_that_come_from_a_sort_need_no_check():
    def route(x, classes):
        return torch.nn.functional.one_hot(x.topk(2).indices, classes)

    assert not assert_generated(route, noise(9, 6), 6).splits
    with pytest.raises(RuntimeError, match="smaller than num_classes"):
        torch.compile(route)(noise(9, 6), 3)
