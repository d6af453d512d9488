"""What `import torch` finds in the children of a process in which Stridewise stands in for it."""

import sys

try:
    import stridewise
except ModuleNotFoundError as error:
    error.add_note("The parent process has made Stridewise stand in for torch, through PYTHONPATH.")
    raise

del sys.modules[__name__]  # An import returns whatever has its name afterwards.
stridewise.install_as_torch()
