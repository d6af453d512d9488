"""What runs each primitive on a GPU. In order of preference:

1. a kernel of this file, where CuPy lacks something or differs from NumPy;
2. the primitive's own kernel, with CuPy as its `xp`, if it is listed as portable;
3. its decomposition into simpler operations;
4. its own kernel on the host, between two copies.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stridewise.eager.core import dtypes
from stridewise.eager.core.dtypes import DType, Kind, cast_number
from stridewise.eager.core.elementwise import Elementwise
from stridewise.eager.core.primitive import Primitive, map_results
from stridewise.eager.core.spec import OperandSpec, Spec
from stridewise.eager.cuda import blas, handwritten, interchange
from stridewise.eager.custom.kernels import below_dispatch
from stridewise.eager.ops.reduction.reductions import without_halves
from stridewise.eager.ops.sorting.ordering import or_first_nan
from stridewise.eager.runtime.memory import Array, is_on_gpu

Kernel = Callable[..., Any]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


PORTABLE = _names("""
    eq ne lt le gt ge maximum minimum clamp_min clamp_max add sub mul div neg reciprocal abs conj
    exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh
    sqrt rsqrt sigmoid relu atan2 hypot floor ceil trunc isnan isinf isfinite signbit copysign
    nextafter tanh_gelu silu bitwise_and bitwise_or bitwise_xor bitwise_not
    iota flip complex nonzero amax amin argmax argmin softmax log_softmax variance_around rescale
    pick_class cross_entropy cross_entropy_gradient windows overlap_add resample fft rfft irfft
    convolution convolution_input_gradient convolution_weight_gradient
    attention attention_gradients searchsorted recurrence true_positions
""")
# With complex operands, only these stay on the GPU.
COMPLEX = _names("""
    copy write full cat flip index where eq ne add sub mul div neg abs conj exp sum matmul fft irfft
""")
# cuBLAS has no integers, so CuPy would multiply them as floats.
FLOATS_ONLY = _names("matmul convolution convolution_input_gradient convolution_weight_gradient")
# An operand without elements is the host's business, except where the others may be large.
TAKES_EMPTY = _names("cat index_put index_reduce")

COMBINERS = {"prod": "mul", "amax": "maximum", "amin": "minimum"}


def gpu_form(primitive: Primitive, specs: Sequence[OperandSpec]) -> Primitive | None:
    """The primitive with a kernel that takes CuPy's arrays; None if it must run on the host."""
    tensors, name = [spec for spec in specs if isinstance(spec, Spec)], primitive.name
    kinds = {spec.dtype.kind for spec in tensors}
    if (Kind.COMPLEX in kinds or complex in specs) and name not in COMPLEX:
        return None
    if name in FLOATS_ONLY and min(kinds) < Kind.FLOAT:
        return None
    if name not in TAKES_EMPTY and not all(spec.numel for spec in tensors):
        return None
    return _with_gpu_kernel(primitive)


def in_place_form(primitive: Primitive, specs: Sequence[OperandSpec], own: Kernel) -> Kernel | None:
    """The counterpart of a kernel that leaves its result in its first operand, if there is one."""
    if primitive.name == "write":
        return write
    if gpu_form(primitive, specs) is None:
        return None
    return own if primitive.name in PORTABLE else UPDATES.get(primitive.name)


@functools.cache
def _with_gpu_kernel(primitive: Primitive) -> Primitive | None:
    if primitive.name in PORTABLE:
        return primitive
    twin = copy.copy(primitive)  # It prepares operands as the original does.
    if primitive.name in UPDATES:
        twin.update = UPDATES[primitive.name]
        twin.kernel = twin._update_a_copy
    elif primitive.name in KERNELS:
        twin.kernel = KERNELS[primitive.name]
    elif primitive.decomposition is not None:
        twin.kernel = functools.partial(_decomposed, primitive)
    else:
        return None
    return twin


def _decomposed(primitive: Primitive, xp: Any, *operands: Any, **attrs: Any) -> Any:
    assert primitive.decomposition is not None
    arrays = [each if is_on_gpu(each) else _as_array(xp, each) for each in operands]
    if isinstance(primitive, Elementwise):
        shape = np.broadcast_shapes(*[each.shape for each in arrays])
        arrays = [xp.broadcast_to(each, shape) for each in arrays]
    with below_dispatch():
        results = primitive.decomposition(*map(interchange.tensor_over, arrays), **attrs)
    return map_results(lambda tensor: tensor._raw_array(), results)


def write(xp: Any, target: Array, source: Any, dtype: DType) -> None:
    """`target[...] = source`, converted as it is on the host."""
    if not is_on_gpu(source):
        _fill(target, cast_number(source, dtype))
        return
    if source.dtype.kind == "c" and dtype.kind is not Kind.COMPLEX:
        source = source != 0 if dtype is dtypes.bool_ else source.real
    if source.dtype != target.dtype:
        source = without_halves(source)
        if source.dtype.kind == "f" and dtype.kind is Kind.INTEGER and dtype.itemsize < 4:
            source = source.astype("int32")  # CuPy would saturate.
    if target.size:
        xp.copyto(target, source, casting="unsafe")


def _fill(array: Array, value: Any) -> None:
    """By its bits, where an integer is wide enough: `fill` may take -0.0 for 0.0."""
    bits = f"u{value.itemsize}" if value.itemsize <= 8 else value.dtype
    array.view(bits).fill(value.view(bits))


def _as_array(xp: Any, number: Any) -> Array:
    value: Any = np.asarray(number)
    array = xp.empty((), value.dtype)
    _fill(array, value[()])
    return array


def _empty(xp: Any, like: Spec) -> Array:
    memory = xp.cuda.alloc(like.span * like.dtype.itemsize)
    return xp.ndarray(like.shape, like.dtype.numpy, memory, like.byte_strides)


def _copy(xp: Any, source: Any, *, like: Spec) -> Array:
    result = _empty(xp, like)
    write(xp, result, source, like.dtype)
    return result


def _random_bits(xp: Any, seed: int, start: int, *, like: Spec) -> Array:
    positions = xp.arange(like.numel, dtype="int64") + np.int64(start)
    return handwritten.elementwise(xp, "philox", np.int64(seed), positions).reshape(like.shape)


def _from_prelude(op: str) -> Kernel:
    return lambda xp, *operands: handwritten.elementwise(xp, op, *operands)


def _reduction(name: str, dtype: str | None = None) -> Kernel:
    """A GPU adds up in a tree, so it needs none of the host's blocking."""

    def kernel(xp: Any, x: Array, *, dims: tuple[int, ...], keepdim: bool) -> Array:
        x = without_halves(x)
        return getattr(x, name)(dims, dtype or x.dtype, keepdims=keepdim)

    return kernel


def _index_put(
    xp: Any, x: Array, values: Array, *indices: Array, accumulate: bool, bounds: object
) -> None:
    if values.size and accumulate:
        handwritten.combine_at(xp, "add", x, values, indices)
    elif values.size:
        x[indices] = values.copy() if values.data.mem is x.data.mem else values


def _index_reduce(
    xp: Any, x: Array, values: Array, *indices: Array, reduce: str, bounds: object
) -> None:
    handwritten.combine_at(xp, COMBINERS[reduce], x, values, indices)


def _widened(x: Array) -> Array:
    """Rounding errors pile up along a scan, so single precision runs in double."""
    return x.astype("float64") if x.dtype == "float32" else without_halves(x)


def _scan(name: str) -> Kernel:
    def kernel(xp: Any, x: Array, *, dim: int) -> Array:
        terms = _widened(x)
        return getattr(xp, name)(terms, dim, terms.dtype)

    return kernel


def _record_positions(op: str) -> Kernel:
    def kernel(xp: Any, x: Array, *, dim: int) -> Array:
        x = without_halves(x)
        is_record = (x == handwritten.accumulate(xp, op, x, dim)) | (x != x)
        positions = xp.arange(x.shape[dim]).reshape(-1, *[1] * (x.ndim - 1 - dim))
        return handwritten.accumulate(xp, "maximum", is_record * positions, dim)

    return kernel


def _ranked(
    xp: Any, x: Array, start: int, *, dim: int, count: int, descending: bool, finds_nan: bool
) -> Array:
    """CuPy's sort is stable, and puts NaN last."""
    rows, last = without_halves(x).swapaxes(dim, -1), x.shape[dim] - 1
    order = last - rows[..., ::-1].argsort()[..., ::-1] if descending else rows.argsort()
    order = order[..., start : start + count].copy()
    return (or_first_nan(xp, rows, order) if finds_nan else order).swapaxes(dim, -1)


UPDATES: dict[str, Kernel] = {"index_put": _index_put, "index_reduce": _index_reduce}
KERNELS: dict[str, Kernel] = {
    **{
        op: _from_prelude(op)
        for op in _names("""
            floor_divide trunc_divide remainder fmod pow round erf erfc lgamma
            bitwise_left_shift bitwise_right_shift
        """)
    },
    "copy": _copy,
    "full": _copy,
    "random_bits": _random_bits,
    "where": lambda xp, condition, a, b: xp.where(condition, a, b),
    "cat": lambda xp, *parts, dim: xp.concatenate([x for x in parts if x.size], dim),
    "index": lambda xp, x, *indices, bounds: x[indices],
    "sum": _reduction("sum"),
    "integer_sum": _reduction("sum", "int64"),
    "prod": _reduction("prod"),
    "matmul": blas.matmul,
    "wide_matmul": lambda xp, a, b, scale: blas.product(xp, a, b, "float32", scale),
    "cumsum": _scan("cumsum"),
    "cumprod": _scan("cumprod"),
    "logcumsumexp": lambda xp, x, dim: handwritten.accumulate(xp, "logaddexp", _widened(x), dim),
    "cummax": lambda xp, x, dim: handwritten.accumulate(xp, "maximum", without_halves(x), dim),
    "cummin": lambda xp, x, dim: handwritten.accumulate(xp, "minimum", without_halves(x), dim),
    "argcummax": _record_positions("maximum"),
    "argcummin": _record_positions("minimum"),
    "ranked": _ranked,
}
