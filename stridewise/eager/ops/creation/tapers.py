"""The windows of signal processing, which taper a frame towards its ends."""

from __future__ import annotations

import math
from operator import index as as_index

from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import function
from stridewise.eager.hints import Any, Callable, Sequence, Tensor
from stridewise.eager.ops.creation.factories import IOTA, filled, new_spec
from stridewise.eager.ops.pointwise.special_functions import i0

# From the positions 0, 1, ... and the position of the window's far end to the window's heights.
Profile = Callable[[Tensor, int], Tensor]


def taper(
    profile: Profile, length: int, periodic: bool, *, requires_grad: bool = False, **options: Any
) -> Tensor:
    """A periodic window is a symmetric one that is one longer, without its last sample."""
    if as_index(length) < 0:
        raise RuntimeError(f"a window's length must not be negative, but got {length}")
    spec = new_spec((as_index(length),), dtypes.get_default_dtype(), **options)
    if not spec.dtype.is_floating_point:
        raise RuntimeError(f"a window needs a floating-point dtype, not {spec.dtype.name}")
    if length < 2:
        return filled(spec, 1, requires_grad)
    positions = IOTA(like=spec.new(dtype=dtypes.int64)).double()
    heights = profile(positions, length if periodic else length - 1)
    return heights.to(spec.dtype).requires_grad_(requires_grad)


def cosines(weights: Sequence[float]) -> Profile:
    """A weighted sum of harmonics, with alternating signs."""

    def profile(positions: Tensor, end: int) -> Tensor:
        angles, total = positions * (math.tau / end), positions.new_zeros(positions.shape)
        for harmonic, weight in enumerate(weights):
            total = total + (-1) ** harmonic * weight * (harmonic * angles).cos()
        return total

    return profile


def bessel(beta: float) -> Profile:
    def profile(positions: Tensor, end: int) -> Tensor:
        semicircle = (1 - (2 * positions / end - 1).square()).sqrt()
        return i0(beta * semicircle) / i0(positions.new_full((), beta))

    return profile


def triangle(positions: Tensor, end: int) -> Tensor:
    return 1 - (2 * positions / end - 1).abs()


HANN = cosines((0.5, 0.5))
BLACKMAN = cosines((0.42, 0.5, 0.08))


@function
def hann_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    """One period of a cosine, raised so that it starts at zero."""
    return taper(HANN, window_length, periodic, **options)


@function
def hamming_window(
    window_length: int,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    **options: Any,
) -> Tensor:
    """One period of `alpha - beta * cos`."""
    return taper(cosines((alpha, beta)), window_length, periodic, **options)


@function
def blackman_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    return taper(BLACKMAN, window_length, periodic, **options)


@function
def bartlett_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    """A triangle."""
    return taper(triangle, window_length, periodic, **options)


@function
def kaiser_window(
    window_length: int, periodic: bool = True, beta: float = 12.0, **options: Any
) -> Tensor:
    """A greater `beta` makes it narrower."""
    return taper(bessel(beta), window_length, periodic, **options)
