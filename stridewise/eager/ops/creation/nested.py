"""Reading numbers out of nested Python sequences."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from stridewise.eager.core import dtypes
from stridewise.eager.core.dtypes import NUMBER_KINDS, DType, Kind
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.runtime.memory import Array

MOST_DIMENSIONS = 64  # NumPy's limit. It also stops a list that contains itself.
WIDEST = {Kind.BOOL: np.bool_, Kind.INTEGER: np.int64, Kind.FLOAT: float, Kind.COMPLEX: complex}


def read(data: Any, dtype: DType | None) -> tuple[Array, DType]:
    """The elements as an array that can be cast to the dtype, and that dtype if none is given.

    The work goes level by level, so that plain lists of numbers are read at the speed of C.
    """
    shape = _shape_of_first(data)
    items = [data]
    found: set[DType] = set()
    for dim, size in enumerate(shape):
        kinds = set(map(type, items))
        if kinds == {np.ndarray} and all(item.shape == shape[dim:] for item in items):
            dtype = dtype or _promoted(found | {dtype_of(item) for item in items})
            return numeric(np.stack(items).reshape(shape)), dtype
        if not kinds <= {list, tuple}:
            items = [_as_list(item, dim) for item in items]
        if wrong := set(map(len, items)) - {size}:
            raise ValueError(f"expected sequence of length {size} at dim {dim} (got {min(wrong)})")
        items = list(itertools.chain.from_iterable(items))
    kinds = set(map(type, items))
    found.update(dtypes.default_of(NUMBER_KINDS[kind]) for kind in kinds & NUMBER_KINDS.keys())
    if not kinds <= NUMBER_KINDS.keys():
        items = [_as_number(item, found) for item in items]
    natural = _promoted(found)
    return _converted(items, natural, dtype or natural).reshape(shape), dtype or natural


def dtype_of(array: Array) -> DType:
    return dtypes.from_numpy(array.dtype.newbyteorder("="))


def numeric(array: Array) -> Array:
    """The array, unless it holds strings or objects, which NumPy would try to parse."""
    if array.dtype.kind not in "biufc":
        dtype_of(array)
    return array


def _is_sequence(item: Any) -> bool:
    if isinstance(item, np.ndarray):
        return item.ndim > 0
    if isinstance(item, (Tensor, str, bytes, Mapping)):
        return False
    return hasattr(item, "__len__") and hasattr(item, "__getitem__")


def _shape_of_first(data: Any) -> tuple[int, ...]:
    shape: list[int] = []
    while _is_sequence(data):
        if isinstance(data, np.ndarray):
            return (*shape, *data.shape)
        shape.append(len(data))
        if len(shape) > MOST_DIMENSIONS:
            raise ValueError(f"a tensor has at most {MOST_DIMENSIONS} dimensions")
        data = next(iter(data), None)
    return tuple(shape)


def _as_list(item: Any, dim: int) -> list[Any]:
    if not _is_sequence(item):
        raise TypeError(f"expected a sequence at dim {dim}, but got {type(item).__name__}")
    return list(item)


def _as_number(item: Any, found: set[DType]) -> Any:
    """One element as a Python number. Its dtype is added to `found`."""
    if isinstance(item, Tensor):
        if item._spec.numel != 1:
            raise ValueError("only one element tensors can be converted to scalars; use stack()")
        found.add(item.dtype)
        return item.item()
    if _is_sequence(item):
        raise TypeError(f"expected a number, but got a {type(item).__name__}: the data is ragged")
    if isinstance(item, (str, bytes)):
        raise TypeError(f"a tensor holds numbers, not {type(item).__name__} such as {item[:20]!r}")
    if isinstance(item, (np.generic, np.ndarray)):
        found.add(dtypes.int64 if item.dtype.kind == "u" and item.itemsize > 1 else dtype_of(item))
        return item.item()
    for number, kind in NUMBER_KINDS.items():
        if isinstance(item, number):
            found.add(dtypes.default_of(kind))
            return number(item)
    raise RuntimeError(f"Could not infer dtype of {type(item).__name__}")


def _promoted(found: set[DType]) -> DType:
    return functools.reduce(dtypes.promote_types, found) if found else dtypes.get_default_dtype()


def _converted(numbers: list[Any], natural: DType, dtype: DType) -> Array:
    if natural.is_complex and dtype.kind in (Kind.INTEGER, Kind.FLOAT):
        raise TypeError(f"cannot store complex numbers in a tensor of {dtype.name}")
    widest = np.uint64 if dtype is dtypes.uint64 else WIDEST[dtype.kind]
    try:
        array: Array = np.array(numbers, widest)
    except (OverflowError, ValueError) as error:
        kind = RuntimeError if natural.is_floating_point else ValueError
        raise kind(f"a value cannot be converted to {dtype.name}: overflow ({error})") from None
    if dtype.kind is Kind.INTEGER and dtype is not dtypes.int64 and array.size:
        dtypes.check_fits(int(array.min()), dtype)
        dtypes.check_fits(int(array.max()), dtype)
    return array
