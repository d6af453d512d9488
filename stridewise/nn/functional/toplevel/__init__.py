"""The functions of `nn` that the top-level namespace has too, with the parameters they have there.

Where `nn.functional` takes a name, such as that of a reduction, these take its number.
"""

import typing

from stridewise._namespace import offered as _offered
from stridewise.nn.functional.toplevel.dropouts import *
from stridewise.nn.functional.toplevel.layers import *
from stridewise.nn.functional.toplevel.losses import *
from stridewise.nn.functional.toplevel.recurrent import *

if not typing.TYPE_CHECKING:
    __all__ = _offered(globals())
