"""Compiling kernels: together, since starting NVRTC is much of the cost, and each only once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cachetools

from stridewise.codegen import disk_cache
from stridewise.codegen.cpu import jit
from stridewise.codegen.cuda.emitter import DeviceKernel
from stridewise.eager.cuda import language, nvrtc, runtime
from stridewise.eager.cuda.attention import Attention

Code = DeviceKernel | Attention

MOST_KERNELS = 4096  # Those that a graph still uses stay loaded beyond this.
FORMAT = "whole cubin"  # A cache may hold entries without this in their key, which lack a byte.

_loaded = cachetools.LRUCache[tuple[Any, ...], Any](MOST_KERNELS)


def load(kernels: Sequence[Code]) -> list[Any]:
    """A `cupy.RawKernel` for each, compiled for the current GPU."""
    cupy = runtime.library()
    architecture = f"sm_{cupy.cuda.Device().compute_capability}"
    keys = [(cupy, architecture, kernel.name) for kernel in kernels]
    with jit.LOCK:
        functions = {key: _loaded[key] for key in keys if key in _loaded}
        missing = {key: kernel for key, kernel in zip(keys, kernels) if key not in functions}
        if missing:
            module = nvrtc.load(_cubin(source_of(list(missing.values())), architecture))
            for key, kernel in missing.items():
                functions[key] = _loaded[key] = module.get_function(kernel.name)
        return [functions[key] for key in keys]


def source_of(kernels: Sequence[Code]) -> str:
    """One source for several kernels. Equal kernels have equal names, and appear once."""
    return "\n".join([language.prelude(), *{each.name: each.function for each in kernels}.values()])


def _cubin(source: str, architecture: str) -> bytes:
    key = disk_cache.key_for(FORMAT, source, architecture, nvrtc.version(), *nvrtc.OPTIONS)
    cubin = disk_cache.load(key)
    if cubin is None:
        cubin = nvrtc.compile(source, architecture).cubin
        disk_cache.store(key, cubin)
        jit.Library.compiled += source.count("__global__")
    return cubin
