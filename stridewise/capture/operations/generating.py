"""From an operation to its kernel, by the shortest way that is known."""

from __future__ import annotations

import contextlib
import warnings
from typing import NamedTuple

import cachetools

from stridewise.capture.direct.script import MISS
from stridewise.capture.dynamic.symints import Assumptions
from stridewise.capture.events import CompilerWarning
from stridewise.capture.operations.buckets import Bucket
from stridewise.capture.operations.families import Family, Pattern
from stridewise.capture.operations.kernels import OperationKernel, Wiring
from stridewise.capture.operations.tracing import Traced, trace
from stridewise.codegen.cpu import jit
from stridewise.codegen.cpu.executable import Code
from stridewise.codegen.cpu.stored import code_for
from stridewise.eager.capturing.source import user_line
from stridewise.eager.generated.table import Operation

MOST_BUCKETS, MOST_PATTERNS = 1024, 2048
MOST_FAMILIES = 4  # For one pattern, counting the attempts that failed.


class Shortcut(NamedTuple):
    family: Family  # Of a match and what is sized, or of None if there is no code.
    code: Code | None = None
    wiring: Wiring | None = None


_codes = cachetools.LRUCache[object, Code | None](MOST_BUCKETS)
_shortcuts = cachetools.LRUCache[object, list[Shortcut | None]](MOST_PATTERNS)


def generate(operation: Operation) -> OperationKernel | None:
    """None if it has to run as it is."""
    try:
        with jit.LOCK:
            return _generate(operation)
    except Exception as error:
        message = (
            f"the compiler failed ({type(error).__name__}: {error}), so this operation is not "
            "generated; results are still right, but please report this"
        )
        warnings.warn_explicit(message, CompilerWarning, *user_line(), module="stridewise")
        return None


def _generate(operation: Operation) -> OperationKernel | None:
    pattern = Pattern(operation)
    has_recurred = pattern.key in _shortcuts
    shortcuts = _shortcuts.setdefault(pattern.key, [])
    for family, code, wiring in filter(None, shortcuts):
        if (found := family.at(pattern.sizes)) is not MISS:
            return OperationKernel(code, found[0], wiring, found[1]) if code and wiring else None
    traced, bucket = trace(operation), None
    if isinstance(traced, Traced):
        bucket = Bucket(traced.graph, pattern.dimensions)
    if has_recurred and pattern.sizes and len(shortcuts) < MOST_FAMILIES:
        shortcuts.append(None)
        with contextlib.suppress(Exception):  # Whatever cannot follow a symbol, tracing remains.
            shortcuts[-1] = _shortcut(pattern, traced, bucket)
    if isinstance(traced, str) or bucket is None or (code := _code_of(bucket)) is None:
        return None
    return OperationKernel(code, bucket.own_match, traced.wiring, traced.sized)


def _shortcut(pattern: Pattern, real: Traced | str, bucket: Bucket | None) -> Shortcut | None:
    """None unless the operation does with symbols just what it did without."""
    assumptions = Assumptions()
    assumptions.may_solve = False
    shadow = trace(pattern.with_symbols(assumptions))
    if isinstance(shadow, str) or isinstance(real, str) or bucket is None:
        return Shortcut(Family(None, assumptions)) if shadow == real else None
    if shadow.wiring != real.wiring or (match := bucket.match(shadow.graph)) is None:
        return None
    family = Family((match, shadow.sized), assumptions)
    return (
        Shortcut(family, _code_of(bucket), real.wiring) if family.sample[1] == real.sized else None
    )


def _code_of(bucket: Bucket) -> Code | None:
    """None unless it is all generated code, and each result is new memory of its own."""
    if bucket.key not in _codes:
        code = code_for(graph := bucket.with_symbols())
        is_fresh = len({*code.placement.outputs}) == len(graph.outputs)
        _codes[bucket.key] = code if is_fresh and not code.called else None
    return _codes[bucket.key]
