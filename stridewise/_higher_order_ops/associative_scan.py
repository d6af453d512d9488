"""All the prefixes of an associative operation, in a logarithmic number of steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stridewise._higher_order_ops._trees import matching, sequences
from stridewise.eager import pytree, upcalls
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.ops.copying.joins import cat, stack

MODES = ("pointwise", "generic")
Leaves = list[Tensor]


def associative_scan(
    combine_fn: Callable[[Any, Any], Any],
    xs: Any,
    dim: int,
    reverse: bool = False,
    combine_mode: str = "pointwise",
) -> Any:
    """`x0, combine_fn(x0, x1), ...` along `dim`. In either mode, `combine_fn` sees one slice."""
    if combine_mode not in MODES:
        raise ValueError(f"associative_scan: combine_mode is one of {MODES}, not {combine_mode!r}")
    leaves, dim = sequences("associative_scan", xs, dim)

    def combine(earlier: Leaves, later: Leaves) -> Leaves:
        first, second = pytree.unflatten(xs, earlier), pytree.unflatten(xs, later)
        what = "the arguments and results of combine_fn"
        return matching("associative_scan", what, combine_fn(first, second), first)

    ordered = [leaf.flip(0) if reverse else leaf for leaf in leaves]
    prefixes = _prefixes(upcalls.vmap(combine), ordered)
    return pytree.unflatten(xs, [(x.flip(0) if reverse else x).movedim(0, dim) for x in prefixes])


def _prefixes(combine: Callable[[Leaves, Leaves], Leaves], xs: Leaves) -> Leaves:
    """Scanning neighbouring pairs gives the odd places, and one more step the even ones."""
    length = len(xs[0])
    if length < 2:
        return [x.clone() for x in xs]
    odd = _prefixes(combine, combine([x[:-1:2] for x in xs], [x[1::2] for x in xs]))
    even = [x[:1] for x in xs]
    if length > 2:
        later = combine([x[: (length - 1) // 2] for x in odd], [x[2::2] for x in xs])
        even = [cat(pair) for pair in zip(even, later)]
    return [*map(_interleaved, even, odd)]


def _interleaved(even: Tensor, odd: Tensor) -> Tensor:
    pairs = stack([even[: len(odd)], odd], 1).flatten(0, 1)
    return pairs if len(even) == len(odd) else cat([pairs, even[-1:]])
