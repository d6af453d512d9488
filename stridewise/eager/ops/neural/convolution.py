"""Convolution in any number of dimensions, as matrix products over patches of the input.

The result and its two gradients are each linear in both operands, so the three primitives are one
another's derivatives.
"""

from __future__ import annotations

import dataclasses
import itertools
import math

from stridewise.eager.core.layout import Shape
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.core.spec import Spec, common_device
from stridewise.eager.hints import Any, Iterator, Sequence, Tensor
from stridewise.eager.ops.neural.images import image_spec
from stridewise.eager.ops.pointwise.arithmetic import conjugate
from stridewise.eager.runtime.memory import block_size

# Patches are gathered a tile at a time, so that they are still in the cache when they are used.
TILE_ELEMENTS = 1 << 18
TILE_LEAST_POSITIONS = 768  # With fewer, a matrix product spends its time on reading the weights.


@dataclasses.dataclass(frozen=True)
class Geometry:
    """How the filters move over the input. All but `groups` are for each spatial dimension."""

    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int

    def reach(self, kernel: Sequence[int]) -> Shape:
        """How far the filters extend."""
        return tuple((size - 1) * step + 1 for size, step in zip(kernel, self.dilation))

    def padded(self, sizes: Sequence[int]) -> Shape:
        return tuple(size + 2 * padding for size, padding in zip(sizes, self.padding))

    def positions(self, sizes: Sequence[int], kernel: Sequence[int]) -> Shape:
        """How many places the filters take: the result's spatial sizes."""
        dimensions = zip(self.padded(sizes), self.reach(kernel), self.stride)
        return tuple((size - reach) // stride + 1 for size, reach, stride in dimensions)


def _padded_zeros(xp: Any, shape: Shape, dtype: Any, geometry: Geometry) -> tuple[Any, Any]:
    """Zeros with room for the padding, and the view of them that leaves it out."""
    whole = xp.zeros(shape[:2] + geometry.padded(shape[2:]), dtype)
    inside = [slice(before, before + size) for before, size in zip(geometry.padding, shape[2:])]
    return whole, whole[..., *inside]


def _padded(xp: Any, x: Any, geometry: Geometry) -> Any:
    if not any(geometry.padding):
        return xp.ascontiguousarray(x)
    whole, inside = _padded_zeros(xp, x.shape, x.dtype, geometry)
    inside[...] = x
    return whole


def _patches(xp: Any, padded: Any, kernel: Shape, positions: Shape, geometry: Geometry) -> Any:
    """A view of what each tap meets at each position: (channels, *kernel, batch, *positions)."""
    (batch, channels), (batch_step, channel_step, *steps) = padded.shape[:2], padded.strides
    tap_steps = [step * dilation for step, dilation in zip(steps, geometry.dilation)]
    position_steps = [step * stride for step, stride in zip(steps, geometry.stride)]
    return xp.lib.stride_tricks.as_strided(
        padded,
        (channels, *kernel, batch, *positions),
        (channel_step, *tap_steps, batch_step, *position_steps),
    )


def _tiles(patches: Any, rank: int) -> Iterator[tuple[Any, ...]]:
    """Indices for arrays that end in (batch, *positions): a few samples, or a few rows of one."""
    if not patches.size:
        return
    batch, rows, *others = patches.shape[rank + 1 :]
    elements = block_size(TILE_ELEMENTS, patches)
    wanted = max(elements // math.prod(patches.shape[: rank + 1]), TILE_LEAST_POSITIONS)
    height = max(wanted // math.prod(others), 1)
    samples = max(height // rows, 1)
    height = math.ceil(rows / math.ceil(rows / height))  # Leaves no sliver at the end.
    for sample, row in itertools.product(range(0, batch, samples), range(0, rows, height)):
        rest = [slice(None)] * len(others)
        yield ..., slice(sample, sample + samples), slice(row, row + height), *rest


def _matrices(xp: Any, tile: Any, geometry: Geometry) -> Any:
    """A tile as one matrix for each group, with a column for each sample and position."""
    columns = math.prod(tile.shape[-1 - len(geometry.stride) :])
    return xp.ascontiguousarray(tile).reshape(geometry.groups, -1, columns)


def _filters(xp: Any, weight: Any, groups: int) -> Any:
    shape = groups, len(weight) // groups, math.prod(weight.shape[1:])
    return xp.ascontiguousarray(weight).reshape(shape)


def _convolve(xp: Any, x: Any, weight: Any, *, geometry: Geometry) -> Any:
    kernel, filters = weight.shape[2:], _filters(xp, weight, geometry.groups)
    positions = geometry.positions(x.shape[2:], kernel)
    patches = _patches(xp, _padded(xp, x, geometry), kernel, positions, geometry)
    result = (xp.empty if patches.size else xp.zeros)((len(x), len(weight), *positions), x.dtype)
    for tile in _tiles(patches, len(kernel)):
        part = result.swapaxes(0, 1)[tile]
        part[...] = xp.matmul(filters, _matrices(xp, patches[tile], geometry)).reshape(part.shape)
    return result


def _input_gradient(xp: Any, grad: Any, weight: Any, *, geometry: Geometry, shape: Shape) -> Any:
    kernel, filters = weight.shape[2:], _filters(xp, weight, geometry.groups).swapaxes(1, 2)
    whole, result = _padded_zeros(xp, shape, grad.dtype, geometry)
    patches = _patches(xp, whole, kernel, grad.shape[2:], geometry)
    # With one filter in a group there is nothing to sum, and BLAS is slow at that.
    product = xp.multiply if filters.shape[2] == 1 else xp.matmul
    for tile in _tiles(patches, len(kernel)):
        part = patches[tile]
        shares = product(filters, _matrices(xp, grad.swapaxes(0, 1)[tile], geometry))
        shares = shares.reshape(part.shape)
        # Patches overlap, but the elements that one tap meets do not.
        for tap in itertools.product(*map(range, kernel)):
            part[:, *tap] += shares[:, *tap]
    return result


def _weight_gradient(xp: Any, x: Any, grad: Any, *, geometry: Geometry, shape: Shape) -> Any:
    patches = _patches(xp, _padded(xp, x, geometry), shape[2:], grad.shape[2:], geometry)
    result = xp.zeros(shape, x.dtype)
    for tile in _tiles(patches, len(shape) - 2):
        grads = _matrices(xp, grad.swapaxes(0, 1)[tile], geometry)
        inputs = _matrices(xp, patches[tile], geometry)
        result += xp.matmul(grads, inputs.swapaxes(1, 2)).reshape(shape)
    return result


def _convolution_rule(x: Spec, weight: Spec, *, geometry: Geometry) -> Spec:
    common_device([x, weight])
    sizes, kernel = x.shape[2:], weight.shape[2:]
    positions = geometry.positions(sizes, kernel)
    if min(positions) < 1:
        raise RuntimeError(
            f"Kernel size can't be greater than actual input size: the padded input is "
            f"{list(geometry.padded(sizes))}, and the kernel covers {list(geometry.reach(kernel))}"
        )
    return image_spec((x.shape[0], weight.shape[0], *positions), x, weight)


def _gradient_rule(a: Spec, b: Spec, *, geometry: Geometry, shape: Shape) -> Spec:
    common_device([a, b])
    return image_spec(shape, a, b)


def _by_input(grad: Tensor, weight: Tensor, x_spec: Spec, geometry: Geometry) -> Tensor:
    return INPUT_GRADIENT(grad, conjugate(weight), geometry=geometry, shape=x_spec.shape)


def _by_weight(grad: Tensor, x: Tensor, weight_spec: Spec, geometry: Geometry) -> Tensor:
    return WEIGHT_GRADIENT(conjugate(x), grad, geometry=geometry, shape=weight_spec.shape)


CONVOLUTION = Primitive(
    "convolution",
    "x, weight",
    rule=_convolution_rule,
    kernel=_convolve,
    derivatives={"x": _by_input, "weight": _by_weight},
    batching="convolution",
)
# In both gradients, `y` has the shape of the convolution's result, and `shape` is their own.
INPUT_GRADIENT: Primitive = Primitive(
    "convolution_input_gradient",
    "y, weight",
    rule=_gradient_rule,
    kernel=_input_gradient,
    derivatives={
        "y": lambda grad, weight, geometry: CONVOLUTION(grad, conjugate(weight), geometry=geometry),
        "weight": lambda grad, y, weight_spec, geometry: WEIGHT_GRADIENT(
            grad, conjugate(y), geometry=geometry, shape=weight_spec.shape
        ),
    },
    batching="convolution",
)
WEIGHT_GRADIENT: Primitive = Primitive(
    "convolution_weight_gradient",
    "x, y",
    rule=_gradient_rule,
    kernel=_weight_gradient,
    derivatives={
        "x": lambda grad, y, x_spec, geometry: INPUT_GRADIENT(
            conjugate(y), grad, geometry=geometry, shape=x_spec.shape
        ),
        "y": lambda grad, x, geometry: CONVOLUTION(conjugate(x), grad, geometry=geometry),
    },
    batching="convolution",
)
