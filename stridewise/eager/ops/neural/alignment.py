"""The recursion of connectionist temporal classification, over all frames in one kernel.

A path stays in its state, moves to the next, or skips one. Each frame is too little work for
a few dozen tensor operations, so eager mode runs the loop on arrays.
"""

from __future__ import annotations

from stridewise.eager.autograd.history import is_tracked
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.hints import Any, Tensor
from stridewise.eager.ops.copying.joins import stack
from stridewise.eager.ops.copying.rearranging import constant_pad_nd
from stridewise.eager.ops.pointwise.comparison import where

IMPOSSIBLE = -1e30  # Stands for the logarithm of zero, which would make gradients NaN.


def shifted(x: Tensor, by: int, fill: float) -> Tensor:
    return constant_pad_nd(x, (by, 0), fill).narrow(-1, 0, x.shape[-1])


def arrivals(totals: Tensor, may_skip: Tensor) -> Tensor:
    """The totals of the three states that lead to each, along a new first dimension."""
    skipping = where(may_skip, shifted(totals, 2, IMPOSSIBLE), IMPOSSIBLE)
    return stack([totals, shifted(totals, 1, IMPOSSIBLE), skipping])


def _totals_kernel(xp: Any, emissions: Any, start: Any, may_skip: Any, is_live: Any) -> Any:
    result, totals = xp.empty_like(emissions, order="C"), start
    ways = xp.full((3, *start.shape), IMPOSSIBLE, emissions.dtype)
    for frame, (emission, live) in enumerate(zip(emissions, is_live)):
        ways[0], ways[1, :, 1:] = totals, totals[:, :-1]
        xp.copyto(ways[2, :, 2:], totals[:, :-2], where=may_skip[:, 2:])
        peak = xp.maximum.reduce(ways)
        arriving = xp.log(xp.add.reduce(xp.exp(ways - peak))) + peak
        totals = result[frame] = xp.where(live, arriving + emission, totals)
    return result


def _totals_derivative(grad: Tensor, out: Tensor, may_skip: Tensor, is_live: Tensor) -> Tensor:
    shares = arrivals(out[:-1], may_skip).softmax(0)
    shares = where(is_live[1:], shares, (out._new_arange(3) == 0).view(3, 1, 1, 1))
    carry_back = _carried_back if is_tracked(grad) or is_tracked(out) else CARRY_BACK
    return where(is_live, carry_back(grad, shares), 0)


def _carry_back_kernel(xp: Any, grad: Any, shares: Any) -> Any:
    result = grad.copy()
    for frame in reversed(range(len(result) - 1)):
        total, (stayed, moved, skipped) = result[frame], shares[:, frame] * result[frame + 1]
        total += stayed
        total[:, :-1] += moved[:, 1:]
        total[:, :-2] += skipped[:, 2:]
    return result


def _carried_back(grad: Tensor, shares: Tensor) -> Tensor:
    """`CARRY_BACK` in tensor operations, for gradients that are differentiated again."""
    totals = [grad[-1]]
    for own, share in zip(grad[:-1].unbind()[::-1], shares.unbind(1)[::-1]):
        parts = enumerate(constant_pad_nd(share * totals[-1], (0, 2)).unbind())
        totals.append(sum((part.narrow(1, by, own.shape[1]) for by, part in parts), own))
    return stack(totals[::-1])


# The log-probability of being in each state after each frame: (frames, batch, states).
PATH_TOTALS = Primitive(
    "path_totals",
    "emissions, start, may_skip, is_live",
    rule=lambda emissions, *others: emissions.new(),
    kernel=_totals_kernel,
    derivatives={"emissions": _totals_derivative},
    batching="loop",
)
# Each frame's gradient, with what the later ones pass back along the three ways.
CARRY_BACK = Primitive(
    "carry_back",
    "grad, shares",
    rule=lambda grad, shares: grad.new(),
    kernel=_carry_back_kernel,
    batching="loop",
)
