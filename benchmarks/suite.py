"""Running a suite of workloads on several engines, which take turns in their own processes."""

import argparse
import contextlib
import functools
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import bandwidth, processes, report, worker
from benchmarks.engines import ENGINES
from stridewise.bench.measures import ROUNDS, alternate
from stridewise.bench.workloads import SIZES, cases

STREAMING_BYTES = 2**20  # A workload that moves less is not bound by memory.


def main(name, workloads, description, peak_memory=False, arguments=None):
    options = _parser(workloads, description).parse_args(arguments)
    chosen = cases([each for each in workloads if each.name in options.workloads], options.sizes)
    rows = []
    with contextlib.ExitStack() as stack:
        contest = Contest(stack, options.engines, options.rounds, peak_memory)
        for number, case in enumerate(chosen, 1):
            print(f"[{number}/{len(chosen)}] {case.workload.name}, {case.size}", file=sys.stderr)
            rows.append(contest.run(*case))
    print(report.save(options.output / name, rows))
    if report.faults(rows):
        sys.exit(1)


def _parser(workloads, description):
    names = [workload.name for workload in workloads]
    installed = [name for name, engine in ENGINES.items() if engine.is_installed]
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES[1:])
    parser.add_argument("--engines", nargs="+", choices=installed, default=installed)
    parser.add_argument("--rounds", type=positive, default=ROUNDS)
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results")
    return parser


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def reference(workload, inputs):
    """The results of our eager mode in float64. The peers are held to it too, which checks it."""
    eager = ENGINES["eager"]
    wide = [each.astype(np.float64) if each.dtype == np.float32 else each for each in inputs]
    return [each.astype(np.float32) for each in eager.to_numpy(eager.bind(workload, wide, {})())]


class Contest:
    """One process for each engine. Their caches start empty."""

    def __init__(self, stack, engines, rounds, peak_memory):
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.rounds, self.peak_memory = rounds, peak_memory
        self.inputs_path, self.expected_path = folder / "inputs.npz", folder / "expected.npz"
        self.caches = processes.caches_in(folder)
        self.processes = {
            name: stack.enter_context(processes.spawned(processes.KEEP_MEMORY | self.caches))
            for name in engines
        }

    def run(self, workload, size):
        """One row of results. An engine that raises is reported, and the others go on."""
        nbytes = self._write_arrays(workload, size)
        results, failures = {}, {}
        for name, run in self.processes.items():
            try:
                paths = self.inputs_path, self.expected_path
                results[name] = run(worker.prepare, name, workload, *paths)
            except Exception as error:
                failures[name] = f"{type(error).__name__}: {error}"
        timers = {name: functools.partial(self.processes[name], worker.measure) for name in results}
        for name, samples in alternate(timers, self.rounds).items():
            results[name] |= {"seconds": statistics.median(samples), "samples": samples}
        if self.peak_memory and size == "large":  # Smaller peaks are lost in the compilers' own.
            for name, result in results.items():
                result["peak_bytes"] = self._peak_bytes(name, workload, result["options"])
        return {
            "workload": workload.name,
            "size": size,
            "dimensions": workload.dimensions[size],
            "least_bytes": nbytes,
            "ceiling": bandwidth.ceiling(nbytes) if nbytes >= STREAMING_BYTES else None,
            "engines": results,
            "failures": failures,
        }

    def _write_arrays(self, workload, size):
        inputs = workload.arrays(size)
        expected = reference(workload, inputs)
        worker.save(self.inputs_path, inputs)
        worker.save(self.expected_path, expected)
        processes.wait_until_idle()
        return workload.least_bytes(inputs, expected)

    def _peak_bytes(self, name, workload, options):
        with processes.spawned(processes.RETURN_MEMORY | self.caches) as run:
            return run(worker.peak_bytes, name, workload, self.inputs_path, options)
