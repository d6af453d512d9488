"""A check on values for composites, which cannot read them without breaking a compiled graph."""

from __future__ import annotations

import dataclasses
import math

from stridewise.eager.hints import Any, Tensor
from stridewise.eager.primitive import Primitive


@dataclasses.dataclass(frozen=True)
class Range:
    """The values from `low` to `high`, both included, and one more that is `exempt`."""

    low: float
    high: float
    error: type[Exception] = dataclasses.field(repr=False)
    message: str = dataclasses.field(repr=False)  # With a `{}` for the first value outside.
    exempt: float | None = None

    def enforce(self, input: Tensor) -> Tensor:
        """A copy of a tensor whose values must all be in the range."""
        return WITHIN(input, allowed=self)


def _check(xp: Any, specs: Any, position: int, x: Any, *, allowed: Range) -> None:
    inside = (x >= allowed.low) & (x <= allowed.high)
    if allowed.exempt is not None:
        inside |= x != x if math.isnan(allowed.exempt) else x == allowed.exempt
    if not inside.all():
        raise allowed.error(allowed.message.format(x[~inside][0].item()))


WITHIN = Primitive(
    "within",
    "x",
    rule=lambda x, allowed: x if x.is_dense else x.new(),
    kernel=lambda xp, x, allowed: x,
    decomposition=lambda x, allowed: x.clone(),
    check=_check,
    checked=slice(1),
    derivatives={"x": lambda grad: grad},
)


def within(input: Tensor, low: float, high: float, what: str) -> Tensor:
    """A copy of the input, or an error that names `what` if an element is out of range."""
    message = f"{what} must be in the range [{low}, {high}], but got {{}}"
    return Range(low, high, RuntimeError, message).enforce(input)
