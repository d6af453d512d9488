"""The operators, one family to a module. Importing a module declares what is in it.

Start with `arithmetic` for primitives and `calculus` for composites.

    New tensors     factories, ranges, random, distributions, interchange, legacy
    Views           views, reshaping, splits, metadata, complex_numbers, subclasses
    Copies          copies, joins, rearranging, diagonals, view_copies
    Indexing        indexing, gathers, scatters, masks, searching
    Elementwise     arithmetic, bits, comparison, logic, floats, mathematics, special_functions
    Reductions      reductions, extremes, moments, norms, softmax, scans, calculus
    Order           ordering, quantiles, histograms
    Linear algebra  products, contractions, solving, factorizations, spectra, matrix_functions,
                    fourier
    Behind `nn`     activations, entropy, normalization, convolution, attention, windows,
                    resampling
    In Python       values, printing, placement, settings
    Shared parts    validation, promotion, images, matrices
"""

import importlib
import pkgutil

import stridewise.eager.autograd.formulas
import stridewise.eager.autograd.surface  # noqa: F401

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
