"""Divergences between two members of one family."""

from __future__ import annotations

import math

from stridewise.distributions.categorical import Categorical, OneHotCategorical
from stridewise.distributions.composite import Independent, TransformedDistribution
from stridewise.distributions.counts import Bernoulli, Binomial, Geometric, Poisson
from stridewise.distributions.distribution import Distribution, ExponentialFamily
from stridewise.distributions.gamma import Exponential, Gamma
from stridewise.distributions.kl.dispatch import kl_divergence, register_kl
from stridewise.distributions.location_scale import Cauchy, Gumbel, Laplace, Normal, Uniform
from stridewise.distributions.multivariate_normal import (
    Gaussian,
    LowRankMultivariateNormal,
    MultivariateNormal,
    solve_lower,
)
from stridewise.distributions.proportions import Beta, ContinuousBernoulli, Dirichlet
from stridewise.distributions.tails import HalfNormal, Pareto
from stridewise.distributions.utils import _sum_rightmost, euler_constant
from stridewise.eager import functions
from stridewise.eager.hints import Tensor
from stridewise.nn.functional import logsigmoid


def infinite_where(is_impossible: Tensor, divergence: Tensor) -> Tensor:
    return functions.where(is_impossible, math.inf, divergence)


def _weighted(p: Tensor, q: Tensor, log_ratio: Tensor) -> Tensor:
    """One outcome's term. It is 0 if `p` rules the outcome out, and else infinite if `q` does."""
    is_possible = (p != 0) & (q != 0)
    return infinite_where((p != 0) & (q == 0), p * functions.where(is_possible, log_ratio, 0))


@register_kl(ExponentialFamily, ExponentialFamily)
def _bregman(p: ExponentialFamily, q: ExponentialFamily) -> Tensor:
    if type(p) is not type(q):
        names = f"{type(p).__name__} and {type(q).__name__}"
        raise NotImplementedError(f"no KL divergence is registered for {names}")
    return q._log_normalizer(*q._natural_params) - p._tangent_at(q._natural_params)


@register_kl(Independent, Independent)
def _independent(p: Independent[Distribution], q: Independent[Distribution]) -> Tensor:
    if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
        raise NotImplementedError("KL divergence needs equal reinterpreted_batch_ndims")
    return _sum_rightmost(kl_divergence(p.base_dist, q.base_dist), p.reinterpreted_batch_ndims)


@register_kl(TransformedDistribution, TransformedDistribution)
def _transformed(p: TransformedDistribution, q: TransformedDistribution) -> Tensor:
    if p.transforms != q.transforms or p.event_shape != q.event_shape:
        raise NotImplementedError("KL divergence needs equal transforms and event shapes")
    return kl_divergence(p.base_dist, q.base_dist)


@register_kl(Bernoulli, Bernoulli)
def _bernoulli(p: Bernoulli, q: Bernoulli) -> Tensor:
    win = _weighted(p.probs, q.probs, logsigmoid(p.logits) - logsigmoid(q.logits))
    return win + _weighted(1 - p.probs, 1 - q.probs, logsigmoid(-p.logits) - logsigmoid(-q.logits))


@register_kl(Binomial, Binomial)
def _binomial(p: Binomial, q: Binomial) -> Tensor:
    if (p.total_count < q.total_count).any():
        raise NotImplementedError("KL divergence from a Binomial that has a larger total_count")
    each = p.probs * (p.logits - q.logits) + (-p.probs).log1p() - (-q.probs).log1p()
    return infinite_where(p.total_count > q.total_count, p.total_count * each)


@register_kl(Categorical, Categorical)
def _categorical(p: Categorical, q: Categorical) -> Tensor:
    return _weighted(p.probs, q.probs, p.logits - q.logits).sum(-1)


@register_kl(OneHotCategorical, OneHotCategorical)
def _one_hot(p: OneHotCategorical, q: OneHotCategorical) -> Tensor:
    return _categorical(p._categorical, q._categorical)


@register_kl(Geometric, Geometric)
def _geometric(p: Geometric, q: Geometric) -> Tensor:
    return -p.entropy() - q.logits - (-q.probs).log1p() / p.probs


@register_kl(Poisson, Poisson)
def _poisson(p: Poisson, q: Poisson) -> Tensor:
    return p.rate.xlogy(p.rate) - p.rate.xlogy(q.rate) + q.rate - p.rate


@register_kl(Normal, Normal)
def _normal(p: Normal, q: Normal) -> Tensor:
    ratio, distance = p.scale / q.scale, (p.loc - q.loc) / q.scale
    return (ratio.square() + distance.square() - 1) / 2 - ratio.log()


@register_kl(HalfNormal, HalfNormal)
def _half_normal(p: HalfNormal, q: HalfNormal) -> Tensor:
    return kl_divergence(p.base_dist, q.base_dist)


@register_kl(Cauchy, Cauchy)
def _cauchy(p: Cauchy, q: Cauchy) -> Tensor:
    distance = (p.loc - q.loc).square() + (p.scale - q.scale).square()
    return (distance / (4 * p.scale * q.scale)).log1p()


@register_kl(Laplace, Laplace)
def _laplace(p: Laplace, q: Laplace) -> Tensor:
    ratio, distance = p.scale / q.scale, (p.loc - q.loc).abs()
    return distance / q.scale + ratio * (-distance / p.scale).exp() - 1 - ratio.log()


@register_kl(Gumbel, Gumbel)
def _gumbel(p: Gumbel, q: Gumbel) -> Tensor:
    ratio, distance = p.scale / q.scale, (p.loc - q.loc) / q.scale
    tail = ((1 + ratio).lgamma() - distance).exp()
    return distance + euler_constant * (ratio - 1) + tail - 1 - ratio.log()


@register_kl(Uniform, Uniform)
def _uniform(p: Uniform, q: Uniform) -> Tensor:
    return infinite_where((p.low < q.low) | (p.high > q.high), (q._width / p._width).log())


@register_kl(Exponential, Exponential)
def _exponential(p: Exponential, q: Exponential) -> Tensor:
    ratio = q.rate / p.rate
    return ratio - 1 - ratio.log()


@register_kl(Gamma, Gamma)
def _gamma(p: Gamma, q: Gamma) -> Tensor:
    a, b, ratio = p.concentration, q.concentration, q.rate / p.rate
    return (a - b) * a.digamma() + b.lgamma() - a.lgamma() + a * (ratio - 1) - b * ratio.log()


@register_kl(Pareto, Pareto)
def _pareto(p: Pareto, q: Pareto) -> Tensor:
    shift = q.alpha * (p.scale / q.scale).log()
    return infinite_where(p.scale < q.scale, shift + kl_divergence(p.base_dist, q.base_dist))


@register_kl(Dirichlet, Dirichlet)
def _dirichlet(p: Dirichlet, q: Dirichlet) -> Tensor:
    a, b = p.concentration, q.concentration
    return ((a - b) * p._mean_log()).sum(-1) + q._log_normalizer(b) - p._log_normalizer(a)


@register_kl(Beta, Beta)
def _beta(p: Beta, q: Beta) -> Tensor:
    return _dirichlet(p._dirichlet, q._dirichlet)


@register_kl(ContinuousBernoulli, ContinuousBernoulli)
def _continuous_bernoulli(p: ContinuousBernoulli, q: ContinuousBernoulli) -> Tensor:
    constants = q._log_normalizer(q.logits) - p._log_normalizer(p.logits)
    return p.mean * (p.logits - q.logits) + constants


def _whitened_trace(p: Gaussian, q: Gaussian) -> Tensor:
    """The trace of `q`'s precision times `p`'s covariance. Neither matrix is formed."""
    if isinstance(p, LowRankMultivariateNormal):
        factor, diagonal = p._unbroadcasted_cov_factor, p._unbroadcasted_cov_diag
    else:
        assert isinstance(p, MultivariateNormal)
        factor, diagonal = p._unbroadcasted_scale_tril, None
    if isinstance(q, LowRankMultivariateNormal):
        correction, precision = q._correction(), 1 / q._unbroadcasted_cov_diag
        trace = (factor.square().sum(-1) * precision).sum(-1)
        trace = trace - (correction @ factor).square().sum((-2, -1))
        if diagonal is None:
            return trace
        return trace + (diagonal * (precision - correction.square().sum(-2))).sum(-1)
    assert isinstance(q, MultivariateNormal)
    roots = [factor] if diagonal is None else [factor, diagonal.sqrt().diag_embed()]
    traces = [solve_lower(q._unbroadcasted_scale_tril, x).square().sum((-2, -1)) for x in roots]
    return sum(traces[1:], traces[0])


@register_kl(MultivariateNormal, MultivariateNormal)
@register_kl(MultivariateNormal, LowRankMultivariateNormal)
@register_kl(LowRankMultivariateNormal, MultivariateNormal)
@register_kl(LowRankMultivariateNormal, LowRankMultivariateNormal)
def _gaussian(p: Gaussian, q: Gaussian) -> Tensor:
    if p.event_shape != q.event_shape:
        raise ValueError(f"event shapes {p.event_shape} and {q.event_shape} differ")
    spread = _whitened_trace(p, q) + q._mahalanobis(p.loc - q.loc)
    return (spread - p.event_shape[0] + q._covariance_log_det() - p._covariance_log_det()) / 2
