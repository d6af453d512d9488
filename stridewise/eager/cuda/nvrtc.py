"""From CUDA C to kernels that can be launched. Compiling needs neither a GPU nor a driver."""

from __future__ import annotations

import atexit
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Sequence
from typing import Any, NamedTuple

from stridewise.eager.cuda import runtime

# With no fused multiply-adds, elementwise results are those of eager mode to the last bit.
OPTIONS = ("--std=c++17", "--fmad=false")


class CompileError(RuntimeError):
    """NVRTC is missing, or refuses a source."""


class Binary(NamedTuple):
    cubin: bytes
    ptx: str
    log: str


def compile(source: str, architecture: str, options: Sequence[str] = ()) -> Binary:
    """`architecture` is a name such as "sm_80"."""
    nvrtc = _library()
    program = nvrtc.createProgram(source, "kernels.cu", (), ())
    try:
        nvrtc.compileProgram(program, [f"--gpu-architecture={architecture}", *OPTIONS, *options])
        ptx = nvrtc.getPTX(program).decode().rstrip("\0")
        # CuPy takes the last byte for the end of a string, and drops it. It belongs to the ELF.
        cubin = nvrtc.getCUBIN(program) + b"\0"
        return Binary(cubin, ptx, nvrtc.getProgramLog(program).rstrip("\0"))
    except nvrtc.NVRTCError as error:
        raise CompileError(f"{error}\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


def version() -> str:
    return ".".join(map(str, _library().getVersion()))


def load(cubin: bytes) -> Any:
    """A `cupy.RawModule`. Given source instead, CuPy would flush subnormal numbers to zero."""
    # CuPy reads the file when a kernel first runs on each GPU, so it stays until the process ends.
    path = os.path.join(_folder(os.getpid()), f"{hashlib.sha256(cubin).hexdigest()}.cubin")
    if not os.path.exists(path):
        with tempfile.NamedTemporaryFile(dir=os.path.dirname(path), delete=False) as draft:
            draft.write(cubin)
        os.replace(draft.name, path)
    return runtime.library().RawModule(path=path)


def _library() -> Any:
    try:
        import cupy

        cupy.cuda.nvrtc.getVersion()
    except (ImportError, RuntimeError) as error:
        raise CompileError(f"NVRTC cannot be loaded ({error}); {runtime.INSTALL}") from None
    return cupy.cuda.nvrtc


@functools.cache
def _folder(owner: int) -> str:
    folder = tempfile.mkdtemp(prefix="stridewise-")

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # Not when a forked child ends.
            shutil.rmtree(folder, ignore_errors=True)

    return folder
