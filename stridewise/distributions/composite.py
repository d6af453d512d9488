"""Distributions that are made of others."""
# ruff: noqa: RUF012

from __future__ import annotations

from typing import Any, Generic, TypeVar

from stridewise.distributions import constraints
from stridewise.distributions.categorical import Categorical
from stridewise.distributions.distribution import Distribution
from stridewise.distributions.transforms import ComposeTransform, Transform
from stridewise.distributions.transforms.combining import added_dims, with_event_dim
from stridewise.distributions.utils import Shape, _sum_rightmost
from stridewise.eager.autograd.modes import no_grad
from stridewise.eager.hints import Size, Tensor

D = TypeVar("D", bound=Distribution)


def from_base(name: str) -> Any:
    """A property that has the value of `base_dist`'s."""
    return property(lambda self: getattr(self.base_dist, name))


class Independent(Distribution, Generic[D]):
    """Another distribution, whose last batch dimensions count as part of the event."""

    arg_constraints: dict[str, constraints.Constraint] = {}
    _batched = ("base_dist",)
    _unbatched = ("reinterpreted_batch_ndims",)

    def __init__(
        self,
        base_distribution: D,
        reinterpreted_batch_ndims: int,
        validate_args: bool | None = None,
    ) -> None:
        batch = base_distribution.batch_shape
        cut = len(batch) - reinterpreted_batch_ndims
        if cut < 0:
            raise ValueError(
                f"cannot reinterpret {reinterpreted_batch_ndims} dimensions of {batch}"
            )
        self.base_dist = base_distribution
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims
        super().__init__(batch[:cut], (*batch[cut:], *self.base_dist.event_shape), validate_args)

    has_rsample = from_base("has_rsample")
    mean = from_base("mean")
    mode = from_base("mode")
    variance = from_base("variance")

    @property
    def has_enumerate_support(self) -> bool:  # type: ignore[override]
        return not self.reinterpreted_batch_ndims and self.base_dist.has_enumerate_support

    @constraints.dependent_property
    def support(self) -> Any:
        base = self.base_dist.support
        return with_event_dim(base, base.event_dim + self.reinterpreted_batch_ndims)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base_dist.sample(Size(sample_shape))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base_dist.rsample(Size(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return _sum_rightmost(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        return _sum_rightmost(self.base_dist.entropy(), self.reinterpreted_batch_ndims)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        if self.reinterpreted_batch_ndims:
            raise self._lacks("enumerate_support over a product of supports")
        return self.base_dist.enumerate_support(expand=expand)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_dist}, {self.reinterpreted_batch_ndims})"


class TransformedDistribution(Distribution):
    """The distribution of another one's samples, after each of the transforms in turn."""

    arg_constraints: dict[str, constraints.Constraint] = {}
    _batched: tuple[str, ...] = ("base_dist",)
    _unbatched = ("transforms",)

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | list[Transform],
        validate_args: bool | None = None,
    ) -> None:
        parts = [transforms] if isinstance(transforms, Transform) else transforms
        if not isinstance(parts, list) or not all(isinstance(each, Transform) for each in parts):
            raise ValueError(f"expected a Transform or a list of them, not {transforms}")
        self.transforms, whole, base = parts, ComposeTransform(parts), base_distribution
        base_shape = Size((*base.batch_shape, *base.event_shape))
        rank, needed = len(base.event_shape), whole.domain.event_dim
        if len(base_shape) < needed:
            raise ValueError(f"the transforms need {needed} dimensions, but got shape {base_shape}")
        shape = whole.forward_shape(base_shape)
        # The transforms' own parameters may widen the batch, and each member needs its own draw.
        widened = tuple(whole.inverse_shape(shape))
        if widened != base_shape:
            base = base.expand(Size(widened[: len(widened) - rank]))
        self.base_dist = Independent(base, needed - rank) if needed > rank else base
        cut = len(shape) - max(rank, needed) - added_dims(whole)
        super().__init__(shape[:cut], shape[cut:], validate_args)

    has_rsample = from_base("has_rsample")

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> Any:
        if not self.transforms:
            return self.base_dist.support
        return with_event_dim(self.transforms[-1].codomain, len(self.event_shape))

    def _through_transforms(self, value: Tensor) -> Tensor:
        for transform in self.transforms:
            value = transform(value)
        return value

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        with no_grad():
            return self._through_transforms(self.base_dist.sample(Size(sample_shape)))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self._through_transforms(self.base_dist.rsample(Size(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        y, event_dim = self._checked(value), len(self.event_shape)
        stretch: Tensor | float = 0.0
        for transform in reversed(self.transforms):
            x, event_dim = transform.inv(y), event_dim - added_dims(transform)
            term = transform.log_abs_det_jacobian(x, y)
            stretch = stretch + _sum_rightmost(term, event_dim - transform.domain.event_dim)
            y = x
        extra = event_dim - len(self.base_dist.event_shape)
        return _sum_rightmost(self.base_dist.log_prob(y), extra) - stretch

    def _monotonize_cdf(self, value: Tensor) -> Tensor:
        """A transform that decreases swaps the two tails."""
        sign = ComposeTransform(self.transforms).sign
        return value if isinstance(sign, int) and sign == 1 else 0.5 + sign * (value - 0.5)

    def cdf(self, value: Tensor) -> Tensor:
        for transform in reversed(self.transforms):
            value = transform.inv(value)
        if self._validate_args:
            self.base_dist._validate_sample(value)
        return self._monotonize_cdf(self.base_dist.cdf(value))

    def icdf(self, value: Tensor) -> Tensor:
        return self._through_transforms(self.base_dist.icdf(self._monotonize_cdf(value)))


class MixtureSameFamily(Distribution):
    """A `Categorical` picks one of the components, which lie along their last batch dimension."""

    arg_constraints: dict[str, constraints.Constraint] = {}

    def __init__(
        self,
        mixture_distribution: Categorical,
        component_distribution: Distribution,
        validate_args: bool | None = None,
    ) -> None:
        mixture, components = mixture_distribution, component_distribution
        if not isinstance(mixture, Categorical) or not isinstance(components, Distribution):
            raise ValueError("a mixture needs a Categorical, and a Distribution of components")
        weights, batch = tuple(mixture.param_shape), tuple(components.batch_shape)
        if weights[-1:] != batch[-1:] or any(
            1 != a != b != 1 for a, b in zip(weights[::-1], batch[::-1])
        ):
            raise ValueError(f"weights of shape {weights} do not fit a batch of shape {batch}")
        self._mixture_distribution, self._component_distribution = mixture, components
        super().__init__(batch[:-1], components.event_shape, validate_args)

    @property
    def mixture_distribution(self) -> Categorical:
        return self._mixture_distribution

    @property
    def component_distribution(self) -> Distribution:
        return self._component_distribution

    @constraints.dependent_property
    def support(self) -> Any:
        return constraints.MixtureSameFamilyConstraint(self.component_distribution.support)

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Any:
        new = self._get_checked_instance(MixtureSameFamily, _instance)
        count = self.component_distribution.batch_shape[-1]
        mixture = self.mixture_distribution.expand(batch_shape)
        components = self.component_distribution.expand(Size((*batch_shape, count)))
        MixtureSameFamily.__init__(new, mixture, components, self._validate_args)
        return new

    @property
    def _axis(self) -> int:
        """Where the components lie in a tensor of their events."""
        return -1 - len(self.event_shape)

    def _averaged(self, events: Tensor) -> Tensor:
        weights = self.mixture_distribution.probs
        return (weights[..., *[None] * len(self.event_shape)] * events).sum(self._axis)

    @property
    def mean(self) -> Tensor:
        return self._averaged(self.component_distribution.mean)

    @property
    def variance(self) -> Tensor:
        offsets = self.component_distribution.mean - self.mean.unsqueeze(self._axis)
        return self._averaged(self.component_distribution.variance + offsets.square())

    def cdf(self, x: Tensor) -> Tensor:
        each = self.component_distribution.cdf(x.unsqueeze(self._axis))
        return (each * self.mixture_distribution.probs).sum(-1)

    def log_prob(self, x: Tensor) -> Tensor:
        each = self.component_distribution.log_prob(self._checked(x).unsqueeze(self._axis))
        return (each + self.mixture_distribution.logits.log_softmax(-1)).logsumexp(-1)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        with no_grad():
            mixture = self.mixture_distribution
            if mixture.batch_shape != self.batch_shape:  # Shared weights, but not a shared choice.
                mixture = mixture.expand(self.batch_shape)
            choices = mixture.sample(sample_shape)[..., *[None] * -self._axis]
            draws = self.component_distribution.sample(Size(sample_shape))
            return draws.take_along_dim(choices, self._axis).squeeze(self._axis)

    def __repr__(self) -> str:
        parts = f"\n  {self.mixture_distribution},\n  {self.component_distribution}"
        return f"MixtureSameFamily({parts})"
