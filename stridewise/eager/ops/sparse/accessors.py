"""What can be asked of a sparse tensor, its copies, and its place on the tape."""

from __future__ import annotations

from stridewise.eager.autograd import engine
from stridewise.eager.core.declare import operator
from stridewise.eager.core.wrappers import Operator
from stridewise.eager.hints import Any, Callable, Layout, MemoryFormat, Sequence, Tensor
from stridewise.eager.ops.copying.copies import SHORT_NAMES
from stridewise.eager.ops.sparse.conversions import in_layout
from stridewise.eager.ops.sparse.patterns import (
    BY_COLUMNS,
    BY_ROWS,
    COO,
    Pattern,
    compressed_pattern,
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


@handles("is_floating_point is_complex get_device is_signed is_conj is_inference")
@handles("new_zeros new_ones new_empty new_full")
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


# Copies.


@handles("detach")
def _detach(func: Operator, input: SparseTensor) -> Tensor:
    return SparseTensor(input._pattern, input._entries.detach())


def _with_parts(input: SparseTensor, values: Tensor, move: Callable[[Tensor], Tensor]) -> Any:
    pattern = input._pattern
    return SparseTensor(pattern.changed(parts=tuple([move(x) for x in pattern.parts])), values)


def _refuse_format(memory_format: MemoryFormat | None) -> None:
    if memory_format not in (None, MemoryFormat.preserve_format):
        raise RuntimeError(f"a sparse tensor cannot have the memory format {memory_format}")


@handles("clone")
def _clone(func: Operator, input: SparseTensor, *, memory_format: Any = None) -> Tensor:
    _refuse_format(memory_format)
    copy: Tensor = _with_parts(input, input._entries.clone(), func)
    return copy


@handles(" ".join(["to type_as cpu cuda pin_memory", *SHORT_NAMES]))
def _convert(func: Operator, input: Any, *args: Any, **kwargs: Any) -> Any:
    _refuse_format(kwargs.get("memory_format"))
    targets = [each._entries if isinstance(each, SparseTensor) else each for each in args]
    if not isinstance(input, SparseTensor):
        return func(input, *targets, **kwargs)
    values = func(input._entries, *targets, **kwargs)
    if values is input._entries:
        return input
    return _with_parts(input, values, lambda part: part.to(values.device))


@handles("type")
def _type(
    func: Operator, input: SparseTensor, dtype: Any = None, non_blocking: bool = False
) -> Any:
    if dtype is None:
        module, _, name = input._entries.type().rpartition(".")
        return f"{module}.sparse.{name}"
    plain = dtype.replace(".sparse.", ".") if isinstance(dtype, str) else dtype
    return _convert(func, input, plain)


@handles("share_memory_")
def _share(func: Operator, input: SparseTensor) -> Tensor:
    for part in (*input._pattern.parts, input._entries):
        func(part)
    return input


def emptied(input: SparseTensor) -> SparseTensor:
    """A tensor of the same kind, with no entries."""
    pattern, batches = input._pattern, len(input._pattern.batch)
    values = input._entries.narrow(batches, 0, 0).clone()
    others = pattern.parts[-1][..., :0].clone()
    if pattern.layout is COO:
        return SparseTensor(coo_pattern(others, pattern.shape, True), values)
    starts = others.new_zeros(pattern.parts[0].shape)
    return SparseTensor(
        compressed_pattern(pattern.layout, pattern.shape, starts, others, pattern.block), values
    )


@handles("zeros_like empty_like ones_like full_like rand_like randn_like")
def _like(
    func: Operator,
    input: Any,
    *args: Any,
    layout: Any = None,
    requires_grad: bool = False,
    **how: Any,
) -> Tensor:
    """With a sparse layout, only stored entries are filled."""
    source, name = subject(func, input).detach(), func.__name__
    assert isinstance(source, SparseTensor)
    _refuse_format(how.pop("memory_format", None))
    if layout is Layout.strided:
        result: Tensor = func(source._entries.new_empty(()).expand(source.shape), *args, **how)
        return result.requires_grad_(requires_grad)
    if name in ("ones_like", "full_like"):
        raise source._unsupported(f"{name} without layout=strided")
    if name == "zeros_like" or (source.is_sparse and name == "empty_like"):
        source = emptied(source)
    source = coalesced(source) if layout is None else in_layout(source, layout)
    values = func(source._entries, *args, **how)
    like: Tensor = _with_parts(source, values, lambda part: part.to(values.device, copy=True))
    return like.requires_grad_(requires_grad)


handles("zero_")(lambda func, input: input._become(emptied(input)))


@handles("copy_")
def _copy(func: Operator, input: Any, src: Any, non_blocking: bool = False) -> Tensor:
    """The values are written where they are, if there are as many."""
    if not isinstance(src, SparseTensor) or src.layout is not input.layout:
        raise RuntimeError("copy_ needs two tensors of one layout; convert the source first")
    if src.shape != input.shape and not input.is_sparse:
        raise RuntimeError(f"cannot copy a tensor of size {list(src.shape)} to {list(input.shape)}")
    copy = _with_parts(src, src._entries, lambda part: part.to(input.device, copy=True))
    if src.shape == input.shape and src._entries.shape == input._entries.shape:
        input._collect_gradient()
        input._entries.copy_(src._entries)
        input._pattern = copy._pattern
    else:
        input._become(SparseTensor(copy._pattern, src._entries.to(input._entries, copy=True)))
    result: Tensor = input
    return result


# The tape.


@handles("requires_grad_ detach_")
def _change_history(func: Operator, input: SparseTensor, *args: Any, **kwargs: Any) -> Tensor:
    if func.__name__ == "detach_":
        input._collect_gradient()
        input._entries = input._entries.detach()
    else:
        func(input._entries, *args, **kwargs)
    return input


@handles("backward")
def _backward(
    func: Operator, input: Tensor, gradient: Any = None, *args: Any, **kwargs: Any
) -> None:
    engine.backward(input, gradient, *args, **kwargs)


@handles("register_hook")
def _register_hook(func: Operator, input: SparseTensor, hook: Callable[[Tensor], Any]) -> Any:
    twin = SparseTensor(input._pattern, input._entries.detach())  # The hook must not hold `input`.

    def on_values(gradient: Tensor) -> Tensor | None:
        replacement = hook(twin._gradient_of_whole(gradient))
        return None if replacement is None else twin._gradient_of_part(replacement)

    return func(input._entries, on_values)
