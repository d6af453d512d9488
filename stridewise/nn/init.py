"""Initial values for parameters. Each function fills a tensor in place, outside the tape."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from typing import ParamSpec

from stridewise import linalg
from stridewise.eager import functions
from stridewise.eager.autograd.modes import no_grad
from stridewise.eager.core import dtypes
from stridewise.eager.hints import Generator, Tensor

__all__ = [
    "calculate_gain", "constant_", "zeros_", "ones_", "eye_", "dirac_",
    "uniform_", "normal_", "trunc_normal_", "xavier_uniform_", "xavier_normal_",
    "kaiming_uniform_", "kaiming_normal_", "orthogonal_", "sparse_",
    "constant", "dirac", "eye", "kaiming_normal", "kaiming_uniform", "normal", "orthogonal",
    "sparse", "uniform", "xavier_normal", "xavier_uniform",
]  # fmt: skip

P = ParamSpec("P")

_CONVOLUTIONS = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
_GAINS: dict[str, float] = {
    **dict.fromkeys(("linear", "sigmoid", *_CONVOLUTIONS), 1),
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 3 / 4,
}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that makes up for the variance lost in a nonlinearity."""
    if nonlinearity in _GAINS:
        return _GAINS[nonlinearity]
    if nonlinearity != "leaky_relu":
        raise ValueError(f"Unsupported nonlinearity {nonlinearity}")
    slope = 0.01 if param is None else param
    if isinstance(slope, bool) or not isinstance(slope, (int, float)):
        raise ValueError(f"the negative slope must be a number, not {param!r}")
    return math.sqrt(2 / (1 + slope**2))


@no_grad()
def constant_(tensor: Tensor, val: float) -> Tensor:
    return tensor.fill_(val)


def zeros_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 1)


@no_grad()
def eye_(tensor: Tensor) -> Tensor:
    """The identity matrix."""
    _require_matrix(tensor, "eye_")
    tensor.zero_().diagonal().fill_(1)
    return tensor


@no_grad()
def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """A convolution kernel that passes as many channels as it can through unchanged."""
    if tensor.ndim not in (3, 4, 5):
        raise ValueError(f"dirac_ needs 3, 4 or 5 dimensions, but got {tensor.ndim}")
    if tensor.shape[0] % groups:
        raise ValueError(f"{tensor.shape[0]} output channels do not divide into {groups} groups")
    centres = tensor.zero_()[(..., *[size // 2 for size in tensor.shape[2:]])]
    centres.view(groups, -1, tensor.shape[1]).diagonal(0, 1, 2).fill_(1)
    return tensor


@no_grad()
def uniform_(
    tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None
) -> Tensor:
    return tensor.uniform_(a, b, generator=generator)


@no_grad()
def normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> Tensor:
    return tensor.normal_(mean, std, generator=generator)


@no_grad()
def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Normal values within `[a, b]`, drawn by inverting the distribution function."""
    if not a - 2 * std <= mean <= b + 2 * std:
        warnings.warn("trunc_normal_ is inexact with the mean so far outside [a, b]", stacklevel=3)
    scale = std * math.sqrt(2)
    low, high = (math.erf((bound - mean) / scale) for bound in (a, b))
    # Narrower types round to -1 or 1, whose inverses are infinite and so would land on a bound.
    levels = tensor.new_empty(tensor.shape, dtype=dtypes.float64)
    levels.uniform_(low, high, generator=generator)
    return tensor.copy_((levels.erfinv() * scale + mean).clamp(a, b))


def xavier_uniform_(
    tensor: Tensor, gain: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Glorot and Bengio's initialisation, uniform."""
    bound = math.sqrt(3) * _xavier_deviation(tensor, gain)
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Glorot and Bengio's initialisation, normal."""
    return normal_(tensor, 0.0, _xavier_deviation(tensor, gain), generator)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """He's initialisation, uniform. `a` is the slope of a leaky ReLU."""
    bound = math.sqrt(3) * _kaiming_deviation(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """He's initialisation, normal. `a` is the slope of a leaky ReLU."""
    return normal_(tensor, 0.0, _kaiming_deviation(tensor, a, mode, nonlinearity), generator)


@no_grad()
def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """A uniformly drawn semi-orthogonal matrix. Trailing dimensions count as one."""
    if tensor.ndim < 2:
        raise ValueError(f"orthogonal_ needs 2 or more dimensions, but got {tensor.ndim}")
    if not tensor.numel() or tensor.is_meta:
        return tensor
    rows, columns = tensor.flatten(1).shape
    tall = tensor.new_empty(max(rows, columns), min(rows, columns), dtype=dtypes.float64)
    q, r = linalg.qr(tall.normal_(generator=generator))
    # The factorisation's choice of signs would bias the distribution.
    q = q * r.diagonal().sign() * gain
    return tensor.copy_((q if rows >= columns else q.T).reshape(tensor.shape))


@no_grad()
def sparse_(
    tensor: Tensor, sparsity: float, std: float = 0.01, generator: Generator | None = None
) -> Tensor:
    """Normal values, with the fraction `sparsity` of each column set to zero."""
    _require_matrix(tensor, "sparse_")
    places = functions.rand(tensor.shape, device=tensor.device, generator=generator).argsort(0)
    normal_(tensor, 0.0, std, generator)
    return tensor.masked_fill_(places < math.ceil(sparsity * len(tensor)), 0)


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    """How many inputs reach one output, and how many outputs one input reaches."""
    if tensor.ndim < 2:
        raise ValueError(f"fan in and fan out need 2 or more dimensions, but got {tensor.ndim}")
    outputs, inputs, *window = tensor.shape
    return inputs * math.prod(window), outputs * math.prod(window)


def _calculate_correct_fan(tensor: Tensor, mode: str) -> int:
    modes = ("fan_in", "fan_out")
    if mode.lower() not in modes:
        raise ValueError(f"mode must be one of {modes}, not {mode!r}")
    return _calculate_fan_in_and_fan_out(tensor)[modes.index(mode.lower())]


def _xavier_deviation(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(_calculate_fan_in_and_fan_out(tensor)), 1))


def _kaiming_deviation(tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    fan = _calculate_correct_fan(tensor, mode)
    return calculate_gain(nonlinearity, slope) / math.sqrt(max(fan, 1))


def _require_matrix(tensor: Tensor, name: str) -> None:
    if tensor.ndim != 2:
        raise ValueError(f"{name} needs 2 dimensions, but got {tensor.ndim}")


def _deprecated(fill: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """The same function under its older name, which lacks the underscore."""
    name = fill.__name__.removesuffix("_")

    @functools.wraps(fill)
    def older(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        warnings.warn(f"nn.init.{name} is deprecated; use nn.init.{name}_", FutureWarning, 2)
        return fill(*args, **kwargs)

    older.__name__ = older.__qualname__ = name
    older.__doc__ = f"The deprecated name of `{name}_`."
    return older


constant = _deprecated(constant_)
dirac = _deprecated(dirac_)
eye = _deprecated(eye_)
kaiming_normal = _deprecated(kaiming_normal_)
kaiming_uniform = _deprecated(kaiming_uniform_)
normal = _deprecated(normal_)
orthogonal = _deprecated(orthogonal_)
sparse = _deprecated(sparse_)
uniform = _deprecated(uniform_)
xavier_normal = _deprecated(xavier_normal_)
xavier_uniform = _deprecated(xavier_uniform_)
