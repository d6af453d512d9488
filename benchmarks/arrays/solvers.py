"""Factorizations, and direct and iterative solvers."""

import numpy as np

from benchmarks.arrays.kernel import kernel


def _definite(rng, n):
    a = rng.random((n, n))
    return (a + a.T + n * np.eye(n),)


def _system(rng, n):
    return *_definite(rng, n), rng.random(n)


@kernel(_definite, tiny=(6,), usual=(150,))
def cholesky(a):
    for j in range(len(a)):
        a[j, j] = np.sqrt(a[j, j] - a[j, :j] @ a[j, :j])
        for i in range(j + 1, len(a)):
            a[i, j] = (a[i, j] - a[i, :j] @ a[j, :j]) / a[j, j]


@kernel(_definite, tiny=(6,), usual=(110,))
def doolittle(a):
    n = a.shape[0]
    for k in range(n):
        for j in range(k, n):
            a[k, j] -= a[k, :k] @ a[:k, j]
        for i in range(k + 1, n):
            a[i, k] = (a[i, k] - a[i, :k] @ a[:k, k]) / a[k, k]


@kernel(_system, tiny=(7,), usual=(2500,))
def back_substitution(upper, b):
    x = np.zeros_like(b)
    for i in range(len(b) - 1, -1, -1):
        x[i] = (b[i] - upper[i, i + 1 :] @ x[i + 1 :]) / upper[i, i]
    return x


@kernel(lambda rng, m, n: (rng.standard_normal((m, n)),), tiny=(8, 4), usual=(120, 90))
def gram_schmidt(q):
    n = q.shape[1]
    r = np.zeros((n, n))
    for j in range(n):
        for i in range(j):
            r[i, j] = q[:, i] @ q[:, j]
            q[:, j] -= r[i, j] * q[:, i]
        r[j, j] = np.linalg.norm(q[:, j])
        np.divide(q[:, j], r[j, j], q[:, j])
    return r


@kernel(lambda rng, n: (1 / (1 + np.arange(n + 1.0)) ** 1.5,), tiny=(7,), usual=(2000,))
def autoregression(covariance):
    order = len(covariance) - 1
    weights = np.zeros(order)
    error = covariance[0]
    for k in range(order):
        reflection = (covariance[k + 1] - np.dot(weights[:k], covariance[k:0:-1])) / error
        weights[:k] -= reflection * weights[:k][::-1]
        weights[k] = reflection
        error *= 1 - reflection**2
    return weights, error


def _columns(rng, n, count):
    return rng.random((count, n)), 3 + rng.random((count, n)), *rng.random((2, count, n))


@kernel(_columns, tiny=(6, 4), usual=(600, 500))
def tridiagonal(below, diagonal, above, x):
    n = x.shape[1]
    for k in range(1, n):
        factor = below[:, k] / diagonal[:, k - 1]
        diagonal[:, k] -= factor * above[:, k - 1]
        x[:, k] -= factor * x[:, k - 1]
    x[:, -1] /= diagonal[:, -1]
    for k in range(n - 2, -1, -1):
        x[:, k] = (x[:, k] - above[:, k] * x[:, k + 1]) / diagonal[:, k]


def _resolvent(rng, n, count):
    points = 2.0 * n + 2j * np.exp(2j * np.pi * rng.random(count))
    return _definite(rng, n)[0] / 4, rng.random((n, 8)) + 0j, points


@kernel(_resolvent, tiny=(5, 3), usual=(100, 32))
def contour_sum(a, probes, points):
    total = np.zeros_like(probes)
    for z in points:
        solution = np.linalg.solve(z * np.eye(len(a)) - a, probes)
        if z.imag < 0:
            solution = -solution
        total += z * solution
    return total
