"""From a program to the bytes of its three files."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

import llvmlite.binding as binding

from stridewise.codegen.cpu import jit
from stridewise.codegen.cpu.emitter import KERNEL
from stridewise.codegen.cpu.llvm import Module
from stridewise.codegen.cpu.target import Target
from stridewise.eager.runtime.memory import Array
from stridewise.export._contents import Contents
from stridewise.export._errors import ExportError
from stridewise.export._native import entry, interface, processors, runtime
from stridewise.export._native.compiling import NativeCase
from stridewise.export._native.freezing import FrozenTensors
from stridewise.export._native.launching import Launcher
from stridewise.export._native.targets import target_named
from stridewise.export._native.weights import WeightFile

# LLVM calls these to convert half types without the instructions, and they are not in libc.
COMPILER_HELPERS = re.compile(rb"__(extend|trunc)[hsdb]f[hsdb]f2|__gnu_[hf]2[hf]_ieee")


def files(
    contents: Contents, name: str, cpu: str | None, options: Mapping[str, Any]
) -> dict[str, bytes | Array]:
    """The contents of each file, by its suffix."""
    target = target_named(cpu)
    frozen = FrozenTensors(contents, options)
    cases = [NativeCase(case, target, frozen) for case in contents.cases]
    stages = [native for case in cases for native in (case.checking, case.main) if native]
    taken = {x.key for stage in stages for x in stage.used.values()}
    weights = WeightFile({key: x for key, x in frozen.tensors.items() if key in taken})
    module = Module(target.baseline)  # Only kernels need more, so any processor can be told no.
    launcher = Launcher(module, list(contents.region), weights.offsets)
    runtime.define_runtime(module, name, weights, target)
    entry.define_run(module, name, contents, cases, launcher)
    entry.define_output_elements(module, name, contents)
    public = [f"{name}_{function}" for function in interface.FUNCTIONS]
    code = _linked(f"{module}{runtime.GLOBALS}", launcher.kernels, public, target)
    if COMPILER_HELPERS.search(code):
        raise ExportError(
            f"{target.cpu} has no instructions for one of the program's conversions of float16; "
            "convert through float32, or choose a newer CPU"
        )
    header = interface.header(contents, name, target).encode()
    return {".o": code, ".h": header, ".weights": weights.contents()}


def _linked(
    source: str, kernels: Mapping[str, str], public: Collection[str], target: Target
) -> bytes:
    """One object with only the public names showing, so that several models link together."""
    with jit.LOCK:
        whole = binding.parse_assembly(source)
        whole.link_in(binding.parse_assembly(processors.routines(target)))
        for kernel_source, name in kernels.items():
            kernel = binding.parse_assembly(kernel_source)
            _hide_all_but([KERNEL], kernel)
            kernel.get_function(KERNEL).name = name
            whole.link_in(kernel)
        _hide_all_but(public, whole)
        return jit.object_code(str(whole), target.baseline)


def _hide_all_but(names: Collection[str], module: binding.ModuleRef) -> None:
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in names:
            value.linkage = "internal"
