"""The kernel suite: plain float32 tensor code, which runs on this library or on PyTorch.

Where PyTorch has a fused operator the code calls it, so that PyTorch is seen at its best.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from stridewise.eager.core.tensor import Tensor
from stridewise.eager.runtime.memory import Array

Function = Callable[..., Any]
Dimensions = tuple[int, ...]

# Tiny only shows that a workload runs. Small stays in the caches, and large is far beyond them.
SIZES = ("tiny", "small", "large")
FIXED = "fixed"  # The only size of a workload that measures the cost of a call.


class Random:
    """Seeded float32 inputs."""

    def __init__(self) -> None:
        self.generator = np.random.default_rng(0)

    def normal(self, *shape: int) -> Array:
        return self.generator.standard_normal(shape, np.float32)

    def uniform(self, low: float, high: float, *shape: int) -> Array:
        return low + (high - low) * self.generator.random(shape, np.float32)


@dataclasses.dataclass(frozen=True)
class Workload:
    """A function of tensors, and its inputs."""

    define: Callable[[ModuleType], Function]  # From `torch` or `stridewise` to the function.
    inputs: Callable[..., list[Array]]  # From a `Random` and the dimensions to the arguments.
    dimensions: Mapping[str, Dimensions]  # For each size.

    @property
    def name(self) -> str:
        return self.define.__name__

    def arrays(self, size: str) -> list[Array]:
        return self.inputs(Random(), *self.dimensions[size])

    def bind(self, torch: ModuleType, arrays: Sequence[Array]) -> tuple[Function, list[Tensor]]:
        """The function, and its arguments in the library's own memory."""
        return self.define(torch), [torch.tensor(array) for array in arrays]

    def least_bytes(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> int:
        """What must move at least: each input is read once, and each output written once."""
        return sum(array.nbytes for array in (*inputs, *outputs))


class Case(NamedTuple):
    workload: Workload
    size: str


def cases(workloads: Iterable[Workload], sizes: Sequence[str]) -> list[Case]:
    return [
        Case(workload, size)
        for workload in workloads
        for size in workload.dimensions
        if size in (*sizes, FIXED)
    ]


def sized(tiny: Dimensions, small: Dimensions, large: Dimensions) -> dict[str, Dimensions]:
    return dict(zip(SIZES, (tiny, small, large)))


def gelu(torch: ModuleType) -> Function:
    functional = torch.nn.functional

    def bias_gelu_residual(x: Tensor, residual: Tensor, bias: Tensor) -> Any:
        return functional.gelu(x + bias, approximate="tanh") + residual

    return bias_gelu_residual


def black_scholes(torch: ModuleType) -> Function:
    rate, volatility = 0.02, 0.3

    def normal_cdf(x: Tensor) -> Any:
        return 0.5 * (1 + torch.erf(x * math.sqrt(0.5)))

    def call_and_put(spot: Tensor, strike: Tensor, years: Tensor) -> Any:
        spread = volatility * torch.sqrt(years)
        d1 = (torch.log(spot / strike) + (rate + volatility**2 / 2) * years) / spread
        discounted = strike * torch.exp(-rate * years)
        call = spot * normal_cdf(d1) - discounted * normal_cdf(d1 - spread)
        return call, call - spot + discounted

    return call_and_put


def layer_norm(torch: ModuleType) -> Function:
    functional = torch.nn.functional

    def residual_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Any:
        return functional.layer_norm(x + residual, weight.shape, weight, bias)

    return residual_layer_norm


def softmax(torch: ModuleType) -> Function:
    def scaled_masked_softmax(scores: Tensor, hidden: Tensor) -> Any:
        return torch.softmax((scores * 0.125).masked_fill(hidden, -math.inf), dim=-1)

    return scaled_masked_softmax


def rotary(torch: ModuleType) -> Function:
    functional = torch.nn.functional

    def norm_and_rotate(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Any:
        batch, length, half = x.shape[0], x.shape[1], cos.shape[1]
        normed = functional.rms_norm(x, weight.shape, weight, 1e-6)
        heads = normed.view(batch, length, -1, 2 * half).transpose(1, 2)
        a, b = heads[..., :half], heads[..., half:]
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)

    return norm_and_rotate


def transposed_add(torch: ModuleType) -> Function:
    def add_transposed(a: Tensor, b: Tensor) -> Any:
        return torch.relu(b + a.t() * 2)

    return add_transposed


def column_sums(torch: ModuleType) -> Function:
    def sum_columns(x: Tensor, g: Tensor) -> Any:
        return torch.sum(x * g, 0), torch.sum(g, 0)

    return sum_columns


def stencil(torch: ModuleType) -> Function:
    def diffuse(u: Tensor) -> Any:
        out = torch.clone(u)
        out[1:-1, 1:-1] = 0.2 * (
            u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        )
        return out

    return diffuse


def n_body(torch: ModuleType) -> Function:
    def forces(positions: Tensor, masses: Tensor) -> Any:
        offsets = positions[None, :, :] - positions[:, None, :]
        pull = masses * (torch.sum(offsets * offsets, -1) + 0.01) ** -1.5
        return masses[:, None] * torch.sum(offsets * pull[:, :, None], 1)

    return forces


def small_ops(torch: ModuleType) -> Function:
    def twenty_five_operations(x: Tensor, y: Tensor) -> Any:
        for _ in range(5):
            x = torch.relu(x * y + 0.5) * 0.9 - y
        return x

    return twenty_five_operations


def _dense(matrices: int, vectors: int, random: Random, rows: int, columns: int) -> list[Array]:
    """So many matrices, and then so many vectors as long as their rows."""
    shapes = [(rows, columns)] * matrices + [(columns,)] * vectors
    return [random.normal(*shape) for shape in shapes]


def _matrices(count: int, vectors: int = 0) -> Callable[..., list[Array]]:
    return functools.partial(_dense, count, vectors)  # Unlike a closure, this can be pickled.


def _options(random: Random, count: int) -> list[Array]:
    return [random.uniform(*bounds, count) for bounds in ((5, 30), (1, 100), (0.25, 10))]


def _attention_scores(random: Random, heads: int, length: int) -> list[Array]:
    return [8 * random.normal(heads, length, length), ~np.tri(length, dtype=bool)]


def _tokens(random: Random, batch: int, length: int, width: int) -> list[Array]:
    angles = np.outer(np.arange(length), 1e4 ** -np.linspace(0, 1, 32)).astype(np.float32)
    x, weight = random.normal(batch, length, width), random.normal(width)
    return [x, weight, np.cos(angles), np.sin(angles)]


def _bodies(random: Random, count: int) -> list[Array]:
    return [random.normal(count, 3), random.uniform(0.5, 2, count)]


KERNELS = (
    Workload(gelu, _matrices(2, vectors=1), sized((5, 40), (384, 1024), (18_000, 1024))),
    Workload(black_scholes, _options, sized((100,), (250_000,), (11_000_000,))),
    Workload(layer_norm, _matrices(2, vectors=2), sized((5, 40), (384, 1024), (18_000, 1024))),
    Workload(softmax, _attention_scores, sized((2, 19), (8, 255), (104, 511))),
    Workload(rotary, _tokens, sized((2, 3, 128), (2, 256, 1024), (26, 1024, 1024))),
    Workload(transposed_add, _matrices(2), sized((20, 20), (640, 640), (4224, 4224))),
    Workload(column_sums, _matrices(2), sized((5, 40), (512, 1024), (26_000, 1024))),
    Workload(stencil, _matrices(1), sized((6, 21), (768, 768), (5120, 5120))),
    Workload(n_body, _bodies, sized((21,), (1024,), (4096,))),  # Bound by arithmetic at any size.
    Workload(small_ops, _matrices(0, vectors=2), {FIXED: (1, 64)}),
)
