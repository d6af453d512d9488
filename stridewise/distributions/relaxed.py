"""Continuous stand-ins for discrete choices (Concrete distributions), which have `rsample`."""

from __future__ import annotations

import math

from stridewise.distributions import constraints
from stridewise.distributions.categorical import OverCategories
from stridewise.distributions.composite import TransformedDistribution, from_base
from stridewise.distributions.counts import OverTrials
from stridewise.distributions.transforms import ExpTransform, SigmoidTransform
from stridewise.distributions.utils import Parameter, Shape, probs_to_logits
from stridewise.eager.core.dtypes import finfo
from stridewise.eager.hints import Tensor
from stridewise.nn.functional import logsigmoid


def _log(temperature: Parameter) -> Parameter:
    return temperature.log() if isinstance(temperature, Tensor) else math.log(temperature)


class LogitRelaxedBernoulli(OverTrials):
    """The logit of a `RelaxedBernoulli`."""

    support = constraints.real
    _unbatched = ("temperature",)

    def __init__(
        self,
        temperature: Parameter,
        probs: Parameter | None = None,
        logits: Parameter | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.temperature = temperature
        self._initialise(probs, logits, validate_args)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise = probs_to_logits(self._random_levels(sample_shape), is_binary=True)
        return (self.logits + noise) / self.temperature

    def log_prob(self, value: Tensor) -> Tensor:
        noise = self._checked(value) * self.temperature - self.logits
        return logsigmoid(noise) + logsigmoid(-noise) + _log(self.temperature)


class RelaxedBernoulli(TransformedDistribution):
    """Numbers in (0, 1), which go to the ends as the temperature goes to 0."""

    arg_constraints = OverTrials.arg_constraints
    support = constraints.unit_interval
    has_rsample = True

    def __init__(
        self,
        temperature: Parameter,
        probs: Parameter | None = None,
        logits: Parameter | None = None,
        validate_args: bool | None = None,
    ) -> None:
        base = LogitRelaxedBernoulli(temperature, probs, logits, validate_args)
        super().__init__(base, SigmoidTransform(), validate_args)

    temperature = from_base("temperature")
    probs = from_base("probs")
    logits = from_base("logits")


class ExpRelaxedCategorical(OverCategories):
    """The logarithm of a `RelaxedOneHotCategorical`."""

    support = constraints.real_vector
    has_rsample = True
    _unbatched = ("temperature",)

    def __init__(
        self,
        temperature: Parameter,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.temperature = temperature
        self._initialise(probs, logits, validate_args)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        waits = self._param.new_empty(self._extended_shape(sample_shape)).exponential_()
        noise = -waits.clamp(min=finfo(waits.dtype).tiny).log()
        return ((self.logits + noise) / self.temperature).log_softmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        (count,) = self.event_shape
        scores = (self.logits - self._checked(value) * self.temperature).log_softmax(-1)
        return scores.sum(-1) + (math.lgamma(count) + (count - 1) * _log(self.temperature))


class RelaxedOneHotCategorical(TransformedDistribution):
    """Points of the simplex, which go to its corners as the temperature goes to 0."""

    arg_constraints = OverCategories.arg_constraints
    support = constraints.simplex
    has_rsample = True

    def __init__(
        self,
        temperature: Parameter,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        base = ExpRelaxedCategorical(temperature, probs, logits, validate_args)
        super().__init__(base, ExpTransform(), validate_args)

    temperature = from_base("temperature")
    probs = from_base("probs")
    logits = from_base("logits")
