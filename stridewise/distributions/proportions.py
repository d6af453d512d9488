"""Distributions on the unit interval and on the simplex."""
# ruff: noqa: RUF012

from __future__ import annotations

import math
from collections.abc import Callable

from stridewise.distributions import constraints
from stridewise.distributions.composite import TransformedDistribution
from stridewise.distributions.counts import OverTrials
from stridewise.distributions.distribution import ExponentialFamily
from stridewise.distributions.location_scale import Normal, Uniform
from stridewise.distributions.transforms import (
    AffineTransform,
    PowerTransform,
    StickBreakingTransform,
)
from stridewise.distributions.utils import (
    Parameter,
    Shape,
    _log_beta,
    broadcast_all,
    clamp_probs,
    euler_constant,
    lazy_property,
    logits_to_probs,
)
from stridewise.eager import functions
from stridewise.eager.hints import Tensor
from stridewise.eager.ops.creation.distributions import _sample_dirichlet
from stridewise.nn.functional import one_hot


class Dirichlet(ExponentialFamily):
    arg_constraints = {"concentration": constraints.independent(constraints.positive, 1)}
    support = constraints.simplex
    has_rsample = True
    _batched = ("concentration",)

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        if concentration.ndim < 1:
            raise ValueError("concentration must have at least one dimension")
        self.concentration = concentration
        super().__init__(concentration.shape[:-1], concentration.shape[-1:], validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.concentration.sum(-1, keepdim=True)

    @property
    def mode(self) -> Tensor:
        """If every corner is a peak, it is the first."""
        excess = (self.concentration - 1).clamp(min=0)
        has_many = (self.concentration < 1).all(-1, keepdim=True)
        excess = functions.where(has_many, one_hot(excess.argmax(-1), self.event_shape[0]), excess)
        return excess / excess.sum(-1, keepdim=True)

    @property
    def variance(self) -> Tensor:
        total = self.concentration.sum(-1, keepdim=True)
        return self.mean * (total - self.concentration) / (total * (total + 1))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return _sample_dirichlet(self.concentration.expand(self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        kernel = (self.concentration - 1).xlogy(self._checked(value)).sum(-1)
        return kernel - self._log_normalizer(self.concentration)

    def _mean_log(self) -> Tensor:
        return self.concentration.digamma() - self.concentration.sum(-1, keepdim=True).digamma()

    def entropy(self) -> Tensor:
        mean_kernel = ((self.concentration - 1) * self._mean_log()).sum(-1)
        return self._log_normalizer(self.concentration) - mean_kernel

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        return (self.concentration,)

    def _log_normalizer(self, *natural: Tensor) -> Tensor:
        return natural[0].lgamma().sum(-1) - natural[0].sum(-1).lgamma()


class Beta(ExponentialFamily):
    """The first coordinate of a `Dirichlet` that has two."""

    arg_constraints = {
        "concentration1": constraints.positive,
        "concentration0": constraints.positive,
    }
    support = constraints.unit_interval
    has_rsample = True
    _batched = ("_dirichlet",)

    def __init__(
        self,
        concentration1: Parameter,
        concentration0: Parameter,
        validate_args: bool | None = None,
    ) -> None:
        pairs = functions.stack(broadcast_all(concentration1, concentration0), -1)
        self._dirichlet = Dirichlet(pairs, validate_args=False)
        super().__init__(pairs.shape[:-1], validate_args=validate_args)

    @property
    def concentration1(self) -> Tensor:
        return self._dirichlet.concentration[..., 0]

    @property
    def concentration0(self) -> Tensor:
        return self._dirichlet.concentration[..., 1]

    @property
    def mean(self) -> Tensor:
        return self._dirichlet.mean[..., 0]

    @property
    def mode(self) -> Tensor:
        return self._dirichlet.mode[..., 0]

    @property
    def variance(self) -> Tensor:
        return self._dirichlet.variance[..., 0]

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self._dirichlet.rsample(sample_shape)[..., 0]

    def log_prob(self, value: Tensor) -> Tensor:
        return self._dirichlet.log_prob(functions.stack([self._checked(value), 1.0 - value], -1))

    def entropy(self) -> Tensor:
        return self._dirichlet.entropy()

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        return self.concentration1, self.concentration0

    def _log_normalizer(self, *natural: Tensor) -> Tensor:
        return _log_beta(*natural)


class Kumaraswamy(TransformedDistribution):
    """Much like `Beta`, but its `cdf` and `icdf` have closed forms."""

    arg_constraints = Beta.arg_constraints
    support = constraints.unit_interval
    has_rsample = True
    _batched = ("base_dist", *arg_constraints)

    def __init__(
        self,
        concentration1: Parameter,
        concentration0: Parameter,
        validate_args: bool | None = None,
    ) -> None:
        a, b = broadcast_all(concentration1, concentration0)
        self.concentration1, self.concentration0 = a, b
        levels = Uniform(functions.zeros_like(a), 1, validate_args=False)
        steps = [PowerTransform(1 / b), AffineTransform(1.0, -1.0), PowerTransform(1 / a)]
        super().__init__(levels, steps, validate_args)

    def _raw_moment(self, order: int) -> Tensor:
        a, b = self.concentration1, self.concentration0
        return b * _log_beta(1 + order / a, b).exp()

    @property
    def mean(self) -> Tensor:
        return self._raw_moment(1)

    @property
    def mode(self) -> Tensor:
        a, b = self.concentration1, self.concentration0
        return ((a - 1) / (a * b - 1)).pow(1 / a).masked_fill((a < 1) | (b < 1), math.nan)

    @property
    def variance(self) -> Tensor:
        return self._raw_moment(2) - self.mean.square()

    def entropy(self) -> Tensor:
        a, b = self.concentration1, self.concentration0
        harmonic = (b + 1).digamma() + euler_constant
        return (1 - 1 / b) + (1 - 1 / a) * harmonic - (a * b).log()


class ContinuousBernoulli(OverTrials, ExponentialFamily):
    """On [0, 1], with a density in proportion to `exp(logits * x)`.

    Its formulas cancel at a probability of a half, so between the `lims` it uses their series.
    """

    support = constraints.unit_interval
    has_rsample = True
    _mean_carrier_measure = 0
    _unbatched = ("_lims",)

    def __init__(
        self,
        probs: Parameter | None = None,
        logits: Parameter | None = None,
        lims: tuple[float, float] = (0.499, 0.501),
        validate_args: bool | None = None,
    ) -> None:
        self._lims = lims
        self._initialise(probs, logits, validate_args)
        if probs is not None:
            self._param = self.probs = clamp_probs(self.probs)

    @lazy_property
    def probs(self) -> Tensor:
        return clamp_probs(logits_to_probs(self.logits, is_binary=True))

    def _piecewise(self, t: Tensor, formula: Callable[[Tensor], Tensor], series: Tensor) -> Tensor:
        """A function of the logits `t`. Float64 leaves the formula enough digits near the lims."""
        low, high = (math.log(p / (1 - p)) for p in self._lims)
        is_far = (t <= low) | (t > high)
        far = formula(functions.where(is_far, t, 1).double())
        return functions.where(is_far, far.to(series.dtype), series)

    @property
    def mean(self) -> Tensor:
        t = self.logits
        series = 0.5 + t / 12 - t**3 / 720
        return self._piecewise(t, lambda t: 0.5 + 0.5 / (t / 2).tanh() - 1 / t, series)

    @property
    def variance(self) -> Tensor:
        t = self.logits
        series = 1 / 12 - t**2 / 240 + t**4 / 6048
        return self._piecewise(
            t, lambda t: t**-2 - (-t.abs()).exp() / (-t.abs()).expm1() ** 2, series
        )

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.icdf(self._random_levels(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self.logits * self._checked(value) - self._log_normalizer(self.logits)

    def cdf(self, value: Tensor) -> Tensor:
        x, t = self._checked(value).clamp(0, 1), self.logits

        def formula(t: Tensor) -> Tensor:  # No exponent is positive, so nothing overflows.
            return (t.relu() * (x - 1)).exp() * (-t.abs() * x).expm1() / (-t.abs()).expm1()

        return self._piecewise(t, formula, x + x * (x - 1) * t * (0.5 + (2 * x - 1) * t / 12))

    def icdf(self, value: Tensor) -> Tensor:
        u, t = value, self.logits

        def formula(t: Tensor) -> Tensor:  # A rising density is a falling one, mirrored.
            level = functions.where(t > 0, 1 - u.double(), u)
            distance = ((level * (-t.abs()).expm1()).log1p() / -t.abs()).clamp(max=1)
            return functions.where(t > 0, 1 - distance, distance)

        return self._piecewise(t, formula, u + u * (1 - u) * t * (0.5 + (1 - 2 * u) * t / 6))

    def entropy(self) -> Tensor:
        return self._log_normalizer(self.logits) - self.logits * self.mean

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        return (self.logits,)

    def _log_normalizer(self, *natural: Tensor) -> Tensor:
        (t,) = natural
        series = t / 2 + t**2 / 24 - t**4 / 2880
        return self._piecewise(
            t, lambda t: t.relu() + ((-t.abs()).expm1() / -t.abs()).log(), series
        )


class LogisticNormal(TransformedDistribution):
    """Normal vectors, taken to the simplex of one more dimension by `StickBreakingTransform`."""

    arg_constraints = Normal.arg_constraints
    support = constraints.simplex
    has_rsample = True

    def __init__(self, loc: Parameter, scale: Parameter, validate_args: bool | None = None) -> None:
        base = Normal(loc, scale, validate_args)
        base = base if base.batch_shape else base.expand((1,))
        super().__init__(base, StickBreakingTransform(), validate_args)

    loc = property(lambda self: self.base_dist.base_dist.loc)
    scale = property(lambda self: self.base_dist.base_dist.scale)
