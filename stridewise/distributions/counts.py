"""Counts of successes, failures and arrivals."""
# ruff: noqa: RUF012

from __future__ import annotations

import math
from typing import Any

from stridewise.distributions import constraints
from stridewise.distributions.distribution import Distribution, ExponentialFamily
from stridewise.distributions.utils import (
    Parameter,
    Shape,
    _only_one,
    broadcast_all,
    lazy_property,
    logits_to_probs,
    probs_to_logits,
)
from stridewise.eager import functions
from stridewise.eager.autograd.modes import no_grad
from stridewise.eager.hints import Size, Tensor
from stridewise.eager.ops.creation.distributions import _standard_gamma
from stridewise.nn.functional import binary_cross_entropy_with_logits, logsigmoid, softplus


class OverTrials(Distribution):
    """It has a chance of success, which was given as `probs` or as `logits`."""

    arg_constraints = {"probs": constraints.unit_interval, "logits": constraints.real}
    _batched = ("probs", "logits", "_param", "total_count")

    def _initialise(
        self,
        probs: Parameter | None,
        logits: Parameter | None,
        validate_args: bool | None,
        total_count: Parameter | None = None,
    ) -> None:
        name, given = _only_one(probs=probs, logits=logits)
        if total_count is None:
            (self._param,) = broadcast_all(given)
        else:
            self._param, count = broadcast_all(given, total_count)
            self.total_count = count.to(self._param.dtype)
        setattr(self, name, self._param)
        Distribution.__init__(self, self._param.shape, validate_args=validate_args)

    @lazy_property
    def logits(self) -> Tensor:
        return probs_to_logits(self.probs, is_binary=True)

    @lazy_property
    def probs(self) -> Tensor:
        return logits_to_probs(self.logits, is_binary=True)

    @property
    def param_shape(self) -> Size:
        return self._param.shape

    def _random_levels(self, sample_shape: Shape) -> Tensor:
        shape = self._extended_shape(sample_shape)
        return functions.rand(shape, dtype=self._param.dtype, device=self._param.device)

    def _log_chance(self, success: Tensor) -> Tensor:
        """`success * log(probs) + (1 - success) * log(1 - probs)`"""
        logits, success = broadcast_all(self.logits, success)
        return -binary_cross_entropy_with_logits(logits, success, reduction="none")

    def _up_to(self, count: int, expand: bool) -> Tensor:
        values = functions.arange(count + 1, dtype=self._param.dtype, device=self._param.device)
        return self._enumerated(values, expand)


class Bernoulli(OverTrials, ExponentialFamily):
    """1 for a success, and otherwise 0."""

    support = constraints.boolean
    has_enumerate_support = True
    _mean_carrier_measure = 0

    def __init__(
        self,
        probs: Parameter | None = None,
        logits: Parameter | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._initialise(probs, logits, validate_args)

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return (self.probs > 0.5).to(self.probs.dtype).masked_fill(self.probs == 0.5, math.nan)

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return functions.bernoulli(self.probs.detach().expand(self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_chance(self._checked(value))

    def entropy(self) -> Tensor:
        return -self._log_chance(self.probs)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._up_to(1, expand)

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        return (self.probs.logit(),)

    def _log_normalizer(self, *natural: Tensor) -> Tensor:
        return softplus(natural[0])


class Binomial(OverTrials):
    """The successes in `total_count` trials."""

    arg_constraints = {"total_count": constraints.nonnegative_integer, **OverTrials.arg_constraints}
    has_enumerate_support = True

    def __init__(
        self,
        total_count: Parameter = 1,
        probs: Parameter | None = None,
        logits: Parameter | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._initialise(probs, logits, validate_args, total_count)

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> Any:
        return constraints.integer_interval(0, self.total_count)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.probs

    @property
    def mode(self) -> Tensor:
        return ((self.total_count + 1) * self.probs).floor().clamp(max=self.total_count)

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.probs)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        with no_grad():
            return functions.binomial(self.total_count.expand(shape), self.probs.expand(shape))

    def log_prob(self, value: Tensor) -> Tensor:
        wins, total = self._checked(value), self.total_count
        orders = (total + 1).lgamma() - (wins + 1).lgamma() - (total - wins + 1).lgamma()
        return orders + wins * logsigmoid(self.logits) + (total - wins) * logsigmoid(-self.logits)

    def entropy(self) -> Tensor:
        log_probs = self.log_prob(self.enumerate_support(expand=False))
        return -(log_probs.exp() * log_probs).sum(0)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        total = int(self.total_count.detach().max())
        if (self.total_count != total).any():
            raise NotImplementedError("the support differs within the batch, as total_count does")
        return self._up_to(total, expand)


class Geometric(OverTrials):
    """The failures before the first success."""

    support = constraints.nonnegative_integer

    def __init__(
        self,
        probs: Parameter | None = None,
        logits: Parameter | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._initialise(probs, logits, validate_args)
        if self._validate_args and probs is not None:
            self._enforce(
                {"parameter probs to satisfy the constraint": (self.probs, constraints.positive)}
            )

    @property
    def mean(self) -> Tensor:
        return 1 / self.probs - 1

    @property
    def mode(self) -> Tensor:
        return functions.zeros_like(self.probs)

    @property
    def variance(self) -> Tensor:
        return self.mean / self.probs

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        waits = self._param.new_empty(self._extended_shape(sample_shape)).exponential_()
        return (waits / -(-self.probs.detach()).log1p()).floor()

    def log_prob(self, value: Tensor) -> Tensor:
        failures = self._checked(value)
        fallible = functions.where((self.probs == 1) & (failures == 0), 0, self.probs)
        return failures * (-fallible).log1p() + self.probs.log()

    def entropy(self) -> Tensor:
        return -self._log_chance(self.probs) / self.probs


class NegativeBinomial(OverTrials):
    """The successes before `total_count` failures."""

    arg_constraints = {
        "total_count": constraints.greater_than_eq(0),
        "probs": constraints.half_open_interval(0.0, 1.0),
        "logits": constraints.real,
    }
    support = constraints.nonnegative_integer

    def __init__(
        self,
        total_count: Parameter,
        probs: Parameter | None = None,
        logits: Parameter | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._initialise(probs, logits, validate_args, total_count)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.logits.exp()

    @property
    def mode(self) -> Tensor:
        return ((self.total_count - 1) * self.logits.exp()).floor().clamp(min=0)

    @property
    def variance(self) -> Tensor:
        return self.mean / (-self.logits).sigmoid()

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        with no_grad():
            waits = _standard_gamma(self.total_count.expand(self._extended_shape(sample_shape)))
            return functions.poisson(waits * self.logits.exp())

    def log_prob(self, value: Tensor) -> Tensor:
        wins, losses = self._checked(value), self.total_count
        orders = (losses + wins).lgamma() - (wins + 1).lgamma() - losses.lgamma()
        orders = orders.masked_fill(losses + wins == 0, 0)
        return orders + wins * logsigmoid(self.logits) + losses * logsigmoid(-self.logits)


class Poisson(ExponentialFamily):
    arg_constraints = {"rate": constraints.nonnegative}
    support = constraints.nonnegative_integer
    _batched = ("rate",)

    def __init__(self, rate: Parameter, validate_args: bool | None = None) -> None:
        (self.rate,) = broadcast_all(rate)
        super().__init__(self.rate.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.rate

    variance = mean

    @property
    def mode(self) -> Tensor:
        return self.rate.floor()

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return functions.poisson(self.rate.detach().expand(self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        rate, count = broadcast_all(self.rate, self._checked(value))
        return count.xlogy(rate) - rate - (count + 1).lgamma()

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        return (self.rate.log(),)

    def _log_normalizer(self, *natural: Tensor) -> Tensor:
        return natural[0].exp()
