"""Layers, losses and the `Module` that models are built from."""

from stridewise.nn import init, modules, parameter
from stridewise.nn.modules import *
from stridewise.nn.parameter import Buffer, Parameter

__all__ = ["init", "modules", "parameter", "Buffer", "Parameter"]
__all__ += modules.__all__
