"""Finding the formula for two distributions, by their classes."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TypeVar

from stridewise.distributions.distribution import Distribution
from stridewise.eager.hints import Tensor

Formula = Callable[..., Tensor]
Pair = tuple[type, type]
F = TypeVar("F", bound=Formula)

_KL_REGISTRY: dict[Pair, Formula] = {}
_chosen: dict[Pair, Formula] = {}


def register_kl(type_p: type, type_q: type) -> Callable[[F], F]:
    """Decorate a function of `p` and `q`. It serves subclasses too, unless they have their own."""
    for cls in (type_p, type_q):
        if not (isinstance(cls, type) and issubclass(cls, Distribution)):
            raise TypeError(f"expected a subclass of Distribution, not {cls!r}")

    def register(formula: F) -> F:
        _KL_REGISTRY[type_p, type_q] = formula
        _chosen.clear()
        return formula

    return register


def _most_specific(pairs: list[Pair], first: int) -> Pair:
    """The class at position `first` decides, and the other breaks ties."""
    best = pairs[0]
    for pair in pairs[1:]:
        side = 1 - first if pair[first] is best[first] else first
        if issubclass(pair[side], best[side]):
            best = pair
    return best


def _choose(type_p: type, type_q: type) -> Formula:
    names = f"{type_p.__name__} and {type_q.__name__}"
    pairs = [(p, q) for p, q in _KL_REGISTRY if issubclass(type_p, p) and issubclass(type_q, q)]
    if not pairs:
        raise NotImplementedError(f"no KL divergence is registered for {names}")
    by_p, by_q = _most_specific(pairs, 0), _most_specific(pairs, 1)
    if _KL_REGISTRY[by_p] is not _KL_REGISTRY[by_q]:
        remedy = f"register_kl({by_p[0].__name__}, {by_q[1].__name__})"
        message = f"the KL divergence of {names} is ambiguous; settle it with {remedy}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return _KL_REGISTRY[by_p]


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The mean of `p.log_prob(x) - q.log_prob(x)` over samples of `p`, for each of the batch."""
    pair = type(p), type(q)
    formula = _chosen.get(pair)
    if formula is None:
        formula = _chosen[pair] = _choose(*pair)
    return formula(p, q)
