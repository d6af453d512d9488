"""The primitives behind the classification losses.

Scores have the shape (batch, classes, ...), and everything else (batch, 1, ...). A target that is
not a class picks nothing. Eager kernels index by the target, and decompositions compare it with
every class, so that they fuse with the other work on a row.
"""

from __future__ import annotations

from stridewise.eager.core.elementwise import FLOATING, Elementwise
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.core.spec import Spec, common_device
from stridewise.eager.hints import Any, Tensor
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.reduction.reductions import SUM

LEAST_LOGARITHM = -100  # PyTorch's floor, which keeps a certain but wrong prediction finite.


def is_target(target: Tensor, classes: int) -> Tensor:
    """The one-hot form of the targets, as booleans."""
    labels = target._new_arange(classes).view(classes, *[1] * (target.ndim - 2))
    return labels == target


def _row_rule(x: Spec, target: Spec) -> Spec:
    common_device([x, target])
    return x.new(target.shape)


def _pick_kernel(xp: Any, x: Any, target: Any) -> Any:
    if not x.size:
        return xp.zeros(target.shape, x.dtype)
    valid = xp.clip(target, 0, x.shape[1] - 1)
    return xp.where(valid == target, xp.take_along_axis(x, valid, 1), 0)


def _pick(x: Tensor, target: Tensor) -> Tensor:
    return where(is_target(target, x.shape[1]), x, 0).sum(1, keepdim=True)


PICK_CLASS = Primitive(
    "pick_class",
    "x, target",
    rule=_row_rule,
    kernel=_pick_kernel,
    decomposition=_pick,
    derivatives={
        "x": lambda grad, x_spec, target: where(is_target(target, x_spec.shape[1]), grad, 0)
    },
    batching="rows",
)


def _cross_entropy_kernel(xp: Any, x: Any, target: Any) -> tuple[Any, Any]:
    total = SUM.kernel(xp, xp.exp(x), dims=(1,), keepdim=True)
    return xp.log(total) - _pick_kernel(xp, x, target), total


def _cross_entropy(x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    total = x.exp().sum(1, keepdim=True)
    return total.log() - _pick(x, target), total


def _cross_entropy_derivative(
    grad: tuple[Tensor, Tensor], x: Tensor, target: Tensor, out: tuple[Tensor, Tensor]
) -> Tensor:
    by_loss, by_total = grad
    return CROSS_ENTROPY_GRADIENT(x, target, by_loss / out[1] + by_total, by_loss)


# Each row's loss, and its sum of `exp(x)`. The caller shifts rows so that exp cannot overflow.
CROSS_ENTROPY = Primitive(
    "cross_entropy",
    "x, target",
    rule=lambda x, target: (_row_rule(x, target),) * 2,
    kernel=_cross_entropy_kernel,
    decomposition=_cross_entropy,
    derivatives={"x": _cross_entropy_derivative},
    batching="rows",
)


def _gradient_kernel(xp: Any, x: Any, target: Any, scale: Any, amount: Any) -> Any:
    result = xp.exp(x)
    result *= scale
    valid = xp.clip(target, 0, x.shape[1] - 1)
    lowered = xp.take_along_axis(result, valid, 1) - xp.where(valid == target, amount, 0)
    xp.put_along_axis(result, valid, lowered, 1)
    return result


def _gradient(x: Tensor, target: Tensor, scale: Tensor, amount: Tensor) -> Tensor:
    return x.exp() * scale - where(is_target(target, x.shape[1]), amount, 0)


# A multiple of the softmax, less an amount at the target.
CROSS_ENTROPY_GRADIENT = Primitive(
    "cross_entropy_gradient",
    "x, target, scale, amount",
    rule=lambda x, *rest: x.new(),
    kernel=_gradient_kernel,
    decomposition=_gradient,
    derivatives={
        "x": lambda grad, x, scale: grad * x.exp() * scale,
        "scale": lambda grad, x: grad * x.exp(),
        "amount": lambda grad, target: -PICK_CLASS(grad, target),
    },
    batching="rows",
)


def _binary_kernel(xp: Any, x: Any, target: Any) -> Any:
    no, yes = xp.maximum(xp.log1p(-x), LEAST_LOGARITHM), xp.maximum(xp.log(x), LEAST_LOGARITHM)
    return (target - 1) * no - target * yes


def _binary(x: Tensor, target: Tensor) -> Tensor:
    no, yes = (-x).log1p().clamp(min=LEAST_LOGARITHM), x.log().clamp(min=LEAST_LOGARITHM)
    return (target - 1) * no - target * yes


BINARY_CROSS_ENTROPY = Elementwise(
    "binary_cross_entropy",
    "x, target",
    kernel=_binary_kernel,
    accepts=FLOATING,
    decomposition=_binary,
    derivatives={
        "x": lambda grad, x, target: grad * (x - target) / ((1 - x) * x).clamp(min=1e-12),
        "target": lambda grad, x: grad * ((-x).log1p() - x.log()),
    },
)
