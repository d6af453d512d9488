"""Reading and checking the arguments that many of the functions share."""

from __future__ import annotations

import functools
import inspect
from types import FunctionType
from typing import Any, TypeVar

from stridewise.eager.capturing import effects
from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import namespaced
from stridewise.eager.core.layout import integers
from stridewise.eager.core.writes import write
from stridewise.eager.hints import Callable, Dims, DType, Tensor
from stridewise.eager.ops.copying.copies import unshared
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.eager.ops.shared.validation import require_floating

Formula = Callable[[Tensor], Tensor]
F = TypeVar("F", bound=Callable[..., Any])

SIGNALS = {1: "sequences", 2: "images", 3: "volumes"}  # By the number of spatial dimensions.


def for_each_rank(general: F, ranks: tuple[int, ...] = (1, 2, 3)) -> list[F]:
    """Declare `conv1d`, `conv2d` and `conv3d`, say, as copies of `conv` with its `rank` fixed.

    That is its last parameter. Its docstring may mention `{rank}` and `{signals}`.
    """
    signature = inspect.signature(general)
    parameters = list(signature.parameters.values())[:-1]
    stem, ending, _ = general.__name__.partition("_with_indices")

    def declare(rank: int) -> Any:
        body = FunctionType(general.__code__, general.__globals__, argdefs=general.__defaults__)
        body.__kwdefaults__ = {"rank": rank}
        body.__name__ = body.__qualname__ = f"{stem}{rank}d{ending}"
        body.__doc__ = (general.__doc__ or "").format(rank=rank, signals=SIGNALS[rank])
        body.__annotations__ = {k: v for k, v in general.__annotations__.items() if k != "rank"}
        vars(body)["__signature__"] = signature.replace(parameters=parameters)
        return namespaced(body)

    return list(map(declare, ranks))


def promoted(*tensors: Tensor) -> DType:
    return functools.reduce(dtypes.promote_types, [tensor.dtype for tensor in tensors])


def rounded(result: Tensor, dtype: DType) -> Tensor:
    """Undo `upcast` for inputs of the given dtype. Other inputs keep the result's own."""
    return result.to(dtype) if dtype in dtypes.HALVES else result


def floored(x: Tensor, least: float) -> Tensor:
    """`x.clamp(min=least)`, but as in PyTorch, the floor leaves the gradient alone."""
    return where(x < least, x - x.detach() + least, x)


def apply(formula: Formula, input: Tensor, inplace: bool) -> Tensor:
    """The formula's result, which with `inplace` is left in the input."""
    return write(input, formula(unshared(input))) if inplace else formula(input)


def apply_in_float(name: str, formula: Formula, input: Tensor, inplace: bool = False) -> Tensor:
    """Like `apply`, for a formula of several steps: a half type is rounded only after the last."""
    require_floating(name, input)
    return apply(lambda x: formula(upcast(x)).to(x.dtype), input, inplace)


def per_dimension(name: str, value: Dims, rank: int, least: int) -> tuple[int, ...]:
    """An argument that is one integer for all spatial dimensions, or one for each."""
    values = integers((value,))
    if len(values) not in (1, rank):
        raise RuntimeError(f"expected {name} to be one integer or {rank}, but got {list(values)}")
    if min(values) < least:
        raise RuntimeError(f"{name} must be at least {least}, but got {list(values)}")
    return values if len(values) == rank else values * rank


def require_spatial(name: str, input: Tensor, rank: int) -> None:
    """Images have channels and `rank` spatial dimensions, and may come in a batch."""
    if input.ndim - rank not in (1, 2):
        raise RuntimeError(
            f"Expected {rank + 1}D (unbatched) or {rank + 2}D (batched) input to {name}, but got "
            f"input of size {list(input.shape)}"
        )


def per_channel(vector: Tensor, rank: int) -> Tensor:
    """A vector that broadcasts along the second of `rank` dimensions."""
    return vector.reshape(vector.numel(), *[1] * (rank - 2))


def reduction_of(
    reduction: str, size_average: bool | None = None, reduce: bool | None = None
) -> str:
    """A loss's reduction, which the two deprecated flags override."""
    if size_average is not None or reduce is not None:
        averaged = "mean" if size_average is None or size_average else "sum"
        reduction = averaged if reduce is None or reduce else "none"
        message = f"size_average and reduce are deprecated; use reduction='{reduction}' instead"
        effects.warn(message, stacklevel=4)
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{reduction} is not a valid value for reduction")
    return reduction


def reduced(losses: Tensor, reduction: str, dtype: DType) -> Tensor:
    """Reduce losses, and round them to the inputs' dtype if that is a half type."""
    if reduction != "none":
        losses = losses.mean() if reduction == "mean" else losses.sum()
    return rounded(losses, dtype)
