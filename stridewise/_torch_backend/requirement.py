"""Importing this refuses a PyTorch that lacks what the rest of the package imports."""

from __future__ import annotations

import re

OLDEST = (2, 11)
NEED = f"the stridewise back end for torch.compile needs PyTorch {OLDEST[0]}.{OLDEST[1]} or later"

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{NEED} ({error})", name=error.name) from error

if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < OLDEST:
    raise ImportError(f"{NEED}, but this is PyTorch {torch.__version__}")
