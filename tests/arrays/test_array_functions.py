"""Each of NumPy's functions that has a translation, against NumPy."""

import inspect
import math

import numpy as np
import pytest
import scipy.special as sp

from tests.arrays.oracle import assert_agrees, assert_same, compiled, floats, ints

A, B, V = floats(5, 7), floats(7, 5, dtype=np.float32), floats(7)
N, U = ints(5, 7), ints(5, 7, dtype=np.uint8, high=255)
Z, S = A + 1j * A[::-1], floats(6, 6) + 6 * np.eye(6)
OPERANDS = {"a": A, "b": B, "v": V, "n": N, "u": U, "z": Z, "s": S, "f": np.asfortranarray(A)}

EXPRESSIONS = [
    lambda a, b, u: (a * b.T + u, b * 2.5, u + 200, u / 3, -u, u // np.int8(3), b + np.float64(1)),
    lambda n, u: (n // (n - 3), n % (n - 3), np.fmod(n, n - 3), n**2, u << 3, u >> n, ~u, n < u),
    lambda a: (a**2, abs(a) ** 0.5, abs(a) ** -1.5, a**3, 2**a, a % 0.3, a // 0.3),
    lambda a, n: (np.sign(a), np.square(n), np.reciprocal(a), np.heaviside(n, 0.5), np.cbrt(a)),
    lambda a, n: (np.logaddexp(a, n), np.fmax(a, np.log(a)), np.isnan(np.log(a)), np.hypot(a, n)),
    lambda a, n: (np.logical_and(a, n), np.logical_not(n), np.degrees(a), np.arctan2(a, n)),
    lambda a, u: (np.sqrt(u), a.astype(np.float16) * 3, a.round(2), np.clip(a, -0.5, None)),
    lambda a, f: (f + 1, f + a, f.copy(), np.copy(f), np.zeros_like(f), f.astype(int), f.T * 2),
    lambda z, a: (z * z + a, z / (a + 2j), abs(z), np.exp(z), z.conj(), z**2, np.angle(z)),
    lambda z: (z.real, z.imag, z.sum(0), z.mean(), z.var(), z @ z.T, z[1, 2], np.vdot(z, z)),
    lambda a, n: (a.sum(), a.max(0), np.min(a, axis=1, keepdims=True), n.prod(1), n.mean((0, 1))),
    lambda a, u: (a.std(ddof=1), a.var(0), u.sum(), (a > 0).any(1), u.all(), np.ptp(a, 0)),
    lambda a, n: (a.argmax(), n.argmin(1), n.argmax(0, keepdims=True), np.count_nonzero(n)),
    lambda a, u: (a.cumsum(), np.cumsum(u, 0), a.cumprod(1), np.maximum.accumulate(a)),
    lambda a, v: (np.add.reduce(a), np.subtract.outer(v, v), np.subtract.reduce(a), np.trace(a)),
    lambda a, v: (np.linalg.norm(a), np.linalg.norm(a, axis=1), np.linalg.norm(v, 1)),
    lambda a, b, v: (a @ b, a @ v, v @ b, v @ v, a.dot(b), np.outer(v, a), np.inner(a, a)),
    lambda a, n: (n @ n.T, a[None] @ a.T, np.tensordot(a, n), np.tensordot(a, n, (0, 0))),
    lambda a, b, s: (np.einsum("ij,jk->ik", a, b), np.einsum("ii", s), np.einsum("ij,ji", a, b)),
    lambda a, b, v: (np.einsum("...j,jk,j->...k", a, b, v), np.einsum("ij->j", a)),
    lambda a: (a[1], a[:, -2], a[::-2, 1:5], a[None, ..., 3], a[2, 3], a[4:1:-1], a[:, 9:], a.T),
    lambda a, n: (a[n[0] % 5], a[:, [0, -1]], a[n[0] % 5, n[1] % 7], a.take(n)),
    lambda a, f: (
        a.reshape(7, 5),
        f.reshape(-1),
        a[:, ::2].ravel(),
        a.flatten(),
        a[::2].reshape(3, 1, 7),
    ),
    lambda a: (np.moveaxis(a[None], 0, 2), np.flip(a), a[:1].squeeze(), np.diagonal(a, 1)),
    lambda a, v: (
        np.broadcast_to(v, (2, 7)),
        np.lib.stride_tricks.sliding_window_view(v, 3),
        *np.split(a, [2]),
    ),
    lambda a, n, v: (
        np.concatenate([a, n]),
        np.stack([v, v], 1),
        np.vstack([a, v]),
        np.hstack([v, 1]),
    ),
    lambda a, v: (
        np.roll(a, 2, 1),
        np.roll(a, -3),
        np.tile(v, (2, 2)),
        a.repeat(2, 0),
        np.append(a, v),
    ),
    lambda a: (
        np.pad(a, 1),
        np.pad(a, ((0, 2), (1, 0)), "edge"),
        np.pad(a, 2, "wrap"),
        np.pad(a, 2, "reflect"),
    ),
    lambda a, v: (
        np.triu(a, 1),
        np.tril(a),
        np.diag(v),
        np.eye(3, 4, 1),
        np.diff(a, 2),
        np.full((2, 3), v[0]),
    ),
    lambda v: (
        np.arange(2, 11, 3),
        np.arange(0, 1, 0.3),
        np.linspace(v[0], 2, 9),
        np.array([v[0], 2, 3.5]),
    ),
    lambda v: (*np.meshgrid(v, v[:3]), np.mgrid[0:3, 1:4], np.mgrid[0:1:3j], np.indices((2, 3))),
    lambda v: np.fromfunction(lambda i, j: i * v[0] + j, (3, 4)) + np.array([1, 2, 3, 4]),
    lambda a, n: (np.where(a > 0, a, 0), np.where(n, 1, 2.5), np.isclose(a, n), np.allclose(a, a)),
    lambda a, n: (a[a > 0].sum(), a[n > 2].mean(), (a[a > 0] * 2).max(), a[a > 0].size, a[a < 0]),
    lambda a, v: (np.cov(a), np.cov(a, rowvar=False), np.corrcoef(a), np.average(a, 1, v * v)),
    lambda a, n: (
        *np.histogram(a, 6),
        *np.histogram(n, 4, (0, 8), weights=a),
        np.bincount(n[0], minlength=9),
    ),
    lambda s: (np.linalg.solve(s, s[0]), np.linalg.inv(s), np.linalg.det(s), np.linalg.qr(s).R),
    lambda a, z: (np.fft.fft(a), np.fft.irfft(z, 12), np.sort(a, 0), np.median(a), np.argsort(a)),
    lambda a: (sp.erf(a), sp.expit(a), sp.gammaln(a + 2), sp.ndtr(a), sp.xlogy(a, a * a), sp.j0(a)),
    lambda a: (sp.softmax(a, 1), sp.logsumexp(a, 0), sp.log_softmax(a), sp.logit(a / 2 + 0.5)),
    lambda v: (
        math.sqrt(v[0] ** 2),
        math.floor(v[1] * 9),
        float(v[2]),
        v[3].item(),
        max(v[0], v[1], 0.5),
    ),
    lambda v, n: (
        int(n[0, 0]) // -2,
        float(v[0]) ** 2,
        complex(v[0], 1) * 2j,
        round(v[1] * 9),
        np.float32(v[0]),
    ),
]


def operands_for(function):
    return [OPERANDS[name] for name in inspect.signature(function).parameters]


@pytest.mark.parametrize("function", EXPRESSIONS, ids=lambda f: f"line{f.__code__.co_firstlineno}")
def test_an_expression(function):
    assert_agrees(function, *operands_for(function))


def overlapping_slices(a):
    a[1:] += a[:-1]
    a[:, ::-1] = a
    a[0] = a[:, :1].T[0, 0]


def through_views(a):
    row, column = a[1], a[:, 2]
    row *= 2
    column[:] = row[:5] + 1
    a.T.reshape(-1)[0] = 9  # A copy.
    a.reshape(-1)[1] = 9
    return row, a


def with_out(a, f):
    np.multiply(a, 2, a)
    np.add(a, f, out=f, where=a > 0)
    np.sum(a, 0, out=f[0])
    return np.exp(a, out=a)


def by_masks(a, n):
    a[a < 0] = 0
    a[n > 3] *= 2
    chosen = a > 0.5
    n[chosen] = n[chosen] + a[chosen] * 10
    a[n[:, 0] > 2] = -1


def by_indices(a, n):
    a[n[0] % 5, n[1] % 7] = np.arange(7)
    a[:, [1, 3]] += 1
    np.add.at(a[0], n[2] % 7, 0.5)
    np.fill_diagonal(a, 3)


def parts_of_complex(z):
    z.real *= 2
    z[0].imag[...] = 1
    z[1:] = z[:-1] * 1j


def new_shape(v):
    x = np.empty(6, np.float32)
    x.fill(v[0])
    x.shape = (2, 3)
    return x


@pytest.mark.parametrize(
    "function",
    [
        overlapping_slices,
        through_views,
        with_out,
        by_masks,
        by_indices,
        parts_of_complex,
        new_shape,
    ],
)
def test_writes_reach_the_arguments(function):
    assert_agrees(function, *operands_for(function))


@pytest.mark.parametrize("view", [np.s_[::-1, ::2], np.s_[1:4, 6:0:-2], np.s_[:, 3:4]])
def test_strided_arguments(view):
    def function(x):
        x[0] += x.sum(0)
        return x * 2, x[1:]

    ours, theirs = A.copy(), A.copy()
    assert_same(
        (compiled(function, fullgraph=True)(ours[view]), ours), (function(theirs[view]), theirs)
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a + b,
        lambda a: a[5],
        lambda a, n: a[n],
        lambda u: u + 300,
        lambda n: n**-n,
        lambda n, a: np.add(n, a, out=n),
        lambda a: a.reshape(4, 4),
        lambda a: a[:0].max(),
        lambda a: a.sum(3),
        lambda s: np.linalg.inv(s * 0),
        lambda v: 1 / float(v[0] * 0),
        lambda v: math.log(-abs(v[0])),
        lambda a: bool(a > 0),
        lambda a: a[a > 9].min(),
        lambda v: int(v[0] / 0),
        lambda n: int(n[0, 1] + 9) ** 40,
    ],
    ids=lambda f: f.__code__.co_code.hex()[8:40],
)
def test_numpy_has_the_last_word(function):
    assert_agrees(function, *operands_for(function), whole=False)
