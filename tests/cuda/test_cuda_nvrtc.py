"""The real compiler, which needs no GPU, on every kernel of the suites at their real sizes."""

import functools
import os
import re
import shutil
import subprocess

import pytest

import stridewise as torch
from stridewise.eager.cuda import attention, handwritten, language, nvrtc
from tests.cuda import emulator, test_cuda_kernels as cases
from tests.cuda.comparing import WORKLOADS
from tests.cuda.devices import IS_REAL, chosen_gpu
from tests.cuda.emulator.launches import is_whole_elf

cupy = pytest.importorskip("cupy")

ARCHITECTURES = ("sm_80", "sm_90")
PASSED = {architecture: set() for architecture in ARCHITECTURES}  # Workloads share kernels.


class Shapes:
    """Stands in for a workload's `Random`, and for its generator: meta tensors need no values."""

    generator = property(lambda self: self)

    def normal(self, *shape):
        return torch.empty(shape, device="meta")

    def uniform(self, low, high, *shape):
        return self.normal(*shape)

    def integers(self, high, size):
        return torch.empty(size, dtype=torch.int64, device="meta")


def bound_on_meta(workload, size):
    dimensions = workload.dimensions[size]
    with torch.device("meta"):
        arrays = workload.inputs(Shapes(), *dimensions)
        if not hasattr(workload, "network"):
            return workload.bind(torch, arrays)
        network = workload.ready(workload.network(torch, *dimensions[2:]))
        return workload.define(torch, network), [torch.as_tensor(each) for each in arrays]


def functions_of(function, arguments):
    with torch.device("meta"):
        report = torch.explain(function, target="cuda")(*arguments)
    assert "graph" not in [each.op for each in report.fallbacks], report.fallbacks
    return {kernel.source.removeprefix(language.prelude()) for kernel in report.kernels}


@functools.cache
def suite_functions(name):
    workload = WORKLOADS[name]
    sizes = [size for size in workload.dimensions if size != "tiny"]
    if "STRIDEWISE_ALL_SAMPLES" not in os.environ:
        sizes = [size for size in sizes if size not in ("small", "odd")]
    return set().union(*[functions_of(*bound_on_meta(workload, size)) for size in sizes])


@pytest.mark.sweep(one_in=3)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", WORKLOADS)
def test_every_kernel_of_a_workload_compiles_into_registers(name, architecture):
    assert suite_functions(name)
    functions = suite_functions(name) - PASSED[architecture]
    source = language.prelude() + "".join(sorted(functions))
    log = nvrtc.compile(source, architecture, ["--ptxas-options=-v"]).log
    frames = re.findall(r"for (\w+)\n.* (\d+) bytes stack frame, (\d+) bytes spill stores", log)
    assert len(frames) >= len(functions), log
    assert [each for each in frames if each[1:] != ("0", "0")] == []
    PASSED[architecture] |= functions


def test_every_schedule_and_operation_compiles():
    functions = set()
    for function, arguments, _ in cases.CASES.values():
        functions.update(cases.functions_of(function, *arguments()))
    for dtype in (torch.float32, torch.float64, torch.int64, torch.uint8, torch.bool):
        functions.update(cases.functions_of(cases.every_operation, *cases.edge_operands(dtype)))
    functions.update(cases.functions_of(cases.every_conversion, *cases.conversion_sources()))
    nvrtc.compile(language.prelude() + "".join(sorted(functions)), ARCHITECTURES[0])


@pytest.mark.parametrize("primitive", attention.FORMS)
@pytest.mark.parametrize(
    ("dtype", "width", "architecture"),
    [
        (torch.float32, 64, "sm_80"),
        (torch.float32, 128, "sm_90"),
        (torch.float32, 512, "sm_80"),
        (torch.float64, 128, "sm_80"),
    ],
    ids=str,
)
def test_attention_compiles_into_registers(primitive, dtype, width, architecture):
    code = attention.Attention(primitive, dtype, 2, width, width, True, (torch.bool, dtype))
    log = nvrtc.compile(code.source, architecture, ["--ptxas-options=-v"]).log
    assert " 0 bytes stack frame, 0 bytes spill stores" in log, log


@pytest.mark.skipif(IS_REAL, reason="the other tests compile them as they run")
def test_the_eager_kernels_compile(monkeypatch):
    sources = []
    monkeypatch.setattr(handwritten, "_launch", lambda xp, source, *rest: sources.append(source))
    with chosen_gpu():
        index = torch.zeros(2, dtype=torch.int64, device="cuda")
        for dtype in (torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int8):
            x = torch.ones(2, dtype=dtype, device="cuda")
            x.index_add(0, index, x), x.scatter_reduce(0, index, x, "amax"), x.cummin(0), x**x % 2
        torch.rand(2, device="cuda").logcumsumexp(0).erf()
    named = [source.replace(" run(", f" run{at}(") for at, source in enumerate({*sources})]
    assert len(named) > 20
    nvrtc.compile(language.prelude() + "".join(named), ARCHITECTURES[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("count", [1 << 20, 1_000_003])
def test_a_contiguous_pointwise_kernel_moves_128_bits_at_a_time(dtype, count):
    x = torch.empty(count, dtype=dtype, device="meta")
    (kernel,) = torch.explain(lambda a, b: a * b + 1, target="cuda")(x, x.clone()).kernels
    wide, ptx = r"\S*\.(v4\.[fub]32|v2\.[fub]64|v8\.[ub]16)", kernel.assembly
    assert len(re.findall(rf"ld\.global{wide}", ptx)) == 2 and re.search(rf"st\.global{wide}", ptx)
    assert "fma." not in ptx and ".ftz" not in ptx


def small_cubin(architecture):
    source = 'extern "C" __global__ void fill(float* out) { out[0] = 1; }'
    return nvrtc.compile(source, architecture).cubin


@pytest.mark.parametrize("architecture", ["sm_75", *ARCHITECTURES, "sm_100", "sm_120"])
def test_a_cubin_is_a_whole_file(architecture):
    cubin = small_cubin(architecture)
    assert is_whole_elf(cubin) and not is_whole_elf(cubin[:-1])


@pytest.mark.parametrize("command", [["nvdisasm"], ["cuobjdump", "--dump-elf"]], ids=" ".join)
def test_the_tools_of_nvidia_read_a_cubin(command, tmp_path):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    (tmp_path / "fill.cubin").write_bytes(small_cubin(ARCHITECTURES[-1]))
    assert b".text.fill" in subprocess.check_output([*command, tmp_path / "fill.cubin"])


def test_a_refusal_comes_with_the_log():
    with pytest.raises(nvrtc.CompileError, match="nonsense"):
        nvrtc.compile("nonsense", ARCHITECTURES[0])


@pytest.mark.skipif(cupy.cuda.is_available(), reason="there is a GPU")
def test_without_a_driver_the_error_says_so():
    with emulator.importing(cupy):
        assert not torch.cuda.is_available()
        with pytest.raises(RuntimeError, match=r"CuPy finds no GPU.*driver"):
            torch.ones(1, device="cuda")
