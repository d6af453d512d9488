"""Contexts for a custom `Function` whose calls a level passes on, and does not put on a tape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stridewise.eager.autograd.function import Function, FunctionCtx
from stridewise.eager.autograd.history import is_tracked


class LooseContext(FunctionCtx):
    """A context with no node behind it, so whoever hands it on supplies the saved tensors."""

    saved_tensors: tuple[Any, ...] = ()


def context_after(function: type[Function], inputs: Sequence[Any], output: Any) -> LooseContext:
    ctx = LooseContext(tuple(map(is_tracked, inputs)))
    function.setup_context(ctx, tuple(inputs), output)
    return ctx
