"""A progress bar: that of `tqdm` where it is installed, and otherwise a plain one."""

from __future__ import annotations

import importlib
import sys
from typing import Any, Self


class PlainBar:
    """As much of `tqdm` as downloads use."""

    def __init__(self, total: int | None = None, disable: bool = False, **style: Any) -> None:
        self.total, self.disable, self.n = total, disable, 0

    def update(self, n: int = 1) -> None:
        self.n += n
        self._show(f"\r{self.n / self.total:.1%}" if self.total else f"\r{self.n} bytes")

    def close(self) -> None:
        self._show("\n")
        self.disable = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _show(self, text: str) -> None:
        if not self.disable:
            print(text, end="", file=sys.stderr, flush=True)


try:
    tqdm: Any = importlib.import_module("tqdm").tqdm
except ImportError:
    tqdm = PlainBar
