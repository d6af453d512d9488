"""Tools that act on a model's parameters and gradients."""

import typing

from stridewise._namespace import offered as _offered
from stridewise.nn.utils import rnn as rnn
from stridewise.nn.utils.clip_grad import *
from stridewise.nn.utils.convert_parameters import *
from stridewise.nn.utils.reparametrize import *

if not typing.TYPE_CHECKING:
    __all__ = _offered(globals(), "rnn")
