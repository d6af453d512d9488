"""A loop along a dimension that carries a state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stridewise._higher_order_ops._trees import matching, sequences
from stridewise.eager import pytree
from stridewise.eager.ops.copying.joins import stack


def scan(
    combine_fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    *,
    dim: int = 0,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Repeat `carry, y = combine_fn(carry, x)` for each slice: the last carry, and all `y`."""
    leaves, dim = sequences("scan", xs, dim)
    slices = list(zip(*[leaf.unbind() for leaf in leaves]))
    if not slices:
        raise RuntimeError("scan: xs must not be empty along the dimension")
    carry, ys = init, []
    for each in slices[::-1] if reverse else slices:
        returned = combine_fn(carry, pytree.unflatten(xs, each))
        if not (isinstance(returned, (tuple, list)) and len(returned) == 2):
            raise RuntimeError("scan: combine_fn must return a pair (carry, y)")
        carry = pytree.unflatten(init, matching("scan", "the carries", returned[0], init))
        ys.append(returned[1])
    columns = zip(*map(pytree.flatten, ys[::-1] if reverse else ys))
    stacked = [None if column[0] is None else stack(column) for column in columns]
    placed = [y.movedim(0, dim) if y is not None and dim < y.ndim else y for y in stacked]
    return carry, pytree.unflatten(ys[0], placed)
