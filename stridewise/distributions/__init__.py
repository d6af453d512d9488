"""Probability distributions, with gradients."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from stridewise import _moved, _namespace
from stridewise.distributions import (
    constraint_registry as constraint_registry,
    constraints as constraints,
    kl as kl,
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
from stridewise.distributions.constraint_registry import (
    biject_to as biject_to,
    transform_to as transform_to,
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
from stridewise.distributions.gamma import (
    Chi2 as Chi2,
    Exponential as Exponential,
    FisherSnedecor as FisherSnedecor,
    Gamma as Gamma,
    InverseGamma as InverseGamma,
)
from stridewise.distributions.kl import kl_divergence as kl_divergence, register_kl as register_kl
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
from stridewise.distributions.proportions import (
    Beta as Beta,
    ContinuousBernoulli as ContinuousBernoulli,
    Dirichlet as Dirichlet,
    Kumaraswamy as Kumaraswamy,
    LogisticNormal as LogisticNormal,
)
from stridewise.distributions.relaxed import (
    RelaxedBernoulli as RelaxedBernoulli,
    RelaxedOneHotCategorical as RelaxedOneHotCategorical,
)
from stridewise.distributions.tails import (
    GeneralizedPareto as GeneralizedPareto,
    HalfCauchy as HalfCauchy,
    HalfNormal as HalfNormal,
    LogNormal as LogNormal,
    Pareto as Pareto,
    Weibull as Weibull,
)
from stridewise.distributions.transforms import *
from stridewise.distributions.von_mises import VonMises as VonMises

if not _TYPE_CHECKING:
    # No modules, as in PyTorch: a star import must not hide a program's `utils` or `transforms`.
    __all__ = _namespace.offered(globals())
    __dir__ = __all__.copy  # An import by name does not pass through `_namespace`.
_moved.attach(__name__)
