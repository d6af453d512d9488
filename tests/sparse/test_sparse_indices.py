"""Indices that are bad, or that change, and what is kept of those that do not."""

import numpy as np
import pytest
import scipy.sparse

import stridewise as torch
from stridewise.eager.ops.sparse import structure
from tests.compiled import whole
from tests.sparse.matrices import LAYOUTS, blocks, matrix

MODES = pytest.mark.parametrize("wrap", [lambda f: f, torch.compile], ids=["eager", "compiled"])
USES = {
    "product": lambda a, x: a @ x,
    "transposed": lambda a, x: a.t() @ x,
    "dense": lambda a, x: a.to_dense() @ x,
    "degrees": lambda a, x: torch.sparse.sum(a, 0).to_dense(),
}


def plain_indices(a):
    return a._indices()[1] if a.is_sparse else a._pattern.parts[1]


@pytest.mark.parametrize(
    "build",
    [
        lambda **how: torch.sparse_coo_tensor([[0, 2]], [1.0, 2.0], (2,), **how),
        lambda **how: torch.sparse_coo_tensor([[0, -1]], [1.0, 2.0], (2,), **how),
        lambda **how: torch.sparse_csr_tensor([0, 1, 2], [0, 3], [1.0, 2.0], (2, 3), **how),
        lambda **how: torch.sparse_csr_tensor([0, 3, 2], [0, 1], [1.0, 2.0], (2, 3), **how),
        lambda **how: torch.sparse_csc_tensor([0, 1, 1], [0, 1], [1.0, 2.0], (2, 2), **how),
        lambda **how: torch.sparse_bsr_tensor([0, 1], [2], torch.ones(1, 2, 2), (2, 4), **how),
    ],
)
def test_bad_indices_are_refused_unchecked_too(build):
    with pytest.raises(RuntimeError, match=r"sparse tensor (has the index|must)"):
        build(check_invariants=False)


@MODES
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_write_to_the_indices_is_seen(layout, use, wrap):
    a, x, function = matrix(30, 30, 80, layout), whole(30), wrap(USES[use])
    for _ in range(4):
        function(a, x)
    plain_indices(a).copy_(29 - plain_indices(a))
    assert torch.equal(function(a, x), USES[use](a.clone(), x))
    plain_indices(a).data[5] = 10**6
    with pytest.raises(RuntimeError, match="the index 1000000"):
        function(a, x)


@MODES
@pytest.mark.parametrize("use", ["product", "transposed"])
@pytest.mark.parametrize("width", [1, 20])
def test_a_write_through_numpy_is_seen(use, width, wrap):
    shared = torch.sparse.to_scipy(matrix(30, 30, 80)).copy()
    a, x, function = torch.sparse.from_scipy(shared), whole(30, width), wrap(USES[use])
    for _ in range(4):
        function(a, x)
    shared.indices[:] = 29 - shared.indices
    expected = USES[use](torch.tensor(shared.toarray()), x)
    for part, at, bad in [("indices", 5, 30), ("indices", 0, -1), ("indptr", 7, 2**31 - 1)]:
        assert torch.equal(function(a, x), expected)
        good, getattr(shared, part)[at] = getattr(shared, part)[at], bad
        with pytest.raises(RuntimeError, match="sparse tensor"):
            function(a, x)
        getattr(shared, part)[at] = good


def test_indices_that_a_compiled_call_writes_or_makes():
    def step(indices, values, x):
        before = torch.sparse_coo_tensor(indices, values, (9, 9)) @ x
        indices.add_(1).remainder_(9)
        scale = before.sum().item()  # The write is over by the time of the next product.
        a, flipped = (
            torch.sparse_coo_tensor(i, values, (9, 9)) for i in (indices, indices.flip(0))
        )
        return a @ x * scale, flipped @ (flipped @ x)

    a, x, compiled = matrix(9, 9, 20, "coo"), whole(9), torch.compile(step)
    ours, theirs = a._indices().clone(), a._indices().clone()
    for _ in range(6):
        assert all(map(torch.equal, compiled(ours, a._values(), x), step(theirs, a._values(), x)))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_sums_and_products_of_kept_patterns_break_no_graph(layout):
    def function(a, b, x):
        return (a * 2 + b) @ x, (a @ b) @ x

    compiled, x = torch.compile(function), whole(30)
    for seed in (0, 2):
        a, b = [matrix(30, 30, 80, "csr", seed + at).to_sparse(layout=layout) for at in (0, 1)]
        for _ in range(4):
            assert all(map(torch.equal, compiled(a, b, x), function(a.to_dense(), b.to_dense(), x)))
        plain_indices(b).copy_(29 - plain_indices(b))
        assert all(map(torch.equal, compiled(a, b, x), function(a.to_dense(), b.to_dense(), x)))
    assert torch.stats(compiled).direct_calls and not torch.explain(function)(a, b, x).breaks


@MODES
def test_indices_are_checked_and_sorted_once(wrap):
    a = matrix(30, 20, 80, "coo")
    indices, values, x = a._indices(), a._values().requires_grad_(), whole(20, 3).requires_grad_()

    @wrap
    def step():
        (torch.sparse_coo_tensor(indices, values * 2, (30, 20)) @ x).sum().backward()

    for _ in range(3):
        step()
    with torch.profiler.profile() as profile:
        step()
    names = {event.name for event in profile.events()}
    assert names and not any("ranked" in name or "within" in name for name in names)


def test_calls_are_direct_for_any_pattern_and_count():
    weight = whole(6, 4).requires_grad_()
    layer = torch.compile(lambda a, x: torch.mm(a, x @ weight) + (x.t() @ a.t()).t()[:, :4])
    for seed in range(14):
        a, x = matrix(40, 40, 100 + 9 * seed, "coo", seed), whole(40, 6, seed=seed)
        before, full = torch.stats(layer).direct_calls, a.to_dense()
        got, expected = layer(a, x), full @ (x @ weight) + (full @ x)[:, :4]
        assert torch.equal(got, expected)
        assert torch.equal(
            *[torch.autograd.grad(each.sum(), weight)[0] for each in (got, expected)]
        )
    assert torch.stats(layer).direct_calls > before


@pytest.mark.parametrize("optimizer", ["SparseAdam", "SGD", "Adagrad"])
def test_a_step_on_a_table_is_direct_and_costs_its_rows(optimizer):
    def training(wrap):
        table = torch.nn.Embedding(5000, 4, sparse=True, _weight=whole(5000, 4))
        rule = getattr(torch.optim, optimizer)(table.parameters(), lr=0.125)

        @wrap
        def step(rows):
            rule.zero_grad()
            table(rows).square().sum().backward()
            rule.step()

        for seed in range(7):
            step(whole(12, seed=seed).long().abs())
        return step, table.weight

    (compiled, got), (step, expected) = training(torch.compile), training(lambda f: f)
    torch.testing.assert_close((got, got.grad), (expected, expected.grad))
    assert torch.stats(compiled).direct_calls
    with torch.profiler.profile(profile_memory=True) as profile:
        step(torch.tensor([1, 2]))
    assert max(event.cpu_memory_usage for event in profile.events()) < 5000


@pytest.mark.parametrize("form", ["csr", "csc", "bsr", "coo"])
def test_scipy_shares_memory_both_ways(form):
    source = blocks(3, 4, (2, 2)) if form == "bsr" else matrix(6, 8, 20, form)
    shared = torch.sparse.to_scipy(source)
    back = torch.sparse.from_scipy(shared)
    assert (shared.format, back.layout) == (form, source.layout)
    shared.data *= 2
    for each in (source, back):
        assert np.array_equal(each.to_dense().numpy(), shared.toarray())
    if form != "coo":
        assert np.shares_memory(shared.indices, plain_indices(back).numpy())


def test_scipy_arrays_are_tidied_in_a_copy():
    untidy = scipy.sparse.csr_matrix(([1.0, 2.0, -4.0], [1, 0, 1], [0, 3]), (1, 2))
    assert torch.sparse.from_scipy(untidy).abs().values().tolist() == [2, 3]
    assert untidy.indices.tolist() == [1, 0, 1]
    assert torch.sparse.from_scipy(scipy.sparse.eye_array(3)).is_sparse_csr


def test_wide_indices_are_kept_wide():
    grouping = structure.matrix_keys((torch.tensor([[1], [2**33]]),), torch.Size([2, 2**34]))
    assert [each.tolist() for each in grouping] == [[1], [2**33]]
