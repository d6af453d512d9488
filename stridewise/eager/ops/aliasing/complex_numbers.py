"""Complex tensors: their parts, which are views, and their conjugates, which are copies."""

from __future__ import annotations

import math

from stridewise.eager.capturing.effects import note_placement
from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import attribute, function, method, operator
from stridewise.eager.core.elementwise import Elementwise, Ufunc
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.core.spec import Spec, common_device, elementwise_layout, make_spec
from stridewise.eager.hints import Any, Tensor
from stridewise.eager.ops.aliasing.views import restride
from stridewise.eager.ops.copying.copies import unshared
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.shared.promotion import float_dtype_of

PART_DTYPES = (dtypes.float32, dtypes.float64)


@operator(out=False)
def is_complex(input: Tensor) -> bool:
    return input._spec.dtype.is_complex


@operator(out=False)
def is_floating_point(input: Tensor) -> bool:
    return input._spec.dtype.is_floating_point


@operator(out=False)
def is_signed(input: Tensor) -> bool:
    return input._spec.dtype.is_signed


@operator(method=False, out=False)
def view_as_real(input: Tensor) -> Tensor:
    """A view with a new last dimension that holds the real and the imaginary part."""
    if not input.dtype.is_complex:
        raise RuntimeError("view_as_real is only supported for complex tensors")
    strides = (*[2 * stride for stride in input.stride()], 1)
    spec = make_spec((*input.shape, 2), input.dtype.to_real(), input.device, strides)
    return restride(input, spec, 2 * input._offset)


@method
def _view_as_complex(input: Tensor) -> Tensor:
    strides = [stride // 2 for stride in input.stride()[:-1]]
    spec = make_spec(input.shape[:-1], input.dtype.to_complex(), input.device, strides)
    return restride(input, spec, input._offset // 2)


@operator(method=False, out=False)
def view_as_complex(input: Tensor) -> Tensor:
    """A view that reads the last dimension, of size 2, as real and imaginary part."""
    if input.dtype not in PART_DTYPES:
        raise RuntimeError(f"view_as_complex needs float32 or float64, not {input.dtype.name}")
    if input.shape[-1:] != (2,) or input.stride(-1) != 1:
        raise RuntimeError("view_as_complex needs a last dimension of size 2 and stride 1")
    steps = [stride for size, stride in zip(input.shape[:-1], input.stride()) if size != 1]
    note_placement(input)
    if any(step % 2 for step in (*steps, input._offset)):
        raise RuntimeError("view_as_complex needs an even storage offset and even outer strides")
    return _view_as_complex(input)


@operator(method=False, out=False)
def real(input: Tensor) -> Tensor:
    """A view of the real part."""
    return view_as_real(input).select(-1, 0) if input.dtype.is_complex else input


@operator(method=False, out=False)
def imag(input: Tensor) -> Tensor:
    """A view of the imaginary part."""
    if not input.dtype.is_complex:
        raise RuntimeError("imag is not implemented for tensors with non-complex dtypes")
    return view_as_real(input).select(-1, 1)


attribute(real, lambda input, value: real(input).copy_(value))
attribute(imag, lambda input, value: imag(input).copy_(value))


def _complex_rule(real: Spec, imag: Spec) -> Spec:
    if real.dtype is not imag.dtype or real.dtype not in PART_DTYPES:
        raise RuntimeError(
            "the parts of a complex tensor must both be float32 or both float64, not "
            f"{real.dtype.name} and {imag.dtype.name}"
        )
    shape, strides = elementwise_layout((real, imag))
    return make_spec(shape, real.dtype.to_complex(), common_device((real, imag)), strides)


def _complex_kernel(xp: Any, real: Any, imag: Any) -> Any:
    # `real + 1j * imag` would spread an infinity in one part to the other, as NaN.
    shape = xp.broadcast_shapes(real.shape, imag.shape)
    result = xp.empty(shape, xp.promote_types(real.dtype, "complex64"))
    result.real, result.imag = real, imag
    return result


COMPLEX = Primitive(
    "complex",
    "real, imag",
    rule=_complex_rule,
    kernel=_complex_kernel,
    derivatives={"real": lambda grad: real(grad), "imag": lambda grad: imag(grad)},
    batching="broadcasting",
)
CONJ = Elementwise(
    "conj", "x", kernel=Ufunc("conjugate"), derivatives={"x": lambda grad: grad.conj()}
)


@function
def complex(real: Tensor, imag: Tensor) -> Tensor:
    """`real + imag * 1j`."""
    _complex_rule(real._spec, imag._spec)
    return COMPLEX(real, imag)


@function
def polar(abs: Tensor, angle: Tensor) -> Tensor:
    """`abs * exp(angle * 1j)`."""
    _complex_rule(abs._spec, angle._spec)
    abs, angle = unshared(abs), unshared(angle)
    return COMPLEX(abs * angle.cos(), abs * angle.sin())


@operator(out=False)
def conj(input: Tensor) -> Tensor:
    """The complex conjugate, computed at once. A real tensor is its own."""
    return CONJ(input) if input._spec.dtype.is_complex else input


@operator(inplace=True)
def conj_physical(input: Tensor) -> Tensor:
    return conj(input)


@operator(out=False, aliases=["resolve_neg"])
def resolve_conj(input: Tensor) -> Tensor:
    """The tensor itself: no conjugation or negation is ever left pending."""
    return input


@operator(out=False, aliases=["is_neg"])
def is_conj(input: Tensor) -> bool:
    """False: no conjugation or negation is ever left pending."""
    return False


@operator(out=False)
def adjoint(input: Tensor) -> Tensor:
    """The conjugate, with the last two dimensions swapped."""
    return conj(input.mT)


@attribute
def mH(input: Tensor) -> Tensor:
    return adjoint(input)


@attribute
def H(input: Tensor) -> Tensor:
    if input.ndim not in (0, 2):
        raise RuntimeError(f"tensor.H needs a matrix, not a {input.ndim}-D tensor; see tensor.mH")
    return adjoint(input)


@operator()
def angle(input: Tensor) -> Tensor:
    """The argument, in radians: for a real number, pi if it is negative and otherwise 0."""
    if input.dtype.is_complex:
        return imag(input).atan2(real(input))
    x = input.to(float_dtype_of(input))
    return where(x.isnan(), math.nan, where(x < 0, x.sign() * -math.pi, 0))


@operator(inplace=True)
def sgn(input: Tensor) -> Tensor:
    """`input / abs(input)`, and 0 at 0."""
    if not input.dtype.is_complex:
        return input.sign()
    is_zero = input == 0
    return where(is_zero, 0, input / where(is_zero, 1, input.abs()))


@operator(out=False)
def isreal(input: Tensor) -> Tensor:
    if input.dtype.is_complex:
        return imag(input) == 0
    return input.new_ones(input.shape, dtype=dtypes.bool_)
