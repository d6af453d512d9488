"""Real models through unmodified `transformers`, with lengths that vary: ours against PyTorch's.

It needs `transformers`, and downloads the weights. Each engine has a process of its own.
`frozen` is `torch.compile` with constant weights or, in `generate`, with the static cache.
Results are added to a JSON file, so the peers need not be run again.
"""

import argparse
import contextlib
import functools
import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import stridewise
from benchmarks.harness import processes, report
from benchmarks.harness.suite import positive
from benchmarks.workloads.transformers_jobs import JOBS
from stridewise.bench.measures import ROUNDS, alternate, duration, relative_error, timed

OURS, EAGER, INDUCTOR, FROZEN = "compiled", "torch", "torch.compile", "frozen"
PEERS = (EAGER, INDUCTOR, FROZEN)
ENGINES = (OURS, "eager", *PEERS)
SPEED, START = "speed", "start"
STARTED_JOB = "smollm2"
WARM_ROUNDS = 2  # After the first. An engine may compile again when a length changes.


class Worker:
    """One job on one engine."""

    current = None

    def __init__(self, name, engine, is_tiny):
        if engine not in PEERS:
            stridewise.install_as_torch()
        sys.modules["torchvision"] = None  # No job needs it, and transformers would load it.
        import torch

        self.job, self.engine = JOBS[name](torch, is_tiny), engine
        self.turns, self.outputs, self.compiled = itertools.count(), [], []

    def compile(self):
        job = self.job
        if self.engine == OURS:
            self.compiled = job.compile_step() if job.trains else job.compile()
        elif self.engine == INDUCTOR:
            job.compile(dynamic=True)
        elif self.engine == FROZEN:
            import torch._inductor.config

            # With both, Inductor's kernels index past the end of the cache.
            torch._inductor.config.freezing = not job.generates
            job.use_static_cache() if job.generates else job.compile(dynamic=True)

    def round(self):
        """The seconds for each token, query or step."""
        seconds, rows = timed(functools.partial(self.job.run, self.job.inputs(next(self.turns))))
        self.outputs += rows
        return seconds / len(rows)

    def counts(self):
        stats = [stridewise.stats(each) for each in self.compiled]
        return np.array([[each.calls, each.direct_calls] for each in stats]).sum(0)


def start(name, engine, is_tiny, launched):
    """Time the first round, from the loaded model and from the launch of the process."""
    worker = Worker.current = Worker(name, engine, is_tiny)
    seconds, _ = timed(lambda: (worker.compile(), worker.round()))
    return {"loaded": seconds, "launched": time.time() - launched}


def warm():
    worker = Worker.current
    for _ in range(WARM_ROUNDS):
        worker.round()
    worker.counts_when_warm = worker.counts()


def measure():
    return Worker.current.round()


def findings():
    worker = Worker.current
    if not worker.compiled:
        return {"outputs": worker.outputs}
    calls, direct = worker.counts() - worker.counts_when_warm
    return {"outputs": worker.outputs, "direct": direct / calls}


def launch(stack, name, engine, folder, options):
    """A new process that has done its first round, and how long that took."""
    print(f"{name}, {engine}", file=sys.stderr)
    caches, launched = processes.caches_in(folder), time.time()
    del caches["XDG_CACHE_HOME"]  # The downloaded weights are there.
    run = stack.enter_context(processes.spawned(processes.KEEP_MEMORY | caches))
    return run, run(start, name, engine, options.tiny, launched)


def starts_cold(name, engine):
    """Inductor's processes share a cache, or each would compile its headers. One comes first."""
    return engine not in (INDUCTOR, FROZEN) or (name, engine) == (STARTED_JOB, INDUCTOR)


def contest(name, options, inductors_folder):
    """What each engine did. One that raises is reported, and the others go on."""
    chosen = set(options.engines) - ({FROZEN} if JOBS[name].trains else set())
    engines = [each for each in ENGINES if each in chosen]
    runs, results = {}, {engine: {"failure": None} for engine in engines}
    with contextlib.ExitStack() as stack:
        for engine, result in results.items():
            own_folder = stack.enter_context(tempfile.TemporaryDirectory())
            folder = inductors_folder if engine in (INDUCTOR, FROZEN) else own_folder
            try:
                with contextlib.ExitStack() as first:
                    run, result["first"] = launch(first, name, engine, folder, options)
                    if SPEED in options.measures:
                        run(warm)
                        runs[engine] = run
                        stack.push(first.pop_all())
                # Inductor takes most of a minute even then.
                if START in options.measures and name == STARTED_JOB and engine in (OURS, EAGER):
                    with contextlib.ExitStack() as second:
                        _, result["second"] = launch(second, name, engine, folder, options)
            except Exception as error:
                result["failure"] = f"{type(error).__name__}: {error}"
        timers = {engine: functools.partial(run, measure) for engine, run in runs.items()}
        for engine, samples in alternate(timers, options.rounds).items():
            results[engine] |= {"seconds": statistics.median(samples), "samples": samples}
            results[engine] |= runs[engine](findings)
    return results


def speeds(results):
    engines = [each for each in ENGINES if any(each in row for row in results.values())]
    lines, margins = [], []
    for name, row in results.items():
        seconds = {engine: each["seconds"] for engine, each in row.items() if "seconds" in each}
        cells = [duration(seconds[each]) if each in seconds else "-" for each in engines]
        margin = direct = "-"
        if OURS in seconds:
            direct = f"{row[OURS]['direct']:.0%}"
            if peers := [seconds[each] for each in PEERS if each in seconds]:
                margins.append(min(peers) / seconds[OURS])
                margin = f"{margins[-1]:.2f}x"
        lines.append([f"{name}, a {JOBS[name].unit}", *cells, margin, direct])
    text = report.table(["job", *engines, "fastest peer over ours", "direct calls"], lines)
    mean = f"\n\nGeometric mean: {statistics.geometric_mean(margins):.2f}x" if margins else ""
    return text + mean


def starts(results):
    """The first round of each job. For SmolLM2 that is its first 64 tokens."""
    lines = [
        [f"{name}, {engine}", *(_start(result.get(which)) for which in ("first", "second"))]
        for name, row in results.items()
        for engine, result in row.items()
        if starts_cold(name, engine)
    ]
    return report.table(["first round (with loading)", "empty caches", "second process"], lines)


def _start(times):
    return f"{duration(times['loaded'])} ({duration(times['launched'])})" if times else "-"


def faults(results):
    """Outputs are held to PyTorch eager's, or else to another engine's, as far as both go."""
    for name, row in results.items():
        outputs = {engine: each["outputs"] for engine, each in row.items() if "outputs" in each}
        reference = EAGER if EAGER in outputs else next(iter(outputs), None)
        for engine, result in row.items():
            if result["failure"]:
                yield f"{name}, {engine}: {result['failure']}"
            if engine in outputs:
                actual, expected = map(np.array, zip(*zip(outputs[engine], outputs[reference])))
                if not (error := relative_error(actual, expected)) <= JOBS[name].tolerance:
                    yield f"{name}, {engine}: relative error {error:.1e} against {reference}"


def _parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--engines", nargs="*", choices=ENGINES, default=[OURS, *PEERS])
    parser.add_argument(
        "--measures",
        nargs="+",
        choices=(SPEED, START),
        default=(SPEED, START),
        help="`start` is the time to SmolLM2's first tokens, in a first and a second process",
    )
    parser.add_argument("--rounds", type=positive, default=ROUNDS)
    parser.add_argument("--tiny", action="store_true", help="one layer, to see that it works")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results")
    return parser


def main():
    options = _parser().parse_args()
    path = options.output / f"transformers_jobs{'_tiny' * options.tiny}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(path.read_text())["jobs"] if path.exists() else {}
    chosen = options.jobs if SPEED in options.measures else [STARTED_JOB]
    with tempfile.TemporaryDirectory() as folder:
        for name in [each for each in JOBS if each in chosen]:
            for engine, result in contest(name, options, folder).items():
                row = results.setdefault(name, {})
                row[engine] = result if result["failure"] else row.get(engine, {}) | result
            path.write_text(json.dumps({"machine": report.machine(), "jobs": results}) + "\n")
    print(speeds(results), starts(results), sep="\n\n", end="\n\n")
    found = [f"- FAULT: {fault}" for fault in faults(results)]
    print("\n".join(found) or "The engines' results agree.")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
