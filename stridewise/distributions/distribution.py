"""What all distributions share: shapes, validation and `expand`."""

from __future__ import annotations

import warnings
from typing import Any, Self

from stridewise import compiler, func
from stridewise.distributions.constraints import Constraint, is_dependent
from stridewise.distributions.utils import Shape, lazy_property
from stridewise.eager import functions
from stridewise.eager.autograd.modes import no_grad
from stridewise.eager.capturing.trust import trusted
from stridewise.eager.hints import Size, Tensor
from stridewise.eager.ops.shared.validation import require


@trusted
def _all_hold(first: Tensor, *others: Tensor) -> bool:
    """To `compile`, it is a check that an operator makes: unlike `bool`, it breaks no graph."""
    verdict = first.all()
    for other in others:
        verdict = verdict & other.all()
    try:
        require(verdict, "a distribution got an invalid parameter or value", ValueError)
    except ValueError:
        return False
    return True


class Distribution:
    """A batch of distributions. A sample's shape is `sample_shape + batch_shape + event_shape`."""

    has_rsample = False
    has_enumerate_support = False
    _validate_args = __debug__
    # For `expand`: the attributes that start with the batch's dimensions, and those that do not.
    _batched: tuple[str, ...] = ()
    _unbatched: tuple[str, ...] = ()

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Say whether distributions check parameters and samples, unless they are told."""
        if value not in (True, False):
            raise ValueError(f"expected True or False, not {value!r}")
        Distribution._validate_args = value

    def __init__(
        self, batch_shape: Shape = (), event_shape: Shape = (), validate_args: bool | None = None
    ) -> None:
        self._batch_shape, self._event_shape = Size(batch_shape), Size(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args
        if self._validate_args:
            self._validate_parameters()
        super().__init__()

    @property
    def batch_shape(self) -> Size:
        return self._batch_shape

    @property
    def event_shape(self) -> Size:
        return self._event_shape

    @property
    def arg_constraints(self) -> dict[str, Constraint]:
        """What each parameter must satisfy, by its name."""
        raise self._lacks("arg_constraints")

    @property
    def support(self) -> Constraint:
        raise self._lacks("support")

    @property
    def mean(self) -> Tensor:
        raise self._lacks("mean")

    @property
    def mode(self) -> Tensor:
        raise self._lacks("mode")

    @property
    def variance(self) -> Tensor:
        raise self._lacks("variance")

    @property
    def stddev(self) -> Tensor:
        return self.variance.sqrt()

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        """Draws that have no gradient."""
        with no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        """Draws that are differentiable functions of the parameters."""
        raise self._lacks("rsample")

    def sample_n(self, n: int) -> Tensor:
        warnings.warn("sample_n(n) is deprecated: use sample((n,))", FutureWarning, stacklevel=2)
        return self.sample(Size((n,)))

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density, or of the mass, at each event."""
        raise self._lacks("log_prob")

    def cdf(self, value: Tensor) -> Tensor:
        raise self._lacks("cdf")

    def icdf(self, value: Tensor) -> Tensor:
        raise self._lacks("icdf")

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Every possible value, along a new first dimension. Unexpanded, the batch's are 1."""
        raise self._lacks("enumerate_support")

    def entropy(self) -> Tensor:
        raise self._lacks("entropy")

    def perplexity(self) -> Tensor:
        return self.entropy().exp()

    def expand(self, batch_shape: Shape, _instance: Self | None = None) -> Self:
        """The same with a larger batch, and no copy. A subclass passes its own `_instance`."""
        if not self._batched:
            raise self._lacks("expand")
        ours = next(cls for cls in type(self).__mro__ if cls.__module__.startswith(__package__))
        new = self._get_checked_instance(ours, _instance)
        for name in self._batched:
            if name in vars(self):  # Else it is lazy, and has not been needed yet.
                member = vars(self)[name]
                shape = member.shape if isinstance(member, Tensor) else member.batch_shape
                setattr(new, name, member.expand((*batch_shape, *shape[len(self.batch_shape) :])))
        for name in self._unbatched:
            setattr(new, name, getattr(self, name))
        Distribution.__init__(new, batch_shape, self.event_shape, validate_args=False)
        new._validate_args = self._validate_args
        return new

    def __repr__(self) -> str:
        given = {name: vars(self)[name] for name in self.arg_constraints if name in vars(self)}
        fields = [f"{name}: {x if x.numel() == 1 else x.shape}" for name, x in given.items()]
        return f"{type(self).__name__}({', '.join(fields)})"

    # Subclasses written for PyTorch call the next three.

    def _get_checked_instance(self, cls: type[Any], _instance: Self | None = None) -> Self:
        if _instance is not None:
            return _instance
        if type(self).__init__ is not cls.__init__:
            raise NotImplementedError(
                f"{type(self).__name__} has its own __init__, so it needs its own expand() too"
            )
        return self.__new__(type(self))

    def _extended_shape(self, sample_shape: Shape = ()) -> Size:
        return Size((*sample_shape, *self._batch_shape, *self._event_shape))

    def _validate_sample(self, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise ValueError(f"the value must be a Tensor, not {type(value).__name__}")
        shape, event = tuple(value.shape), tuple(self._event_shape)
        if shape[len(shape) - len(event) :] != event:
            raise ValueError(f"the value's shape {shape} must end in the event shape {event}")
        whole = (*self._batch_shape, *event)
        if any(1 != a != b != 1 for a, b in zip(shape[::-1], whole[::-1])):
            raise ValueError(f"the value's shape {shape} does not broadcast with {whole}")
        try:
            support = self.support
        except NotImplementedError:
            self._warn_unchecked("support")
        else:
            self._enforce({"value argument to be within the support": (value, support)})

    def _checked(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        return value

    def _validate_parameters(self) -> None:
        try:
            declared = self.arg_constraints
        except NotImplementedError:
            self._warn_unchecked("arg_constraints")
            return
        self._enforce({
            f"parameter {name} to satisfy the constraint": (getattr(self, name), constraint)
            for name, constraint in declared.items()
            if not (is_dependent(constraint) or self._is_derived(name))
        })  # fmt: skip

    def _is_derived(self, name: str) -> bool:
        """Whether a parameter follows from others, which have been checked."""
        return name not in vars(self) and isinstance(getattr(type(self), name), lazy_property)

    def _enforce(self, demands: dict[str, tuple[Tensor, Constraint]]) -> None:
        """Raise unless each value satisfies its constraint. The keys are for the message."""
        verdicts = [functions.as_tensor(rule.check(value)) for value, rule in demands.values()]
        if not verdicts or _all_hold(*verdicts):  # One check for all, since each costs a launch.
            return
        for (what, (value, rule)), verdict in zip(demands.items(), verdicts):
            if not _all_hold(verdict):
                raise self._invalid(what, value, rule)

    def _invalid(self, what: str, value: Tensor, rule: Constraint) -> ValueError:
        # Under `fullgraph`, printing a tensor would raise another error in place of this one.
        is_silent = compiler.is_compiling()
        name, found = (type(rule).__name__.lstrip("_"), "") if is_silent else (rule, f":\n{value}")
        return ValueError(
            f"Expected {what} {name} of {type(self).__name__}, but found invalid values{found}"
        )

    def _warn_unchecked(self, name: str) -> None:
        remedy = "define it, or pass validate_args=False"
        warnings.warn(f"{type(self).__name__} has no `{name}` to check: {remedy}", stacklevel=4)

    def _lacks(self, name: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} does not implement {name}")

    def _enumerated(self, values: Tensor, expand: bool) -> Tensor:
        """A list of events, in the shape that `enumerate_support` gives it."""
        values = values.view(len(values), *[1] * len(self.batch_shape), *self.event_shape)
        return values.expand(self._extended_shape((len(values),))) if expand else values


class ExponentialFamily(Distribution):
    """Densities `exp(t(x) . theta - A(theta) + k(x))`. Entropy and KL follow from `A`'s gradient.

    A subclass defines theta as `_natural_params`, A as `_log_normalizer`, and the mean of k as
    `_mean_carrier_measure`.
    """

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        raise self._lacks("_natural_params")

    def _log_normalizer(self, *natural_params: Any) -> Tensor:
        raise self._lacks("_log_normalizer")

    @property
    def _mean_carrier_measure(self) -> float:
        raise self._lacks("_mean_carrier_measure")

    def _tangent_at(self, point: tuple[Tensor, ...]) -> Tensor:
        """The value at `point` of the plane that touches A at this distribution's parameters."""
        natural = self._natural_params
        height, pull_back = func.vjp(self._log_normalizer, *natural)
        rank = height.ndim
        for slope, here, there in zip(pull_back(functions.ones_like(height)), natural, point):
            rise, event_dims = slope * (there - here), here.ndim - rank
            height = height + (rise.flatten(-event_dims).sum(-1) if event_dims > 0 else rise)
        tangent: Tensor = height
        return tangent

    def entropy(self) -> Tensor:
        carrier = self._mean_carrier_measure
        origin = tuple(functions.zeros_like(each) for each in self._natural_params)
        return self._tangent_at(origin) - carrier
