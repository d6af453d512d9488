"""Linear and bilinear layers."""

from __future__ import annotations

from stridewise.eager.core.declare import namespaced
from stridewise.eager.hints import Tensor
from stridewise.eager.ops.algebra.products import unrounded_matmul
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.eager.ops.shared.validation import require_same_dtype

__all__ = ["bilinear", "linear"]


@namespaced
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`."""
    if bias is None:
        return input.matmul(weight.t())
    require_same_dtype("linear", input, weight, bias)
    product = unrounded_matmul(input, weight.t())
    result = product + bias
    if result._spec.shape != product._spec.shape:
        raise RuntimeError(
            f"linear: a bias of shape {list(bias.shape)} does not fit {list(product.shape)}"
        )
    return result if result.dtype is input.dtype else result.to(input.dtype)


@namespaced
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input1 @ weight[k] @ input2 + bias[k]` for each output `k`."""
    require_same_dtype("bilinear", input1, input2, weight, bias)
    if (
        input1.shape[:-1] != input2.shape[:-1]
        or weight.shape[1:] != input1.shape[-1:] + input2.shape[-1:]
        or (bias is not None and bias.shape != weight.shape[:1])
    ):
        shapes = [list(each.shape) for each in (input1, input2, weight, bias) if each is not None]
        raise RuntimeError(f"bilinear: the shapes of inputs, weight and bias disagree: {shapes}")
    halfway = linear(upcast(input2), upcast(weight).flatten(0, 1))
    halfway = halfway.view(*input1.shape[:-1], *weight.shape[:2])
    result = (halfway * input1.unsqueeze(-2)).sum(-1)
    return (result if bias is None else result + bias).to(input1.dtype)
