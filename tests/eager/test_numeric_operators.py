"""Pointwise operators, reductions and ordering, on the cases that PyTorch's samples leave out.

Each expression is evaluated with `t` meaning either library, on the same named tensors.
"""

import itertools
import math
import warnings

import numpy as np
import pytest

import stridewise
from stridewise.eager.core.primitive import PRIMITIVES

torch = pytest.importorskip("torch")

SPECIALS = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 30.0, math.inf, -math.inf, math.nan]
DTYPES = "bool uint8 int8 int32 int64 float16 bfloat16 float32 float64 complex64".split()  # noqa: SIM905


def evaluate(library, expression, **arrays):
    """The results' dtypes, shapes, strides and values, or else the type of the exception."""
    tensors = {name: library.from_numpy(np.array(array)) for name, array in arrays.items()}
    try:
        with warnings.catch_warnings(action="ignore"):
            results = eval(expression, {"t": library, "inf": math.inf, "nan": math.nan, **tensors})
    except (RuntimeError, TypeError, IndexError, ValueError) as error:
        return RuntimeError if isinstance(error, RuntimeError) else type(error)
    return [describe(each) for each in (results if isinstance(results, tuple) else [results])]


def describe(tensor):
    strides = [step for size, step in zip(tensor.shape, tensor.stride()) if size > 1]
    layout = (str(tensor.dtype).partition(".")[2], tuple(tensor.shape), tensor.numel() and strides)
    return layout, np.array(tensor.tolist(), complex)


def assert_matches(expression, **arrays):
    ours, theirs = evaluate(stridewise, expression, **arrays), evaluate(torch, expression, **arrays)
    if isinstance(ours, type) or isinstance(theirs, type):
        assert ours == theirs, expression
        return
    for (layout, values), (expected_layout, expected) in zip(ours, theirs, strict=True):
        assert layout == expected_layout, expression
        tolerance = {"float16": 2e-3, "bfloat16": 1e-2}.get(layout[0], 2e-5)
        np.testing.assert_allclose(values, expected, tolerance, tolerance, err_msg=expression)


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize(
    "form",
    [
        "a + b", "a * b", "a / b", "a == b", "t.add(a, b, alpha=2)", "t.where(c, a, b)",
        "a.add_(b)", "a.mul_(b)", "a.div_(b)", "a.add_(b, alpha=2)", "a + b[0]", "a[0] * b",
        "t.mul(a, b, out=b.clone())",
    ],
)  # fmt: skip
def test_promotion(form):
    for first, second in itertools.product(DTYPES, repeat=2):
        if "complex64" in (first, second) and {first, second} & {"float16", "bfloat16"}:
            continue  # PyTorch has complex types of half precision, and we do not.
        expression = f"(lambda a, b: {form})(a.to(t.{first}), b.to(t.{second}))"
        assert_matches(expression, a=[1, 0, 3], b=[2, 5, 1], c=[True, False, True])


@pytest.mark.parametrize(
    "form",
    [
        "a + 2", "2.5 - a.float()", "a * True", "3 / a", "a ** 2", "2 ** a.double()", "a ** 0.5",
        "a != 300", "t.where(a != 0, a, 0.5)", "a.mul_(2)", "a.mul_(0.5)", "a.sum()", "a.mean()",
        "a.prod()", "a.cumsum(0)", "a.any()", "a.all(0)", "a.square()", "a.sgn()", "a.isnan()",
        "a.masked_fill(a == 1, 7.5)", "a.logical_not_()", "a.norm()", "a.var()",
        "a.add(a, alpha=0.5)", "a.logsumexp(0)", "a.count_nonzero()", "+a", "-a", "~a", "abs(a)",
    ],
)  # fmt: skip
def test_each_dtype(form):
    for dtype in DTYPES:
        assert_matches(f"(lambda a: {form})(a.to(t.{dtype}))", a=[1, 0, 3])


@pytest.mark.parametrize(
    "expression",
    [
        "a // b", "a % b", "t.fmod(a, b)", "t.div(a, b, rounding_mode='trunc')", "a ** b", "a << b",
        "a >> b", "a // 0", "a % 0", "a.fmod(b * 0)", "a ** -1", "a.abs()", "-a", "a.clamp(5, -5)",
        "a.clamp(0.5)", "a.clamp_(min=0.5)", "a.clamp_(-b, b)", "a.int().cumsum_(0)", "a.floor()",
        "a.to(t.int8).sum()", "a.to(t.int8).sum(dtype=t.int8)", "a.to(t.uint8) - 3", "t.gcd(a, b)",
        "a.addcmul(a, b, value=2.5)", "a.addcdiv(a, b)", "a.clamp_max_(2)", "t.isin(a, b)",
    ],
)  # fmt: skip
def test_integer_edges(expression):
    assert_matches(expression, a=[7, -7, 0, 2**40 + 1, -1, 100], b=[2, 2, -3, 3, -5, 64])


REDUCTIONS = [
    "sum", "mean", "prod", "amax", "argmin", "max", "min", "any", "all", "var", "std", "logsumexp",
    "nansum", "nanmean", "median", "nanmedian", "mode", "count_nonzero", "cumsum", "cumprod",
    "cummax", "cummin", "logcumsumexp", "sort", "argsort", "softmax", "log_softmax", "norm",
]  # fmt: skip


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_on_awkward_tensors(name):
    specials = np.array([[2, math.nan, 1], [-math.inf, 3, 4], [math.inf, 0, -1]], "float32")
    for a, dim in itertools.product([normal(), normal(0), normal(0, 3), specials], [0, -1]):
        if name != "mode" or a is not specials:  # PyTorch's order of NaN is undefined there.
            assert_matches(f"a.{name}(dim={dim})", a=a)
    assert_matches(f"a.{name}(dim=2)", a=normal(2, 3))
    assert_matches(f"a.permute(2, 0, 1).{name}(dim=1)", a=normal(2, 3, 4))
    assert_matches(f"a[:, ::2].{name}(dim=0)", a=normal(3, 6))


@pytest.mark.parametrize(
    "expression",
    [
        "t.max(a, 1, out=(t.empty(0), t.empty(0, dtype=t.long)))", "a.max(other=b)", "t.min(a, b)",
        "a.max(axis=1, keepdims=True).indices", "a.max(keepdim=True)", "t.maximum(a, 0)",
        "t.sum(a, 0, out=t.empty(4))", "t.add(a, b, out=t.empty(3, 4, dtype=t.long))",
        "t.exp(a, out=a)", "a.var(False)", "a.std(0, False, True)", "a.var(correction=0.5)",
        "a.sum((0, 0))", "a.sum(())", "a.all(())", "a[:0].max()", "a.topk(5)", "a.topk(0)",
        "a.kthvalue(0)", "a.quantile(t.tensor([0.5, 2]))", "a.quantile(0.3, 1, True)",
        "a.add_(b, alpha=0.5)", "a.sub_(b, alpha=t.tensor(2.0))", "a.addcmul_(a, b, value=2)",
        "a.addcdiv_(a, b, value=-1)", "a.lerp_(b, 0.75)", "a.clamp_(-0.5, 0.5)", "a.relu_()",
        "a[0].add_(b, alpha=2)", "a.half().addcmul_(a.half(), b.half(), value=3)",
        "a.clamp(nan, 1)", "a.half().masked_fill(a > 0, -1e9)", "a.masked_fill(a.byte(), 0)",
        "a.half().nextafter(b.half()).view(t.int16)",
        "a.bfloat16().nextafter(b.bfloat16()).view(t.int16)", "t.complex(a, b).imag.T",
        "t.view_as_complex(a.view(6, 2)).mul_(1j)", "t.view_as_complex(a)",
        "t.view_as_complex(a.view(-1)[1:3])", "a.imag", "t.polar(a, b).angle()",
        "t.complex(a, b / 0).real", "t.searchsorted(a.sort().values, b, side='right')",
        "t.bucketize(0.1, a[0].sort().values)",
        "a.round().unique(return_inverse=True, return_counts=True)", "(a > 0).unique(dim=1)",
        "a.long().view(-1).bincount()", "a.long().abs().view(-1).bincount(b.view(-1), 9)",
        "(a / 0).histc()", "a.histc(4, -1, 1)", "t.cov(a, aweights=b[0])",
    ],
)  # fmt: skip
def test_forms_and_errors(expression):
    assert_matches(expression, a=normal(3, 4), b=normal(4, 3).T.copy())


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64", "int16"])
@pytest.mark.parametrize("descending", [False, True])
def test_long_rows_sort_stably(dtype, descending):
    distinct = normal(3, 200, dtype="float64") * (1e15 if dtype == "int64" else 1000)
    tied = distinct[:, np.arange(200) % 17].astype(dtype)
    if dtype.startswith("float"):
        tied[:, 5:45] = [*SPECIALS, *[-x for x in SPECIALS]] * 2
    for a in (distinct.astype(dtype), tied):
        assert_matches(f"a.sort(stable=True, descending={descending})", a=a)
        assert_matches(f"a.T.contiguous().topk(7, 0, {descending}).values", a=a)
        assert_matches("a.kthvalue(31).values, a.median(1).values, a.nanmedian()", a=a)


@pytest.mark.parametrize(
    "expression",
    ["a.sum()", "a.sum(0)", "a.T.mean(1)", "a[:, 0].sum()", "a.view(1000, -1, 2).sum((0, 1))",
     "a.cumsum(0)[-1]", "(a[::2] * 0 + 0.1).expand(3, -1, 2).sum()", "a.norm(dim=0)"],
)  # fmt: skip
def test_long_sums_stay_accurate(expression):
    a = stridewise.full((1_000_000, 2), 0.1)
    exact = eval(expression, {"a": a.double()})
    np.testing.assert_allclose(eval(expression, {"a": a}).numpy(), exact.numpy(), rtol=5e-6)


@pytest.mark.parametrize(
    "function",
    [
        "x.norm()", "x.norm(1)", "x.norm(3)", "x.norm(0.5)", "x.norm(inf)", "x.norm(0)", "x.std()",
        "x.prod()", "x.cumprod(0)", "x.max()", "x.max(0).values", "x.median()", "x.sinc()",
        "x.clamp(0, 2)", "x.abs()", "x ** 0", "x.clone().addcmul_(x, x, value=2)",
        "x.clone().clamp_(0, 1)",
    ],
)  # fmt: skip
@pytest.mark.parametrize("point", [[0.0, 0.0, 0.0], [2.0, 0.0, 2.0]])
def test_gradients_at_zeros_and_ties(function, point):
    gradient = f"t.autograd.grad(({function}).sum(), x, materialize_grads=True)"
    assert_matches(f"(lambda x: {gradient})(a.requires_grad_())", a=point)


@pytest.mark.parametrize(
    "function", ["x.max()", "x.min()", "x.median()", "x.norm(inf)", "x.norm(-inf)", "x.amax()"]
)
def test_gradients_of_an_extreme_that_is_nan(function):
    gradient = f"t.autograd.grad({function}, x)"
    assert_matches(f"(lambda x: {gradient})(a.requires_grad_())", a=[1.0, math.nan, 2.0, math.nan])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ldexp_is_exact_over_the_whole_range(dtype):
    info = np.finfo(dtype)
    values = [*SPECIALS, info.max, info.tiny, info.smallest_subnormal, 11 * info.smallest_subnormal]
    x, exponents = np.array(values, dtype)[:, None], np.arange(-3200, 3200)
    with np.errstate(all="ignore"):
        expected = np.ldexp(x, exponents)
    for ldexp in (stridewise.ldexp, stridewise.compile(stridewise.ldexp)):
        got = ldexp(stridewise.from_numpy(x), stridewise.from_numpy(exponents))
        np.testing.assert_array_equal(got.numpy(), expected)


@pytest.mark.parametrize(
    "function",
    [
        "x.prod()", "x.cumprod(0)", "x.logcumsumexp(0)", "x.logsumexp(0)", "x.var()", "x.std()",
        "x.norm()", "x.norm(3)", "x.softmax(0)", "x.log_softmax(0)", "x.sort().values", "x.erf()",
        "x.atan2(x.flip(0) + 1)", "x.logaddexp(x.flip(0))", "(x + 3) ** x", "(x + 3).lgamma()",
        "t.polar(x + 3, x).exp().abs()", "x.max(0).values", "x.quantile(0.4)",
    ],
)  # fmt: skip
def test_second_derivatives(function):
    hessian = f"t.autograd.functional.hessian(lambda x: ({function} + 1).square().sum(), a)"
    assert_matches(hessian, a=[0.5, 0.0, -1.5, 2.0, 0.25])


def assert_decomposes(name, *operands, **attrs):
    primitive = PRIMITIVES[name]
    expected, got = primitive(*operands, **attrs), primitive.decomposition(*operands, **attrs)
    assert got.dtype is expected.dtype
    np.testing.assert_allclose(got.numpy(), expected.numpy(), rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize(
    "name",
    [
        "rsqrt", "sigmoid", "relu", "sign", "logit", "isnan", "isinf", "isfinite", "clamp_min",
        "clamp_max", "clamp", "fmax", "fmin", "logaddexp", "logaddexp2", "xlogy", "xlog1py",
    ],
)  # fmt: skip
def test_pointwise_decompositions_equal_their_kernels(name):
    grids = np.meshgrid(*[SPECIALS] * len(PRIMITIVES[name].operand_names))
    assert_decomposes(name, *map(stridewise.from_numpy, grids))


def test_other_decompositions_equal_their_kernels():
    x = stridewise.tensor(list(itertools.product(SPECIALS, repeat=3)))
    along_rows = {"dims": (1,), "keepdim": False}
    for extreme in ("max", "min"):
        assert_decomposes(f"arg{extreme}", x, **along_rows)
        found = PRIMITIVES[f"arg{extreme}"](x, **along_rows)
        assert_decomposes(f"located_a{extreme}", x, found, **along_rows)
    assert_decomposes("integer_sum", x > 0, **along_rows)
    assert_decomposes("softmax", x, dim=1)
    assert_decomposes("log_softmax", x, dim=1)
    assert_decomposes("nan_to_num", x, nan=1.0, posinf=2.0, neginf=3.0)
    for dtype in (stridewise.bool, stridewise.uint8, stridewise.int64):
        for name in ("sign", "isnan", "isinf", "isfinite"):
            assert_decomposes(name, stridewise.tensor([0, 3, -2]).to(dtype))
