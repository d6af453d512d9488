"""Discrete Fourier transforms."""

from __future__ import annotations

from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import namespaced, operator
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.core.layout import integers, with_size, wrap_dims
from stridewise.eager.core.primitive import Primitive, Samplewise
from stridewise.eager.core.spec import Spec
from stridewise.eager.hints import Any, Callable, Dims, Sequence, Tensor
from stridewise.eager.ops.copying.rearranging import constant_pad_nd
from stridewise.eager.ops.creation.ranges import arange
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.reduction.reductions import positions_along
from stridewise.eager.runtime.late_imports import scipy_module
from stridewise.eager.runtime.memory import is_on_gpu
from stridewise.eager.runtime.threads import get_num_threads

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "hfft2", "hfftn", "ifft", "ifft2",
    "ifftn", "ifftshift", "ihfft", "ihfft2", "ihfftn", "irfft", "irfft2", "irfftn", "rfft", "rfft2",
    "rfftfreq", "rfftn",
]  # fmt: skip

# Each primitive works along one dimension, and `norm` says how NumPy is to scale it. The adjoint
# of a transform goes in the other direction with the same factor, which has the other name.
OPPOSITE = {"backward": "forward", "forward": "backward", "ortho": "ortho"}
LEAST_FOR_SCIPY, LEAST_FOR_THREADS = 1 << 12, 1 << 16  # Elements.


def _transformed(xp: Any, name: str, x: Any, size: int | None, dim: int, norm: str) -> Any:
    """SciPy's transforms are slow to import, but are vectorised, and keep single precision."""
    if is_on_gpu(x) or x.size < LEAST_FOR_SCIPY:
        return getattr(xp.fft, name)(x, size, dim, norm)
    workers = get_num_threads() if x.size >= LEAST_FOR_THREADS else 1
    return getattr(scipy_module("fft"), name)(x, size, dim, norm, workers=workers)


def _resized(x: Tensor, dim: int, size: int) -> Tensor:
    """Cut a dimension short, or extend it with zeros."""
    if size <= x.shape[dim]:
        return x.narrow(dim, 0, size)
    return constant_pad_nd(x, [0, 0] * (x.ndim - 1 - dim) + [0, size - x.shape[dim]])


def _with_size(x: Spec, dim: int, size: int, dtype: dtypes.DType) -> Spec:
    return x.new(with_size(x.shape, dim, size), dtype)


def _half_spectrum_derivative(grad: Tensor, x_spec: Spec, dim: int, norm: str) -> Tensor:
    whole = _resized(grad, dim, x_spec.shape[dim])
    return FFT(whole, dim=dim, norm=OPPOSITE[norm], inverse=True).real


def _real_signal_derivative(grad: Tensor, dim: int, size: int, norm: str) -> Tensor:
    """A frequency counts twice if it also stands for its mirror image."""
    spectrum = RFFT(grad, dim=dim, norm=OPPOSITE[norm])
    frequency = positions_along(spectrum, dim)
    return where((frequency > 0) & (2 * frequency < size), 2 * spectrum, spectrum)


FFT: Primitive = Samplewise(
    "fft",
    rule=lambda x, dim, norm, inverse: x.new(dtype=x.dtype.to_complex()),
    kernel=lambda xp, x, dim, norm, inverse: _transformed(
        xp, "ifft" if inverse else "fft", x, None, dim, norm
    ),
    derivative=lambda grad, dim, norm, inverse: FFT(
        grad, dim=dim, norm=OPPOSITE[norm], inverse=not inverse
    ),
)
RFFT = Samplewise(
    "rfft",
    rule=lambda x, dim, norm: _with_size(x, dim, x.shape[dim] // 2 + 1, x.dtype.to_complex()),
    kernel=lambda xp, x, dim, norm: _transformed(xp, "rfft", x, None, dim, norm),
    derivative=_half_spectrum_derivative,
)
IRFFT = Samplewise(
    "irfft",
    rule=lambda x, dim, size, norm: _with_size(x, dim, size, x.dtype.to_real()),
    kernel=lambda xp, x, dim, size, norm: _transformed(xp, "irfft", x, size, dim, norm),
    derivative=_real_signal_derivative,
)


def _plan(
    x: Tensor, s: Sequence[int] | None, dim: Dims | None, from_half: bool
) -> list[tuple[int, int]]:
    """Each dimension to transform, with the length of the signal along it."""
    every = range(x.ndim) if s is None else range(-len(s), 0)
    dims = wrap_dims(every if dim is None else dim, x.ndim)
    sizes = [-1] * len(dims) if s is None else list(integers((s,)))
    if len(sizes) != len(dims):
        raise RuntimeError(f"sizes {sizes} and dimensions {list(dims)} must have the same length")
    if from_half and sizes and sizes[-1] == -1:
        sizes[-1] = 2 * (x.size(dims[-1]) - 1)
    sizes = [x.size(dim) if size == -1 else size for dim, size in zip(dims, sizes)]
    if min(sizes, default=1) < 1:
        raise RuntimeError(f"Invalid number of data points ({min(sizes)}) specified")
    return list(zip(dims, sizes))


def _complex(x: Tensor, plan: list[tuple[int, int]], norm: str, inverse: bool = False) -> Tensor:
    for dim, size in plan:
        x = FFT(_resized(x, dim, size), dim=dim, norm=norm, inverse=inverse)
    return x.to(x.dtype.to_complex())


def _from_real(x: Tensor, plan: list[tuple[int, int]], norm: str) -> Tensor:
    if x.dtype.is_complex or not plan:
        raise RuntimeError("this transform needs a real tensor, and at least one dimension")
    dim, size = plan[-1]
    return _complex(RFFT(_resized(x, dim, size), dim=dim, norm=norm), plan[:-1], norm)


def _to_real(x: Tensor, plan: list[tuple[int, int]], norm: str) -> Tensor:
    if not plan:
        raise RuntimeError("this transform needs at least one dimension")
    dim, size = plan[-1]
    half = _complex(_resized(x, dim, size // 2 + 1), plan[:-1], norm, inverse=True)
    return IRFFT(half, dim=dim, size=size, norm=norm)


def _family(
    name: str, transform: Callable[..., Tensor], from_half: bool = False
) -> tuple[Callable[..., Tensor], ...]:
    """A transform in one dimension, in two, and in any number."""
    options: dict[str, Any] = {"function": False, "method": False}

    @operator(name=f"{name}n", **options)
    def in_many(
        input: Tensor,
        s: Sequence[int] | None = None,
        dim: Dims | None = None,
        norm: str | None = None,
    ) -> Tensor:
        if norm is not None and norm not in OPPOSITE:
            raise RuntimeError(f"norm must be one of {', '.join(OPPOSITE)}, not {norm!r}")
        if input.dtype in dtypes.HALVES:
            raise RuntimeError(f"{name}() does not support {input.dtype.name}")
        x = input.to(dtypes.get_default_dtype()) if input.dtype.kind < Kind.FLOAT else input
        return transform(x, _plan(x, s, dim, from_half), norm or "backward")

    @operator(name=f"{name}2", **options)
    def in_two(
        input: Tensor, s: Sequence[int] | None = None, dim: Dims = (-2, -1), norm: str | None = None
    ) -> Tensor:
        return in_many(input, s, dim, norm)

    @operator(name=name, **options)
    def in_one(
        input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None
    ) -> Tensor:
        return in_many(input, None if n is None else [n], dim, norm)

    return in_one, in_two, in_many


fft, fft2, fftn = _family("fft", _complex)
ifft, ifft2, ifftn = _family("ifft", lambda x, plan, norm: _complex(x, plan, norm, inverse=True))
rfft, rfft2, rfftn = _family("rfft", _from_real)
irfft, irfft2, irfftn = _family("irfft", _to_real, from_half=True)
hfft, hfft2, hfftn = _family(
    "hfft", lambda x, plan, norm: _to_real(x.conj(), plan, OPPOSITE[norm]), from_half=True
)
ihfft, ihfft2, ihfftn = _family(
    "ihfft", lambda x, plan, norm: _from_real(x, plan, OPPOSITE[norm]).conj()
)


@namespaced
def fftfreq(n: int, d: float = 1.0, *, requires_grad: bool = False, **options: Any) -> Tensor:
    """The frequencies in the transform of `n` samples that lie `d` apart."""
    cycles = arange(float(n), **options)
    return (where(2 * cycles < n, cycles, cycles - n) / (n * d)).requires_grad_(requires_grad)


@namespaced
def rfftfreq(n: int, d: float = 1.0, *, requires_grad: bool = False, **options: Any) -> Tensor:
    """As `fftfreq`, for `rfft`."""
    return (arange(float(n // 2 + 1), **options) / (n * d)).requires_grad_(requires_grad)


def _shifted(input: Tensor, dim: Dims | None, direction: int) -> Tensor:
    dims = range(input.ndim) if dim is None else integers((dim,))
    return input.roll([direction * (input.size(each) // 2) for each in dims], dims)


@namespaced
def fftshift(input: Tensor, dim: Dims | None = None) -> Tensor:
    """Move the zero frequency to the middle."""
    return _shifted(input, dim, 1)


@namespaced
def ifftshift(input: Tensor, dim: Dims | None = None) -> Tensor:
    """Undo `fftshift`."""
    return _shifted(input, dim, -1)
