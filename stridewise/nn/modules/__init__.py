"""The layers. Each file has the name that PyTorch gives it, since programs import from them."""

from stridewise.nn.modules.container import *
from stridewise.nn.modules.linear import *
from stridewise.nn.modules.module import Module as Module

__all__ = [name for name in dir() if name[0].isupper()]
