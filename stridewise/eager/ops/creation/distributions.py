"""Drawing from distributions that have parameters."""

from __future__ import annotations

import math

from stridewise.eager.autograd.history import is_tracked
from stridewise.eager.core import dtypes, layout
from stridewise.eager.core.declare import function, method, operator
from stridewise.eager.core.elementwise import FLOATING, Elementwise
from stridewise.eager.core.layout import integers
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.writes import write
from stridewise.eager.hints import Any, Generator, Operand, Sequence, Tensor
from stridewise.eager.ops.creation.factories import new_spec
from stridewise.eager.ops.creation.random import (
    open_uniform,
    random_bits,
    require_floats,
    unit_normal,
    unit_uniform,
)
from stridewise.eager.ops.index.searching import searchsorted
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.shared.validation import require, require_same_dtype
from stridewise.eager.runtime.late_imports import scipy_module


def _depending_on(draws: Tensor, *parameters: Operand) -> Tensor:
    """As in PyTorch, a sample is on the tape if its parameters are, with a gradient of zero."""
    for parameter in filter(is_tracked, parameters):
        draws = where(draws.new_ones((), dtype=dtypes.bool_), draws, parameter)
    return draws


def _require_parameter(holds: bool | Tensor, message: str) -> None:
    if isinstance(holds, Tensor):
        require(holds, message)
    elif not holds:
        raise RuntimeError(message)


def _unrounded(spec: Spec) -> Spec:
    return spec.new(dtype=dtypes.computed_in(spec.dtype))


@method
def uniform_(
    input: Tensor,
    from_: float = 0.0,
    to: float = 1.0,
    *,
    generator: Generator | None = None,
    **named: float,
) -> Tensor:
    """Fill with numbers from `[from_, to)`. The first may also be passed by the name "from"."""
    low = float(named.pop("from", from_))
    if named:
        raise TypeError(f"uniform_() got unexpected keyword arguments {sorted(named)}")
    if input.dtype.is_complex:
        pairs = input.new_empty(*input.shape, 2, dtype=input.dtype.to_real())
        return write(input, uniform_(pairs, low, to, generator=generator)._view_as_complex())
    require_floats("uniform", input.dtype)
    high = float(to)
    if not 0 <= high - low <= dtypes.finfo(input.dtype).max:
        raise RuntimeError(f"uniform_ cannot draw {input.dtype.name} numbers from [{low}, {high})")
    if (low, high) == (0, 1):
        return write(input, unit_uniform(input._spec, generator))
    draws = (unit_uniform(_unrounded(input._spec), generator) * (high - low) + low).to(input.dtype)
    return write(input, where(draws < high, draws, low))  # Rounding can reach the open end.


def _normal(spec: Spec, mean: Operand, std: Operand, generator: Generator | None) -> Tensor:
    assert not isinstance(std, complex)
    _require_parameter(std >= 0, "normal expects std >= 0.0")
    return (unit_normal(_unrounded(spec), generator) * std + mean).to(spec.dtype)


@method
def normal_(
    input: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    return write(input, _normal(input._spec, float(mean), float(std), generator))


@function
def normal(
    mean: Operand = 0.0,
    std: Operand = 1.0,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    requires_grad: bool = False,
    **options: Any,
) -> Tensor:
    """A draw for each mean and standard deviation, or `size` draws if both are numbers."""
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    if (size is None) != bool(tensors):
        raise TypeError("normal() takes a size if, and only if, mean and std are both numbers")
    if size is not None:
        spec = new_spec(integers((size,)), dtypes.get_default_dtype(), **options)
        return _normal(spec, mean, std, generator).requires_grad_(requires_grad)
    shape = layout.broadcast_shapes(*[tensor.shape for tensor in tensors])
    spec = new_spec(shape, tensors[0].dtype, tensors[0], **options)
    center, spread = (x.detach() if isinstance(x, Tensor) else x for x in (mean, std))
    return _depending_on(_normal(spec, center, spread, generator), mean, std).to(spec.dtype)


def coin_flips(spec: Spec, p: Tensor | float, generator: Generator | None) -> Tensor:
    """Bools that are true with probability `p`."""
    _require_parameter((p >= 0) & (p <= 1), "bernoulli expects every probability in [0, 1]")
    if not isinstance(p, Tensor):
        return random_bits(spec, generator) < round(p * 2**32)
    require_floats("Bernoulli", p.dtype)
    return open_uniform(spec, generator) < p.expand(spec.shape)


@operator()
def bernoulli(
    input: Tensor, p: float | None = None, *, generator: Generator | None = None
) -> Tensor:
    """Ones with probability `p`, or else with the probabilities in `input`; otherwise zeros."""
    flips = coin_flips(input._spec, input if p is None else p, generator)
    return _depending_on(flips.to(input.dtype), input)


@method
def bernoulli_(
    input: Tensor, p: Tensor | float = 0.5, *, generator: Generator | None = None
) -> Tensor:
    return write(input, coin_flips(input._spec, p, generator))


@method
def exponential_(
    input: Tensor, lambd: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    _require_parameter(lambd > 0, f"exponential_ expects lambda > 0.0, but got {lambd}")
    _require_parameter(input.dtype.is_floating_point, "exponential_ needs a floating-point tensor")
    return write(input, open_uniform(input._spec, generator).log() * (-1 / lambd))


@method
def cauchy_(
    input: Tensor, median: float = 0.0, sigma: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    _require_parameter(sigma > 0, f"cauchy_ expects sigma > 0.0, but got {sigma}")
    _require_parameter(input.dtype.is_floating_point, "cauchy_ needs a floating-point tensor")
    angle = (open_uniform(input._spec, generator) - 0.5) * math.pi
    return write(input, angle.tan() * sigma + median)


@method
def log_normal_(
    input: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Generator | None = None
) -> Tensor:
    _require_parameter(std > 0, f"log_normal_ expects std > 0.0, but got {std}")
    return write(input, _normal(_unrounded(input._spec), mean, std, generator).exp())


@method
def geometric_(input: Tensor, p: float, *, generator: Generator | None = None) -> Tensor:
    """Fill with the number of trials up to the first success."""
    _require_parameter(0 < p < 1, f"geometric_ expects p in (0, 1), but got {p}")
    return write(input, (open_uniform(input._spec, generator).log() / math.log1p(-p)).ceil())


def _poisson_quantile(xp: Any, level: Any, rate: Any) -> Any:
    special = scipy_module("special")
    return xp.where(rate > 0, xp.ceil(special.pdtrik(level, rate)), 0)


POISSON_QUANTILE = Elementwise(
    "poisson_quantile", "level, rate", kernel=_poisson_quantile, accepts=FLOATING
)


@operator(method=False, out=False)
def poisson(input: Tensor, generator: Generator | None = None) -> Tensor:
    """A count for each rate."""
    require_floats("Poisson", input.dtype)
    require(input >= 0, "invalid Poisson rate, expected rate to be non-negative")
    counts = POISSON_QUANTILE(open_uniform(input._spec, generator), input.detach().double())
    return _depending_on(counts.to(input.dtype), input)


def _binomial_quantile(xp: Any, level: Any, count: Any, p: Any) -> Any:
    """By bisection: the least number of successes whose cumulative probability reaches `level`."""
    special = scipy_module("special")
    level, count, p = xp.broadcast_arrays(level, count, p)
    low, high = xp.zeros_like(level), xp.floor(count)
    while (is_open := low < high).any():
        middle = xp.floor((low + high) / 2)
        is_enough = special.betainc(middle + 1, count - middle, p) <= 1 - level
        low = xp.where(is_open & ~is_enough, middle + 1, low)
        high = xp.where(is_open & is_enough, middle, high)
    return high


BINOMIAL_QUANTILE = Elementwise(
    "binomial_quantile", "level, count, p", kernel=_binomial_quantile, accepts=FLOATING
)


@operator(method=False, out=False)
def binomial(count: Tensor, prob: Tensor, generator: Generator | None = None) -> Tensor:
    """The number of successes in `count` trials, each of which has the chance `prob`."""
    if not (count.dtype.is_floating_point and prob.dtype.is_floating_point):
        raise ValueError(f"binomial needs floats, but got {count.dtype.name} and {prob.dtype.name}")
    require_same_dtype("binomial", count, prob)
    is_valid = (count >= 0) & (count <= 2**52) & (prob >= 0) & (prob <= 1)
    require(is_valid, "binomial expects every count in [0, 2**52] and every probability in [0, 1]")
    levels = open_uniform(is_valid._spec, generator)
    successes = BINOMIAL_QUANTILE(levels, count.detach().double(), prob.detach().double())
    return _depending_on(successes.to(count.dtype), count, prob)


def _log_gamma_quantile(xp: Any, level: Any, shape: Any) -> Any:
    special = scipy_module("special")
    # Near 0 the distribution function is `x ** shape / gamma(shape + 1)`, and x may underflow.
    near_zero = (xp.log(level) + special.gammaln(shape + 1)) / shape
    return xp.where(near_zero < -40, near_zero, xp.log(special.gammaincinv(shape, level)))


def _log_gamma_quantile_slope(grad: Tensor, level: Tensor, shape: Tensor) -> Tensor:
    """It has no closed form. A central difference in float64 is good to about nine digits."""
    step = shape * 2e-5
    rise = LOG_GAMMA_QUANTILE(level, shape + step) - LOG_GAMMA_QUANTILE(level, shape - step)
    slope: Tensor = rise / (2 * step)
    return grad * slope


LOG_GAMMA_QUANTILE: Elementwise = Elementwise(
    "log_gamma_quantile",
    "level, shape",
    kernel=_log_gamma_quantile,
    accepts=FLOATING,
    derivatives={"shape": _log_gamma_quantile_slope},
)


def _log_gammas(concentration: Tensor, generator: Generator | None) -> Tensor:
    """A quantile at a random level: unlike a draw by rejection, it is smooth in its parameter."""
    require_floats("gamma", concentration.dtype)
    levels = open_uniform(concentration._spec, generator)
    logarithms: Tensor = LOG_GAMMA_QUANTILE(levels, concentration.double())
    return logarithms


@operator(method=False, out=False)
def _standard_gamma(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Positive draws from gamma distributions of rate 1, with their pathwise gradients."""
    draws = _log_gammas(input, generator).exp()
    return draws.clamp(min=dtypes.finfo(input.dtype).tiny).to(input.dtype)


@operator(method=False, out=False)
def _sample_dirichlet(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Draws from inside the simplex along the last dimension, with their pathwise gradients."""
    shares, limits = _log_gammas(input, generator).softmax(-1), dtypes.finfo(input.dtype)
    return shares.clamp(limits.tiny, 1 - limits.eps / 2).to(input.dtype)


@operator()
def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Positions drawn from each row, in proportion to its weights."""
    if input.ndim not in (1, 2) or not input.dtype.is_floating_point:
        raise RuntimeError("multinomial needs a vector or a matrix of floating-point weights")
    if num_samples <= 0 or (num_samples > input.shape[-1] and not replacement):
        raise RuntimeError(f"cannot draw {num_samples} samples from {input.shape[-1]} categories")
    weights = input.detach().double()
    is_valid = ((weights >= 0) & (weights < math.inf)).all(-1) & (weights > 0).any(-1)
    require(is_valid, "probabilities must be finite and not negative, and not all zero")
    if replacement and num_samples > 1:
        totals = weights.cumsum(-1)
        levels = open_uniform(totals._spec.new((*input.shape[:-1], num_samples)), generator)
        return searchsorted(totals / totals[..., -1:], levels)
    # Each category waits for an exponential time, and the earliest are drawn.
    speeds = weights / -open_uniform(weights._spec, generator).log()
    return speeds.argmax(-1, keepdim=True) if num_samples == 1 else speeds.topk(num_samples)[1]
