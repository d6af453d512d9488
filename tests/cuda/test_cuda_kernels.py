"""Each schedule and each operation of the generated kernels, against eager mode on the CPU."""

import contextlib
import itertools
import math

import numpy as np
import pytest

import stridewise as torch
import stridewise.nn.functional as F
from stridewise.codegen.cuda import facts
from stridewise.eager.core.primitive import PRIMITIVES
from stridewise.eager.cuda.language import TYPES
from stridewise.ir.ops import INSTRUCTIONS
from tests.compiled import as_array, noise, whole
from tests.cuda.comparing import assert_as_on_cpu

pytestmark = pytest.mark.usefixtures("gpu")


def functions_of(function, *args):
    """The CUDA C of each kernel, without the prelude."""
    kernels = torch.explain(function, target="cuda")(*args).kernels
    return [kernel.source.partition("// namespace sw")[2] for kernel in kernels]


def running_mean(x, mean):
    """Every lane reads the old mean, which the first lane overwrites."""
    mean.add_(x.amax(1))
    return x - mean[:, None]


def mirrored_rows(x):
    """Lanes read what other lanes have computed."""
    y = (x - x.amax(1, keepdim=True)).abs().sqrt().floor() % 5
    return y + y.flip(1)


def shifted_in_place(x):
    x[:, 1:] = x[:, :-1] - x.amax(1, keepdim=True)
    return x.sum(1)


def scattered(x, index, values):
    return x.index_add(0, index, values), x.index_copy(0, index[:2], values[:2])


def indices(count, size):
    return torch.tensor([0, size - 1, *np.random.default_rng(0).integers(size, size=count - 2)])


# A function, its arguments, and text that shows which way its kernel went.
CASES = {
    "vectors": (lambda a, b: a * b + 1, lambda: [whole(9, 64), whole(64)], "sw::load<4>"),
    "a tail": (lambda a: a * 2, lambda: [whole(1031)], "if (e < left0)"),
    "mixed widths": (
        lambda a, b: (a + b, a > 1),
        lambda: [whole(70, 8, dtype=torch.float16), whole(70, 8, dtype=torch.int32)],
        "sw::Pack<bool, 4>",
    ),
    "bytes": (lambda a: a + a, lambda: [whole(999, dtype=torch.int8)], "sw::load<16>"),
    "bfloat16": (lambda a: a / 3, lambda: [noise(333, dtype=torch.bfloat16)], "sw::load<8>"),
    "a number alone": (lambda a: a + 1, lambda: [whole()], "point0 >= 1"),
    "padding": (lambda a: F.pad(a, (3, 1, 1, 0), value=7), lambda: [whole(5, 12)], "else {"),
    "tiles": (lambda a, b: b + a.mT, lambda: [whole(2, 45, 70), whole(2, 70, 45)], "tile0[x][y]"),
    "part of a warp": (lambda a: a.sum(1), lambda: [whole(70, 7)], "sw::reduce<8, 1>"),
    "several warps": (lambda a: a - a.amin(1, True), lambda: [noise(5, 777)], "(float*)shared"),
    "columns": (lambda a: a - a.amax(0), lambda: [noise(50, 45)], "sw::reduce<16, 32>"),
    "few columns": (lambda a: a.sum(0), lambda: [whole(200, 6)], "sw::reduce<64, 8>"),
    "everything": (lambda a: (a.sum(), (a > 3).any()), lambda: [whole(70_001)], "sw::reduce<512"),
    "two sums": (lambda a: (a.sum(1), a.abs().sum(1)), lambda: [whole(2, 300)], "total1"),
    "two axes": (lambda a: a.sum((0, 2)), lambda: [whole(6, 9, 20)], "sw::reduce<"),
    "argmax": (lambda a: a.argmax(1), lambda: [noise(9, 100)], "kept0[trip][e]"),
    "a row too long to keep": (
        lambda a: (a - a.amax(1, True)) % 3 - ((a - a.amax(1, True)) % 3).sum(1, True),
        lambda: [whole(2, 40_001)],
        "#pragma unroll 4",
    ),
    "a write once a row": (running_mean, lambda: [noise(3, 300), noise(3)], "__syncthreads"),
    "an exchange": (mirrored_rows, lambda: [whole(3, 300)], "__syncthreads"),
    "a shift in place": (shifted_in_place, lambda: [whole(3, 300)], "sw::reduce<"),
    "gather": (lambda a, i: a[i] * 2, lambda: [whole(9, 16), indices(21, 9) - 9], "clamp_index"),
    "scatter": (scattered, lambda: [whole(9, 5), indices(40, 9), whole(40, 5)], "atomicAdd"),
    **{
        f"scatter in {dtype.name}": (
            scattered,
            lambda dtype=dtype: [whole(9, 3).to(dtype), indices(40, 9), whole(40, 3).to(dtype)],
            "atomicAdd" if dtype.is_floating_point else "sw::atomically",  # Halves are widened.
        )
        for dtype in (torch.int8, torch.bfloat16, torch.bool)
    },
    "philox": (lambda a: a + torch.rand_like(a), lambda: [whole(3, 101)], "sw::philox"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_schedule(name):
    function, arguments, mark = CASES[name]
    assert any(mark in each for each in functions_of(function, *arguments()))
    assert_as_on_cpu(function, *arguments(), exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_softmax_and_layer_norm_are_one_kernel_that_reads_once(dtype):
    for function in (lambda x: x.softmax(-1), lambda x: F.layer_norm(x, x.shape[-1:])):
        x = noise(5, 1000, dtype=dtype)
        (source,) = functions_of(function, x)
        assert source.count("in0[") == 1 and "out1" not in source
        assert_as_on_cpu(function, x)


def test_a_few_long_rows_are_split_among_blocks():
    x = torch.empty(16, 1 << 20, device="meta")
    assert len(functions_of(lambda x: x.sum(1), x)) == 2
    assert_as_on_cpu(lambda x: x.sum(1), whole(9, 66_001), exact=True)


def test_the_steps_of_an_unrolled_loop_share_a_kernel():
    def function(steps, state):
        for step in steps.unbind():
            state = (state @ state + step) % 3
        return state

    arguments = whole(6, 4, 4), whole(4, 4)
    assert len(set(functions_of(function, *arguments))) == 1
    assert_as_on_cpu(function, *arguments, exact=True)


def test_views_that_start_anywhere():
    compiled = torch.compile(lambda x: x.mul_(2) + 1)
    for start in (0, 1, 0, 2, 1):
        x = whole(70)[start : start + 64]
        assert_as_on_cpu(lambda x: x.mul_(2) + 1, x, exact=True, callee=compiled)


def test_changing_sizes_share_kernels():
    def function(x):
        return (x - x.amax(1, True)).sum(1), x.t().contiguous(), x.sum(0)

    compiled = torch.compile(function, dynamic=True)
    for shape in [(33, 64), (35, 160), (37, 67), (41, 321), (43, 16)]:
        assert_as_on_cpu(function, whole(*shape), exact=True, callee=compiled)
    assert torch.stats(compiled).graphs_compiled == 1


def test_indices_are_wide_only_when_they_must_be(monkeypatch):
    def function(x):
        return (x.t() + x.sum(1)).contiguous()

    for rows, is_wide in ((1 << 10, False), (1 << 16, True)):
        sources = functions_of(function, torch.empty(rows, 1 << 16, device="meta"))
        assert all(("(int64)blockIdx.x" in each) == is_wide for each in sources[:1])
    monkeypatch.setattr(facts, "NARROW", 0)
    assert_as_on_cpu(function, whole(37, 50), exact=True)


EDGES = (0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.5, 7.0, -100.0, 1e30, math.inf, -math.inf, math.nan)
OPERATIONS = [name for name in INSTRUCTIONS if name in PRIMITIVES and name != "where"]
DIVISIONS = ("floor_divide", "trunc_divide", "remainder", "fmod")


def edge_values(dtype):
    if dtype.is_floating_point:
        return EDGES
    limits = (
        (False, True) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    )
    return [each for each in (*limits, 0, 1, -1, 2, -3, 7, 8, 64) if limits[0] <= each <= limits[1]]


def edge_operands(dtype):
    pairs = list(itertools.product(edge_values(dtype), repeat=2))
    a, b = (torch.tensor(each, dtype=dtype) for each in zip(*pairs))
    return a, b, b if dtype.is_floating_point else b.masked_fill(b == 0, 1)


def every_operation(a, b, divisor):
    found = {}
    for op in OPERATIONS:
        if a.dtype is torch.bool and op in ("neg", "sub"):
            continue  # They are refused.
        operands = (a, divisor if op in DIVISIONS else b)[: len(PRIMITIVES[op].operand_names)]
        with contextlib.suppress(NotImplementedError):
            found[op] = PRIMITIVES[op](*operands)
    return found


@pytest.mark.parametrize("name", ["float32", "float64", "int64", "int8", "uint8", "bool"])
def test_every_operation_at_its_edges(name):
    operands = edge_operands(getattr(torch, name))
    expected, on_gpu = every_operation(*operands), [each.cuda() for each in operands]
    for got in (every_operation(*on_gpu), torch.compile(every_operation)(*on_gpu)):
        for op, wanted in expected.items():
            ours, wanted = as_array(got[op].cpu()), as_array(wanted)
            if wanted.dtype.kind != "f":
                np.testing.assert_array_equal(ours, wanted, op)
            else:  # CuPy's own kernels flush subnormal numbers to zero.
                np.testing.assert_allclose(ours, wanted, 1e-5, 1e-37, err_msg=op)


def conversion_sources():
    values = torch.tensor([0, 1, -1, 2.75, -2.75, 100, -200, 257, 1000.5, 30_001])
    # Out of range, the CPU wraps every type but bfloat16.
    return [(values % 99 if dtype is torch.bfloat16 else values).to(dtype) for dtype in TYPES]


def every_conversion(*sources):
    return [source.to(dtype, copy=True) for source in sources for dtype in TYPES]


@pytest.mark.parametrize("callee", [None, every_conversion], ids=["compiled", "eager"])
def test_every_conversion(callee):
    assert_as_on_cpu(every_conversion, *conversion_sources(), exact=True, callee=callee)


@pytest.mark.parametrize("scan", ["cumsum", "logcumsumexp", "cummax", "cummin"])
def test_a_scan_over_several_warps(scan):
    def function(x):
        results = getattr(x * 2, scan)(1)
        return tuple(results) if isinstance(results, tuple) else results

    assert_as_on_cpu(function, whole(3, 101, 2))


def test_searches_sorts_and_scatters_that_reduce():
    def function(x, at):
        edges = x[0].sort().values
        ranks = *x.median(1), *x.topk(2), torch.bucketize(x, edges), torch.isin(x, edges[:3])
        return *ranks, x.histc(4, -2, 2), x.index_reduce(0, at, x, "amax"), x.nonzero_static(size=4)

    assert_as_on_cpu(function, whole(5, 40), indices(5, 5))


def test_explain_says_that_a_scan_is_called():
    def gradient(x):
        return torch.autograd.grad(x.cumprod(1).sum(), x)

    x = whole(3, 9).sign()
    assert_as_on_cpu(lambda x: gradient(x.detach().requires_grad_()), x)
    report = torch.explain(gradient)(x.cuda().requires_grad_())
    assert [each.op for each in report.fallbacks] == ["cumprod", "recurrence"]
