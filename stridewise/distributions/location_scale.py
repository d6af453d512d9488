"""Distributions of one real number that can be shifted and stretched."""
# ruff: noqa: RUF012

from __future__ import annotations

import math
from typing import Any

from stridewise import special
from stridewise.distributions import constraints
from stridewise.distributions.composite import TransformedDistribution
from stridewise.distributions.distribution import Distribution, ExponentialFamily
from stridewise.distributions.transforms import AffineTransform, ExpTransform
from stridewise.distributions.utils import (
    Parameter,
    Shape,
    _log_beta,
    _moment,
    _standard_normal,
    broadcast_all,
    euler_constant,
)
from stridewise.eager import functions
from stridewise.eager.autograd.modes import no_grad
from stridewise.eager.core.dtypes import finfo
from stridewise.eager.hints import Tensor
from stridewise.eager.ops.creation.distributions import _standard_gamma

HALF_LOG_TAU = math.log(math.tau) / 2


class LocationScale(Distribution):
    """`loc + scale * z`, where the density of z peaks at 0."""

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    support: Any = constraints.real
    has_rsample = True
    _batched: tuple[str, ...] = ("loc", "scale")
    loc: Tensor
    scale: Tensor

    @property
    def mode(self) -> Tensor:
        return self.loc

    def _standardised(self, value: Tensor) -> Tensor:
        return (self._checked(value) - self.loc) / self.scale

    def _blank(self, sample_shape: Shape) -> Tensor:
        return self.loc.new_empty(self._extended_shape(sample_shape))


class Normal(LocationScale, ExponentialFamily):
    _mean_carrier_measure = 0

    def __init__(self, loc: Parameter, scale: Parameter, validate_args: bool | None = None) -> None:
        self.loc, self.scale = broadcast_all(loc, scale)
        super().__init__(self.loc.shape, validate_args=validate_args)

    mean = LocationScale.mode

    @property
    def stddev(self) -> Tensor:
        return self.scale

    @property
    def variance(self) -> Tensor:
        return self.scale.square()

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        with no_grad():
            return functions.normal(self.loc.expand(shape), self.scale.expand(shape))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        return self.loc + self.scale * _standard_normal(shape, self.loc.dtype, self.loc.device)

    def log_prob(self, value: Tensor) -> Tensor:
        return -0.5 * self._standardised(value).square() - self.scale.log() - HALF_LOG_TAU

    def cdf(self, value: Tensor) -> Tensor:
        return 0.5 * (self._standardised(value) * -math.sqrt(0.5)).erfc()

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * special.ndtri(value)

    def entropy(self) -> Tensor:
        return self.scale.log() + (0.5 + HALF_LOG_TAU)

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        return self.loc / self.variance, -0.5 / self.variance

    def _log_normalizer(self, *natural: Tensor) -> Tensor:
        linear, quadratic = natural
        return (-math.pi / quadratic).log() / 2 - linear.square() / (4 * quadratic)


class Cauchy(LocationScale):
    def __init__(self, loc: Parameter, scale: Parameter, validate_args: bool | None = None) -> None:
        self.loc, self.scale = broadcast_all(loc, scale)
        super().__init__(self.loc.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.loc.new_full(self.batch_shape, math.nan)

    @property
    def variance(self) -> Tensor:
        return self.loc.new_full(self.batch_shape, math.inf)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.loc + self.scale * self._blank(sample_shape).cauchy_()

    def log_prob(self, value: Tensor) -> Tensor:
        return -self._standardised(value).square().log1p() - (math.pi * self.scale).log()

    def cdf(self, value: Tensor) -> Tensor:
        return 0.5 + self._standardised(value).atan() / math.pi

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * (math.pi * (value - 0.5)).tan()

    def entropy(self) -> Tensor:
        return (4 * math.pi * self.scale).log()


class Laplace(LocationScale):
    def __init__(self, loc: Parameter, scale: Parameter, validate_args: bool | None = None) -> None:
        self.loc, self.scale = broadcast_all(loc, scale)
        super().__init__(self.loc.shape, validate_args=validate_args)

    mean = LocationScale.mode

    @property
    def stddev(self) -> Tensor:
        return math.sqrt(2) * self.scale

    @property
    def variance(self) -> Tensor:
        return 2 * self.scale.square()

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        up, down = (self._blank(sample_shape).exponential_() for _ in range(2))
        return self.loc + self.scale * (up - down)

    def log_prob(self, value: Tensor) -> Tensor:
        return -self._standardised(value).abs() - (2 * self.scale).log()

    def cdf(self, value: Tensor) -> Tensor:
        z = self._standardised(value)
        return 0.5 - 0.5 * z.sign() * (-z.abs()).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        offset = value - 0.5
        return self.loc - self.scale * offset.sign() * (-2 * offset.abs()).log1p()

    def entropy(self) -> Tensor:
        return 1 + (2 * self.scale).log()


class StudentT(LocationScale):
    arg_constraints = {"df": constraints.positive, **LocationScale.arg_constraints}
    _batched = tuple(arg_constraints)

    def __init__(
        self,
        df: Parameter,
        loc: Parameter = 0.0,
        scale: Parameter = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        self.df, self.loc, self.scale = broadcast_all(df, loc, scale)
        super().__init__(self.df.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return functions.where(self.df > 1, self.loc, math.nan)

    @property
    def variance(self) -> Tensor:
        spread = _moment(self.df, 2, lambda df: self.scale.square() * df / (df - 2), math.inf)
        return spread.masked_fill(self.df <= 1, math.nan)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        shape, half = self._extended_shape(sample_shape), self.df / 2
        precision = _standard_gamma(half.expand(shape)) / half
        noise = _standard_normal(shape, half.dtype, half.device)
        return self.loc + self.scale * noise * precision.rsqrt()

    def _log_constant(self) -> Tensor:
        log_beta = _log_beta(self.df / 2, self.df.new_full((), 0.5))
        return self.scale.log() + self.df.log() / 2 + log_beta

    def log_prob(self, value: Tensor) -> Tensor:
        decay = (self._standardised(value).square() / self.df).log1p()
        return -(self.df + 1) / 2 * decay - self._log_constant()

    def entropy(self) -> Tensor:
        power = (self.df + 1) / 2
        return self._log_constant() + power * (power.digamma() - (self.df / 2).digamma())


class Uniform(Distribution):
    """On `[low, high)`."""

    has_rsample = True
    _batched = ("low", "high")

    def __init__(self, low: Parameter, high: Parameter, validate_args: bool | None = None) -> None:
        self.low, self.high = broadcast_all(low, high)
        super().__init__(self.low.shape, validate_args=validate_args)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {"low": constraints.less_than(self.high), "high": constraints.greater_than(self.low)}

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> Any:
        return constraints.interval(self.low, self.high)

    @property
    def _width(self) -> Tensor:
        return self.high - self.low

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def mode(self) -> Tensor:
        return self.high * math.nan

    @property
    def stddev(self) -> Tensor:
        return self._width / math.sqrt(12)

    @property
    def variance(self) -> Tensor:
        return self._width.square() / 12

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        levels = functions.rand(shape, dtype=self.low.dtype, device=self.low.device)
        return self.low + levels * self._width

    def log_prob(self, value: Tensor) -> Tensor:
        is_inside = (self.low <= self._checked(value)) & (self.high > value)
        return is_inside.to(self.low.dtype).log() - self._width.log()

    def cdf(self, value: Tensor) -> Tensor:
        return ((self._checked(value) - self.low) / self._width).clamp(0, 1)

    def icdf(self, value: Tensor) -> Tensor:
        return self.low + value * self._width

    def entropy(self) -> Tensor:
        return self._width.log()


class Gumbel(TransformedDistribution):
    arg_constraints = LocationScale.arg_constraints
    support = constraints.real
    _batched = ("base_dist", "loc", "scale")

    def __init__(self, loc: Parameter, scale: Parameter, validate_args: bool | None = None) -> None:
        self.loc, self.scale = broadcast_all(loc, scale)
        limits = finfo(self.loc.dtype)
        levels = Uniform(functions.full_like(self.loc, limits.tiny), 1 - limits.eps, False)
        log = ExpTransform().inv
        steps = [log, AffineTransform(0, -1), log, AffineTransform(self.loc, -self.scale)]
        super().__init__(levels, steps, validate_args)

    @property
    def mean(self) -> Tensor:
        return self.loc + euler_constant * self.scale

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def stddev(self) -> Tensor:
        return math.pi / math.sqrt(6) * self.scale

    @property
    def variance(self) -> Tensor:
        return self.stddev.square()

    def log_prob(self, value: Tensor) -> Tensor:
        z = (self._checked(value) - self.loc) / self.scale
        return -z - (-z).exp() - self.scale.log()

    def cdf(self, value: Tensor) -> Tensor:
        return (-((self.loc - self._checked(value)) / self.scale).exp()).exp()

    def entropy(self) -> Tensor:
        return self.scale.log() + (1 + euler_constant)
