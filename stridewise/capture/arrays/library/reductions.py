"""Reductions and scans."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.capture.arrays.library import callbacks, elements, ufuncs
from stridewise.capture.arrays.library.elements import as_array, axes_of, axis_of, computed_in
from stridewise.capture.arrays.library.table import computes, like, modelled
from stridewise.capture.arrays.tracing import integers
from stridewise.capture.arrays.tracing.context import Unsupported, block
from stridewise.capture.arrays.tracing.values import Array, integer
from stridewise.ir import symbolic

# The reduction and the scan of each ufunc.
COMBINING: dict[Any, tuple[str, str]] = {
    np.add: ("sum", "cumsum"),
    np.multiply: ("prod", "cumprod"),
    **dict.fromkeys((np.maximum, np.logical_or), ("amax", "cummax")),
    **dict.fromkeys((np.minimum, np.logical_and), ("amin", "cummin")),
}


def reduced(op: str, x: Array, dims: Sequence[int], keepdims: Any = False) -> Array:
    """In its own dtype, or for halves in float32."""
    if x.dtype.kind == "c" and op != "sum":
        raise Unsupported(f"there is no generated code for `{op}` of complex numbers")
    nodes = elements.planes_as(x, computed_in(x.dtype))
    total = elements.from_parts([block().graph.reduce(op, node, sorted(dims)) for node in nodes])
    kept = tuple([size for dim, size in enumerate(x.shape) if dim not in dims])
    return total if keepdims else elements.reshaped(total, kept)


def count_along(x: Array, dims: Sequence[int]) -> Any:
    return integer(symbolic.product([x.shape[dim] for dim in dims]))


def _require_elements(x: Array, dims: Sequence[int]) -> None:
    for dim in dims:
        integers.require(x.shape[dim] - 1, "an empty array has no extreme")


def _total(
    ufunc: np.ufunc,
    model: Any,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: Any = False,
) -> Array:
    x = as_array(a)
    dims = axes_of(axis, x.ndim)
    if ufunc in (np.maximum, np.minimum):
        _require_elements(x, dims)
    return reduced(COMBINING[ufunc][0], elements.cast(x, model.dtype), dims, keepdims)


def _without_dtype(
    ufunc: np.ufunc, model: Any, a: Any, axis: Any = None, *, keepdims: Any = False
) -> Array:
    return _total(ufunc, model, a, axis, keepdims=keepdims)


computes(np.sum, "sum")(functools.partial(_total, np.add))
computes(np.prod, "prod")(functools.partial(_total, np.multiply))
computes(np.max, np.amax, "max")(functools.partial(_without_dtype, np.maximum))
computes(np.min, np.amin, "min")(functools.partial(_without_dtype, np.minimum))
computes(np.any, "any")(functools.partial(_without_dtype, np.logical_or))
computes(np.all, "all")(functools.partial(_without_dtype, np.logical_and))


def _scan(ufunc: np.ufunc, model: Any, a: Any, axis: Any = None, dtype: Any = None) -> Array:
    x = elements.cast(as_array(a), model.dtype)
    x, dim = (elements.flat(x), 0) if axis is None else (x, axis_of(axis, x.ndim))
    if x.dtype == np.float16 or (x.dtype.kind == "c" and ufunc is not np.add):
        return callbacks.call_back(ufunc.accumulate, [x, dim], {}, [(x.shape, x.dtype, None)])[0]
    op = COMBINING[ufunc][1] if x.shape[dim] != 1 else "convert"
    attrs = {"dim": dim} if x.shape[dim] != 1 else {}
    return elements.from_parts(
        [block().graph.like(y, op, [y], **attrs) for y in elements.planes(x)]
    )


computes(np.cumsum, "cumsum")(functools.partial(_scan, np.add))
computes(np.cumprod, "cumprod")(functools.partial(_scan, np.multiply))


def _method(name: str, rule: Any, ufunc: np.ufunc, a: Any, axis: Any = 0, **options: Any) -> Any:
    method = getattr(ufunc, name)
    if ufunc not in COMBINING:
        return callbacks.called(method, a, axis, **options)
    model = modelled(method, a, axis, **options)
    return like(model, rule(ufunc, model, a, axis, **options))


ufuncs.METHODS["reduce"] = functools.partial(_method, "reduce", _total)
ufuncs.METHODS["accumulate"] = functools.partial(_method, "accumulate", _scan)


@computes(np.mean, "mean")
def mean(model: Any, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Any:
    if model.dtype.kind not in "fc":
        raise Unsupported("a mean is taken in integers")
    x = elements.cast(as_array(a), computed_in(model.dtype))
    dims = axes_of(axis, x.ndim)
    return reduced("sum", x, dims, keepdims) / count_along(x, dims)


def _first_extreme(
    op: str, model: Any, a: Any, axis: Any = None, *, keepdims: Any = False
) -> Array:
    """NaN is the most extreme."""
    whole = as_array(a)
    x, dim = (elements.flat(whole), 0) if axis is None else (whole, axis_of(axis, whole.ndim))
    _require_elements(x, [dim])
    is_extreme = (x == reduced(op, x, [dim], keepdims=True)) | (x != x)
    candidates = elements.select(
        is_extreme, elements.positions(x.shape, dim), elements.iota((), x.shape[dim])
    )
    first = reduced("amin", candidates, [dim], keepdims)
    return elements.reshaped(first, model.shape) if axis is None else first


computes(np.argmax, "argmax")(functools.partial(_first_extreme, "amax"))
computes(np.argmin, "argmin")(functools.partial(_first_extreme, "amin"))


@computes(np.count_nonzero)
def _count_nonzero(model: Any, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.sum(elements.cast(as_array(a), bool), axis, keepdims=keepdims)


@computes(np.ptp)
def _range(model: Any, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


@computes(np.trace, "trace")
def _trace(model: Any, a: Array, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Any:
    return np.sum(np.diagonal(a, offset, axis1, axis2), -1)
