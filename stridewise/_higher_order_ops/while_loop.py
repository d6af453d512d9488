"""A loop that `vmap` can batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from stridewise._higher_order_ops._trees import matching
from stridewise._higher_order_ops.cond import as_predicate, cond, holds_anywhere
from stridewise.eager import pytree
from stridewise.eager.core.tensor import Tensor


def while_loop(
    cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carried_inputs: Sequence[Any]
) -> Any:
    """Replace the values by `body_fn(*values)` for as long as `cond_fn(*values)` holds."""
    if not isinstance(carried_inputs, (tuple, list)):
        kind = type(carried_inputs).__name__
        raise RuntimeError(f"while_loop: carried_inputs must be a tuple, not {kind}")

    def step(*values: Any) -> Any:
        returned = body_fn(*values)
        returned = (returned,) if isinstance(returned, Tensor) else returned
        leaves = matching("while_loop", "the body's arguments and results", returned, values)
        return pytree.unflatten(values, leaves)

    carried = pytree.map_tensors(Tensor.clone, tuple(carried_inputs))
    while holds_anywhere(pred := as_predicate("while_loop", cond_fn(*carried))):
        carried = cond(pred, step, lambda *values: values, carried)
    return carried
