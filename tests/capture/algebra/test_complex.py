"""Complex numbers under `compile`: generated as pairs of reals, with eager mode's results."""

import itertools
import math

import numpy as np
import pytest

import stridewise as torch
from tests.compiled import assert_compiles, assert_same, assert_steps_agree, noise, repeated

DTYPES = [torch.complex64, torch.complex128]


def waves(*shape, seed=0, dtype=torch.complex64):
    return torch.view_as_complex(noise(*shape, 2, seed=seed, dtype=dtype.to_real())).clone()


def assert_generated(function, *args, calls=()):
    assert_compiles(function, *args, fullgraph=True)
    report = torch.explain(function)(*[x.clone() if torch.is_tensor(x) else x for x in args])
    assert [each.op for each in report.fallbacks] == list(calls)
    return report


def edges(dtype, *finite):
    values = [0.0, math.inf, *finite]
    parts = [math.nan, *values, *[-each for each in values]]
    return torch.tensor([complex(*each) for each in itertools.product(parts, parts)], dtype=dtype)


def assert_same_edges(got, expected, given):
    """Infinities and NaN are in the same parts, and the rest is close beside the whole number."""
    a, b = (torch.view_as_real(x.to(torch.complex128)).numpy() for x in (got, expected))
    limits, is_finite = torch.finfo(got.dtype), np.isfinite(b)
    scale = abs(np.where(is_finite, b, 0)).max(-1, keepdims=True)
    with np.errstate(all="ignore"):
        is_close = abs(a - b) <= 64 * limits.eps * scale + limits.tiny
    wrong = ~np.where(is_finite, is_close, (a == b) | (np.isnan(a) & np.isnan(b))).all(-1)
    assert not wrong.any(), [x.numpy()[wrong][:6] for x in (*given, got, expected)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "name",
    [
        *("abs", "angle", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt"),
        *("reciprocal", "sigmoid", "sin", "cos", "tan", "sinh", "cosh", "tanh"),
        *("isnan", "isinf", "isfinite"),
    ],
)
def test_functions_at_the_edges(name, dtype):
    limits, function = torch.finfo(dtype), getattr(torch, name)
    overflows = math.log(limits.max) + 0.2
    z = edges(dtype, 1, 0.7, 2.5, 1e-5, 30, overflows, limits.max, limits.tiny / 8)
    if name == "exp2":
        z = z[z.imag.abs() != limits.max]  # The angle is rounded, and then means nothing.
    if name == "log1p":
        z = z[z.abs() > 1e-3]  # NumPy's formula loses digits there.
    got = torch.compile(function, fullgraph=True)(z)
    assert_same(got, function(z)) if name.startswith("is") else assert_same_edges(
        got, function(z), [z]
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_division_at_the_edges(dtype):
    limits = torch.finfo(dtype)
    z = edges(dtype, 3, limits.max / 2, limits.tiny * 4)
    a, b = torch.broadcast_tensors(z[:, None], z)
    assert_same_edges(torch.compile(torch.div)(a, b), a / b, [a, b])


def test_powers_at_the_edges():
    exponents = torch.tensor([0, 1, 2, 3, 5, -1, -4, 0.5, -1.5, 1j, 2 - 1j], dtype=DTYPES[1])
    a, b = torch.broadcast_tensors(edges(DTYPES[1], 1, 0.7)[:, None], exponents)
    is_defined = a.isfinite() | (b == b.real.round())
    a, b = a[is_defined], b[is_defined]
    assert_same_edges(torch.compile(torch.pow)(a, b), a**b, [a, b])


def test_the_sign_of_zero_chooses_the_branch():
    z = torch.complex(torch.full((2,), -4.0), torch.tensor([0.0, -0.0]))
    assert_compiles(lambda z: (z.sqrt(), z.log(), z.angle()), z)


def written(z, w, x):
    z[1] *= w[0] + 1
    z = z.clone()
    z[2, ::2] = 1j
    z.imag[0] += x[0]
    torch.view_as_real(w).mul_(2)
    w[:, :3] = x[:, :3]
    x[0] = z[0].real
    return z + w


def filled(z, w, x):
    out = torch.zeros(5, 19, dtype=z.dtype)
    out[1:4, :7] = z[:3, 2:9] * w[:3, :7]
    out.real[4] = x[0]
    out[0] += 2 - 1j
    return out, out.abs()


PICKS = torch.tensor([3, 0, 0, -1])
PROGRAMS = {
    "arithmetic": lambda z, w, x: (-(z * w.conj() - 2j) / (w + 3) + x, 1.5 - z, x * 1j, z.sgn()),
    "powers": lambda z, w, x: (z**2, z**5, (w + 2) ** -3, z**0.3, 2**z, z**w, x ** (1 + 1j)),
    "parts": lambda z, w, x: ((z * w).real * x, z.imag, torch.polar(x.abs(), w.real) + z),
    "choices": lambda z, w, x: (torch.where(x > 0, z, 1j), z == w, z != z, z.real == z),
    "conversions": lambda z, w, x: (z.cdouble() * x, z.bool(), x.long() * w, z.t().clone()),
    "views": lambda z, w, x: ((z * w).t()[1::2] + 1, torch.view_as_real(z + w).flatten(1).half()),
    "real pairs": lambda z, w, x: torch.view_as_complex((x[:, :18] * 2).view(4, 9, 2)) * z[0, :9],
    "sums": lambda z, w, x: ((z * w).sum(1), z.mean(), w.sum(0, keepdim=True), z.var(), w.norm()),
    "gathers": lambda z, w, x: (z[PICKS] * w, (z * w)[:, PICKS], z.index_add(0, PICKS[:3], w[:3])),
    "joins": lambda z, w, x: (torch.cat([z, x, w * 2]), torch.stack([z, w], -1).roll(1, 0).flip(1)),
    "sources": lambda z, w, x: (z[:, :4] + torch.eye(4, dtype=z.dtype), torch.full_like(z, 2j)),
    "products": lambda z, w, x: (z @ w.mH, z[:2] @ w.t(), z.t() @ w, z @ w[0], z[0].vdot(w[0])),
    "scalars": lambda z, w, x: (z[0, 0] * w[1, 1], z.sum() * w, z[:0] * 2),
    "nothing": lambda z, w, x: (torch.cat([z[:, :0], w], 1), z[:, :0].sum(1)),
    "writes": written,
    "new memory": filled,
}  # fmt: skip


def operands(dtype):
    z, w = (waves(4, 19, seed=seed, dtype=dtype) for seed in range(2))
    return z, w, noise(4, 19, seed=2, dtype=dtype.to_real())


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_are_generated_whole(name):
    assert_generated(PROGRAMS[name], *operands(torch.complex64))


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize("name", [each for each in PROGRAMS if each != "conversions"])
def test_gradients(name):
    def prepare():
        leaves = [each.requires_grad_() for each in operands(torch.complex128)]

        def loss(*leaves):
            results = PROGRAMS[name](*[each * 1 for each in leaves])
            results = results if isinstance(results, tuple) else [results]
            return sum(x.abs().double().square().sum() for x in results if x.requires_grad)

        return loss, lambda loss: torch.autograd.grad(loss(*leaves), leaves, allow_unused=True)

    assert assert_steps_agree(prepare, calls=4)


def test_what_is_not_generated_is_called_inside_the_graph():
    def function(z, w, x):
        return (z * w).asin()[:, 1:].prod(1) + x[:, 0], torch.linalg.det(w[:, :4]), z.t().acos()

    calls = ["asin", "prod", "acos"]
    assert_generated(function, *operands(torch.complex128), calls=calls)


def test_a_rotation_is_one_kernel_without_gathers():
    def rotate(x, angles):
        turned = torch.view_as_complex(x.view(6, 32, 2)) * torch.exp(1j * angles)
        return torch.view_as_real(turned).flatten(1)

    (kernel,) = assert_generated(rotate, noise(6, 64), noise(6, 32)).kernels
    assert "masked" not in kernel.source


def test_direct_calls_follow_offsets_sizes_and_numbers():
    def function(z, factor):
        z[0] += 1
        return z.imag[1:] * z[:-1].real, z[1:] * factor, z.imag

    compiled, ours, theirs = torch.compile(function), waves(60), waves(60)
    for call in range(16):
        part = slice(call, 20 + 2 * call)
        assert_same(compiled(ours[part], 2j), function(theirs[part], 2j))
    assert torch.stats(compiled).direct_calls > 6
    for factor in (1j, 1 + 1j, complex(-0.0, 2), 3 - 2j):
        assert_same(compiled(ours, factor), function(theirs, factor))


def test_one_memory_as_complex_and_as_real():
    z, compiled = waves(12), torch.compile(lambda z, x: z * x)
    for start, other in [(0, 0)] * 4 + [(1, 2), (2, 1), (3, 3), (1, 1)]:
        given = z[start : start + 4], z.imag[other : other + 4]
        assert_same(compiled(*given), given[0] * given[1])


def test_memory_that_numpy_shares():
    array = waves(40, dtype=torch.complex128).numpy().copy()
    compiled = torch.compile(lambda z: z[2:] * z[1:-1].imag)
    for start in range(10):
        z = torch.from_numpy(array)[start : 20 + 2 * start]
        assert_same(compiled(z), z[2:] * z[1:-1].imag)


def test_a_frozen_complex_weight():
    layer, z = torch.nn.Linear(19, 24, dtype=torch.complex64), waves(30, 19)
    with torch.no_grad():
        for result in repeated(torch.compile(layer), z):
            assert_same(result, layer(z))


def test_a_long_loop():
    def recurrence(z, turn):
        state, states = z[0] * 0, torch.empty_like(z)
        for at in range(len(z)):
            state = torch.fft.fft(state, norm="ortho") * turn * (at * 0.01j) + z[at]
            states[at] = state + z.imag[-1 - at]
        return states, state.real

    report = assert_generated(recurrence, waves(40, 8), waves(8, seed=1))
    assert len(report.kernels) < 20


def test_verification():
    assert_compiles(lambda z, w, x: (z / w).asin().exp() * x, *operands(DTYPES[0]), verify=True)
