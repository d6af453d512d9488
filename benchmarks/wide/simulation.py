"""Physics, finance and numerical methods."""

import numpy as np

from benchmarks.wide.program import program

DIRECTIONS = [(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1)]
LATTICE_WEIGHTS = [4 / 9 / 4 ** (abs(x) + abs(y)) for x, y in DIRECTIONS]


def _field(random, *shape):
    return [random.normal(*shape)]


@program(_field, tiny=(20,), usual=(4096,))
def heat_equation(torch, initial):
    u = initial.clone()
    for _ in range(min(1000, u.shape[0])):
        u[1:-1] += 0.25 * (u[2:] - 2 * u[1:-1] + u[:-2])
    return u


@program(_field, tiny=(6, 6), usual=(128, 128))
def conjugate_gradients(torch, b):
    def screened_laplacian(u):
        p = torch.nn.functional.pad(u, (1, 1, 1, 1))
        return 4.1 * u - p[:-2, 1:-1] - p[2:, 1:-1] - p[1:-1, :-2] - p[1:-1, 2:]

    x, r, p = torch.zeros_like(b), b, b
    residual = (r * r).sum()
    tolerance = 1e-10 * residual
    while residual > tolerance:
        q = screened_laplacian(p)
        step = residual / (p * q).sum()
        x, r = x + step * p, r - step * q
        previous, residual = residual, (r * r).sum()
        p = r + residual / previous * p
    return x


@program(_field, tiny=(9, 12), usual=(4000, 252))
def monte_carlo_paths(torch, shocks):
    dt = 1 / shocks.shape[1]
    paths = 100 * torch.exp(torch.cumsum(0.01 * dt + 0.2 * dt**0.5 * shocks, dim=1))
    asian = (paths.mean(1) - 100).clamp(min=0)
    lookback = paths.amax(1) - paths[:, -1]
    return asian.mean(), lookback.mean()


def _wave_packet(random, side):
    y, x = np.meshgrid(*[np.linspace(-4, 4, side, dtype=np.float32)] * 2)
    return [np.exp(-(x * x + y * y) + 2j * x), (x * x + y * y) / 2]


@program(_wave_packet, tiny=(8,), usual=(128,))
def split_step(torch, psi, potential):
    k = 6.283 * torch.fft.fftfreq(psi.shape[0], 8 / psi.shape[0], dtype=potential.dtype)
    drift = torch.exp(-0.005j * (k[:, None] ** 2 + k**2))
    for _ in range(10):
        psi = psi * torch.exp(-0.01j * (potential + psi.abs() ** 2))
        psi = torch.fft.ifft2(torch.fft.fft2(psi) * drift)
    return psi.abs() ** 2


@program(
    lambda random, count: [np.eye(3, dtype=np.float32) + 0.1 * random.normal(count, 3, 3)],
    tiny=(5,),
    usual=(20_000,),
)
def elastic_stress(torch, deformation):
    volume = torch.linalg.det(deformation)[:, None, None]
    inverse = torch.linalg.inv(deformation).mT
    return 0.8 * (deformation - inverse) + 1.2 * volume.log() * inverse


def _crystal(random, side):
    sites = np.indices((side,) * 3, np.float32).reshape(3, -1).T
    return [1.2 * sites + 0.03 * random.normal(side**3, 3), np.float32([1.2 * side] * 3)]


@program(_crystal, tiny=(3,), usual=(9,), tolerance=1e-3)
def lennard_jones(torch, positions, box):
    offsets = positions[:, None] - positions
    offsets = offsets - box * torch.round(offsets / box)
    squared = (offsets**2).sum(-1).fill_diagonal_(float("inf"))
    sixth = torch.where(squared < 2.1, squared**-3, 0)
    forces = ((48 * sixth**2 - 24 * sixth) / squared)[..., None] * offsets
    return forces.sum(1), 2 * (sixth**2 - sixth).sum()


@program(
    lambda random, *shape: [random.uniform(0.1, 0.12, 9, *shape)], tiny=(5, 6), usual=(128, 256)
)
def lattice_boltzmann(torch, f):
    directions, weights = f.new_tensor(DIRECTIONS), f.new_tensor(LATTICE_WEIGHTS)[:, None, None]
    for _ in range(2):
        density = f.sum(0)
        velocity = torch.einsum("qd,qxy->dxy", directions, f) / density
        along = torch.einsum("qd,dxy->qxy", directions, velocity)
        speed = (velocity**2).sum(0)
        f = f + (weights * density * (1 + 3 * along + 4.5 * along**2 - 1.5 * speed) - f) / 0.6
        f = torch.stack([f[q].roll(shift, (0, 1)) for q, shift in enumerate(DIRECTIONS)])
    return f


@program(lambda random, *shape: [random.normal(*shape) > 0.5], tiny=(6, 7), usual=(512, 512))
def game_of_life(torch, alive):
    for _ in range(4):
        cells = alive.to(torch.uint8)
        neighbours = sum(cells.roll(shift, (0, 1)) for shift in DIRECTIONS if any(shift))
        alive = (neighbours == 3) | (alive & (neighbours == 2))
    return alive.to(torch.uint8)


@program(_field, tiny=(5, 3), usual=(4096, 3))
def lorenz_ensemble(torch, state):
    def slope(state):
        x, y, z = state.unbind(-1)
        return torch.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], dim=-1)

    dt = 0.005
    for _ in range(20):
        k1 = slope(state)
        k2 = slope(state + dt / 2 * k1)
        k3 = slope(state + dt / 2 * k2)
        k4 = slope(state + dt * k3)
        state = state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return state


@program(
    lambda random, count: [random.uniform(0, 256, count), random.normal(count)],
    tiny=(40,),
    usual=(200_000,),
)
def particle_in_cell(torch, positions, velocities):
    cell = positions.floor()
    share, left = positions - cell, cell.long() % 256
    right = (left + 1) % 256
    charge = positions.new_zeros(256)
    charge.scatter_add_(0, left, 1 - share).scatter_add_(0, right, share)
    field = (charge / charge.mean() - 1).cumsum(0)
    velocities = velocities + 0.1 * (field[left] * (1 - share) + field[right] * share)
    return positions + 0.1 * velocities, velocities
