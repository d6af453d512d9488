"""Tools that act on a model's parameters and gradients."""

import typing

from stridewise._namespace import offered as _offered
from stridewise.nn.utils import (
    parametrizations as parametrizations,
    parametrize as parametrize,
    prune as prune,
    rnn as rnn,
    stateless as stateless,
)
from stridewise.nn.utils.clip_grad import *
from stridewise.nn.utils.convert_parameters import *
from stridewise.nn.utils.fusion import *
from stridewise.nn.utils.init import *
from stridewise.nn.utils.memory_format import *
from stridewise.nn.utils.spectral_norm import (
    remove_spectral_norm as remove_spectral_norm,
    spectral_norm as spectral_norm,
)
from stridewise.nn.utils.weight_norm import (
    remove_weight_norm as remove_weight_norm,
    weight_norm as weight_norm,
)

if not typing.TYPE_CHECKING:
    __all__ = _offered(globals(), "parametrizations", "parametrize", "rnn", "stateless")
