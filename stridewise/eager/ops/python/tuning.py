"""Settings that tune parts of PyTorch which have no counterpart here. None changes a result."""

from __future__ import annotations

from stridewise.eager.capturing.effects import Setting
from stridewise.eager.ops.python.settings import setting

_interop_threads = Setting(1)
_warn_always = Setting(False)


@setting
def set_num_interop_threads(count: int, /) -> None:
    """Permit running operators side by side. It is a hint: they run one after another."""
    if not isinstance(count, int) or count < 1:
        raise RuntimeError(f"set_num_interop_threads expects a positive integer, but got {count}")
    _interop_threads.set(count)


@setting
def get_num_interop_threads() -> int:
    return _interop_threads.get()


@setting
def set_warn_always(b: bool, /) -> None:
    """Ask for every repeat of a warning. It is a hint: only Python's filters hold any back."""
    _warn_always.set(bool(b))


@setting
def is_warn_always_enabled() -> bool:
    return _warn_always.get()


@setting
def set_flush_denormal(mode: bool, /) -> bool:
    """Whether denormal numbers can be flushed to zero. They cannot, so nothing changes."""
    return False
