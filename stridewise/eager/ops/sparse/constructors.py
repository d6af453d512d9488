"""Making sparse tensors of indices and values, which they share.

Indices that lead out of bounds are always refused. Checking invariants also refuses disorder.
"""

from __future__ import annotations

import math
import operator as arithmetic

from stridewise.eager.capturing.effects import Setting
from stridewise.eager.capturing.trust import watched
from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import operator
from stridewise.eager.hints import Any, DeviceLike, DType, Layout, Sequence, Size, Tensor
from stridewise.eager.ops.copying.joins import cat, stack
from stridewise.eager.ops.creation.interchange import as_tensor
from stridewise.eager.ops.sparse import structure
from stridewise.eager.ops.sparse.caching import derived
from stridewise.eager.ops.sparse.patterns import (
    BLOCKED,
    BY_COLUMNS,
    BY_ROWS,
    COO,
    Pattern,
    compressed_pattern,
    coo_pattern,
)
from stridewise.eager.ops.sparse.tensor import SparseTensor, around, coo

constructor = operator(method=False, out=False, verbatim=True)
checks_invariants = Setting(False)


def _sizes(size: Sequence[int]) -> Size:
    shape = Size([arithmetic.index(each) for each in size])
    if min(shape, default=0) < 0:
        raise RuntimeError(f"a sparse tensor cannot have the negative size {list(shape)}")
    if math.prod(shape) >= 2**63:
        raise RuntimeError(f"a sparse tensor of size {list(shape)} has too many elements to count")
    return shape


def _dense(name: str, data: Any, dtype: DType | None, device: DeviceLike) -> Tensor:
    tensor = as_tensor(data, dtype, device)
    if tensor.layout is not Layout.strided:
        raise RuntimeError(f"the {name} of a sparse tensor must be dense, not {tensor.layout.name}")
    return tensor


def pattern_of_coo(
    indices: Tensor, values: Tensor, size: Sequence[int] | None, is_coalesced: bool
) -> Pattern:
    """It checks all but the values of the indices."""
    if indices.ndim != 2 or indices.dtype is not dtypes.int64:
        raise RuntimeError(
            f"indices must be int64, and sparse_dim x nnz, not {list(indices.shape)}"
        )
    if not values.ndim or values.shape[0] != indices.shape[1]:
        raise RuntimeError(
            f"indices and values must have the same nnz, but have the shapes {list(indices.shape)} "
            f"and {list(values.shape)}"
        )
    if size is None:
        greatest = indices.amax(1).tolist() if indices.numel() else [-1] * indices.shape[0]
        size = [*[max(index + 1, 0) for index in greatest], *values.shape[1:]]
    shape, rank = _sizes(size), indices.shape[0]
    if len(shape) < rank or shape[rank:] != values.shape[1:]:
        raise RuntimeError(
            f"the size {list(shape)} must have {rank} sparse dimensions, and then those of a "
            f"value, {list(values.shape[1:])}"
        )
    return coo_pattern(indices, shape, is_coalesced)


def pattern_of_compressed(
    layout: Layout, starts: Tensor, others: Tensor, values: Tensor, size: Sequence[int] | None
) -> Pattern:
    """It checks all but the values of the indices."""
    if layout not in BY_ROWS + BY_COLUMNS:
        raise RuntimeError(f"expected a compressed sparse layout, but got {layout}")
    if starts.dtype is not others.dtype or starts.dtype not in (dtypes.int32, dtypes.int64):
        kinds = f"{starts.dtype.name} and {others.dtype.name}"
        raise RuntimeError(f"the two kinds of indices must both be int32 or int64, not {kinds}")
    rank, is_blocked = others.ndim, layout in BLOCKED
    block = tuple(values.shape[rank : rank + 2]) if is_blocked else ()
    fits = rank and starts.ndim == rank and starts.shape[:-1] == others.shape[:-1]
    if not (fits and values.shape[:rank] == others.shape and len(block) == 2 * is_blocked):
        shapes = ", ".join([str(list(each.shape)) for each in (starts, others, values)])
        raise RuntimeError(f"the indices and values of a {layout.name} tensor disagree: {shapes}")
    if 0 in block or not starts.shape[-1]:
        raise RuntimeError("neither a block nor the compressed indices can be empty")
    batch, dense, steps = others.shape[:-1], values.shape[rank + len(block) :], block or (1, 1)
    counts = [starts.shape[-1] - 1, 0]
    if size is None:
        counts[1] = max(int(others.max()) + 1, 0) if others.numel() else 0
    elif len(size) > rank:
        plain = int(layout in BY_ROWS)
        counts[1] = size[rank - 1 + plain] // steps[plain]
    rows, columns = counts if layout in BY_ROWS else counts[::-1]
    shape = _sizes([*batch, rows * steps[0], columns * steps[1], *dense])
    if size is not None and _sizes(size) != shape:
        raise RuntimeError(
            f"the indices and values of a {layout.name} tensor do not fit the size {list(size)}, "
            f"but would fit {list(shape)}"
        )
    return compressed_pattern(layout, shape, starts, others, block)


def _finished(
    pattern: Pattern, values: Tensor, requires_grad: bool, check_invariants: bool | None
) -> Tensor:
    is_strict = checks_invariants.get() if check_invariants is None else check_invariants
    pattern.check()
    if is_strict and pattern.is_coalesced:
        derived(structure.check_order, pattern.parts, pattern.grid)
    tensor = around(pattern, values)
    return tensor.requires_grad_() if requires_grad else tensor


@constructor
@watched
def sparse_coo_tensor(
    indices: Any = None,
    values: Any = None,
    size: Sequence[int] | None = None,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    pin_memory: bool = False,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
    is_coalesced: bool | None = None,
) -> Tensor:
    """A sparse tensor with a column of `indices` for each of the `values`. Duplicates add up."""
    if values is None:
        shape = indices if size is None else size
        if shape is None or (indices is not None and size is not None):
            raise TypeError("sparse_coo_tensor() needs indices and values, or only a size")
        empty = as_tensor([], dtype, device)._new_sparse_zeros(shape, COO)
        return empty.requires_grad_(requires_grad)
    values = _dense("values", values, dtype, device)
    indices = _dense("indices", indices, dtypes.int64, values.device)
    values = values if values.ndim else values.view(1)
    pattern = pattern_of_coo(indices, values, size, bool(is_coalesced))
    return _finished(pattern, values, requires_grad, check_invariants)


@constructor
@watched
def sparse_compressed_tensor(
    compressed_indices: Any,
    plain_indices: Any,
    values: Any,
    size: Sequence[int] | None = None,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: DeviceLike = None,
    pin_memory: bool = False,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
) -> Tensor:
    """A sparse tensor in one of the four compressed layouts."""
    if layout is None:
        raise RuntimeError("sparse_compressed_tensor() needs a layout")
    values = _dense("values", values, dtype, device)
    starts = _dense("indices", compressed_indices, None, values.device)
    others = _dense("indices", plain_indices, None, values.device)
    if not (others.numel() or isinstance(plain_indices, Tensor)):
        others = others.to(starts.dtype)
    pattern = pattern_of_compressed(layout, starts, others, values, size)
    return _finished(pattern, values, requires_grad, check_invariants)


def _in_layout(own: Layout, arguments: Sequence[Any], options: dict[str, Any]) -> Tensor:
    if options.pop("layout", None) not in (None, own):
        raise RuntimeError(f"{own.name}_tensor() makes only the layout {own.name}")
    return sparse_compressed_tensor(*arguments, layout=own, **options)


@constructor
@watched
def sparse_csr_tensor(
    crow_indices: Any, col_indices: Any, values: Any, size: Any = None, **options: Any
) -> Tensor:
    """A sparse matrix whose row `i` has the entries from `crow_indices[i]` up to the next."""
    return _in_layout(Layout.sparse_csr, (crow_indices, col_indices, values, size), options)


@constructor
@watched
def sparse_csc_tensor(
    ccol_indices: Any, row_indices: Any, values: Any, size: Any = None, **options: Any
) -> Tensor:
    """As `sparse_csr_tensor`, by columns."""
    return _in_layout(Layout.sparse_csc, (ccol_indices, row_indices, values, size), options)


@constructor
@watched
def sparse_bsr_tensor(
    crow_indices: Any, col_indices: Any, values: Any, size: Any = None, **options: Any
) -> Tensor:
    """As `sparse_csr_tensor`, where each entry is a dense block."""
    return _in_layout(Layout.sparse_bsr, (crow_indices, col_indices, values, size), options)


@constructor
@watched
def sparse_bsc_tensor(
    ccol_indices: Any, row_indices: Any, values: Any, size: Any = None, **options: Any
) -> Tensor:
    """As `sparse_bsr_tensor`, by columns."""
    return _in_layout(Layout.sparse_bsc, (ccol_indices, row_indices, values, size), options)


@operator(function=False, out=False, verbatim=True)
@watched
def _new_sparse_zeros(input: Tensor, size: Sequence[int], layout: Layout) -> Tensor:
    """A sparse tensor with no entries, with this one's dtype and device."""
    shape = _sizes(size)
    if layout is COO:
        indices = input.new_empty(len(shape), 0, dtype=dtypes.int64)
        return SparseTensor(coo_pattern(indices, shape, True), input.new_empty(0))
    if len(shape) < 2 or layout in BLOCKED:
        raise RuntimeError(f"the size {list(shape)} is not enough to make a {layout.name} tensor")
    batch, count = shape[:-2], shape[-2 if layout in BY_ROWS else -1]
    starts = input.new_zeros(*batch, count + 1, dtype=dtypes.int64)
    pattern = compressed_pattern(layout, shape, starts, starts.new_empty(*batch, 0), ())
    return SparseTensor(pattern, input.new_empty(*batch, 0))


def diagonals(values: Tensor, offsets: Sequence[int], shape: Sequence[int]) -> SparseTensor:
    """Element `j` of each row of the values goes in column `j`, on that row's diagonal."""
    indices, entries = [values.new_empty(2, 0, dtype=dtypes.int64)], [values.new_empty(0)]
    for diagonal, offset in zip(values, offsets):
        start, stop = max(offset, 0), max(min(shape[0] + offset, shape[1], len(diagonal)), 0)
        columns = values._new_arange(stop)[start:]
        indices.append(stack([columns - offset, columns]))
        entries.append(diagonal[start:stop])
    return coo(cat(indices, 1), cat(entries), shape, False)


def assemble(layout: Any, size: Any, is_coalesced: Any, *parts: Any) -> SparseTensor:
    """A sparse tensor from parts that were stored, and so may be anything.

    Its indices may have yet to be read. They are checked when they are first used.
    """
    if len(parts) != (2 if layout is COO else 3) or not all(type(x) is Tensor for x in parts):
        raise ValueError("the parts of a sparse tensor are not those of its layout")
    if not isinstance(size, (tuple, list)) or len({part.device for part in parts}) != 1:
        raise ValueError("a sparse tensor needs a size, and all its parts on one device")
    try:
        if layout is COO:
            pattern = pattern_of_coo(parts[0], parts[1], size, is_coalesced is True)
        else:
            pattern = pattern_of_compressed(layout, parts[0], parts[1], parts[2], size)
    except RuntimeError as error:
        raise ValueError(str(error)) from None
    return SparseTensor(pattern, parts[-1].detach().requires_grad_(parts[-1].requires_grad))


def disassemble(tensor: SparseTensor) -> tuple[Any, ...]:
    """The arguments of `assemble`."""
    pattern = tensor._pattern
    indices = (tensor._indices(),) if pattern.layout is COO else pattern.parts
    values = tensor._entries.detach().requires_grad_(tensor.requires_grad)
    parts = *[each.detach() for each in indices], values
    return pattern.layout, tuple(pattern.shape), pattern.is_coalesced, *parts
