"""A softmax over very many classes that spends little on the rare ones (Grave et al.)."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from stridewise.eager import functions
from stridewise.eager.hints import DeviceLike, DType, Sequence, Tensor
from stridewise.nn.modules.container import ModuleList, Sequential
from stridewise.nn.modules.linear import Linear
from stridewise.nn.modules.module import Module

__all__ = ["AdaptiveLogSoftmaxWithLoss"]


class _ASMoutput(NamedTuple):
    output: Tensor  # The log-probability of each target.
    loss: Tensor


class AdaptiveLogSoftmaxWithLoss(Module):
    """Classes go from common to rare, and `cutoffs` divide them into a shortlist and clusters.

    The head scores the shortlist and each cluster as a whole. Each cluster scores its own classes,
    from `div_value` times fewer features than the one before.
    """

    def __init__(
        self,
        in_features: int,
        n_classes: int,
        cutoffs: Sequence[int],
        div_value: float = 4.0,
        head_bias: bool = False,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        bounds = [0, *cutoffs, n_classes]
        if len(bounds) < 3 or bounds != sorted({int(each) for each in bounds}):
            raise ValueError(
                f"cutoffs must be rising integers from 1 to {n_classes - 1}, not {bounds[1:-1]}"
            )
        self.in_features, self.n_classes, self.cutoffs = in_features, n_classes, bounds[1:]
        self.div_value, self.head_bias = div_value, head_bias
        self.shortlist_size, self.n_clusters = bounds[1], len(bounds) - 2
        self.head_size = self.shortlist_size + self.n_clusters
        self.head = Linear(in_features, self.head_size, head_bias, device, dtype)
        self.tail = ModuleList()
        for depth, (start, end) in enumerate(itertools.pairwise(self.cutoffs), 1):
            widths = in_features, int(in_features // div_value**depth), end - start
            layers = [Linear(*sizes, False, device, dtype) for sizes in itertools.pairwise(widths)]
            self.tail.append(Sequential(*layers))

    def reset_parameters(self) -> None:
        for layer in self.modules():
            if isinstance(layer, Linear):
                layer.reset_parameters()

    def forward(self, input_: Tensor, target_: Tensor) -> _ASMoutput:
        if target_.ndim > 1 or not input_.ndim or input_.shape[:-1] != target_.shape:
            raise RuntimeError(
                "expected an input of (batch, features) and a target of (batch), or neither with a "
                f"batch, but got {list(input_.shape)} and {list(target_.shape)}"
            )
        rows, labels = input_.reshape(-1, input_.shape[-1]), target_.flatten()
        if ((labels < 0) | (labels >= self.n_classes)).any():
            raise RuntimeError(f"targets must be from 0 to {self.n_classes - 1}")
        within, entries = rows.new_zeros(len(rows)), labels
        for number, (start, end) in enumerate(itertools.pairwise(self.cutoffs)):
            is_inside = (labels >= start) & (labels < end)
            if len(members := is_inside.nonzero().flatten()):
                chosen = _picked(self.tail[number](rows[members]), labels[members] - start)
                within = within.index_copy(0, members, chosen.to(within.dtype))
                entries = entries.masked_fill(is_inside, self.shortlist_size + number)
        output = (within + _picked(self.head(rows), entries)).view(target_.shape)
        return _ASMoutput(output, -output.mean())

    def log_prob(self, input: Tensor) -> Tensor:
        """Of every class."""
        sizes = [self.shortlist_size, *[1] * self.n_clusters]
        shortlist, *shares = self.head(input).log_softmax(-1).split(sizes, -1)
        rare = [share + tail(input).log_softmax(-1) for share, tail in zip(shares, self.tail)]
        return functions.cat([shortlist, *rare], -1)

    def predict(self, input: Tensor) -> Tensor:
        """The likeliest class. The clusters see only the samples for which the head picks one."""
        best: Tensor = self.head(input).argmax(-1)
        if (is_rare := best >= self.shortlist_size).any():
            best[is_rare] = self.log_prob(input[is_rare]).argmax(-1)
        return best


def _picked(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.log_softmax(1).gather(1, classes.unsqueeze(1)).squeeze(1)
