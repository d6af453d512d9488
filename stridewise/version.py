"""The version of Stridewise, and of the GPU toolkits that it was built with: none."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from stridewise import _version

__all__ = ["__version__", "cuda", "hip"]


def _by_release(compare: Callable[[Any, Any], bool]) -> Callable[[str, Any], bool]:
    def method(self: str, other: Any) -> bool:
        from packaging.version import InvalidVersion, Version

        text = ".".join(map(str, other)) if isinstance(other, tuple) else other
        try:
            return compare(Version(self), text if isinstance(text, Version) else Version(text))
        except (InvalidVersion, TypeError):
            return compare(str(self), other)

    return method


class _Version(str):
    """It compares as a version, with text or with a tuple such as `(2, 6)`."""

    __slots__ = ()
    __hash__ = str.__hash__
    __eq__, __ne__ = _by_release(operator.eq), _by_release(operator.ne)
    __lt__, __le__ = _by_release(operator.lt), _by_release(operator.le)
    __gt__, __ge__ = _by_release(operator.gt), _by_release(operator.ge)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)  # So that a checkpoint which records it holds plain text.


__version__ = _Version(_version.__version__)
cuda: str | None = None
hip: str | None = None
