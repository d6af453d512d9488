"""What can be asked of a sparse tensor, and what a dense one answers."""

from __future__ import annotations

from stridewise.eager.core.declare import operator
from stridewise.eager.core.wrappers import Operator
from stridewise.eager.hints import Any, Layout, Sequence, Tensor
from stridewise.eager.ops.sparse.patterns import (
    BY_COLUMNS,
    BY_ROWS,
    COO,
    Pattern,
    coo_pattern,
)
from stridewise.eager.ops.sparse.tensor import SparseTensor, coalesced, handles, subject

sparse_method = operator(function=False, out=False)


def wrong_layout(name: str, input: Tensor, wanted: Sequence[Layout]) -> RuntimeError:
    names = " or ".join([layout.name for layout in wanted])
    return RuntimeError(f"{name} expected a tensor of layout {names}, but got {input.layout.name}")


def pattern_in(func: Operator, input: Any, *layouts: Layout) -> Pattern:
    if not isinstance(input, SparseTensor) or input.layout not in layouts:
        raise wrong_layout(func.__name__, input, layouts)
    return input._pattern


def _declare_part(name: str, layouts: Sequence[Layout], position: int) -> None:
    @operator(name=name, function=False, out=False)
    def of_dense(input: Tensor) -> Tensor:
        """Indices of a compressed sparse tensor. They share its memory."""
        raise wrong_layout(name, input, layouts)

    handles(name)(lambda func, input: pattern_in(func, input, *layouts).parts[position].detach())


_declare_part("crow_indices", BY_ROWS, 0)
_declare_part("col_indices", BY_ROWS, 1)
_declare_part("ccol_indices", BY_COLUMNS, 0)
_declare_part("row_indices", BY_COLUMNS, 1)


@sparse_method
def indices(input: Tensor) -> Tensor:
    """The coordinates of a coalesced COO tensor's entries: a row for each sparse dimension."""
    raise wrong_layout("indices", input, [COO])


@sparse_method
def _indices(input: Tensor) -> Tensor:
    """As `indices`, for a tensor that need not be coalesced."""
    raise wrong_layout("_indices", input, [COO])


@sparse_method
def _values(input: Tensor) -> Tensor:
    """As `values`, but off the tape, and for a tensor that need not be coalesced."""
    raise wrong_layout("_values", input, [COO])


@sparse_method
def dense_dim(input: Tensor) -> int:
    return input.ndim


@sparse_method
def sparse_dim(input: Tensor) -> int:
    return 0


@sparse_method
def _nnz(input: Tensor) -> int:
    """How many entries a sparse tensor stores, in each batch."""
    raise NotImplementedError("_nnz needs a sparse tensor, but got a strided one")


@sparse_method
def coalesce(input: Tensor) -> Tensor:
    """A COO tensor whose entries are sorted, and whose duplicates have been added up."""
    raise wrong_layout("coalesce", input, [COO])


@sparse_method
def is_coalesced(input: Tensor) -> bool:
    raise wrong_layout("is_coalesced", input, [COO])


@sparse_method
def _coalesced_(input: Tensor, coalesced: bool) -> Tensor:
    """State whether a COO tensor is coalesced. It is believed."""
    raise wrong_layout("_coalesced_", input, [COO])


def _require_coalesced(func: Operator, input: SparseTensor) -> None:
    if not input._pattern.is_coalesced:
        raise RuntimeError(
            f"Cannot get {func.__name__} on an uncoalesced tensor, please call .coalesce() first"
        )


@handles("indices _indices")
def _coordinates(func: Operator, input: SparseTensor) -> Tensor:
    pattern = pattern_in(func, input, COO)
    if func.__name__ == "indices":
        _require_coalesced(func, input)
    if pattern.is_transposed:  # From now on it has indices of its own, which can be written.
        pattern = input._pattern = coo_pattern(pattern.coordinates().clone(), pattern.shape, False)
    return pattern.parts[0].detach()


@handles("values")
def _entries(func: Operator, input: SparseTensor) -> Tensor:
    _require_coalesced(func, input)
    return input._entries.view(input._entries.shape)


handles("_values")(lambda func, input: input._entries.detach())
handles("_nnz")(lambda func, input: input._entries.shape[len(input._pattern.batch)])
handles("numel")(lambda func, input: input.nelement())
handles("dense_dim")(lambda func, input: input.ndim - input._pattern.rank)
handles("sparse_dim")(lambda func, input: input._pattern.rank - len(input._pattern.batch))
handles("is_coalesced")(lambda func, input: pattern_in(func, input, COO).is_coalesced)
handles("is_same_size")(lambda func, input, other: input.shape == other.shape)


@handles("is_floating_point is_complex get_device is_signed is_conj is_inference new_ones new_full")
def _as_the_values(func: Operator, input: Any, *args: Any, **kwargs: Any) -> Any:
    return func(subject(func, input)._entries, *args, **kwargs)


@handles("coalesce")
def _coalesce(func: Operator, input: SparseTensor) -> Tensor:
    pattern_in(func, input, COO)
    return coalesced(input)


@handles("_coalesced_")
def _state_order(func: Operator, input: SparseTensor, coalesced: bool) -> Tensor:
    input._pattern = Pattern(*pattern_in(func, input, COO)[:-1], bool(coalesced))
    return input


@handles("item is_nonzero __bool__ __int__ __float__ __complex__")
def _only_value(func: Operator, input: SparseTensor) -> Any:
    if input.numel() != 1:
        raise RuntimeError(f"a tensor with {input.numel()} elements is not a single number")
    return func(input.to_dense())


@handles("numpy")
def _numpy(func: Operator, input: SparseTensor, *, force: bool = False) -> Any:
    raise TypeError(
        f"can't convert a {input.layout.name} tensor to NumPy; use .to_dense() or sparse.to_scipy"
    )
