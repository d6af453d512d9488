"""Distributions on a half line, other than the gamma family."""
# ruff: noqa: RUF012

from __future__ import annotations

import math
from typing import Any

from stridewise.distributions import constraints
from stridewise.distributions.composite import TransformedDistribution, from_base
from stridewise.distributions.distribution import Distribution
from stridewise.distributions.gamma import Exponential
from stridewise.distributions.location_scale import Cauchy, Normal
from stridewise.distributions.transforms import (
    AbsTransform,
    AffineTransform,
    ExpTransform,
    PowerTransform,
)
from stridewise.distributions.utils import Parameter, Shape, _moment, broadcast_all, euler_constant
from stridewise.eager import functions
from stridewise.eager.hints import Tensor


class Folded(TransformedDistribution):
    """The absolute value of a variable that is symmetric about 0."""

    arg_constraints = {"scale": constraints.positive}
    support = constraints.nonnegative
    has_rsample = True
    scale: Tensor = from_base("scale")

    @property
    def mode(self) -> Tensor:
        return functions.zeros_like(self.scale)

    def log_prob(self, value: Tensor) -> Tensor:
        doubled = self.base_dist.log_prob(self._checked(value)) + math.log(2)
        return functions.where(value >= 0, doubled, -math.inf)

    def cdf(self, value: Tensor) -> Tensor:
        return 2 * self.base_dist.cdf(self._checked(value)) - 1

    def icdf(self, prob: Tensor) -> Tensor:
        return self.base_dist.icdf((1 + prob) / 2)

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() - math.log(2)


class HalfNormal(Folded):
    def __init__(self, scale: Parameter, validate_args: bool | None = None) -> None:
        super().__init__(Normal(0, scale, validate_args=False), AbsTransform(), validate_args)

    @property
    def mean(self) -> Tensor:
        return math.sqrt(2 / math.pi) * self.scale

    @property
    def variance(self) -> Tensor:
        return (1 - 2 / math.pi) * self.scale.square()


class HalfCauchy(Folded):
    def __init__(self, scale: Parameter, validate_args: bool | None = None) -> None:
        super().__init__(Cauchy(0, scale, validate_args=False), AbsTransform(), validate_args)

    @property
    def mean(self) -> Tensor:
        return self.scale.new_full(self.batch_shape, math.inf)

    variance = mean


class LogNormal(TransformedDistribution):
    """`loc` and `scale` are those of its logarithm."""

    arg_constraints = Normal.arg_constraints
    support = constraints.positive
    has_rsample = True

    def __init__(self, loc: Parameter, scale: Parameter, validate_args: bool | None = None) -> None:
        super().__init__(Normal(loc, scale, validate_args), ExpTransform(), validate_args)

    loc: Tensor = from_base("loc")
    scale: Tensor = from_base("scale")

    @property
    def mean(self) -> Tensor:
        return (self.loc + self.scale.square() / 2).exp()

    @property
    def mode(self) -> Tensor:
        return (self.loc - self.scale.square()).exp()

    @property
    def variance(self) -> Tensor:
        return self.mean.square() * self.scale.square().expm1()

    def entropy(self) -> Tensor:
        return self.loc + self.base_dist.entropy()


class Weibull(TransformedDistribution):
    arg_constraints = {"scale": constraints.positive, "concentration": constraints.positive}
    support = constraints.positive
    _batched = ("base_dist", "concentration_reciprocal", *arg_constraints)

    def __init__(
        self, scale: Parameter, concentration: Parameter, validate_args: bool | None = None
    ) -> None:
        self.scale, self.concentration = broadcast_all(scale, concentration)
        self.concentration_reciprocal = 1 / self.concentration
        waits = Exponential(functions.ones_like(self.scale), validate_args=False)
        steps = [PowerTransform(self.concentration_reciprocal), AffineTransform(0, self.scale)]
        super().__init__(waits, steps, validate_args)

    def _raw_moment(self, order: int) -> Tensor:
        return self.scale**order * (1 + order / self.concentration).lgamma().exp()

    @property
    def mean(self) -> Tensor:
        return self._raw_moment(1)

    @property
    def mode(self) -> Tensor:
        return self.scale * (1 - self.concentration_reciprocal) ** self.concentration_reciprocal

    @property
    def variance(self) -> Tensor:
        return self._raw_moment(2) - self.mean.square()

    def entropy(self) -> Tensor:
        inverse = self.concentration_reciprocal
        return 1 + euler_constant * (1 - inverse) + (self.scale * inverse).log()


class Pareto(TransformedDistribution):
    arg_constraints = {"alpha": constraints.positive, "scale": constraints.positive}
    _batched = ("base_dist", *arg_constraints)

    def __init__(
        self, scale: Parameter, alpha: Parameter, validate_args: bool | None = None
    ) -> None:
        self.scale, self.alpha = broadcast_all(scale, alpha)
        waits = Exponential(self.alpha, validate_args=False)
        super().__init__(waits, [ExpTransform(), AffineTransform(0, self.scale)], validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> Any:
        return constraints.greater_than_eq(self.scale)

    @property
    def mean(self) -> Tensor:
        return _moment(self.alpha, 1, lambda a: self.scale * a / (a - 1), math.inf)

    @property
    def mode(self) -> Tensor:
        return self.scale

    @property
    def variance(self) -> Tensor:
        return _moment(self.alpha, 2, lambda a: (self.scale / (a - 1)) ** 2 * a / (a - 2), math.inf)

    def entropy(self) -> Tensor:
        return 1 + 1 / self.alpha + (self.scale / self.alpha).log()


class GeneralizedPareto(Distribution):
    """Its tail is a power law if `concentration` is positive, and ends if that is negative."""

    arg_constraints = {**Normal.arg_constraints, "concentration": constraints.real}
    has_rsample = True
    _batched = tuple(arg_constraints)

    def __init__(
        self,
        loc: Parameter,
        scale: Parameter,
        concentration: Parameter,
        validate_args: bool | None = None,
    ) -> None:
        self.loc, self.scale, self.concentration = broadcast_all(loc, scale, concentration)
        super().__init__(self.loc.shape, validate_args=validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> Any:
        end = self.loc - self.scale / self.concentration
        return constraints.interval(
            self.loc, functions.where(self.concentration < 0, end, math.inf)
        )

    @property
    def mean(self) -> Tensor:
        return self.loc + _moment(1 - self.concentration, 0, lambda c: self.scale / c, math.nan)

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        def finite(rest: Tensor) -> Tensor:
            return (self.scale / rest).square() / (2 * rest - 1)

        return _moment(1 - self.concentration, 0.5, finite, math.nan)

    def _divisor(self) -> tuple[Tensor, Tensor]:
        """Where the concentration is as good as 0, and a copy of it that is safe to divide by."""
        is_zero = self.concentration.abs() <= 1e-8
        return is_zero, functions.where(is_zero, 1, self.concentration)

    def log_survival_function(self, value: Tensor) -> Tensor:
        z = (self._checked(value) - self.loc) / self.scale
        is_zero, divisor = self._divisor()
        limit = z * (self.concentration * z / 2 - 1)
        return functions.where(is_zero, limit, -(divisor * z).log1p() / divisor)

    def log_prob(self, value: Tensor) -> Tensor:
        log_tail = self.log_survival_function(value)
        is_flat = (self.concentration == -1) & log_tail.isinf()  # `0 * inf`, at the far end.
        return (1 + self.concentration) * log_tail.masked_fill(is_flat, 0) - self.scale.log()

    def cdf(self, value: Tensor) -> Tensor:
        return -self.log_survival_function(value).expm1()

    def log_cdf(self, value: Tensor) -> Tensor:
        return self.cdf(value).log()

    def icdf(self, value: Tensor) -> Tensor:
        wait = -(-value).log1p()
        is_zero, divisor = self._divisor()
        limit = wait * (1 + self.concentration * wait.nan_to_num() / 2)
        return self.loc + self.scale * functions.where(
            is_zero, limit, (divisor * wait).expm1() / divisor
        )

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.icdf(self.loc.new_empty(self._extended_shape(sample_shape)).uniform_())

    def entropy(self) -> Tensor:
        return 1 + self.concentration + self.scale.log()
