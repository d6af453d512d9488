"""Arithmetic on shapes and strides. Strides count elements, and are never negative."""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from stridewise.eager.capturing.symbols import as_index
from stridewise.eager.core import branding

Shape = tuple[int, ...]
Strides = tuple[int, ...]

_INT = frozenset({int})


class MemoryFormat(enum.Enum):
    """The order in which a new tensor's dimensions lie in memory."""

    contiguous_format = enum.auto()
    preserve_format = enum.auto()
    channels_last = enum.auto()
    channels_last_3d = enum.auto()

    def __repr__(self) -> str:
        return f"{branding.package}.{self.name}"

    __str__ = __repr__


CHANNELS_LAST = {4: MemoryFormat.channels_last, 5: MemoryFormat.channels_last_3d}  # By rank.


class Layout(enum.Enum):
    """How a tensor is stored."""

    strided = enum.auto()
    sparse_coo = enum.auto()
    sparse_csr = enum.auto()
    sparse_csc = enum.auto()
    sparse_bsr = enum.auto()
    sparse_bsc = enum.auto()

    def __repr__(self) -> str:
        return f"{branding.package}.{self.name}"

    def __str__(self) -> str:
        return f"torch.{self.name}"  # Programs tell layouts apart by these names.


def wrap_dim(dim: int, rank: int) -> int:
    """Count a negative dimension from the end. A 0-d tensor accepts 0 and -1."""
    dim, limit = operator.index(dim), rank or 1
    if not -limit <= dim < limit:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-limit}, {limit - 1}], "
            f"but got {dim})"
        )
    return dim % limit


def wrap_dims(dims: int | Iterable[int], rank: int) -> tuple[int, ...]:
    if type(dims) is int:
        return (wrap_dim(dims, rank),)
    wrapped = tuple([wrap_dim(dim, rank) for dim in integers((dims,))])
    if len(set(wrapped)) != len(wrapped):
        raise RuntimeError(f"a dim appears multiple times in the list of dims {list(wrapped)}")
    return wrapped


def integers(arguments: Sequence[Any]) -> tuple[int, ...]:
    """Read integers that were passed either one by one or as a single sequence."""
    if len(arguments) == 1 and isinstance(arguments[0], (tuple, list, range)):
        arguments = arguments[0]
    return tuple(arguments if _INT.issuperset(map(type, arguments)) else map(as_index, arguments))


def with_size(shape: Sequence[int], dim: int, size: int) -> Shape:
    """The shape with another size along one dimension, which may be negative."""
    sizes = list(shape)
    sizes[dim] = size
    return tuple(sizes)


def broadcast_shapes(*shapes: Sequence[int]) -> Shape:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            elif size not in (1, result[dim]):
                raise RuntimeError(
                    f"The size of tensor a ({result[dim]}) must match the size of tensor b "
                    f"({size}) at non-singleton dimension {dim}: cannot broadcast shapes "
                    + " and ".join(str(tuple(shape)) for shape in shapes)
                )
    return tuple(result)


def broadcast_strides(shape: Shape, strides: Strides, target: Shape) -> Strides:
    """The strides that read a tensor as if it had the larger shape `target`."""
    extra = len(target) - len(shape)
    kept = zip(shape, strides, target[extra:])
    return (0,) * extra + tuple([stride if size == full else 0 for size, stride, full in kept])


def dense_strides(shape: Shape, order: Iterable[int]) -> Strides:
    """The strides of a tensor without gaps, whose dimensions lie in `order`, innermost first."""
    strides, step = [0] * len(shape), 1
    for dim in order:
        strides[dim] = step
        step *= shape[dim] or 1
    return tuple(strides)


@functools.lru_cache(1024)
def contiguous_strides(shape: Shape) -> Strides:
    return dense_strides(shape, reversed(range(len(shape))))


def format_order(memory_format: MemoryFormat, rank: int) -> list[int] | None:
    """The order of dimensions that a format means, or None if it has none for this rank."""
    if memory_format not in CHANNELS_LAST.values():
        return list(reversed(range(rank)))
    return [1, *range(rank - 1, 1, -1), 0] if CHANNELS_LAST.get(rank) is memory_format else None


def is_packed(shape: Shape, strides: Strides, order: Iterable[int]) -> bool:
    """Whether elements lie without gaps in `order`. The stride of a size of 1 is irrelevant."""
    step = 1
    for dim in order:
        if shape[dim] != 1 and strides[dim] != step:
            return False
        step *= shape[dim]
    return True


def span(shape: Shape, strides: Strides) -> int:
    """The number of elements from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides))


def may_overlap_itself(shape: Shape, strides: Strides) -> bool:
    """False if no two indices can name the same element."""
    reach = 0
    for size, stride in sorted(zip(shape, strides), key=operator.itemgetter(1)):
        if size > 1 and stride <= reach:
            return 0 not in shape
        reach += (size - 1) * stride
    return False


def operand_order(shape: Shape, operands: Sequence[Strides]) -> list[int]:
    """Order dimensions as the operands do, innermost first. The first with an opinion wins."""

    def compare(first: int, second: int) -> int:
        for strides in operands:
            if strides[first] and strides[second]:
                if strides[first] != strides[second]:
                    return strides[first] - strides[second]
                if shape[first] > shape[second]:
                    return 1
        return 0

    # Broadcast dimensions make the order partial, so it must be this very sort to match PyTorch.
    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for earlier in reversed(range(start)):
            verdict = compare(order[earlier], order[moving])
            if verdict < 0:
                break
            if verdict > 0:
                order[earlier], order[moving] = order[moving], order[earlier]
                moving = earlier
    return order


def infer_shape(shape: Shape, numel: int) -> Shape:
    """Fill in the one size that may be given as -1."""
    known = math.prod([size for size in shape if size != -1])
    if shape.count(-1) > 1:
        raise RuntimeError("only one dimension can be inferred")
    if any(size < -1 for size in shape):
        raise RuntimeError(f"invalid shape dimension {min(shape)}")
    if -1 in shape and known == numel == 0:
        raise RuntimeError(f"cannot reshape 0 elements into {list(shape)}: the -1 is ambiguous")
    if -1 in shape and known and numel % known == 0:
        return tuple([numel // known if size == -1 else size for size in shape])
    if -1 in shape or known != numel:
        raise RuntimeError(f"shape '{list(shape)}' is invalid for input of size {numel}")
    return shape


def view_strides(shape: Shape, strides: Strides, target: Shape) -> Strides | None:
    """The strides that show the same elements, in order, as `target`; None if there are none.

    The source falls into runs of dimensions that are contiguous among themselves. Each run
    can be cut up freely, but no new dimension can cross from one run to the next.
    """
    if 0 in shape or not shape:
        return strides if shape == target else contiguous_strides(target)
    runs: list[tuple[int, int]] = []  # (elements, stride), innermost first.
    for size, stride in zip(reversed(shape), reversed(strides)):
        if runs and (size == 1 or stride == math.prod(runs[-1])):
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        else:
            runs.append((size, stride))
    result, remaining = [], list(target)
    for elements, stride in runs:
        covered = 1
        while remaining and (covered < elements or remaining[-1] == 1):
            result.append(covered * stride)
            covered *= remaining.pop()
        if covered != elements:
            return None
    return tuple(reversed(result))


def suggested_format(shape: Shape, strides: Strides) -> MemoryFormat:
    """The format that strides resemble, gaps or not. Where it is ambiguous, contiguous wins."""
    candidate = CHANNELS_LAST.get(len(shape))
    if candidate is None or 0 in shape or not strides[1]:
        return MemoryFormat.contiguous_format
    reach = 0
    for dim in format_order(candidate, len(shape)) or ():
        if strides[dim] < reach or (dim == 0 and reach == strides[1]):
            return MemoryFormat.contiguous_format
        reach = strides[dim] * shape[dim]
    return candidate
