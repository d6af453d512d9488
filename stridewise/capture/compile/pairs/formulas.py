"""Functions of complex numbers, as tensor code on their parts.

At infinities, NaN and the edges of the range they give what eager mode gives: C's results for
the elementary functions, and NumPy's for division and powers.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

from stridewise.eager.core import dtypes
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.ops.pointwise.comparison import where

MOST_FACTORS = 100  # A smaller whole power is a product.


@dataclasses.dataclass(frozen=True)
class Complex:
    """The parts have one dtype, and shapes that broadcast."""

    real: Tensor
    imag: Tensor

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __mul__(self, other: Complex) -> Complex:
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return Complex(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: Complex) -> Complex:
        """Smith's method: it squares nothing, so it overflows only about where the result does."""
        a, b, c, d = self.real, self.imag, other.real, other.imag
        is_flat, is_zero = c.abs() >= d.abs(), other.is_zero()
        large, small = where(is_flat, c, d), where(is_flat, d, c)
        ratio = small / large
        scale = where(is_zero, math.inf, 1 / (large + small * ratio))
        a_ratio, b_ratio = a * ratio, b * ratio
        sums = choose(is_flat, Complex(a + b_ratio, b - a_ratio), Complex(a_ratio + b, b_ratio - a))
        return choose(is_zero, self, sums).scaled(scale)

    def scaled(self, factor: Tensor | float) -> Complex:
        return Complex(self.real * factor, self.imag * factor)

    def map(self, function: Callable[[Tensor], Tensor]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def swapped(self) -> Complex:
        return Complex(self.imag, self.real)

    def is_zero(self) -> Tensor:
        return (self.real == 0) & (self.imag == 0)

    def constant(self, real: float, imag: float = 0.0) -> Complex:
        return Complex(self.real.new_full((), real), self.real.new_full((), imag))


def choose(condition: Tensor, a: Complex, b: Complex) -> Complex:
    return Complex(where(condition, a.real, b.real), where(condition, a.imag, b.imag))


def _near_overflow(x: Tensor) -> Tensor:
    return x > math.log(dtypes.finfo(x.dtype).max) - 1


def _exp(z: Complex) -> Complex:
    x, y = z.real, z.imag
    is_large = _near_overflow(x)  # Then the radius comes in two factors: the parts may yet fit.
    radius, cos = where(is_large, x * 0.5, x).exp(), y.cos()
    w = Complex(cos, y.sin()).scaled(radius).scaled(where(is_large, radius, 1))
    has_no_angle = cos != cos
    real = where(has_no_angle & (x.abs() == math.inf), radius, w.real)
    return Complex(real, where(y == 0, y, where(has_no_angle & (x == -math.inf), 0, w.imag)))


def _expm1(z: Complex) -> Complex:
    half = (z.imag * 0.5).sin()
    return Complex(z.real.expm1() * z.imag.cos() - 2 * half * half, z.real.exp() * z.imag.sin())


def _log(z: Complex) -> Complex:
    """Near the unit circle, the logarithm of the modulus would have no digits left."""
    x, y = z.real.abs(), z.imag.abs()
    large, small = x.maximum(y), x.minimum(y)
    is_near = (large > 0.5) & (large < 2)
    ratio = where(large == small, 1, small / large)
    excess = where(is_near, (large - 1) * (large + 1) + small * small, ratio * ratio)
    real = where(is_near, 1, large).log() + 0.5 * excess.log1p()
    return Complex(where((x == math.inf) | (y == math.inf), math.inf, real), z.imag.atan2(z.real))


def _log1p(z: Complex) -> Complex:
    x = z.real + 1
    return Complex(x.hypot(z.imag).log(), z.imag.atan2(x))


def _sqrt(z: Complex) -> Complex:
    x, y, limits = z.real.abs(), z.imag.abs(), dtypes.finfo(z.real.dtype)
    # A square number brings the largest and the smallest parts into the range that is safe.
    large, quarter = x.maximum(y), x.new_full((), 0.25)
    is_tiny = large < limits.tiny / limits.eps
    scale = where(large > 1, quarter, where(is_tiny, limits.eps**-2, quarter * 4))
    back = where(large > 1, quarter * 8, where(is_tiny, limits.eps, quarter * 4))
    x_scaled = where(y == math.inf, y, x * scale)
    major = ((x_scaled + x_scaled.hypot(y * scale)) * 0.5).sqrt() * back
    minor = where(y == math.inf, y, where(major == 0, major, y / (2 * major)))
    root = choose(z.real < 0, Complex(minor, major), Complex(major, minor))
    return Complex(root.real, root.imag.copysign(z.imag))


def _power(base: Complex, exponent: Complex) -> Complex:
    n = exponent.real
    is_product = (exponent.imag == 0) & (n.abs() < MOST_FACTORS) & (n == n.trunc())
    result = choose(is_product, _whole_power(base, n), _exp(exponent * _log(base)))
    of_zero = choose(n > 0, base.constant(0), base.constant(math.nan, math.nan))
    return choose(exponent.is_zero(), base.constant(1), choose(base.is_zero(), of_zero, result))


def _whole_power(base: Complex, n: Tensor) -> Complex:
    """By repeated squaring. With a constant exponent, only the products that it needs are left."""
    one, bits, square = base.constant(1), n.abs().int(), base
    product = choose(bits & 1 != 0, choose((n == 1) | (n == 3), base, one * base), one)
    for bit in range(1, MOST_FACTORS.bit_length()):
        square = square * square
        more = choose(n == 2, square, product * square) if bit == 1 else product * square
        product = choose(bits & (1 << bit) != 0, more, product)
    return choose(n < 0, one / product, product)


def _hyperbolic(z: Complex, is_sine: bool) -> Complex:
    x, y = z.real, z.imag
    is_large, root, cos = _near_overflow(x.abs()), (x.abs() * 0.5).exp(), y.cos()
    cosh = where(is_large, root * 0.5, x.cosh())
    sinh = where(is_large, (root * 0.5).copysign(x), x.sinh())
    first, second = (sinh, cosh) if is_sine else (cosh, sinh)
    w = Complex(first * cos, second * y.sin()).scaled(where(is_large, root, 1))
    has_no_angle = cos != cos
    real = where(has_no_angle & (x.abs() == math.inf), math.inf, w.real)
    vanishes = has_no_angle & (x == 0)
    if is_sine:
        return Complex(where(vanishes, x, real), where(y == 0, y, w.imag))
    return Complex(real, where(y == 0, where(x.signbit(), -y, y), where(vanishes, 0, w.imag)))


def _tanh(z: Complex) -> Complex:
    x, y = z.real, z.imag
    sinh, sin, cos = x.sinh(), y.sin(), y.cos()
    near = Complex(sinh * x.cosh(), sin * cos).scaled(1 / (sinh * sinh + cos * cos))
    is_lost = (x.abs() == math.inf) & (cos != cos)
    far_imag = where(is_lost, 0, 4 * sin * cos * (-2 * x.abs()).exp())
    far = Complex(x.new_ones(()).copysign(x), far_imag)
    w = choose(((x.abs() > 20) & (cos == cos)) | is_lost, far, near)
    return Complex(where(x == 0, x, w.real), where(y == 0, y, w.imag))


# By the name of the elementwise primitive.
FORMULAS: dict[str, Callable[..., Complex | Tensor]] = {
    "add": Complex.__add__,
    "sub": Complex.__sub__,
    "neg": Complex.__neg__,
    "mul": Complex.__mul__,
    "div": Complex.__truediv__,
    "conj": lambda z: Complex(z.real, -z.imag),
    "abs": lambda z: z.real.hypot(z.imag),
    "eq": lambda a, b: (a.real == b.real) & (a.imag == b.imag),
    "ne": lambda a, b: (a.real != b.real) | (a.imag != b.imag),
    "where": choose,
    "exp": _exp,
    "exp2": lambda z: _exp(z.scaled(math.log(2))),
    "expm1": _expm1,
    "log": _log,
    "log2": lambda z: _log(z).scaled(math.log2(math.e)),
    "log10": lambda z: _log(z).scaled(math.log10(math.e)),
    "log1p": _log1p,
    "sqrt": _sqrt,
    "pow": _power,
    "sinh": lambda z: _hyperbolic(z, is_sine=True),
    "cosh": lambda z: _hyperbolic(z, is_sine=False),
    "tanh": _tanh,
    "sin": lambda z: _hyperbolic(z.swapped(), is_sine=True).swapped(),
    "cos": lambda z: _hyperbolic(Complex(-z.imag, z.real), is_sine=False),
    "tan": lambda z: _tanh(z.swapped()).swapped(),
}
