"""An exported program, and the functions that make, save, load and build one."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

from stridewise.eager.autograd.modes import no_grad
from stridewise.eager.core.state import local
from stridewise.eager.core.tensor import Tensor
from stridewise.export import _format
from stridewise.export._contents import Case, Contents
from stridewise.export._signature import Signature
from stridewise.ir.index_maps import shape_text
from stridewise.nn.modules.module import Module
from stridewise.serialization import container
from stridewise.serialization.files import File, loading, writing


class ExportedProgram:
    """A model's graphs and weights, which no longer need its source. `export` makes one."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    @property
    def state_dict(self) -> dict[str, Tensor]:
        """The parameters and persistent buffers, under the model's names for them."""
        return {
            path: weight.tensor
            for name, weight in self._contents.weights.items()
            for path in (name, *weight.aliases)
            if weight.kind != "constant"
        }

    @property
    def range_constraints(self) -> dict[str, range]:
        """The values that each `Dim` may have."""
        return {symbol.name: values for symbol, values in self._contents.region.items()}

    def module(self) -> Module:
        """A module that runs the program as compiled code, with its own copy of changing state."""
        from stridewise.export._module import ExportedModule  # It imports LLVM.

        with no_grad():
            return ExportedModule(self._contents)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError("a program cannot be called; use program.module()(...)")

    def __str__(self) -> str:
        return "\n\n".join("\n".join(_case_lines(case)) for case in self._contents.cases)


def _case_lines(case: Case) -> Iterator[str]:
    if case.region:
        ranges = [f"{x[0]} <= {symbol.name} <= {x[-1]}" for symbol, x in case.region.items()]
        yield f"when {' and '.join(ranges)}:"
    for at, (op, inputs, shape, dtype, _, attrs, source) in enumerate(case.operations):
        parts = [*[f"%{each}" for each in inputs], *[f"{k}={v}" for k, v in attrs.items()]]
        kind = dtype.name + shape_text(shape)
        yield f"%{at}: {kind} = {op} {', '.join(parts)}" + (f"  # {source}" if source else "")
    yield from (f"raise {check.error} if %{check.failed}" for check in case.checks)
    yield from (f"%{target} <- %{value}" for target, value in case.writes)
    yield f"return {', '.join(f'%{at}' for at in case.outputs)}"


def contents_of(program: ExportedProgram) -> Contents:
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"expected what export() returns, but got {type(program).__name__}")
    return program._contents


def export(
    mod: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Mapping[str, Any] | tuple[Any, ...] | list[Any] | None = None,
    strict: bool = False,
) -> ExportedProgram:
    """Capture all that a module or a function computes from arguments like these.

    dynamic_shapes: for each argument, by name or by position, `{dimension: Dim}` or None.
        Other sizes, the dtypes and all arguments that are not tensors are fixed.
    strict: PyTorch's choice of tracer, which changes nothing here.
    """
    from stridewise.export._cases import explore, resolve_hints
    from stridewise.export._tracing import Subject

    if not callable(mod):
        raise TypeError(f"export() needs a module or a function, not {type(mod).__name__}")
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple of example arguments, not {type(args).__name__}")
    if local.state.recorder is not None:
        raise RuntimeError("export() cannot run inside a compiled function")
    with no_grad():
        signature = Signature(mod, args, kwargs or {}, dynamic_shapes)
        if signature.hints:
            resolved = resolve_hints(Subject(mod, signature))
            signature = Signature(mod, args, kwargs or {}, dynamic_shapes, resolved)
        return ExportedProgram(explore(Subject(mod, signature)))


def save(ep: ExportedProgram, f: File, *, extra_files: Mapping[str, str] | None = None) -> None:
    """Write a program, and any texts in `extra_files`, to a path or a binary file object."""
    contents, texts = contents_of(ep), dict(extra_files or {})
    if not all(type(each) is str for item in texts.items() for each in item):
        raise TypeError("the names and the contents of extra_files must be strings")
    with writing(f) as file:
        _format.write(contents, texts, file)


def load(f: File, *, extra_files: MutableMapping[str, str] | None = None) -> ExportedProgram:
    """Read and verify what `save` wrote. `extra_files` is given the texts that were saved."""
    with loading(f) as (file, size, opening):
        contents, texts = _format.read(file, size, opening, isinstance(f, os.PathLike | str))
    if extra_files is not None:
        extra_files.update(texts)
    return ExportedProgram(contents)


def build(
    program: ExportedProgram,
    folder: str | os.PathLike[str],
    *,
    name: str = "model",
    cpu: str | None = None,
    options: dict[str, Any] | None = None,
) -> None:
    """Write `name.o`, `name.h` and `name.weights` for a C program, which needs no Python.

    name: also starts the names of the functions, as in `model_run`.
    cpu: a processor such as "x86-64-v3" or "aarch64"; by default, this machine's.
    options: those of `compile`, which say how the weights are packed.
    """
    from stridewise.export._native.linking import files

    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name):
        raise ValueError(f"name must be an identifier in C, not {name!r}")
    contents = files(contents_of(program), name, cpu, options or {})
    Path(folder).mkdir(parents=True, exist_ok=True)
    for suffix, data in contents.items():
        with writing(Path(folder, name + suffix)) as file:
            container.write_all(file, data)
