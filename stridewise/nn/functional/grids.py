"""Sampling images at arbitrary points, whose coordinates run from -1 to 1."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

from stridewise.eager.core.declare import namespaced
from stridewise.eager.hints import Sequence, Tensor
from stridewise.eager.ops.copying.joins import stack
from stridewise.eager.ops.index.gathers import pick
from stridewise.eager.ops.neural.activations import HARDTANH
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.eager.ops.shared.validation import require_floating, require_same_dtype
from stridewise.nn.functional.interpolation import cubic

__all__ = ["affine_grid", "grid_sample"]

FEW_CHANNELS = 4


class Tap(NamedTuple):
    """One of the elements along a dimension that each point takes a share of."""

    element: Tensor  # Still as floats, and perhaps outside the input.
    weight: Tensor


def _confined(place: Tensor, length: int, padding_mode: str, align_corners: bool) -> Tensor:
    """Move a place outside the input to the one inside that stands for it."""
    if padding_mode == "zeros":
        return place
    edge, span = (0, length - 1) if align_corners else (-0.5, length)
    if padding_mode == "reflection" and span:
        place = (span - ((place - edge).abs() % (2 * span) - span).abs()) + edge
    return HARDTANH(where(place != place, 0, place), 0, length - 1)


def _taps(
    coordinate: Tensor, length: int, mode: str, padding_mode: str, align_corners: bool
) -> list[Tap]:
    def confined(place: Tensor) -> Tensor:
        return _confined(place, length, padding_mode, align_corners)

    place = (coordinate + 1) * ((length - 1 if align_corners else length) / 2)
    place = place if align_corners else place - 0.5
    place = place if mode == "bicubic" else confined(place)
    if mode == "nearest":
        nearest = place.round()
        # A weight of 1 that gives the grid its gradient, which is zero.
        return [Tap(nearest, where(nearest == 0, nearest, 0) + 1)]
    below = place.detach().floor()
    if mode == "bilinear":
        return [Tap(below, below + 1 - place), Tap(below + 1, place - below)]
    return [Tap(confined(below + tap), cubic((place - below - tap).abs())) for tap in range(-1, 3)]


def _share(pixels: Tensor, taps: Sequence[Tap]) -> Tensor:
    """What one neighbour adds to each point. `pixels` has its channels last."""
    batch = pixels._new_arange(len(pixels)).view(-1, *[1] * len(taps))
    inside = [(tap.element >= 0) & (tap.element < n) for tap, n in zip(taps, pixels.shape[1:])]
    indices = [
        tap.element.detach().long().clamp(0, n - 1) for tap, n in zip(taps, pixels.shape[1:])
    ]
    is_inside = functools.reduce(Tensor.logical_and, inside).unsqueeze(-1)
    weight = functools.reduce(Tensor.mul, [tap.weight for tap in taps]).unsqueeze(-1)
    return where(is_inside, pick(pixels, [batch, *indices]), 0) * weight


@namespaced
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """The input at the points of a grid, whose last dimension is (x, y) or (x, y, z)."""
    if mode not in ("bilinear", "nearest", "bicubic"):
        raise ValueError(f"mode must be 'bilinear', 'nearest' or 'bicubic', not {mode!r}")
    if padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(f"padding_mode {padding_mode!r} is not 'zeros', 'border' or 'reflection'")
    require_floating("grid_sample", input)
    require_same_dtype("grid_sample", input, grid)
    rank = input.ndim - 2
    fits = grid.ndim == input.ndim and (grid.shape[0], grid.shape[-1]) == (input.shape[0], rank)
    if rank not in (2, 3) or not fits or not math.prod(input.shape[2:]):
        raise RuntimeError(f"cannot sample {list(input.shape)} on a grid {list(grid.shape)}")
    taps = [
        _taps(coordinate, length, mode, padding_mode, bool(align_corners))
        for coordinate, length in zip(upcast(grid).unbind(-1)[::-1], input.shape[2:])
    ]
    pixels = upcast(input).movedim(1, -1)
    if input.shape[1] > FEW_CHANNELS and math.prod(grid.shape[1:]) >= math.prod(input.shape[2:]):
        pixels = pixels.contiguous()  # Then each point reads whole vectors of channels.
    shares = (_share(pixels, corner) for corner in itertools.product(*taps))
    return functools.reduce(Tensor.add, shares).movedim(-1, 1).contiguous().to(input.dtype)


@namespaced
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid for `grid_sample` that affine maps make of the pixels of images of a given size."""
    rank = len(size) - 2
    if rank not in (2, 3):
        raise NotImplementedError(f"affine_grid needs a size of 4 or 5 dimensions, not {size}")
    if not theta.dtype.is_floating_point or theta.shape[1:] != (rank, rank + 1) or min(size) < 1:
        raise ValueError(f"expected floating-point {rank}x{rank + 1} matrices and a positive size")
    maps, coordinates = upcast(theta), []
    for dim, length in enumerate(size[2:]):
        centred = 2 * maps._new_arange(length).to(maps.dtype) - (length - 1)
        coordinate = centred / (max(length - 1, 1) if align_corners else length)
        coordinates.append(coordinate.view(length, *[1] * (rank - 1 - dim)).expand(size[2:]))
    points = stack([*reversed(coordinates), maps.new_ones(size[2:])], -1).flatten(0, -2)
    return points.matmul(maps.mT).view(size[0], *size[2:], rank).to(theta.dtype)
