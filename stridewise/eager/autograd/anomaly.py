"""Finding the forward operation whose backward pass fails or makes NaN."""

from __future__ import annotations

import contextlib
import traceback
import warnings
from collections.abc import Iterator, Sequence

from stridewise.eager.capturing.source import PACKAGE
from stridewise.eager.core.tensor import Tensor


class Settings:
    """As in PyTorch, these hold for all threads."""

    enabled = False
    check_nan = True


def is_anomaly_enabled() -> bool:
    """Whether operations remember where they were called, for errors in the backward pass."""
    return Settings.enabled


def is_anomaly_check_nan_enabled() -> bool:
    return Settings.check_nan


def set_anomaly_enabled(enabled: bool, check_nan: bool = True) -> None:
    Settings.enabled, Settings.check_nan = enabled, check_nan


class set_detect_anomaly:
    """Takes effect at once; used as a context, it is undone afterwards."""

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        self._outer = Settings.enabled, Settings.check_nan
        set_anomaly_enabled(mode, check_nan)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        Settings.enabled, Settings.check_nan = self._outer


@contextlib.contextmanager
def detect_anomaly(check_nan: bool = True) -> Iterator[None]:
    """Raise at the first NaN in a gradient, and name the forward call behind any error."""
    with set_detect_anomaly(True, check_nan):
        yield


def user_stack() -> str:
    frames = [
        frame for frame in traceback.extract_stack() if not frame.filename.startswith(PACKAGE)
    ]
    return "".join(traceback.format_list(frames))


@contextlib.contextmanager
def blaming(name: str, stack: str | None) -> Iterator[None]:
    """Show where a node was made, if it raises."""
    try:
        yield
    except Exception:
        where = stack or "  unknown, since it ran before anomaly detection was enabled"
        warnings.warn(f"Error detected in {name}. The forward call was:\n{where}", stacklevel=1)
        raise


def refuse_nan(name: str, gradients: Sequence[Tensor | None]) -> None:
    for position, gradient in enumerate(gradients if Settings.check_nan else ()):
        if gradient is not None and gradient.detach().isnan().any():
            raise RuntimeError(f"Function '{name}' returned nan values in its {position}th output.")
