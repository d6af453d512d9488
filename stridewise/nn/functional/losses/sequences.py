"""The loss for sequences whose alignment with their labels is unknown."""

from __future__ import annotations

import math

from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import namespaced
from stridewise.eager.core.state import local
from stridewise.eager.hints import Dims, Tensor
from stridewise.eager.ops.copying.joins import stack
from stridewise.eager.ops.copying.rearranging import constant_pad_nd
from stridewise.eager.ops.neural.alignment import IMPOSSIBLE, PATH_TOTALS, arrivals, shifted
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.eager.ops.shared.validation import require_floating, within
from stridewise.nn.functional.arguments import reduced, reduction_of

__all__ = ["ctc_loss"]


def _lengths(name: str, lengths: Tensor | Dims, log_probs: Tensor, limit: int) -> Tensor:
    if not isinstance(lengths, Tensor):
        lengths = log_probs.new_tensor(lengths, dtype=dtypes.int64)
    if lengths.dtype.kind is not dtypes.Kind.INTEGER or lengths.numel() != log_probs.shape[1]:
        raise RuntimeError(f"{name} must be {log_probs.shape[1]} integers, one for each sample")
    return within(lengths.to(log_probs.device, dtypes.int64).flatten(), 0, limit, name)


def _padded_targets(targets: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """A row of labels for each sample, with blanks after its end."""
    if targets.ndim == 1:
        counts = lengths.tolist()  # They decide the width of the rows.
        rows = zip(targets.split(counts), counts)
        targets = stack([constant_pad_nd(row, (0, max(counts) - count)) for row, count in rows])
    if targets.ndim != 2 or len(targets) != len(lengths):
        raise RuntimeError(f"expected targets for {len(lengths)} samples: {list(targets.shape)}")
    is_label = targets._new_arange(targets.shape[1]) < lengths.unsqueeze(1)
    return where(is_label, targets.long(), blank)


def _path_totals(log_probs: Tensor, targets: Tensor, is_live: Tensor, blank: int) -> Tensor:
    """The log-probability of ending in each state. The states are the labels, between blanks."""
    pairs = stack([targets, targets.new_full(targets.shape, blank)], 2)
    states = constant_pad_nd(pairs.flatten(1), (1, 0), blank)
    may_skip_blank = states != shifted(states, 2, blank)
    emissions = log_probs.gather(2, states.expand(len(log_probs), *states.shape))
    start = where(states._new_arange(states.shape[1]) == 0, log_probs.new_zeros(()), IMPOSSIBLE)
    totals, emissions = start.expand(states.shape), emissions.clamp(min=IMPOSSIBLE)
    is_plain_eager = not (local.state.recorder or local.state.level)
    if is_plain_eager and emissions.is_cpu and emissions.numel():
        return PATH_TOTALS(emissions, totals, may_skip_blank, is_live)[-1]
    for emission, live in zip(emissions.unbind(), is_live.unbind()):  # A graph rolls this loop.
        totals = where(live, arrivals(totals, may_skip_blank).logsumexp(0) + emission, totals)
    return totals


@namespaced
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Dims,
    target_lengths: Tensor | Dims,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Connectionist temporal classification of log-probabilities of shape (time, batch, class)."""
    reduction = reduction_of(reduction)
    require_floating("ctc_loss", log_probs)
    if log_probs.ndim not in (2, 3) or not 0 <= blank < log_probs.shape[-1]:
        raise RuntimeError(f"ctc_loss: {list(log_probs.shape)} has no class {blank} for the blank")
    x = upcast(log_probs if log_probs.ndim == 3 else log_probs.unsqueeze(1))
    steps = _lengths("input_lengths", input_lengths, x, len(x))
    counts = _lengths("target_lengths", target_lengths, x, targets.shape[-1])
    is_live = (x._new_arange(len(x)).unsqueeze(1) < steps).unsqueeze(2)
    x = where(is_live, x, 0)
    totals = _path_totals(x, _padded_targets(targets, counts, blank), is_live, blank)
    from_end = 2 * counts.unsqueeze(1) - x._new_arange(totals.shape[1])
    losses = -where((from_end == 0) | (from_end == 1), totals, IMPOSSIBLE).logsumexp(1)
    # PyTorch's gradient is the one for logits: it has this term, which a log-softmax cancels.
    mass = x.exp().sum((0, 2))
    infinity = 0 if zero_infinity else math.inf
    losses = where(losses > -IMPOSSIBLE / 2, infinity, losses + (mass - mass.detach()))
    losses = losses / counts.clamp(min=1) if reduction == "mean" else losses
    return reduced(losses.view(log_probs.shape[1:-1]), reduction, log_probs.dtype)
