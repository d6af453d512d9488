"""Whether a call is one of NumPy code, or of tensor code. Only the former loads the rest."""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from stridewise.capture.compile.cache import TraceCache, some_leaves
from stridewise.capture.replay.recorder import Recorder
from stridewise.eager.core.tensor import Tensor

if TYPE_CHECKING:
    from stridewise.capture.arrays.function import ArrayFunction

_PLAIN = frozenset({np.ndarray, int, float})
DEEPEST = 3  # Of the functions that are looked into, for what they name.


def package_of(value: Any) -> str:
    is_module = isinstance(value, types.ModuleType)
    return str(value.__name__ if is_module else getattr(value, "__module__", "")).partition(".")[0]


def _named_by(function: Any, depth: int = DEEPEST) -> Iterator[Any]:
    """The globals and cells that a function may read, and those of the functions among them."""
    function = getattr(function, "_uncompiled", function)
    codes = [function.__code__] if isinstance(function, types.FunctionType) else []
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    names = {name for code in codes for name in code.co_names}
    found = [function.__globals__[x] for x in names if x in function.__globals__]
    found += [sys.modules[x] for x in names & {"stridewise", "torch", "numpy"} if x in sys.modules]
    cells = function.__closure__ or () if codes else ()
    found += [x for each in cells for x in _contents(each)]
    package = package_of(function)
    for value in found:
        is_compiled = _chooser_of(value) is not None
        if not is_compiled:
            yield value
        is_users = isinstance(value, types.FunctionType) and package_of(value) == package
        if depth and (is_compiled or is_users):
            yield from _named_by(value, depth - 1)


def _chooser_of(value: Any) -> Chooser | None:
    """None for anything but a compiled function."""
    slot = inspect.getattr_static(value, "_arrays", None)  # It runs none of the user's code.
    found = getattr(value, "_arrays", None) if type(slot) is types.MemberDescriptorType else None
    return found if isinstance(found, Chooser) else None


def _contents(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def _packages(values: Iterator[Any] | list[Any]) -> set[str]:
    """Those that these objects, or their classes, come from."""
    named = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)
    return {
        package_of(x) for y in values for x in ([y] if isinstance(y, named) else type(y).__mro__)
    }


class Chooser:
    """A function is taken for NumPy code if it names or is given NumPy's objects, and none of ours.

    It may yet reach tensors in some other way. Then it has a break, so the first call with breaks
    is recorded too, and if that records anything, the function is tensor code from then on.
    """

    def __init__(self, function: Any, cache: TraceCache, fullgraph: bool, options: Any) -> None:
        is_method = isinstance(function, types.MethodType)
        self._function = function.__func__ if is_method else function
        self._own: tuple[Any, ...] = (function.__self__,) if is_method else ()
        self._cache, self._fullgraph, self._options = cache, fullgraph, options or {}
        self._is_possible = isinstance(self._function, types.FunctionType)
        self._names: set[str] | None = None
        self._arrays: ArrayFunction | None = None  # Once it has been found to be NumPy code.

    def takes(self, args: Any, kwargs: Any) -> bool:
        if self._arrays is not None:
            for each in (*args, *kwargs.values()):  # This is on the way of every call.
                if type(each) not in _PLAIN and any(
                    isinstance(x, Tensor) for x in some_leaves(each)
                ):
                    return False
            return True
        if not self._is_possible or any(isinstance(each, Tensor) for each in args):
            return False
        if self._names is None:
            self._names = _packages(_named_by(self._function))
        given = _packages(
            [x for each in (*self._own, *args, *kwargs.values()) for x in some_leaves(each)]
        )
        self._is_possible = self._names.isdisjoint(("stridewise", "torch"))
        packages = given | self._names
        return packages.isdisjoint(("stridewise", "torch")) and not packages.isdisjoint(
            ("numpy", "scipy")
        )

    def call(self, args: Any, kwargs: Any) -> Any:
        if self._arrays is not None:
            return self._arrays((*self._own, *args), kwargs)
        from stridewise.capture.arrays.function import ArrayFunction, Options
        from stridewise.capture.arrays.verification import VerifiedFunction

        verifies = self._cache.compiler.verify
        races = self._options.get("race", True) and not (self._fullgraph or verifies)
        arrays = (VerifiedFunction if verifies else ArrayFunction)(
            self._function, self._cache, Options(False, races)
        )
        args = (*self._own, *args)
        frame = arrays.frame_for(args, kwargs)
        match = frame and arrays.match(frame)
        if match and not (match.region.breaks or match.region.obstacle):
            self._arrays = arrays
        arrays.options = Options(self._fullgraph and self._arrays is not None, races)
        if self._arrays is not None:
            return arrays(args, kwargs)
        with Recorder(self._cache, self._fullgraph) as recorder:
            result = arrays(args, kwargs)
        self._is_possible = recorder.is_idle and not any(
            isinstance(x, Tensor) for x in some_leaves(result)
        )
        if self._is_possible:
            self._arrays, arrays.options = arrays, Options(self._fullgraph, races)
            if self._fullgraph and frame and match:
                arrays.forbid_breaks(match.region)
        return result


def numpy_code(callee: Any, args: Any, kwargs: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """If a call is one of NumPy code, its plain function and its positional arguments."""
    if isinstance(callee, types.MethodType):
        return numpy_code(callee.__func__, (callee.__self__, *args), kwargs)
    chooser = _chooser_of(callee) or Chooser(callee, TraceCache(""), False, None)
    return (chooser._function, (*chooser._own, *args)) if chooser.takes(args, kwargs) else None
