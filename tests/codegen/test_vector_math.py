import ctypes
import dataclasses
import functools
import itertools
import math

import numpy as np
import pytest
import scipy.special

from stridewise.codegen.cpu import jit, llvm
from stridewise.codegen.cpu.target import host
from stridewise.codegen.cpu.vector_math import FUNCTIONS

UNARY = [
    *("exp", "exp2", "expm1", "tanh", "erf", "log", "log2", "log10", "log1p", "sin", "cos"),
    *("sinh", "cosh", "asinh", "acosh", "atanh", "atan"),
]
UNARY_FOR_FLOATS = ["tan", "asin", "acos"]
BINARY = ["atan2", "hypot"]
DTYPES = [np.float32, np.float64]
FROM_LIBM = {"erfc": scipy.special.erfc, "lgamma": scipy.special.gammaln}


def in_numpy(name):
    is_inverse = name.startswith(("asin", "acos", "atan"))
    return getattr(np, f"arc{name[1:]}" if is_inverse else name)


def target_named(name):
    if name == "host":
        return host()
    if not host().has("avx2"):
        pytest.skip("needs an x86 processor that can stand in for older ones")
    cpu, features, bits = {
        "avx2": ("x86-64-v3", "+avx2,+fma", 256),
        "no fma": ("x86-64", "+sse2", 128),
    }[name]
    return dataclasses.replace(host(), cpu=cpu, features=features, vector_bits=bits)


def evaluate(name, *operands, lanes=16, target="host"):
    """Run a function over arrays. An operand that is a number becomes a constant."""
    out = np.empty_like(operands[0])
    type = (llvm.F32 if out.dtype == np.float32 else llvm.F64).times(lanes)
    module = llvm.Module(target_named(target))
    function = module.define("apply", llvm.VOID, out=llvm.POINTER, a=llvm.POINTER, b=llvm.POINTER)
    assert out.size % lanes == 0
    with function.loop(0, out.size, lanes) as position:
        result, *places = (each.offset(position, type) for each in function.parameters)
        values = [
            function.constant(type, operand) if np.isscalar(operand) else place.load(type)
            for operand, place in zip(operands, places)
        ]
        result.store(FUNCTIONS[name](*values))
    library = jit.Library(jit.object_code(str(module), module.target), ["apply"])
    apply = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(library.address("apply"))
    apply(*(np.asarray(each).ctypes.data for each in (out, operands[0], operands[-1])))
    return out


def specials(dtype):
    info = np.finfo(dtype)
    edges = [info.smallest_subnormal, info.tiny, info.eps, info.max]
    positive = np.array([0, 0.5, 1, 1.5, 2, 3, 2**23 + 1, 2**24, 1e30, np.inf, np.nan, *edges, 4])
    return np.concatenate([positive, -positive]).astype(dtype)


@functools.cache
def sweep(dtype):
    """Every exponent, the ranges where results change most, and the neighbours of hard points."""
    random, info = np.random.default_rng(0), np.finfo(dtype)
    anywhere = np.frombuffer(random.bytes(2**16 * info.bits // 8), dtype)
    dense = [random.uniform(-reach, reach, 2**13) for reach in (0.1, 1, 2, 7, 160, 1100, 2e5)]
    limits = np.array([info.maxexp, info.minexp, info.minexp - info.nmant - 1])
    overflow_of_sinh = (info.maxexp + 1) * math.log(2)
    hard = np.array([1, -1, 0.5, overflow_of_sinh, *limits, *limits * math.log(2)], dtype)
    nearby = hard[:, None] * (1 + info.eps * np.arange(-64, 64))
    zeros_of_waves = np.arange(2**14) * 5 * (np.pi / 2)
    parts = [specials(dtype), np.where(np.isnan(anywhere), 0, anywhere), *dense, nearby.ravel()]
    return np.concatenate([*parts, zeros_of_waves], dtype=dtype)


def exactly(function, *operands):
    """In a wider type. Where long double is only a double, the reference errs by 1 ulp itself."""
    wide = np.float64 if operands[0].dtype == np.float32 else np.longdouble
    with np.errstate(all="ignore"):
        return function(*(np.asarray(each, wide) for each in operands))


@functools.cache
def reference(name, dtype):
    if name == "erf":  # NumPy has none. The C library's is within 1 ulp of a double.
        return np.array([math.erf(x) for x in sweep(dtype).tolist()])
    return exactly(in_numpy(name), sweep(dtype))


def assert_within_4_ulp(actual, exact):
    info = np.finfo(actual.dtype)
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(exact))
    actual, exact = actual[~np.isnan(exact)], exact[~np.isnan(exact)]
    np.testing.assert_array_equal(np.signbit(actual), np.signbit(exact))
    is_special = (exact == 0) | np.isinf(exact)
    np.testing.assert_array_equal(actual[is_special], exact[is_special])
    actual, exact = (np.clip(each, -info.max, info.max) for each in (actual, exact))
    exponent = np.maximum(np.frexp(exact)[1] - 1, info.minexp)
    assert np.ldexp(abs(actual - exact), info.nmant - exponent).max() <= 4


@pytest.mark.parametrize("target", ["host", "avx2", "no fma"])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [*itertools.product(UNARY, DTYPES), *itertools.product(UNARY_FOR_FLOATS, [np.float32])],
)
def test_accuracy_whatever_the_lanes(name, dtype, target):
    widest, *others = (
        evaluate(name, sweep(dtype), lanes=lanes, target=target)
        for lanes in ((16, 8, 4, 2, 1) if target == "host" else (8, 1))
    )
    assert_within_4_ulp(widest, reference(name, dtype))
    for other in others:
        np.testing.assert_array_equal(other, widest)


@pytest.mark.parametrize(
    ("target", "lanes"), [("host", 16), ("host", 1), ("avx2", 8), ("no fma", 4)]
)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", BINARY)
def test_functions_of_a_point(name, dtype, target, lanes):
    special_a, special_b = np.meshgrid(specials(dtype), specials(dtype))
    anywhere, random = sweep(dtype), np.random.default_rng(3)
    comparable = exactly(np.multiply, anywhere, random.uniform(-1, 1, anywhere.size))
    a = np.concatenate([special_a.ravel(), anywhere, anywhere, comparable], dtype=dtype)
    b = np.concatenate(
        [special_b.ravel(), random.permutation(anywhere), comparable, anywhere], dtype=dtype
    )
    actual = evaluate(name, a, b, lanes=lanes, target=target)
    assert_within_4_ulp(actual, exactly(in_numpy(name), a, b))


@pytest.mark.parametrize("target", ["host", "avx2", "no fma"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_values_that_programs_rely_on_are_exact(dtype, target):
    def at(name, x):
        return evaluate(name, np.array(x, dtype), lanes=1, target=target).tolist()

    assert at("exp", [0, -0.0, -1e9]) == [1, 1, 0]
    assert at("cos", [0, 1e-10]) == [1, 1]
    assert at("tanh", [30, -np.inf]) == at("erf", [7, -np.inf]) == [1, -1]
    exponents = range(-149, 128)
    assert at("exp2", exponents) == [2.0**each for each in exponents]
    assert at("log2", [2.0**each for each in exponents]) == list(exponents)
    assert at("log10", [10.0**each for each in range(-37, 39)]) == list(range(-37, 39))
    assert at("cosh", [0, 1e-10]) == [1, 1]
    assert at("acos", [-1, 0]) == [dtype(math.pi), dtype(math.pi / 2)]
    assert at("asin", [1]) == at("atan", [np.inf]) == [dtype(math.pi / 2)]
    for name in ("tanh", "erf", "sin", "cos"):
        assert np.nanmax(abs(evaluate(name, sweep(dtype), target=target))) <= 1


@pytest.mark.parametrize(
    ("target", "lanes"), [("host", 16), ("host", 1), ("avx2", 8), ("no fma", 4)]
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_power(dtype, target, lanes):
    special_bases, special_exponents = np.meshgrid(specials(dtype), specials(dtype))
    bases = sweep(dtype)
    with np.errstate(all="ignore"):  # These exponents spread the results over the whole range.
        exponents = np.random.default_rng(1).uniform(-160, 140, bases.size) / np.log2(abs(bases))
    exponents[::2] = np.round(exponents[::2])
    a = np.concatenate([special_bases.ravel(), bases])
    b = np.concatenate([special_exponents.ravel(), exponents], dtype=dtype)
    assert_within_4_ulp(evaluate("pow", a, b, lanes=lanes, target=target), exactly(np.power, a, b))


@pytest.mark.parametrize("target", ["host", "no fma"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("exponent", [-3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 2.5, 3, 4, 0.75])
def test_constant_power(exponent, dtype, target):
    x = sweep(dtype)[::3][: 2**15].copy()
    x[:32] = specials(dtype)
    exact = exactly(np.power, x, np.full_like(x, exponent))
    assert_within_4_ulp(evaluate("pow", x, exponent, lanes=4, target=target), exact)


@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize("dtype", DTYPES)
def test_functions_of_the_c_library(dtype, lanes):
    x, y = np.random.default_rng(2).uniform(-3, 3, (2, 64)).astype(dtype)
    tolerance = 256 * np.finfo(dtype).eps  # SciPy is not as accurate near a zero of lgamma.
    with np.errstate(invalid="ignore"):
        for name, function in (FROM_LIBM | {n: in_numpy(n) for n in UNARY_FOR_FLOATS}).items():
            np.testing.assert_allclose(evaluate(name, x, lanes=lanes), function(x), tolerance)
    for name, function in {"nextafter": np.nextafter, "fmod": np.fmod}.items():
        np.testing.assert_array_equal(evaluate(name, x, y, lanes=lanes), function(x, y))
