"""How costs grow: attention's memory, a KV-cache write, and threads on a busy or idle machine."""

import argparse
import contextlib
import functools
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

import stridewise
from benchmarks.harness import processes, report, worker
from benchmarks.harness.engines import ENGINES, OURS
from benchmarks.harness.suite import positive
from benchmarks.workloads.model_workloads import MODELS, USUAL
from benchmarks.workloads.scaling_workloads import ATTENTION, CACHE_LENGTHS, CACHE_WRITES, LENGTHS
from stridewise.bench.measures import alternate, duration, median_seconds, seconds_per_call
from stridewise.bench.workloads import KERNELS, cases

THREADED = ("gelu", "layer_norm", "mlp_training", "block_inference", "block_token", "unrolled_lstm")
IDLE_SECONDS = 1.0


def memory(options, folder):
    """Each peak is taken in a fresh process, which returns freed memory at once."""
    environment, lines = processes.RETURN_MEMORY | processes.caches_in(folder), []
    inputs = folder / "inputs.npz"
    for workload in ATTENTION:
        for name in options.engines:
            peaks = []
            for length in options.lengths:
                worker.save(inputs, workload.arrays(str(length)))
                # A first run fills the disk cache, so that the compiler's own memory is left out.
                for _ in range(2 if name in (OURS, "torch.compile") else 1):
                    with processes.spawned(environment) as run:
                        peak = run(worker.peak_bytes, name, workload, inputs, {})
                peaks.append(peak)
            cells = ["-" if peak is None else f"{peak / 1e6:.1f}" for peak in peaks]
            lines.append([f"{workload.name}, {name}", *cells])
    return report.table(["peak MB above the inputs, by length", *map(str, options.lengths)], lines)


def cache(options, folder):
    lines = []
    for name in options.engines:
        with processes.spawned(processes.KEEP_MEMORY | processes.caches_in(folder)) as run:
            for workload in CACHE_WRITES:
                seconds = run(_seconds_by_length, name, workload, options.rounds)
                growth = f"{seconds[-1] / seconds[0]:.2f}"
                lines.append([f"{workload.name}, {name}", *map(duration, seconds), growth])
    header = ["one row's write, by the cache's rows", *map(str, CACHE_LENGTHS), "last / first"]
    return report.table(header, lines)


def threads(options, folder):
    chosen = [each for each in (*KERNELS, *MODELS) if each.name in THREADED]
    lines = []
    with processes.spawned(processes.KEEP_MEMORY | processes.caches_in(folder)) as run:
        for workload, size in cases(chosen, ["small", "large", USUAL]):
            cells = []
            for machine in (contextlib.nullcontext, _one_core_busy):
                with machine():
                    one, two = run(_seconds_by_threads, workload, size, options.rounds)
                cells += [duration(one), duration(two), f"{two / one:.2f}"]
            lines.append([f"{workload.name} ({size})", *cells])
        idle = run(_idle_share, *cases(chosen, ["small"])[0])
    header = ["threads", "quiet: 1", "2", "2 / 1", "a core busy: 1", "2", "2 / 1"]
    verdict = f"In the {IDLE_SECONDS:g} s after a call, the process uses {idle:.3%} of one core."
    return f"{report.table(header, lines)}\n\n{verdict}"


def _warm_call(name, workload, size):
    call = ENGINES[name].bind(workload, workload.arrays(size), {})
    for _ in range(4):
        call()
    return call


def _seconds_by_length(name, workload, rounds):
    calls = {length: _warm_call(name, workload, str(length)) for length in CACHE_LENGTHS}
    return list(median_seconds(calls, rounds).values())


def _seconds_by_threads(workload, size, rounds):
    call = _warm_call(OURS, workload, size)

    def seconds_on(count):
        stridewise.set_num_threads(count)
        # The mean of several batches, so that a worker's lost time slices are counted.
        return statistics.fmean(seconds_per_call(call) for _ in range(3))

    samples = alternate({count: functools.partial(seconds_on, count) for count in (1, 2)}, rounds)
    return [statistics.median(each) for each in samples.values()]


def _idle_share(workload, size):
    stridewise.set_num_threads(2)
    _warm_call(OURS, workload, size)
    before = time.process_time()
    time.sleep(IDLE_SECONDS)
    return (time.process_time() - before) / IDLE_SECONDS


@contextlib.contextmanager
def _one_core_busy():
    context = multiprocessing.get_context("spawn")
    started = context.Event()
    rival = context.Process(target=_spin, args=(started,), daemon=True)
    rival.start()
    try:
        if not started.wait(60):
            raise RuntimeError("the process that should keep a core busy did not start")
        yield
    finally:
        rival.terminate()
        rival.join()


def _spin(started):
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    started.set()
    while multiprocessing.parent_process().is_alive():
        sum(range(10**6))


PARTS = {part.__name__: part for part in (memory, cache, threads)}


def main(arguments=None):
    engines = [
        name for name in (OURS, "eager", "torch", "torch.compile") if ENGINES[name].is_installed
    ]
    usual = [name for name in (OURS, "torch") if name in engines]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--engines", nargs="+", choices=engines, default=usual)
    parser.add_argument("--lengths", nargs="+", type=int, choices=LENGTHS, default=LENGTHS)
    parser.add_argument("--rounds", type=positive, default=5)
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        for name in options.parts:
            print(PARTS[name](options, Path(folder)), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
