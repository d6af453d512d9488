"""Running a program twice from scratch, eager and compiled, and finding where they first differ."""

import contextlib
import contextvars
import itertools
import os
import random
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import stridewise as torch
from stridewise.capture.events import CompilerWarning
from stridewise.eager.ops.python import printing
from tools.fuzz_state.observer import PROGRAM, Facts, Observer, Values

# Relative to a tensor's largest value, or to 1. Other dtypes must agree exactly.
TOLERANCES = {
    torch.float64: 1e-6,  # Some come from float32 numbers.
    torch.float32: 1e-5,
    torch.complex64: 1e-5,
    torch.complex128: 1e-6,
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
}

# How to read each global that a program may change, and how to put it back.
SETTINGS: dict[str, Callable[[Any], object]] = {
    "torch.get_default_dtype()": torch.set_default_dtype,
    "torch.is_grad_enabled()": torch.set_grad_enabled,
    "torch.are_deterministic_algorithms_enabled()": torch.use_deterministic_algorithms,
    "torch.get_float32_matmul_precision()": torch.set_float32_matmul_precision,
    "torch.default_generator.__getstate__()": torch.default_generator.__setstate__,
    "torch.eager.ops.python.printing._options.get()": printing._options.set,
}
# These change only in `with` statements.
MODES = ("torch.is_inference_mode_enabled()", "torch.is_autocast_enabled('cpu')")
_READ_GLOBALS = compile(", ".join([*SETTINGS, *MODES]), "<settings>", "eval")

# What is not the value of an expression is described in quotes.
WARNINGS, ERROR = "'the warnings'", "'the error that ends the script'"


class Mismatch(NamedTuple):
    call: int
    expression: str
    eager: object
    compiled: object

    @property
    def kind(self) -> str:
        return self.expression if self.expression in (WARNINGS, ERROR) else "state"

    def __str__(self) -> str:
        where = f"after call {self.call}, {self.expression}"
        return f"{where} should be {self.eager}, but is {self.compiled}"


class Comparison(NamedTuple):
    mismatch: Mismatch | None
    direct_calls: int
    has_served_new_size: bool  # Whether one of them had an `x` of a shape that no call had before.


def compare(source: str) -> Comparison:
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        code = compile(source, "<program>", "exec")
    eager, compiled = Run(code, lambda function: function), Run(code, torch.compile)
    pairs = enumerate(zip(eager.observations, compiled.observations), 1)
    mismatches = (found for call, pair in pairs for found in _mismatches(call, *pair))
    return Comparison(next(mismatches, None), compiled.direct_calls, compiled.has_served_new_size)


class Run:
    """One run of a program: what it showed after each call, and how it ended."""

    def __init__(self, code: types.CodeType, compiler: Callable[[Any], Any]) -> None:
        self.observations: list[Facts] = []
        self.direct_calls, self.has_served_new_size = 0, False
        self._callables: list[Any] = []
        self._shapes: set[object] = set()
        self._compiler, self._observer = compiler, Observer()
        self._globals = {"__name__": PROGRAM, "compile": self._compile, "see": self._see}
        self._hidden = {*self._globals, "__builtins__", "__warningregistry__", "f", "body"}
        with _fresh_settings(), warnings.catch_warnings(record=True) as self._warnings:
            warnings.simplefilter("always")
            try:
                contextvars.copy_context().run(exec, code, self._globals)
                self.observations.append({ERROR: None})
            except Exception as error:
                self.observations.append({ERROR: type(error).__name__})
        self._globals.clear()  # Its cycles would otherwise wait for the collector.

    def _compile(self, function: Any) -> Any:
        if not callable(
            function
        ):  # Shrinking can leave None, of which `compile` makes a decorator.
            raise TypeError("there is nothing to compile")
        compiled = self._compiler(function)
        if compiled is not function:
            self._callables.append(compiled)
        if isinstance(function, types.FunctionType):
            self._observer.opaque |= {id(function): function, id(compiled): compiled}
        return compiled

    def _count_direct_calls(self) -> None:
        total = sum(torch.stats(each).direct_calls for each in self._callables)
        shape = getattr(self._globals.get("x"), "shape", None)
        self.has_served_new_size |= total > self.direct_calls and shape not in self._shapes
        self.direct_calls = total
        self._shapes.add(shape)

    def _see(self) -> None:
        self._count_direct_calls()
        issued = [each for each in self._warnings if not _is_advice(each)]
        facts = {WARNINGS: [f"{each.category.__name__}: {each.message}" for each in issued]}
        self._warnings.clear()
        roots = [
            (name, value)
            for name, value in self._globals.items()
            if name not in self._hidden and not _is_definition(name, value)
        ]
        roots.sort(key=lambda root: root[0] != "result")
        state = self._observer.facts(roots)
        self.observations.append({ERROR: None, **facts, **state, **_read_globals()})


def _is_definition(name: str, value: object) -> bool:
    """Imports, functions and classes are seen only by way of a result or a subject's variable."""
    is_variable = name[-1].isdigit() or name in ("result", "last")
    return not is_variable and isinstance(value, (types.ModuleType, types.FunctionType, type))


def _is_advice(warning: warnings.WarningMessage) -> bool:
    """The compiler may say that it is of no use to a function, but not that it has failed."""
    return warning.category is CompilerWarning and "compiler failed" not in str(warning.message)


def _read_globals() -> Facts:
    return dict(zip([*SETTINGS, *MODES], eval(_READ_GLOBALS, {"torch": torch})))


@contextlib.contextmanager
def _fresh_settings() -> Iterator[None]:
    saved, stream = _read_globals(), random.getstate()
    torch.default_generator.manual_seed(0)
    random.seed(0)
    try:
        yield
    finally:
        os.environ.pop("FUZZED", None)
        sys.modules.pop("fuzzed_settings", None)
        random.setstate(stream)
        for expression, restore in SETTINGS.items():
            restore(saved[expression])


def _mismatches(call: int, eager: Facts, compiled: Facts) -> Iterator[Mismatch]:
    if eager == compiled and list(eager) == list(compiled):
        return
    pairs = itertools.zip_longest(eager.items(), compiled.items(), fillvalue=("None", "nothing"))
    for (expression, expected), (other, got) in pairs:
        if expression != other:
            yield Mismatch(call, expression, expected, f"missing, and {other} is {got}")
        elif isinstance(expected, Values) and isinstance(got, Values):
            if not _are_close(expected, got):
                yield Mismatch(call, expression, expected.numbers, got.numbers)
        elif expected != got:
            yield Mismatch(call, expression, expected, got)


def _are_close(expected: Values, got: Values) -> bool:
    if expected == got or expected.dtype not in TOLERANCES:
        return expected == got
    wanted = np.array(expected.numbers)
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
    return np.allclose(got.numbers, wanted, 0, TOLERANCES[expected.dtype] * scale, equal_nan=True)
