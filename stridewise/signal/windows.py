"""Windows of `M` samples, under SciPy's names. They are symmetric unless `sym` is false.

Each takes `dtype`, `layout`, `device` and `requires_grad`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from stridewise.eager.core import dtypes
from stridewise.eager.hints import Any, Tensor
from stridewise.eager.ops.creation import tapers

__all__ = [
    "bartlett", "blackman", "cosine", "exponential", "gaussian", "general_cosine",
    "general_hamming", "hamming", "hann", "kaiser", "nuttall",
]  # fmt: skip
__dir__ = __all__.copy  # An import by name does not pass through `_namespace`.


def _window(profile: tapers.Profile, M: int, sym: bool, options: dict[str, Any]) -> Tensor:
    if M < 0:
        raise ValueError(f"a window's length must not be negative, but got M={M}")
    dtype = options.get("dtype") or dtypes.get_default_dtype()
    if dtype not in (dtypes.float32, dtypes.float64):
        raise ValueError(f"a window's dtype must be float32 or float64, not {dtype}")
    return tapers.taper(profile, M, not sym, **options)


def bartlett(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    """A triangle."""
    return _window(tapers.triangle, M, sym, options)


def blackman(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    return _window(tapers.BLACKMAN, M, sym, options)


def cosine(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    """Half a period of a sine."""
    return _window(lambda at, end: ((at + 0.5) * (math.pi / (end + 1))).sin(), M, sym, options)


def exponential(
    M: int, *, center: float | None = None, tau: float = 1.0, sym: bool = True, **options: Any
) -> Tensor:
    """It falls by a factor of e for every `tau` samples from `center`."""
    if tau <= 0:
        raise ValueError(f"tau must be positive, but got {tau}")
    if sym and center is not None:
        raise ValueError("a symmetric window cannot be given a center")

    def profile(positions: Tensor, end: int) -> Tensor:
        return ((positions - (end / 2 if center is None else center)).abs() / -tau).exp()

    if M == 1 and center is not None:  # Its only sample need not be the peak.
        return _window(profile, 2, sym, options)[:1]
    return _window(profile, M, sym, options)


def gaussian(M: int, *, std: float = 1.0, sym: bool = True, **options: Any) -> Tensor:
    if std <= 0:
        raise ValueError(f"the standard deviation must be positive, but got {std}")
    return _window(lambda at, end: (((at - end / 2) / std).square() / -2).exp(), M, sym, options)


def general_cosine(M: int, *, a: Iterable[float], sym: bool = True, **options: Any) -> Tensor:
    """A sum of harmonics with the weights `a`, whose signs alternate."""
    if not (weights := tuple(a)):
        raise ValueError("general_cosine() needs at least one coefficient")
    return _window(tapers.cosines(weights), M, sym, options)


def general_hamming(M: int, *, alpha: float = 0.54, sym: bool = True, **options: Any) -> Tensor:
    return general_cosine(M, a=(alpha, 1 - alpha), sym=sym, **options)


def hamming(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    return general_hamming(M, sym=sym, **options)


def hann(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    return _window(tapers.HANN, M, sym, options)


def kaiser(M: int, *, beta: float = 12.0, sym: bool = True, **options: Any) -> Tensor:
    """A greater `beta` makes it narrower."""
    if beta < 0:
        raise ValueError(f"beta must not be negative, but got {beta}")
    return _window(tapers.bessel(beta), M, sym, options)


def nuttall(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    """The four-term Blackman-Harris window with the lowest side lobes."""
    return general_cosine(M, a=(0.3635819, 0.4891775, 0.1365995, 0.0106411), sym=sym, **options)
