"""Matrix products in groups of uneven sizes, as a mixture of experts needs.

It is a primitive so that the groups' sizes stay data: one graph serves every routing.
"""

from __future__ import annotations

from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import namespaced
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.core.spec import Spec, common_device, make_spec
from stridewise.eager.hints import Any, DType, Sequence, Tensor
from stridewise.eager.ops.shared.validation import require_floating, require_same_dtype

__all__ = ["grouped_mm"]


def _shape(a: Any, b: Any, groups: int) -> tuple[int, ...]:
    return (*([groups] if a.ndim == b.ndim else []), a.shape[-2], b.shape[-1])


def _rule(a: Spec, b: Spec, ends: Spec) -> Spec:
    if ends.ndim != 1 or ends.dtype is not dtypes.int32:
        raise RuntimeError("grouped_mm: offs must be an int32 tensor of one dimension")
    if any(each.ndim == 3 and each.shape[0] != ends.numel for each in (a, b)):
        raise RuntimeError(f"grouped_mm: {ends.numel} offsets need a stack of as many matrices")
    return make_spec(_shape(a, b, ends.numel), a.dtype, common_device((a, b, ends)))


def _check(xp: Any, specs: Sequence[Spec], position: int, ends: Any) -> None:
    a, b, _ = specs
    length = b.shape[1] if a.ndim == 3 else a.shape[0] if b.ndim == 3 else a.shape[1]
    bounds = [0, *ends.tolist(), length]
    if bounds != sorted(bounds):
        raise RuntimeError(f"grouped_mm: offs must rise from 0 to at most {length}: {bounds[1:-1]}")


def _kernel(xp: Any, a: Any, b: Any, ends: Any) -> Any:
    wide = xp.float64 if a.itemsize == 8 else xp.float32
    result, bounds = xp.zeros(_shape(a, b, len(ends)), wide), [0, *ends.tolist()]

    def product(left: Any, right: Any) -> Any:
        return left.astype(wide, copy=False) @ right.astype(wide, copy=False)

    for group, part in enumerate(map(slice, bounds, bounds[1:])):
        if part.start == part.stop:
            continue
        if b.ndim == 3:
            result[part] = product(a[part], b[group])
        elif a.ndim == 3:
            result[:, part] = product(a[group], b[:, part])
        else:
            result[group] = product(a[:, part], b[part])
    return result


GROUPED_PRODUCT: Primitive = Primitive(
    "grouped_product",
    "a, b, ends",
    rule=_rule,
    kernel=_kernel,
    check=_check,
    checked=slice(2, 3),
    batching="loop",
    derivatives={
        "a": lambda grad, b, ends: GROUPED_PRODUCT(grad, b.mT, ends),
        "b": lambda grad, a, ends: GROUPED_PRODUCT(a.mT, grad, ends),
    },
)


@namespaced
def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: DType | None = None,
) -> Tensor:
    """A product for each group. An operand is a stack of matrices, or one matrix that is cut up.

    offs: where each group ends in the rows of `mat_a`, in the columns of `mat_b`, or if neither is
    a stack, in the dimension that is summed. Results beyond the last group are zero.
    """
    require_floating("grouped_mm", mat_a)
    require_same_dtype("grouped_mm", mat_a, mat_b)
    if bias is not None or out_dtype not in (None, mat_a.dtype):
        raise RuntimeError("grouped_mm: neither a bias nor another out_dtype is supported")
    if not {mat_a.ndim, mat_b.ndim} <= {2, 3} or mat_a.shape[-1] != mat_b.shape[-2]:
        raise RuntimeError(
            f"grouped_mm: cannot multiply {list(mat_a.shape)} by {list(mat_b.shape)}"
        )
    if (offs is None) != (mat_a.ndim == mat_b.ndim == 3):
        raise RuntimeError("grouped_mm: give offs if, and only if, an operand has two dimensions")
    return mat_a.bmm(mat_b) if offs is None else GROUPED_PRODUCT(mat_a, mat_b, offs)
