"""Automatic differentiation."""

from typing import Any

from stridewise.autograd import forward_ad, function, functional, grad_mode, graph, profiler
from stridewise.autograd.function import Function
from stridewise.autograd.grad_mode import is_multithreading_enabled, set_multithreading_enabled
from stridewise.autograd.gradcheck import gradcheck, gradgradcheck
from stridewise.autograd.variable import Variable
from stridewise.eager import upcalls
from stridewise.eager.autograd.anomaly import detect_anomaly, set_detect_anomaly
from stridewise.eager.autograd.engine import backward, grad
from stridewise.eager.autograd.modes import enable_grad, inference_mode, no_grad, set_grad_enabled
from stridewise.eager.capturing.trust import trusted_transform

__all__ = [
    "Function", "Variable", "backward", "detect_anomaly", "enable_grad", "forward_ad", "function",
    "functional", "grad", "grad_mode", "gradcheck", "gradgradcheck", "graph", "inference_mode",
    "is_multithreading_enabled", "no_grad", "profiler", "set_detect_anomaly", "set_grad_enabled",
    "set_multithreading_enabled",
]  # fmt: skip


@trusted_transform
def _vmap(pull_back: Any) -> Any:
    from stridewise.func._vmap import vmap  # Most programs need not load `func`.

    return vmap(pull_back)


upcalls.vmap = _vmap
