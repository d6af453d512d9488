"""Running sums, products and extremes along a dimension."""

from __future__ import annotations

from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import method, operator
from stridewise.eager.core.layout import wrap_dim
from stridewise.eager.core.primitive import Primitive, Samplewise
from stridewise.eager.hints import Any, Callable, DType, Tensor
from stridewise.eager.ops.copying.copies import unshared
from stridewise.eager.ops.copying.joins import cat
from stridewise.eager.ops.index.gathers import at_least_vector
from stridewise.eager.ops.reduction.calculus import neighbours
from stridewise.eager.ops.reduction.extremes import ValuesAndIndices
from stridewise.eager.ops.reduction.reductions import accumulated, without_halves
from stridewise.eager.ops.shared.validation import require_floating, require_real


def _scan(name: str, ufunc: str, derivative: Callable[..., Tensor]) -> Primitive:
    def kernel(xp: Any, x: Any, *, dim: int) -> Any:
        # Rounding errors pile up along a scan, so single precision runs in double.
        wide = {"f": "float64", "F": "complex128"}.get(x.dtype.char)
        terms = x.astype(wide) if wide else without_halves(x)
        return getattr(xp, ufunc).accumulate(terms, dim, terms.dtype, None if terms is x else terms)

    return Samplewise(name, rule=lambda x, dim: x.new(), kernel=kernel, derivative=derivative)


def _carry_back(terms: Tensor, links: Tensor, dim: int) -> Tensor:
    """Solve `s[i] = terms[i] + links[i] * s[i + 1]`, doubling the reach in each step.

    It never divides, so that derivatives of any order are right where a link is zero.
    """
    size, reach = terms.shape[dim], 1
    while reach < size:
        rest = size - reach
        near = terms.narrow(dim, 0, rest) + links * terms.narrow(dim, reach, rest)
        terms = cat([near, terms.narrow(dim, rest, reach)], dim)
        if reach < rest:
            links = links.narrow(dim, 0, rest - reach) * links.narrow(dim, reach, rest - reach)
        reach *= 2
    return terms


def _cumprod_derivative(grad: Tensor, x: Tensor, out: Tensor, dim: int) -> Tensor:
    first = out.narrow(dim, 0, 1)
    before = cat([first.new_ones(first.shape), neighbours(out, dim)[0]], dim)
    return before.conj() * _carry_back(grad, neighbours(x, dim)[1].conj(), dim)


def _logcumsumexp_derivative(grad: Tensor, x: Tensor, out: Tensor, dim: int) -> Tensor:
    earlier, later = neighbours(out, dim)
    return (x - out).exp() * _carry_back(grad, (earlier - later).exp(), dim)


CUMSUM = _scan("cumsum", "add", lambda grad, dim: grad.flip(dim).cumsum(dim).flip(dim))
CUMPROD = _scan("cumprod", "multiply", _cumprod_derivative)
LOGCUMSUMEXP = _scan("logcumsumexp", "logaddexp", _logcumsumexp_derivative)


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


def _record_positions(name: str, ufunc: str) -> Primitive:
    """Where the extreme so far was last seen. NaN counts as the most extreme."""

    def kernel(xp: Any, x: Any, *, dim: int) -> Any:
        x = without_halves(x)
        is_record = (x == getattr(xp, ufunc).accumulate(x, dim)) | (x != x)
        positions = xp.arange(x.shape[dim]).reshape(-1, *[1] * (x.ndim - 1 - dim))
        return xp.maximum.accumulate(is_record * positions, dim)

    return Samplewise(
        name,
        rule=lambda x, dim: x.new(dtype=dtypes.int64),
        kernel=kernel,
        bounds=lambda x, dim: (0, x.shape[dim] - 1),
    )


ARGCUMMAX = _record_positions("argcummax", "maximum")
ARGCUMMIN = _record_positions("argcummin", "minimum")


def _records(locate: Primitive, input: Tensor, dim: int) -> ValuesAndIndices:
    require_real("a running extreme", input)
    dim = wrap_dim(dim, input.ndim)
    positions = locate(at_least_vector(input), dim=dim)
    positions = positions if input.ndim else positions.view(())
    return ValuesAndIndices(input.gather(dim, positions), positions)


@operator()
def cummax(input: Tensor, dim: int) -> ValuesAndIndices:
    return _records(ARGCUMMAX, input, dim)


@operator()
def cummin(input: Tensor, dim: int) -> ValuesAndIndices:
    return _records(ARGCUMMIN, input, dim)
