"""Conversions between float32 and the bytes of 8-bit floats, as `dtypes.castable` rounds."""

from __future__ import annotations

import math

from stridewise.codegen.cpu.llvm import F16, F32, I8, I16, I32, Value
from stridewise.eager.core import dtypes
from stridewise.eager.core.dtypes import FLOAT_FORMATS, DType

FRACTION_BITS, LEAST_EXPONENT, _ = FLOAT_FORMATS[dtypes.float32]
SIGN, MAGNITUDE = 0x80, 0x7F
# These have one zero, and their NaN is where the other would be.
UNSIGNED_ZERO = (dtypes.float8_e4m3fnuz, dtypes.float8_e5m2fnuz)
# What all larger magnitudes become in the others: the greatest number, or infinity.
CEILINGS = {dtypes.float8_e4m3fn: 0x7E, dtypes.float8_e5m2: 0x7C}


def decode(byte: Value, dtype: DType) -> Value:
    if dtype is dtypes.float8_e5m2:  # It is the upper half of a float16.
        return (byte.cast("zext", I16) << 8).cast("bitcast", F16).cast("fpext", F32)
    code = byte.cast("zext", I32)
    if dtype is dtypes.float8_e8m0fnu:
        bits = code.eq(0).select(1 << FRACTION_BITS - 1, code << FRACTION_BITS)
        return code.eq(0xFF).select(math.nan, bits.cast("bitcast", F32))
    fraction_bits, least_exponent, _ = FLOAT_FORMATS[dtype]
    magnitude = code & MAGNITUDE
    normal = (magnitude << FRACTION_BITS - fraction_bits) + _difference_of_biases(dtype)
    subnormal = magnitude.cast("sitofp", F32) * 2.0 ** (least_exponent - fraction_bits)
    bits = (magnitude < 1 << fraction_bits).select(subnormal.cast("bitcast", I32), normal)
    is_nan = code.eq(SIGN) if dtype in UNSIGNED_ZERO else magnitude.eq(MAGNITUDE)
    return is_nan.select(math.nan, (bits | (code & SIGN) << 24).cast("bitcast", F32))


def encode(value: Value, dtype: DType) -> Value:
    """Round to nearest, ties to even."""
    size = value.intrinsic("fabs")
    bits = size.cast("bitcast", I32)
    fraction_bits, least_exponent, _ = FLOAT_FORMATS[dtype]
    dropped = FRACTION_BITS - fraction_bits
    below_half = (1 << dropped - 1) - 1
    if dtype is dtypes.float8_e8m0fnu:  # The only bit that is kept is the implicit one.
        is_odd = (bits >= 1 << FRACTION_BITS).cast("zext", I32)
        return (bits + below_half + is_odd).binary("lshr", dropped).at_most(0xFF).cast("trunc", I8)
    normal = (bits - _difference_of_biases(dtype) + below_half + (bits >> dropped & 1)) >> dropped
    steps = (size * 2.0 ** (fraction_bits - least_exponent)).intrinsic("roundeven")
    magnitude = (size < 2.0**least_exponent).select(steps.cast("fptosi", I32), normal)
    sign = value.cast("bitcast", I32) >> 24 & SIGN
    if dtype in UNSIGNED_ZERO:
        signed = magnitude.eq(0).select(0, magnitude | sign)
        code = (magnitude > MAGNITUDE).select(SIGN, signed)
    else:
        code = value.ne(value).select(MAGNITUDE, magnitude.at_most(CEILINGS[dtype])) | sign
    return code.cast("trunc", I8)


def _difference_of_biases(dtype: DType) -> int:
    """In the place of float32's exponent."""
    return FLOAT_FORMATS[dtype].least_exponent - LEAST_EXPONENT << FRACTION_BITS
