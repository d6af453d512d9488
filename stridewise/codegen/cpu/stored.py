"""Whole graphs in the disk cache, so that a second process runs no pass and emits nothing.

An entry is a pickle of the steps, trusted just as the machine code beside it is. It names each
kernel's own entry, and has no eager kernel: those are taken from the graph at hand, by position.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import io
import pickle
import sys
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np

from stridewise.codegen import disk_cache
from stridewise.codegen.cpu import jit
from stridewise.codegen.cpu.emitter import KERNEL
from stridewise.codegen.cpu.executable import Code, default_target
from stridewise.codegen.cpu.kernels import MachineKernel, planned_threads
from stridewise.codegen.cpu.linking import Linked, Stub, compile_graph
from stridewise.eager.capturing.source import PACKAGE
from stridewise.ir.graph import EagerKernel, Graph, Node
from stridewise.ir.symbolic import Atom, Division, Index, Polynomial, Symbol
from stridewise.passes import pipeline
from stridewise.passes.pieces.structure import Excerpt, Structures, kernels_in

# All the source that decides a graph's code. The passes fold constants with eager mode's kernels.
COMPILER = ("codegen", "passes", "ir", "eager")


def code_for(graph: Graph) -> Code:
    """From the disk if it is there. Otherwise it is compiled, and stored."""
    structures = Structures()
    key = key_for(structures.digest(structures.of(Excerpt.whole(graph))))
    if key is None:
        return compile_graph(graph)
    known: list[Symbol | EagerKernel] = [*structures.symbols(), *kernels_in(graph.nodes)]
    if (data := disk_cache.load(key)) is not None:
        with contextlib.suppress(KernelGone):
            return Linked(graph, *_Reader(data, known).load())
    code = compile_graph(graph)
    disk_cache.store(key, _pickled(code, known))
    return code


def key_for(digest: str | None) -> str | None:
    """None for what must not be cached. Whoever has each pass verified wants the passes to run."""
    if digest is None or pipeline.verifies_each_pass or not (source := _source_digest()):
        return None
    versions = llvmlite.__version__, np.__version__, sys.version
    machine = repr(default_target()), str(planned_threads())
    return disk_cache.key_for("graph", digest, source, *versions, *machine)


@functools.cache
def _source_digest() -> str | None:
    """A checkout can change while its version does not. None if the source cannot be read."""
    digest = hashlib.sha256()
    try:
        files = sorted(x for name in COMPILER for x in Path(PACKAGE, name).rglob("*.py"))
        for file in files:
            digest.update(file.read_bytes() + b"\0")
    except OSError:
        return None
    return digest.hexdigest() if files else None


_source_digest()  # Now, while the files are those that have just been imported.


class KernelGone(Exception):
    """A kernel's own entry has been removed or damaged."""


def _pickled(code: Code, known: list[Symbol | EagerKernel]) -> bytes:
    steps = {
        Stub.named(step.name) if invocation.machine else step: invocation
        for step, invocation in code.steps.items()
    }
    file = io.BytesIO()
    _Writer(file, known).dump((code.placement.inputs, code.placement.returned, steps))
    return file.getvalue()


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, known: list[Symbol | EagerKernel]) -> None:
        super().__init__(file)
        self._places = {each: at for at, each in enumerate(known)}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (Symbol, EagerKernel)):
            return _known, (self._places[value],)
        if isinstance(value, Polynomial):
            return _polynomial, (list(value.terms.items()),)
        if isinstance(value, Division):
            return _division, (type(value), value.dividend, value.divisor)
        if isinstance(value, MachineKernel):
            fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
            return MachineKernel, ("", *fields[1:])
        if isinstance(value, jit.Library):
            return _library, (value.key,)
        return (type(None), ()) if isinstance(value, Node) else NotImplemented


class _Reader(pickle.Unpickler):
    def __init__(self, data: bytes, known: list[Symbol | EagerKernel]) -> None:
        super().__init__(io.BytesIO(data))
        self._known = known

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._known.__getitem__ if found is _known else found


def _known(position: int) -> Symbol | EagerKernel:
    """What a pickle calls for something of the graph's own. `_Reader` answers in its place."""
    raise pickle.UnpicklingError("this entry can be read only along with its graph")


def _polynomial(terms: list[tuple[tuple[Atom, ...], int]]) -> Index:
    """Atoms are in order of their age, which differs from one process to the next."""
    return Polynomial({tuple(sorted(term)): factor for term, factor in terms})


def _division(kind: type[Division], dividend: Index, divisor: Index) -> Atom:
    ((atom,),) = kind.of(dividend, divisor).terms
    return atom


def _library(key: str) -> jit.Library:
    if (library := jit.Library.find(key, [KERNEL])) is None:
        raise KernelGone(key)
    return library
