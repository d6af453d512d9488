"""Layers that compare two batches of vectors."""

from __future__ import annotations

from stridewise.eager.hints import Tensor
from stridewise.nn import functional as F
from stridewise.nn.modules.base.layer import Layer, settings

__all__ = ["CosineSimilarity", "PairwiseDistance"]


@settings
class CosineSimilarity(Layer):
    dim: int = 1
    eps: float = 1e-8
    _shown = ""

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return F.cosine_similarity(x1, x2, self.dim, self.eps)


@settings
class PairwiseDistance(Layer):
    p: float = 2.0
    eps: float = 1e-6
    keepdim: bool = False
    _shown = ""

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return F.pairwise_distance(x1, x2, self.p, self.eps, self.keepdim)
