"""Picking slices along one dimension by indices that are known to be in range.

Resizing an image picks each of a few rows several times. That needs no check, and its adjoint
needs no scatter of single elements.
"""

from __future__ import annotations

from stridewise.eager.core.layout import with_size
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.core.spec import Spec
from stridewise.eager.hints import Any, Tensor
from stridewise.eager.ops.neural.images import image_spec


def _resized(x: Spec, dim: int, length: int) -> Spec:
    return image_spec(with_size(x.shape, dim, length), x)


def _collect_kernel(xp: Any, x: Any, index: Any, *, dim: int, length: int) -> Any:
    """Each round adds one more of the slices that share a destination."""
    result = xp.zeros(with_size(x.shape, dim, length), x.dtype)
    order, counts = xp.argsort(index, kind="stable"), xp.bincount(index, minlength=length)
    starts = xp.cumsum(counts) - counts
    for turn in range(int(counts.max())):
        (places,) = xp.nonzero(counts > turn)
        first, last = int(places[0]), int(places[-1])
        destination = slice(first, last + 1) if len(places) == last + 1 - first else places
        result[*[slice(None)] * dim, destination] += xp.take(x, order[starts[places] + turn], dim)
    return result


def _collect(x: Tensor, index: Tensor, *, dim: int, length: int) -> Tensor:
    return x.new_zeros(with_size(x.shape, dim, length)).index_add(dim, index, x)


RESAMPLE: Primitive = Primitive(
    "resample",
    "x, index",
    rule=lambda x, index, dim: _resized(x, dim, index.numel),
    kernel=lambda xp, x, index, dim: xp.take(x, index, dim),
    decomposition=lambda x, index, dim: x.index_select(dim, index),
    derivatives={
        "x": lambda grad, x_spec, index, dim: COLLECT(
            grad, index, dim=dim, length=x_spec.shape[dim]
        )
    },
    batching="resampling",
)
COLLECT: Primitive = Primitive(
    "collect",
    "x, index",
    rule=lambda x, index, dim, length: _resized(x, dim, length),
    kernel=_collect_kernel,
    decomposition=_collect,
    derivatives={"x": lambda grad, index, dim: RESAMPLE(grad, index, dim=dim)},
    batching="resampling",
)
