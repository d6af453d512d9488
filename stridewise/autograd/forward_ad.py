"""Forward mode without a function: inside `dual_level`, tensors carry tangents."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, NamedTuple

from stridewise.eager.capturing.trust import never_trusted
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.core.state import local
from stridewise.eager.core.tensor import Tensor

if TYPE_CHECKING:
    from stridewise.func._duals import DualLevel

__all__ = [
    "UnpackedDualTensor", "dual_level", "enter_dual_level", "exit_dual_level", "make_dual",
    "unpack_dual",
]  # fmt: skip


class UnpackedDualTensor(NamedTuple):
    primal: Tensor
    tangent: Tensor | None


@never_trusted
def _entered(number: int | None = None) -> DualLevel | None:
    """This thread's dual level, which must be the innermost."""
    from stridewise.func._duals import DualLevel  # Most programs need not load `func`.

    level = innermost = local.state.level
    while level is not None and not isinstance(level, DualLevel):
        level = level.outer
    if level is not innermost and level is not None:
        raise RuntimeError("a dual level cannot be used from a function transform inside it")
    if number is not None and (number != 0 or level is None):
        raise RuntimeError(f"there is no forward AD level {number}")
    return level


def enter_dual_level() -> int:
    """Begin what `dual_level` does. Levels do not nest, so its number is always 0."""
    from stridewise.func._duals import DualLevel

    if _entered() is not None:
        raise RuntimeError("Nested forward mode AD is not supported; func.jvp does nest")
    DualLevel().begin()
    return 0


def exit_dual_level(*, level: int | None = None) -> None:
    """End the level. Its tensors keep their values and histories, and lose their tangents."""
    entered = _entered(level or 0)
    assert entered is not None
    entered.end()


class dual_level(contextlib.ContextDecorator):
    """The context, or decorator, in which this thread may make and use dual tensors."""

    def __enter__(self) -> int:
        return enter_dual_level()

    def __exit__(self, *exception: object) -> None:
        exit_dual_level()


def make_dual(tensor: Tensor, tangent: Tensor, *, level: int | None = None) -> Tensor:
    """The tensor with a tangent, which every operation on it carries forward."""
    if (entered := _entered(level)) is None:
        raise RuntimeError("make_dual() must be called inside forward_ad.dual_level()")
    for what, each in (("primal", tensor), ("tangent", tangent)):
        if not isinstance(each, Tensor) or each.dtype.kind < Kind.FLOAT:
            raise ValueError(f"make_dual(): the {what} must be a floating-point or complex tensor")
    if tangent.shape != tensor.shape:
        raise RuntimeError(
            f"make_dual(): a tensor of shape {list(tensor.shape)} cannot have a tangent of shape "
            f"{list(tangent.shape)}"
        )
    return entered.make_dual(tensor, tangent)


def unpack_dual(tensor: Tensor, *, level: int | None = None) -> UnpackedDualTensor:
    """The tensor without its tangent, and that tangent or None."""
    if (entered := _entered(level)) is None or entered.tangent_of(tensor) is None:
        return UnpackedDualTensor(tensor, None)
    return UnpackedDualTensor(entered.lower(tensor), entered.tangent_of(tensor))
