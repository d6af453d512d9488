"""Matrix products."""

from __future__ import annotations

from stridewise.eager.autograd.history import is_tracked
from stridewise.eager.core import dtypes, layout
from stridewise.eager.core.declare import operator
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.core.spec import Spec, common_device, make_spec
from stridewise.eager.hints import Callable, Number, Tensor
from stridewise.eager.ops.pointwise.arithmetic import conjugate
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.reduction.reductions import without_halves
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.eager.ops.shared.validation import require_same_dtype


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


def _laid_out_like(spec: Spec, a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`. A weight is mostly used transposed, and then its gradient needs no copy."""
    return MATMUL(b.mT, a.mT).mT if spec.strides[-2] < spec.strides[-1] else MATMUL(a, b)


MATMUL: Primitive = Primitive(
    "matmul",
    "a, b",
    rule=_matmul_rule,
    kernel=lambda xp, a, b: xp.matmul(without_halves(a), without_halves(b)),
    derivatives={
        "a": lambda grad, b: MATMUL(grad, conjugate(b).mT),
        "b": lambda grad, a, b_spec: _laid_out_like(b_spec, conjugate(a).mT, grad),
    },
    batching="matmul",
)


@operator(symbol="matmul")
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """The product of matrices, batches of them, or vectors."""
    if not (isinstance(input, Tensor) and isinstance(other, Tensor)):
        raise TypeError(f"matmul() needs two tensors, not {type(input)} and {type(other)}")
    if not (input.ndim and other.ndim):
        raise RuntimeError("both arguments to matmul need to be at least 1D")
    if other.ndim == 1:
        return matmul(input, other.unsqueeze(1)).squeeze(-1)
    if input.ndim == 1:
        return matmul(input.unsqueeze(0), other).squeeze(-2)
    if input.ndim > 2 and other.ndim == 2:
        # One large product is faster than a batch, and so is its gradient.
        return MATMUL(input.flatten(0, -2), other).view(*input.shape[:-1], other.shape[-1])
    is_shared = input.ndim == 2 and other.ndim > 2 and is_tracked(input)
    if is_shared and input.dtype is other.dtype and input.dtype in dtypes.HALVES:
        # Its gradient is a sum over the batch, whose terms must not be rounded.
        return MATMUL(upcast(input), upcast(other)).to(input.dtype)
    return MATMUL(input, other)


def _require_ranks(name: str, *operands: tuple[Tensor, int]) -> None:
    for tensor, rank in operands:
        if tensor.ndim != rank:
            raise RuntimeError(f"{name}() needs a {rank}D tensor, but got {list(tensor.shape)}")


@operator()
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    _require_ranks("mm", (input, 2), (mat2, 2))
    return matmul(input, mat2)


@operator()
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    _require_ranks("bmm", (input, 3), (mat2, 3))
    if input.shape[0] != mat2.shape[0]:
        raise RuntimeError(f"bmm() needs batches of one size, but got {len(input)} and {len(mat2)}")
    return matmul(input, mat2)


@operator()
def mv(input: Tensor, vec: Tensor) -> Tensor:
    _require_ranks("mv", (input, 2), (vec, 1))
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


def _scaled(tensor: Tensor, factor: Number) -> Tensor:
    if factor == 1:
        return tensor
    return tensor * (factor if tensor.dtype.kind >= Kind.FLOAT else tensor.new_full((), factor))


def _added(
    name: str,
    multiply: Callable[[Tensor, Tensor], Tensor],
    operands: tuple[Tensor, Tensor, Tensor],
    beta: Number,
    alpha: Number,
) -> Tensor:
    """`beta * input + alpha * multiply(a, b)`, rounded once. A `beta` of zero also cancels NaN."""
    require_same_dtype(name, *operands)
    input, a, b = map(upcast, operands)
    product = multiply(a, b)
    if beta == 0:
        input = where(input.new_zeros((), dtype=dtypes.bool_), input, False)
    total = _scaled(product, alpha) + _scaled(input, beta or 1).expand(product.shape)
    return total.to(operands[0].dtype)


@operator(inplace=True)
def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * mm(mat1, mat2)`."""
    return _added("addmm", mm, (input, mat1, mat2), beta, alpha)


@operator(inplace=True)
def addmv(
    input: Tensor, mat: Tensor, vec: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * mv(mat, vec)`."""
    return _added("addmv", mv, (input, mat, vec), beta, alpha)


@operator(inplace=True)
def addr(
    input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * outer(vec1, vec2)`."""
    dtype = dtypes.promote_types(input.dtype, dtypes.promote_types(vec1.dtype, vec2.dtype))
    return _added("addr", outer, (input.to(dtype), vec1.to(dtype), vec2.to(dtype)), beta, alpha)


@operator(inplace=True)
def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * bmm(batch1, batch2)`."""
    return _added("baddbmm", bmm, (input, batch1, batch2), beta, alpha)


def _summed_bmm(batch1: Tensor, batch2: Tensor) -> Tensor:
    return bmm(batch1, batch2).sum(0, dtype=batch1.dtype)


@operator(inplace=True)
def addbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * bmm(batch1, batch2).sum(0)`."""
    return _added("addbmm", _summed_bmm, (input, batch1, batch2), beta, alpha)
