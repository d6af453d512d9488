"""Stencils and time stepping."""

import numpy as np

from benchmarks.arrays.kernel import kernel


@kernel(
    lambda rng, n, steps: (rng.random(n), rng.random(n), steps), tiny=(20, 5), usual=(4000, 2000)
)
def diffuse_rod(u, v, steps):
    for _ in range(steps):
        v[1:-1] = (u[:-2] + u[1:-1] + u[2:]) / 3
        u[1:-1] = (v[:-2] + v[1:-1] + v[2:]) / 3


@kernel(lambda rng, n, steps: (rng.random((n, n)), steps), tiny=(9, 4), usual=(300, 100))
def relax_plate(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
    return np.abs(u).max()


@kernel(lambda rng, n, steps: (rng.random((n, n, n)), 0.1, steps), tiny=(6, 3), usual=(48, 40))
def heat_cube(t, rate, steps):
    for _ in range(steps):
        centre = t[1:-1, 1:-1, 1:-1]
        along_x = t[2:, 1:-1, 1:-1] - 2 * centre + t[:-2, 1:-1, 1:-1]
        along_y = t[1:-1, 2:, 1:-1] - 2 * centre + t[1:-1, :-2, 1:-1]
        along_z = t[1:-1, 1:-1, 2:] - 2 * centre + t[1:-1, 1:-1, :-2]
        centre += rate * (along_x + along_y + along_z)


def _fields(rng, n, steps):
    return *(rng.random((n, n + 8)) for _ in range(3)), np.sin(0.1 * np.arange(steps))


@kernel(_fields, tiny=(6, 4), usual=(200, 100))
def maxwell(ez, hx, hy, source):
    for step in range(len(source)):
        hx[:, :-1] -= 0.5 * (ez[:, 1:] - ez[:, :-1])
        hy[:-1, :] += 0.5 * (ez[1:, :] - ez[:-1, :])
        ez[1:, 1:] += 0.5 * (hy[1:, 1:] - hy[:-1, 1:] - hx[1:, 1:] + hx[1:, :-1])
        ez[0, :] = source[step]


@kernel(
    lambda rng, n, sweeps: (rng.random((n, n)), rng.random((n, n)), sweeps),
    tiny=(6, 2),
    usual=(50, 12),
)
def gauss_seidel(u, f, sweeps):
    rows, columns = u.shape
    for _ in range(sweeps):
        for i in range(1, rows - 1):
            for j in range(1, columns - 1):
                u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - f[i, j])


def _atmosphere(rng, n, levels):
    return rng.random((n + 4, n + 4, levels)), np.empty((n, n, levels)), 0.02


@kernel(_atmosphere, tiny=(4, 3), usual=(128, 60))
def limited_diffusion(q, out, rate):
    curve = q[2:, 1:-1] + q[:-2, 1:-1] + q[1:-1, 2:] + q[1:-1, :-2] - 4 * q[1:-1, 1:-1]
    east = np.diff(curve[:, 1:-1], axis=0)
    north = np.diff(curve[1:-1], axis=1)
    east = np.where(east * np.diff(q[1:-1, 2:-2], axis=0) < 0, east, 0.0)
    north = np.where(north * np.diff(q[2:-2, 1:-1], axis=1) < 0, north, 0.0)
    out[...] = q[2:-2, 2:-2] - rate * (east[1:] - east[:-1] + north[:, 1:] - north[:, :-1])


@kernel(lambda rng, n, steps: (n, steps), tiny=(12, 5), usual=(1000, 2000))
def plucked_string(n, steps):
    x = np.linspace(0.0, 1.0, n)
    now = np.exp(-200 * (x - 0.3) ** 2)
    before = now.copy()
    after = np.zeros(n)
    for _ in range(steps):
        after[1:-1] = 2 * now[1:-1] - before[1:-1] + 0.5 * (now[2:] - 2 * now[1:-1] + now[:-2])
        before, now, after = now, after, before
    return now
