"""Products of matrices and vectors, and statistics."""

import numpy as np

from benchmarks.arrays.kernel import kernel


def _squares(count):
    return lambda rng, n: tuple(rng.random((n, n)) for _ in range(count))


@kernel(_squares(3), tiny=(7,), usual=(800,))
def scaled_product(a, b, c):
    c[:] = 1.5 * a @ b + 0.5 * c


@kernel(
    lambda rng, m, n: (rng.random((m, n)), rng.random(n), rng.random(m)),
    tiny=(7, 5),
    usual=(4000, 3000),
)
def least_squares_gradient(a, x, b):
    return (a @ x - b) @ a


@kernel(lambda rng, n: (rng.random((n, n)), *rng.random((3, n))), tiny=(6,), usual=(1500,))
def rank_two_update(a, u, v, x):
    a += np.outer(u, v) + np.outer(v, u)
    x += 0.5 * (a @ x)


@kernel(lambda rng, n, m: (rng.random((n, n, m)), rng.random((m, m))), tiny=(3, 5), usual=(80, 128))
def change_basis(field, basis):
    rows, columns, depth = field.shape
    field[:] = (field.reshape(rows * columns, depth) @ basis).reshape(rows, columns, depth)


@kernel(_squares(2), tiny=(6,), usual=(90,))
def lower_gram(c, a):
    for i in range(a.shape[0]):
        c[i, : i + 1] *= 0.9
        for k in range(a.shape[1]):
            c[i, : i + 1] += a[i, k] * a[: i + 1, k]


@kernel(_squares(2), tiny=(6,), usual=(110,))
def triangular_product(upper, b):
    for i in range(b.shape[0]):
        for j in range(b.shape[1]):
            b[i, j] = np.dot(upper[i, i:], b[i:, j])


@kernel(lambda rng, m, n: (rng.random((m, n)),), tiny=(9, 5), usual=(600, 500))
def correlation(samples):
    count, width = samples.shape
    samples -= samples.mean(axis=0)
    samples /= samples.std(axis=0, ddof=1)
    result = np.eye(width)
    for i in range(width - 1):
        result[i, i + 1 :] = result[i + 1 :, i] = samples[:, i] @ samples[:, i + 1 :] / (count - 1)
    return result


def _sparse_rows(rng, n, per_row):
    starts = np.concatenate([[0], rng.integers(0, 2 * per_row, n).cumsum()]).astype(np.uint32)
    columns = rng.integers(0, n, starts[-1], dtype=np.uint32)
    return starts, columns, rng.random(starts[-1]), rng.random(n)


@kernel(_sparse_rows, tiny=(9, 2), usual=(8000, 10))
def sparse_product(starts, columns, values, x):
    y = np.empty(len(starts) - 1)
    for row in range(len(y)):
        first, last = starts[row], starts[row + 1]
        y[row] = values[first:last] @ x[columns[first:last]]
    return y
