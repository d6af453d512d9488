"""`tensor[...]`: integers and slices make a view, on which tensors and lists then gather."""

from __future__ import annotations

import functools
from types import EllipsisType, NoneType

import numpy as np

from stridewise.eager.autograd.history import is_tracked
from stridewise.eager.capturing.symbols import as_index, is_evidently
from stridewise.eager.core import dtypes, layout
from stridewise.eager.core.declare import FUNCTIONS, method, operator
from stridewise.eager.core.primitive import CACHED_RULES
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.state import local
from stridewise.eager.core.transforms import is_batched
from stridewise.eager.core.writes import refuse_partial_overlap
from stridewise.eager.hints import Any, Iterator, Sequence, Tensor
from stridewise.eager.ops.aliasing.views import (
    EXPAND,
    SELECT,
    SLICE,
    UNSQUEEZE,
    VIEW,
    select_position,
)
from stridewise.eager.ops.copying.copies import COPY
from stridewise.eager.ops.index.gathers import (
    Bounds,
    at_least_vector,
    moved_behind,
    pick_behind,
    put,
)
from stridewise.eager.ops.pointwise.comparison import where

MASKS = (dtypes.bool_, dtypes.uint8)
KEY_PARTS = (Tensor, np.ndarray, list, tuple, range, slice, EllipsisType, NoneType)
LONGEST_KEY = 32
BOUNDS = frozenset({int, NoneType})

_views: dict[tuple[Any, ...], tuple[Spec, int]] = {}  # Each with how far its offset moves.


@method
def __getitem__(input: Tensor, key: Any) -> Tensor:
    shape = input._spec.shape
    if type(key) is int and shape:
        return select_position(input, 0, key)
    is_unwatched = not (local.state.included or input._storage.keys)
    if is_unwatched and (parts := _plain_parts(key)) is not None:
        return _remembered_view(input, key, parts)
    view, indices = _apply_basic(input, key)
    if not indices:
        return EXPAND(input, shape=shape) if view is input else view
    moved, tensors, first = _gathered_dims_first(view, indices)
    picked = pick_behind(first, moved, tensors, Bounds.WRAP)
    spec = _result_spec(picked._spec, first, moved._spec, *[tensor._spec for tensor in tensors])
    return picked if spec is picked._spec else COPY(picked, like=spec)


def _plain_parts(key: Any) -> tuple[Any, ...] | None:
    """A key as something hashable, if it has nothing but ints, their slices, None and `...`."""
    parts = []
    for item in key if type(key) is tuple else (key,):
        if type(item) is slice:
            item = start, stop, step = item.start, item.stop, item.step
            if not (type(start) in BOUNDS and type(stop) in BOUNDS and type(step) in BOUNDS):
                return None
        elif not (type(item) in BOUNDS or item is Ellipsis):
            return None
        parts.append(item)
    return tuple(parts)


def _remembered_view(input: Tensor, key: Any, parts: tuple[Any, ...]) -> Tensor:
    """Stencils slice the same way again and again, and no dispatch key needs to see the steps."""
    known = _views.get((input._spec, parts))
    if known is None:
        view, _ = _apply_basic(input, key)
        view = EXPAND(input, shape=input._spec.shape) if view is input else view
        if len(_views) >= CACHED_RULES:
            _views.clear()
        known = _views[input._spec, parts] = view._spec, view._offset - input._offset
    view = input._alias(known[0], input._offset + known[1])
    view._base = input if input._base is None else input._base
    return view


@functools.lru_cache(CACHED_RULES)
def _result_spec(picked: Spec, first: int, source: Spec, *indices: Spec) -> Spec:
    """PyTorch lays a result out as it would an elementwise one of the source and the indices."""
    rest = source.strides[len(indices) :]
    rank = picked.ndim - len(rest)
    operands = [(*rest[:first], *[0] * rank, *rest[first:])]
    gathered = picked.shape[first:][:rank]
    spaced = (*[1] * first, *gathered, *[1] * (len(rest) - first))
    for index in indices:
        expanded = EXPAND.infer((index,), {"shape": gathered})[0]
        own = VIEW.infer((expanded,), {"shape": spaced})[0]
        operands.append(layout.broadcast_strides(spaced, own.strides, picked.shape))
    order = layout.operand_order(picked.shape, operands)
    if not picked.numel or layout.is_packed(picked.shape, picked.strides, order):
        return picked
    return picked.restrided(picked.shape, layout.dense_strides(picked.shape, order))


@method
def __setitem__(input: Tensor, key: Any, value: Any) -> None:
    if not isinstance(value, (Tensor, bool, int, float, complex)):
        raise TypeError(f"can't assign a {type(value).__name__} to a tensor")
    view, indices = _apply_basic(input, key)
    if not indices:
        if isinstance(value, Tensor) and value.ndim:
            view.copy_(_without_leading_ones(value, view.ndim))
        else:
            view.fill_(value)
        return
    if not isinstance(value, Tensor):
        value = input.new_full((), value)
    assign_at(view, indices, value, accumulate=False)


@method
def __delitem__(input: Tensor, key: Any) -> None:
    raise TypeError("a tensor does not support deleting items")


@method
def __iter__(input: Tensor) -> Iterator[Tensor]:
    if not input.ndim:
        raise TypeError("iteration over a 0-d tensor")
    if is_tracked(input):
        return iter(input.unbind())
    return (input.select(0, index) for index in range(len(input)))


def assign_at(view: Tensor, indices: dict[int, Tensor], value: Tensor, accumulate: bool) -> None:
    """Write `value` where the tensors in `indices`, filed by their first dimension, point."""
    refuse_partial_overlap(view, value)
    value = value.to(view.device) if view.is_cuda and value.numel() == 1 else value
    (dim, mask), *others = indices.items()
    if mask.dtype in MASKS and not others and value.numel() == 1 and not accumulate:
        value = value.view(()).to(view.dtype)
        # One value under one mask needs no positions, so it does not break a graph. Eagerly,
        # it is only worth it if finding the positions would visit every element anyway.
        state = local.state
        if mask.ndim == view.ndim or view.is_meta or state.recorder or state.level:
            _check_mask(view, dim, mask)
            mask = mask.bool().view([*mask.shape, *[1] * (view.ndim - dim - mask.ndim)])
            view.copy_(where(mask, value, view))
            return
    moved, tensors, first = _gathered_dims_first(view, indices)
    rank = max(tensor.ndim for tensor in tensors)
    total = rank + moved.ndim - len(tensors)
    value = _without_leading_ones(value, total)
    if first and 0 < value.ndim <= total:
        value = value.view(*[1] * (total - value.ndim), *value.shape)
        value = value.permute(moved_behind(first, rank, total))
    put(moved, tensors, value, accumulate, in_place=True)


def _without_leading_ones(value: Tensor, rank: int) -> Tensor:
    while value.ndim > rank and value.shape[0] == 1:
        value = SELECT(value, dim=0, index=0)
    return value


def _apply_basic(input: Tensor, key: Any) -> tuple[Tensor, dict[int, Tensor]]:
    """The view that the key's plain parts select, and its tensors by their first dimension."""
    items = [_normalised(item, input) for item in _parts(key)]
    spare = input._spec.ndim - sum(map(_dims_consumed, items))
    if spare < 0:
        raise IndexError(f"too many indices for tensor of dimension {input.ndim}")
    view, dim, indices = input, 0, {}
    for item in items:
        if type(item) is slice:
            view, dim = _slice(view, dim, item), dim + 1
        elif isinstance(item, int):
            view = select_position(view, dim, item)
        elif item is None:
            view, dim = UNSQUEEZE(view, dim=dim), dim + 1
        elif item is Ellipsis:
            dim, spare = dim + spare, 0
        elif item.dtype in MASKS and not item.ndim:
            view, indices[dim], dim = UNSQUEEZE(view, dim=dim), item.view(1), dim + 1
        else:
            indices[dim], dim = item, dim + _dims_consumed(item)
    return view, indices


def _parts(key: Any) -> Sequence[Any]:
    """As in PyTorch, a short list stands for a tuple unless it holds nothing but numbers."""
    if isinstance(key, list) and len(key) < LONGEST_KEY:
        return key if any(isinstance(item, KEY_PARTS) for item in key) else (key,)
    return key if isinstance(key, tuple) else (key,)


def _normalised(item: Any, input: Tensor) -> Any:
    """One part of a key as an int, a slice, None, Ellipsis or a tensor."""
    if type(item) in (int, slice) or item is None or item is Ellipsis:
        return item
    if isinstance(item, (bool, np.bool_, list, tuple, range, np.ndarray)):
        index: Tensor = FUNCTIONS["tensor"](item, device=input.device)
        return index if index.dtype in MASKS else index.long()
    if isinstance(item, Tensor) and (item.ndim or item.dtype in MASKS or is_batched(item)):
        return item.to(input.device) if item.is_cpu and input.is_cuda else item
    if not hasattr(item, "__index__") or (
        isinstance(item, Tensor) and item.dtype.is_floating_point
    ):
        raise IndexError(
            "only integers, slices, ellipsis, None and integer or bool tensors are valid indices "
            f"(got {type(item).__name__})"
        )
    return as_index(item)


def _dims_consumed(item: Any) -> int:
    if isinstance(item, Tensor):
        return item.ndim if item.dtype in MASKS else 1
    return item is not None and item is not Ellipsis


def _slice(view: Tensor, dim: int, item: slice) -> Tensor:
    size = view._spec.shape[dim]
    step = 1 if item.step is None else as_index(item.step)
    if step <= 0:
        raise ValueError("step must be greater than zero; use flip() to reverse a tensor")
    start = 0 if item.start is None else _clamped(as_index(item.start), size)
    stop = size if item.stop is None else _clamped(as_index(item.stop), size)
    length = (stop - start + step - 1) // step if stop >= start else 0
    if step == 1 and is_evidently(length, size):
        return view
    return SLICE(view, dim=dim, start=start, length=length, step=step)


def _clamped(position: int, size: int) -> int:
    if position < 0:
        return position + size if position >= -size else 0
    return position if position <= size else size


def _check_mask(view: Tensor, dim: int, mask: Tensor) -> None:
    if mask.shape != view.shape[dim : dim + mask.ndim]:
        raise IndexError(
            f"The shape of the mask {list(mask.shape)} does not match the shape of the indexed "
            f"tensor {list(view.shape)} at dimension {dim}"
        )


def _gathered_dims_first(
    view: Tensor, indices: dict[int, Tensor]
) -> tuple[Tensor, list[Tensor], int]:
    """The view with its indexed dimensions in front, their indices, and where the result goes.

    As in NumPy, gathered dimensions stay in place if they are adjacent, and otherwise lead.
    """
    by_dim: dict[int, Tensor] = {}
    for dim, index in indices.items():
        if index.dtype in MASKS:
            _check_mask(view, dim, index)
            by_dim.update(enumerate(index.nonzero(as_tuple=True), dim))
        else:
            by_dim[dim] = index
    dims = list(by_dim)
    order = dims + [dim for dim in range(view.ndim) if dim not in by_dim]
    moved = view if order == sorted(order) else view.permute(order)
    # Each sample's own integer, under `vmap`, takes no more part in this than an `int` does.
    spanned = [dim for dim in dims if by_dim[dim].ndim] or dims[:1]
    places = {sum(other < dim for other in order[len(dims) :]) for dim in spanned}
    return moved, list(by_dim.values()), places.pop() if len(places) == 1 else 0


@operator(out=False)
def index_put_(
    input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    """`input[indices] = values`, or `+=` with every duplicate counted. None skips a dimension."""
    key = [slice(None) if index is None else at_least_vector(index) for index in indices]
    view, tensors = _apply_basic(input, tuple(key))
    if not tensors:
        raise IndexError("index_put needs at least one tensor of indices")
    assign_at(view, tensors, values, bool(accumulate))
    return input


@operator(out=False)
def index_put(
    input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    return index_put_(input.clone(), indices, values, accumulate)
