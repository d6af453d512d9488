"""`benchmark`: one function, eager against compiled."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import math
import types
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from stridewise import _compile, random
from stridewise.bench.measures import duration, median_seconds, relative_error, timed
from stridewise.eager import pytree
from stridewise.eager.core.dtypes import finfo
from stridewise.eager.core.tensor import Tensor

if TYPE_CHECKING:
    from stridewise.capture.explain.report import Report

CLEARLY_FASTER = 1.1


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `benchmark` found. Times are in seconds."""

    name: str
    eager: float
    fused: float
    first_call: float  # Of the compiled function, so it includes compiling.
    kernels: int
    breaks: int
    fallbacks: int
    agrees: bool  # Whether the results, and the arguments afterwards, are equal up to rounding.
    costliest: str | None = None  # If fused is hardly faster: the line that takes longest, and why.

    @property
    def speedup(self) -> float:
        return self.eager / self.fused

    def __str__(self) -> str:
        lines = [
            f"{self.name}: fused runs at {self.speedup:.2f}x the speed of eager",
            f"  eager       {duration(self.eager)}",
            f"  fused       {duration(self.fused)}",
            f"  first call  {duration(self.first_call)}",
            f"  kernels {self.kernels}, breaks {self.breaks}, fallbacks {self.fallbacks}",
            "  results agree" if self.agrees else "  RESULTS DIFFER",
        ]
        lines += [f"  costliest   {self.costliest}"] if self.costliest else []
        return "\n".join(lines)


def benchmark(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Time `fn(*args, **kwargs)` eager and compiled, as medians over alternating rounds.

    `fn` is a function or a module, compiled or not. It runs many times, on deep copies of itself
    and its arguments, so those are left as they were. A global, or an object that cannot be
    copied, is not protected, and changing it may make the results differ. Compiled functions
    that `fn` calls stay compiled in both modes.
    """
    if not callable(fn):
        raise TypeError(f"benchmark() needs a function or a module, not {type(fn).__name__}")
    original = _uncompiled(fn)
    eager, fused = (_copied_call(original, args, kwargs, wrap) for wrap in (None, _compile.compile))
    start = random.get_rng_state()
    try:
        expected = eager()
        random.set_rng_state(start)
        first_call, actual = timed(fused)
        agrees = _agree(
            (actual, fused.args, fused.keywords), (expected, eager.args, eager.keywords)
        )
        del actual, expected
        seconds = median_seconds({"eager": eager, "fused": fused})
        report = _copied_call(original, args, kwargs, _compile.explain)()
    finally:
        random.set_rng_state(start)
    is_faster = seconds["eager"] >= CLEARLY_FASTER * seconds["fused"]
    return Comparison(
        name=getattr(original, "__name__", type(original).__name__),
        eager=seconds["eager"],
        fused=seconds["fused"],
        first_call=first_call,
        kernels=len(report.kernels),
        breaks=len(report.breaks),
        fallbacks=len(report.fallbacks),
        agrees=agrees,
        costliest=None if is_faster else _costliest(report, seconds["fused"]),
    )


def _costliest(report: Report, seconds: float) -> str:
    """The greatest part of a compiled call's time. All that is no kernel counts as one part."""
    in_kernels = sum(each.seconds for each in report.costs)
    if report.costs and report.costs[0].seconds >= seconds - in_kernels:
        return report.costs[0].described(max(seconds, in_kernels))
    share = f"{1 - in_kernels / seconds:.0%} of the time is outside kernels"
    if events := collections.Counter(map(str, report.breaks + report.splits)).most_common(1):
        return f"{share}; the most frequent stop is a {events[0][0]}"
    if report.replay_reason:
        return f"{share}; its Python runs on every call: {report.replay_reason}"
    return f"{share}, in making the call; compile more work at once"


def _uncompiled(fn: Any) -> Any:
    """Without `compile`, but with every other decorator."""
    if isinstance(fn, types.MethodType):
        return types.MethodType(_uncompiled(fn.__func__), fn.__self__)
    is_compiled = type(fn).__module__.startswith("stridewise.capture")
    return _uncompiled(fn.__wrapped__) if is_compiled else fn


def _copied_call(
    fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], wrap: Callable[[Any], Any] | None
) -> functools.partial[Any]:
    """A call on copies, which share memory with each other as the originals do."""
    copies: dict[int, Any] = {}
    for item in pytree.flatten((fn, args, kwargs), _nodes):
        if isinstance(item, Tensor) and not item.is_leaf:  # These refuse a deep copy.
            copies.setdefault(id(item), item.detach().clone().requires_grad_())
            continue
        attempt = dict(copies)  # A failure leaves half-built objects behind.
        try:
            copy.deepcopy(item, attempt)
            copies = attempt
        except Exception:  # Such as a file or a lock.
            copies[id(item)] = item
    fn, args, kwargs = copy.deepcopy((fn, args, kwargs), copies)
    return functools.partial(wrap(fn) if wrap else fn, *args, **kwargs)


def _nodes(value: Any) -> pytree.Node | None:
    """Any mapping or dataclass is looked into as well."""
    if isinstance(value, Mapping):
        return pytree.DICT
    return _DATACLASS if dataclasses.is_dataclass(value) else pytree.derived(value)


_DATACLASS = pytree.LIST._replace(
    children=lambda value: [getattr(value, each.name, None) for each in dataclasses.fields(value)]
)


def _agree(actual: Any, expected: Any) -> bool:
    ours, theirs = pytree.flatten(actual, _nodes), pytree.flatten(expected, _nodes)
    return len(ours) == len(theirs) and all(map(_is_close, ours, theirs))


def _is_close(actual: Any, expected: Any) -> bool:
    """Inexact numbers must share half their digits. Objects that hold no numbers always pass."""
    if type(actual) is not type(expected):
        return False
    if isinstance(expected, Tensor):
        if actual.dtype != expected.dtype:
            return False
        if expected.is_floating_point() or expected.is_complex():
            eps = finfo(expected.dtype).eps
            return relative_error(_values(actual), _values(expected)) <= math.sqrt(eps)
        actual, expected = _values(actual), _values(expected)
    if not isinstance(expected, (np.ndarray, np.generic, int, float, complex)):
        return True
    actual, expected = np.atleast_1d(actual, expected)
    if expected.dtype.kind in "fc":  # These may well have come from a float32 tensor.
        return bool(relative_error(actual, expected) <= np.finfo(np.float32).eps ** 0.5)
    return expected.dtype.kind not in "biu" or bool(np.array_equal(actual, expected))


def _values(tensor: Tensor) -> Any:
    is_half = tensor.is_floating_point() and tensor.element_size() == 2
    return (tensor.float() if is_half else tensor).numpy(force=True)
