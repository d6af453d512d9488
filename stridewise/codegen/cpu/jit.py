"""From the text of a module to machine code in this process."""

from __future__ import annotations

import ctypes
import functools
import itertools
import threading
import weakref
from collections.abc import Iterable
from typing import Any, ClassVar

import llvmlite
import llvmlite.binding as binding

from stridewise.codegen import disk_cache
from stridewise.codegen.cpu.running import faults
from stridewise.codegen.cpu.target import Target, host
from stridewise.eager.runtime import platform


def _has_jit_link(target: Target) -> bool:
    """Windows gets LLVM's older linker, which may put code and its constants any distance apart."""
    return target.system != "windows"


@functools.cache
def _machine(target: Target) -> Any:
    reloc, model = ("pic", "small") if _has_jit_link(target) else ("static", "large")
    return binding.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc=reloc, codemodel=model
    )


# One thread compiles at a time: the passes share tables of expressions, and LLVM its context.
LOCK = threading.RLock()
platform.hold_across_forks(LOCK)
LIBRARIES_PER_LINKER = 128
OPTIMISE = "; Scalar loops, for LLVM to optimise.\n"  # A module may start with this line.
_library_numbers = itertools.count()


def _optimised(source: str, target: Target) -> Any:
    module = binding.parse_assembly(source)
    module.triple, module.data_layout = target.triple, str(_machine(target).target_data)
    module.verify()
    if source.startswith(OPTIMISE):
        options = binding.create_pipeline_tuning_options(speed_level=2)
        options.loop_unrolling = options.slp_vectorization = False  # They cost more than they give.
        builder = binding.create_pass_builder(_machine(target), options)
        builder.getModulePassManager().run(module, builder)
        return module
    # The emitter has already vectorised, hoisted and shared subexpressions. LLVM's full
    # pipeline would double the time to compile, and find little more.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_dead_code_elimination_pass()
    options = binding.create_pipeline_tuning_options(speed_level=1)
    passes.run(module, binding.create_pass_builder(_machine(target), options))
    return module


def object_code(source: str, target: Target) -> bytes:
    with LOCK:
        code: bytes = _machine(target).emit_object(_optimised(source, target))
        return code


def assembly(source: str, target: Target) -> str:
    with LOCK:
        text: str = _machine(target).emit_assembly(_optimised(source, target))
        return text


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """A linker keeps some kilobytes for each library that it ever loaded, so it is replaced."""
    return binding.create_lljit_compiler(_machine(host()), use_jit_link=_has_jit_link(host()))


class Library:
    """Loaded machine code. It is unloaded when this object goes."""

    compiled: ClassVar[int] = 0  # How many were in no cache, so that LLVM had to run.
    _loaded: ClassVar[weakref.WeakValueDictionary[str, Library]] = weakref.WeakValueDictionary()
    # A finalizer can run on any thread, and during a fork, so it leaves LLVM to the next load.
    _unused: ClassVar[list[tuple[Any, Any]]] = []

    def __init__(self, code: bytes, exports: Iterable[str], key: str = "") -> None:
        self.key = key  # Of its entry in the disk cache, if it has one.
        with LOCK:
            while self._unused:
                self._unused[0][0].close()  # Before its linker can go.
                del self._unused[0]
            builder = binding.JITLibraryBuilder().add_object_img(code).add_current_process()
            builder.import_symbol(faults.SYMBOL, ctypes.addressof(faults.COUNT))
            for name in exports:
                builder.export_symbol(name)
            number = next(_library_numbers)
            linker = _linker(number // LIBRARIES_PER_LINKER)
            self._tracker = builder.link(linker, f"library{number}")
            weakref.finalize(self, self._unused.append, (self._tracker, linker)).atexit = False

    @classmethod
    def of(cls, source: str, target: Target, exports: Iterable[str]) -> Library:
        """The code of a module: from this process, from the disk, or else from LLVM."""
        key = disk_cache.key_for(source, repr(target), llvmlite.__version__)
        with LOCK:
            if library := cls.find(key, exports):
                return library
            code = object_code(source, target)
            cls.compiled += 1
            disk_cache.store(key, code)
            return cls._loaded.setdefault(key, cls(code, exports, key))

    @classmethod
    def find(cls, key: str, exports: Iterable[str]) -> Library | None:
        """The code with a key, if this process or the disk has it."""
        with LOCK:
            library = cls._loaded.get(key)
            if library is None and (code := disk_cache.load(key)) is not None:
                library = cls._loaded[key] = cls(code, exports, key)
            return library

    def address(self, name: str) -> int:
        return int(self._tracker[name])
