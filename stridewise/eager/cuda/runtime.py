"""Finding CuPy, and the GPUs that it can reach."""

from __future__ import annotations

import functools
from typing import Any

LEAST_VERSION = 14  # The first with bfloat16.
INSTALL = "install the `cuda` extra, or the `cupy` package for your version of CUDA"


def library() -> Any:
    """CuPy, or an error that says what to install."""
    if problem := why_unavailable():
        raise RuntimeError(f"Stridewise has no backend for 'cuda' here: {problem}")
    import cupy

    return cupy


@functools.cache
def why_unavailable() -> str | None:
    try:
        import cupy
    except ImportError as error:
        state = "is not installed" if error.name == "cupy" else f"cannot be imported ({error})"
        return f"CuPy {state}; {INSTALL}"
    if int(cupy.__version__.partition(".")[0]) < LEAST_VERSION:
        return f"CuPy {cupy.__version__} is older than version {LEAST_VERSION}; {INSTALL}"
    try:
        problem = None if cupy.cuda.runtime.getDeviceCount() else "it counts none"
    except cupy.cuda.runtime.CUDARuntimeError as error:
        problem = str(error)
    return problem and f"CuPy finds no GPU ({problem}); it needs one, and NVIDIA's driver installed"


@functools.cache
def device_count() -> int:
    return 0 if why_unavailable() else int(library().cuda.runtime.getDeviceCount())


def current_index() -> int:
    """The GPU that plain "cuda" means on this thread."""
    return int(library().cuda.runtime.getDevice())


def checked_index(index: int | None) -> int:
    """The index of a GPU that exists."""
    if index is None:
        return current_index()
    library()
    if index >= device_count():
        raise RuntimeError(f"invalid device 'cuda:{index}': the GPUs number {device_count()}")
    return index
