"""Discrete Fourier transforms."""

import typing

from stridewise._namespace import offered as _offered
from stridewise.eager.ops.algebra.fourier import *

if not typing.TYPE_CHECKING:
    __all__ = _offered(globals())
