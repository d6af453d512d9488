"""The emulator itself: it catches faults, and it stands for the CuPy that is installed."""

import contextlib
import importlib
import inspect
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

from stridewise.codegen.cuda import modules
from stridewise.eager.cuda import nvrtc
from tests.cuda import emulator
from tests.cuda.comparing import assert_as_on_cpu
from tests.cuda.devices import emulated_only
from tests.cuda.emulator.machine import Fault
from tests.cuda.test_cuda_kernels import CASES

pytestmark = emulated_only

NEVER_CONSTRUCTED = ("RawKernel", "Graph", "MemoryPool", "NVRTCError", "CUDARuntimeError")
NEVER_CONSTRUCTED += ("NcclError",)
LIBRARIES = ("cublas", "nccl")  # CuPy's bindings cannot be imported without NVIDIA's libraries.
BARRIER = r"__syncthreads\(\);"
MUTATIONS = {
    "the barrier in a reduction": ("several warps", rf"(?<=\] = value;\n  ){BARRIER}", ""),
    "the barrier after a reduction": ("two sums", rf"{BARRIER}(?=  // The next)", ""),
    "the barrier between tiles": ("tiles", rf"(?<=\}}\n  ){BARRIER}", ""),
    "the barrier before a write": ("a write once a row", rf"{BARRIER}(?=\n  if \(is_inside)", ""),
    "the barrier in an exchange": ("an exchange", rf"{BARRIER}(?=\n  #pragma)", ""),
    "the mask on points": ("vectors", r"if \(point0 >= \d+\) return;", ""),
    "the mask on a tail": ("a tail", r", sw::minimum<int>\(left0, 4\)", ""),
    "the mask on lanes": ("several warps", r"if \(point0 < \d+\)", ""),
    "the mask on a tile": ("tiles", r"if \(i\d < 70 && i\d < 45\)", ""),
    "the alignment of a vector": ("vectors", r"&in1\[", "1 + &in1["),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_kernel_fails_without(gpu, monkeypatch, name):
    case, pattern, replacement = MUTATIONS[name]
    function, arguments, _ = CASES[case]
    source_of, counts = modules.source_of, []

    def mutated(kernels):
        source, count = re.subn(pattern, replacement, source_of(kernels))
        counts.append(count)
        return source

    monkeypatch.setattr(modules, "source_of", mutated)
    monkeypatch.setattr(modules, "_loaded", type(modules._loaded)(modules.MOST_KERNELS))
    with pytest.raises(AssertionError):
        assert_as_on_cpu(function, *arguments(), exact=True)
    assert any(counts), "nothing was removed"


def test_a_launch_must_fit_the_signature(gpu):
    source = 'extern "C" __global__ void fill(float* out, int count) { out[0] = count; }'
    kernel = nvrtc.load(nvrtc.compile(source, "sm_80").cubin).get_function("fill")
    out, seven = emulator.cupy.zeros(1, "float32"), np.int32(7)
    kernel((1,), (32,), (out, seven))
    assert out.item() == 7
    wrong = [(out,), (out, 7), (out, np.int64(7)), (out, np.float32(7)), (np.uint64(8), seven)]
    for arguments in [*wrong, (out.view("int16"), seven)]:
        with pytest.raises(Fault):
            kernel((1,), (32,), arguments)
    with pytest.raises(Fault, match="0 blocks"):
        kernel((0,), (32,), (out, seven))


def test_the_stand_in_refuses_what_cupy_would_get_wrong(gpu):
    x = emulator.cupy.arange(3)
    for misuse in (lambda: x[x + 1], lambda: x + np.ones(3), lambda: np.asarray(x)):
        with pytest.raises(Fault):
            misuse()
    with pytest.raises(TypeError):
        x.max(initial=0)


def test_the_stand_in_has_the_pitfalls_of_cupy(gpu):
    cupy = emulator.cupy
    x, side = cupy.arange(4), cupy.cuda.Stream().use()
    assert x.get().size == 4 and cupy.cuda.get_current_stream() is side
    assert x[::2].get().size == 2 and cupy.cuda.get_current_stream() is cupy.cuda.Stream.null
    with pytest.raises(BufferError):
        x.__dlpack__(copy=True)
    with cupy.cuda.Device(1), pytest.raises(Fault, match="current device"):
        x.get()
    with pytest.raises(Fault, match="cut short"):
        nvrtc.load(nvrtc.compile("", "sm_80").cubin[:-1])


def sanitized(*command):
    def library(name):
        found = subprocess.run(["g++", f"-print-file-name={name}"], capture_output=True, text=True)
        if not os.path.isabs(found.stdout):
            pytest.skip(f"g++ has no {name}")
        return found.stdout.strip()

    preloaded = " ".join(map(library, ("libasan.so", "libstdc++.so")))
    settings = {"LD_PRELOAD": preloaded, "ASAN_OPTIONS": "detect_leaks=0"}
    options = {"env": os.environ | settings, "capture_output": True, "text": True}
    return subprocess.run([sys.executable, *command], cwd=Path(__file__).parents[2], **options)


def test_kernels_stay_in_bounds_under_the_address_sanitizer(gpu):
    """The last kernel, which has lost its mask, reads too far but stores nothing wrong."""
    result = sanitized("-m", "tests.cuda.sanitized")
    assert result.stdout.split() == ["clean"], result.stderr
    assert "AddressSanitizer: heap-buffer-overflow" in result.stderr


def parameters_of(function):
    """Their names, in order. Where Python does not record them, the docstring starts with them."""
    with contextlib.suppress(TypeError, ValueError):
        names = list(inspect.signature(function).parameters)
        if names[:1] != ["args"]:
            return [name for name in names if name != "self"]
    listed = re.search(r"\w\((.*)\)", f"{function.__doc__}\n{function.__init__.__doc__}")[1]
    parts = re.sub(r"\(.*?\)|\[.*?\]", "", listed).split(",")
    names = [re.split("[=:]", part)[0].split()[-1].lstrip("*") for part in parts if part.strip()]
    return [name for name in names if name not in ("self", "/", "")]


def counterparts(ours, real, path):
    """What we may call of the stand-in, each with CuPy's. One that CuPy lacks is an error."""
    for name, member in vars(ours).items():
        if name.startswith("_") and name not in ("__call__", "__dlpack__"):
            continue
        if name in (*LIBRARIES, "available"):
            continue
        theirs = getattr(real, name)
        if name.startswith(("CUDA_", "CUBLAS_", "NCCL_")):
            assert member == theirs, name
        if isinstance(member, (types.ModuleType, type)):
            yield from counterparts(member, theirs, f"{path}.{name}")
        if isinstance(member, emulator.arrays.ufunc):
            assert isinstance(theirs, type(real.add)), name
        elif callable(member) and member is not theirs and name not in NEVER_CONSTRUCTED:
            yield f"{path}.{name}", member, theirs


def test_the_stand_in_has_the_signatures_of_cupy():
    cupy = pytest.importorskip("cupy")
    found = list(counterparts(emulator.cupy, cupy, "cupy"))
    found.append(("ufunc.reduce", emulator.cupy.add.reduce, cupy.add.reduce))
    assert len(found) > 80
    assert_signatures_agree(found)


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_library_has_the_signatures_and_constants_of_cupy(name):
    pytest.importorskip("cupy")
    try:
        real = getattr(importlib.import_module("cupy_backends.cuda.libs"), name)
    except ImportError:
        pytest.skip(f"NVIDIA's {name} library is not installed")
    found = list(counterparts(getattr(emulator.cupy.cuda, name), real, name))
    assert len(found) >= 2
    assert_signatures_agree(found)


def assert_signatures_agree(found):
    for path, ours, theirs in found:
        parameters = inspect.signature(ours).parameters
        named = [name for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY]
        ordered = [name for name in parameters if name not in ("self", *named)]
        real = parameters_of(theirs)
        assert ordered == real[: len(ordered)] and set(named) <= set(real), path
