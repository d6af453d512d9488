"""Time the built-in workloads, eager against compiled."""

from __future__ import annotations

import argparse
import statistics

import stridewise
from stridewise.bench.comparison import Comparison, benchmark
from stridewise.bench.measures import duration
from stridewise.bench.workloads import FIXED, KERNELS, SIZES, cases

_COLUMNS = "{:>10}{:>10}{:>9}{:>12}{:>9}"
_LABEL_WIDTH = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = [workload.name for workload in KERNELS]
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--sizes",
        nargs="+",
        choices=SIZES,
        default=["small"],
        help="small, the default, fits in the caches; large moves 200 MB and takes longer",
    )


def main(options: argparse.Namespace) -> int:
    """Print each row as it is measured. The exit status is 1 if some results differ."""
    chosen = cases([each for each in KERNELS if each.name in options.workloads], options.sizes)
    print(
        " " * _LABEL_WIDTH + _COLUMNS.format("eager", "fused", "speedup", "first call", "kernels")
    )
    speedups, all_agree = [], True
    for number, (workload, size) in enumerate(chosen, 1):
        label = f"{number:2}/{len(chosen)} {workload.name} ({size})"
        print(label.ljust(_LABEL_WIDTH), end="", flush=True)
        function, tensors = workload.bind(stridewise, workload.arrays(size))
        result = benchmark(function, *tensors)
        print(_row(result))
        all_agree &= result.agrees
        if size != FIXED:
            speedups.append(result.speedup)
    if speedups:
        print(
            f"\nGeometric mean, without the fixed size: {statistics.geometric_mean(speedups):.1f}x"
        )
    print("For your own function: print(stridewise.benchmark(fn, *args))")
    return 0 if all_agree else 1


def _row(result: Comparison) -> str:
    times = duration(result.eager), duration(result.fused), f"{result.speedup:.1f}x"
    remarks = {
        f"{result.breaks} breaks": result.breaks,
        f"{result.fallbacks} fallbacks": result.fallbacks,
        "RESULTS DIFFER": not result.agrees,
    }
    cells = _COLUMNS.format(*times, duration(result.first_call), result.kernels)
    return "  ".join([cells, *(remark for remark, applies in remarks.items() if applies)])
