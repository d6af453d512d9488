"""Check the CUDA back end on a real GPU: the numeric tests, then both suites against PyTorch.

Each part has a time limit, so the whole ends within eight minutes. The report says what was cut.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import stridewise
from benchmarks import gpu
from stridewise.bench.measures import duration, relative_error

ROOT = Path(__file__).parent.parent
REPORT = ROOT / "benchmarks" / "results" / "gpu.md"
# Seconds from the start by which each part must end. What one leaves goes to the next.
DEADLINES = {"tests": 180, "compiled": 250, "eager": 290, "torch": 330, "torch.compile": 460}
TESTS = ["tests/cuda", "--ignore=tests/cuda/test_cuda_nvrtc.py"]
TOLERANCE = 1e-2  # PyTorch's convolutions round to TF32.
OURS = ("compiled", "eager")


def run(arguments, deadline, **settings):
    """A module's output and its exit status, which is None if its time ran out."""
    with tempfile.TemporaryFile("w+") as output:
        options = {"cwd": ROOT, "env": os.environ | settings, "start_new_session": True}
        process = subprocess.Popen([sys.executable, "-m", *arguments], stdout=output, **options)
        try:
            status = process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            status = None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # With any compilers that it has started.
                process.wait()
        output.seek(0)
        return output.read(), status


def figures_in(output):
    lines = [line for line in output.splitlines(True) if line[0] == "{" and line.endswith("}\n")]
    return {figures["workload"]: figures for figures in map(json.loads, lines)}


def problems_of(name, by_engine):
    """What is wrong with one workload. Without PyTorch, eager mode is the reference."""
    reference = by_engine["torch"] if "samples" in by_engine["torch"] else by_engine["eager"]
    for engine in OURS:
        figures = by_engine[engine]
        if "samples" not in figures:
            yield f"{name}, {engine}: {figures.get('error', 'not run')}"
        elif "samples" in reference:
            pairs = zip(figures["samples"], reference["samples"], strict=True)
            error = max(relative_error(np.array(a, float), np.array(b, float)) for a, b in pairs)
            if not error <= TOLERANCE:
                yield f"{name}, {engine}: its results are off by {error:.2g}"


def row(name, by_engine, bandwidth):
    times = [
        duration(each["seconds"]) if "seconds" in each else "failed" if each else "not run"
        for each in by_engine.values()
    ]
    ours, rival = by_engine["compiled"], by_engine["torch.compile"]
    speedup = share = ""
    if "seconds" in ours:
        share = f"{ours['bytes'] / ours['seconds'] / bandwidth:.0%}"
        speedup = f"{rival['seconds'] / ours['seconds']:.2f}x" if "seconds" in rival else ""
    return f"| {' | '.join([name, *times, speedup, share])} |"


def report(tests, status, results):
    """The text, and whether all that is ours ran and was right. Speed is only reported."""
    copies = [each[gpu.COPY] for each in results.values() if gpu.COPY in each]
    bandwidth = max((each["bytes"] / each["seconds"] for each in copies), default=float("nan"))
    verdict = "ran out of time" if status is None else "failed" if status else "passed"
    problems = [] if status == 0 else [f"the tests {verdict}"]
    titles = ["Workload", *gpu.NAMES, "Against torch.compile", "Of copy bandwidth"]
    table = [f"| {' | '.join(titles)} |", "|---" * len(titles) + "|"]
    for workload, _ in gpu.suites():
        by_engine = {engine: results[engine].get(workload.name, {}) for engine in gpu.NAMES}
        table.append(row(workload.name, by_engine, bandwidth))
        problems += problems_of(workload.name, by_engine)
    parts = [
        f"# Stridewise {stridewise.__version__} on {stridewise.cuda.get_device_name()}",
        f"The tests {verdict}.\n\n```text\n{tests[-6000:].strip()}\n```",
        f"Copy bandwidth: {bandwidth / 1e9:.0f} GB/s. Times are of one call, between events.",
        "\n".join(table),
        "\n".join(f"- {problem}" for problem in problems) or "No problems were found.",
    ]
    return "\n\n".join(parts) + "\n", not problems


def main():
    start = time.monotonic()
    try:
        stridewise.cuda.init()
    except RuntimeError as error:
        return f"gpu-check needs a GPU. {error}"
    print("Running the tests on the GPU", flush=True)
    command = ["pytest", "-q", "--tb=short", *TESTS]
    tests, status = run(command, start + DEADLINES["tests"], STRIDEWISE_TEST_GPU="1")
    results = {}
    for engine in gpu.NAMES:
        print(f"Timing {engine}", flush=True)
        results[engine] = figures_in(run(["benchmarks.gpu", engine], start + DEADLINES[engine])[0])
    text, is_sound = report(tests, status, results)
    REPORT.parent.mkdir(exist_ok=True)
    REPORT.write_text(text, encoding="utf-8")
    print(f"{text}\nWritten to {REPORT}")
    return None if is_sound else "gpu-check found problems"


if __name__ == "__main__":
    sys.exit(main())
