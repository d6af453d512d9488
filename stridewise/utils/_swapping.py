"""Exchanging what two tensor objects hold."""

from __future__ import annotations

from stridewise.eager.core.tensor import Tensor


def swap_tensors(t1: Tensor, t2: Tensor) -> None:
    """Swap two leaves' data, gradients, classes and attributes. Their hooks stay where they are."""
    if not (t1.is_leaf and t2.is_leaf):
        raise RuntimeError("swap_tensors takes only leaves; detach() a result first")
    contents = [(x.data, x.requires_grad, x.grad, type(x), dict(vars(x))) for x in (t2, t1)]
    for tensor, (data, requires_grad, grad, cls, attributes) in zip((t1, t2), contents):
        tensor.requires_grad, tensor.grad = False, None
        tensor.data = data
        tensor.requires_grad, tensor.grad = requires_grad, grad
        tensor.__class__, tensor.__dict__ = cls, attributes
