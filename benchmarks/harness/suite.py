"""Running a suite of workloads on several engines, which take turns in their own processes."""

import argparse
import contextlib
import dataclasses
import functools
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import arithmetic, bandwidth, processes, report, worker
from benchmarks.harness.engines import ENGINES, OURS, USUAL_ENGINES
from stridewise.bench.measures import ROUNDS, alternate
from stridewise.bench.workloads import cases

RESULTS = Path(__file__).parents[1] / "results"
ON_REQUEST = ("tiny", "odd")  # Sizes that a plain run leaves out.
STREAMING_BYTES = 2**20  # A workload that moves less is not bound by memory.
WIDER = {np.float32: np.float64, np.complex64: np.complex128}


def main(
    name,
    workloads,
    description,
    peak_memory=False,
    arguments=None,
    engines=USUAL_ENGINES,
    rounds=ROUNDS,
    first_call_limit=None,
):
    parser = _parser(workloads, description, engines)
    parser.set_defaults(rounds=rounds, first_call_limit=first_call_limit)
    options = parser.parse_args(arguments)
    rows = _run(_chosen_cases(parser, options, workloads), options, peak_memory)
    print(report.save(options.output / (f"{name}_avx2" if options.avx2 else name), rows))
    if report.faults(rows):
        sys.exit(1)


def measure(workloads, arguments):
    """The rows of results that a command line asks for."""
    parser = _parser(workloads, None, USUAL_ENGINES)
    options = parser.parse_args(arguments)
    return _run(_chosen_cases(parser, options, workloads), options, peak_memory=False)


def _run(chosen, options, peak_memory):
    rows = []
    with contextlib.ExitStack() as stack:
        contest = Contest(stack, options, peak_memory)
        for number, case in enumerate(chosen, 1):
            print(f"[{number}/{len(chosen)}] {case.workload.name}, {case.size}", file=sys.stderr)
            rows.append(contest.run(*case))
    return rows


def _parser(workloads, description, engines):
    names = [workload.name for workload in workloads]
    sizes = list(dict.fromkeys(size for workload in workloads for size in workload.dimensions))
    installed = [name for name in ENGINES if ENGINES[name].is_installed]
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    usual_sizes = [size for size in sizes if size not in ON_REQUEST]
    parser.add_argument("--sizes", nargs="+", choices=sizes, default=usual_sizes)
    parser.add_argument("--dimensions", nargs="+", type=positive, help="a size of your own")
    usual_engines = [name for name in engines if name in installed]
    parser.add_argument("--engines", nargs="+", choices=installed, default=usual_engines)
    parser.add_argument("--rounds", type=positive)
    parser.add_argument("--first-call-limit", type=positive, help="seconds, for the peers")
    parser.add_argument("--avx2", action="store_true", help="hold the engines to AVX2")
    parser.add_argument("--cache", type=Path, help="a folder that keeps what the peers compile")
    parser.add_argument("--output", type=Path, default=RESULTS)
    return parser


def _chosen_cases(parser, options, workloads):
    chosen = [each for each in workloads if each.name in options.workloads]
    if not options.dimensions:
        return cases(chosen, options.sizes)
    for workload in chosen:
        example = next(iter(workload.dimensions.values()))
        if len(example) != len(options.dimensions):
            parser.error(f"{workload.name} takes {len(example)} dimensions, such as {example}")
    size = "x".join(map(str, options.dimensions))
    own = {size: tuple(options.dimensions)}
    return cases([dataclasses.replace(each, dimensions=own) for each in chosen], [size])


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def reference(workload, inputs):
    """What our NumPy kernels give in float64. The peers are held to it too, which checks it."""
    eager = ENGINES["eager"]
    wide = [each.astype(WIDER.get(each.dtype.type, each.dtype), copy=False) for each in inputs]
    with eager.library.use_generated_kernels(False):
        results = eager.to_numpy(eager.bind(workload, wide, {})())
    return [each.astype(_precision(inputs)) for each in results]


def _precision(arrays):
    return np.float64 if any(each.dtype == np.float64 for each in arrays) else np.float32


def _environment(name, folder, options):
    engine = ENGINES[name]
    if options.cache and engine.package != "stridewise":
        folder = options.cache.resolve() / ("avx2" if options.avx2 else "native")
        folder.mkdir(parents=True, exist_ok=True)
    return processes.caches_in(folder) | (engine.avx2_switches if options.avx2 else {})


class Contest:
    """One process for each engine. Their caches start empty, unless the peers' are kept."""

    def __init__(self, stack, options, peak_memory):
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.rounds, self.avx2, self.peak_memory = options.rounds, options.avx2, peak_memory
        self.first_call_limit = options.first_call_limit
        self.inputs_path, self.expected_path = folder / "inputs.npz", folder / "expected.npz"
        self.environments = {name: _environment(name, folder, options) for name in options.engines}
        self.processes = {
            name: stack.enter_context(processes.spawned(processes.KEEP_MEMORY | environment))
            for name, environment in self.environments.items()
        }
        # The ceilings are of our own kernels, and so are held to the same instructions.
        self.gauge = stack.enter_context(processes.spawned(_environment(OURS, folder, options)))

    def run(self, workload, size):
        """One row of results. An engine that raises is reported, and the others go on."""
        nbytes, flops, precision = self._write_arrays(workload, size)
        results, failures, over_the_limit = {}, {}, {}
        for name, run in self.processes.items():
            if name in getattr(workload, "skipped_engines", ()):
                continue
            limit = None if ENGINES[name].package == "stridewise" else self.first_call_limit
            try:
                paths = self.inputs_path, self.expected_path
                results[name] = run(worker.prepare, name, workload, *paths, limit)
            except worker.OverTheLimit:
                over_the_limit[name] = limit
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
            "ceiling": self.gauge(bandwidth.ceiling, nbytes) if nbytes >= STREAMING_BYTES else None,
            "flops": flops,
            "flops_ceiling": self.gauge(arithmetic.ceiling, precision) if flops else None,
            "tolerance": getattr(workload, "tolerance", report.TOLERANCE),
            "avx2": self.avx2,
            "engines": results,
            "failures": failures,
            "over_the_limit": over_the_limit,
            "may_break": getattr(workload, "may_break", False),
        }

    def _write_arrays(self, workload, size):
        inputs = workload.arrays(size)
        expected = reference(workload, inputs)
        worker.save(self.inputs_path, inputs)
        worker.save(self.expected_path, expected)
        flops = workload.flops(inputs) if hasattr(workload, "flops") else None
        processes.wait_until_idle()
        return workload.least_bytes(inputs, expected), flops, _precision(inputs)

    def _peak_bytes(self, name, workload, options):
        with processes.spawned(processes.RETURN_MEMORY | self.environments[name]) as run:
            return run(worker.peak_bytes, name, workload, self.inputs_path, options)
