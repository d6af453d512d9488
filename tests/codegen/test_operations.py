"""Each operation in each dtype, on the values where implementations go wrong."""

import math

import pytest

import stridewise as torch
from stridewise.ir.ops import INSTRUCTIONS
from tests.compiled import assert_compiles, assert_same, graphs_of, outcome, whole
from tools.fuzz_machines import compiling_for

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
DTYPES = (*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
CASES = [(dtype, "host") for dtype in DTYPES]
CASES += [(torch.float32, "no AVX-512"), (torch.bfloat16, "no AVX"), (torch.int64, "no AVX")]
each_dtype = pytest.mark.parametrize(("dtype", "machine"), CASES, ids=str)


def named(names):
    return {name: getattr(torch, name) for name in names.split()}


def divisor(b):
    return b if b.is_floating_point() else b.masked_fill(b == 0, 1)


def without_signed_zeros(x):
    """Which of 0.0 and -0.0 is the greater is not defined."""
    return x + 0.0 if x.is_floating_point() else x


EXACT_UNARY = named("neg abs floor ceil trunc round signbit sqrt bitwise_not logical_not sign")
EXACT_BINARY = named("add sub mul div eq ne lt le gt ge copysign nextafter logical_xor")
EXACT_BINARY |= named("bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift")
EXACT_BINARY |= {
    "maximum": lambda a, b: without_signed_zeros(torch.maximum(a, b)),
    "minimum": lambda a, b: without_signed_zeros(torch.minimum(a, b)),
    "where": lambda a, b: torch.where(a > b, a, b),
    "floor_divide": lambda a, b: a // divisor(b),
    "trunc_divide": lambda a, b: torch.div(a, divisor(b), rounding_mode="trunc"),
    "remainder": lambda a, b: a % divisor(b),
    "fmod": lambda a, b: torch.fmod(a, divisor(b)),
}
ROUNDED_UNARY = named("exp exp2 expm1 log log2 log10 log1p tanh erf erfc sigmoid rsqrt")
ROUNDED_UNARY |= named("sin cos tan asin acos atan sinh cosh asinh acosh atanh relu reciprocal")
ROUNDED_UNARY["lgamma"] = lambda x: torch.lgamma(x + 1e-300)  # SciPy overflows on subnormals.
ROUNDED_BINARY = named("pow atan2 hypot")


def edges(dtype):
    if dtype is torch.bool:
        return torch.tensor([False, True, True])
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        sizes = [
            0.0,
            info.tiny / 4,
            info.tiny,
            0.1,
            0.5,
            1,
            1.5,
            2,
            2.5,
            7,
            100,
            info.max,
            math.inf,
        ]
        return torch.tensor([*sizes, *[-float(each) for each in sizes], math.nan], dtype=dtype)
    info = torch.iinfo(dtype)
    small = [0, 1, 2, 3, 7, 8, info.bits - 1, info.bits, 100]
    values = [*small, *[-each for each in small], info.min, info.min + 1, info.max]
    return torch.tensor(values).to(dtype)


def pairs(dtype):
    return [each.flatten() for each in torch.meshgrid(edges(dtype), edges(dtype), indexing="ij")]


def all_at_once(unary, binary, a, b):
    """One function of every operation that eager mode has for these operands."""
    calls = {name: (lambda a, b, op=op: op(a)) for name, op in unary.items()} | binary
    calls = {name: op for name, op in calls.items() if isinstance(outcome(op, a, b), torch.Tensor)}
    return lambda a, b: {name: op(a, b) for name, op in calls.items()}


@each_dtype
def test_exact_operations(dtype, machine):
    a, b = pairs(dtype)
    with compiling_for(machine):
        assert_compiles(all_at_once(EXACT_UNARY, EXACT_BINARY, a, b), a, b, exact=True)


@each_dtype
def test_rounded_operations(dtype, machine):
    a, b = pairs(dtype)
    with compiling_for(machine):
        assert_compiles(all_at_once(ROUNDED_UNARY, ROUNDED_BINARY, a, b), a, b)


def test_no_operation_is_left_out():
    tested = {*EXACT_UNARY, *EXACT_BINARY, *ROUNDED_UNARY, *ROUNDED_BINARY, "convert", "philox"}
    assert tested >= INSTRUCTIONS.keys()


@each_dtype
def test_conversions(dtype, machine):
    def body(x):
        # Out of range, a float has no right integer.
        in_range = x.nan_to_num().clamp(0, 127) if x.is_floating_point() else x
        return {
            to: (x if to.is_floating_point or to is torch.bool else in_range).to(to)
            for to in DTYPES
            if (to, machine) != (torch.float16, "no AVX")  # It has no instruction for that.
        }

    with compiling_for(machine):
        assert_compiles(body, edges(dtype), exact=True)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.uint8, torch.int64], ids=str
)
def test_numbers_are_the_same_built_in_or_given_with_each_call(dtype):
    def body(x, k):
        return x + k, x * k, k - x, x / k, x < k, x == k, torch.full_like(x, abs(k) % 100)

    compiled, x = torch.compile(body), edges(dtype)
    for k in (3, 3, 100, 1, 0.1, 0.1, 0.25, -0.0, 0.0, 1e30, 3.0):
        assert_same(compiled(x, k), body(x, k), exact=True)


@each_dtype
def test_reductions(dtype, machine):
    def body(x, special):
        reductions = ("sum", "amax", "amin", "any", "all")
        found = {(op, dim): getattr(x, op)(dim) for op in reductions for dim in (0, 1)}
        extremes = special.amax(1), special.amin(0), special.max(1)[1], special.min(0)[1]
        return found, extremes, (x > 0).to(dtype).add(x > 3).prod(1)

    # Each special value stands once in the first lane, in a middle one, and in the masked tail.
    special = whole(3 * len(edges(dtype)), 19, dtype=dtype)
    for row in range(len(special)):
        special[row, row % 3 * 9] = edges(dtype)[row // 3]
    with compiling_for(machine):
        assert_compiles(body, whole(21, 37, dtype=dtype), special)


@pytest.mark.parametrize("length", [1, 3, 19, 70_001])
def test_sums_of_special_values(length):
    x = torch.full((5, length), -0.0)
    x[1:, -1] = torch.tensor([math.inf, -math.inf, math.nan, math.inf])
    x[4, 0] = -math.inf
    assert_compiles(lambda x: (x.sum(1), x.t().contiguous().sum(0), x.amax(1)), x, exact=True)


@pytest.mark.parametrize("seed", [0, 2**40 + 7, 2**64 - 1, -1])
def test_random_numbers_are_those_of_eager_mode(seed):
    def body():
        torch.manual_seed(seed)
        return torch.rand(3), torch.rand(37, dtype=torch.float64), torch.randint(1000, (5, 7))

    assert_compiles(body, exact=True)
    assert any(node.op == "philox" for graph in graphs_of(body) for node in graph.nodes)
