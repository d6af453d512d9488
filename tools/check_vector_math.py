"""Check the CPU's vector functions on all 2**32 floats, against the C library's doubles.

python tools/check_vector_math.py [--portable] [--every N] [exp log ...]
"""

import argparse
import ctypes
import dataclasses
import math
import sys

import numpy as np

from stridewise.codegen.cpu import jit
from stridewise.codegen.cpu.llvm import F32, F64, I32, I64, POINTER, VOID, Module, Variable
from stridewise.codegen.cpu.target import host
from stridewise.codegen.cpu.vector_math import FUNCTIONS, libm
from stridewise.codegen.cpu.vector_math.floats import at_least, at_most, bits_of, from_bits

NAMES = [
    *("exp", "log", "tanh", "erf", "sin", "cos", "exp2", "expm1", "log2", "log1p", "log10"),
    *("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"),
]
LANES, LIMIT = 16, 4
LARGEST = float(np.finfo(np.float32).max)


def ulps(actual, exact):
    """The error in units of a float's last place; infinite for a wrong sign or special value."""
    is_special = exact.eq(0) | exact.intrinsic("fabs").eq(math.inf)
    is_wrong = ((bits_of(actual) ^ bits_of(exact)) < 0) | (is_special & actual.ne(exact))
    near, far = (at_most(at_least(each, -LARGEST), LARGEST) for each in (actual, exact))
    unit = at_least(from_bits(bits_of(far) & (0x7FF << 52)), 2.0**-126) * 2.0**-23
    error = (is_wrong | actual.ne(actual)).select(math.inf, (near - far).intrinsic("fabs") / unit)
    return exact.ne(exact).select(actual.ne(actual).select(error.like(0), math.inf), error)


def worst_error(name, target, every):
    """The largest error, and an input that has it."""
    module = Module(target)
    function = module.define("check", VOID, errors=POINTER, inputs=POINTER)
    worst = Variable(function.constant(F64.times(LANES), 0))
    culprit = Variable(function.constant(F32.times(LANES), 0))
    with function.loop(0, function.constant(I64, 2**32), LANES * every) as first:
        x = from_bits(first.cast("trunc", I32) + function.vector(I32, range(LANES)))
        exact = libm.each_lane(name, x.cast("fpext", F64))
        error = ulps(FUNCTIONS[name](x).cast("fpext", F64), exact)
        is_worse = error > worst.get()
        worst.set(is_worse.select(error, worst.get()))
        culprit.set(is_worse.select(x, culprit.get()))
    for pointer, variable in zip(function.parameters, (worst, culprit)):
        pointer.store(variable.get())

    library = jit.Library(jit.object_code(str(module), target), ["check"])
    check = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(library.address("check"))
    errors, inputs = np.empty(LANES, np.float64), np.empty(LANES, np.float32)
    check(errors.ctypes.data, inputs.ctypes.data)
    return errors.max(), inputs[errors.argmax()]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--portable", action="store_true", help="leave out the AVX-512 paths")
    parser.add_argument("--every", type=int, default=1, help="check one vector in so many")
    options = parser.parse_args()
    target = dataclasses.replace(host(), vector_bits=256) if options.portable else host()
    passed = True
    for name in options.names:
        error, x = worst_error(name, target, options.every)
        print(f"{name:6} {error:.2f} ulp at {x!s}", flush=True)
        passed &= error <= LIMIT
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
