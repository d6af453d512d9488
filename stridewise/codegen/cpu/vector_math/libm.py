"""Calls to the C library, for what is too rare to deserve vector code.

Python itself is linked with that library, so its symbols are always in the process.
"""

from __future__ import annotations

from stridewise.codegen.cpu.llvm import F32, F64, I32, Value


def each_lane(name: str, *operands: Value) -> Value:
    """Apply a function of the C library in a loop over the lanes."""
    function, type = operands[0].function, operands[0].type
    if type.lanes == 1:
        return _call(name, *operands)
    scalar = type.times(1)
    arrays = [function.stack(type) for _ in operands]
    for array, operand in zip(arrays, operands):
        array.store(operand)
    with function.loop(0, type.lanes) as lane:
        places = [array.offset(lane, scalar) for array in arrays]
        places[0].store(_call(name, *(place.load(scalar) for place in places)))
    return arrays[0].load(type)


def _call(name: str, *scalars: Value) -> Value:
    function = scalars[0].function
    if scalars[0].type == F32:
        if name == "nextafter":
            return function.call(F32, "nextafterf", *scalars)
        # The accuracy of the single-precision functions varies from one C library to the next.
        return _call(name, *(each.cast("fpext", F64) for each in scalars)).cast("fptrunc", F32)
    # Where there are two, the plain one writes the sign to a global variable.
    if name == "lgamma" and function.module.target.calls.has_lgamma_r:
        return function.call(F64, "lgamma_r", *scalars, function.stack(I32))
    return function.call(F64, name, *scalars)
