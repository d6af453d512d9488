"""Functions that are written here in NumPy itself, on abstract arrays, so that they fuse."""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np

from stridewise.capture.arrays.library import callbacks, elements, indexing, joins, reductions
from stridewise.capture.arrays.library.elements import as_array, axes_of, cast, computed_in
from stridewise.capture.arrays.library.table import computes, like, miniature, modelled, translates
from stridewise.capture.arrays.tracing import integers
from stridewise.capture.arrays.tracing.context import NEEDS_THE_SIZE, Unsupported, call
from stridewise.capture.arrays.tracing.scalars import types_of
from stridewise.capture.arrays.tracing.values import Array, integer

MOST_BINS = 1 << 20  # A guess in float32 is then off by one at most.


@computes(np.where)
def _where(model: Any, condition: Any, *choices: Any) -> Array:
    if not choices:
        raise Unsupported(NEEDS_THE_SIZE)
    return elements.select(
        cast(as_array(condition), bool), *[as_array(x, model.dtype) for x in choices]
    )


@computes(np.clip, "clip")
def _clip(
    model: Any, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    x: Any = as_array(a, model.dtype)
    for limit, bounds in ((np.maximum, (a_min, min)), (np.minimum, (a_max, max))):
        for bound in [each for each in bounds if each is not None]:
            x = limit(x, as_array(bound, model.dtype))
    return x


@computes(np.round, np.around, "round")
def _round(model: Any, a: Any, decimals: int = 0) -> Any:
    x = as_array(a)
    if x.dtype.kind != "f":
        raise Unsupported("only floats are rounded")
    scale = 10.0 ** abs(decimals)
    return np.rint(x * scale) / scale if decimals >= 0 else np.rint(x / scale) * scale


@translates("conj", "conjugate")
def _conjugate(x: Array) -> Any:
    return np.conj(x) if x.dtype.kind == "c" else x


@computes(np.angle)
def _angle(model: Any, z: Array) -> Any:
    return np.arctan2(z.imag if z.dtype.kind == "c" else 0, z.real)


@computes(np.sinc)
def _sinc(model: Any, x: Any) -> Any:
    angle = np.pi * as_array(x, model.dtype)
    return np.where(angle == 0, 1, np.sin(angle) / angle)


@computes(np.nan_to_num)
def _nan_to_num(
    model: Any, x: Array, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    if x.dtype.kind != "f":
        raise Unsupported("only floats are made finite")
    most = np.finfo(x.dtype).max
    for found, value in (
        (x != x, nan),
        (x == np.inf, most if posinf is None else posinf),
        (x == -np.inf, -most if neginf is None else neginf),
    ):
        x = elements.select(found, as_array(value, x.dtype), x)
    return x


def _are_close(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Any:
    b = b if types_of(b) == (float,) else as_array(b, np.result_type(miniature(as_array(b)), 1.0))
    return ((abs(a - b) <= atol + rtol * abs(b)) & call(np.isfinite, b)) | (a == b)


computes(np.isclose)(lambda model, *args, **kwargs: _are_close(*args, **kwargs))
computes(np.allclose)(lambda model, *args, **kwargs: np.all(_are_close(*args, **kwargs)))


@translates(np.array_equal, is_pure=True)
def _are_equal(a1: Any, a2: Any) -> Any:
    a, b = as_array(a1), as_array(a2)
    if a.ndim != b.ndim:
        return False
    for first, second in zip(a.shape, b.shape):
        integers.require_equal(first, second, "arrays of two shapes are compared")
    return call(bool, np.all(a == b))


@translates("sort")
def _sort_in_place(a: Array, *args: Any, **options: Any) -> None:
    if options.get("axis", args[0] if args else -1) is None:
        raise Unsupported("NumPy raises TypeError")
    elements.assign(a, np.sort(a, *args, **options))


translates("argsort")(np.argsort)


@translates(np.diff, is_pure=True)
def _diff(a: Array, n: int = 1, axis: Any = -1) -> Any:
    before = (slice(None),) * elements.axis_of(axis, a.ndim)
    if n < 1:
        raise Unsupported("no difference is taken")
    for _ in range(n):
        a = (np.not_equal if a.dtype == bool else np.subtract)(
            a[(*before, slice(1, None))], a[(*before, slice(-1))]
        )
    return a


def _squared_magnitude(x: Array) -> Any:
    return x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x


def _variance(root: bool, a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    model, x = modelled(np.var, a, axis, keepdims=keepdims), as_array(a)
    x, dims = cast(x, computed_in(np.result_type(x.dtype, model.dtype))), axes_of(axis, x.ndim)
    freedom = call(max, reductions.count_along(x, dims) - ddof, 0)
    squares = _squared_magnitude(x - np.mean(x, axis, keepdims=True))
    variance = np.sum(squares, axis, keepdims=keepdims) / freedom
    return like(model, np.sqrt(variance) if root else variance)


translates(np.var, "var", is_pure=True)(functools.partial(_variance, False))
translates(np.std, "std", is_pure=True)(functools.partial(_variance, True))


@computes(np.average)
def _average(model: Any, a: Array, axis: Any = None, weights: Any = None) -> Any:
    if weights is None:
        return np.mean(a, axis)
    w = cast(as_array(weights), model.dtype)
    if w.ndim != a.ndim:
        w = elements.reshaped(w, (*w.shape, *[1] * (a.ndim - 1 - elements.axis_of(axis, a.ndim))))
    total = np.sum(elements.stretched(w, a.shape), axis)
    elements.check(total != 0)
    return np.sum(a * w, axis) / total


@translates(np.linalg.norm, is_pure=True)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = as_array(x)
    is_of_vectors = len(axes_of(axis, x.ndim)) == 1
    if not (ord is None or (ord in (1, 2, np.inf) if is_of_vectors else ord == "fro")):
        return callbacks.called(np.linalg.norm, x, ord, axis, keepdims)
    model = modelled(np.linalg.norm, x, ord, axis, keepdims)
    x = cast(x, np.result_type(x.dtype, model.dtype))
    if ord in (1, np.inf):
        return like(model, (np.sum if ord == 1 else np.max)(abs(x), axis, keepdims=keepdims))
    return like(model, np.sqrt(np.sum(_squared_magnitude(x), axis, keepdims=keepdims)))


@translates(np.linalg.matrix_power, is_pure=True)
def _matrix_power(a: Array, n: Any) -> Any:
    return callbacks.called(np.linalg.matrix_power, a, n)


@translates(np.cov, is_pure=True)
def _covariance(
    m: Array, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None
) -> Any:
    def rows(x: Array) -> Array:
        if x.ndim not in (1, 2) or 1 in x.shape:
            raise Unsupported("`cov` has no translation for this shape")
        return elements.reshaped(x, (1, *x.shape)) if x.ndim == 1 else x if rowvar else x.T

    arrays = [rows(as_array(each)) for each in (m, y) if each is not None]
    dtype = np.result_type(*[each.dtype for each in arrays], np.float64)
    x = joins.joined(arrays, 0, dtype) if y is not None else cast(arrays[0], dtype)
    freedom = x.shape[1] - integers.index_of(int(not bias) if ddof is None else ddof)
    integers.require(freedom - 1, "there are no degrees of freedom")
    x = x - np.mean(x, 1, keepdims=True)
    result = (x @ x.T.conj()) * (1 / as_array(integer(freedom)))
    return elements.copy_of(elements.reshaped(result, ()), dtype) if x.shape[0] == 1 else result


@translates(np.corrcoef, is_pure=True)
def _correlation(x: Array, y: Any = None, rowvar: bool = True) -> Any:
    c = _covariance(x, y, rowvar)
    if not c.shape or c.dtype.kind == "c":
        raise Unsupported("`corrcoef` has no translation for these operands")
    deviations = np.sqrt(np.diagonal(c))
    return np.clip(c / deviations[:, None] / deviations[None, :], -1, 1)


def _counts(bins: Array, weights: Any, size: Any, dtype: Any) -> Any:
    """The caller knows that each bin exists."""
    counts = call(np.zeros, size, dtype)
    indexing.scatter("scatter", indexing.Lookup(counts, [bins], 0), as_array(weights, dtype), True)
    return counts


@translates(np.bincount, is_pure=True)
def _bincount(x: Array, weights: Any = None, minlength: Any = 0) -> Any:
    """Most who give a least length know that nothing lies beyond it."""
    if minlength is None or (isinstance(minlength, int) and not minlength):
        raise Unsupported(NEEDS_THE_SIZE)
    model = modelled(np.bincount, x, weights)
    x = cast(x, np.int64)
    elements.check((x >= 0) & (x < minlength))
    if weights is not None:
        integers.require_equal(x.shape[0], weights.shape[0], "the weights do not match")
    return _counts(x, 1 if weights is None else weights, minlength, model.dtype)


@translates(np.histogram, is_pure=True)
def _histogram(a: Array, bins: Any = 10, range: Any = None, *, weights: Any = None) -> Any:
    """A guess at each bin is put right by its edges, so that rounding moves nothing."""
    count = integers.index_of(bins)
    for bound in (count - 1, MOST_BINS - count):
        integers.require(bound, "a histogram has no bins, or too many")
    model, _ = modelled(np.histogram, a, 2, range and (0, 2), weights=weights)
    if a.dtype.kind not in "fiu" or a.dtype == np.float16 or model.dtype.kind not in "fi":
        raise Unsupported("`histogram` has no translation for these dtypes")
    first, last = range or (a.min(), a.max())
    elements.check(call(np.isfinite, first) & call(np.isfinite, last) & call(np.less, first, last))
    dtype = np.result_type(*map(miniature, (first, last, a)))
    dtype = dtype if dtype.kind == "f" else np.dtype(float)
    edges = call(np.linspace, first, last, integer(count + 1), dtype=dtype)
    elements.check(edges[:-1] < edges[1:])
    x, wide = elements.flat(a), modelled(np.linspace, first, last, 2).dtype
    is_inside, x = (x >= first) & (x <= last), cast(x, dtype)
    start, final = as_array(first, wide), integer(count - 1)
    step = (as_array(last, wide) - start) / bins

    def edge(number: Any) -> Array:
        """As `linspace` has it. That is quicker than looking it up."""
        return cast(cast(number, wide) * step + start, dtype)

    scaled: Any = np.where(is_inside, (x - edges[0]) * (bins / (edges[-1] - edges[0])), 0)
    at = np.minimum(np.floor(scaled), final)
    at = at - (x < edge(at)) + ((x >= edge(at + 1)) & (at != final))
    at = cast(as_array(np.where(is_inside, at, 0)), np.int64)
    given = 1 if weights is None else elements.flat(elements.stretched(weights, a.shape))
    summed = np.float64 if model.dtype.kind == "f" else np.int64
    return like(model, _counts(at, np.where(is_inside, given, 0), bins, summed)), edges


def _shifted(x: Array, axis: Any) -> tuple[Any, Any]:
    if x.dtype.kind != "f":
        raise Unsupported("it is given something else than floats")
    largest = np.max(x, axis, keepdims=True)
    elements.check(np.isfinite(largest))
    return x - largest, largest


def _softmax(x: Array, axis: Any = None) -> Any:
    weights = np.exp(_shifted(x, axis)[0])
    return weights / np.sum(weights, axis, keepdims=True)


def _log_softmax(x: Array, axis: Any = None) -> Any:
    shifted = _shifted(x, axis)[0]
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


def _logsumexp(a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    shifted, largest = _shifted(a, axis)
    total = np.log(np.sum(np.exp(shifted), axis, keepdims=keepdims))
    return like(miniature(total), total + elements.reshaped(largest, total.shape))


def add_special_functions() -> None:
    """Those of SciPy that are no ufuncs. It is imported only by a program that uses it."""
    for rule in (_softmax, _log_softmax, _logsumexp):
        if function := getattr(sys.modules.get("scipy.special"), rule.__name__[1:], None):
            translates(function)(rule)
