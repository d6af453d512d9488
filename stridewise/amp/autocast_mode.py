"""Switching autocast on and off. `eager.autocast` lists the operators that it affects."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any, Self

from stridewise.eager.capturing.per_thread import ThreadSetting
from stridewise.eager.capturing.trust import trusted
from stridewise.eager.core import dtypes
from stridewise.eager.core.autocast import (
    Precisions,
    changed,
    converted,
    low_precision,
    setting,
    switch,
)
from stridewise.eager.core.devices import KNOWN_TYPES, Device
from stridewise.eager.core.dtypes import DType
from stridewise.eager.core.state import local
from stridewise.eager.cuda.runtime import device_count

Function = Callable[..., Any]

# What autocast takes on each type of device, unless it is given a precision.
USUAL_PRECISIONS = {
    kind: ThreadSetting(dtypes.bfloat16 if kind == "cpu" else dtypes.float16)
    for kind in KNOWN_TYPES
}


class autocast(contextlib.ContextDecorator):
    """A context, or a decorator, in which products run in half precision and losses in float32.

    It applies to the current thread. `cache_enabled` is a hint that changes nothing.
    """

    def __init__(
        self,
        device_type: str,
        dtype: DType | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        if not isinstance(device_type, str):
            raise ValueError(f"device_type must be a string such as 'cpu', not {device_type!r}")
        self.device = device_type.partition(":")[0]
        if self.device not in KNOWN_TYPES - {"meta"}:
            raise RuntimeError(f"unsupported autocast device_type '{device_type}'")
        self.fast_dtype = dtype or get_autocast_dtype(self.device)
        self._enabled = enabled and self.fast_dtype in dtypes.HALVES and is_present(self.device)
        if enabled and not self._enabled:
            reason = f"{self.fast_dtype.name} on {self.device}"
            warnings.warn(
                f"autocast to {reason} is not available. Disabling autocast.", stacklevel=2
            )
        self._outer: list[Precisions | None] = []

    def __enter__(self) -> Self:
        self._outer.append(switch(changed(self.device, self.fast_dtype if self._enabled else None)))
        return self

    def __exit__(self, *exception: object) -> None:
        switch(self._outer.pop())

    def _recreate_cm(self) -> autocast:
        """A decorated function may run on several threads at once."""
        return autocast(self.device, self.fast_dtype, self._enabled)


@trusted
def is_present(device_type: str) -> bool:
    """Whether this machine has such a device, and it does mixed precision."""
    return device_type == "cpu" or (device_type == "cuda" and device_count() > 0)


def is_autocast_available(device_type: str) -> bool:
    return is_present(device_type)


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    return low_precision(device_type) is not None


def get_autocast_dtype(device_type: str) -> DType:
    return low_precision(device_type) or USUAL_PRECISIONS[Device(device_type).type].get()


def custom_fwd(
    fwd: Function | None = None, *, device_type: str, cast_inputs: DType | None = None
) -> Function:
    """For a `Function.forward`. With `cast_inputs`, it runs in that dtype without autocast."""
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        ctx._autocast = local.state.autocast
        if cast_inputs is not None and is_autocast_enabled(device_type):
            ctx._autocast = changed(device_type, None)
            args, kwargs = converted(args, kwargs, cast_inputs, device_type)
        with setting(ctx._autocast):
            return fwd(ctx, *args, **kwargs)

    return forward


def custom_bwd(bwd: Function | None = None, *, device_type: str) -> Function:
    """For a `Function.backward`, which then runs in the same mode as its `custom_fwd` did."""
    if bwd is None:
        return functools.partial(custom_bwd, device_type=device_type)

    @functools.wraps(bwd)
    def backward(ctx: Any, *gradients: Any) -> Any:
        with setting(ctx._autocast):
            return bwd(ctx, *gradients)

    return backward
