"""Optimizers, and schedules for their learning rates."""

import sys

from stridewise.optim import (
    _adam_variants,
    _lbfgs,
    _matrix_rules,
    _rules,
    _sparse_adam,
    lr_scheduler,
    swa_utils,
)
from stridewise.optim._adam_variants import Adamax, NAdam, RAdam
from stridewise.optim._lbfgs import LBFGS
from stridewise.optim._matrix_rules import Adafactor, Muon
from stridewise.optim._rules import ASGD, SGD, Adadelta, Adagrad, Adam, AdamW, RMSprop, Rprop
from stridewise.optim._sparse_adam import SparseAdam
from stridewise.optim.optimizer import Optimizer

__all__ = [
    "ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "LBFGS", "Muon", "NAdam",
    "Optimizer", "RAdam", "RMSprop", "Rprop", "SGD", "SparseAdam", "lr_scheduler", "swa_utils",
]  # fmt: skip

# PyTorch has a module for each optimizer, and programs write `from torch.optim.adamw import AdamW`.
for _module, _names in (
    (_rules, "adadelta adagrad adam adamw asgd rmsprop rprop sgd"),
    (_adam_variants, "adamax nadam radam"),
    (_matrix_rules, "_adafactor _muon"),
    (_lbfgs, "lbfgs"),
    (_sparse_adam, "sparse_adam"),
):
    for _name in _names.split():
        sys.modules[f"{__name__}.{_name}"] = globals()[_name] = _module
