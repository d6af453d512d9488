"""Losses for predicting numbers, distributions and distances."""

from __future__ import annotations

import math

from stridewise.eager.capturing import effects
from stridewise.eager.core.declare import namespaced
from stridewise.eager.core.spec import common_dtype
from stridewise.eager.hints import Callable, Tensor
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.eager.ops.shared.validation import Range, require_floating
from stridewise.nn.functional.arguments import floored, promoted, reduced, reduction_of, rounded
from stridewise.nn.functional.distances import pairwise_distance

__all__ = [
    "cosine_embedding_loss", "gaussian_nll_loss", "hinge_embedding_loss", "huber_loss", "kl_div",
    "l1_loss", "margin_ranking_loss", "mse_loss", "poisson_nll_loss", "smooth_l1_loss",
    "triplet_margin_loss", "triplet_margin_with_distance_loss",
]  # fmt: skip

VARIANCE = Range(0, math.inf, ValueError, "var has a negative entry: {}", exempt=math.nan)


def _regression(
    loss: Callable[[Tensor], Tensor],
    input: Tensor,
    target: Tensor,
    reduction: str,
    weight: Tensor | None = None,
    mean_by_weight: bool = True,
) -> Tensor:
    """Reduce a loss that depends only on the error, `input - target`."""
    if input.shape != target.shape:
        message = (
            f"Using a target size ({list(target.shape)}) that is different to the input size "
            f"({list(input.shape)}). They are broadcast, which is likely a mistake."
        )
        effects.warn(message, stacklevel=4)
    dtype = promoted(input, target)
    losses = loss(upcast(input, dtype) - upcast(target, dtype))  # A target may be a mask.
    if weight is None:
        return reduced(losses, reduction, dtype)
    if weight.shape != input.shape:
        raise ValueError("Weights and input must have the same size.")
    if reduction == "mean" and mean_by_weight:
        return rounded((losses * weight).sum() / upcast(weight).sum(), dtype)
    return reduced(losses * weight, reduction, dtype)


def _squared(error: Tensor) -> Tensor:
    require_floating("mse_loss", error)
    return error * error


@namespaced
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The squared error."""
    reduction = reduction_of(reduction, size_average, reduce)
    return _regression(_squared, input, target, reduction, weight)


@namespaced
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The absolute error."""
    reduction = reduction_of(reduction, size_average, reduce)
    return _regression(Tensor.abs, input, target, reduction, weight)


def _huber(error: Tensor, delta: float) -> Tensor:
    require_floating("huber_loss", error)
    slope = error.clamp(-delta, delta)
    return slope * (error - 0.5 * slope)


@namespaced
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """The absolute error, with its corner rounded off within `beta` of zero."""
    reduction = reduction_of(reduction, size_average, reduce)
    if beta < 0:
        raise RuntimeError(f"smooth_l1_loss does not support a negative beta, but got {beta}")
    return _regression(
        lambda error: _huber(error, beta) / beta if beta else error.abs(), input, target, reduction
    )


@namespaced
def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    """Half the squared error within `delta` of zero, and linear beyond."""
    reduction = reduction_of(reduction)
    if delta <= 0:
        raise RuntimeError(f"huber_loss needs a positive delta, but got {delta}")
    return _regression(
        lambda error: _huber(error, delta), input, target, reduction, weight, mean_by_weight=False
    )


@namespaced
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """The terms of the divergence of `exp(input)` from the target. "batchmean" is its true mean."""
    by_batch = reduction == "batchmean"
    reduction = reduction_of("sum" if by_batch else reduction, size_average, reduce)
    if not (input.dtype.is_floating_point and target.dtype.is_floating_point):
        raise RuntimeError("kl_div needs floating-point inputs")
    x, y = upcast(input), upcast(target)
    losses = y.exp() * (y - x) if log_target else y.xlogy(y) - y * x
    if by_batch and input.ndim:
        losses = losses.sum() / input.shape[0]
    return reduced(losses, reduction, promoted(input, target))


@namespaced
def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-8,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The negative log-likelihood of counts. `full` adds Stirling's estimate of `log(target!)`."""
    reduction = reduction_of(reduction, size_average, reduce)
    x, counts = upcast(input), upcast(target)
    losses = x.exp() - counts * x if log_input else x - counts * (x + eps).log()
    if full:
        n = counts.clamp(min=1)
        losses = losses + where(counts <= 1, 0, n * n.log() - n + 0.5 * (2 * math.pi * n).log())
    return reduced(losses, reduction, promoted(input, target))


def _variances(var: Tensor | float, input: Tensor) -> Tensor:
    """The variances in a shape that broadcasts to the input's."""
    if not isinstance(var, Tensor):
        if var < 0:
            raise ValueError(VARIANCE.message.format(var))
        return input.new_full((), var)
    var = upcast(VARIANCE.enforce(var))
    if var.shape != input.shape and var.shape == input.shape[:-1]:
        return var.unsqueeze(-1)
    differing = [size for size, full in zip(var.shape, input.shape) if size != full]
    if var.ndim != input.ndim or differing not in ([], [1]):
        raise ValueError(f"var of size {list(var.shape)} does not fit {list(input.shape)}")
    return var


@namespaced
def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """The negative log-likelihood under normal distributions. `full` adds the constant term."""
    reduction, x = reduction_of(reduction), upcast(input)
    var = floored(_variances(var, x), eps)
    losses = 0.5 * (var.log() + (x - target) ** 2 / var)
    losses = losses + 0.5 * math.log(2 * math.pi) if full else losses
    return reduced(losses, reduction, promoted(input, target))


def _require_one_rank(name: str, *tensors: Tensor) -> None:
    if len({tensor.ndim for tensor in tensors}) > 1:
        shapes = [list(tensor.shape) for tensor in tensors]
        raise RuntimeError(f"{name}: all inputs need the same number of dimensions, not {shapes}")


@namespaced
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The hinge loss for `input1` ranking above `input2` (a target of 1) or below it (-1)."""
    reduction = reduction_of(reduction, size_average, reduce)
    _require_one_rank("margin_ranking_loss", input1, input2, target)
    losses = (float(margin) + -target * (upcast(input1) - upcast(input2))).clamp(min=0)
    return reduced(losses, reduction, common_dtype([input1._spec, input2._spec, target._spec]))


@namespaced
def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The distance for a similar pair (1), and its shortfall from the margin for another (-1)."""
    reduction, x = reduction_of(reduction, size_average, reduce), upcast(input)
    losses = where(target != 1, (float(margin) - x).clamp(min=0), 0) + where(target != -1, x, 0)
    return reduced(losses, reduction, input.dtype)


@namespaced
def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`1 - cosine` for a similar pair (1), and the cosine's excess over the margin for another."""
    reduction = reduction_of(reduction, size_average, reduce)
    if target.ndim > 1 or not input1.ndim == input2.ndim == target.ndim + 1:
        shapes = [list(tensor.shape) for tensor in (input1, input2, target)]
        raise RuntimeError(f"expected two vectors or matrices and a target for each row: {shapes}")
    a, b = upcast(input1), upcast(input2)
    cosine = (a * b).sum(-1) / (((a * a).sum(-1) + 1e-12) * ((b * b).sum(-1) + 1e-12)).sqrt()
    apart = where(target == -1, (cosine - margin).clamp(min=0), 0)
    return reduced(where(target == 1, 1 - cosine, apart), reduction, promoted(input1, input2))


@namespaced
def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """The hinge loss for the positive lying nearer to the anchor than the negative does."""
    reduction, distance = reduction_of(reduction), distance_function or pairwise_distance
    if margin <= 0:
        raise ValueError(f"margin must be greater than 0, got {margin}")
    _require_one_rank("triplet_margin_loss", anchor, positive, negative)
    near, far = distance(anchor, positive), distance(anchor, negative)
    far = far.minimum(distance(positive, negative)) if swap else far
    return reduced((margin + upcast(near) - far).clamp(min=0), reduction, near.dtype)


@namespaced
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`triplet_margin_with_distance_loss` with the p-norm as the distance."""
    loss = triplet_margin_with_distance_loss(
        *map(upcast, (anchor, positive, negative)),
        distance_function=lambda a, b: pairwise_distance(a, b, p, eps),
        margin=margin,
        swap=swap,
        reduction=reduction_of(reduction, size_average, reduce),
    )
    return rounded(loss, promoted(anchor, positive, negative))
