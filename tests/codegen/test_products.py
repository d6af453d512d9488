import itertools

import numpy as np
import pytest

import stridewise as torch
from tools.fuzz_machines import MACHINES, compiling_for, fenced_memory

SIZES = [
    (1, 1, 1),
    (1, 300, 1),
    (1, 19, 70),
    (3, 8, 33),
    (70, 21, 1),
    (5, 1, 7),
    (13, 257, 17),
    (50, 530, 270),
]


def matrix(rng, shape, layout, dtype):
    """Whole numbers, so that every order of summing gives the same result."""
    *batch, rows, columns = shape
    stored = {"rows": (rows, columns), "columns": (columns, rows), "gaps": (rows, 2 * columns)}
    tensor = torch.tensor(rng.integers(-4, 5, (*batch, *stored[layout])), dtype=dtype)
    return {"rows": tensor, "columns": tensor.mT, "gaps": tensor[..., ::2]}[layout]


def products(pairs):
    return [a @ b for a, b in pairs]


def check(pairs):
    for got, expected in zip(torch.compile(products)(pairs), products(pairs)):
        assert got.stride() == expected.stride() and torch.equal(got, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("at_end", [False, True])
def test_every_layout_at_odd_sizes_stays_inside_its_memory(dtype, at_end):
    rng, layouts = np.random.default_rng(0), ("rows", "columns", "gaps")
    with fenced_memory(at_end=at_end):
        check([
            (matrix(rng, (m, k), a, dtype), matrix(rng, (k, n), b, dtype))
            for (m, k, n), a, b in itertools.product(SIZES, layouts, layouts)
        ])  # fmt: skip


@pytest.mark.parametrize("machine", MACHINES)
def test_every_vector_width(machine):
    rng, sizes = np.random.default_rng(1), [(2, 19, 70), (50, 260, 70)]
    with compiling_for(machine):
        check([
            (matrix(rng, (m, k), "rows", torch.float32), matrix(rng, (k, n), b, torch.float32))
            for (m, k, n), b in itertools.product(sizes, ("rows", "columns"))
        ])  # fmt: skip


def test_batches_broadcast():
    rng = np.random.default_rng(2)
    a, b = (
        matrix(rng, (2, 1, 9, 5), "rows", torch.float32),
        matrix(rng, (3, 5, 20), "columns", torch.float32),
    )
    check(
        [
            (a, b),
            (a[0, 0], b),
            (a, b[0, :, 0]),
            (a[1:, :, 2:].expand(4, 3, 7, 5), b),
            (a[..., :0], b[:, :0]),
        ]
    )


def test_changing_sizes_share_code():
    rng, compiled = np.random.default_rng(3), torch.compile(lambda a, b: (a @ b).relu() @ b.t())
    for size in range(2, 80, 7):
        a, b = (matrix(rng, shape, "rows", torch.float32) for shape in ((size, 12), (12, size + 3)))
        assert torch.equal(compiled(a, b), (a @ b).relu() @ b.t())
    assert torch.stats(compiled).graphs_compiled == 2


def test_no_bit_depends_on_the_number_of_threads():
    a, b, before, results = (
        torch.randn(200, 300),
        torch.randn(300, 190),
        torch.get_num_threads(),
        [],
    )
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            results.append(torch.compile(products)([(a, b), (a[:2], b), (a[:2], a.t())]))
    finally:
        torch.set_num_threads(before)
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


def test_infinities_and_nan_stay_in_their_row_and_column():
    a, b = torch.ones(7, 9), torch.ones(9, 21)
    a[6, 8], b[0, 20] = float("inf"), float("nan")
    for pair in ((a, b), (a[5:], b), (a[5:], b.t().contiguous().t())):
        torch.testing.assert_close(
            torch.compile(torch.matmul)(*pair), torch.matmul(*pair), equal_nan=True
        )


def test_only_other_dtypes_fall_back():
    report = torch.explain(lambda a: (a @ a, a.long() @ a.long()))(torch.ones(3, 3))
    assert (len(report.products), [each.op for each in report.fallbacks]) == (1, ["matmul"])
