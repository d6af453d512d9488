"""Particles, fluids, fractals and spectra."""

import numpy as np

from benchmarks.arrays.kernel import kernel


def _accelerations(position, mass):
    apart = position[np.newaxis, :, :] - position[:, np.newaxis, :]
    inverse_cube = (np.sum(apart**2, axis=2) + 0.01) ** -1.5
    return np.stack([(apart[:, :, axis] * inverse_cube) @ mass for axis in range(3)], axis=1)


def _bodies(rng, n, steps):
    return *rng.standard_normal((2, n, 3)), rng.random(n) / n, 0.01, steps


@kernel(_bodies, tiny=(5, 3), usual=(150, 40))
def n_body(position, velocity, mass, dt, steps):
    energy = np.empty(steps)
    for step in range(steps):
        velocity += dt * _accelerations(position, mass)
        position += dt * velocity
        energy[step] = 0.5 * np.sum(mass[:, None] * velocity**2)
    return energy


def _solve_stream(stream, spin, sweeps):
    for _ in range(sweeps):
        around = stream[2:, 1:-1] + stream[:-2, 1:-1] + stream[1:-1, 2:] + stream[1:-1, :-2]
        stream[1:-1, 1:-1] = 0.25 * (around + spin[1:-1, 1:-1])


@kernel(
    lambda rng, n, steps, sweeps: (*np.zeros((2, n, n)), steps, sweeps),
    tiny=(7, 3, 2),
    usual=(60, 60, 30),
)
def driven_cavity(stream, spin, steps, sweeps):
    for _ in range(steps):
        _solve_stream(stream, spin, sweeps)
        spin[0, :] = -2 * stream[1, :]
        spin[-1, :] = -2 * stream[-2, :] - 2
        spin[:, 0] = -2 * stream[:, 1]
        spin[:, -1] = -2 * stream[:, -2]
        u = 0.5 * (stream[2:, 1:-1] - stream[:-2, 1:-1])
        v = 0.5 * (stream[1:-1, :-2] - stream[1:-1, 2:])
        east, west, north, south = spin[1:-1, 2:], spin[1:-1, :-2], spin[2:, 1:-1], spin[:-2, 1:-1]
        carried = 0.5 * (u * (east - west) + v * (north - south))
        spin[1:-1, 1:-1] += 0.1 * (east + west + north + south - 4 * spin[1:-1, 1:-1] - carried)


@kernel(lambda rng, n: (rng.random((n, n)), 1e-5), tiny=(5,), usual=(40,))
def settle(u, tolerance):
    change, steps = 1.0, 0
    while change > tolerance:
        old = u.copy()
        u[1:-1, 1:-1] = 0.2 * (
            old[1:-1, 1:-1] + old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2]
        )
        change = np.sqrt(np.sum((u - old) ** 2))
        steps += 1
    return steps


@kernel(lambda rng, n, limit: (n, limit), tiny=(8, 6), usual=(250, 50))
def mandelbrot(n, limit):
    rows, columns = np.mgrid[0:n, 0:n]
    c = (columns * (2.7 / n) - 2.05) + 1j * (rows * (2.4 / n) - 1.21)
    z = np.zeros(c.shape, dtype=np.complex128)
    counts = np.zeros(c.shape, dtype=np.int64)
    for _ in range(limit):
        inside = np.abs(z) < 2
        z[inside] = z[inside] ** 2 + c[inside]
        counts += inside
    return counts


@kernel(
    lambda rng, bits: (rng.random(2**bits) + 1j * rng.random(2**bits), bits), tiny=(4,), usual=(17,)
)
def fourier_stages(signal, stages):
    spectrum = signal.reshape(1, -1)
    for stage in range(stages):
        half = spectrum.shape[1] // 2
        twiddle = np.exp(-1j * np.pi * np.arange(2**stage) / 2**stage)
        even, odd = spectrum[:, :half], twiddle[:, None] * spectrum[:, half:]
        spectrum = np.vstack((even + odd, even - odd))
    return spectrum.ravel()


@kernel(lambda rng, n: tuple(rng.random((4, n))), tiny=(20,), usual=(500_000,))
def great_circle(lat1, lon1, lat2, lon2):
    h = (
        np.sin((lat2 - lat1) / 2) ** 2
        + np.cos(lat1) * np.cos(lat2) * np.sin((lon2 - lon1) / 2) ** 2
    )
    return 2 * 6371.0 * np.arcsin(np.sqrt(h))


@kernel(lambda rng, n, bins: (*rng.random((2, n)), bins), tiny=(60, 4), usual=(1_000_000, 500))
def radial_profile(radius, brightness, bins):
    counts, _ = np.histogram(radius, bins, range=(0.0, 1.0))
    totals, _ = np.histogram(radius, bins, range=(0.0, 1.0), weights=brightness)
    return totals / counts


@kernel(lambda rng, n, rings: (*rng.random((2, n)), rings), tiny=(60, 3), usual=(100_000, 100))
def ring_means(radius, brightness, rings):
    means = np.zeros(rings)
    for ring in range(rings):
        chosen = (radius >= ring / rings) & (radius < (ring + 1) / rings)
        means[ring] = brightness[chosen].mean()
    return means
