"""The layers. Programs import from these files, so most have the names that PyTorch uses."""

import typing

from stridewise._namespace import offered as _offered
from stridewise.nn.modules.activation import *
from stridewise.nn.modules.adaptive import *
from stridewise.nn.modules.batchnorm import *
from stridewise.nn.modules.container import *
from stridewise.nn.modules.conv import *
from stridewise.nn.modules.distance import *
from stridewise.nn.modules.dropout import *
from stridewise.nn.modules.instancenorm import *
from stridewise.nn.modules.linear import *
from stridewise.nn.modules.loss import *
from stridewise.nn.modules.module import Module as Module
from stridewise.nn.modules.normalization import *
from stridewise.nn.modules.padding import *
from stridewise.nn.modules.pooling import *
from stridewise.nn.modules.reshaping import *
from stridewise.nn.modules.rnn import *
from stridewise.nn.modules.sparse import *
from stridewise.nn.modules.transformer import *
from stridewise.nn.modules.upsampling import *

if not typing.TYPE_CHECKING:
    __all__ = _offered(globals())
