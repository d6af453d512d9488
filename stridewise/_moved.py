"""Modules that stored pickles or programs name, and where they are now.

A pickle names a class or a function by its module's path. `tests/compatibility` says which paths
are missing here after a move. Never take one out.
"""

from __future__ import annotations

import functools
import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# These went into a folder, from the package that holds it.
_INTO_FOLDERS = {
    "capture.explain": "stats",
    "eager.ops.creation": "factories ranges random distributions interchange legacy",
    "eager.ops.aliasing": "views reshaping splits metadata complex_numbers subclasses",
    "eager.ops.copying": "copies joins rearranging diagonals view_copies",
    "eager.ops.index": "indexing gathers scatters masks searching",
    "eager.ops.pointwise": "arithmetic bits comparison logic floats mathematics special_functions",
    "eager.ops.reduction": "reductions extremes moments norms softmax scans calculus",
    "eager.ops.sorting": "ordering quantiles histograms",
    "eager.ops.algebra": "products contractions solving factorizations spectra matrix_functions "
    "fourier matrices",
    "eager.ops.python": "values printing placement settings",
    "eager.ops.shared": "promotion",
    "eager.core": "devices dtypes layout spec tensor",
    "eager.runtime": "generator threads",
    "eager.capturing": "source",
    "nn.modules.base": "hooks layer members state",
    "nn.functional.losses": "classification sequences",
}
# PyTorch has a module for each distribution. Here a family shares one.
_FAMILIES = {
    "categorical": "multinomial one_hot_categorical",
    "composite": "independent mixture_same_family transformed_distribution",
    "counts": "bernoulli binomial geometric negative_binomial poisson",
    "distribution": "exp_family",
    "gamma": "chi2 exponential fishersnedecor inverse_gamma",
    "location_scale": "cauchy gumbel laplace normal studentT uniform",
    "matrices": "lkj_cholesky wishart",
    "multivariate_normal": "lowrank_multivariate_normal",
    "proportions": "beta continuous_bernoulli dirichlet kumaraswamy logistic_normal",
    "relaxed": "relaxed_bernoulli relaxed_categorical",
    "tails": "generalized_pareto half_cauchy half_normal log_normal pareto weibull",
}
MOVED = (
    {  # From the old path to the new one.
        f"stridewise.{folder.rpartition('.')[0]}.{name}": f"stridewise.{folder}.{name}"
        for folder, names in _INTO_FOLDERS.items()
        for name in names.split()
    }
    | {
        f"stridewise.distributions.{name}": f"stridewise.distributions.{family}"
        for family, names in _FAMILIES.items()
        for name in names.split()
    }
    | {
        "stridewise.nn.functional.losses": "stridewise.nn.functional.losses.regression",
        "stridewise.nn.modules.attention": "stridewise.nn.modules.activation",
        "stridewise.nn.modules.syncbatchnorm": "stridewise.nn.modules.batchnorm",
    }
)


class _Importer:
    """Python asks it last, so only about modules that have no file."""

    def find_spec(self: Any, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def create_module(self, spec: ModuleSpec) -> None:
        """A blank module will do."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


def install() -> None:
    """Call it when the package is loaded."""
    sys.meta_path.append(_Importer())
    for old, new in MOVED.items():
        if hasattr(sys.modules.get(old), "__path__"):  # A folder has taken the name.
            vars(sys.modules[old])["__getattr__"] = functools.partial(getattr, sys.modules[new])
    attach("stridewise.nn")


def attach(package: str) -> None:
    """Import the old paths inside a package, because programs reach them as attributes too."""
    for old in MOVED:
        if old.startswith(f"{package}."):
            importlib.import_module(old)
