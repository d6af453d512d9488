"""Losses for predicting classes."""

from __future__ import annotations

from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import namespaced
from stridewise.eager.hints import Tensor
from stridewise.eager.ops.neural.activations import SOFTPLUS
from stridewise.eager.ops.neural.entropy import (
    BINARY_CROSS_ENTROPY,
    CROSS_ENTROPY,
    PICK_CLASS,
    is_target,
)
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.eager.ops.shared.validation import Range, require_floating, require_same_dtype
from stridewise.nn.functional.arguments import per_channel, reduced, reduction_of
from stridewise.nn.functional.products import linear

__all__ = [
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy",
    "linear_cross_entropy", "multi_margin_loss", "multilabel_margin_loss",
    "multilabel_soft_margin_loss", "nll_loss", "soft_margin_loss",
]  # fmt: skip

PROBABILITY = Range(0, 1, RuntimeError, "probabilities should be between 0 and 1, but got {}")


def _scores(name: str, input: Tensor, weight: Tensor | None) -> Tensor:
    """The input as (batch, classes, ...)."""
    require_floating(name, input)
    require_same_dtype(name, input, weight)
    if not input.ndim:
        raise ValueError(f"{name}: expected 1 or more dimensions, but got 0")
    scores = upcast(input if input.ndim > 1 else input.unsqueeze(0))
    if weight is not None and weight.shape != scores.shape[1:2]:
        raise RuntimeError(
            f"weight tensor should be defined either for all {scores.shape[1]} classes or no "
            f"classes, but got one of shape {list(weight.shape)}"
        )
    return scores


def _labels(input: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    """The targets as (batch, 1, ...). Each must be a class, or the index that is ignored."""
    shape = input.shape if input.ndim > 1 else (1, *input.shape)
    if target.dtype not in (dtypes.int64, dtypes.uint8):
        raise RuntimeError(f"expected class indices of dtype int64, but got {target.dtype.name}")
    batch = target.shape[0] if target.ndim else int(input.ndim == 1)
    if batch != shape[0]:
        raise ValueError(
            f"Expected input batch_size ({shape[0]}) to match target batch_size ({batch})."
        )
    if target.shape[1:] != shape[2:]:
        raise RuntimeError(
            f"Expected target size {[batch, *shape[2:]]}, but got {list(target.shape)}"
        )
    allowed = Range(0, shape[1] - 1, IndexError, "Target {} is out of bounds.", ignore_index)
    return allowed.enforce(target.long()).reshape(batch, 1, *shape[2:])


def _class_weights(weight: Tensor, scores: Tensor) -> Tensor:
    return per_channel(upcast(weight), scores.ndim).expand(scores.shape)


def _over_samples(
    losses: Tensor, counted: Tensor, weights: Tensor | None, input: Tensor, reduction: str
) -> Tensor:
    """Reduce the losses that count. Their mean is over the total weight of their classes."""
    losses = where(counted, losses, 0)
    if reduction == "none":
        result = losses.squeeze(1) if input.ndim > 1 else losses.view(())
    elif reduction == "sum":
        result = losses.sum()
    else:
        result = losses.sum() / (counted if weights is None else where(counted, weights, 0)).sum()
    return result.to(input.dtype)


@namespaced
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The negative of each target's log-probability. Classes lie along the second dimension."""
    reduction = reduction_of(reduction, size_average, reduce)
    scores, labels = _scores("nll_loss", input, weight), _labels(input, target, ignore_index)
    losses, weights = -PICK_CLASS(scores, labels), None
    if weight is not None:
        weights = PICK_CLASS(_class_weights(weight, scores), labels)
        losses = losses * weights
    return _over_samples(losses, labels != ignore_index, weights, input, reduction)


def _soft_cross_entropy(scores: Tensor, shares: Tensor | float, weight: Tensor | None) -> Tensor:
    """The cross-entropy with a distribution over the classes."""
    terms = scores.log_softmax(1) * shares
    terms = terms if weight is None else terms * _class_weights(weight, scores)
    return -terms.sum(1, keepdim=True)


def _hard_cross_entropy(scores: Tensor, labels: Tensor) -> Tensor:
    if not scores.numel():
        return PICK_CLASS(scores, labels)
    # The loss is the same for any shift, so that needs no gradient.
    return CROSS_ENTROPY.several(scores - scores.detach().amax(1, keepdim=True), labels)[0]


@namespaced
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The loss of logits against class indices, or against probabilities of the same shape."""
    reduction = reduction_of(reduction, size_average, reduce)
    if label_smoothing > 1:
        raise RuntimeError(f"label_smoothing must be between 0 and 1, but got {label_smoothing}")
    scores = _scores("cross_entropy", input, weight)
    spread = max(label_smoothing, 0) / max(scores.shape[1], 1)
    if input.shape == target.shape:
        if not target.dtype.is_floating_point or ignore_index >= 0:
            raise RuntimeError("class probabilities must be floating-point, with no ignore_index")
        shares = upcast(target) * (1 - label_smoothing) + spread if spread else target
        losses = _soft_cross_entropy(scores, shares, weight)
        losses = losses.squeeze(1) if input.ndim > 1 else losses.view(())
        return reduced(losses, reduction, dtypes.promote_types(input.dtype, target.dtype))
    labels = _labels(input, target, ignore_index)
    losses, weights = _hard_cross_entropy(scores, labels), None
    if weight is not None:
        weights = PICK_CLASS(_class_weights(weight, scores), labels)
        losses = losses * weights
    if spread:
        losses = losses * (1 - label_smoothing) + _soft_cross_entropy(scores, spread, weight)
    return _over_samples(losses, labels != ignore_index, weights, input, reduction)


@namespaced
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
) -> Tensor:
    """`cross_entropy` of a linear layer's logits. `options` is only a hint on how to chunk it."""
    bias = None if linear_bias is None else linear_bias.flatten()
    logits = linear(input, linear_weight.flatten(0, -2), bias)
    return cross_entropy(
        logits.unflatten(-1, linear_weight.shape[:-1]),
        target,
        weight,
        ignore_index=-100 if ignore_index is None else ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )


def _require_one_shape(input: Tensor, target: Tensor) -> None:
    if input.shape != target.shape:
        raise ValueError(
            f"Target size ({list(target.shape)}) must be the same as input size "
            f"({list(input.shape)})"
        )


def _weighted(losses: Tensor, weight: Tensor | None) -> Tensor:
    return losses if weight is None else losses * weight.to(losses.dtype).expand(losses.shape)


@namespaced
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The loss of probabilities against targets between 0 and 1."""
    reduction = reduction_of(reduction, size_average, reduce)
    _require_one_shape(input, target)
    require_same_dtype("binary_cross_entropy", input, target)
    losses = BINARY_CROSS_ENTROPY(*[upcast(PROBABILITY.enforce(x)) for x in (input, target)])
    return reduced(_weighted(losses, weight), reduction, input.dtype)


def _logistic_losses(x: Tensor, target: Tensor, pos_weight: Tensor | None = None) -> Tensor:
    surprise = SOFTPLUS(-x)
    if pos_weight is not None:
        surprise = surprise * ((upcast(pos_weight) - 1) * target + 1).expand(x.shape)
    return (1 - target) * x + surprise


@namespaced
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy(sigmoid(input), target)`, accurate for logits of any size."""
    reduction = reduction_of(reduction, size_average, reduce)
    _require_one_shape(input, target)
    if not target.dtype.is_floating_point:
        raise RuntimeError(f"expected floating-point targets, but got {target.dtype.name}")
    losses = _logistic_losses(upcast(input), upcast(target), pos_weight)
    return reduced(_weighted(losses, weight), reduction, target.dtype).to(target.dtype)


@namespaced
def soft_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The logistic loss for targets of 1 and -1."""
    reduction = reduction_of(reduction, size_average, reduce)
    x = upcast(input)
    return reduced(SOFTPLUS(-x * target.to(x.dtype).expand(x.shape)), reduction, input.dtype)


@namespaced
def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The mean over the last dimension of each class's own logistic loss."""
    reduction = reduction_of(reduction, size_average, reduce)
    losses = _logistic_losses(upcast(input), upcast(target))
    losses = losses if weight is None else losses * weight
    return reduced(losses.mean(-1), reduction, dtypes.promote_types(input.dtype, target.dtype))


def _rows(name: str, input: Tensor, weight: Tensor | None = None) -> Tensor:
    if input.ndim > 2 or input.shape[-1:] == (0,):
        raise RuntimeError(f"{name} needs a vector or matrix of scores, not {list(input.shape)}")
    return _scores(name, input if input.ndim else input.view(1), weight)


@namespaced
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The hinge loss of the target's score against each of the others."""
    reduction = reduction_of(reduction, size_average, reduce)
    if p not in (1, 2):
        raise ValueError(f"only p == 1 and p == 2 are supported, not {p}")
    scores = _rows("multi_margin_loss", input, weight)
    batch, classes = scores.shape
    if target.dtype is not dtypes.int64 or target.ndim > 1 or target.numel() != batch:
        raise RuntimeError(f"expected {batch} int64 targets, but got {list(target.shape)}")
    allowed = Range(0, classes - 1, RuntimeError, "target {} is out of range")
    labels = allowed.enforce(target).view(batch, 1)
    hinges = (margin - PICK_CLASS(scores, labels) + scores).relu() ** p
    losses = where(is_target(labels, classes), 0, hinges).mean(1, keepdim=True)
    if weight is not None:
        losses = losses * PICK_CLASS(_class_weights(weight, scores), labels)
    return reduced(losses.view(target.shape), reduction, input.dtype)


@namespaced
def multilabel_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The hinge loss of each listed class against each other one. A list ends at its first -1."""
    reduction = reduction_of(reduction, size_average, reduce)
    scores = _rows("multilabel_margin_loss", input)
    classes = scores.shape[1]
    if target.dtype is not dtypes.int64 or (target.shape or (1,)) != (input.shape or (1,)):
        raise RuntimeError(f"expected int64 targets of shape {list(input.shape)}")
    allowed = Range(-1, classes - 1, RuntimeError, "target {} is out of range")
    labels, places = allowed.enforce(target).reshape(scores.shape), target._new_arange(classes)
    listed = places < where(labels < 0, places, classes).amin(1, keepdim=True)
    # How often each class is listed.
    counts = ((labels.unsqueeze(2) == places) & listed.unsqueeze(2)).sum(1)
    hinges = (1 - scores.unsqueeze(2) + scores.unsqueeze(1)).relu()
    pairs = counts.unsqueeze(2) * (counts == 0).unsqueeze(1)
    losses = where(pairs > 0, hinges * pairs, 0).sum((1, 2)) / classes
    return reduced(losses.view(input.shape[:-1]), reduction, input.dtype)
