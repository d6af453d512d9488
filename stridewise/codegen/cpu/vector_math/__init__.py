"""Elementary functions as inline vector code, since LLVM would call the C library for each lane.

Every function is within 4 ulp over the whole range, and treats NaN, infinities, signed zeros and
subnormals as C does. On one target, a lane's result depends neither on its neighbours nor on
how many there are.
"""

import functools
from collections.abc import Callable

from stridewise.codegen.cpu.llvm import Value
from stridewise.codegen.cpu.vector_math import avx512, libm
from stridewise.codegen.cpu.vector_math.arcs import acos, asin, atan, atan2, hypot
from stridewise.codegen.cpu.vector_math.exponentials import erf, exp, exp2, expm1, tanh
from stridewise.codegen.cpu.vector_math.hyperbolic import acosh, asinh, atanh, cosh, sinh
from stridewise.codegen.cpu.vector_math.logarithms import log, log1p, log2, log10
from stridewise.codegen.cpu.vector_math.powers import power
from stridewise.codegen.cpu.vector_math.trigonometry import cos, sin, tan

_FROM_LIBM = ("erfc", "lgamma", "nextafter", "fmod")
_FOR_FLOATS_ONLY = (tan, asin, acos)
_FOR_BOTH_PRECISIONS = (
    *(exp, exp2, expm1, erf, log, log2, log10, log1p, sin, cos),
    *(sinh, cosh, tanh, asinh, acosh, atanh),
)


def _unless_double(function: Callable[..., Value], *operands: Value) -> Value:
    if operands[0].type.bits == 64:
        return libm.each_lane(function.__name__, *operands)
    return function(*operands)


# Keyed by the name of the primitive. Operands are all float or all double, with equal lanes.
FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: functools.partial(libm.each_lane, name) for name in _FROM_LIBM},
    **{
        function.__name__: functools.partial(_unless_double, function)
        for function in _FOR_FLOATS_ONLY
    },
    **{
        function.__name__: functools.partial(avx512.in_whole_registers, function)
        for function in _FOR_BOTH_PRECISIONS
    },
    **{function.__name__: function for function in (atan, atan2, hypot)},
    "pow": power,
}
