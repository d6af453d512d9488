"""The dense primitives that sparse operators are written in.

Their indices come in `Grouping`s, which are checked when they are made, and not at each use. The
derivative of each is another of them, on groupings that the forward call was given.
"""

from __future__ import annotations

from stridewise.eager.capturing.trust import trusted
from stridewise.eager.core import dtypes
from stridewise.eager.core.layout import dense_strides
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.core.spec import Spec, common_device, make_spec
from stridewise.eager.hints import Any, Sequence, Tensor
from stridewise.eager.ops.pointwise.arithmetic import conjugate
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.eager.ops.sparse import kernels
from stridewise.eager.ops.sparse.structure import Grouping

Form = tuple[bool | None, ...]  # The fields of some groupings, with `TENSOR` for each tensor.
TENSOR = True
TALL_BLOCK = 8  # From this height on, the rows of a block are worth a vector.


def _packed(*groupings: Grouping) -> tuple[list[Tensor], Form]:
    """As a primitive's operands, and an attribute."""
    tensors = [field for each in groupings for field in each[:-1] if field is not None]
    form = [(*[None if x is None else TENSOR for x in g[:-1]], g.is_checked) for g in groupings]
    return tensors, sum(form, ())


def _unpacked(indices: Sequence[Any], form: Form) -> list[Any]:
    """The groupings again: of tensors, of their specs or of their arrays."""
    remaining, length = iter(indices), len(Grouping._fields)
    forms = [form[at : at + length] for at in range(0, len(form), length)]
    return [Grouping._make([*[x and next(remaining) for x in f[:-1]], f[-1]]) for f in forms]


def _result(shape: Sequence[int], *operands: Spec, order: Sequence[int] = ()) -> Spec:
    """`order` has the dimensions from the innermost out, unless they lie as usual."""
    strides = dense_strides(tuple(shape), order) if order else None
    return make_spec(shape, operands[0].dtype, common_device(operands), strides)


# What graphs know. See `ir.ops`.


def _segments_rule(*operands: Spec, dims: tuple[int, ...], order: Any = (), **how: Any) -> Spec:
    *factors, starts = operands
    sizes = [b if a == 1 else a for a, b in zip(factors[0].shape, factors[-1].shape)]
    kept = [1 if dim in dims else size for dim, size in enumerate(sizes)]
    return _result((starts.shape[0] - 1, *kept[1:]), *operands, order=order)


def _segments(op: str) -> Primitive:
    def kernel(xp: Any, terms: Any, starts: Any, dims: tuple[int, ...]) -> Any:
        return kernels.reduce_segments(op, terms, starts)

    name = f"segment_{op}"
    parts: dict[str, Any] = {"rule": _segments_rule, "lowers_to": name, "batching": "loop"}
    return Primitive(name, "terms, starts", kernel=kernel, **parts)


SEGMENTS = {op: _segments(op) for op in ("sum", "amax", "amin")}
SEGMENT_DOT = Primitive(
    "segment_dot",
    "a, b, starts, *runs",
    rule=lambda a, b, starts, *runs, **how: _segments_rule(a, b, starts, **how),
    kernel=lambda xp, a, b, starts, *runs, dims, **how: kernels.dot_segments(a, b, starts, dims),
    lowers_to="segment_dot",
    batching="loop",
)


# Between entries and their groups.


def _take_derivative(grad: Tensor, indices: list[Tensor], form: Form) -> Tensor:
    return reduced(grad, *_unpacked(indices, form))


TAKE: Primitive = Primitive(
    "take",
    "x, index, *indices",
    rule=lambda x, index, *indices, form: _result(index.shape + x.shape[1:], x, index),
    kernel=lambda xp, x, index, *indices, form: x.take(index, 0, mode="clip"),
    derivatives={"x": _take_derivative},
    lowers_to="take",
    batching="loop",
)


def _take(x: Tensor, index: Tensor | None) -> Tensor:
    return x if index is None else TAKE(x, index, form=())


@trusted
def spread(x: Tensor, grouping: Grouping) -> Tensor:
    """For each entry, the slice of `x` that belongs to its group."""
    indices, form = _packed(grouping)
    return TAKE(x, grouping.keys, *indices, form=form)


def _reduce_rule(values: Spec, *indices: Spec, form: Form, op: str) -> Spec:
    return _segments_rule(values, indices[0], dims=())


def _reduce_kernel(xp: Any, values: Any, *indices: Any, form: Form, op: str) -> Any:
    (grouping,) = _unpacked(indices, form)
    terms = values if grouping.order is None else values.take(grouping.order, 0, mode="clip")
    return kernels.reduce_segments(op, terms, grouping.starts)


def _reduce_decomposition(values: Tensor, *indices: Tensor, form: Form, op: str) -> Tensor:
    (grouping,) = _unpacked(indices, form)
    return SEGMENTS[op](_take(values, grouping.order), grouping.starts, dims=())


REDUCE: Primitive = Primitive(
    "reduce_groups",
    "values, *indices",
    rule=_reduce_rule,
    kernel=_reduce_kernel,
    decomposition=_reduce_decomposition,
    derivatives={"values": lambda grad, indices, form: spread(grad, *_unpacked(indices, form))},
    batching="loop",
)


@trusted
def reduced(values: Tensor, grouping: Grouping, op: str = "sum") -> Tensor:
    """The "sum" of each group's values, or with no gradient, their "amax" or "amin"."""
    indices, form = _packed(grouping)
    terms = values if op == "sum" else values.detach()
    terms = terms.int() if terms.dtype is dtypes.bool_ else upcast(terms)
    return REDUCE(terms, *indices, form=form, op=op).to(values.dtype)


# Products. Values are a vector, or with blocks, a matrix for each entry.


def _goes_by_columns(values: Any, strides: Sequence[int], width: int) -> bool:
    """With blocks, a transposed factor, as a linear layer has, is read where it is."""
    is_tall = len(values.shape) == 3 and values.shape[1] >= TALL_BLOCK
    return is_tall and width > 1 and strides[0] == 1 and values.dtype.is_floating_point


def _product_rule(values: Spec, x: Spec, starts: Spec, *indices: Spec, form: Form) -> Spec:
    rows = (starts.shape[0] - 1) * (values.shape[1] if values.ndim == 3 else 1)
    order = (0, 1) if _goes_by_columns(values, x.strides, x.shape[1]) else ()
    return _result((rows, x.shape[1]), values, x, starts, order=order)


def _product_decomposition(values: Tensor, x: Tensor, *indices: Tensor, form: Form) -> Tensor:
    rows, _ = _unpacked(indices, form)
    order, checks = rows.order, not rows.is_checked
    in_order = values._new_arange(values.shape[0]) if order is None else order
    if values.ndim == 1:
        # A kernel that checks its indices must meet no others, so the values are in memory.
        factors = _take(values, in_order if checks else order)[:, None]
        picked = _take(x.contiguous(), rows.others)
        runs = [rows.runs] if rows.runs is not None and x.shape[1] == 1 else []
        return SEGMENT_DOT(factors, picked, rows.starts, *runs, dims=(), order=(), checks=checks)
    (height, depth), width = values.shape[1:], x.shape[1]
    if width == 1:  # The lanes can only go along a block's rows.
        picked = _take(x.contiguous().view(x.shape[0] // depth, 1, depth), rows.others)
        terms = (_take(values, order) * picked).sum(-1, dtype=x.dtype)
        return SEGMENTS["sum"](terms, rows.starts, dims=()).view(-1, 1)
    if _goes_by_columns(values, x.stride(), width):
        blocks, layout = _take(values.mT.contiguous(), in_order).mT, (2, 1, 0, 3)
    else:
        blocks, layout, x = _take(values, in_order), (3, 2, 1, 0), x.contiguous()
    picked = _take(x.view(x.shape[0] // depth, depth, width), rows.others)
    operands = blocks[..., None], picked[:, None], rows.starts
    sums = SEGMENT_DOT(*operands, dims=(2,), order=layout, checks=checks)
    return sums.view(sums.shape[0] * height, width)


def _product_by_values(
    grad: Tensor, x: Tensor, values_spec: Spec, indices: list[Tensor], form: Form
) -> Tensor:
    rows, columns = _unpacked(indices, form)
    return sampled(grad, conjugate(x), rows, columns, values_spec.shape[1:])


def _transposed_product(values: Tensor, x: Tensor, indices: list[Tensor], form: Form) -> Tensor:
    rows, columns = _unpacked(indices, form)
    return product(values.mT if values.ndim == 3 else values, x, columns, rows)


PRODUCT: Primitive = Primitive(
    "sparse_product",
    "values, x, *indices",
    rule=_product_rule,
    kernel=lambda xp, values, x, *indices, form: kernels.product(
        values, x, _unpacked(indices, form)[0]
    ),
    decomposition=_product_decomposition,
    derivatives={
        "values": _product_by_values,
        "x": lambda grad, values, indices, form: _transposed_product(
            conjugate(values), grad, indices, form
        ),
    },
    batching="loop",
)


@trusted
def product(values: Tensor, x: Tensor, rows: Grouping, columns: Grouping) -> Tensor:
    """A sparse matrix times a dense one.

    The gradient of `x` needs the grouping by columns, and that of the values needs both keys.
    """
    indices, form = _packed(rows, columns)
    return PRODUCT(values, x, *indices, form=form)


def _sampled_rule(a: Spec, b: Spec, *indices: Spec, form: Form, block: tuple[int, ...]) -> Spec:
    keys = _unpacked(indices, form)[0].keys
    return _result(keys.shape + block, a, b, keys)


def _sampled_kernel(
    xp: Any, a: Any, b: Any, *indices: Any, form: Form, block: tuple[int, ...]
) -> Any:
    rows, columns = _unpacked(indices, form)
    return kernels.sampled(a, b, rows.keys, columns.keys, block)


def _sampled_decomposition(
    a: Tensor, b: Tensor, *indices: Tensor, form: Form, block: tuple[int, ...]
) -> Tensor:
    left, right = [
        _take(x.contiguous().view(x.shape[0] // size, size, x.shape[1]), grouping.keys)
        for x, size, grouping in zip((a, b), block or (1, 1), _unpacked(indices, form))
    ]
    sums = (left[:, :, None] * right[:, None]).sum(-1, dtype=a.dtype)
    return sums if block else sums.view(sums.shape[0])


SAMPLED: Primitive = Primitive(
    "sampled_product",
    "a, b, *indices",
    rule=_sampled_rule,
    kernel=_sampled_kernel,
    decomposition=_sampled_decomposition,
    derivatives={
        "a": lambda grad, b, indices, form: product(grad, conjugate(b), *_unpacked(indices, form)),
        "b": lambda grad, a, indices, form: _transposed_product(grad, conjugate(a), indices, form),
    },
    batching="loop",
)


@trusted
def sampled(
    a: Tensor, b: Tensor, rows: Grouping, columns: Grouping, block: tuple[int, ...]
) -> Tensor:
    """`a @ b.T` at each entry. The gradients of the factors need their groupings."""
    indices, form = _packed(rows, columns)
    return SAMPLED(a, b, *indices, form=form, block=tuple(block))


# Products of two sparse matrices, each given as values and a matrix of coordinates.

Sizes = tuple[int, int, int]  # The rows, the depth and the columns.

MEETINGS = Primitive(
    "sparse_meetings",
    "a_at, b_at",
    rule=None,
    kernel=lambda xp, a_at, b_at, sizes: kernels.meetings(a_at, b_at, sizes),
)


@trusted
def meetings(coordinates: tuple[Tensor, ...], sizes: Any) -> Tensor:
    """The sorted coordinates at which a product has any term."""
    return MEETINGS(*coordinates, sizes=tuple(sizes))


def _by_left(grad: Tensor, b: Tensor, a_at: Tensor, b_at: Tensor, at: Tensor, sizes: Sizes) -> Any:
    rows, depth, columns = sizes
    return SPARSE_BY_SPARSE(
        grad, conjugate(b), at, b_at.flip(0), a_at, sizes=(rows, columns, depth)
    )


def _by_right(grad: Tensor, a: Tensor, a_at: Tensor, b_at: Tensor, at: Tensor, sizes: Sizes) -> Any:
    rows, depth, columns = sizes
    return SPARSE_BY_SPARSE(
        conjugate(a), grad, a_at.flip(0), at, b_at, sizes=(depth, rows, columns)
    )


# The values of `a @ b` at the coordinates `at`.
SPARSE_BY_SPARSE: Primitive = Primitive(
    "sparse_by_sparse",
    "a, b, a_at, b_at, at",
    rule=lambda a, b, a_at, b_at, at, sizes: _result(at.shape[1:], a, b),
    kernel=lambda xp, *operands, sizes: kernels.sparse_by_sparse(*operands, sizes=sizes),
    derivatives={"a": _by_left, "b": _by_right},
    batching="loop",
)


@trusted
def by_sparse(a: Tensor, b: Tensor, *coordinates: Tensor, sizes: Sizes) -> Tensor:
    return SPARSE_BY_SPARSE(upcast(a), upcast(b), *coordinates, sizes=sizes).to(a.dtype)
