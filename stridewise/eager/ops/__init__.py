"""The operators, one family to a module. Importing a module declares what is in it."""

import importlib
import pkgutil

import stridewise.eager.autograd.formulas
import stridewise.eager.autograd.surface  # noqa: F401

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
