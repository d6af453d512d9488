"""Matrix products."""

from __future__ import annotations

import functools

from stridewise.eager.autograd.history import is_tracked
from stridewise.eager.core import dtypes, layout
from stridewise.eager.core.declare import operator
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.core.spec import Spec, common_device, make_spec
from stridewise.eager.hints import Callable, Number, Tensor
from stridewise.eager.ops.pointwise.arithmetic import conjugate
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.python.settings import MATMUL_PRECISION
from stridewise.eager.ops.reduction.reductions import without_halves
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.eager.ops.shared.validation import require_same_dtype

Multiply = Callable[[Tensor, Tensor], Tensor]

RANKS = {"mm": (2, 2), "bmm": (3, 3), "mv": (2, 1)}
DOUBLES = {dtypes.float32: dtypes.float64, dtypes.complex64: dtypes.complex128}


def _matmul_rule(a: Spec, b: Spec) -> Spec:
    if a.shape[-1] != b.shape[-2]:
        shapes = " and ".join("x".join(map(str, spec.shape)) for spec in (a, b))
        raise RuntimeError(f"mat1 and mat2 shapes cannot be multiplied ({shapes})")
    if a.dtype is not b.dtype:
        names = f"{a.dtype.name} and {b.dtype.name}"
        raise RuntimeError(f"expected both matrices to have the same dtype, but got {names}")
    if a.dtype is dtypes.bool_:
        raise NotImplementedError("matmul is not implemented for bool tensors")
    batch = layout.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return make_spec((*batch, a.shape[-2], b.shape[-1]), a.dtype, common_device([a, b]))


def _laid_out_like(spec: Spec, multiply: Multiply, a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`. A weight is mostly used transposed, and then its gradient needs no copy."""
    return multiply(b.mT, a.mT).mT if spec.strides[-2] < spec.strides[-1] else multiply(a, b)


def _wide_rule(a: Spec, b: Spec, scale: float) -> Spec:
    result = _matmul_rule(a, b)
    return make_spec(result.shape, dtypes.float32, result.device)


def _gradient_of_factor(spec: Spec, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """It stays wide if it has yet to be summed over a batch."""
    is_final = scale == 1 and layout.broadcast_shapes(a.shape[:-2], b.shape[:-2]) == spec.shape[:-2]
    multiply = MATMUL if is_final else functools.partial(WIDE_MATMUL, scale=scale)
    return _laid_out_like(spec, multiply, a.to(spec.dtype), b.to(spec.dtype))


MATMUL: Primitive = Primitive(
    "matmul",
    "a, b",
    rule=_matmul_rule,
    kernel=lambda xp, a, b: xp.matmul(without_halves(a), without_halves(b)),
    derivatives={
        "a": lambda grad, b: MATMUL(grad, conjugate(b).mT),
        "b": lambda grad, a, b_spec: _laid_out_like(b_spec, MATMUL, conjugate(a).mT, grad),
    },
    batching="matmul",
)
# `scale * a @ b` of half types, in float32. cuBLAS does it without wide copies of the factors.
# What follows it must round to their type, so that its gradient is exact in that type.
WIDE_MATMUL: Primitive = Primitive(
    "wide_matmul",
    "a, b",
    rule=_wide_rule,
    kernel=lambda xp, a, b, scale: MATMUL.kernel(xp, a, b) * scale,
    derivatives={
        "a": lambda grad, b, a_spec, scale: _gradient_of_factor(a_spec, grad, b.mT, scale),
        "b": lambda grad, a, b_spec, scale: _gradient_of_factor(b_spec, a.mT, grad, scale),
    },
    batching="matmul",
)


@operator(symbol="matmul")
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """The product of matrices, batches of them, or vectors."""
    if not (isinstance(input, Tensor) and isinstance(other, Tensor)):
        raise TypeError(f"matmul() needs two tensors, not {type(input)} and {type(other)}")
    return _of_any_ranks(_rounded_product, input, other)


def unrounded_matmul(input: Tensor, other: Tensor, scale: Number = 1) -> Tensor:
    """`scale * input @ other`, which for half types is left in float32 for the caller to round."""
    are_halves = input.dtype is other.dtype and input.dtype in dtypes.HALVES
    if are_halves and input.device.type == "cuda" and not isinstance(scale, complex):
        return _of_any_ranks(functools.partial(WIDE_MATMUL, scale=float(scale)), input, other)
    return scaled(matmul(upcast(input), upcast(other)), scale)


def precise_matmul(first: Tensor, *others: Tensor) -> Tensor:
    """`first @ ...` for linear algebra, which in PyTorch ignores the switch for TF32."""
    wide = DOUBLES.get(first.dtype) if first.device.type == "cuda" else None
    if wide is not None and MATMUL_PRECISION.get() != "highest":
        return precise_matmul(*[each.to(wide) for each in (first, *others)]).to(first.dtype)
    for other in others:
        first = first @ other
    return first


def _of_any_ranks(multiply: Multiply, input: Tensor, other: Tensor) -> Tensor:
    if not (input.ndim and other.ndim):
        raise RuntimeError("both arguments to matmul need to be at least 1D")
    if other.ndim == 1:
        return _of_any_ranks(multiply, input, other.unsqueeze(1)).squeeze(-1)
    if input.ndim == 1:
        return _of_any_ranks(multiply, input.unsqueeze(0), other).squeeze(-2)
    if input.ndim > 2 and other.ndim == 2:
        # One large product is faster than a batch, and so is its gradient.
        return multiply(input.flatten(0, -2), other).view(*input.shape[:-1], other.shape[-1])
    return multiply(input, other)


def _rounded_product(input: Tensor, other: Tensor) -> Tensor:
    is_shared = input.ndim == 2 and other.ndim > 2 and is_tracked(input)
    if is_shared and input.dtype is other.dtype and input.dtype in dtypes.HALVES:
        # Its gradient is a sum over the batch, whose terms must not be rounded.
        return unrounded_matmul(input, other).to(input.dtype)
    return MATMUL(input, other)


def _require_ranks(name: str, *operands: tuple[Tensor, int]) -> None:
    for tensor, rank in operands:
        if tensor.ndim != rank:
            raise RuntimeError(f"{name}() needs a {rank}D tensor, but got {list(tensor.shape)}")


def _require_factors(name: str, a: Tensor, b: Tensor) -> None:
    _require_ranks(name, *zip((a, b), RANKS[name]))
    if name == "bmm" and a.shape[0] != b.shape[0]:
        raise RuntimeError(f"bmm() needs batches of one size, but got {len(a)} and {len(b)}")


@operator()
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    _require_factors("mm", input, mat2)
    return matmul(input, mat2)


@operator()
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    _require_factors("bmm", input, mat2)
    return matmul(input, mat2)


@operator()
def mv(input: Tensor, vec: Tensor) -> Tensor:
    _require_factors("mv", input, vec)
    return matmul(input, vec)


@operator()
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    _require_ranks("dot", (input, 1), (tensor, 1))
    return matmul(input, tensor)


@operator()
def vdot(input: Tensor, other: Tensor) -> Tensor:
    """As `dot`, with the first vector conjugated."""
    return dot(conjugate(input), other)


@operator(aliases=["ger"])
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    _require_ranks("outer", (input, 1), (vec2, 1))
    return input.unsqueeze(1) * vec2


def scaled(tensor: Tensor, factor: Number) -> Tensor:
    """Times an `alpha` or a `beta`, which is converted to suit integers."""
    if factor == 1:
        return tensor
    return tensor * (factor if tensor.dtype.kind >= Kind.FLOAT else tensor.new_full((), factor))


def _unrounded(name: str) -> Callable[[Tensor, Tensor, Number], Tensor]:
    def multiply(a: Tensor, b: Tensor, scale: Number) -> Tensor:
        _require_factors(name, a, b)
        return unrounded_matmul(a, b, scale)

    return multiply


def _scaled_outer(a: Tensor, b: Tensor, scale: Number) -> Tensor:
    return scaled(outer(upcast(a), upcast(b)), scale)


def _added(
    name: str,
    multiply: Callable[[Tensor, Tensor, Number], Tensor],
    operands: tuple[Tensor, Tensor, Tensor],
    beta: Number,
    alpha: Number,
) -> Tensor:
    """`beta * input + multiply(a, b, alpha)`, rounded once. A `beta` of zero also cancels NaN."""
    require_same_dtype(name, *operands)
    input, product = upcast(operands[0]), multiply(*operands[1:], alpha)
    if beta == 0:
        input = where(input.new_zeros((), dtype=dtypes.bool_), input, False)
    total = product + scaled(input, beta or 1).expand(product.shape)
    return total.to(operands[0].dtype)


@operator(inplace=True)
def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * mm(mat1, mat2)`."""
    return _added("addmm", _unrounded("mm"), (input, mat1, mat2), beta, alpha)


@operator(inplace=True)
def addmv(
    input: Tensor, mat: Tensor, vec: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * mv(mat, vec)`."""
    return _added("addmv", _unrounded("mv"), (input, mat, vec), beta, alpha)


@operator(inplace=True)
def addr(
    input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * outer(vec1, vec2)`."""
    dtype = dtypes.promote_types(input.dtype, dtypes.promote_types(vec1.dtype, vec2.dtype))
    operands = input.to(dtype), vec1.to(dtype), vec2.to(dtype)
    return _added("addr", _scaled_outer, operands, beta, alpha)


@operator(inplace=True)
def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * bmm(batch1, batch2)`."""
    return _added("baddbmm", _unrounded("bmm"), (input, batch1, batch2), beta, alpha)


def _summed_bmm(batch1: Tensor, batch2: Tensor, scale: Number) -> Tensor:
    products = _unrounded("bmm")(batch1, batch2, 1)
    return scaled(products.sum(0, dtype=products.dtype), scale)


@operator(inplace=True)
def addbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * bmm(batch1, batch2).sum(0)`."""
    return _added("addbmm", _summed_bmm, (input, batch1, batch2), beta, alpha)
