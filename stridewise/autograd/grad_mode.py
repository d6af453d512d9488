"""The contexts that switch how autograd works."""

from __future__ import annotations

from stridewise.eager.autograd.modes import enable_grad, inference_mode, no_grad, set_grad_enabled
from stridewise.eager.capturing.per_thread import ThreadSetting

__all__ = [
    "enable_grad", "inference_mode", "no_grad", "set_grad_enabled", "set_multithreading_enabled",
]  # fmt: skip

_multithreading = ThreadSetting(True)


def is_multithreading_enabled() -> bool:
    return _multithreading.get()


class set_multithreading_enabled:
    """Permit backward passes on other threads. It is a hint: they run on the caller's.

    It takes effect at once; used as a context, it is undone afterwards.
    """

    def __init__(self, mode: bool) -> None:
        self._outer = _multithreading.get()
        _multithreading.set(mode)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _multithreading.set(self._outer)
