"""`make gpu-check`, rehearsed on the emulator."""

import copy
import functools
import importlib.util
import json
import math
import time

import pytest

from benchmarks import gpu_check
from benchmarks.harness import gpu_parts, gpu_timing as timing
from benchmarks.harness.gpu_report import Findings
from stridewise.codegen.cuda import modules
from tests.cuda import emulator
from tests.cuda.devices import emulated_only

pytestmark = emulated_only

TROUBLED_TESTS = """
import os, pytest, stridewise

def test_right(): pass
def test_wrong(): assert 6 * 7 == 41
def test_skipped(): pytest.skip("something is missing")
def test_crashing(): os.abort()

def test_spoiling_the_context():
    def refuse(): raise RuntimeError("an illegal address")
    stridewise.cuda.is_initialized, stridewise.cuda.synchronize = lambda: True, refuse

def test_afterwards(): stridewise.cuda.synchronize()
"""


@pytest.fixture
def check(gpu, tmp_path, monkeypatch):
    """Gives the command's verdict, report and log."""
    for package in ("torch", *gpu_check.FOR_TESTS):
        pytest.importorskip(package)
    monkeypatch.setattr(gpu_check, "CORES", 2)

    def run(*arguments):
        verdict = gpu_check.main(["--emulated", f"--output={tmp_path}", *arguments])
        return verdict, *[(tmp_path / name).read_text() for name in ("gpu.md", "gpu.log")]

    return run


def lacking(monkeypatch, *missing):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name not in missing)


def test_without_a_gpu_it_says_so_and_fails(monkeypatch):
    lacking(monkeypatch)
    with emulator.importing(None):
        assert "needs a GPU" in gpu_check.main()


def test_every_missing_package_is_named_first(monkeypatch):
    lacking(monkeypatch, "platformdirs", "expecttest", "xdist")
    assert gpu_check.main().endswith("lacks: platformdirs expecttest pytest-xdist")


def test_what_the_tests_of_nccl_need_is_named_first(gpu, monkeypatch):
    lacking(monkeypatch, "mpi4py")
    monkeypatch.setattr(emulator.cupy.cuda.nccl, "available", False)
    assert "NCCL need nvidia-nccl-cu13 mpi4py" in gpu_check.main(["--only=tests"])


@pytest.mark.parametrize("only", [[], ["--only=tests"], ["--only=timing"]], ids=str)
def test_the_parts_share_less_than_ten_minutes(only):
    ends = list(gpu_check.deadlines(gpu_check.parse(only), 0).values())
    assert ends == sorted(ends) and ends[-1] == pytest.approx(540)


def test_a_part_is_cut_off_and_what_it_sent_is_kept(monkeypatch):
    script = "from benchmarks.harness.gpu_parts import send, time\n"
    script += "print('text'); send(n=1); time.sleep(999)"
    heard = []

    def out_of_time_once_heard(process, timeout=None, wait=gpu_parts.subprocess.Popen.wait):
        while timeout and len(heard) < 2 and process.poll() is None:
            time.sleep(0.01)
        return wait(process, timeout and 0)

    monkeypatch.setattr(gpu_parts.subprocess.Popen, "wait", out_of_time_once_heard)
    command = ["timeit", "--setup", script]
    status = gpu_parts.run(command, math.inf, heard.append, heard.append)
    assert (status, heard) == (gpu_parts.OUT_OF_TIME, ["text", {"n": 1}])


@pytest.mark.slow
def test_the_whole_path(check, monkeypatch):
    # Inductor takes half a minute to start, and nothing but the engine's name is different for it.
    monkeypatch.setattr(gpu_check, "COMPILERS", ["compiled"])
    monkeypatch.delitem(gpu_check.TIMING_SHARES, "torch.compile")
    tests = "tests/cuda/test_cuda_eager.py::test_values_reach_python"
    verdict, report, log = check("--tests", tests, "--workloads", "stencil", "--seconds=9999")
    assert verdict is None, log
    assert "Of 1 tests: 1 passed." in report and f"passed: {tests}" in log
    (row,) = [line for line in report.splitlines() if line.startswith("| stencil |")]
    assert row.count("s |") == 3 and "No problems" in report


def test_a_skip_a_crash_and_a_failure_are_each_reported(check, tmp_path):
    (tmp_path / "test_troubled.py").write_text(TROUBLED_TESTS)
    (tmp_path / "test_absent.py").write_text("import pytest; pytest.importorskip('not_there')")
    verdict, report, log = check("--only=tests", "--tests", str(tmp_path))
    assert verdict and "2 passed" in report
    for name in ("wrong", "crashing", "spoiling_the_context"):
        assert f"test_{name}: failed" in report
    assert "test_skipped: skipped" in report and "test_absent.py: skipped" in report
    assert "assert (6 * 7) == 41" in log and "something is missing" in log and "not_there" in log


def test_without_time_nothing_passes(check):
    verdict, report, _ = check("--seconds=0")
    assert verdict and "did not end in time" in report and "gelu, compiled: not run" in report


def records_of(capsys, engine, *workloads):
    timing.main([engine, *workloads, "--emulated"])
    lines = capsys.readouterr().out.splitlines()
    return [json.loads(line.removeprefix(gpu_parts.MARK)) for line in lines]


def test_the_interpreter_is_not_timed_as_compiled(gpu, monkeypatch, capsys):
    monkeypatch.setattr(modules, "load", lambda kernels: 1 / 0)
    (record,) = records_of(capsys, "compiled", "stencil")
    assert "seconds" not in record and "is interpreted" in record["error"]


def test_after_a_crash_the_other_workloads_are_timed(tmp_path, monkeypatch):
    def run(command, deadline, on_record, *rest):
        for name in command[2:]:
            if name == "second":
                return -11
            on_record({"workload": name, "seconds": 1, "bytes": 1, "samples": []})
        return 0

    monkeypatch.setattr(gpu_parts, "run", run)
    findings = Findings(tmp_path, "", ["first", "second", "third"], has_tests=False)
    gpu_check.Check(gpu_check.parse([]), findings, tmp_path).time_engine("eager", math.inf)
    problems = [each for each in findings.problems() if "eager" in each]
    assert problems == ["second, eager: its process ended with status -11"]


def test_wrong_results_are_problems(gpu, tmp_path, capsys):
    (right,) = records_of(capsys, "eager", "stencil")
    findings = Findings(tmp_path, "", ["stencil"], has_tests=False)
    note = functools.partial(findings.note_figures, "compiled")
    for engine in ("compiled", "eager", "torch"):
        findings.note_figures(engine, right)
    assert not findings.problems()
    for first in ([9e9], [math.nan], []):
        wrong = copy.deepcopy(right)
        wrong["samples"][0][:1] = first
        note(wrong)
        assert "stencil, compiled: its results are off" in findings.path.read_text()
