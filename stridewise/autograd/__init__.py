"""Automatic differentiation."""

from stridewise.autograd import function
from stridewise.autograd import profiler as profiler
from stridewise.autograd.function import Function
from stridewise.autograd.variable import Variable
from stridewise.eager.autograd.engine import backward, grad
from stridewise.eager.autograd.modes import enable_grad, inference_mode, no_grad, set_grad_enabled

__all__ = [
    "Function", "Variable", "backward", "enable_grad", "function", "grad", "inference_mode",
    "no_grad", "set_grad_enabled",
]  # fmt: skip
