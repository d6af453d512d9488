"""A GPU on the host: g++ compiles our very CUDA C, behind a strict stand-in for CuPy.

It shows that kernels and launches are right under CUDA's rules as they are written down here. It
says nothing of speed, of a driver, or of how CuPy's own kernels behave.
"""

import contextlib
import sys
import types

from stridewise.eager.cuda import runtime
from stridewise.eager.runtime import backends
from tests.cuda.emulator import arrays, blas, collectives, driver, launches
from tests.cuda.emulator.machine import machine


def _module(name, **members):
    module = types.ModuleType(name)
    vars(module).update(members)
    return module


def _functions(prefix=""):
    return {
        name.removeprefix(prefix): function
        for name, function in arrays.FUNCTIONS.items()
        if name.startswith(prefix) and "." not in name.removeprefix(prefix)
    }


cupy = _module(
    "cupy",
    __version__="14.0.0",
    ndarray=arrays.ndarray,
    from_dlpack=arrays.from_dlpack,
    RawModule=launches.RawModule,
    RawKernel=launches.RawKernel,
    get_default_memory_pool=driver.get_default_memory_pool,
    fft=_module("cupy.fft", **_functions("fft.")),
    lib=_module(
        "cupy.lib", stride_tricks=_module("cupy.lib.stride_tricks", as_strided=arrays.as_strided)
    ),
    cuda=_module(
        "cupy.cuda",
        nvrtc=_module("cupy.cuda.nvrtc", **launches.NVRTC),
        runtime=_module("cupy.cuda.runtime", **driver.RUNTIME, **blas.DATA_TYPES),
        cublas=_module("cupy.cuda.cublas", **blas.CUBLAS),
        nccl=_module("cupy.cuda.nccl", **collectives.NCCL),
        get_cublas_handle=blas.get_cublas_handle,
        **driver.CUDA,
    ),
    **_functions(),
    **arrays.UFUNCS,
)


@contextlib.contextmanager
def importing(module):
    """Make `import cupy` give a module, or with None, fail. Stridewise forgets what it found."""

    def forget():
        runtime.why_unavailable.cache_clear()
        runtime.device_count.cache_clear()
        backends.GPUS.clear()

    names, gpus = ("cupy", "cupy.cuda.nccl"), dict(backends.GPUS)
    before = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    sys.modules.update(zip(names, [cupy, cupy.cuda.nccl] if module is cupy else [module]))
    forget()
    try:
        yield
    finally:
        forget()
        backends.GPUS.update(gpus)
        for name in names:
            sys.modules.pop(name, None)
        sys.modules.update(before)


def installed():
    return importing(cupy)


@contextlib.contextmanager
def in_reverse():
    """Run blocks, and the threads in each, from the last to the first."""
    machine.is_reversed = True
    try:
        yield
    finally:
        machine.is_reversed = False
