"""An exported object runs only on a processor that has all that it was built for."""

import ctypes
import dataclasses
import shutil
import subprocess
import sys

import llvmlite.binding as binding
import pytest

import stridewise as torch
from stridewise.codegen.cpu import jit
from stridewise.codegen.cpu.llvm import I32, Module
from stridewise.codegen.cpu.target import host
from stridewise.export._native import processors
from stridewise.export._native.interface import Status
from stridewise.export._native.targets import TARGETS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the named CPUs are Linux's")

MAIN = """
#include <stdio.h>
#include "model.h"
int main(void) {
    model_weights *weights;
    float x[40] = {1}, y[40];
    int status = model_load("model.weights", &weights);
    model_set_threads(2);
    int ran = model_run(weights, x, y);
    printf("%d %d %s", status, ran, model_message(status));
    model_free(weights);
    return 0;
}
"""


@pytest.fixture(scope="module")
def program():
    return torch.export.export(lambda x: x * x + 1, (torch.ones(40),))


@pytest.mark.parametrize(
    "cpu",
    ["native", "x86-64-v3", "alderlake", "znver4", "sapphirerapids"]
    if host().is_x86
    else ["native", "aarch64", "neoverse-n1"],
)
def test_the_check_agrees_with_the_system(cpu, program, tmp_path, monkeypatch):
    monkeypatch.delenv("STRIDEWISE_CPU_CAPABILITY", raising=False)
    actual, needed = host.__wrapped__(), TARGETS.get(cpu, host()).features.split(",")
    is_able = all(actual.has(each[1:]) for each in needed if each.startswith("+"))
    torch.export.build(program, tmp_path, cpu=cpu)
    library = jit.Library((tmp_path / "model.o").read_bytes(), ["model_load"])
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)
    status = signature(library.address("model_load"))(b"missing", ctypes.byref(ctypes.c_void_p()))
    assert status == (Status.ERROR_FILE if is_able else Status.ERROR_PROCESSOR)


@pytest.mark.parametrize(("system", "is_able"), [("apple-darwin", True), ("linux-gnu", False)])
def test_only_a_mac_may_have_yet_to_turn_on_avx512(system, is_able):
    kernels = dataclasses.replace(TARGETS["x86-64-v4"], triple=f"x86_64-{system}")
    function = (module := Module(host())).define("check", I32)
    function.leave(processors.is_supported(function, kernels).cast("zext", I32))
    all_features_but_only_avx_saved = f"""
        define void @{processors.CPUID}(i32, i32, ptr %out) {{
            store i128 -1, ptr %out, align 4
            ret void
        }}
        define i32 @{processors.XGETBV}() {{ ret i32 7 }}
    """
    whole = binding.parse_assembly(str(module))
    whole.link_in(binding.parse_assembly(all_features_but_only_avx_saved))
    library = jit.Library(jit.object_code(str(whole), host()), ["check"])
    assert ctypes.CFUNCTYPE(ctypes.c_int)(library.address("check"))() == is_able


@pytest.mark.skipif(
    not (host().is_x86 and shutil.which("cc") and shutil.which("qemu-x86_64-static")),
    reason="needs a C compiler, and QEMU to be an older processor",
)
@pytest.mark.parametrize(
    ("cpu", "able", "unable"),
    [
        ("x86-64-v2", ["Nehalem"], ["qemu64"]),
        ("x86-64-v3", ["Haswell"], ["Nehalem", "SandyBridge", "Haswell,-xsave", "Haswell,-bmi2"]),
        ("x86-64-v4", [], ["qemu64", "Haswell"]),
    ],
)
def test_an_older_processor_gets_a_status_and_no_crash(cpu, able, unable, program, tmp_path):
    torch.export.build(program, tmp_path, cpu=cpu)
    (tmp_path / "main.c").write_text(MAIN)
    subprocess.run(["cc", "main.c", "model.o", "-lm", "-lpthread"], cwd=tmp_path, check=True)
    for model in able + unable:
        command = ["qemu-x86_64-static", "-cpu", model, "./a.out"]
        output = subprocess.check_output(command, cwd=tmp_path, text=True)
        assert output.startswith("0 0 success" if model in able else "8 1 this processor lacks")
