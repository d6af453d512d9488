"""Attention and its gradients, a few queries at a time, so that the scores are never whole.

All operands have the same leading dimensions. A mask is a tensor as large as the scores: a bool
one replaces a score with `fill` where it is false, and a float one is added to it.
"""

from __future__ import annotations

import math

from stridewise.eager.autograd.history import is_tracked
from stridewise.eager.core import dtypes, layout
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.core.spec import Spec, common_device
from stridewise.eager.hints import Any, Iterator, Sequence, Tensor
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.runtime.memory import block_size

LEAST_QUERIES = 2  # Generated code has a lane for each query, so one is served better by matmul.
WIDEST_HEAD = 512  # The blocks of wider heads would not fit in the cache.
BLOCK_SCORES = 1 << 20
LEAST_BLOCK_ROWS = 64  # With fewer, a matrix product spends its time on reading the keys.


def _laid_out_as(model: Spec, width: int) -> Spec:
    """Rows of this width, in the order of the model's: heads that were split need no copy back."""
    shape, last = (*model.shape[:-1], width), len(model.shape) - 1
    outer = sorted(range(last), key=lambda dim: (model.strides[dim] or math.inf, -dim))
    return model.restrided(shape, layout.dense_strides(shape, [last, *outer]))


def _rule(query: Spec, key: Spec, value: Spec, *masks: Spec, **attrs: Any) -> tuple[Spec, ...]:
    common_device([query, key, value, *masks])
    statistic = query.new((*query.shape[:-1], 1))
    return _laid_out_as(query, value.shape[-1]), statistic, statistic


def _gradients_rule(*operands: Spec, **attrs: Any) -> tuple[Spec, ...]:
    return tuple([_laid_out_as(each, each.shape[-1]) for each in operands[:3]])


def _blocks(
    xp: Any, query: Any, key: Any, masks: Sequence[Any], scale: float, causal: bool, fill: float
) -> Iterator[tuple[slice, slice, Any]]:
    """Some queries, the keys that they can see, and their scores."""
    queries, keys = query.shape[-2], key.shape[-2]
    most = block_size(BLOCK_SCORES, query)
    height = max(most // max(math.prod(key.shape[:-1]), 1), LEAST_BLOCK_ROWS)
    for top in range(0, queries, height):
        rows = slice(top, min(top + height, queries))
        seen = slice(0, min(rows.stop, keys) if causal else keys)
        scores = xp.matmul(query[..., rows, :] * scale, key[..., seen, :].swapaxes(-1, -2))
        for mask in (each[..., rows, seen] for each in masks):
            scores = xp.where(mask, scores, fill) if mask.dtype == bool else scores + mask
        if causal:
            is_past = xp.arange(seen.stop) <= xp.arange(rows.start, rows.stop)[:, None]
            scores = xp.where(is_past, scores, -math.inf)
        yield rows, seen, scores


def _attend(
    xp: Any, query: Any, key: Any, value: Any, *masks: Any, scale: float, causal: bool, fill: float
) -> Any:
    result = xp.empty((*query.shape[:-1], value.shape[-1]), query.dtype)
    peaks, totals = (xp.empty((*query.shape[:-1], 1), query.dtype) for _ in range(2))
    for rows, seen, scores in _blocks(xp, query, key, masks, scale, causal, fill):
        peak = scores.max(-1, keepdims=True)
        peaks[..., rows, :] = peak = xp.where(peak == -math.inf, 0, peak)
        scores -= peak
        weights = xp.exp(scores, out=scores)
        totals[..., rows, :] = total = weights.sum(-1, keepdims=True)
        result[..., rows, :] = xp.matmul(weights, value[..., seen, :]) / xp.maximum(total, 1)
    return result, peaks, totals


def _differentiate(
    xp: Any,
    query: Any,
    key: Any,
    value: Any,
    grad: Any,
    peaks: Any,
    totals: Any,
    means: Any,
    *masks: Any,
    scale: float,
    causal: bool,
    fill: float,
) -> Any:
    by_query, by_key, by_value = (xp.zeros(x.shape, x.dtype) for x in (query, key, value))
    for rows, seen, scores in _blocks(xp, query, key, masks, scale, causal, fill):
        weights = xp.exp(scores - peaks[..., rows, :]) / xp.maximum(totals[..., rows, :], 1)
        by_value[..., seen, :] += xp.matmul(weights.swapaxes(-1, -2), grad[..., rows, :])
        by_scores = xp.matmul(grad[..., rows, :], value[..., seen, :].swapaxes(-1, -2))
        by_scores -= means[..., rows, :]
        by_scores *= weights
        for mask in masks:
            if mask.dtype == bool:
                by_scores = xp.where(mask[..., rows, seen], by_scores, 0)
        by_query[..., rows, :] = xp.matmul(by_scores, key[..., seen, :]) * scale
        by_key[..., seen, :] += xp.matmul(by_scores.swapaxes(-1, -2), query[..., rows, :]) * scale
    return by_query, by_key, by_value


def future(scores: Tensor) -> Tensor:
    """Where a key comes after the query."""
    return scores._new_arange(scores.shape[-1]) > scores._new_arange(scores.shape[-2]).unsqueeze(1)


def _derivatives(
    grad: Sequence[Tensor],
    out: Sequence[Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: list[Tensor],
    scale: float,
    causal: bool,
    fill: float,
) -> tuple[Tensor, ...]:
    result, peaks, totals = out
    if not any(map(is_tracked, (grad[0], query, key, value))):
        operands = query, key, value, grad[0], peaks, totals, (grad[0] * result).sum(-1, True)
        return ATTENTION_GRADIENTS.several(*operands, *masks, scale=scale, causal=causal, fill=fill)
    # Gradients that may be differentiated again are written out, with whole scores.
    scores = query @ key.mT * scale
    for mask in masks:
        scores = where(mask, scores, fill) if mask.dtype is dtypes.bool_ else scores + mask
    scores = where(future(scores), -math.inf, scores) if causal else scores
    weights = (scores - peaks.detach()).exp()
    weights = weights / (weights.sum(-1, True) + (totals.detach() == 0))
    by_weights = grad[0] @ value.mT
    by_scores = weights * (by_weights - (by_weights * weights).sum(-1, True)) * scale
    for mask in masks:
        by_scores = where(mask, by_scores, 0) if mask.dtype is dtypes.bool_ else by_scores
    return by_scores @ key, by_scores.mT @ query, weights.mT @ grad[0]


# Besides its result it gives, for each query, the score that was subtracted from all the others
# and the sum of the weights: at least 1, or 0 if it sees no key. These two have no gradient.
ATTENTION = Primitive(
    "attention",
    "query, key, value, *masks",
    rule=_rule,
    kernel=_attend,
    derivatives={"query, key, value": _derivatives},
    batching="leading",
)
# `means` holds, for each query, the dot product of its result with that result's gradient.
ATTENTION_GRADIENTS: Primitive = Primitive(
    "attention_gradients",
    "query, key, value, grad, peaks, totals, means, *masks",
    rule=_gradients_rule,
    kernel=_differentiate,
    batching="leading",
)
