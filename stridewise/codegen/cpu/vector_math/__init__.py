"""Elementary functions as inline vector code, since LLVM would call the C library for each lane.

Every function is within 4 ulp over the whole range, and treats NaN, infinities, signed zeros and
subnormals as C does. On one target, a lane's result depends neither on its neighbours nor on
how many there are.
"""

import functools
from collections.abc import Callable

from stridewise.codegen.cpu.llvm import Value
from stridewise.codegen.cpu.vector_math import avx512, libm
from stridewise.codegen.cpu.vector_math.exponentials import erf, exp, exp2, expm1, tanh
from stridewise.codegen.cpu.vector_math.logarithms import log, log1p, log2
from stridewise.codegen.cpu.vector_math.powers import power
from stridewise.codegen.cpu.vector_math.trigonometry import cos, sin

_FROM_LIBM = (
    *("tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh"),
    *("log10", "erfc", "lgamma", "hypot", "nextafter", "fmod"),
)

# Keyed by the name of the primitive. Operands are all float or all double, with equal lanes.
FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: functools.partial(libm.each_lane, name) for name in _FROM_LIBM},
    **{
        function.__name__: functools.partial(avx512.in_whole_registers, function)
        for function in (exp, exp2, expm1, tanh, erf, log, log2, log1p, sin, cos)
    },
    "pow": power,
}
