"""Matrix products."""

from __future__ import annotations

from stridewise.eager import dtypes, layout
from stridewise.eager.declare import operator
from stridewise.eager.hints import Any, Tensor
from stridewise.eager.ops.arithmetic import conjugate
from stridewise.eager.primitive import Primitive
from stridewise.eager.spec import Spec, common_device, make_spec


def _matmul_rule(a: Spec, b: Spec) -> Spec:
    if a.shape[-1] != b.shape[-2]:
        shapes = " and ".join("x".join(map(str, spec.shape)) for spec in (a, b))
        raise RuntimeError(f"mat1 and mat2 shapes cannot be multiplied ({shapes})")
    if a.dtype is not b.dtype:
        raise RuntimeError(
            f"expected both matrices to have the same dtype, but got {a.dtype.name} and {b.dtype.name}"
        )
    if a.dtype is dtypes.bool_:
        raise NotImplementedError("matmul is not implemented for bool tensors")
    batch = layout.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return make_spec((*batch, a.shape[-2], b.shape[-1]), a.dtype, common_device([a, b]))


def _matmul_kernel(xp: Any, a: Any, b: Any) -> Any:
    if dtypes.from_numpy(a.dtype) in dtypes.HALVES:
        a, b = a.astype("float32"), b.astype("float32")
    return xp.matmul(a, b)


MATMUL: Primitive = Primitive(
    "matmul",
    "a, b",
    rule=_matmul_rule,
    kernel=_matmul_kernel,
    derivatives={
        "a": lambda grad, b: MATMUL(grad, conjugate(b).mT),
        "b": lambda grad, a: MATMUL(conjugate(a).mT, grad),
    },
)


@operator(symbol="matmul")
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """The product of matrices, batches of them, or vectors."""
    if not (input.ndim and other.ndim):
        raise RuntimeError("both arguments to matmul need to be at least 1D")
    if other.ndim == 1:
        return matmul(input, other.unsqueeze(1)).squeeze(-1)
    if input.ndim == 1:
        return matmul(input.unsqueeze(0), other).squeeze(-2)
    if input.ndim > 2 and other.ndim == 2:
        # One large product is faster than a batch, and so is its gradient.
        return MATMUL(input.flatten(0, -2), other).view(*input.shape[:-1], other.shape[-1])
    return MATMUL(input, other)
