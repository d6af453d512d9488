"""Choices among several categories."""
# ruff: noqa: RUF012

from __future__ import annotations

import math
from typing import Any

from stridewise.distributions import constraints
from stridewise.distributions.counts import Binomial
from stridewise.distributions.distribution import Distribution
from stridewise.distributions.utils import (
    Shape,
    _only_one,
    lazy_property,
    logits_to_probs,
    probs_to_logits,
)
from stridewise.eager import functions
from stridewise.eager.core.dtypes import finfo
from stridewise.eager.hints import Size, Tensor


class Categorical(Distribution):
    """A position along the last dimension of `probs` or `logits`, which need not be normalised."""

    arg_constraints = {"probs": constraints.simplex, "logits": constraints.real_vector}
    has_enumerate_support = True
    _batched = ("probs", "logits", "_param")
    _unbatched = ("_num_events",)

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name, given = _only_one(probs=probs, logits=logits)
        if given.ndim < 1:
            raise ValueError(f"{name} must have at least one dimension")
        if name == "probs":
            self._param = self.probs = given / given.sum(-1, keepdim=True)
        else:
            self._param = self.logits = given - given.logsumexp(-1, keepdim=True)
        self._num_events = given.shape[-1]
        super().__init__(given.shape[:-1], validate_args=validate_args)

    @lazy_property
    def logits(self) -> Tensor:
        return probs_to_logits(self.probs)

    @lazy_property
    def probs(self) -> Tensor:
        return logits_to_probs(self.logits)

    @property
    def param_shape(self) -> Size:
        return self._param.shape

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> Any:
        return constraints.integer_interval(0, self._num_events - 1)

    @property
    def mean(self) -> Tensor:
        return self._param.new_full(self.batch_shape, math.nan)

    variance = mean

    @property
    def mode(self) -> Tensor:
        return self.probs.argmax(-1)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        rows = self.probs.reshape(-1, self._num_events)
        draws = functions.multinomial(rows, math.prod(sample_shape), replacement=True)
        return draws.T.reshape(self._extended_shape(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        positions = self._checked(value).long().unsqueeze(-1)
        positions, logits = functions.broadcast_tensors(positions, self.logits)
        return logits.gather(-1, positions[..., :1]).squeeze(-1)

    def entropy(self) -> Tensor:
        finite = self.logits.clamp(min=finfo(self.logits.dtype).min)  # `0 * -inf` is NaN.
        return -(self.probs * finite).sum(-1)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._enumerated(
            functions.arange(self._num_events, device=self._param.device), expand
        )


class OverCategories(Distribution):
    """Events with one number for each category of a `Categorical`."""

    arg_constraints = Categorical.arg_constraints
    _batched = ("_categorical",)

    def _initialise(
        self, probs: Tensor | None, logits: Tensor | None, validate_args: bool | None
    ) -> None:
        self._categorical = Categorical(probs, logits, validate_args)
        shape = self._categorical.param_shape
        Distribution.__init__(self, shape[:-1], shape[-1:], validate_args)

    def _is_derived(self, name: str) -> bool:
        return name in Categorical.arg_constraints or super()._is_derived(name)

    @property
    def probs(self) -> Tensor:
        return self._categorical.probs

    @property
    def logits(self) -> Tensor:
        return self._categorical.logits

    @property
    def param_shape(self) -> Size:
        return self._categorical.param_shape

    @property
    def _param(self) -> Tensor:
        return self._categorical._param

    def _one_hot(self, positions: Tensor) -> Tensor:
        return positions.unsqueeze(-1) == self._categorical.enumerate_support(False).flatten()


class OneHotCategorical(OverCategories):
    support = constraints.one_hot
    has_enumerate_support = True

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._initialise(probs, logits, validate_args)

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return self._one_hot(self._categorical.mode).to(self._param.dtype)

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self._one_hot(self._categorical.sample(sample_shape)).to(self._param.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._categorical.log_prob(self._checked(value).max(-1).indices)

    def entropy(self) -> Tensor:
        return self._categorical.entropy()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        rows = functions.eye(
            self.event_shape[0], dtype=self._param.dtype, device=self._param.device
        )
        return self._enumerated(rows, expand)


class OneHotCategoricalStraightThrough(OneHotCategorical):
    """Its `rsample` is one-hot, but has the gradient of `probs`."""

    has_rsample = True

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.sample(sample_shape) + (self.probs - self.probs.detach())


class Multinomial(OverCategories):
    """How often each category comes up in `total_count` draws."""

    _unbatched = ("total_count",)

    def __init__(
        self,
        total_count: int = 1,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(total_count, int):
            raise NotImplementedError("total_count must be one int for the whole batch")
        self.total_count = total_count
        self._initialise(probs, logits, validate_args)

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> Any:
        return constraints.multinomial(self.total_count)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.probs

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.probs)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        draws = self._categorical.sample((self.total_count, *sample_shape)).movedim(0, -1)
        counts = draws.new_zeros(self._extended_shape(sample_shape))
        return counts.scatter_add(-1, draws, functions.ones_like(draws)).to(self._param.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        counts = self._checked(value)
        logits = functions.where((counts == 0) & (self.logits == -math.inf), 0, self.logits)
        orders = (counts.sum(-1) + 1).lgamma() - (counts + 1).lgamma().sum(-1)
        return orders + (counts * logits).sum(-1)

    def entropy(self) -> Tensor:
        total = self.total_count
        each = Binomial(total, self.probs, validate_args=False)
        counts = each.enumerate_support(expand=False)
        repeats = (each.log_prob(counts).exp() * (counts + 1).lgamma()).sum((0, -1))
        return total * self._categorical.entropy() - math.lgamma(total + 1) + repeats
