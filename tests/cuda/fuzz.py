"""The fuzzer's programs on CUDA, eager and compiled, against eager mode on the CPU.

    python -m tests.cuda.fuzz --count 300 [--start SEED]

It uses the emulator, in both thread orders, unless `STRIDEWISE_TEST_GPU` is set.
"""

import argparse
import dataclasses
import sys
import warnings

import stridewise as torch
from tests.cuda.devices import ORDERS, chosen_gpu, moved
from tools import fuzz

CALLS = 5  # The last two change sizes and scalars.


def overwrite_from_outside(tensor, value):
    """What `tensor.numpy()[...] = value` is on the CPU."""
    if not tensor.is_cuda:
        tensor.numpy()[...] = value
        return
    import cupy

    array = cupy.from_dlpack(tensor)
    array.fill(array.dtype.type(value))


def portable(program):
    def rewritten(line):
        target, found, value = line.partition(".numpy()[...] = ")
        return f"overwrite_from_outside({target}, {value})" if found else line

    function = dataclasses.replace(program, lines=tuple(map(rewritten, program.lines))).function()
    function.__globals__["overwrite_from_outside"] = overwrite_from_outside
    return function


def observe(function, program, call, device):
    args = moved(fuzz.arguments(program.seed, program.exact, call), device)
    with torch.device(device), warnings.catch_warnings():
        warnings.simplefilter("error")  # Falling back to the interpreter is a failure.
        return fuzz.observe_on(function, args, call)


def mismatch(program):
    function = portable(program)
    compiled = torch.compile(function, dynamic=program.seed % 5 == 0 or None)
    for call in range(CALLS):
        expected = observe(function, program, call, "cpu")
        callees = {"compiled": compiled} | ({"eager": function} if call == 0 else {})
        for mode, callee in callees.items():
            for name, order in ORDERS.items():
                try:
                    with order():
                        got = observe(callee, program, call, "cuda")
                    found = fuzz.difference(program, expected, got)
                except Exception as error:
                    found = f"{type(error).__name__}: {error}"
                if found:
                    return f"call {call}, {mode}, {name}: {found}"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--start", type=int, default=0)
    options, failed = parser.parse_args(), 0
    with chosen_gpu():
        for seed in range(options.start, options.start + options.count):
            print(f"seed {seed}", end="\r", file=sys.stderr)  # In case the process dies.
            if found := fuzz.failure(seed, mismatch=mismatch):
                failed += 1
                print(found, flush=True)
    print(f"{options.count - failed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
