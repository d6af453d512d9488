"""Universal functions: an instruction, a formula, or for any other, a call to the ufunc itself."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stridewise.capture.arrays.library import callbacks, complex_numbers, elements
from stridewise.capture.arrays.library.elements import as_array, cast, instruction, select
from stridewise.capture.arrays.library.table import Entry, like, modelled
from stridewise.capture.arrays.tracing.context import Unsupported
from stridewise.capture.arrays.tracing.scalars import types_of
from stridewise.capture.arrays.tracing.values import Array
from stridewise.ir.ops import INSTRUCTIONS

Formula = Callable[..., Any]  # Its operands have the dtypes of the ufunc's loop.
METHODS: dict[str, Callable[..., Any]] = {}  # Of ufuncs. Their families add them.

# The instructions whose names are not their ufuncs'.
RENAMED = {
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "negative": "neg", "rint": "round"},
    **{"absolute": "abs", "fabs": "abs", "power": "pow", "float_power": "pow"},
    **{"equal": "eq", "not_equal": "ne", "less": "lt", "less_equal": "le"},
    **{"greater": "gt", "greater_equal": "ge", "invert": "bitwise_not", "gammaln": "lgamma"},
    **{"left_shift": "bitwise_left_shift", "right_shift": "bitwise_right_shift"},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
}


def _where(condition: Array, a: Any, b: Any, model: Array) -> Array:
    return select(condition, as_array(a, model.dtype), as_array(b, model.dtype))


def _divided(op: str, a: Array, b: Array) -> Array:
    """NumPy's integers give 0 for a divisor of 0."""
    result = instruction(op, a, b)
    return result if a.dtype.kind == "f" or elements.number_in(b) else _where(b == 0, 0, result, a)


def _power(a: Array, b: Array) -> Any:
    p = elements.number_in(b)
    if a.dtype.kind != "f":
        elements.check(b >= 0)
    elif p is not None and not b.shape and p * 2 in range(-8, 9):
        # A few products and a root cost a tenth of `pow`, and are as accurate.
        factors = [a] * int(abs(p)) + ([np.sqrt(a)] if p % 1 else [])
        result = functools.reduce(np.multiply, factors or [np.ones_like(a)])
        result = _where(a == -math.inf, math.inf, abs(result), a) if p % 1 and p != 0.5 else result
        return 1 / result if p < 0 else result
    return instruction("pow", a, b)


def _sign(x: Array) -> Array:
    signs = cast(x > 0, x.dtype) - cast(x < 0, x.dtype)
    return select(x != x, x, signs)


def _log_add(exp: Any, scale: float, a: Array, b: Array) -> Any:
    gap = _where(a == b, 0, -abs(a - b), a)  # Two equal infinities have none.
    return np.maximum(a, b) + np.log1p(exp(gap)) * scale


def _expit(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _times_log(log: Any, x: Array, y: Array) -> Array:
    return _where((x == 0) & (y == y), 0, x * log(y), x)


FORMULAS: dict[str, Formula] = {
    **{op: functools.partial(_divided, op) for op in ("floor_divide", "remainder", "fmod")},
    **dict.fromkeys(("positive", "conjugate"), lambda x: x),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
    **dict.fromkeys(("power", "float_power"), _power),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x if x.dtype.kind == "f" else None,
    "sign": _sign,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(cast(x, np.result_type(x.dtype, np.float32))) == math.inf,
    "isfinite": lambda x: abs(cast(x, np.result_type(x.dtype, np.float32))) < math.inf,
    "logical_not": lambda x: ~cast(x, bool),
    "logical_and": lambda a, b: cast(a, bool) & cast(b, bool),
    "logical_or": lambda a, b: cast(a, bool) | cast(b, bool),
    "logical_xor": lambda a, b: cast(a, bool) ^ cast(b, bool),
    "fmax": lambda a, b: select((a >= b) | (b != b), a, b),
    "fmin": lambda a, b: select((a <= b) | (b != b), a, b),
    "heaviside": lambda x, at_zero: _where(x == 0, at_zero, np.maximum(_sign(x), 0), x),
    "logaddexp": functools.partial(_log_add, np.exp, 1.0),
    "logaddexp2": functools.partial(_log_add, np.exp2, 1 / math.log(2)),
}
SPECIAL_FORMULAS: dict[str, Formula] = {  # Those of scipy.special.
    "expit": _expit,
    "logit": lambda x: _where(
        abs(x - 0.5) < 0.2, 2 * np.arctanh(2 * x - 1), np.log(x / (1 - x)), x
    ),
    "log_expit": lambda x: np.minimum(x, 0) - np.log1p(np.exp(-abs(x))),
    "ndtr": lambda x: 0.5 * instruction("erfc", x * -math.sqrt(0.5)),
    "xlogy": functools.partial(_times_log, np.log),
    "xlog1py": functools.partial(_times_log, np.log1p),
    "entr": lambda x: _where(x < 0, -math.inf, -_times_log(np.log, x, x), x),
}
FORMULAS |= SPECIAL_FORMULAS
_SPECIAL = ("erf", "erfc", "gammaln", "expm1", "log1p", "exp2", *SPECIAL_FORMULAS)


def _is_special(ufunc: Any) -> bool:
    return getattr(sys.modules.get("scipy.special"), ufunc.__name__, None) is ufunc


def _name_of(ufunc: np.ufunc) -> str | None:
    """None for one that is known only to be pure, such as most of SciPy's."""
    name = ufunc.__name__
    return name if getattr(np, name, None) is ufunc or name in _SPECIAL else None


def entry_for(function: Any) -> Entry | None:
    if not isinstance(function, np.ufunc) or function.signature:
        return callbacks.entry_for(function)
    if getattr(np, function.__name__, None) is not function and not _is_special(function):
        return None  # It may run anything.
    return Entry(function, functools.partial(apply, function), is_pure=True)


def apply(ufunc: np.ufunc, *args: Any, out: Any = None, where: Any = True, **options: Any) -> Any:
    operands = args[: ufunc.nin]
    out, *more = args[ufunc.nin :] or (out if type(out) is tuple else (out,))
    if ufunc.nout != 1 or more or (where is not True and out is None) or "signature" in options:
        raise Unsupported(f"`{ufunc.__name__}` has several results, or leaves some undefined")
    model = modelled(ufunc, *operands, out=out, where=where, **options)
    result = evaluate(ufunc, operands, options.get("dtype"))
    if out is None:
        return like(model, result)
    if result.dtype.kind == "c" != out.dtype.kind or result.ndim > out.ndim:
        raise Unsupported("`out` cannot hold the result")
    result = cast(result, out.dtype)
    elements.assign(out, result if where is True else select(as_array(where), result, out))
    return out


def evaluate(ufunc: np.ufunc, operands: Sequence[Any], dtype: Any = None) -> Array:
    """The values, in the dtype of the loop that NumPy chooses. It may be one of the operands."""
    weak = [(types_of(x) or (None,))[0] for x in operands]
    operands = [
        x if kind in (int, float, complex) else as_array(x) for x, kind in zip(operands, weak)
    ]
    types = [x.dtype if isinstance(x, Array) else kind for x, kind in zip(operands, weak)]
    signature = (*[None] * ufunc.nin, dtype if dtype is None else np.dtype(dtype))
    *inputs, output = ufunc.resolve_dtypes((*types, None), signature=signature, casting="unsafe")
    arrays = [as_array(each, kind) for each, kind in zip(operands, inputs)]
    name = _name_of(ufunc)
    is_plain = name and len(set(inputs)) == 1 and not (name == "nextafter" and output == np.float16)
    wide = [cast(each, elements.computed_in(each.dtype)) for each in arrays]
    result = _generated(name or "", wide) if is_plain else None
    if result is None:
        shape = elements.common_shape(*[each.shape for each in arrays])
        (result,) = callbacks.call_back(ufunc, arrays, {}, [(shape, output, None)])
    return cast(result, output)


def _generated(name: str, arrays: list[Array]) -> Array | None:
    op = RENAMED.get(name, name)
    if arrays[0].dtype.kind == "c":
        return complex_numbers.evaluate(op, arrays)
    if name in FORMULAS:
        result: Array | None = FORMULAS[name](*arrays)
        return result
    takes = [each.numpy for each in INSTRUCTIONS[op].takes] if op in INSTRUCTIONS else []
    return instruction(op, *arrays) if arrays[0].dtype in takes else None


def _outer(ufunc: np.ufunc, a: Any, b: Any, **options: Any) -> Any:
    a, b = as_array(a), as_array(b)
    return apply(ufunc, elements.reshaped(a, (*a.shape, *[1] * b.ndim)), b, **options)


METHODS["outer"] = _outer
