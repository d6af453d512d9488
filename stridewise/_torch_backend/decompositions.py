"""What PyTorch should rewrite before it hands a graph over: only operators that we lack."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from stridewise._torch_backend.operators import counterpart

aten = torch.ops.aten

# Core operators that PyTorch can take further.
BEYOND_CORE = (
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten.elu,
    aten.grid_sampler_2d,
    aten.native_group_norm,
)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = {**core_aten_decompositions(), **get_decompositions(BEYOND_CORE)}
    lacking = {key: each for key, each in table.items() if counterpart(key) is None}
    return lacking | {aten.native_dropout.default: _dropout}


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    """The mask is eager mode's. It depends on no value, so drawing it does not end a region."""
    if train is False or p == 1:
        return NotImplemented
    order = x.dim_order()  # Eager mode draws in the order of memory.
    blank = torch.empty([x.size(dim) for dim in order], dtype=torch.bool, device=x.device)
    kept = aten.bernoulli.p(blank, 1 - p).permute([order.index(dim) for dim in range(x.ndim)])
    return x * kept * (1 / (1 - p)), kept
