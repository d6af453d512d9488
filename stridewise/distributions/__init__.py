"""Probability distributions, with gradients."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from stridewise import _moved, _namespace
from stridewise.distributions import (
    constraints as constraints,
    transforms as transforms,
    utils as utils,
)
from stridewise.distributions.categorical import (
    Categorical as Categorical,
    Multinomial as Multinomial,
    OneHotCategorical as OneHotCategorical,
    OneHotCategoricalStraightThrough as OneHotCategoricalStraightThrough,
)
from stridewise.distributions.composite import (
    Independent as Independent,
    MixtureSameFamily as MixtureSameFamily,
    TransformedDistribution as TransformedDistribution,
)
from stridewise.distributions.counts import (
    Bernoulli as Bernoulli,
    Binomial as Binomial,
    Geometric as Geometric,
    NegativeBinomial as NegativeBinomial,
    Poisson as Poisson,
)
from stridewise.distributions.distribution import (
    Distribution as Distribution,
    ExponentialFamily as ExponentialFamily,
)
from stridewise.distributions.location_scale import (
    Cauchy as Cauchy,
    Gumbel as Gumbel,
    Laplace as Laplace,
    Normal as Normal,
    StudentT as StudentT,
    Uniform as Uniform,
)
from stridewise.distributions.matrices import LKJCholesky as LKJCholesky, Wishart as Wishart
from stridewise.distributions.multivariate_normal import (
    LowRankMultivariateNormal as LowRankMultivariateNormal,
    MultivariateNormal as MultivariateNormal,
)
from stridewise.distributions.relaxed import (
    RelaxedBernoulli as RelaxedBernoulli,
    RelaxedOneHotCategorical as RelaxedOneHotCategorical,
)
from stridewise.distributions.transforms import *

if not _TYPE_CHECKING:
    __all__ = _namespace.offered(globals(), "constraints", "transforms", "utils")
_moved.attach(__name__)
