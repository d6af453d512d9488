"""The command line that the fuzzers share: check a range of seeds, and print what fails."""

import argparse
import collections
import functools
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import stridewise

SEEDS_PER_TASK = 8


class Verdict(NamedTuple):
    """What is wrong with a program, if anything, and what it reached that is worth counting."""

    failure: str | None
    reached: tuple[str, ...] = ()


Check = Callable[[argparse.Namespace, int], Verdict]


def seed_parser(description: str | None, count: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--count", type=_positive, default=count, help="how many programs")
    parser.add_argument("--seed", "--start", type=int, default=0, help="that of the first program")
    parser.add_argument("--jobs", type=_positive, default=1, help="how many processes")
    return parser


def check_seeds(check: Check, options: argparse.Namespace) -> bool:
    """Print each failure as it is found, and then the totals. Return whether any failed."""
    failed, reached = 0, collections.Counter[str]()
    for verdict in _verdicts(check, options):
        reached.update(verdict.reached)
        if verdict.failure:
            failed += 1
            print(verdict.failure, flush=True)
    shares = [f"; {count / options.count:.0%} {what}" for what, count in sorted(reached.items())]
    print(f"{options.count - failed} passed, {failed} failed", *shares, sep="")
    return bool(failed)


def _verdicts(check: Check, options: argparse.Namespace) -> Iterator[Verdict]:
    seeds = range(options.seed, options.seed + options.count)
    announced = functools.partial(_announce_and_check, check, options)
    if options.jobs == 1:
        yield from map(announced, seeds)
        return
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(announced, seeds, chunksize=SEEDS_PER_TASK)


def _announce_and_check(check: Check, options: argparse.Namespace, seed: int) -> Verdict:
    if sys.stderr.isatty():
        print(f"seed {seed}", end="\r", file=sys.stderr)  # In case the process dies.
    with stridewise.use_generated_kernels(False):  # Eager mode is the oracle.
        return check(options, seed)


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)
