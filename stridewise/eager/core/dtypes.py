"""Element types, and the rules that decide the type of a mixed operation."""

from __future__ import annotations

import enum
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from stridewise.eager.capturing.trust import trusted
from stridewise.eager.core import branding

__all__ = [
    "bfloat16", "can_cast", "complex64", "complex128", "finfo", "float16", "float32", "float64",
    "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu",
    "get_default_dtype", "iinfo", "int8", "int16", "int32", "int64", "promote_types", "qint8",
    "qint32", "quint8", "set_default_dtype", "uint8", "uint16", "uint32", "uint64",
]  # fmt: skip

Number = bool | int | float | complex


class Kind(enum.IntEnum):
    """The categories of dtypes, in the order in which they outrank each other."""

    BOOL = 0
    INTEGER = 1
    FLOAT = 2
    COMPLEX = 3


@trusted
class DType:
    """An element type. There is one instance of each, so they compare by identity."""

    def __init__(self, name: str, kind: Kind, itemsize: int) -> None:
        self.name = name
        self.kind = kind
        self.itemsize = itemsize
        self.is_floating_point = kind is Kind.FLOAT
        self.is_complex = kind is Kind.COMPLEX
        self.is_signed = not name.startswith(("bool", "uint", "quint", "float8_e8m0"))

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        refuse_quantized(self)
        return numpy_named(self.name)

    def __repr__(self) -> str:
        return f"{branding.package}.{self.name}"

    def __str__(self) -> str:
        """Quantized ones have PyTorch's spelling, so that a setting saved as text fits both."""
        return f"torch.{self.name}" if self in QUANTIZED else repr(self)

    def to_real(self) -> DType:
        return float32 if self is complex64 else float64 if self is complex128 else self

    def to_complex(self) -> DType:
        return complex128 if self in (float64, complex128) else complex64


bool_ = DType("bool", Kind.BOOL, 1)
uint8 = DType("uint8", Kind.INTEGER, 1)
uint16 = DType("uint16", Kind.INTEGER, 2)
uint32 = DType("uint32", Kind.INTEGER, 4)
uint64 = DType("uint64", Kind.INTEGER, 8)
int8 = DType("int8", Kind.INTEGER, 1)
int16 = DType("int16", Kind.INTEGER, 2)
int32 = DType("int32", Kind.INTEGER, 4)
int64 = DType("int64", Kind.INTEGER, 8)
float8_e4m3fn = DType("float8_e4m3fn", Kind.FLOAT, 1)
float8_e4m3fnuz = DType("float8_e4m3fnuz", Kind.FLOAT, 1)
float8_e5m2 = DType("float8_e5m2", Kind.FLOAT, 1)
float8_e5m2fnuz = DType("float8_e5m2fnuz", Kind.FLOAT, 1)
float8_e8m0fnu = DType("float8_e8m0fnu", Kind.FLOAT, 1)
float16 = DType("float16", Kind.FLOAT, 2)
bfloat16 = DType("bfloat16", Kind.FLOAT, 2)
float32 = DType("float32", Kind.FLOAT, 4)
float64 = DType("float64", Kind.FLOAT, 8)
complex64 = DType("complex64", Kind.COMPLEX, 8)
complex128 = DType("complex128", Kind.COMPLEX, 16)
qint8 = DType("qint8", Kind.INTEGER, 1)
quint8 = DType("quint8", Kind.INTEGER, 1)
qint32 = DType("qint32", Kind.INTEGER, 4)

INTEGERS = (uint8, int8, int16, int32, int64)
HALVES = (float16, bfloat16)
WIDE_UNSIGNED = (uint16, uint32, uint64)
FLOAT8 = (float8_e4m3fn, float8_e4m3fnuz, float8_e5m2, float8_e5m2fnuz, float8_e8m0fnu)
NARROW_FLOATS = frozenset({*HALVES, *FLOAT8})  # They are computed in float32.
LIMITED = (*WIDE_UNSIGNED, *FLOAT8)  # They are for storing data, and mix with few others.
ALL = (bool_, *INTEGERS, *HALVES, float32, float64, complex64, complex128, *LIMITED)
# No storage has these, so they are not in `ALL`. Each is kept as the integers beside it.
QUANTIZED = {qint8: int8, quint8: uint8, qint32: int32}
NUMBER_KINDS: dict[type, Kind] = {
    bool: Kind.BOOL,
    int: Kind.INTEGER,
    float: Kind.FLOAT,
    complex: Kind.COMPLEX,
}


class FloatFormat(NamedTuple):
    fraction_bits: int
    least_exponent: int  # Of a normal number.
    largest: float


FLOAT_FORMATS = {
    float8_e4m3fn: FloatFormat(3, -6, 448.0),
    float8_e4m3fnuz: FloatFormat(3, -7, 240.0),
    float8_e5m2: FloatFormat(2, -14, 57344.0),
    float8_e5m2fnuz: FloatFormat(2, -15, 57344.0),
    float8_e8m0fnu: FloatFormat(0, -127, 2.0**127),
    float16: FloatFormat(10, -14, 65504.0),
    bfloat16: FloatFormat(7, -126, (2 - 2.0**-7) * 2.0**127),
    float32: FloatFormat(23, -126, (2 - 2.0**-23) * 2.0**127),
    float64: FloatFormat(52, -1022, (2 - 2.0**-52) * 2.0**1023),
}
# What NumPy has only from `ml_dtypes`.
EXTENSIONS = {dtype.name: dtype for dtype in (bfloat16, *FLOAT8)}

_BY_NAME = {dtype.name: dtype for dtype in ALL}
_BY_NUMPY = {np.dtype(dtype.name): dtype for dtype in ALL if dtype.name not in EXTENSIONS}
_default = float32


def named(name: str) -> DType:
    return _BY_NAME.get(name) or {dtype.name: dtype for dtype in QUANTIZED}[name]


def refuse_quantized(dtype: DType) -> None:
    if dtype in QUANTIZED:
        raise NotImplementedError(
            f"a tensor of {dtype.name} needs a scale and a zero point; make it with "
            "quantize_per_tensor or quantize_per_channel"
        )


def numpy_named(name: str) -> np.dtype[Any]:
    if name not in EXTENSIONS:
        return np.dtype(name)
    import ml_dtypes  # It can take longer to load than the rest of the package together.

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def counterpart(dtype: np.dtype[Any]) -> DType | None:
    """The dtype that stands for one of NumPy's, if any does."""
    found = _BY_NUMPY.get(dtype)
    return found or (EXTENSIONS.get(dtype.name) if dtype.isnative else None)


def from_numpy(dtype: np.dtype[Any]) -> DType:
    if (found := counterpart(dtype)) is None:
        raise TypeError(f"can't convert NumPy dtype {dtype}; supported are {', '.join(_BY_NAME)}")
    return found


@trusted
def resolve(dtype: object, default: DType) -> DType:
    """Interpret a `dtype=` argument, which may also be None or a Python number type."""
    if dtype is None:
        return default
    if isinstance(dtype, DType):
        return dtype
    if isinstance(dtype, type) and dtype in NUMBER_KINDS:
        return (bool_, int64, float64, complex128)[NUMBER_KINDS[dtype]]
    raise TypeError(f"argument 'dtype' must be a stridewise dtype, not {dtype!r}")


@trusted
def get_default_dtype() -> DType:
    """The dtype that Python floats become."""
    return _default


def set_default_dtype(d: DType) -> None:
    """Choose the dtype that Python floats become."""
    global _default
    if not (isinstance(d, DType) and d.is_floating_point) or d in FLOAT8:
        raise TypeError(
            "only floating-point types of 16 bits or more are supported as the default type"
        )
    _default = d


def default_of(kind: Kind) -> DType:
    """The dtype of a Python number of this kind."""
    return (bool_, int64, _default, _default.to_complex())[kind]


def computed_in(dtype: DType) -> DType:
    """The dtype that arithmetic runs in: narrow floats are widened, and rounded at the end."""
    return float32 if dtype in NARROW_FLOATS else dtype


@trusted
def promote_types(type1: DType, type2: DType) -> DType:
    """The smallest dtype that holds both, where any float holds any integer."""
    low, high = sorted((type1, type2), key=lambda dtype: (dtype.kind, dtype.itemsize))
    may_mix = low in WIDE_UNSIGNED and high.is_floating_point and high not in FLOAT8
    if (low in QUANTIZED or high in QUANTIZED) and low is not high:
        raise RuntimeError(f"Promotion of {type1.name} and {type2.name} is not supported")
    if (low in LIMITED or high in LIMITED) and not (low is high or may_mix):
        raise RuntimeError(
            f"Promotion of {type1.name} and {type2.name} is not supported; convert one of them "
            "with .to(dtype)"
        )
    if high.is_complex and low is float64:
        return complex128
    if low is high or low.kind is not high.kind:
        return high
    if low.itemsize == high.itemsize:  # uint8 with int8, or float16 with bfloat16.
        return float32 if low.is_floating_point else int16
    return high


@trusted
def can_cast(from_: DType, to: DType) -> bool:
    """Whether a result of one dtype may be written into a tensor of another."""
    return from_.kind <= to.kind


def cast_number(value: Number, dtype: DType) -> Any:
    """A Python number as a NumPy scalar. Integers wrap, as they do in a cast of a tensor."""
    if dtype.kind is Kind.INTEGER:
        if dtype is uint64 and 2**63 <= value.real < 2**64:
            return np.uint64(int(value.real))
        return np.int64(int(value.real)).astype(dtype.numpy)
    if dtype.itemsize == 1 and dtype.is_floating_point:
        return _to_float8(np.float32(value.real), dtype)[()]
    return dtype.numpy.type(value.real if dtype.is_floating_point else value)


def castable(array: Any, dtype: DType) -> Any:
    """An array that NumPy's own cast to the dtype turns into what PyTorch makes of `array`."""
    if array.dtype == dtype.numpy or dtype.is_complex or dtype is bool_:
        return array
    array = array.real
    if dtype in FLOAT8:
        return _to_float8(array, dtype)
    if dtype is uint32 and array.dtype.kind not in "biu":
        return array.astype(np.int64)  # NumPy's vectors and scalars wrap negatives differently.
    return array


def _to_float8(array: Any, dtype: DType) -> Any:
    """Rounded to nearest from float32. Only `float8_e4m3fn` saturates."""
    wide = np.asarray(array, np.float32)
    if dtype is float8_e8m0fnu:  # It is float32's exponent, and has no sign.
        bits = wide.view(np.uint32) & 0x7FFFFFFF
        exponent = (bits + 0x3FFFFF + (bits >= 0x800000)) >> 23
        return np.asarray(np.minimum(exponent, 0xFF), np.uint8).view(dtype.numpy)
    if dtype is float8_e4m3fn:
        wide = np.asarray(wide.clip(-_LARGEST[dtype], _LARGEST[dtype]))
    narrow = wide.astype(dtype.numpy)
    if dtype is float8_e5m2:  # Of its three NaNs, PyTorch writes the last.
        narrow.view(np.uint8)[np.isnan(wide)] |= 0x7F
    return narrow


def extremes(dtype: DType) -> tuple[float, float]:
    """The least and the greatest value of a real dtype: the identities of maximum and minimum."""
    if dtype.kind is Kind.INTEGER:
        limits = iinfo(dtype)
        return limits.min, limits.max
    return (False, True) if dtype is bool_ else (-math.inf, math.inf)


def check_fits(value: Number, dtype: DType) -> None:
    """Refuse a number that is to be stored in a dtype too narrow for it."""
    if dtype.kind is Kind.INTEGER:
        refuse_quantized(dtype)
        limits = _INTEGER_LIMITS[dtype]
        # A negative number wraps into an unsigned type.
        fits = (limits.min or -limits.max) <= value.real <= limits.max
    elif dtype.is_floating_point:
        fits = not _LARGEST[dtype] < abs(value.real) < float("inf")
    else:
        return
    if not fits or value.imag:
        raise RuntimeError(f"value {value} cannot be converted to {dtype.name} without overflow")


class finfo:
    """The limits of a floating-point dtype."""

    def __init__(self, type: DType | None = None) -> None:
        dtype = resolve(type, _default).to_real()
        if not dtype.is_floating_point:
            raise TypeError(f"finfo() requires a floating-point dtype; use iinfo for {dtype}")
        fraction_bits, least_exponent, self.max = FLOAT_FORMATS[dtype]
        self.dtype = dtype.name
        self.bits = 8 * dtype.itemsize
        self.eps = 2.0**-fraction_bits
        self.tiny = self.smallest_normal = 2.0**least_exponent
        self.min = -self.max if dtype.is_signed else self.tiny
        self.resolution = 10.0 ** math.ceil(math.log10(self.eps))

    def __repr__(self) -> str:
        return f"finfo(min={self.min:g}, max={self.max:g}, eps={self.eps:g}, dtype={self.dtype})"


class iinfo:
    """The limits of an integer dtype."""

    def __init__(self, type: DType) -> None:
        dtype = resolve(type, int64)
        if dtype.kind is not Kind.INTEGER:
            raise TypeError(f"iinfo() requires an integer dtype, not {dtype}")
        self.dtype, self.bits = dtype.name, 8 * dtype.itemsize
        self.min = -(1 << self.bits - 1) if dtype.is_signed else 0
        self.max = self.min + (1 << self.bits) - 1

    def __repr__(self) -> str:
        return f"iinfo(min={self.min}, max={self.max}, dtype={self.dtype})"


_LARGEST = {dtype: finfo(dtype).max for dtype in ALL if dtype.is_floating_point}
_INTEGER_LIMITS = {dtype: iinfo(dtype) for dtype in (*INTEGERS, *WIDE_UNSIGNED)}
