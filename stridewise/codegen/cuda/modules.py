"""Compiling kernels: together, since starting NVRTC is much of the cost, and each only once."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

from stridewise.codegen import disk_cache
from stridewise.codegen.cpu import jit
from stridewise.codegen.cuda.emitter import DeviceKernel
from stridewise.eager.cuda import language, nvrtc, runtime

MOST_KERNELS = 4096  # Those that a graph still uses stay loaded beyond this.
FORMAT = "whole cubin"  # A cache may hold entries without this in their key, which lack a byte.

_loaded: collections.OrderedDict[tuple[Any, ...], Any] = collections.OrderedDict()


def load(kernels: Sequence[DeviceKernel]) -> list[Any]:
    """A `cupy.RawKernel` for each, compiled for the current GPU."""
    cupy = runtime.library()
    architecture = f"sm_{cupy.cuda.Device().compute_capability}"
    keys = [(cupy, architecture, kernel.name) for kernel in kernels]
    with jit.LOCK:
        missing = {key: kernel for key, kernel in zip(keys, kernels) if key not in _loaded}
        if missing:
            module = nvrtc.load(_cubin(source_of(list(missing.values())), architecture))
            _loaded.update({key: module.get_function(each.name) for key, each in missing.items()})
        functions = [_loaded[key] for key in keys]
        while len(_loaded) > MOST_KERNELS:
            _loaded.popitem(last=False)
        return functions


def source_of(kernels: Sequence[DeviceKernel]) -> str:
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
