import itertools
import subprocess
import sys
import threading

import pytest

import stridewise
from stridewise.bench import comparison, measures


@pytest.fixture(autouse=True)
def single_calls(monkeypatch):
    monkeypatch.setattr(measures, "BATCH_SECONDS", 0)


def chain(x, scale=2):
    return (x * scale + 1).tanh()


@pytest.mark.parametrize("compiled", [False, True])
def test_reports_on_a_function(compiled):
    function = stridewise.compile(chain) if compiled else chain
    result = stridewise.benchmark(function, stridewise.ones(100), scale=3)
    assert (result.name, result.kernels, result.breaks, result.fallbacks) == ("chain", 1, 0, 0)
    assert result.agrees
    assert result.speedup == result.eager / result.fused
    assert "kernels 1, breaks 0, fallbacks 0" in str(result)


def test_a_compiled_method_runs_eagerly_too():
    deferred = set()

    class Model:
        @stridewise.compile
        def forward(self, x):
            y = x + 1
            deferred.add(y.untyped_storage().recorder is not None)
            return y

    assert stridewise.benchmark(Model().forward, stridewise.ones(3)).agrees
    assert deferred == {False, True}


def test_counts_breaks():
    result = stridewise.benchmark(lambda x: x * (x + 1).sum().item(), stridewise.ones(3))
    assert result.breaks == 1
    assert result.agrees


def test_other_decorators_stay():
    @stridewise.no_grad()
    def step(x):
        return x.add_(1)

    assert stridewise.benchmark(step, stridewise.ones(3, requires_grad=True)).agrees


def test_arguments_are_left_alone_and_their_copies_still_overlap():
    def bump(whole, parts):
        with parts["lock"]:
            whole += 1
        assert parts["tail"][0] == whole[1]

    x = stridewise.zeros(3)
    assert stridewise.benchmark(bump, x, parts={"tail": x[1:], "lock": threading.Lock()}).agrees
    assert x.tolist() == [0, 0, 0]


def test_gradients_are_left_alone():
    leaf = stridewise.ones(3, requires_grad=True)
    assert stridewise.benchmark(lambda a, b: (a * b).sum().backward(), leaf, leaf * 2).agrees
    assert leaf.grad is None


@pytest.mark.parametrize("compiled", [False, True])
def test_a_module_is_left_alone(compiled):
    module = stridewise.nn.BatchNorm1d(3)
    x = stridewise.arange(12.0).view(4, 3)
    result = stridewise.benchmark(stridewise.compile(module) if compiled else module, x)
    assert (result.name, result.agrees) == ("BatchNorm1d", True)
    assert module.running_mean.tolist() == [0, 0, 0]


def test_both_modes_draw_the_same_numbers_and_the_stream_is_restored():
    stridewise.manual_seed(0)
    expected = stridewise.rand(3).tolist()
    stridewise.manual_seed(0)
    assert stridewise.benchmark(lambda: stridewise.rand(50) * 2).agrees
    assert stridewise.rand(3).tolist() == expected


@pytest.mark.parametrize("dtype", [stridewise.bfloat16, stridewise.float32, stridewise.int64])
def test_notices_different_results_and_different_writes(dtype):
    counter, x = itertools.count(), stridewise.zeros(3, dtype=dtype)
    assert "RESULTS DIFFER" in str(stridewise.benchmark(lambda x: {"y": x + next(counter)}, x))
    counter = itertools.count()
    assert not stridewise.benchmark(lambda x: x.add_(next(counter)).shape, x).agrees


def timed_as(monkeypatch, eager, fused):
    monkeypatch.setattr(comparison, "median_seconds", lambda _: {"eager": eager, "fused": fused})


def test_names_the_costliest_line_only_if_fused_is_no_faster(monkeypatch):
    def spectrum(x):
        return stridewise.linalg.eigvalsh(x)

    timed_as(monkeypatch, eager=1e-9, fused=1e-9)
    result = stridewise.benchmark(spectrum, stridewise.eye(5))
    line = f"test_bench_comparison.py:{spectrum.__code__.co_firstlineno + 1}"
    assert line in result.costliest
    assert result.costliest in str(result)
    timed_as(monkeypatch, eager=2, fused=1)
    assert stridewise.benchmark(spectrum, stridewise.eye(5)).costliest is None


@pytest.mark.parametrize(
    ("function", "cause"),
    [(lambda x: x * x.sum().item(), "graph break at test_bench"), (chain, "more work at once")],
)
def test_blames_what_is_outside_kernels(monkeypatch, function, cause):
    timed_as(monkeypatch, eager=1e6, fused=1e6)
    costliest = stridewise.benchmark(function, stridewise.ones(3)).costliest
    assert costliest.startswith("100% of the time is outside kernels")
    assert cause in costliest


def test_refuses_what_cannot_be_called():
    with pytest.raises(TypeError, match="needs a function or a module, not Tensor"):
        stridewise.benchmark(stridewise.ones(3))


def test_command():
    arguments = ["bench", "--sizes", "tiny", "--workloads", "gelu", "small_ops"]
    output = subprocess.check_output([sys.executable, "-m", "stridewise", *arguments], text=True)
    assert "1/2 gelu (tiny)" in output
    assert "2/2 small_ops (fixed)" in output
    assert "Geometric mean" in output
