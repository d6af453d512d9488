"""A distribution of angles."""
# ruff: noqa: RUF012

from __future__ import annotations

import math

from stridewise import special
from stridewise.distributions import constraints
from stridewise.distributions.distribution import Distribution
from stridewise.distributions.utils import Parameter, Shape, broadcast_all
from stridewise.eager import functions
from stridewise.eager.autograd.modes import no_grad
from stridewise.eager.hints import Tensor


def _angles(kappa: Tensor) -> Tensor:
    """Best and Fisher's rejection from a wrapped Cauchy, which accepts at least 65% of the time."""
    # The proposal's parameter is 1 + excess. All is written in differences from 1, which keep
    # their digits however large kappa is.
    kappa = kappa.clamp(1e-20, 1e100)
    excess = (1 + 1 / ((1 + 4 * kappa.square()).sqrt() + 2 * kappa)) / (2 * kappa)
    narrowing = (excess / (excess + 2)).sqrt()
    angles, is_open = kappa * math.nan, ~kappa.isnan()
    while is_open.any():
        proposed = 2 * (narrowing * functions.empty_like(kappa).cauchy_()).atan()
        gap = kappa * (excess + 2 * (proposed / 2).sin().square())
        angles = functions.where(is_open, proposed, angles)
        is_open = is_open & (functions.rand_like(kappa) > gap * (1 - gap).exp())
    return angles


class VonMises(Distribution):
    """Its density is in proportion to `exp(concentration * cos(x - loc))`."""

    arg_constraints = {"loc": constraints.real, "concentration": constraints.positive}
    support = constraints.real
    _batched = tuple(arg_constraints)

    def __init__(
        self, loc: Parameter, concentration: Parameter, validate_args: bool | None = None
    ) -> None:
        self.loc, self.concentration = broadcast_all(loc, concentration)
        super().__init__(self.loc.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = mean

    @property
    def variance(self) -> Tensor:
        """The circular variance."""
        return 1 - special.i1e(self.concentration) / special.i0e(self.concentration)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        """Angles from -pi to pi."""
        with no_grad():
            offsets = _angles(
                self.concentration.double().expand(self._extended_shape(sample_shape))
            )
            return ((self.loc + offsets + math.pi) % math.tau - math.pi).to(self.loc.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        drop = 2 * ((self._checked(value) - self.loc) / 2).sin().square()  # `1 - cos`
        return -self.concentration * drop - (math.tau * special.i0e(self.concentration)).log()
