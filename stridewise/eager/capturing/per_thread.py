"""Settings that each thread has for itself."""

from __future__ import annotations

import threading
from typing import Generic, TypeVar

from stridewise.eager.capturing.effects import Setting, guarded

T = TypeVar("T")


class ThreadSetting(Generic[T]):
    """A `Setting` that starts with the same value on every thread."""

    def __init__(self, initial: T) -> None:
        own = threading.local()
        self._own = lambda: vars(own).setdefault("setting", Setting(initial))
        self._query = lambda: self._own()._value

    def get(self) -> T:
        value: T = guarded(self._query)
        return value

    def set(self, value: T) -> None:
        self._own().set(value)
