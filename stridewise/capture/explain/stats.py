"""What `stats` tells of a compiled function."""

from __future__ import annotations

import dataclasses
import inspect
import types
from typing import Any

from stridewise.capture.compile.cache import TraceCache
from stridewise.capture.function import CompiledFunction
from stridewise.capture.module import CompiledModule
from stridewise.eager import upcalls


@dataclasses.dataclass(frozen=True)
class Stats:
    """Counts up to one moment. Graphs and kernels include those of backward passes."""

    calls: int
    direct_calls: int  # Those that did not run the function's Python.
    graphs_compiled: int
    kernels_compiled: int  # By LLVM: those found in memory or on disk do not count.
    frozen_bytes: int = 0  # What it keeps beside the weights: their packed copies, for one.


def stats_of(compiled: object) -> Stats:
    cache = cache_of(compiled)
    if cache is None:
        raise TypeError(f"stats expects what compile returned, not {type(compiled).__name__}")
    log = cache.log
    counts = cache.calls, cache.direct_calls, log.graphs_compiled, log.kernels_compiled
    return Stats(*counts, cache.frozen_bytes())


def cache_of(compiled: Any) -> TraceCache | None:
    """The cache behind a compiled function, method or module; None for anything else."""
    if isinstance(compiled, CompiledModule):
        compiled = compiled._compiled
    elif upcalls.is_module(compiled):
        compiled = compiled.forward
    if isinstance(compiled, types.MethodType):
        compiled = compiled.__func__
    found = inspect.unwrap(compiled, stop=lambda each: isinstance(each, CompiledFunction))
    return found._trace_cache if isinstance(found, CompiledFunction) else None
