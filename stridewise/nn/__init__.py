"""Layers, losses and the `Module` that models are built from."""

from stridewise.nn import functional, init, modules, parameter
from stridewise.nn.modules import *
from stridewise.nn.parameter import Buffer, Parameter

__all__ = ["functional", "init", "modules", "parameter", "Buffer", "Parameter"]
__all__ += modules.__all__
