"""Divergences between two families: the mean of `-q.log_prob` under `p`, less `p`'s entropy.

`q` decides which means of `p` are needed, so there is a formula for each `q`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from stridewise.distributions.counts import Bernoulli, Binomial, Poisson
from stridewise.distributions.distribution import Distribution
from stridewise.distributions.gamma import Exponential, Gamma
from stridewise.distributions.kl.dispatch import F, register_kl
from stridewise.distributions.kl.within import infinite_where
from stridewise.distributions.location_scale import HALF_LOG_TAU, Gumbel, Laplace, Normal, Uniform
from stridewise.distributions.proportions import Beta, ContinuousBernoulli
from stridewise.distributions.tails import Pareto
from stridewise.distributions.utils import _log_beta, euler_constant
from stridewise.eager import functions
from stridewise.eager.hints import Tensor


def _towards(type_q: type, *types_p: type) -> Callable[[F], F]:
    def register(formula: F) -> F:
        for type_p in types_p:
            register_kl(type_p, type_q)(formula)
        return formula

    return register


def _uniform_mean_log(low: Tensor, high: Tensor) -> Tensor:
    return (high.xlogy(high) - low.xlogy(low)) / (high - low) - 1


def _mean_log(p: Beta | Exponential | Pareto | Uniform) -> Tensor:
    if isinstance(p, Beta):
        return p._dirichlet._mean_log()[..., 0]
    if isinstance(p, Exponential):
        return -euler_constant - p.rate.log()
    if isinstance(p, Pareto):
        return p.scale.log() + 1 / p.alpha
    return _uniform_mean_log(p.low, p.high)


def _mean_tail(p: Exponential | Gamma | Normal | Uniform, q: Gumbel) -> Tensor:
    """The mean of `exp((q.loc - x) / q.scale)`."""
    if isinstance(p, Normal):
        return ((q.loc - p.loc) / q.scale + (p.scale / q.scale).square() / 2).exp()
    if isinstance(p, Uniform):
        width = p._width / q.scale
        return ((q.loc - p.low) / q.scale).exp() * -(-width).expm1() / width
    shape = p.concentration if isinstance(p, Gamma) else 1
    return (q.loc / q.scale - shape * (1 / (p.rate * q.scale)).log1p()).exp()


def _if_within(p: Distribution, low: Any, high: Any, divergence: Tensor) -> Tensor:
    """Infinite where `p` is a `Uniform` that reaches beyond `q`'s support."""
    if not isinstance(p, Uniform):
        return divergence
    return infinite_where((p.low < low) | (p.high > high), divergence)


@_towards(Normal, Beta, ContinuousBernoulli, Exponential, Gamma, Gumbel, Laplace, Pareto, Uniform)
def _normal(p: Distribution, q: Normal) -> Tensor:
    spread = (p.variance + (p.mean - q.loc).square()) / q.variance
    return spread / 2 + q.scale.log() + HALF_LOG_TAU - p.entropy()


@_towards(Exponential, Beta, ContinuousBernoulli, Gamma, Pareto, Uniform)
def _exponential(p: Distribution, q: Exponential) -> Tensor:
    return _if_within(p, 0, math.inf, q.rate * p.mean - q.rate.log() - p.entropy())


@_towards(Gamma, Beta, Exponential, Pareto, Uniform)
def _gamma(p: Beta | Exponential | Pareto | Uniform, q: Gamma) -> Tensor:
    kernel = (q.concentration - 1) * _mean_log(p) - q.rate * p.mean
    return _if_within(p, 0, math.inf, q._log_normalizer(*q._natural_params) - kernel - p.entropy())


@_towards(Gumbel, Exponential, Gamma, Normal, Uniform)
def _gumbel(p: Exponential | Gamma | Normal | Uniform, q: Gumbel) -> Tensor:
    return (p.mean - q.loc) / q.scale + _mean_tail(p, q) + q.scale.log() - p.entropy()


@_towards(Uniform, Beta, ContinuousBernoulli)
def _uniform(p: Distribution, q: Uniform) -> Tensor:
    return infinite_where((q.low > 0) | (q.high < 1), q._width.log() - p.entropy())


@_towards(ContinuousBernoulli, Beta, Uniform)
def _continuous_bernoulli(p: Distribution, q: ContinuousBernoulli) -> Tensor:
    return _if_within(p, 0, 1, q._log_normalizer(q.logits) - q.logits * p.mean - p.entropy())


@register_kl(Uniform, Beta)
def _beta(p: Uniform, q: Beta) -> Tensor:
    a, b = q.concentration1, q.concentration0
    kernel = (a - 1) * _mean_log(p) + (b - 1) * _uniform_mean_log(1 - p.high, 1 - p.low)
    return _if_within(p, 0, 1, _log_beta(a, b) - kernel - p.entropy())


@register_kl(Uniform, Pareto)
def _pareto(p: Uniform, q: Pareto) -> Tensor:
    cross = (q.alpha + 1) * _mean_log(p) - q.alpha * q.scale.log() - q.alpha.log()
    return _if_within(p, q.scale, math.inf, cross - p.entropy())


@register_kl(Normal, Laplace)
def _laplace(p: Normal, q: Laplace) -> Tensor:
    z = (p.loc - q.loc) / (math.sqrt(2) * p.scale)
    distance = math.sqrt(2) * p.scale * ((-z * z).exp() / math.sqrt(math.pi) + z * z.erf())
    return distance / q.scale + (2 * q.scale).log() - p.entropy()


@register_kl(Bernoulli, Poisson)
def _poisson(p: Bernoulli, q: Poisson) -> Tensor:
    return q.rate - p.probs.xlogy(q.rate) - p.entropy()


# In all of these, `p` can give what `q` cannot.
@_towards(Pareto, Beta, ContinuousBernoulli, Exponential, Gamma, Gumbel, Laplace, Normal)
@_towards(Uniform, Exponential, Gamma, Gumbel, Laplace, Normal, Pareto)
@_towards(Beta, Exponential, Gamma, Gumbel, Laplace, Normal, Pareto)
@_towards(ContinuousBernoulli, Exponential, Gamma, Gumbel, Laplace, Normal, Pareto)
@_towards(Exponential, Gumbel, Laplace, Normal)
@_towards(Gamma, Gumbel, Laplace, Normal)
@_towards(Bernoulli, Poisson)
@_towards(Binomial, Poisson)
def _infinite(p: Distribution, q: Distribution) -> Tensor:
    return p.mean.new_full(functions.broadcast_shapes(p.batch_shape, q.batch_shape), math.inf)
