"""Helpers for writing a distribution."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Generic, Self, TypeVar, overload

from stridewise.eager import functions
from stridewise.eager.autograd.modes import enable_grad
from stridewise.eager.core.dtypes import finfo, get_default_dtype
from stridewise.eager.hints import Device, DType, Tensor

__all__ = [
    "broadcast_all", "clamp_probs", "lazy_property", "logits_to_probs", "probs_to_logits",
    "tril_matrix_to_vec", "vec_to_tril_matrix",
]  # fmt: skip

T = TypeVar("T")
Shape = Sequence[int]
Parameter = Tensor | float
euler_constant = 0.5772156649015329


class lazy_property(Generic[T]):
    """An attribute that is computed when it is first read, and then kept."""

    def __init__(self, wrapped: Callable[[Any], T]) -> None:
        self.wrapped = wrapped
        functools.update_wrapper(self, wrapped)  # type: ignore[arg-type]

    @overload
    def __get__(self, instance: None, obj_type: Any = None) -> Self: ...
    @overload
    def __get__(self, instance: object, obj_type: Any = None) -> T: ...
    def __get__(self, instance: object, obj_type: Any = None) -> Self | T:
        if instance is None:
            return self
        with enable_grad():  # A later reader may need gradients, even if this one does not.
            value = self.wrapped(instance)
        setattr(instance, self.wrapped.__name__, value)
        return value


def broadcast_all(*values: Parameter) -> tuple[Tensor, ...]:
    """Tensors of one shape. Numbers take the dtype and the device of the first tensor."""
    options: dict[str, Any] = {"dtype": get_default_dtype()}
    for value in reversed(values):
        if isinstance(value, Tensor):
            options = {"dtype": value.dtype, "device": value.device}
        elif not isinstance(value, numbers.Number):
            raise ValueError(f"parameters must be tensors or numbers, not {type(value).__name__}")
    tensors = [x if isinstance(x, Tensor) else functions.full((), x, **options) for x in values]
    return tuple(functions.broadcast_tensors(*tensors))


def clamp_probs(probs: Tensor) -> Tensor:
    """Probabilities that are at least one epsilon away from 0 and from 1."""
    eps = finfo(probs.dtype).eps
    return probs.clamp(eps, 1 - eps)


def logits_to_probs(logits: Tensor, is_binary: bool = False) -> Tensor:
    """Binary logits are log-odds. Others are log-probabilities along the last dimension."""
    return logits.sigmoid() if is_binary else logits.softmax(-1)


def probs_to_logits(probs: Tensor, is_binary: bool = False) -> Tensor:
    """The inverse of `logits_to_probs`, kept finite."""
    inside = clamp_probs(probs)
    return inside.log() - (-inside).log1p() if is_binary else inside.log()


def _triangle(size: int, diag: int, device: Device) -> tuple[Tensor, Tensor]:
    rows, columns = functions.tril_indices(size, size, diag, device=device)
    return rows, columns


def tril_matrix_to_vec(mat: Tensor, diag: int = 0) -> Tensor:
    """The lower triangle of each matrix, row by row, up to diagonal `diag`."""
    size = mat.shape[-1]
    if not -size <= diag < size:
        raise ValueError(f"diag must be in [{-size}, {size - 1}], but is {diag}")
    return mat[..., *_triangle(size, diag, mat.device)]


def vec_to_tril_matrix(vec: Tensor, diag: int = 0) -> Tensor:
    """The inverse of `tril_matrix_to_vec`, with zeros elsewhere."""
    size = _triangle_size(vec.shape[-1], diag)
    matrix = vec.new_zeros((*vec.shape[:-1], size, size))
    matrix[..., *_triangle(size, diag, vec.device)] = vec
    return matrix


def _triangle_size(count: int, diag: int) -> int:
    """The size of the square matrix that has `count` elements up to diagonal `diag`."""
    size, held = abs(diag), max(diag, 0) ** 2
    while held < count:
        size += 1
        held += size + diag
    if held != count:
        raise ValueError(f"{count} elements do not fill a square matrix up to diagonal {diag}")
    return size


def _sum_rightmost(value: Tensor, dim: int) -> Tensor:
    return value.sum(tuple(range(-dim, 0))) if dim else value


def _standard_normal(shape: Shape, dtype: DType, device: Device) -> Tensor:
    return functions.randn(shape, dtype=dtype, device=device)


def _diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=-2, dim2=-1)


def _eye_like(matrix: Tensor) -> Tensor:
    return functions.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)


def _log_beta(a: Tensor, b: Tensor) -> Tensor:
    return a.lgamma() + b.lgamma() - (a + b).lgamma()


def _only_one(**options: T | None) -> tuple[str, T]:
    """The name and the value of the parameter that was given, of several that say the same."""
    given = [(name, value) for name, value in options.items() if value is not None]
    if len(given) != 1:
        raise ValueError(f"exactly one of {' and '.join(options)} must be given")
    return given[0]


def _moment(
    parameter: Tensor, bound: float, formula: Callable[[Tensor], Tensor], otherwise: float
) -> Tensor:
    """A formula that holds above a bound. It sees no other value, so its gradient stays finite."""
    exists = parameter > bound
    return functions.where(
        exists, formula(functions.where(exists, parameter, bound + 1)), otherwise
    )
