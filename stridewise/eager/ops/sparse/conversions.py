"""Between layouts. Every way leads through COO."""

from __future__ import annotations

import math

from stridewise.eager.core.declare import method
from stridewise.eager.core.wrappers import Operator
from stridewise.eager.hints import Any, Dims, DType, Layout, Sequence, Size, Tensor
from stridewise.eager.ops.copying.joins import cat
from stridewise.eager.ops.index.searching import searchsorted
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.sparse.caching import derived
from stridewise.eager.ops.sparse.patterns import (
    BLOCKED,
    BY_COLUMNS,
    COO,
    Pattern,
    compressed_pattern,
    swapped,
)
from stridewise.eager.ops.sparse.structure import compressed_parts, converted, flat_positions
from stridewise.eager.ops.sparse.tensor import SparseTensor, coalesced, coo, handles, summed

Block = tuple[int, ...]


def _in_blocks(dense: Tensor, rank: int, block: Block) -> Tensor:
    """A view whose dimensions are those of the grid, of a block, and then the dense ones."""
    if not block:
        return dense
    rows, columns = dense.shape[rank - 2 : rank]
    split = rows // block[0], block[0], columns // block[1], block[1]
    return dense.view(*dense.shape[: rank - 2], *split, *dense.shape[rank:]).transpose(
        rank - 1, rank
    )


def _key(indices: Tensor) -> tuple[Tensor, ...]:
    """It indexes a tensor with a new first dimension, so that it needs no other."""
    return indices.new_zeros(()).expand(indices.shape[1]), *indices.unbind()


def add_into(dense: Tensor, input: SparseTensor, values: Tensor) -> Tensor:
    """Add a value to the tensor, in place, for each of the flat entries of `input`."""
    pattern = input._pattern
    target = _in_blocks(dense, pattern.rank, pattern.block)
    target[None].index_put_(_key(pattern.coordinates()), values, accumulate=True)
    return dense


@method
def to_dense(input: Tensor, dtype: DType | None = None, *, masked_grad: bool = True) -> Tensor:
    return input.to(dtype)


@handles("to_dense")
def _to_dense(
    func: Operator, input: SparseTensor, dtype: DType | None = None, *, masked_grad: Any = True
) -> Tensor:
    values = input._flat_entries()
    return add_into(values.new_zeros(input.shape), input, values).to(dtype)


def as_coo(input: SparseTensor) -> SparseTensor:
    """The same entries, in the order in which they are stored. Blocks become their elements."""
    pattern = input._pattern
    if pattern.layout is COO:
        return input
    indices, values = pattern.coordinates(), input._flat_entries()
    if pattern.block:
        (height, width), within = pattern.block, indices._new_arange(math.prod(pattern.block))
        wide = indices[:, :, None].expand(*indices.shape, height * width)
        elements = wide[-2:-1] * height + within // width, wide[-1:] * width + within % width
        indices, values = cat([wide[:-2], *elements]).flatten(1), values.flatten(0, 2)
    # SciPy's rows need not be sorted, and neither need those that are given unchecked.
    return coo(indices, values.view(values.shape), pattern.shape, False)


def canonical(input: SparseTensor) -> SparseTensor:
    """A coalesced COO tensor, which may be the input itself."""
    pattern = input._pattern
    if pattern.layout is COO or pattern.block:
        return coalesced(as_coo(input))
    indices, grouping = pattern.merged(range(pattern.rank))
    return coo(indices, summed(input._flat_entries(), grouping), pattern.shape, True)


def _compressed(
    indices: Tensor, values: Tensor, layout: Layout, shape: Sequence[int], block: Block
) -> SparseTensor:
    """From the distinct coordinates of blocks, sorted, whose last row has the plain indices."""
    rank, (height, width) = int(indices.shape[0]), block or (1, 1)
    grid = *shape[: rank - 2], shape[rank - 2] // height, shape[rank - 1] // width
    stored = Size(swapped(grid, rank) if layout in BY_COLUMNS else grid)
    starts, others = derived(compressed_parts, (indices,), stored)
    pattern = compressed_pattern(layout, shape, starts, others, block)
    return SparseTensor(pattern, values.reshape(*others.shape, *values.shape[1:]))


def compress(input: SparseTensor, layout: Layout, block: Block) -> SparseTensor:
    """From COO."""
    pattern, values, rank = input._pattern, input._entries, input._pattern.rank
    _check_block(layout, block, pattern.shape, rank)
    dims = swapped(range(rank), rank) if layout in BY_COLUMNS else range(rank)
    if not block:
        indices, grouping = pattern.merged(dims)
        return _compressed(indices, summed(values, grouping), layout, pattern.shape, ())
    elements = pattern.coordinates()
    rows, columns = elements[-2:-1], elements[-1:]
    corners = cat([elements[:-2], rows // block[0], columns // block[1]])
    indices, grouping = coo(corners, values, pattern.shape, False)._pattern.merged(dims)
    assert grouping.keys is not None
    blocks = values.new_zeros(indices.shape[1], *block, *values.shape[1:])
    places = grouping.keys, rows[0] % block[0], columns[0] % block[1]
    blocks = blocks.index_put(places, values, accumulate=True)
    return _compressed(indices, blocks, layout, pattern.shape, block)


def _check_block(layout: Layout, block: Block, shape: Sequence[int], rank: int) -> None:
    if not 2 <= rank <= len(shape):
        raise RuntimeError(f"a {layout.name} tensor needs two sparse dimensions")
    if (layout in BLOCKED) != bool(block):
        raise RuntimeError(f"{layout.name} {'takes no' if block else 'needs a'} blocksize")
    sizes = shape[rank - 2 : rank]
    if block and (len(block) != 2 or min(block) < 1 or sizes[0] % block[0] or sizes[1] % block[1]):
        raise RuntimeError(f"the sizes {list(sizes)} must be divisible by the blocksize {block}")


def in_layout(input: SparseTensor, layout: Layout, block: Block = ()) -> SparseTensor:
    """The tensor itself if it has the layout. Compressed indices keep their dtype."""
    own = input._pattern
    if own.layout is layout and block in ((), own.block):
        return input
    if layout is COO:
        return canonical(input)
    result = compress(as_coo(input), layout, block or (own.block if layout in BLOCKED else ()))
    return with_index_dtype(result, own)


def with_index_dtype(input: SparseTensor, model: Pattern) -> SparseTensor:
    pattern, dtype = input._pattern, model.parts[0].dtype
    if pattern.layout is COO or pattern.parts[0].dtype is dtype:
        return input
    parts = derived(converted, pattern.parts, pattern.grid, dtype)
    return SparseTensor(pattern.changed(parts=parts), input._entries)


def like(input: SparseTensor, model: Pattern) -> SparseTensor:
    """A COO result, in the layout of its operand."""
    if model.layout is COO:
        return input
    return with_index_dtype(compress(input, model.layout, model.block), model)


def _from_dense(input: Tensor, layout: Layout, block: Block, rank: int) -> Tensor:
    if layout is not COO:
        _check_block(layout, block, input.shape, rank)
    source = _in_blocks(input, rank, block)
    source = source.transpose(rank - 2, rank - 1) if layout in BY_COLUMNS else source
    is_stored = source != 0
    is_stored = is_stored.flatten(rank).any(-1) if source.ndim > rank else is_stored
    indices = is_stored[None].nonzero().t()[1:].contiguous()
    values = source[None][_key(indices)]
    if layout is COO:
        return coo(indices, values, input.shape, True)
    return _compressed(indices, values, layout, input.shape, block)


def _block_of(blocksize: Dims | None) -> Block:
    if isinstance(blocksize, int):
        return blocksize, blocksize
    return tuple(blocksize or ())


@method
def to_sparse(
    input: Tensor,
    sparse_dim: int | None = None,
    *,
    layout: Layout | None = None,
    blocksize: Dims | None = None,
    dense_dim: int | None = None,
) -> Tensor:
    """The elements that are not zero, in a sparse layout: by default, COO."""
    layout, block = layout or COO, _block_of(blocksize)
    rank = input.ndim - (dense_dim or 0) if sparse_dim is None else sparse_dim
    if layout is Layout.strided or (block and layout is COO):
        raise RuntimeError(f"to_sparse: cannot convert to {layout.name} with the blocksize {block}")
    if not min(input.ndim, 1) <= rank <= input.ndim:
        raise RuntimeError(f"to_sparse: {rank} of {input.ndim} dimensions cannot be sparse")
    if not isinstance(input, SparseTensor):
        return _from_dense(input, layout, block, rank)
    if (sparse_dim is not None or dense_dim is not None) and rank != input._pattern.rank:
        raise RuntimeError("to_sparse: a sparse tensor cannot change which dimensions are dense")
    return in_layout(input, layout, block)


@method
def to_sparse_coo(input: Tensor) -> Tensor:
    return input.to_sparse()


@method
def to_sparse_csr(input: Tensor, dense_dim: int | None = None) -> Tensor:
    return input.to_sparse(layout=Layout.sparse_csr, dense_dim=dense_dim)


@method
def to_sparse_csc(input: Tensor, dense_dim: int | None = None) -> Tensor:
    return input.to_sparse(layout=Layout.sparse_csc, dense_dim=dense_dim)


@method
def to_sparse_bsr(input: Tensor, blocksize: Dims, dense_dim: int | None = None) -> Tensor:
    return input.to_sparse(layout=Layout.sparse_bsr, blocksize=blocksize, dense_dim=dense_dim)


@method
def to_sparse_bsc(input: Tensor, blocksize: Dims, dense_dim: int | None = None) -> Tensor:
    return input.to_sparse(layout=Layout.sparse_bsc, blocksize=blocksize, dense_dim=dense_dim)


@handles("to_sparse to_sparse_coo to_sparse_csr to_sparse_csc to_sparse_bsr to_sparse_bsc")
def as_written(func: Any, *args: Any, **kwargs: Any) -> Any:
    """For an operator whose own body serves sparse tensors too."""
    return func.__wrapped__(*args, **kwargs)


def find(input: SparseTensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """For some coordinates, an entry of a coalesced COO tensor, and whether it is theirs."""
    grid = input.shape[: input._pattern.rank]
    present, keys = flat_positions(input._pattern.coordinates(), grid), flat_positions(wanted, grid)
    if not present.shape[0]:
        return keys[:0], keys != keys
    places = searchsorted(present, keys).clamp(max=present.shape[0] - 1)
    return places, present[places] == keys


def values_at(input: Tensor, mask: SparseTensor) -> Tensor:
    """What a tensor of the same shape, dense or sparse, has at each of the mask's flat entries."""
    pattern = mask._pattern
    if not isinstance(input, SparseTensor):
        return _in_blocks(input, pattern.rank, pattern.block)[None][_key(pattern.coordinates())]
    if input._pattern.is_coalesced and input._pattern.is_evidently(pattern):
        return input._flat_entries().clone()
    if input._pattern.rank != pattern.rank:
        raise RuntimeError("the two sparse tensors must have the same number of dense dimensions")
    source, wanted, own = canonical(input), as_coo(mask), mask._flat_entries()
    places, is_found = find(source, wanted._pattern.coordinates())
    if not source._entries.shape[0]:
        return source._entries.new_zeros(own.shape)
    values = source._entries[places]
    return where(is_found[(..., *[None] * (values.ndim - 1))], values, False).view(own.shape)


@method
def sparse_mask(input: Tensor, mask: Tensor) -> Tensor:
    """A sparse tensor with the mask's pattern, and this one's values there."""
    if not isinstance(mask, SparseTensor):
        raise RuntimeError("sparse_mask() needs a sparse mask, but got a strided one")
    if input.shape != mask.shape:
        shapes = f"{list(input.shape)} and {list(mask.shape)}"
        raise RuntimeError(f"sparse_mask() needs tensors of one size, but got {shapes}")
    return mask._with_flat_entries(values_at(input, mask))


handles("sparse_mask")(as_written)
