"""`make gpu-check`, as far as it goes without a GPU."""

import json
import time

from benchmarks import gpu as timing, gpu_check
from benchmarks.engines import ENGINES
from tests.cuda import emulator


def test_without_a_gpu_it_says_so_and_fails():
    with emulator.importing(None):
        assert "needs a GPU" in gpu_check.main()


def test_a_part_is_cut_off_at_its_deadline():
    assert gpu_check.run(["timeit", "while True: pass"], time.monotonic()) == ("", None)


def test_the_report_shows_times_gaps_and_wrong_results(gpu, monkeypatch):
    cases = [case for case in timing.suites(["tiny"]) if case.workload.name == "stencil"]
    monkeypatch.setattr(timing, "suites", lambda: cases)
    results = {engine: {} for engine in timing.NAMES}
    for name in gpu_check.OURS:
        lines = [timing.measure_copy(ENGINES[name], 64), timing.measure(ENGINES[name], *cases[0])]
        results[name] = gpu_check.figures_in("".join(f"{json.dumps(x)}\n" for x in lines) + '{"cut')
    text, is_sound = gpu_check.report("3 passed", 0, results)
    assert is_sound and "| stencil |" in text and "s | not run | not run |" in text
    assert not gpu_check.report("", None, results)[1]
    results["compiled"]["stencil"]["samples"][0][0] += 1
    text, is_sound = gpu_check.report("3 passed", 0, results)
    assert not is_sound and "stencil, compiled: its results are off" in text
