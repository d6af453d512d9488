"""The function form of every declared operator. The stub beside this file lists them."""

import stridewise.eager.ops  # noqa: F401  (Importing an operator declares it.)
from stridewise.eager.core.declare import FUNCTIONS

globals().update(FUNCTIONS)
__all__ = sorted(FUNCTIONS)
