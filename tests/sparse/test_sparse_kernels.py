"""Generated segmented reductions, against dense products and eager mode."""

import pytest

import stridewise as torch
import stridewise.nn.functional as F
from tests.compiled import assert_same, compilations, noise, repeated, whole
from tests.sparse.matrices import LAYOUTS, blocks, matrix


def kernels_of(function, *args):
    report = torch.explain(function)(*args)
    assert not (report.breaks or report.fallbacks)
    return report.kernels


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [None, 3, 16, 150])
def test_products_and_their_gradients(layout, width):
    def step(a, x):
        y = a @ x + 1
        by_a, by_x = torch.autograd.grad((y * y.detach().sign()).sum(), (a, x))
        return y.detach(), by_a.to_dense(), by_x

    a = matrix(700, 300, 4000, layout).requires_grad_()
    x = whole(*([300] if width is None else [300, width])).requires_grad_()
    y, by_a, by_x = step(a.detach().to_dense().requires_grad_(), x)
    expected = y, by_a.sparse_mask(a.detach().to_sparse_csr()).to_dense(), by_x
    assert_same(step(a, x), expected, exact=False)
    assert_same(torch.compile(step)(a, x), expected)


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 9, 30), (9, 1, 30), (5, 7, 1), (2, 2, 0), (0, 3, 0)]
)
@pytest.mark.parametrize("width", [0, 1, 2])
def test_degenerate_sizes(shape, width):
    a, x = matrix(*shape, "coo"), whole(shape[1], width)
    assert_same(torch.compile(lambda a, x: a @ x + 1)(a, x), a.to_dense() @ x + 1)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "int64", "int8", "complex64"])
def test_dtypes(dtype):
    dtype = getattr(torch, dtype)
    a, x = matrix(90, 70, 500).to(dtype), whole(70, 5).to(dtype)
    got = torch.compile(lambda a, x: (a @ x, a @ x[:, 0]))(a, x)
    assert all(map(torch.equal, got, (a.to_dense() @ x, a.to_dense() @ x[:, 0])))


@pytest.mark.parametrize("block", [(32, 32), (8, 3), (3, 5), (1, 4), (20, 1)], ids=str)
@pytest.mark.parametrize("batch", [1, 7, 70])
def test_blocks(block, batch):
    def both(w, x, bias):
        return F.linear(x, w, bias).relu(), w @ x.t().contiguous(), x[:, : w.shape[0]] @ w

    w = blocks(2, 40 if block[1] == 1 else 9, block)
    x, bias = whole(batch, w.shape[1]), whole(w.shape[0])
    expected = both(w.to_dense(), x, bias)
    assert_same(both(w, x, bias), expected)
    assert_same(torch.compile(both)(w, x, bias), expected)


def test_gradients_of_blocks():
    def step(w, x):
        by_w, by_x = torch.autograd.grad(F.linear(x, w).square().sum(), (w, x))
        return by_w.to_dense(), by_x

    w = blocks(3, 4, (8, 16), dtype=torch.float64).requires_grad_()
    x = whole(11, 64, dtype=torch.float64).requires_grad_()
    by_w, by_x = step(w.detach().to_dense().requires_grad_(), x)
    for got in (step(w, x), torch.compile(step)(w, x)):
        assert torch.equal(got[0], by_w.sparse_mask(w).to_dense()) and torch.equal(got[1], by_x)


@pytest.mark.parametrize("width", [1, 40])
def test_a_long_row_is_shared_and_threads_change_nothing(width):
    a = matrix(3000, 500, 200_000, "coo", hub=0.6)
    rough, x = a * 0.37, whole(500, width)
    compiled, before = torch.compile(torch.mm), torch.get_num_threads()
    assert torch.equal(compiled(a, x), a.to_dense() @ x)
    assert any("chunk" in kernel.loops for kernel in kernels_of(torch.mm, a, x))
    try:
        results = [(torch.set_num_threads(count), compiled(rough, x))[1] for count in (1, 2, 5)]
    finally:
        torch.set_num_threads(before)
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.parametrize("reduce", ["amax", "amin", "mean"])
def test_other_reductions(reduce):
    a = matrix(3000, 40_000, 200_000, hub=0.6)
    for x in (noise(40_000, 1), noise(40_000, 5)):
        assert_same(torch.compile(torch.sparse.mm)(a, x, reduce), torch.sparse.mm(a, x, reduce))


def banded(rows, offsets, dtype=torch.float32):
    """Now and then an entry is missing, or in another column."""
    heads = torch.arange(rows).repeat_interleave(len(offsets))
    tails = heads + torch.tensor(offsets).repeat(rows)
    tails[100::701] += 9
    is_kept = (tails >= 0) & (tails < rows) & (torch.arange(len(tails)) % 997 != 0)
    places = torch.stack([heads, tails])[:, is_kept]
    values = whole(places.shape[1], dtype=dtype)
    return torch.sparse_coo_tensor(places, values, (rows, rows)).to_sparse_csr()


@pytest.mark.parametrize(
    ("offsets", "dtype"),
    [
        ((-50, -1, 0, 1, 50), torch.float32),
        ((0, 1), torch.float64),
        ((-3, 0, 20), torch.int64),
        (range(-24, 24, 4), torch.bfloat16),
    ],
)
@pytest.mark.parametrize("rows", [2500, 20_000], ids=["found", "foretold"])
def test_bands(offsets, dtype, rows):
    def function(a, x):
        return (a * 2) @ x + x, torch.sparse.mm(a.float(), x.float()[:, None], "amax") + 1, x @ a

    a, x = banded(rows, offsets, dtype), whole(rows, dtype=dtype)
    with torch.use_generated_kernels(False):
        expected = function(a, x)
    assert_same((torch.compile(function)(a, x), function(a, x)), (expected, expected), exact=True)


def test_bands_are_found_ahead_and_again_after_a_write():
    a, x, compiled = banded(20_000, (-7, 0, 1)), whole(20_000), torch.compile(torch.mv, verify=True)
    assert "rows in a band" in kernels_of(torch.mv, a, x)[-1].loops
    for _ in range(2):
        expected = torch.sparse.to_scipy(a.clone()) @ x.numpy()
        assert repeated(compiled, a, x)[-1].tolist() == expected.tolist()
        a.col_indices()[500::61] //= 2


def test_bands_of_any_size():
    compiled = torch.compile(torch.mv, dynamic=True)
    for rows, offsets in [(2500, (-9, -1, 0, 1, 9)), (2600, range(7)), (2700, (0, 1, 40, 41))]:
        a, x = banded(rows, offsets), whole(rows)
        assert torch.equal(compiled(a, x), a.to_dense() @ x)


def test_a_band_that_leaves_the_matrix_is_refused():
    a, x, compiled = banded(2500, (-1, 0, 1)), whole(2500), torch.compile(torch.mv)
    columns = a.col_indices().numpy()
    assert torch.equal(repeated(compiled, a, x)[-1], a.to_dense() @ x)
    columns += 8
    with pytest.raises(RuntimeError, match="sparse"):
        compiled(a, x)


def test_rows_that_are_sampled_from_large_tables():
    mask, x = matrix(40_000, 40_000, 3000), whole(40_000, 64)

    def sample(mask, x):
        return torch.sparse.sampled_addmm(mask, x, x.t()).values()

    assert torch.equal(torch.compile(sample)(mask, x), sample(mask, x))


def test_dense_work_fuses_on_both_sides():
    def layer(starts, columns, weights, x, bias):
        a = torch.sparse_csr_tensor(starts, columns, weights.tanh(), (90, 70))
        return (a @ x + bias).relu()

    a = matrix(90, 70, 500)
    arguments = a.crow_indices(), a.col_indices(), a.values(), noise(70), noise(90)
    (kernel,) = kernels_of(layer, *arguments)
    assert "tanh" in kernel.loops and "maximum" in kernel.loops
    assert_same(torch.compile(layer)(*arguments), layer(*arguments))


def test_an_update_in_place_waits_for_the_product():
    def smooth(a, x):
        x += a @ x

    a, x = matrix(600, 600, 3000), whole(600)
    expected = x + a.to_dense() @ x
    torch.compile(smooth)(a, x)
    assert torch.equal(x, expected)


def test_a_rolled_loop_of_products():
    def iterate(a, x):
        for _ in range(40):
            x = (a.t() @ x).tanh() * 0.1 + x * 0.5
        return x

    a, x = matrix(80, 80, 300) * 0.1, noise(80)
    assert_same(torch.compile(iterate)(a, x), iterate(a, x))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_patterns_and_counts_need_no_compiling(layout):
    compiled, x = torch.compile(lambda a, x: (a @ x).relu()), whole(300, 20)
    for seed in range(3):
        compiled(matrix(200, 300, 900 + 17 * seed, layout, seed), x)
    before = compilations(compiled)
    for seed in range(3, 12):
        a = matrix(200, 300, 500 + 170 * seed, layout, seed)
        assert torch.equal(compiled(a, x), (a.to_dense() @ x).relu())
    assert compilations(compiled) == before


def test_verification_passes():
    a, x = matrix(90, 70, 500) * 0.37, noise(70, 5)

    def function(a, x):
        return a @ x.exp(), torch.sparse.mm(a, x, "amax"), torch.sparse.softmax(a, 1).values()

    assert_same(repeated(torch.compile(function, verify=True), a, x)[-1], function(a, x))


def test_large_eager_products_are_generated():
    a, x = matrix(3000, 500, 60_000, "csc"), whole(500, 8)
    mask = matrix(500, 500, 20_000)
    expected = a @ x, torch.sparse.sampled_addmm(mask, x, x.t()).values()
    with torch.use_generated_kernels(True):
        assert_same((a @ x, torch.sparse.sampled_addmm(mask, x, x.t()).values()), expected)
