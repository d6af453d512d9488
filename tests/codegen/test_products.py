import itertools

import llvmlite.binding as binding
import numpy as np
import pytest

import stridewise as torch
from stridewise.codegen.cpu import jit
from stridewise.codegen.cpu.executable import Executable
from stridewise.codegen.cpu.target import Target
from stridewise.nn import functional as F
from stridewise.passes.pipeline import CPU_PASSES, optimise
from tests.compiled import assert_compiles, graphs_of, whole
from tools import fuzz_products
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


@pytest.mark.parametrize("machine", MACHINES)
def test_a_weights_gradient_whose_last_block_is_short(machine):
    rng, single, sizes = np.random.default_rng(4), torch.float32, [(259, 131, 45), (2050, 200, 40)]
    with compiling_for(machine), fenced_memory(at_end=True):
        check([
            (matrix(rng, (m, k), "columns", single), matrix(rng, (k, n), "rows", single))
            for m, k, n in sizes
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


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_weights_get_no_float32_copy(dtype):
    rng = np.random.default_rng(4)
    weight = matrix(rng, (200, 300), "rows", dtype)
    for rows in (1, 40):
        x = matrix(rng, (rows, 300), "rows", dtype)
        for layer in (lambda x, w: F.linear(x, w, w[:, 0]), lambda x, w: w @ x.t()):
            assert torch.equal(torch.compile(layer)(x, weight), layer(x, weight))
            (compiled,) = torch.explain(layer)(x, weight).compiled
            assert compiled.runner.arena_bytes < weight.numel()


def test_a_write_behind_autograd_reaches_the_next_call():
    layer, x = torch.nn.Linear(40, 70, bias=False), torch.ones(30, 40)
    compiled = torch.compile(layer)
    with torch.no_grad():
        for step in range(6):
            if step % 2:
                layer.weight.data.fill_(step)
            else:
                layer.weight.detach().numpy()[...] = step
            assert torch.equal(compiled(x), torch.full((30, 70), 40.0 * step))


def test_an_epilogue_may_overwrite_anything_but_a_factor():
    def update(a, b, c):
        c -= a @ b
        a.copy_(a @ b)
        b += b @ b

    assert_compiles(update, *[whole(70, 70, seed=seed) for seed in range(3)], exact=True)


def test_the_steps_of_an_unrolled_loop_share_their_code():
    def recur(steps, weight):
        state, states = steps[0], []
        for step in steps:
            states.append(state := (step + state @ weight) % 5)
        return torch.stack(states)

    arguments = whole(20, 3, 21), whole(21, 21, seed=1)
    assert_compiles(recur, *arguments, exact=True)
    assert len({kernel.source for kernel in torch.explain(recur)(*arguments).kernels}) <= 4


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize("seed", range(12))
def test_random_products(seed):
    fuzz_products.check(seed)


def test_objects_are_emitted_for_aarch64():
    def model(x, filters, weight):
        tokens = F.conv2d(x, filters, padding=1).relu().flatten(2) @ weight
        return F.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True)

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = Target("aarch64-unknown-linux-gnu", "generic", "+neon", 128, is_loaded=False)
    (graph,) = graphs_of(model, whole(2, 5, 6, 6), whole(20, 5, 3, 3), whole(36, 24))
    executable = Executable(optimise(graph, CPU_PASSES), target=target)
    heavy = [x for step, x in executable.kernels.items() if step.name.startswith(("dot", "att"))]
    assert len(heavy) == 3
    for machine in heavy:
        assert "fmla" in jit.assembly(machine.source, target)
        assert jit.object_code(machine.source, target)[18] == 183  # ELF's number for AArch64.


@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_long_sums_keep_their_precision(layout):
    depth = 200_000
    weights = torch.full((depth, 300) if layout == "rows" else (300, depth), 0.1)
    result = torch.compile(torch.matmul)(
        torch.ones(depth), weights if layout == "rows" else weights.t()
    )
    torch.testing.assert_close(result, torch.full((300,), depth / 10), rtol=2e-5, atol=0)


def repeat_heads(x, times):
    return x[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)


@pytest.mark.parametrize("left", [(2, 6, 1, 8), (2, 6, 5, 8), (6, 3, 8), (2, 1, 3, 8), (3, 8)])
def test_repeated_heads_are_not_copied(left):
    def scores(query, keys):
        return query @ repeat_heads(keys, 3).mT

    rng, compiled = np.random.default_rng(0), torch.compile(scores)
    query = matrix(rng, left, "rows", torch.float32)
    for length in (9, 10, 23):
        keys = matrix(rng, (2, 2, length, 8), "rows", torch.float32)
        assert torch.equal(compiled(query, keys), scores(query, keys))
    assert [each.ir.name for each in torch.explain(scores)(query, keys).kernels] == ["dot"]


@pytest.mark.parametrize("at_end", [False, True])
def test_a_few_rows_by_a_weight_that_is_beyond_the_cache(at_end):
    rng, compiled = np.random.default_rng(0), torch.compile(torch.matmul)
    with fenced_memory(at_end=at_end):
        weight = matrix(rng, (300, 333), "columns", torch.float32)
        for rows in (14, 7, 2, 45):
            x = matrix(rng, (rows, 300), "rows", torch.float32)
            assert torch.equal(compiled(x, weight), x @ weight)


@pytest.mark.parametrize("depth", [8192, 10_007])
def test_a_long_sum_with_few_tiles_is_shared_among_threads(depth):
    a, b = whole(depth, 5).t(), whole(depth, 16, seed=1)
    assert_compiles(torch.matmul, a, b, exact=True)
    assert torch.explain(torch.matmul)(a, b).kernels[0].loops.startswith("for i < 4, ")
