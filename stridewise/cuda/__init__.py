"""NVIDIA GPUs, through CuPy. Only asking whether there is one, or using one, imports CuPy."""

import typing

from stridewise._namespace import offered as _offered
from stridewise.cuda import amp as amp
from stridewise.cuda._devices import *
from stridewise.cuda._memory import *
from stridewise.cuda._random import *
from stridewise.cuda._streams import *
from stridewise.eager.cuda.memory import OutOfMemoryError as OutOfMemoryError

if not typing.TYPE_CHECKING:
    __all__ = _offered(globals(), "amp")
