"""Compiled functions on a GPU: several devices, CUDA graphs, the safety nets, and `explain`."""

import gc
import subprocess
import sys

import pytest

import stridewise as torch
from stridewise.capture.events import CompilerWarning, VerificationError
from stridewise.codegen import disk_cache
from stridewise.codegen.cuda import modules, runs
from stridewise.eager.cuda import language, nvrtc
from stridewise.ir.graph import Graph
from tests.compiled import noise, whole
from tests.cuda import emulator
from tests.cuda.comparing import assert_as_on_cpu
from tests.cuda.devices import emulated_only


def layers(x, weight):
    x.mul_(2)
    hidden = (x.t() @ weight.flip(0)).relu()
    return hidden.t().contiguous() - hidden.amax(), hidden.cumsum(0).sum(1)


def test_a_graph_ends_where_the_device_changes(gpu):
    def function(x, y):
        on_gpu = (x + 1).cuda() * y
        return on_gpu + x.sum(), (x * 2), on_gpu.cpu() - 1

    compiled, x = torch.compile(function, fullgraph=True), torch.arange(2.0)
    for _ in range(3):
        results = compiled(x, torch.full((2,), 3.0, device="cuda"))
        assert [each.tolist() for each in results] == [[4, 7], [0, 2], [2, 5]]
        assert [each.is_cuda for each in results] == [True, False, False]


def test_one_function_serves_both_devices(gpu):
    compiled = torch.compile(lambda x, k: x * k)
    for k, device in enumerate(["cpu", "cuda"] * 4):
        result = compiled(torch.ones(2, device=device), k + 0.5)
        assert (result.device.type, result.tolist()) == (device, [k + 0.5] * 2)


def test_backward_recomputes_from_numbers_that_change(gpu):
    compiled = torch.compile(lambda x, k, scale: (x * k * scale).sin().sum())
    for k in (1.0, 2.0, 3.0, 3.0, 3.0, 3.0):
        x = noise(40).cuda().requires_grad_()
        compiled(x, k, torch.tensor(2.0)).backward()
        torch.testing.assert_close(x.grad, 2 * k * (2 * k * x.detach()).cos())


@emulated_only
def test_a_run_of_kernels_replays_as_one_graph(gpu):
    @torch.compile
    def step(x, total):
        total += x.sum(0).sum() + x.sum(1).amax()
        return torch.rand_like(x)

    x, total, counts = (
        whole(300, 40).cuda(),
        torch.zeros((), device="cuda"),
        emulator.machine.counts,
    )
    torch.manual_seed(0)
    draws = [step(x, total).cpu() for _ in range(12)]
    counts.clear()
    draws += [step(x, total).cpu() for _ in range(4)]
    assert (counts["graph launch"], counts["capture"]) == (4, 0) and counts["launch"] > 4
    assert torch.stats(step).direct_calls >= 12
    torch.manual_seed(0)
    assert all(draw.equal(torch.rand(300, 40)) for draw in draws)
    assert total == 16 * (x.sum() + x.sum(1).amax())


def test_graphs_never_serve_other_addresses(gpu):
    compiled = torch.compile(lambda x: x.t().contiguous() - x.sum(0).amax())
    inputs = [whole(20, 30, seed=seed).cuda() for seed in range(runs.MOST_REMEMBERED + 2)]
    for x in inputs[:2] * 6 + inputs * 2:
        assert compiled(x).equal(x.t() - x.sum(0).amax())


def test_capturing_a_graph_leaves_the_stream_alone(gpu):
    compiled = torch.compile(lambda x: x.t().contiguous() - x.sum(0).amax())
    with torch.cuda.Stream() as side:
        x = whole(20, 30).cuda()
        for _ in range(8):
            assert compiled(x).equal(x.t() - x.sum(0).amax())
        assert torch.cuda.current_stream() == side


def test_an_interrupt_repeats_no_write(gpu, monkeypatch):
    compiled = torch.compile(lambda x, w: (x.add_(1) @ w).add_(w.mul_(2)))
    x, w = torch.zeros(2, 2, device="cuda"), torch.ones(2, 2, device="cuda")
    actions, calls = runs.Run.actions, iter(range(99))

    def interrupted(run, addresses):
        if next(calls) == 1:
            raise KeyboardInterrupt
        return actions(run, addresses)

    monkeypatch.setattr(runs.Run, "actions", interrupted)
    with pytest.raises(KeyboardInterrupt):
        compiled(x, w)
    assert (x.sum().item(), w.sum().item()) == (4, 8)


def test_changing_the_stream_launches_what_waits(gpu):
    def function(x):
        y = x + 1
        with torch.cuda.stream(torch.cuda.Stream()):
            return y * 2

    report = torch.explain(function)(torch.ones(2, device="cuda"))
    assert len(report.kernels) == 2 and "the stream changes" in str(report.breaks[0])


def test_shared_memory_is_read_when_the_program_reads_it(gpu):
    import cupy

    x = torch.ones(3, device="cuda")
    array = cupy.from_dlpack(x)

    @torch.compile
    def function(x):
        before = x * 2
        array.fill(5)
        return before + x

    assert function(x).tolist() == [7, 7, 7]


def test_if_nvrtc_fails_the_graph_is_interpreted(gpu, monkeypatch):
    monkeypatch.setattr(nvrtc, "compile", lambda *args: 1 / 0)
    monkeypatch.setattr(language, "apply", lambda *args: "never compiled before")
    with pytest.warns(CompilerWarning, match="ZeroDivisionError.*interpreted"):
        assert_as_on_cpu(layers, whole(5, 7).t(), whole(7, 6), exact=True)


def test_a_short_cubin_from_an_older_cache_is_not_used(gpu):
    source = 'extern "C" __global__ void nothing() {}'
    cubin = nvrtc.compile(source, "sm_80").cubin
    older_key = disk_cache.key_for(source, "sm_80", nvrtc.version(), *nvrtc.OPTIONS)
    disk_cache.store(older_key, cubin[:-1])
    assert disk_cache.load(older_key) == cubin[:-1]
    assert [len(modules._cubin(source, "sm_80")) for _ in range(2)] == [len(cubin)] * 2


def test_verification_passes_right_kernels_and_names_a_wrong_one(gpu, monkeypatch):
    arguments = whole(5, 7).t(), whole(7, 6)
    assert_as_on_cpu(layers, *arguments, exact=True, callee=torch.compile(layers, verify=True))
    monkeypatch.setitem(language._FLOAT, "sub", "{0} + {1}")
    with pytest.raises(VerificationError, match=r"kernel \d \(.*sub"):
        torch.compile(layers, verify=True)(*[each.cuda() for each in arguments])


def test_a_new_length_keeps_no_graph_and_calls_eager_kernels_at_its_own_sizes(gpu):
    compiled, counts = torch.compile(lambda x: x.cumsum(0) * 2), []
    for lengths in (range(3, 9), range(9, 30)):
        for length in lengths:
            with torch.profiler.profile():
                result = compiled(torch.ones(length, device="cuda"))
            assert result.tolist() == [*range(2, 2 * length + 1, 2)]
        gc.collect()
        counts.append(sum(type(each) is Graph for each in gc.get_objects()))
    assert counts[1] <= counts[0]


def test_a_profile_names_each_kernel(gpu):
    compiled, x = torch.compile(lambda x: (x @ x).exp()), torch.ones(2, 2, device="cuda")
    with torch.profiler.profile() as profile:
        compiled(x)
    names = " ".join(event.key for event in profile.key_averages())
    assert "exp" in names and "matmul" in names


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_explain_shows_cuda_without_cupy(device):
    model = torch.nn.Sequential(torch.nn.Embedding(9, 8), torch.nn.Linear(8, 8), torch.nn.GELU())
    with emulator.importing(None):
        report = torch.explain(model.to(device), target="cuda")(torch.arange(4, device=device))
        assert all("__global__" in each.source for each in report.kernels + report.backward.kernels)
        assert len(report.kernels) == 2 and "erff(" in report.kernels[1].source
        assert "matmul" in str(report.fallbacks) and "CUDA C" in report.html()
        with pytest.raises(nvrtc.CompileError, match="install"):
            report.kernels[0].assembly  # noqa: B018


def test_explain_shows_either_target_from_anywhere(gpu):
    for device in ("cuda", "meta"):
        (kernel,) = torch.explain(torch.exp, target="cpu")(torch.ones(9, device=device)).kernels
        assert "define void" in kernel.source
    with pytest.raises(ValueError, match="'cpu' or 'cuda'"):
        torch.explain(torch.exp, target="tpu")


def test_without_cupy_the_error_says_what_to_install():
    with emulator.importing(None):
        assert not torch.cuda.is_available() and torch.cuda.memory_allocated() == 0
        for ask in (torch.ones(1).cuda, torch.cuda.Stream, torch.cuda.current_device):
            with pytest.raises(
                RuntimeError, match="CuPy is not installed; install the `cuda` extra"
            ):
                ask()


def test_a_program_for_the_cpu_imports_nothing_of_this():
    program = """if True:
        import sys, stridewise as torch
        torch.compile(torch.exp)(torch.ones(2))
        unwanted = {"cupy", "stridewise.codegen.cuda", "stridewise.eager.cuda.kernels"}
        assert not unwanted & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", program], check=True)
