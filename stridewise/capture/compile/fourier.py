"""Fourier transforms on the CPU, as calls of one generated kernel and elementwise work around it.

The kernel transforms the columns of matrices, many at once. A long transform is two short ones
with a twiddle between (the four-step algorithm), and a real one is a complex one of half the
length. A length with a large prime factor is left to SciPy.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from stridewise.capture.compile.pairs.formulas import Complex
from stridewise.capture.replay.steps import Step
from stridewise.eager.capturing.symbols import computed
from stridewise.eager.core.devices import CPU
from stridewise.eager.core.layout import Shape, with_size
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.ops.copying.joins import cat, stack
from stridewise.eager.ops.pointwise.comparison import where

PRIMES = (2, 3, 5, 7, 11, 13)  # There are butterflies of these sizes.
LONGEST_LINE = 4096  # A task keeps 128 bytes for each point on its stack.
SHORT = 512  # Longer lines leave the first-level cache, so two steps are quicker.
LANES = 16


def _lines_rule(real: Spec, imag: Spec, *, shape: Shape, in_pairs: bool, **how: Any) -> Spec:
    return real.new((*shape, 2) if in_pairs else (2, *shape))


def _lines_kernel(xp: Any, real: Any, imag: Any, *, sign: int, in_pairs: bool, **how: Any) -> Any:
    """For the interpreter."""
    transform = xp.fft.fft if sign < 0 else functools.partial(xp.fft.ifft, norm="forward")
    z = transform(real + 1j * imag, axis=1) * how["scale"]
    if how["whole"]:
        steps = xp.outer(*map(xp.arange, real.shape[1:]))
        z = z * xp.exp(sign * 2j * math.pi * steps / how["whole"])
    z = (z.mT if how["by_rows"] else z).reshape(how["shape"])
    return xp.stack([z.real, z.imag], -1 if in_pairs else 0)


# Transforms the columns, of `length` points, of a batch of matrices. With a `whole` length, it
# then multiplies by the twiddle factors of that. The matrices, transposed if `by_rows`, come back
# in any `shape`, and either `in_pairs` or as two planes.
FOURIER_LINES = Primitive("fourier_lines", "real, imag", rule=_lines_rule, kernel=_lines_kernel)


def lines_by_products(real: Tensor, imag: Tensor, *, sign: int, length: int, **how: Any) -> Tensor:
    """The same in operations that an exported program can store."""

    def roots(columns: int, order: int, scale: float) -> Complex:
        steps = real._new_arange(length)[:, None] * real._new_arange(columns) % order
        angles = steps.double() * (sign * math.tau / order)
        return Complex(angles.cos(), angles.sin()).map(lambda x: (x * scale).to(real.dtype))

    w = roots(length, length, how["scale"])
    z = Complex(w.real @ real - w.imag @ imag, w.real @ imag + w.imag @ real)
    z = z * roots(real.shape[2], how["whole"], 1) if how["whole"] else z
    z = z.map(lambda x: (x.mT if how["by_rows"] else x).reshape(how["shape"]))
    return stack([z.real, z.imag], -1 if how["in_pairs"] else 0)


def is_generated_transform(step: Step) -> bool:
    if step.primitive is None or step.primitive.name not in TRANSFORMS or step.device is not CPU:
        return False
    x, dim = step.specs[0], step.attrs["dim"]
    assert isinstance(x, Spec)
    return computed(_suits, step.attrs.get("size", x.shape[dim])) == 1


def _suits(length: int) -> int:
    rest = length
    for prime in PRIMES:
        while rest % prime == 0:
            rest //= prime
    return int(rest == 1 and 4 <= length <= LONGEST_LINE**2 // PRIMES[-1])


def _factor(length: int) -> int:
    """About the square root, but such that both steps fill their vectors if they can."""

    def cost(first: int) -> float:
        sides = first, length // first
        waste = sum(-(-side // LANES) * LANES / side for side in sides)
        return waste + max(sides) / math.sqrt(length) / 8 + (max(sides) > LONGEST_LINE) * LANES

    return min((n for n in range(1, math.isqrt(length) + 1) if length % n == 0), key=cost)


def _lines(z: Complex, shape: Shape, in_pairs: bool, **how: Any) -> Complex:
    how = {"length": operator.index(z.real.shape[1]), "whole": 0, "by_rows": False, **how}
    result = FOURIER_LINES(z.real, z.imag, shape=tuple(shape), in_pairs=in_pairs, **how)
    return Complex(*result.unbind(-1 if in_pairs else 0))


def _transform(z: Complex, dim: int, sign: int, scale: float, in_pairs: bool = True) -> Complex:
    """The parts are views of one result: of its pairs, or of its two planes."""
    shape, length = z.real.shape, operator.index(z.real.shape[dim])
    before, after = math.prod(shape[:dim]), math.prod(shape[dim + 1 :])
    finish = functools.partial(_lines, in_pairs=in_pairs, sign=sign, scale=scale)
    if after >= LANES // 4 and length <= LONGEST_LINE:
        return finish(z.map(lambda x: x.reshape(before, length, after)), shape)
    z, count = z.map(lambda x: x.movedim(dim, -1)), before * after
    shape = z.real.shape
    if length <= (SHORT if count >= LANES // 2 else SHORT // 4):
        z = finish(z.map(lambda x: x.reshape(1, count, length).mT), shape, by_rows=True)
    else:
        first = _factor(length)
        z = z.map(lambda x: x.reshape(count, first, length // first))
        z = _lines(z, z.real.shape, in_pairs=False, sign=sign, scale=1.0, whole=length)
        z = finish(z.map(lambda x: x.mT), shape)
    return z.map(lambda x: x.movedim(-1, dim))


def _scale(norm: str, length: int, is_inverse: bool) -> float:
    if norm == "ortho":
        return 1 / math.sqrt(length)
    return 1 / length if (norm == "backward") == is_inverse else 1.0


def _of_any(x: Complex | Tensor) -> Complex:
    return x if isinstance(x, Complex) else Complex(x, x.new_zeros(x.shape))


def _fft(x: Complex | Tensor, dim: int, norm: str, inverse: bool) -> Complex:
    z = _of_any(x)
    scale = _scale(norm, operator.index(z.real.shape[dim]), inverse)
    return _transform(z, dim, 1 if inverse else -1, scale)


def _frequencies(x: Tensor, dim: int) -> Tensor:
    return x._new_arange(x.shape[dim]).view(-1, *[1] * (x.ndim - 1 - dim))


def _untangled(z: Complex, mirror: Complex, dim: int, half: int, sign: int) -> Complex:
    """Between the spectrum of a real signal and that of its samples in pairs, in either direction.

    It is given frequencies `k` and `half - k` of the one, and gives twice `k` of the other.
    """
    angles = _frequencies(z.real, dim).to(z.real.dtype) * (math.pi / half)
    mirror = Complex(mirror.real, -mirror.imag)
    return z + mirror + Complex(-angles.sin(), sign * angles.cos()) * (z - mirror)


def _rfft(x: Tensor, dim: int, norm: str) -> Complex:
    length = operator.index(x.shape[dim])
    half, scale = length // 2, _scale(norm, length, False)
    if length % 2:
        return _transform(_of_any(x), dim, -1, scale).map(lambda x: x.narrow(dim, 0, half + 1))
    pairs = Complex(*x.unflatten(dim, (half, 2)).unbind(dim + 1))
    z = _transform(pairs, dim, -1, scale / 2, in_pairs=False)
    mirror = z.map(lambda x: cat([x.narrow(dim, 0, 1), x.flip(dim)], dim))
    z = _untangled(z.map(lambda x: cat([x, x.narrow(dim, 0, 1)], dim)), mirror, dim, half, -1)
    k = _frequencies(z.real, dim).int()
    return Complex(z.real, where((k == 0) | (k == half), 0, z.imag))


def _irfft(x: Complex | Tensor, dim: int, size: int, norm: str) -> Tensor:
    """The first frequency counts as real, and so does the last of an even length."""
    z, size = _of_any(x), operator.index(size)
    half, scale = size // 2, _scale(norm, size, True)
    if size % 2:
        real, imag = (part.narrow(dim, 1, half) for part in (z.real, z.imag))
        imag = cat([imag.new_zeros(with_size(imag.shape, dim, 1)), imag, -imag.flip(dim)], dim)
        return _transform(Complex(cat([z.real, real.flip(dim)], dim), imag), dim, 1, scale).real
    low, high = (
        z.map(lambda x: x.narrow(dim, 0, half)),
        z.map(lambda x: x.narrow(dim, 1, half).flip(dim)),
    )
    is_first = _frequencies(low.real, dim).int() == 0
    low, high = (Complex(each.real, where(is_first, 0, each.imag)) for each in (low, high))
    z = _untangled(low, high, dim, half, 1)
    even = _transform(z, dim, 1, scale).real
    # Each odd sample lies just behind an even one.
    shape, strides = list(even.shape), list(even.stride())
    pairs = even.as_strided(
        (*shape[: dim + 1], 2, *shape[dim + 1 :]), (*strides[: dim + 1], 1, *strides[dim + 1 :])
    )
    return pairs.flatten(dim, dim + 1)


# By the name of the primitive.
TRANSFORMS: dict[str, Callable[..., Complex | Tensor]] = {
    "fft": _fft,
    "rfft": _rfft,
    "irfft": _irfft,
}
