"""What Numba's users would write in place of a kernel. It takes the others as they are."""

import numpy as np
from numba import njit, prange


def diffuse_rod(u, v, steps):
    for _ in range(steps):
        for i in range(len(u) - 2):
            v[i + 1] = (u[i] + u[i + 1] + u[i + 2]) / 3
        for i in range(len(u) - 2):
            u[i + 1] = (v[i] + v[i + 1] + v[i + 2]) / 3


def relax_plate(u, steps):
    old, new = u.copy(), u.copy()
    for _ in range(steps):
        for i in prange(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                new[i, j] = 0.25 * (old[i + 1, j] + old[i - 1, j] + old[i, j + 1] + old[i, j - 1])
        old, new = new, old
    for i in range(u.shape[0]):
        for j in range(u.shape[1]):
            u[i, j] = old[i, j]
    return np.abs(u).max()


def heat_cube(t, rate, steps):
    for _ in range(steps):
        old = t.copy()
        for i in prange(1, t.shape[0] - 1):
            for j in range(1, t.shape[1] - 1):
                for k in range(1, t.shape[2] - 1):
                    around = old[i + 1, j, k] + old[i - 1, j, k] + old[i, j + 1, k]
                    around += old[i, j - 1, k] + old[i, j, k + 1] + old[i, j, k - 1]
                    t[i, j, k] += rate * (around - 6 * old[i, j, k])


def maxwell(ez, hx, hy, source):
    rows, columns = ez.shape
    for step in range(len(source)):
        for i in prange(rows):
            for j in range(columns - 1):
                hx[i, j] -= 0.5 * (ez[i, j + 1] - ez[i, j])
            if i < rows - 1:
                for j in range(columns):
                    hy[i, j] += 0.5 * (ez[i + 1, j] - ez[i, j])
        for i in prange(1, rows):
            for j in range(1, columns):
                ez[i, j] += 0.5 * (hy[i, j] - hy[i - 1, j] - hx[i, j] + hx[i, j - 1])
        for j in range(columns):
            ez[0, j] = source[step]


def limited_diffusion(q, out, rate):
    curve = np.empty_like(q)
    for i in prange(1, q.shape[0] - 1):
        for j in range(1, q.shape[1] - 1):
            for k in range(q.shape[2]):
                around = q[i + 1, j, k] + q[i - 1, j, k] + q[i, j + 1, k] + q[i, j - 1, k]
                curve[i, j, k] = around - 4 * q[i, j, k]
    for i in prange(2, q.shape[0] - 2):
        for j in range(2, q.shape[1] - 2):
            for k in range(q.shape[2]):
                c, here = curve[i, j, k], q[i, j, k]
                flux = _limited(curve[i + 1, j, k] - c, q[i + 1, j, k] - here)
                flux -= _limited(c - curve[i - 1, j, k], here - q[i - 1, j, k])
                flux += _limited(curve[i, j + 1, k] - c, q[i, j + 1, k] - here)
                flux -= _limited(c - curve[i, j - 1, k], here - q[i, j - 1, k])
                out[i - 2, j - 2, k] = here - rate * flux


@njit
def _limited(flux, slope):
    return flux if flux * slope < 0 else 0.0


def plucked_string(n, steps):
    now = np.exp(-200 * (np.linspace(0.0, 1.0, n) - 0.3) ** 2)
    before, after = now.copy(), np.zeros(n)
    for _ in range(steps):
        for i in range(1, n - 1):
            after[i] = 2 * now[i] - before[i] + 0.5 * (now[i + 1] - 2 * now[i] + now[i - 1])
        before, now, after = now, after, before
    return now


def rank_two_update(a, u, v, x):
    for i in prange(len(u)):
        for j in range(len(v)):
            a[i, j] += u[i] * v[j] + v[i] * u[j]
    x += 0.5 * (a @ x)


def lower_gram(c, a):
    for i in prange(a.shape[0]):
        for j in range(i + 1):
            total = 0.9 * c[i, j]
            for k in range(a.shape[1]):
                total += a[i, k] * a[j, k]
            c[i, j] = total


def triangular_product(upper, b):
    for j in prange(b.shape[1]):
        for i in range(b.shape[0]):
            total = 0.0
            for k in range(i, b.shape[0]):
                total += upper[i, k] * b[k, j]
            b[i, j] = total


def correlation(samples):
    count, width = samples.shape
    for j in prange(width):
        column = samples[:, j]
        mean, deviation = column.mean(), column.std() * np.sqrt(count / (count - 1))
        for i in range(count):
            column[i] = (column[i] - mean) / deviation
    result, columns = np.eye(width), samples.T.copy()
    for i in range(width - 1):
        products = columns[i + 1 :] @ columns[i]
        for j in range(i + 1, width):
            result[i, j] = result[j, i] = products[j - i - 1] / (count - 1)
    return result


def sparse_product(starts, columns, values, x):
    y = np.empty(len(starts) - 1)
    for row in prange(len(y)):
        total = 0.0
        for at in range(starts[row], starts[row + 1]):
            total += values[at] * x[columns[at]]
        y[row] = total
    return y


def tridiagonal(below, diagonal, above, x):
    n = x.shape[1]
    for i in prange(x.shape[0]):
        for k in range(1, n):
            factor = below[i, k] / diagonal[i, k - 1]
            diagonal[i, k] -= factor * above[i, k - 1]
            x[i, k] -= factor * x[i, k - 1]
        x[i, n - 1] /= diagonal[i, n - 1]
        for k in range(n - 2, -1, -1):
            x[i, k] = (x[i, k] - above[i, k] * x[i, k + 1]) / diagonal[i, k]


def n_body(position, velocity, mass, dt, steps):
    energy = np.zeros(steps)
    for step in range(steps):
        for i in prange(len(mass)):
            ax = ay = az = 0.0
            for j in range(len(mass)):
                dx = position[j, 0] - position[i, 0]
                dy = position[j, 1] - position[i, 1]
                dz = position[j, 2] - position[i, 2]
                square = dx * dx + dy * dy + dz * dz + 0.01
                pull = mass[j] / (square * np.sqrt(square))
                ax, ay, az = ax + pull * dx, ay + pull * dy, az + pull * dz
            velocity[i, 0] += dt * ax
            velocity[i, 1] += dt * ay
            velocity[i, 2] += dt * az
        for i in range(len(mass)):
            for axis in range(3):
                position[i, axis] += dt * velocity[i, axis]
                energy[step] += 0.5 * mass[i] * velocity[i, axis] ** 2
    return energy


def driven_cavity(stream, spin, steps, sweeps):
    n = len(stream)
    for _ in range(steps):
        for _ in range(sweeps):
            old = stream.copy()
            for i in range(1, n - 1):
                for j in range(1, n - 1):
                    around = old[i + 1, j] + old[i - 1, j] + old[i, j + 1] + old[i, j - 1]
                    stream[i, j] = 0.25 * (around + spin[i, j])
        for j in range(n):
            spin[0, j], spin[-1, j] = -2 * stream[1, j], -2 * stream[-2, j] - 2
        for i in range(n):
            spin[i, 0], spin[i, -1] = -2 * stream[i, 1], -2 * stream[i, -2]
        old = spin.copy()
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                u = 0.5 * (stream[i + 1, j] - stream[i - 1, j])
                v = 0.5 * (stream[i, j - 1] - stream[i, j + 1])
                east, west, north, south = (
                    old[i, j + 1],
                    old[i, j - 1],
                    old[i + 1, j],
                    old[i - 1, j],
                )
                carried = 0.5 * (u * (east - west) + v * (north - south))
                spin[i, j] += 0.1 * (east + west + north + south - 4 * old[i, j] - carried)


def settle(u, tolerance):
    change, steps = 1.0, 0
    while change > tolerance:
        old, total = u.copy(), 0.0
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                u[i, j] = 0.2 * (
                    old[i, j] + old[i + 1, j] + old[i - 1, j] + old[i, j + 1] + old[i, j - 1]
                )
                total += (u[i, j] - old[i, j]) ** 2
        change = np.sqrt(total)
        steps += 1
    return steps


def mandelbrot(n, limit):
    counts = np.zeros((n, n), dtype=np.int64)
    for row in prange(n):
        for column in range(n):
            c, z = complex(column * (2.7 / n) - 2.05, row * (2.4 / n) - 1.21), 0j
            for _ in range(limit):
                if z.real**2 + z.imag**2 >= 4:
                    break
                z = z * z + c
                counts[row, column] += 1
    return counts


def fourier_stages(signal, stages):
    old, new = signal.copy(), np.empty_like(signal)
    for stage in range(stages):
        rows = 2**stage
        half = len(signal) // (2 * rows)
        for row in prange(rows):
            twiddle = np.exp(-1j * np.pi * row / rows)
            for j in range(half):
                even, odd = old[2 * row * half + j], twiddle * old[(2 * row + 1) * half + j]
                new[row * half + j] = even + odd
                new[(rows + row) * half + j] = even - odd
        old, new = new, old
    return old


def radial_profile(radius, brightness, bins):
    counts, totals = np.zeros(bins), np.zeros(bins)
    for i in range(len(radius)):
        if 0 <= radius[i] <= 1:
            at = min(int(radius[i] * bins), bins - 1)
            counts[at] += 1
            totals[at] += brightness[i]
    return totals / counts


def ring_means(radius, brightness, rings):
    means = np.zeros(rings)
    for ring in prange(rings):
        inner, outer, total, count = ring / rings, (ring + 1) / rings, 0.0, 0
        for i in range(len(radius)):
            if (radius[i] >= inner) & (radius[i] < outer):
                total += brightness[i]
                count += 1
        means[ring] = total / count
    return means


def shortest_paths(distance):
    n = len(distance)
    for k in range(n):
        onward = distance[k].copy()
        for i in prange(n):
            first = distance[i, k]
            for j in range(n):
                distance[i, j] = min(distance[i, j], first + onward[j])


def blend_levels(first, second):
    out = np.empty_like(first)
    for i in prange(first.shape[0]):
        for j in range(first.shape[1]):
            out[i, j] = (min(max(first[i, j], 16), 235) * 77 + second[i, j] * 179 + 128) >> 8
    return out


def softmax(scores):
    out = np.empty_like(scores)
    for i in prange(scores.shape[0]):
        for j in range(scores.shape[1]):
            top, total = scores[i, j].max(), np.float32(0)
            for k in range(scores.shape[2]):
                out[i, j, k] = np.exp(scores[i, j, k] - top)
                total += out[i, j, k]
            for k in range(scores.shape[2]):
                out[i, j, k] /= total
    return out


def convolution(images, filters):
    batch, height, width, channels = images.shape
    size, count = filters.shape[0], filters.shape[3]
    out = np.zeros((batch, height - size + 1, width - size + 1, count), images.dtype)
    for n in prange(batch):
        for y in range(out.shape[1]):
            for x in range(out.shape[2]):
                for dy in range(size):
                    for dx in range(size):
                        for c in range(channels):
                            pixel = images[n, y + dy, x + dx, c]
                            for f in range(count):
                                out[n, y, x, f] += pixel * filters[dy, dx, c, f]
    return out


def nearest_centre(points, centres):
    labels, distances = np.empty(len(points), np.int64), np.empty(len(points))
    for i in prange(len(points)):
        least = np.inf
        for j in range(len(centres)):
            square = 0.0
            for k in range(points.shape[1]):
                square += (points[i, k] - centres[j, k]) ** 2
            if square < least:
                least, labels[i] = square, j
        distances[i] = np.sqrt(least)
    return labels, distances
