"""Validating the values of arguments without reading them in Python."""

from __future__ import annotations

from stridewise.eager.hints import Any, Tensor
from stridewise.eager.primitive import Primitive


def _check(
    xp: Any, specs: Any, position: int, holds: Any, *, message: str, error: type[Exception]
) -> None:
    if not xp.all(holds):
        raise error(message)


REQUIRE = Primitive(
    "require",
    "holds",
    rule=lambda holds, message, error: holds.new(()),
    kernel=lambda xp, holds, message, error: True,
    check=_check,
    checked=slice(1),
)


def require(holds: Tensor, message: str, error: type[Exception] = RuntimeError) -> None:
    """Raise unless every element is true. A meta tensor passes."""
    REQUIRE(holds, message=message, error=error)
