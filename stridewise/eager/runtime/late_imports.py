"""SciPy, which is slow to import, loaded when first needed, and so as not to fight our threads."""

from __future__ import annotations

import functools
import importlib
import os
from types import ModuleType

# After a call, OpenBLAS's workers spin for two to the power of this many cycles. By default that
# is over 10 ms, in which they take the cores that the next kernel wants. This is about our pool's.
SPIN_SETTING, SPIN_EXPONENT = "OPENBLAS_THREAD_TIMEOUT", "18"


@functools.cache
def scipy_module(name: str) -> ModuleType:
    """Any of them may load OpenBLAS, which reads its settings then. The user's own setting wins."""
    is_ours = SPIN_SETTING not in os.environ
    os.environ.setdefault(SPIN_SETTING, SPIN_EXPONENT)
    try:
        return importlib.import_module(f"scipy.{name}")
    finally:
        if is_ours:
            os.environ.pop(SPIN_SETTING, None)
