"""Layers, losses and the `Module` that models are built from."""

import typing

from stridewise.nn import (
    attention as attention,
    common_types as common_types,
    functional as functional,
    init as init,
    modules as modules,
    parallel as parallel,
    parameter as parameter,
    utils as utils,
)
from stridewise.nn.modules import *
from stridewise.nn.parallel import DataParallel as DataParallel
from stridewise.nn.parameter import (
    Buffer as Buffer,
    Parameter as Parameter,
    UninitializedBuffer as UninitializedBuffer,
    UninitializedParameter as UninitializedParameter,
)

if not typing.TYPE_CHECKING:  # Type checkers cannot compute a list, and go by the imports.
    __all__ = [
        "attention", "functional", "init", "modules", "parallel", "parameter", "utils",
        "Buffer", "DataParallel", "Parameter", "UninitializedBuffer", "UninitializedParameter",
        *modules.__all__,
    ]  # fmt: skip
