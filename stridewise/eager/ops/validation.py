"""A check on values for composites, which cannot read them without breaking a compiled graph."""

from __future__ import annotations

from stridewise.eager.hints import Any, Tensor
from stridewise.eager.primitive import Primitive


def _check_range(
    xp: Any, specs: Any, at: int, x: Any, *, low: float, high: float, what: str
) -> None:
    if not ((x >= low) & (x <= high)).all():
        raise RuntimeError(f"{what} must be in the range [{low}, {high}]")


WITHIN = Primitive(
    "within",
    "x",
    rule=lambda x, **limits: x.new(),
    kernel=lambda xp, x, **limits: x,
    check=_check_range,
    checked=slice(1),
    derivatives={"x": lambda grad: grad},
)


def within(input: Tensor, low: float, high: float, what: str) -> Tensor:
    """A copy of the input, or an error that names `what` if an element is out of range."""
    return WITHIN(input, low=low, high=high, what=what)
