"""`compile`, `explain` and `stats`. They import the compiler, and LLVM, only when first used."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, Unpack, cast, overload

from stridewise.eager import upcalls
from stridewise.eager.generated.table import use_generated_kernels
from stridewise.nn.modules.module import Module

if TYPE_CHECKING:
    from stridewise.capture.explain.report import Report
    from stridewise.capture.explain.stats import Stats
    from stridewise.eager.generated.table import Kernel, Operation

F = TypeVar("F", bound=Callable[..., Any])

MODES = (None, "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


class Options(TypedDict, total=False):
    fullgraph: bool
    dynamic: bool | None
    backend: str | None
    mode: str | None
    options: dict[str, Any] | None
    disable: bool
    verify: bool


@overload
def compile(model: F, **options: Unpack[Options]) -> F: ...
@overload
def compile(model: None = None, **options: Unpack[Options]) -> Callable[[F], F]: ...
def compile(
    model: Any = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str | None = "stridewise",
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    disable: bool = False,
    verify: bool = False,
) -> Any:
    """Run a function or a module as fused native code. It behaves as it does without this.

    fullgraph: make a graph break an error.
    dynamic: None shares code between sizes once they have changed, True from the start, and
        False never.
    mode: PyTorch's hint, which changes nothing here.
    options: `{"freezing": False}` keeps no packed copies of weights, and `{"winograd": False}`
        sums every convolution directly. PyTorch's other options change nothing here.
    disable: return `model` as it is.
    verify: check every kernel of every call against the interpreter, which is slow.
    """
    if backend not in (None, "stridewise", "inductor"):
        raise NotImplementedError(f"compile has only its own back end, not {backend!r}")
    if mode not in MODES:
        raise RuntimeError(f"unrecognized mode={mode!r}; it should be one of {MODES}")

    def decorate(function: F) -> F:
        if isinstance(function, (staticmethod, classmethod)):
            return cast(F, type(function)(decorate(function.__func__)))
        if not callable(function):
            raise TypeError(
                f"compile expects a function or a module, not {type(function).__name__}"
            )
        if disable:
            return function
        from stridewise.capture.function import CompiledFunction, Settings
        from stridewise.capture.module import compile_module

        wrap = compile_module if isinstance(function, Module) else CompiledFunction
        return cast(
            F, wrap(function, Settings(fullgraph, dynamic, verify, options and dict(options)))
        )

    return decorate if model is None else decorate(model)


def explain(fn: Callable[..., Any], *, target: str | None = None) -> Callable[..., Report]:
    """A function that calls `fn` once, compiled afresh, and returns a report on that call.

    target: "cpu" or "cuda", to show that back end's code wherever the tensors are, on `meta` too.
    """
    from stridewise.capture.arrays.choosing import numpy_code
    from stridewise.capture.explain.report import explain_call
    from stridewise.capture.explain.stats import cache_of

    if not callable(fn):
        raise TypeError(f"explain expects a function or a module, not {type(fn).__name__}")
    if target not in (None, "cpu", "cuda"):
        raise ValueError(f"explain's target must be 'cpu' or 'cuda', not {target!r}")

    def explained(*args: Any, **kwargs: Any) -> Report:
        found = None if target == "cuda" else numpy_code(fn, args, kwargs)
        if found is None:
            return explain_call(fn, args, kwargs, target)
        from stridewise.capture.explain.arrays import explain_arrays

        return explain_arrays(*found, kwargs, cache_of(fn))

    return explained


def stats(compiled: Callable[..., Any]) -> Stats:
    """How often a compiled function, method or module has been called, and has had to compile."""
    from stridewise.capture.explain.stats import stats_of

    return stats_of(compiled)


def _generate(operation: Operation) -> Kernel | None:
    try:
        from stridewise.capture.operations.generating import generate
        from stridewise.codegen.cpu.target import why_no_code

        reason = why_no_code()
    except (ImportError, OSError) as error:  # Eager mode works without the compiler.
        reason = f"the compiler did not load ({error})"
    if reason is None:
        return generate(operation)
    use_generated_kernels(False)
    warnings.warn(f"eager mode keeps to NumPy: {reason}", stacklevel=1)
    return None


def _on_tensors(*args: Any) -> Any:
    from stridewise.capture.arrays.differentiation import on_tensors

    return on_tensors(*args)


upcalls.compile, upcalls.on_tensors = compile, _on_tensors
upcalls.generate = _generate
upcalls.is_module = lambda value: issubclass(type(value), Module)
