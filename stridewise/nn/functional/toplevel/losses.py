"""The losses. `reduction` is 0 for none, 1 for the mean and 2 for the sum."""

from __future__ import annotations

from stridewise.eager.core.declare import namespaced
from stridewise.eager.hints import Dims, Tensor
from stridewise.nn import functional as F
from stridewise.nn.functional.toplevel.numbering import REDUCTIONS, named

__all__ = [
    "binary_cross_entropy_with_logits", "cosine_embedding_loss", "ctc_loss", "hinge_embedding_loss",
    "kl_div", "margin_ranking_loss", "poisson_nll_loss", "triplet_margin_loss",
]  # fmt: skip


@namespaced
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: int = 0,
) -> Tensor:
    how = named(REDUCTIONS, reduction)
    return F.binary_cross_entropy_with_logits(
        input, target, weight, reduction=how, pos_weight=pos_weight
    )


@namespaced
def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, reduction: int = 0
) -> Tensor:
    how = named(REDUCTIONS, reduction)
    return F.cosine_embedding_loss(input1, input2, target, margin, reduction=how)


@namespaced
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Dims,
    target_lengths: Tensor | Dims,
    blank: int = 0,
    reduction: int = 0,
    zero_infinity: bool = False,
) -> Tensor:
    how = named(REDUCTIONS, reduction)
    return F.ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, how, zero_infinity)


@namespaced
def hinge_embedding_loss(
    input: Tensor, target: Tensor, margin: float = 1.0, reduction: int = 0
) -> Tensor:
    return F.hinge_embedding_loss(input, target, margin, reduction=named(REDUCTIONS, reduction))


@namespaced
def kl_div(
    input: Tensor, target: Tensor, reduction: int = 0, *, log_target: bool = False
) -> Tensor:
    return F.kl_div(input, target, reduction=named(REDUCTIONS, reduction), log_target=log_target)


@namespaced
def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, reduction: int = 0
) -> Tensor:
    how = named(REDUCTIONS, reduction)
    return F.margin_ranking_loss(input1, input2, target, margin, reduction=how)


@namespaced
def poisson_nll_loss(
    input: Tensor, target: Tensor, log_input: bool, full: bool, eps: float, reduction: int
) -> Tensor:
    how = named(REDUCTIONS, reduction)
    return F.poisson_nll_loss(input, target, log_input, full, eps=eps, reduction=how)


@namespaced
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: int = 0,
) -> Tensor:
    how = named(REDUCTIONS, reduction)
    return F.triplet_margin_loss(anchor, positive, negative, margin, p, eps, swap, reduction=how)
