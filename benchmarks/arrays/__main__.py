"""Time NumPy functions as they are, under `compile`, and under Numba, and check every result."""

import argparse
import contextlib
import functools
import importlib.util
import sys
import tempfile
from statistics import geometric_mean, median

from benchmarks.arrays import KERNELS
from benchmarks.arrays.contenders import (
    CONTENDERS,
    NUMPY,
    OURS,
    PARALLEL,
    SERIAL,
    conclude,
    load,
    measure,
    prepare,
)
from benchmarks.harness.processes import KEEP_MEMORY, caches_in, spawned
from benchmarks.harness.report import machine, table
from stridewise.bench.measures import ROUNDS, alternate, duration

FACTS = ("breaks", "fallbacks", "direct")


def main(arguments=None):
    options = _parser().parse_args(arguments)
    rows, faults = {}, []
    for name, contender, result in _results(options):
        if "seconds" in result:
            rows.setdefault(name, {})[contender] = result
        if result["fault"]:
            faults.append(f"- FAULT: {name}, {contender}: {result['fault']}")
    print(
        "; ".join(f"{name} {value}" for name, value in machine().items()),
        "Median time of a call (and how many times ours that is):",
        _times(rows, options.contenders),
        "First call, with empty caches and the compiler loaded:",
        _first_calls(rows, [each for each in options.contenders if each != NUMPY]),
        "\n".join(figures(rows)),
        "\n".join(faults) or "Every result and every argument matches NumPy's.",
        sep="\n\n",
    )
    return bool(faults)


def figures(rows):
    """Geometric means over the kernels that both sides ran."""
    comparisons = [
        ("NumPy", "seconds", [NUMPY]),
        ("the better of NumPy and Numba", "seconds", [NUMPY, SERIAL, PARALLEL]),
        ("as soon as Numba's sooner first call", "first_call", [SERIAL, PARALLEL]),
    ]
    for label, key, peers in comparisons:
        ratios = {
            name: min(row[peer][key] for peer in peers if peer in row) / row[OURS][key]
            for name, row in rows.items()
            if OURS in row and row.keys() & (set(peers) - {NUMPY} or {NUMPY})
        }
        if ratios:
            mean, worst = geometric_mean(ratios.values()), min(ratios, key=ratios.get)
            lowest = f"lowest {ratios[worst]:.3g}x, on {worst}"
            yield f"- {mean:.2f}x {label}, over {len(ratios)} kernels ({lowest})"


def _parser():
    installed = CONTENDERS if importlib.util.find_spec("numba") else (NUMPY, OURS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=list(KERNELS))
    parser.add_argument("--contenders", nargs="+", choices=installed, default=installed)
    parser.add_argument("--size", choices=("tiny", "usual"), default="usual")
    parser.add_argument("--seconds", type=float, default=0.04, help="to spend on each round")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    return parser


def _results(options):
    with contextlib.ExitStack() as stack:
        environment = KEEP_MEMORY | caches_in(stack.enter_context(tempfile.TemporaryDirectory()))
        workers = {each: stack.enter_context(spawned(environment)) for each in options.contenders}
        for contender, run in workers.items():
            run(load, contender)
        for name in options.kernels:
            print(name, file=sys.stderr, flush=True)
            for contender, result in _contest(workers, name, options).items():
                yield name, contender, result


def _contest(workers, name, options):
    results, timers = {}, {}
    for contender, run in workers.items():
        try:
            if result := run(prepare, contender, name, options.size):
                results[contender] = result
                timers[contender] = functools.partial(run, measure, options.seconds)
        except Exception as error:  # The other kernels still count.
            results[contender] = {"fault": f"{type(error).__name__}: {str(error)[:300]}"}
    for contender, samples in alternate(timers, options.rounds).items():
        results[contender] |= {"seconds": median(samples)} | workers[contender](conclude)
    return results


def _times(rows, contenders):
    def cell(row, contender):
        if contender not in row:
            return "-"
        seconds = row[contender]["seconds"]
        if contender == OURS or OURS not in row:
            return duration(seconds)
        return f"{duration(seconds)} ({seconds / row[OURS]['seconds']:.2f}x)"

    lines = [[name, *(cell(row, each) for each in contenders)] for name, row in rows.items()]
    return table(["kernel", *contenders], lines)


def _first_calls(rows, contenders):
    lines = [
        [
            name,
            *(duration(row[each]["first_call"]) if each in row else "-" for each in contenders),
            *(str(row.get(OURS, {}).get(fact, "-")) for fact in FACTS),
        ]
        for name, row in rows.items()
    ]
    return table(["kernel", *contenders, *FACTS], lines)


if __name__ == "__main__":
    sys.exit(main())
