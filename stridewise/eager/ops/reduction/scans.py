"""Running sums, products and extremes along a dimension."""

from __future__ import annotations

from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import method, operator
from stridewise.eager.core.layout import with_size, wrap_dim
from stridewise.eager.core.primitive import Primitive, Samplewise
from stridewise.eager.hints import Any, DType, Tensor
from stridewise.eager.ops.copying.copies import unshared
from stridewise.eager.ops.copying.joins import cat
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.reduction.calculus import neighbours
from stridewise.eager.ops.reduction.extremes import ValuesAndIndices
from stridewise.eager.ops.reduction.reductions import accumulated, positions_along, without_halves
from stridewise.eager.ops.shared.validation import require_floating, require_real


def _scan(name: str, ufunc: str, **parts: Any) -> Primitive:
    def kernel(xp: Any, x: Any, *, dim: int) -> Any:
        # Rounding errors pile up along a scan, so single precision runs in double.
        wide = {"f": "float64", "F": "complex128"}.get(x.dtype.char)
        terms = x.astype(wide) if wide else without_halves(x)
        return getattr(xp, ufunc).accumulate(terms, dim, terms.dtype, None if terms is x else terms)

    return Samplewise(name, rule=lambda x, dim: x.new(), kernel=kernel, **parts)


def _recurrence_kernel(xp: Any, factors: Any, terms: Any, *, dim: int) -> Any:
    """Each step doubles how far back every element reaches."""
    links, totals = (without_halves(x).swapaxes(dim, 0).copy(order="K") for x in (factors, terms))
    for reach in (1 << level for level in range((len(totals) - 1).bit_length())):
        totals[reach:] += links[reach:] * totals[:-reach]
        links[2 * reach :] = links[2 * reach :] * links[reach:-reach]
    return totals.swapaxes(dim, 0)


def _recurrence_derivatives(
    grad: Tensor, factors: Tensor, out: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    carried = _carry_back(grad, neighbours(factors, dim)[1].conj(), dim)
    return _behind(0, neighbours(carried, dim)[1] * neighbours(out, dim)[0].conj(), dim), carried


# `s[0] = terms[0]`, and then `s[i] = factors[i] * s[i - 1] + terms[i]`.
RECURRENCE = Primitive(
    "recurrence",
    "factors, terms",
    rule=lambda factors, terms, dim: terms.new(),
    kernel=_recurrence_kernel,
    derivatives={"factors, terms": _recurrence_derivatives},
    lowers_to="recurrence",
    batching="leading",
)


def _behind(first: float, rest: Tensor, dim: int) -> Tensor:
    return cat([rest.new_full(with_size(rest.shape, dim, 1), first), rest], dim)


def _carry_back(terms: Tensor, links: Tensor, dim: int) -> Tensor:
    """Solve `s[i] = terms[i] + links[i] * s[i + 1]`.

    It never divides, so that derivatives of any order are right where a link is zero.
    """
    return RECURRENCE(_behind(1, links.flip(dim), dim), terms.flip(dim), dim=dim).flip(dim)


def _cumprod_derivative(grad: Tensor, x: Tensor, out: Tensor, dim: int) -> Tensor:
    before = _behind(1, neighbours(out, dim)[0], dim)
    return before.conj() * _carry_back(grad, neighbours(x, dim)[1].conj(), dim)


def _logcumsumexp_derivative(grad: Tensor, x: Tensor, out: Tensor, dim: int) -> Tensor:
    earlier, later = neighbours(out, dim)
    return (x - out).exp() * _carry_back(grad, (earlier - later).exp(), dim)


def _logcumsumexp_decomposition(x: Tensor, dim: int) -> Tensor:
    """The sum counts in units of the greatest term so far, so it shrinks whenever that grows."""
    peaks = CUMMAX(x, dim=dim).double()
    shifts = where(peaks.isinf(), 0, peaks)
    factors = (_behind(0, neighbours(peaks, dim)[0], dim) - shifts).exp()
    totals = RECURRENCE(factors, (x.double() - shifts).exp(), dim=dim)
    return where(peaks.isinf() | (totals == 1), peaks, peaks + totals.log()).to(x.dtype)


CUMSUM = _scan(
    "cumsum",
    "add",
    derivative=lambda grad, dim: grad.flip(dim).cumsum(dim).flip(dim),
    lowers_to="cumsum",
)
CUMPROD = _scan("cumprod", "multiply", derivative=_cumprod_derivative, lowers_to="cumprod")
CUMMAX = _scan("cummax", "maximum", lowers_to="cummax")
CUMMIN = _scan("cummin", "minimum", lowers_to="cummin")
LOGCUMSUMEXP = _scan(
    "logcumsumexp",
    "logaddexp",
    derivative=_logcumsumexp_derivative,
    decomposition=_logcumsumexp_decomposition,
)


def _along(scan: Primitive, input: Tensor, dim: int) -> Tensor:
    dim = wrap_dim(dim, input.ndim)
    return scan(input, dim=dim) if input.ndim and input.numel() else input.clone()


@operator()
def cumsum(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    return _along(CUMSUM, accumulated(input, dtype), dim)


@operator()
def cumprod(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    return _along(CUMPROD, accumulated(input, dtype), dim)


def _in_place(scan: Primitive, input: Tensor, dim: int, dtype: DType | None) -> Tensor:
    if dtype not in (None, input.dtype):
        raise RuntimeError(f"{scan.name}_ cannot change the dtype {input.dtype} to {dtype}")
    return input.copy_(_along(scan, unshared(input), dim))


@method
def cumsum_(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    return _in_place(CUMSUM, input, dim, dtype)


@method
def cumprod_(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    return _in_place(CUMPROD, input, dim, dtype)


@operator()
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """`log(cumsum(exp(input)))`, without overflow."""
    require_floating("logcumsumexp", input)
    return _along(LOGCUMSUMEXP, input, dim)


def _record_positions(extreme: Primitive, ufunc: str) -> Primitive:
    """Where the extreme so far was last seen. NaN counts as the most extreme."""

    def kernel(xp: Any, x: Any, *, dim: int) -> Any:
        x = without_halves(x)
        is_record = (x == getattr(xp, ufunc).accumulate(x, dim)) | (x != x)
        positions = xp.arange(x.shape[dim]).reshape(-1, *[1] * (x.ndim - 1 - dim))
        return xp.maximum.accumulate(is_record * positions, dim)

    def decomposition(x: Tensor, dim: int) -> Tensor:
        is_record = (x == extreme(x, dim=dim)) | (x != x)
        narrow = dtypes.int32 if x.shape[dim] < 2**31 else dtypes.int64
        return CUMMAX(where(is_record, positions_along(x, dim).to(narrow), 0), dim=dim).long()

    return Samplewise(
        f"arg{extreme.name}",
        decomposition=decomposition,
        rule=lambda x, dim: x.new(dtype=dtypes.int64),
        kernel=kernel,
        bounds=lambda x, dim: (0, x.shape[dim] - 1),
    )


def _record_values(extreme: Primitive) -> Primitive:
    """Eagerly they are looked up. Compiled, they are scanned, so unused positions cost nothing."""

    def derivative(grad: Tensor, found: Tensor, dim: int) -> Tensor:
        return grad.new_zeros(grad.shape).scatter_add(dim, found, grad)

    return Primitive(
        f"located_{extreme.name}",
        "x, found",
        rule=lambda x, found, dim: x.new(),
        kernel=lambda xp, x, found, dim: xp.take_along_axis(x, found, dim),
        decomposition=lambda x, found, dim: extreme(x, dim=dim),
        derivatives={"x": derivative},
        batching="leading",
    )


GREATEST = _record_positions(CUMMAX, "maximum"), _record_values(CUMMAX)
LEAST = _record_positions(CUMMIN, "minimum"), _record_values(CUMMIN)


def _records(locate: Primitive, located: Primitive, input: Tensor, dim: int) -> ValuesAndIndices:
    require_real("a running extreme", input)
    dim = wrap_dim(dim, input.ndim)
    if not (input.ndim and input.numel()):
        return ValuesAndIndices(input.clone(), input.new_zeros(input.shape, dtype=dtypes.int64))
    positions = locate(input, dim=dim)
    return ValuesAndIndices(located(input, positions, dim=dim), positions)


@operator()
def cummax(input: Tensor, dim: int) -> ValuesAndIndices:
    return _records(*GREATEST, input, dim)


@operator()
def cummin(input: Tensor, dim: int) -> ValuesAndIndices:
    return _records(*LEAST, input, dim)
