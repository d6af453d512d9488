"""The operators: one family to a module, and one group of families to a folder.

Importing a module declares what is in it. Start with `pointwise.arithmetic` for primitives and
`reduction.calculus` for composites.
"""

import importlib
import pkgutil

import stridewise.eager.autograd.formulas
import stridewise.eager.autograd.surface  # noqa: F401

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
