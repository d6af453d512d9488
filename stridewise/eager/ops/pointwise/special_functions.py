"""Error, gamma and Bessel functions, and their relatives. SciPy computes them."""

from __future__ import annotations

import math

from stridewise.eager.core.declare import namespaced, operator
from stridewise.eager.core.elementwise import FLOATING, REAL, Elementwise, Promotion
from stridewise.eager.hints import Any, Callable, Operand, Tensor
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.pointwise.mathematics import scaled_logarithm, special, unary
from stridewise.eager.ops.shared.promotion import float_dtype_of, upcast, widened
from stridewise.eager.ops.shared.validation import no_derivative, require_real

# What `special` offers under these very names.
__all__ = [
    "airy_ai", "bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1", "chebyshev_polynomial_t",
    "chebyshev_polynomial_u", "chebyshev_polynomial_v", "chebyshev_polynomial_w", "digamma", "entr",
    "erf", "erfc", "erfcx", "erfinv", "hermite_polynomial_h", "hermite_polynomial_he", "i0", "i0e",
    "i1", "i1e", "laguerre_polynomial_l", "legendre_polynomial_p", "log_ndtr", "modified_bessel_i0",
    "modified_bessel_i1", "modified_bessel_k0", "modified_bessel_k1", "ndtr", "ndtri", "polygamma",
    "scaled_modified_bessel_k0", "scaled_modified_bessel_k1", "shifted_chebyshev_polynomial_t",
    "shifted_chebyshev_polynomial_u", "shifted_chebyshev_polynomial_v",
    "shifted_chebyshev_polynomial_w", "spherical_bessel_j0", "xlog1py", "zeta",
]  # fmt: skip

ERF_SLOPE = 2 / math.sqrt(math.pi)  # At zero.
SQRT_TAU = math.sqrt(math.tau)
ONLY_IN_NAMESPACE = {"function": False, "method": False}


def _real(
    name: str, kernel: Any, derivative: Callable[..., Tensor] | None = None, **parts: Any
) -> Callable[[Tensor], Tensor]:
    """A function of one real number, given its kernel or SciPy's name for it."""
    kernel = special(kernel) if isinstance(kernel, str) else kernel
    return unary(name, kernel, derivative, accepts=REAL, **parts)


def _namespaced(name: str, kernel: Any, derivative: Any = None) -> Callable[[Tensor], Tensor]:
    return _real(name, kernel, derivative, forms=ONLY_IN_NAMESPACE)


erf = _real("erf", "erf", lambda grad, x: grad * ERF_SLOPE * (-x * x).exp(), lowers_to="erf")
erfc = _real("erfc", "erfc", lambda grad, x: grad * -ERF_SLOPE * (-x * x).exp(), lowers_to="erfc")
erfinv = _real("erfinv", "erfinv", lambda grad, x: grad / ERF_SLOPE * x.erfinv().square().exp())
erfcx = _namespaced("erfcx", "erfcx", lambda grad, x, out: grad * (2 * x * out - ERF_SLOPE))
ndtri = _namespaced("ndtri", "ndtri", lambda grad, out: grad * SQRT_TAU * (out * out / 2).exp())
log_ndtr = _namespaced(
    "log_ndtr", "log_ndtr", lambda grad, x, out: grad / SQRT_TAU * (-x * x / 2 - out).exp()
)
entr = _namespaced("entr", "entr", lambda grad, x: grad * -(1 + x.log()))


@namespaced
def ndtr(input: Tensor) -> Tensor:
    """The distribution function of the standard normal distribution."""
    require_real("ndtr", input)
    dtype = float_dtype_of(input)
    return (erfc(upcast(input, dtype) * -math.sqrt(0.5)) / 2).to(dtype)


XLOG1PY = scaled_logarithm("xlog1py", "log1p", 1)


@namespaced
def xlog1py(input: Operand, other: Operand) -> Tensor:
    """`input * log1p(other)`, and 0 where `input` is 0."""
    return XLOG1PY(input, other)


def _lgamma_kernel(xp: Any, x: Any) -> Any:
    return xp.where(x == -math.inf, math.inf, special("gammaln")(xp, x))


def _polygamma_kernel(xp: Any, x: Any, *, order: int) -> Any:
    scale = (-1) ** (order + 1) * special("gamma")(xp, order + 1)
    return scale * special("zeta")(xp, order + 1, x.astype("float64"))


lgamma = _real("lgamma", _lgamma_kernel, lambda grad, x: grad * digamma(x), lowers_to="lgamma")
digamma: Callable[[Tensor], Tensor] = _real("digamma", "psi", lambda grad, x: grad * x.polygamma(1))

POLYGAMMA = Elementwise(
    "polygamma",
    "x",
    kernel=_polygamma_kernel,
    promotion=Promotion.TO_FLOAT,
    accepts=REAL,
    derivatives={"x": lambda grad, x, order: grad * x.polygamma(order + 1)},
)


@operator(method=False)
def polygamma(n: int, input: Tensor) -> Tensor:
    """The `n`-th derivative of `digamma`."""
    if n < 0:
        raise RuntimeError(f"polygamma(n, x) does not support negative n, but got {n}")
    return POLYGAMMA(input, order=n) if n else digamma(input)


@operator(name="polygamma", function=False, inplace=True, out=False)
def _polygamma_method(input: Tensor, n: int) -> Tensor:
    return polygamma(n, input)


@operator(inplace=True)
def mvlgamma(input: Tensor, p: int) -> Tensor:
    """The logarithm of the multivariate gamma function of dimension `p`."""
    if p < 1:
        raise RuntimeError(f"mvlgamma() needs p >= 1, but got {p}")
    dtype = float_dtype_of(input)
    x, steps = widened(dtype, input, input._new_arange(p))
    terms = lgamma(x.unsqueeze(-1) - steps / 2)
    return (terms.sum(-1) + p * (p - 1) / 4 * math.log(math.pi)).to(dtype)


def _incomplete_gamma(name: str, scipy_name: str, sign: int) -> Callable[[Tensor, Tensor], Tensor]:
    primitive = Elementwise(
        name,
        "a, x",
        kernel=special(scipy_name),
        accepts=FLOATING,
        derivatives={
            "a": no_derivative(f"{name} with respect to its first operand"),
            "x": lambda grad, a, x: sign * grad * ((a - 1) * x.log() - x - lgamma(a)).exp(),
        },
    )

    @operator(name=name, inplace=True)
    def regularised(input: Tensor, other: Tensor) -> Tensor:
        """A regularised incomplete gamma function: `igamma` the lower, `igammac` the upper."""
        return primitive(input, other)

    return regularised


igamma = _incomplete_gamma("igamma", "gammainc", 1)
igammac = _incomplete_gamma("igammac", "gammaincc", -1)

ZETA: Elementwise = Elementwise(
    "zeta",
    "s, q",
    kernel=special("zeta"),
    promotion=Promotion.TO_FLOAT,
    accepts=REAL,
    derivatives={
        "s": no_derivative("zeta with respect to its first operand"),
        "q": lambda grad, s, q: grad * -s * ZETA(s + 1, q),
    },
)


@namespaced
def zeta(input: Operand, other: Operand) -> Tensor:
    """Hurwitz's zeta function: the sum of `(k + other) ** -input` over all k from 0."""
    return ZETA(input, other)


def _i1_derivative(grad: Tensor, x: Tensor, out: Tensor) -> Tensor:
    return grad * where(x == 0, 0.5, i0(x) - out / where(x == 0, 1, x))


def _i1e_derivative(grad: Tensor, x: Tensor, out: Tensor) -> Tensor:
    return grad * where(x == 0, 0.5, i0e(x) - out * (x.sign() + 1 / where(x == 0, 1, x)))


i0 = _real("i0", "i0", lambda grad, x: grad * i1(x))
i0e = _namespaced("i0e", "i0e", lambda grad, x, out: grad * (i1e(x) - x.sign() * out))
i1: Callable[[Tensor], Tensor] = _namespaced("i1", "i1", _i1_derivative)
i1e: Callable[[Tensor], Tensor] = _namespaced("i1e", "i1e", _i1e_derivative)

# As in PyTorch, the rest have no gradient.
airy_ai = _namespaced("airy_ai", lambda xp, x: special("airy")(xp, x)[0])
bessel_j0 = _namespaced("bessel_j0", "j0")
bessel_j1 = _namespaced("bessel_j1", "j1")
bessel_y0 = _namespaced("bessel_y0", "y0")
bessel_y1 = _namespaced("bessel_y1", "y1")
modified_bessel_i0 = _namespaced("modified_bessel_i0", "i0")
modified_bessel_i1 = _namespaced("modified_bessel_i1", "i1")
modified_bessel_k0 = _namespaced("modified_bessel_k0", "k0")
modified_bessel_k1 = _namespaced("modified_bessel_k1", "k1")
scaled_modified_bessel_k0 = _namespaced("scaled_modified_bessel_k0", "k0e")
scaled_modified_bessel_k1 = _namespaced("scaled_modified_bessel_k1", "k1e")
spherical_bessel_j0 = _namespaced(
    "spherical_bessel_j0", lambda xp, x: special("spherical_jn")(xp, 0, x)
)


def _polynomials(name: str, formula: Any) -> Callable[[Operand, Operand], Tensor]:
    """A family of polynomials, given a kernel of the degree and the point, or SciPy's name."""
    formula = special(formula) if isinstance(formula, str) else formula

    def kernel(xp: Any, x: Any, n: Any) -> Any:
        degree = xp.where(xp.isfinite(n), n, -1).astype("int64")
        values = formula(xp, xp.maximum(degree, 0), x.astype("float64"))
        return xp.where(degree < 0, 0, values)

    primitive = Elementwise(name, "x, n", kernel=kernel, promotion=Promotion.TO_FLOAT, accepts=REAL)

    @operator(name=name, function=False, method=False)
    def evaluate(x: Operand, n: Operand) -> Tensor:
        """The polynomial of degree `n` at `x`."""
        return primitive(x, n)

    return evaluate


def _chebyshev(kind: str, formula: Any) -> list[Callable[[Operand, Operand], Tensor]]:
    """The polynomials of one kind on [-1, 1], and those shifted to [0, 1]."""
    name = f"chebyshev_polynomial_{kind}"
    shifted = _polynomials(f"shifted_{name}", lambda xp, n, x: formula(xp, n, 2 * x - 1))
    return [_polynomials(name, formula), shifted]


_second_kind = special("eval_chebyu")

chebyshev_polynomial_t, shifted_chebyshev_polynomial_t = _chebyshev("t", special("eval_chebyt"))
chebyshev_polynomial_u, shifted_chebyshev_polynomial_u = _chebyshev("u", _second_kind)
chebyshev_polynomial_v, shifted_chebyshev_polynomial_v = _chebyshev(
    "v", lambda xp, n, x: _second_kind(xp, n, x) - _second_kind(xp, n - 1, x)
)
chebyshev_polynomial_w, shifted_chebyshev_polynomial_w = _chebyshev(
    "w", lambda xp, n, x: _second_kind(xp, n, x) + _second_kind(xp, n - 1, x)
)
hermite_polynomial_h = _polynomials("hermite_polynomial_h", "eval_hermite")
hermite_polynomial_he = _polynomials("hermite_polynomial_he", "eval_hermitenorm")
laguerre_polynomial_l = _polynomials("laguerre_polynomial_l", "eval_laguerre")
legendre_polynomial_p = _polynomials("legendre_polynomial_p", "eval_legendre")
