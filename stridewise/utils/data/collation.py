"""Turning a list of samples into one batch with the same structure."""

from __future__ import annotations

import copy
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from stridewise.eager import functions
from stridewise.eager.core import dtypes
from stridewise.eager.core.tensor import Tensor


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack tensors, arrays and numbers, wherever they are in dicts, tuples and lists."""
    first = batch[0]
    if isinstance(first, Tensor):
        return functions.stack(batch)
    if isinstance(first, (str, bytes)):
        return batch
    if isinstance(first, np.ndarray):
        if len(shapes := {np.shape(sample) for sample in batch}) > 1:
            raise RuntimeError(f"stack expects each array to be equal size, but got {shapes}")
        return functions.tensor(np.stack(batch))
    if isinstance(first, np.generic):
        return functions.tensor(np.array(batch))
    if isinstance(first, (int, float)):
        return functions.tensor(batch, dtype=dtypes.float64 if isinstance(first, float) else None)
    if isinstance(first, Mapping):
        return _like(first, {key: default_collate([each[key] for each in batch]) for key in first})
    if isinstance(first, Sequence):
        if len(set(map(len, batch))) > 1:
            raise RuntimeError("each element in list of batch should be of equal size")
        return _like(first, [default_collate(column) for column in zip(*batch)])
    raise TypeError(
        "default_collate: batch must contain tensors, numpy arrays, numbers, dicts or lists; "
        f"found {type(first)}"
    )


def default_convert(data: Any) -> Any:
    """Turn the NumPy values in one sample into tensors."""
    if isinstance(data, (np.ndarray, np.generic)) and data.dtype.kind not in "SUO":
        return functions.as_tensor(data)
    if isinstance(data, Mapping):
        return _like(data, {key: default_convert(value) for key, value in data.items()})
    if isinstance(data, Sequence) and not isinstance(data, (str, bytes)):
        return _like(data, list(map(default_convert, data)))
    return data


def _like(model: Any, contents: Any) -> Any:
    """A dict or a list as the model's type, where that is possible. Plain tuples become lists."""
    if isinstance(model, tuple):
        return type(model)(*contents) if hasattr(model, "_fields") else contents
    try:
        if not isinstance(model, MutableMapping):
            return type(model)(contents)
        clone = copy.copy(model)  # Keeps what a subclass holds besides its items.
        clone.update(contents)
    except TypeError:
        return contents
    return clone
