"""`max` and `min`, whose arguments decide whether they reduce, locate or compare."""

from __future__ import annotations

from typing import NamedTuple, overload

from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import operator
from stridewise.eager.core.elementwise import REAL, Elementwise, Ufunc
from stridewise.eager.core.layout import wrap_dim
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.core.spec import Spec
from stridewise.eager.hints import Any, Callable, Tensor
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.reduction.reductions import (
    AMAX,
    AMIN,
    ARGMAX,
    ARGMIN,
    Axes,
    Reduction,
    amax,
    amin,
    positions_along,
    reduce_nonempty,
    reduce_with_nan_ties,
    reduced_shape,
    restore,
)
from stridewise.eager.ops.shared.validation import refuse_numbers


class ValuesAndIndices(NamedTuple):
    """Elements that were chosen along a dimension, and their positions in it."""

    values: Tensor
    indices: Tensor


class MinAndMax(NamedTuple):
    min: Tensor
    max: Tensor


def _located_kernel(xp: Any, x: Any, found: Any, *, dims: Axes, keepdim: bool) -> Any:
    kept = found.reshape(reduced_shape(x.shape, dims, True))
    return xp.take_along_axis(x, kept, dims[0]).reshape(found.shape)


def _located_derivative(grad: Tensor, found: Tensor, x_spec: Spec, dims: Axes) -> Tensor:
    spread = restore(grad, x_spec, dims)
    return where(positions_along(spread, dims[0]) == restore(found, x_spec, dims), spread, 0)


def _located(extreme: Reduction) -> Primitive:
    """An extreme whose position is known, and gets the whole gradient.

    Eagerly it is looked up. Compiled, it is reduced, so that an unused position costs nothing.
    """
    return Primitive(
        f"located_{extreme.name}",
        "x, found",
        rule=lambda x, found, dims, keepdim: found.new(dtype=x.dtype),
        kernel=_located_kernel,
        decomposition=lambda x, found, dims, keepdim: extreme(x, dims=dims, keepdim=keepdim),
        derivatives={"x": _located_derivative},
        batching="leading",
    )


def _declare_extreme(
    name: str, reduction: Reduction, locate: Reduction, pairwise: Callable[..., Tensor]
) -> None:
    located = _located(reduction)

    @overload
    def extreme(input: Tensor) -> Tensor: ...
    @overload
    def extreme(input: Tensor, other: Tensor) -> Tensor: ...
    @overload
    def extreme(input: Tensor, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
    @operator(name=name)  # type: ignore[misc]
    def extreme(
        input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None
    ) -> Tensor | ValuesAndIndices:
        """The extreme of all elements, of each pair, or along `dim` with its first position."""
        if keepdim and dim is None:
            raise TypeError(f"{name}() takes `keepdim` only together with `dim`")
        if other is not None or isinstance(dim, Tensor):
            return pairwise(input, dim if other is None else other)
        if dim is None:
            return reduce_with_nan_ties(reduction, input, (), False)
        dim = wrap_dim(dim, input.ndim)
        if not input.ndim:
            value = reduce_nonempty(reduction, input, None, False)
            return ValuesAndIndices(value, input.new_zeros((), dtype=dtypes.int64))
        found = reduce_nonempty(locate, input, dim, keepdim)
        value = located(input, found, dims=(dim,), keepdim=bool(keepdim))
        return ValuesAndIndices(value, found)


_declare_extreme("max", AMAX, ARGMAX, Tensor.maximum)
_declare_extreme("min", AMIN, ARGMIN, Tensor.minimum)


@operator()
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> MinAndMax:
    return MinAndMax(amin(input, dim, keepdim), amax(input, dim, keepdim))


def _declare_ignoring_nan(name: str, is_as_extreme: Callable[[Tensor, Tensor], Tensor]) -> None:
    def first_wins(a: Tensor, b: Tensor) -> Tensor:
        return is_as_extreme(a, b) | (b != b)

    primitive = Elementwise(
        name,
        "a, b",
        kernel=Ufunc(name),
        accepts=REAL,
        decomposition=lambda a, b: where(first_wins(a, b), a, b),
        derivatives={
            "a": lambda grad, a, b: where(first_wins(a, b), grad, 0),
            "b": lambda grad, a, b: where(first_wins(a, b), 0, grad),
        },
    )

    @operator(name=name)
    def extreme(input: Tensor, other: Tensor) -> Tensor:
        """The extreme of each pair. NaN loses."""
        refuse_numbers(name, input, other)
        return primitive(input, other)


_declare_ignoring_nan("fmax", lambda a, b: a >= b)
_declare_ignoring_nan("fmin", lambda a, b: a <= b)
