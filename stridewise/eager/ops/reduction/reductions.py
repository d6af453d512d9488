"""Sums, products and extremes over dimensions."""

from __future__ import annotations

import builtins
import math

from stridewise.eager.autograd.history import is_tracked
from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import method, operator
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.core.layout import Shape, integers, wrap_dims
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.core.spec import Spec
from stridewise.eager.hints import Any, Dims, DType, Sequence, Tensor
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.shared.promotion import float_dtype_of, upcast
from stridewise.eager.ops.shared.validation import require_inexact, require_real

Axes = tuple[int, ...]
SUM_BLOCK = 128  # How many floats are added one after another before a new block begins.


class Reduction(Primitive):
    """A primitive that combines the elements along `dims`, which keep size 1 if `keepdim`."""

    def __init__(self, name: str, result_dtype: DType | None = None, **parts: Any) -> None:
        def rule(x: Spec, *, dims: Axes, keepdim: bool) -> Spec:
            return x.new(reduced_shape(x.shape, dims, keepdim), result_dtype)

        super().__init__(name, "x", rule=rule, batching="reduction", **parts)

    def over(self, input: Tensor, dim: Dims | None, keepdim: bool) -> Tensor:
        return self(input, dims=reduced_dims(input, dim), keepdim=bool(keepdim))


def reduced_dims(input: Tensor, dim: Dims | None) -> Axes:
    """Interpret a reduction's `dim` argument. None, or an empty list, means every dimension."""
    rank = input._spec.ndim
    dims = () if dim is None else wrap_dims(dim, rank)
    return tuple(sorted(dims) if dims and rank else range(rank))


def reduced_shape(shape: Shape, dims: Axes, keepdim: bool) -> Shape:
    sizes = enumerate(shape)
    return tuple(1 if dim in dims else size for dim, size in sizes if keepdim or dim not in dims)


def count_along(shape: Shape, dims: Sequence[int]) -> int:
    """How many elements go into each result."""
    return math.prod([shape[dim] for dim in dims])


def positions_along(input: Tensor, dim: int) -> Tensor:
    """Each element's position along a dimension, in a shape that broadcasts to the input's."""
    size = input.shape[dim]
    return input._new_arange(size).view(size, *[1] * (input.ndim - 1 - dim))


def restore(reduced: Tensor, source: Spec, dims: Axes) -> Tensor:
    """Broadcast a reduction's result, or its gradient, back over what was reduced."""
    return reduced.reshape(reduced_shape(source.shape, dims, True)).expand(source.shape)


def without_halves(x: Any) -> Any:
    """An array that kernels can compute on: half types become float32."""
    return x.astype("float32") if x.dtype.itemsize == 2 and x.dtype.kind not in "iu" else x


def _innermost_run(x: Any, dims: Axes) -> Axes:
    """Those of `dims` that together cover one contiguous stretch of memory."""
    run, step = [], x.itemsize
    for dim in sorted(dims, key=x.strides.__getitem__):
        if x.shape[dim] == 1 or x.strides[dim] == step:
            run.append(dim)
            step *= x.shape[dim]
    return tuple(run)


def _blocked_sum(x: Any, dim: int) -> Any:
    blocks, before = x.shape[dim] // SUM_BLOCK, (slice(None),) * dim
    if blocks < 2:
        return x.sum(dim, keepdims=True)
    body = x[(*before, slice(blocks * SUM_BLOCK))]
    rest = x[(*before, slice(blocks * SUM_BLOCK, None))].sum(dim, keepdims=True)
    partial = body.reshape(*x.shape[:dim], blocks, SUM_BLOCK, *x.shape[dim + 1 :]).sum(dim + 1)
    return _blocked_sum(partial, dim) + rest


def _sum_kernel(xp: Any, x: Any, *, dims: Axes, keepdim: bool) -> Any:
    """NumPy sums pairwise only through contiguous memory; other dimensions are blocked here."""
    shape, x = x.shape, without_halves(x)
    if x.size <= SUM_BLOCK or x.dtype.char not in "fF":  # Only single precision needs the care.
        return xp.add.reduce(x, dims, x.dtype, keepdims=keepdim)
    run = _innermost_run(x, dims)
    if len(run) == len(dims):
        return xp.add.reduce(x, dims, keepdims=keepdim)
    if count_along(shape, run) >= SUM_BLOCK:
        x = xp.add.reduce(x, run, keepdims=True)
    for dim in sorted(dims, key=x.strides.__getitem__, reverse=True):
        x = _blocked_sum(x, dim) if x.shape[dim] > 1 else x
    return x.reshape(reduced_shape(shape, dims, keepdim))


def _integer_sum_kernel(xp: Any, x: Any, *, dims: Axes, keepdim: bool) -> Any:
    if x.dtype.kind == "b" and len(dims) == x.ndim:
        return xp.full([1] * x.ndim if keepdim else (), xp.count_nonzero(x))
    return xp.add.reduce(x, dims, "int64", keepdims=keepdim)


def _prod_kernel(xp: Any, x: Any, *, dims: Axes, keepdim: bool) -> Any:
    x = without_halves(x)
    return xp.multiply.reduce(x, dims, x.dtype, keepdims=keepdim)


def _prod_derivative(grad: Tensor, x: Tensor, dims: Axes) -> Tensor:
    """The product of all the others, found without dividing by zero."""
    is_zero = x == 0
    zeros = is_zero.sum(dims, keepdim=True)
    nonzero = where(is_zero, 1, x)
    others = PROD(nonzero, dims=dims, keepdim=True) / nonzero
    # With one zero among the others this is that zero, which keeps second derivatives right.
    other_zero = where(is_zero, x, 0).sum(dims, keepdim=True) - where(is_zero, x, 0)
    zeros_among_others = zeros - is_zero.long()
    factor = where(zeros_among_others == 0, 1, where(zeros_among_others == 1, other_zero, 0))
    return restore(grad, x._spec, dims) * (others * factor).conj()


def _extreme_derivative(grad: Tensor, x: Tensor, out: Tensor, dims: Axes) -> Tensor:
    return _shared_among(x == restore(out, x._spec, dims), grad, dims)


def _shared_among(ties: Tensor, grad: Tensor, dims: Axes) -> Tensor:
    return restore(grad, ties._spec, dims) / ties.sum(dims, keepdim=True) * ties


SUM = Reduction(
    "sum",
    kernel=_sum_kernel,
    derivatives={"x": lambda grad, x_spec, dims: restore(grad, x_spec, dims)},
    lowers_to="sum",
)
# Converts as it goes, where `SUM` would need an int64 copy of, say, a whole mask.
INTEGER_SUM = Reduction(
    "integer_sum",
    dtypes.int64,
    kernel=_integer_sum_kernel,
    decomposition=lambda x, dims, keepdim: SUM(x.long(), dims=dims, keepdim=keepdim),
)
PROD = Reduction("prod", kernel=_prod_kernel, derivatives={"x": _prod_derivative}, lowers_to="prod")
AMAX = Reduction(
    "amax",
    kernel=lambda xp, x, dims, keepdim: xp.max(without_halves(x), dims, keepdims=keepdim),
    derivatives={"x": _extreme_derivative},
    lowers_to="amax",
)
AMIN = Reduction(
    "amin",
    kernel=lambda xp, x, dims, keepdim: xp.min(without_halves(x), dims, keepdims=keepdim),
    derivatives={"x": _extreme_derivative},
    lowers_to="amin",
)


def _where_nan_ties(extreme: Reduction) -> Reduction:
    """The same values, but the NaNs share the gradient of a NaN, which otherwise is all NaN."""

    def derivative(grad: Tensor, x: Tensor, out: Tensor, dims: Axes) -> Tensor:
        return _shared_among((x == restore(out, x._spec, dims)) | (x != x), grad, dims)

    return Reduction(
        f"{extreme.name}_where_nan_ties",
        kernel=extreme.kernel,
        decomposition=lambda x, dims, keepdim: extreme(x, dims=dims, keepdim=keepdim),
        derivatives={"x": derivative},
    )


_WHERE_NAN_TIES = {extreme: _where_nan_ties(extreme) for extreme in (AMAX, AMIN)}


def _position_of(extreme: Reduction, name: str) -> Reduction:
    """Where the first extreme is along one dimension. NaN counts as the most extreme."""

    def kernel(xp: Any, x: Any, *, dims: Axes, keepdim: bool) -> Any:
        return getattr(xp, name)(without_halves(x), dims[0], keepdims=keepdim)

    def decomposition(x: Tensor, *, dims: Axes, keepdim: bool) -> Tensor:
        size, positions = x.shape[dims[0]], positions_along(x, dims[0])
        found = (x == extreme(x, dims=dims, keepdim=True)) | (x != x)
        narrow = dtypes.int32 if size < 2**31 else dtypes.int64
        return AMIN(where(found, positions.to(narrow), size), dims=dims, keepdim=keepdim).long()

    return Reduction(
        name,
        dtypes.int64,
        kernel=kernel,
        decomposition=decomposition,
        bounds=lambda x, dims, keepdim: (0, x.shape[dims[0]] - 1),
    )


ARGMAX = _position_of(AMAX, "argmax")
ARGMIN = _position_of(AMIN, "argmin")


def accumulated(input: Tensor, dtype: DType | None) -> Tensor:
    """The input in the dtype of its sum or product: integers widen to int64."""
    natural = dtypes.int64 if input._spec.dtype.kind < Kind.FLOAT else input._spec.dtype
    return input if dtype is None and natural is input._spec.dtype else input.to(dtype or natural)


@operator()
def sum(
    input: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    if dtype is None and input._spec.dtype.kind < Kind.FLOAT:
        return INTEGER_SUM.over(input, dim, keepdim)
    return SUM.over(accumulated(input, dtype), dim, keepdim)


@operator()
def prod(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    return PROD.over(accumulated(input, dtype), dim, keepdim)


@operator()
def mean(
    input: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    dtype = dtypes.resolve(dtype, input.dtype)
    require_inexact("mean", dtype)
    dims = reduced_dims(input, dim)
    total = SUM(upcast(input, dtype), dims=dims, keepdim=bool(keepdim))
    return (total / count_along(input._spec.shape, dims)).to(dtype)


@method
def sum_to_size(input: Tensor, *size: Any) -> Tensor:
    """Undo a broadcast from `size` by summing."""
    shape = integers(size)
    extra = input.ndim - len(shape)
    if extra < 0 or builtins.any(
        to not in (1, full) for to, full in zip(shape, input.shape[extra:])
    ):
        raise RuntimeError(f"size {list(shape)} is not expandable to size {list(input.shape)}")
    dims = [
        dim for dim, full in enumerate(input.shape) if dim < extra or shape[dim - extra] != full
    ]
    return sum(input, dims, keepdim=True).view(shape) if dims or not shape else input


def reduce_nonempty(reduction: Reduction, input: Tensor, dim: Dims | None, keepdim: bool) -> Tensor:
    require_real(reduction.name, input)
    dims = reduced_dims(input, dim)
    if builtins.any(input._spec.shape[each] == 0 for each in dims):
        error = RuntimeError if dim in (None, (), []) else IndexError
        raise error(f"{reduction.name}(): cannot reduce an empty dimension of {list(input.shape)}")
    return reduction(input, dims=dims, keepdim=bool(keepdim))


def reduce_with_nan_ties(extreme: Reduction, input: Tensor, dims: Axes, keepdim: bool) -> Tensor:
    """`amax` or `amin`, with the gradient that PyTorch gives `max()` and the infinity norm."""
    is_special = is_tracked(input) and input.numel() and input.dtype.is_floating_point
    reduction = _WHERE_NAN_TIES[extreme] if is_special else extreme
    return reduce_nonempty(reduction, input, dims, keepdim)


@operator()
def amax(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    return reduce_nonempty(AMAX, input, dim, keepdim)


@operator()
def amin(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    return reduce_nonempty(AMIN, input, dim, keepdim)


def _arg_extreme(reduction: Reduction, input: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    if input.dtype is dtypes.bool_:
        raise RuntimeError(f"{reduction.name}() does not support bool input")
    if dim is not None and input.ndim:
        return reduce_nonempty(reduction, input, dim, keepdim)
    position = reduce_nonempty(reduction, input.reshape(-1), dim or 0, False)
    return position.view([1] * input.ndim) if keepdim else position


@operator()
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _arg_extreme(ARGMAX, input, dim, keepdim)


@operator()
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _arg_extreme(ARGMIN, input, dim, keepdim)


def _logical(reduction: Reduction, input: Tensor, dim: Dims | None, keepdim: bool) -> Tensor:
    """Bools add as `or` and multiply as `and`."""
    truth = input if input.dtype is dtypes.bool_ else input != 0
    dims = () if dim in ((), []) else reduced_dims(input, dim)
    result: Tensor = reduction(truth, dims=dims, keepdim=bool(keepdim))
    return result.to(dtypes.uint8) if input.dtype is dtypes.uint8 else result


@operator()
def any(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    return _logical(SUM, input, dim, keepdim)


@operator()
def all(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    return _logical(PROD, input, dim, keepdim)


@operator(out=False)
def count_nonzero(input: Tensor, dim: Dims | None = None) -> Tensor:
    return sum(input if input.dtype is dtypes.bool_ else input != 0, dim)


@operator()
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(input)))`, without overflow."""
    dtype, dims = float_dtype_of(input), reduced_dims(input, dim)
    x = upcast(input, dtype)
    if not x.numel():
        return sum(x, dims, keepdim).log().to(dtype)
    # Any shift gives the same result, so it needs no gradient; but an infinite one gives NaN.
    shift = amax(x.detach().real, dims, keepdim=True)
    shift = where(shift.isinf(), 0, shift)
    total = sum((x - shift).exp(), dims, keepdim)
    return (total.log() + shift.view(total.shape)).to(dtype)
