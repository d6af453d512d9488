"""Programs as object files: they match Python, and report every failure as a status."""

import concurrent.futures
import platform
import shutil
import subprocess

import pytest

import stridewise as torch
from stridewise.codegen.cpu import schedule
from stridewise.export import Dim, ExportError, build, export
from stridewise.export._native.interface import Status
from tests.export.models import MODELS, Cache, mlp, reloaded
from tests.export.native import Built

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="linking needs a C compiler")


@pytest.mark.parametrize("name", MODELS)
def test_a_built_model_matches_at_every_size(name, tmp_path):
    make, make_input, example, dynamic, shapes = MODELS[name]
    model = make()
    built = Built(
        reloaded(export(model, (make_input(*example),), dynamic_shapes=[dynamic])), tmp_path
    )
    for shape in (*shapes, example):
        x = make_input(*shape)
        built.check([shape[dim] for dim in dynamic], [x], model(x))


def test_sizes_are_computed_as_in_python(tmp_path):
    def function(x):
        n = x.shape[0]
        return x[n // 3 :: 2].flip(0) * n, x[-7:] > 0, x.new_ones(50 - n).mean(), x[:0], x

    program = export(function, (torch.ones(9),), dynamic_shapes=[{0: Dim("n", min=7, max=48)}])
    built = Built(program, tmp_path)
    for n in range(7, 49):
        x = torch.randn(n)
        built.check([n], [x], function(x))


def test_every_failure_is_a_status(tmp_path):
    model = Cache()
    shapes = [{0: Dim("n", min=2, max=4)}] * 2
    program = export(model, (torch.ones(2, 3), torch.tensor([0, 1])), dynamic_shapes=shapes)
    built, rows, result = Built(program, tmp_path), torch.randn(2, 3), torch.zeros(3)
    for size in (1, 5, -2, 2**62):
        assert built.run([size], rows, torch.tensor([0, 1]), result) == Status.ERROR_SIZE
        assert built.elements(0, [size]) == -1
    assert built.run([2], rows, None, result) == Status.ERROR_ARGUMENT
    assert built.run([2], rows, torch.tensor([0, 5]), result) == Status.ERROR_VALUE
    assert not result.any()
    for positions in map(torch.tensor, ([0, -1], [2, 0])):  # The failures have left no trace.
        built.check([2], [rows, positions], model(rows, positions))
    assert built.library.model_set_threads(0) == Status.ERROR_ARGUMENT
    assert built.library.model_message(Status.ERROR_SIZE) == b"a dimension is outside its range"

    data, path = (tmp_path / "model.weights").read_bytes(), tmp_path / "other"
    assert built.load(path) == Status.ERROR_FILE
    for damaged in (b"", data[:-1], data + b"\0", data[:70] + b"\1" + data[71:], b"?" + data[1:]):
        path.write_bytes(damaged)
        assert built.load(path) == Status.ERROR_WEIGHTS
    assert built.run([2], rows, positions, result) == Status.ERROR_ARGUMENT


def test_too_little_memory_is_a_status(tmp_path):
    def function(x):
        table = (x.unsqueeze(1) * x).exp()
        return (table @ table).sum()

    program = export(function, (torch.ones(9),), dynamic_shapes=[{0: Dim("n", min=9, max=10**6)}])
    built, x = Built(program, tmp_path), torch.rand(9)
    assert built.run([10**6], torch.ones(10**6), torch.ones(())) == Status.ERROR_MEMORY
    built.check([9], [x], function(x))


def test_threads_and_callers_share_the_weights(tmp_path):
    model = mlp()
    shapes = [{0: Dim("n", min=2)}]
    built = Built(export(model, (torch.ones(999, 6),), dynamic_shapes=shapes), tmp_path)
    x, alone = torch.randn(5000, 6), torch.empty(5000, 3)
    assert built.run([5000], x, alone) == built.library.model_set_threads(3) == 0
    with concurrent.futures.ThreadPoolExecutor(3) as callers:
        runs = [callers.submit(built.check, [n], [x], alone[:n]) for n in range(200, 5001, 400)]
        assert [each.result() for each in runs] == [None] * len(runs)
    built.check([5000], [x], alone, rtol=0, atol=0)


def test_a_streamed_result_needs_no_alignment(tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "STREAMING_BYTES", 1024)
    x = torch.randn(4099)
    Built(export(lambda x: x * 3 + 5, (x,)), tmp_path).check([], [x], x * 3 + 5)


def test_two_models_link_into_one_program_and_names_stay_text(tmp_path):
    def function(int, extra):
        int += extra["*/ #error"] + extra["error"]
        return int * 1

    example = torch.ones(2), {"*/ #error": torch.ones(2), "error": torch.ones(2)}
    program = export(function, example)
    for name in ("first", "second"):
        build(program, tmp_path, name=name)
    (tmp_path / "main.c").write_text(
        """
        #include "first.h"
        #include "second.h"
        int main(void) {
            first_weights *a;
            second_weights *b;
            float x[] = {1, 2}, one[] = {1, 1}, y[2];
            return first_load("first.weights", &a) || second_load("second.weights", &b)
                || first_run(a, x, one, one, y) || second_run(b, x, one, one, y) || y[1] != 6;
        }
        """
    )
    flags = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-lm", "-lpthread"]
    subprocess.run(["cc", "main.c", "first.o", "second.o", *flags], cwd=tmp_path, check=True)
    subprocess.run(["./a.out"], cwd=tmp_path, check=True)


def test_a_named_cpu_gets_its_own_code(tmp_path):
    model, x = mlp(), torch.randn(5, 6)
    program = export(model, (x,))
    for cpu, architecture in (("aarch64", 183), ("x86-64-v4", 62)):
        build(program, tmp_path / cpu, cpu=cpu)
        code = (tmp_path / cpu / "model.o").read_bytes()
        assert (code[:4], code[18]) == (b"\x7fELF", architecture)
    oldest = "x86-64" if platform.machine() == "x86_64" else "aarch64"
    Built(program, tmp_path, cpu=oldest).check([], [x], model(x))


def test_what_cannot_be_built_is_explained(tmp_path):
    program = export(lambda x: x @ x, (torch.ones(2, 2).long(),))
    with pytest.raises(ExportError, match=r"eager fallback at test_export_build.py:\d+: .* int64"):
        build(program, tmp_path)
    with pytest.raises(ExportError, match="conversions of float16"):
        build(export(lambda x: x.half(), (torch.ones(2),)), tmp_path, cpu="x86-64")
    with pytest.raises(ValueError, match="no CPU called 'z80'"):
        build(program, tmp_path, cpu="z80")
    with pytest.raises(ValueError, match="an identifier in C"):
        build(program, tmp_path, name="../model")
    assert not list(tmp_path.iterdir())
