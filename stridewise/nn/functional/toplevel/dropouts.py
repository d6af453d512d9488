"""The kinds of dropout. A name that ends in an underscore works in place."""

from __future__ import annotations

from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import namespaced, operator
from stridewise.eager.hints import Callable, Tensor
from stridewise.nn import functional as F

__all__ = [
    "alpha_dropout", "alpha_dropout_", "dropout", "dropout_", "feature_alpha_dropout",
    "feature_alpha_dropout_", "feature_dropout", "feature_dropout_", "native_dropout",
]  # fmt: skip

Dropout = Callable[[Tensor, float, bool], Tensor]


def _form(name: str, drop: Callable[[Tensor, float, bool, bool], Tensor]) -> Dropout:
    @operator(name=name, function=False, method=False, out=False)
    def form(input: Tensor, p: float, train: bool) -> Tensor:
        """See `nn.functional`."""
        return drop(input, p, train, name.endswith("_"))

    return form


def _drop_channels(input: Tensor, p: float, train: bool, inplace: bool) -> Tensor:
    if input.ndim < 2:
        raise RuntimeError("feature_dropout needs a batch and channels: at least 2 dimensions")
    if not (train and p):
        return F.dropout(input, p, False)
    scales = F.dropout(input.new_ones(*input.shape[:2], *[1] * (input.ndim - 2)), p)
    return input.mul_(scales) if inplace else input * scales


dropout, dropout_ = _form("dropout", F.dropout), _form("dropout_", F.dropout)
alpha_dropout = _form("alpha_dropout", F.alpha_dropout)
alpha_dropout_ = _form("alpha_dropout_", F.alpha_dropout)
feature_dropout = _form("feature_dropout", _drop_channels)
feature_dropout_ = _form("feature_dropout_", _drop_channels)
feature_alpha_dropout = _form("feature_alpha_dropout", F.feature_alpha_dropout)
feature_alpha_dropout_ = _form("feature_alpha_dropout_", F.feature_alpha_dropout)


@namespaced
def native_dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """`dropout`, and the mask of the elements that it kept."""
    ones = input.new_ones(input.shape, dtype=dtypes.computed_in(input.dtype))
    scales = F.dropout(ones, p, train is not False)
    return (input * scales).to(input.dtype), scales != 0
