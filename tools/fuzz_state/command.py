"""From a seed to a verdict, and the command line."""

import argparse
import contextlib
import textwrap
from unittest import mock

from stridewise.capture.direct import memo
from tools import fuzz_state
from tools.fuzz_command import Verdict, check_seeds, seed_parser
from tools.fuzz_state.comparison import Mismatch, compare
from tools.fuzz_state.shrinking import shrink
from tools.fuzz_state.writer import write_program

DIRECT = "made direct calls"
NEW_SIZE = "made one at a new size"

# What `comparison` gives a program, for one that runs alone.
PREAMBLE = """\
import random
import sys
import warnings

import stridewise as torch

compile = (lambda function: function) if "--eager" in sys.argv else torch.compile
warnings.simplefilter("always")
torch.manual_seed(0)
random.seed(0)


def see():
    try:
        print({expression})
    except Exception as error:
        print(repr(error))

"""


def check(seed: int, shrinks: bool = True) -> Verdict:
    """For odd seeds, even a small module's guards are left to a snapshot, taken at once."""
    hasty_memos = mock.patch.multiple(memo, LEAST_LINES=2, WORTHWHILE_CALLS=0)
    with hasty_memos if seed % 2 else contextlib.nullcontext():
        return _check(seed, shrinks)


def _check(seed: int, shrinks: bool) -> Verdict:
    source = write_program(seed)
    mismatch, direct_calls, has_served_new_size = compare(source)
    reached = (DIRECT,) * bool(direct_calls) + (NEW_SIZE,) * has_served_new_size
    if mismatch is None:
        return Verdict(None, reached)
    if not shrinks:
        return Verdict(f"seed {seed}: {mismatch}", reached)
    return Verdict(shortest_script(seed, source, mismatch), reached)


def shortest_script(seed: int, source: str, mismatch: Mismatch) -> str:
    def fails_alike(simpler: str) -> bool:
        found = compare(simpler).mismatch
        return found is not None and found.kind == mismatch.kind

    source = shrink(source, fails_alike)
    mismatch = compare(source).mismatch or mismatch
    heading = f"seed {seed}: {mismatch}\nRun this with and without --eager."
    preamble = PREAMBLE.format(expression=mismatch.expression)
    return f"{textwrap.indent(heading, '# ')}\n{preamble}\n{source}\n"


def verdict(options: argparse.Namespace, seed: int) -> Verdict:
    return check(seed, shrinks=not options.no_shrink)


def main() -> bool:
    parser = seed_parser(fuzz_state.__doc__, count=1000)
    parser.add_argument("--no-shrink", action="store_true", help="print one line for a failure")
    return check_seeds(verdict, parser.parse_args())
