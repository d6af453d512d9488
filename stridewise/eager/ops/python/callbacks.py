"""Calling a Python function on each element. It is slow, and a graph break."""

from __future__ import annotations

from stridewise.eager.capturing.trust import never_trusted
from stridewise.eager.core.declare import method
from stridewise.eager.hints import Any, Callable, Tensor
from stridewise.eager.ops.creation.interchange import as_tensor


def _overwritten(name: str, function: Callable[..., Any], input: Tensor, *others: Tensor) -> Tensor:
    for each in (input, *others):
        if not each.is_cpu or each.dtype is not input.dtype:
            raise TypeError(f"{name}() needs CPU tensors of one dtype")
        if each.requires_grad:
            raise RuntimeError(f"{name}() has no gradient; call it on tensor.detach()")
    columns = [each.expand(input.shape).flatten().tolist() for each in (input, *others)]
    return input.copy_(as_tensor([*map(function, *columns)], input.dtype, "cpu").view(input.shape))


@method
@never_trusted
def apply_(input: Tensor, callable: Callable[[Any], Any]) -> Tensor:
    """Replace each element `x` by `callable(x)`."""
    return _overwritten("apply_", callable, input)


@method
@never_trusted
def map_(input: Tensor, other: Tensor, callable: Callable[[Any, Any], Any]) -> Tensor:
    """As `apply_`, with the matching element of `other` as a second argument."""
    return _overwritten("map_", callable, input, other)


@method
@never_trusted
def map2_(input: Tensor, x: Tensor, y: Tensor, callable: Callable[[Any, Any, Any], Any]) -> Tensor:
    """As `map_`, with two other tensors."""
    return _overwritten("map2_", callable, input, x, y)
