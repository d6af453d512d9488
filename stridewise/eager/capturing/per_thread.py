"""Settings that each thread has for itself."""

from __future__ import annotations

import threading
from typing import Generic, TypeVar

from stridewise.eager.capturing.effects import Setting, guarded

T = TypeVar("T")


class _OnEachThread(threading.local, Generic[T]):
    def __init__(self, initial: T) -> None:
        self.setting = Setting(initial)


class ThreadSetting(Generic[T]):
    """A `Setting` that starts with the same value on every thread."""

    def __init__(self, initial: T) -> None:
        self._own = _OnEachThread(initial)
        self._query = lambda: self._own.setting._value

    def get(self) -> T:
        return guarded(self._query)

    def set(self, value: T) -> None:
        self._own.setting.set(value)
