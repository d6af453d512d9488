"""The operations that neural networks are made of, as functions without state."""

import typing

from stridewise._namespace import offered as _offered
from stridewise.nn.functional.activations import *
from stridewise.nn.functional.adaptive import *
from stridewise.nn.functional.attention import *
from stridewise.nn.functional.convolution import *
from stridewise.nn.functional.distances import *
from stridewise.nn.functional.dropouts import *
from stridewise.nn.functional.embeddings import *
from stridewise.nn.functional.grids import *
from stridewise.nn.functional.grouped import *
from stridewise.nn.functional.interpolation import *
from stridewise.nn.functional.losses.classification import *
from stridewise.nn.functional.losses.regression import *
from stridewise.nn.functional.losses.sequences import *
from stridewise.nn.functional.multihead import *
from stridewise.nn.functional.normalization import *
from stridewise.nn.functional.padding import *
from stridewise.nn.functional.patches import *
from stridewise.nn.functional.pooling import *
from stridewise.nn.functional.products import *
from stridewise.overrides import (  # Copies of PyTorch's functions import them from here.
    handle_torch_function as handle_torch_function,
    has_torch_function as has_torch_function,
    has_torch_function_unary as has_torch_function_unary,
    has_torch_function_variadic as has_torch_function_variadic,
)

if not typing.TYPE_CHECKING:
    __all__ = _offered(globals())
