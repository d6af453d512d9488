"""Compare random NumPy functions, compiled and plain, and print each failure as a short script."""

import ast

from tools.fuzz_arrays.comparison import compare
from tools.fuzz_arrays.writer import write_program
from tools.fuzz_command import Verdict, check_seeds, seed_parser
from tools.fuzz_state.shrinking import shrink


def main(arguments=None):
    parser = seed_parser(__doc__, count=200)
    parser.add_argument("--no-shrink", action="store_true", help="print failures as they are")
    return check_seeds(check, parser.parse_args(arguments))


def check(options, seed):
    program = write_program(seed)
    mismatch, reached = compare(program)
    if mismatch is None:
        return Verdict(None, reached)
    if not options.no_shrink:
        program = shortest(program, mismatch.topic)
        mismatch = compare(program).mismatch or mismatch
    heading = f"seed {seed}, {mismatch.topic}: {mismatch.detail}".replace("\n", "\n# ")
    return Verdict(f"# {heading}\n{program.script()}\n")


def shortest(program, topic):
    """The program with the fewest calls, results and statements that fails in the same way."""

    def fails(candidate):
        mismatch = candidate.function.startswith("def") and compare(candidate).mismatch
        return bool(mismatch) and mismatch.topic == topic

    fewer_calls = (program._replace(calls=(call,)) for call in program.calls)
    program = next(filter(fails, fewer_calls), program)
    program = next(filter(fails, _with_fewer_results(program)), program)
    function = shrink(program.function, lambda text: fails(program._replace(function=text)))
    return program._replace(function=function)


def _with_fewer_results(program):
    tree = ast.parse(program.function)
    last = tree.body[0].body[-1]
    for result in [None, *getattr(last.value, "elts", [])]:
        last.value = result
        yield program._replace(function=ast.unparse(tree))
