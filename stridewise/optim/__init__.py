"""Optimizers, and schedules for their learning rates."""

from stridewise.optim import lr_scheduler
from stridewise.optim._lbfgs import LBFGS
from stridewise.optim._rules import SGD, Adadelta, Adagrad, Adam, AdamW, RMSprop
from stridewise.optim.optimizer import Optimizer

__all__ = [
    "Adadelta", "Adagrad", "Adam", "AdamW", "LBFGS", "Optimizer", "RMSprop", "SGD", "lr_scheduler",
]  # fmt: skip
