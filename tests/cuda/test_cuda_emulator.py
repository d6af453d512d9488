"""The emulator itself: that it catches faults, and that it stands for the CuPy that is installed."""

import inspect
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import stridewise as torch
from stridewise.codegen.cuda import modules
from stridewise.eager.cuda import nvrtc
from tests.cuda import emulator
from tests.cuda.comparing import assert_as_on_cpu
from tests.cuda.devices import emulated_only
from tests.cuda.emulator.machine import Fault
from tests.cuda.test_cuda_kernels import CASES

pytestmark = emulated_only

BARRIER = r"__syncthreads\(\);"
MUTATIONS = {
    "the barrier in a reduction": ("several warps", rf"(?<=\] = value;\n  ){BARRIER}", ""),
    "the barrier after a reduction": ("two sums", rf"{BARRIER}(?=  // The next)", ""),
    "the barrier between tiles": ("tiles", rf"(?<=\}}\n  ){BARRIER}", ""),
    "the barrier before a write": ("a write once a row", rf"{BARRIER}(?=\n  if \(lane)", ""),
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
    monkeypatch.setattr(modules, "_loaded", type(modules._loaded)())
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
    """Their names in order, or None if they are not recorded. Cython's are in its docstring."""
    try:
        return [str(each).partition("=")[0].partition(":")[0] for each in inspect.signature(function).parameters.values()]
    except (TypeError, ValueError):
        found = re.match(r"[\w.]+\((.*?)\)(?: ->.*)?$", (function.__doc__ or "").split("\n")[0])
        listed = re.sub(r"\(.*?\)|\[.*?\]", "", found[1]).split(",") if found else None
        return listed and [each.partition("=")[0].partition(":")[0].split()[-1] for each in listed if each]


def counterparts(ours, real, path):
    """Each public member of the stand-in, with CuPy's. One that CuPy lacks is an error."""
    for name, member in vars(ours).items():
        if name.startswith("_") and name not in ("__call__", "__dlpack__"):
            continue
        theirs = getattr(real, name)
        if isinstance(member, (types.ModuleType, type)):
            yield from counterparts(member, theirs, f"{path}.{name}")
        if callable(member) and not isinstance(member, emulator.arrays.ufunc):
            yield f"{path}.{name}", member, theirs


def test_the_stand_in_has_the_signatures_of_cupy():
    cupy, unchecked, wrong = pytest.importorskip("cupy"), set(), {}
    for path, ours, theirs in counterparts(emulator.cupy, cupy, "cupy"):
        ours, theirs = ([x for x in parameters_of(f) or ["?"] if x not in ("self", "*", "/")] for f in (ours, theirs))
        print(path, ours, theirs) if ours != theirs[:len(ours)] else None
    assert 0
