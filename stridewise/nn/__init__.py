"""Layers, losses and the `Module` that models are built from."""

from stridewise.nn import functional, init, modules, parallel, parameter, utils
from stridewise.nn.modules import *
from stridewise.nn.parallel import DataParallel
from stridewise.nn.parameter import Buffer, Parameter

__all__ = [
    "functional", "init", "modules", "parallel", "parameter", "utils",
    "Buffer", "DataParallel", "Parameter",
]  # fmt: skip
__all__ += modules.__all__
