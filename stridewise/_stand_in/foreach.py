"""`torch._foreach_add` and its kin, with which libraries write optimizers and moving averages.

Each is a loop here. Under `compile` the loop is one graph, which is what they are for.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from stridewise.eager.core.tensor import Tensor

_WITH_IN_PLACE = """abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min cos cosh div erf
    erfc exp expm1 floor frac lerp lgamma log log10 log1p log2 maximum minimum mul neg pow
    reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc"""
_NAMES = [
    *(name + suffix for name in _WITH_IN_PLACE.split() for suffix in ("", "_")),
    *("clone", "copy_", "max", "norm", "zero_"),
]


def _apply(name: str, first: Any, *args: Any, **options: Any) -> Any:
    name = name.replace("maximum", "clamp_min").replace("minimum", "clamp_max")  # For numbers.
    if name == "pow":
        return first ** args[0]
    if name == "norm":
        return first.flatten().norm(*args or [options.pop("ord", 2)], **options)
    if name.startswith("addc") and len(args) == 3:
        return getattr(first, name)(*args[:2], value=args[2])
    return getattr(first, name)(*args, **options)


def _is_list(argument: Any) -> bool:
    """A tensor that stands beside lists may hold one number for each of their members."""
    return isinstance(argument, (list, tuple)) or getattr(argument, "ndim", 0) == 1


def _for_each(name: str) -> Callable[..., Sequence[Tensor]]:
    def function(*args: Any, **options: Any) -> Sequence[Tensor]:
        lengths = {len(each) for each in args if _is_list(each)}
        if len(lengths) != 1 or 0 in lengths:
            raise RuntimeError(
                f"_foreach_{name} needs lists of one length, above 0, but got {sorted(lengths)}"
            )
        columns = [each if _is_list(each) else [each] * min(lengths) for each in args]
        results = tuple(_apply(name, *row, **options) for row in zip(*columns))
        return args[0] if name.endswith("_") else results

    function.__name__ = function.__qualname__ = f"_foreach_{name}"
    return function


FOREACH = {f"_foreach_{name}": _for_each(name) for name in _NAMES}
