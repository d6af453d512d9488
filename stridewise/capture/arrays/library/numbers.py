"""Python's operators, and its own numbers.

An int is computed in 64 bits. Where it would not fit, or Python would raise, the routine fails and
NumPy takes the call.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stridewise.capture.arrays.library import elements, ufuncs
from stridewise.capture.arrays.library.elements import as_array, check
from stridewise.capture.arrays.library.table import TABLE, Entry, like, modelled, translates
from stridewise.capture.arrays.tracing import integers, scalars
from stridewise.capture.arrays.tracing.context import (
    CHANGES_AN_OLDER_OBJECT,
    Unsupported,
    block,
    call,
    tracer,
)
from stridewise.capture.arrays.tracing.scalars import LARGEST, types_of
from stridewise.capture.arrays.tracing.values import (
    PYTHON_NUMBERS,
    Array,
    Either,
    Given,
    Integer,
    Selected,
    integer,
    is_constant,
    leaves,
)

EXACT_IN_FLOAT = 1 << 53
SMALL_STEP = 1 << 12  # No loop lives to count that far in such steps.
UFUNCS: dict[str, np.ufunc] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.true_divide},
    **{"floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{"lshift": np.left_shift, "rshift": np.right_shift},
    **{"lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
    **{"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert},
}
OPERATORS = {name: getattr(operator, f"__{name}__") for name in UFUNCS}
IN_PLACE = {getattr(operator, f"__i{x}__"): x for x in UFUNCS if hasattr(operator, f"__i{x}__")}


def is_python(value: Any) -> bool:
    types = types_of(value)
    return types is not None and len(types) == 1 and types[0] in PYTHON_NUMBERS


def stored(value: Any) -> Array:
    """A new scalar with a number's value, which is in its buffer after the next flush."""
    scalar = as_array(value)
    return elements.copy_of(scalar, scalar.dtype, is_scalar=True)


def is_of_sequences(operands: Sequence[Any]) -> bool:
    """Whether an operator is that of tuples or lists, and not one of NumPy's."""
    values = list(map(tracer().sources.resolve, operands))
    has_numpy = any(isinstance(each, (Array, Selected, np.generic)) for each in values)
    return not has_numpy and any(isinstance(each, (tuple, list)) for each in values)


def on_sequences(function: Any, operands: Sequence[Any]) -> Any:
    """Their items are not looked into, and so stay the objects that they are."""

    def known(value: Any) -> Any:
        is_sequence = isinstance(value, (tuple, list))
        return value if is_sequence else integers.constant(integers.index_of(value))

    return function(*[known(tracer().sources.resolve(each)) for each in operands])


def _operate(name: str, *operands: Any) -> Any:
    if is_of_sequences(operands):
        return on_sequences(OPERATORS[name], operands)
    if all(map(is_python, operands)):
        return _on_python_numbers(name, operands)
    model = modelled(OPERATORS[name], *operands)
    if not isinstance(model, (np.ndarray, np.generic)):  # As in `1j / np.float64(0)`.
        if type(model) is not complex:
            raise Unsupported("an operator is not NumPy's")
        return _on_python_numbers(name, [call(complex, each) for each in operands])
    return like(model, ufuncs.evaluate(UFUNCS[name], operands))


def _in_place(function: Any, target: Any, value: Any) -> Any:
    name, sources = IN_PLACE[function], tracer().sources
    resolved = sources.resolve(target)
    if isinstance(resolved, (list, dict, Given)):
        if name != "add" or not isinstance(target, list):
            raise Unsupported(CHANGES_AN_OLDER_OBJECT)
        if isinstance(sources.resolve(value), (Array, Selected)):  # Its operator goes first.
            return call(operator.add, target, value)
        tracer().path.replace(target, grown := [*target, *call(tuple, value)])
        return grown
    if isinstance(resolved, Array) and not resolved.is_scalar:
        call(_on_array, function, resolved, value)
        return target
    result = call(OPERATORS[name], resolved, value)
    if isinstance(resolved, Selected):
        if not np.can_cast(result.values.dtype, resolved.values.dtype, "same_kind"):
            raise Unsupported("NumPy raises TypeError")
        if result.values.shape != resolved.values.shape:
            raise Unsupported("NumPy raises ValueError")
        result = Selected(elements.cast(result.values, resolved.values.dtype), result.mask)
        tracer().path.replace(resolved, result)
    return result


def _on_array(function: Any, target: Array, value: Any) -> None:
    modelled(function, target, value)
    result = ufuncs.evaluate(UFUNCS[IN_PLACE[function]], [target, value])
    elements.assign(target, elements.cast(result, target.dtype))


translates(_on_array)(_on_array)
for _name, _function in (*OPERATORS.items(), ("abs", abs), ("pow", pow)):
    TABLE[id(_function)] = Entry(_function, functools.partial(_operate, _name), is_pure=True)
for _function in IN_PLACE:
    TABLE[id(_function)] = Entry(_function, functools.partial(_in_place, _function), is_lazy=True)


def _on_python_numbers(name: str, operands: Sequence[Any]) -> Any:
    if all(type(each) in (int, Integer) for each in operands):
        exact = _on_polynomials(name, *map(integers.index_of, operands))
        if exact is not None:
            return exact
    kind = type(modelled(OPERATORS[name], *operands))
    types = [(types_of(each) or ())[0] for each in operands]
    wide = np.result_type(*map(scalars.dtype_for, [*types, kind]))
    wide = np.dtype(np.int64) if wide.kind == "b" and name not in ("and", "or", "xor") else wide
    for each in operands:
        scalars.note_magnitude(each)
    _, *rest = arrays = [as_array(each, wide) for each in operands]
    if name in ("truediv", "floordiv", "mod") and not (is_constant(operands[1]) and operands[1]):
        check(rest[0] != 0)
    if wide.kind in "fc" and (kind is bool or float not in types):
        _check_conversions(operands, types)
    result = ufuncs.evaluate(UFUNCS[name], arrays)
    if name in ("lshift", "rshift"):
        check(rest[0] >= 0)
    if name == "pow" and kind is not int:
        check(np.isfinite(result))
    elif kind is int and name in ("add", "sub", "mul", "pow", "lshift"):
        _check_magnitude(name, operands, arrays)
    return like(kind(1), result)


def _check_conversions(operands: Sequence[Any], types: Sequence[type]) -> None:
    """Python compares an int with a float, and divides two ints, without rounding them first."""
    for each in [each for each, kind in zip(operands, types) if kind is int]:
        ends = integers.interval(integers.index_of(each)) if type(each) in (int, Integer) else None
        if ends is None or max(map(abs, ends)) >= EXACT_IN_FLOAT:
            check(abs(as_array(each, np.dtype(np.float64))) < float(EXACT_IN_FLOAT))


def _check_magnitude(name: str, operands: Sequence[Any], arrays: Sequence[Array]) -> None:
    is_counting = name in ("add", "sub") and any(
        type(x) is int and abs(x) <= SMALL_STEP for x in operands
    )
    if is_counting and not tracer().lessons.has_huge_integers:
        return
    a, b = (elements.cast(each, np.float64) for each in arrays)
    check(abs(a * np.exp2(b) if name == "lshift" else OPERATORS[name](a, b)) < float(LARGEST))


def _on_polynomials(name: str, a: Any, b: Any = None) -> Any:
    """None if the answer is no polynomial, or cannot be known now."""
    if name in ("neg", "pos"):
        name, b = "mul", -1 if name == "neg" else 1
    if name in ("add", "sub", "mul") or (name == "pow" and b in (0, 1, 2, 3)):
        result = math.prod([a] * b) if name == "pow" else OPERATORS[name](a, b)
        return integer(result) if max(map(abs, integers.interval(result))) < LARGEST else None
    if name in ("floordiv", "mod") and integers.proves(b - 1):
        return integer(integers.divided(a, b)[name == "mod"])
    if name == "abs" and (is_positive := integers.decide(a)) is not None:
        return integer(a if is_positive else -a)
    if name in ("lt", "le", "gt", "ge"):
        return integers.decide({"lt": b - a - 1, "le": b - a, "gt": a - b - 1, "ge": a - b}[name])
    if name in ("eq", "ne"):
        sides = [integers.decide(a - b), integers.decide(b - a)]
        if False in sides or all(sides):
            return all(sides) == (name == "eq")
    return None


@translates(bool, is_pure=True)
def truth(value: Any = False) -> Any:
    if isinstance(value, (tuple, list, dict)):
        return bool(value)
    if isinstance(value, Integer):
        return value != 0
    return like(True, _only_element(value))


@translates(operator.not_, is_pure=True)
def _not(value: Any) -> Any:
    holds = call(bool, value)
    return not holds if isinstance(holds, bool) else like(True, ~as_array(holds))


def _only_element(value: Any) -> Array:
    if isinstance(value, (tuple, list)) or (x := as_array(value)).numel != 1:
        raise Unsupported("one number is expected")
    return elements.reshaped(x, ())


def _real_number(value: Any) -> Array:
    if (x := as_array(value)).shape or x.dtype.kind == "c":
        raise Unsupported("a real number is expected")
    return x


@translates(float, is_pure=True)
def _float(value: Any) -> Any:
    return like(1.0, _real_number(value))


@translates(complex, is_pure=True)
def _complex(real: Any, imag: Any = None) -> Any:
    if imag is None:
        return like(1j, as_array(real))
    nodes = [
        elements.node_of(elements.cast(_real_number(each), np.float64)) for each in (real, imag)
    ]
    return like(1j, elements.from_parts(nodes))


def _whole(rounding: Any, value: Any) -> Any:
    if isinstance(value, Integer):
        return value
    x = _real_number(value)
    if x.dtype.kind == "f" or (x.dtype.itemsize == 8 and not is_python(value)):
        check(abs(elements.cast(x, np.float64)) < float(LARGEST))
    return like(1, rounding(x) if x.dtype.kind == "f" else x)


for _function, _rounding in (
    (int, np.trunc),
    (math.floor, np.floor),
    (math.ceil, np.ceil),
    (math.trunc, np.trunc),
):
    translates(_function, is_pure=True)(functools.partial(_whole, _rounding))


@translates(round, is_pure=True)
def _round(number: Any, ndigits: Any = None) -> Any:
    if ndigits is None:
        return _whole(np.rint, number)
    if not (isinstance(number, Array) and number.is_scalar):
        raise Unsupported("Python rounds its own numbers in decimal")
    return call(np.round, number, ndigits)


@translates("item", is_pure=True)
def _item(x: Array) -> Any:
    kind = type(x.dtype.type(0).item())
    return call(kind, like(x.dtype.type(0), _only_element(x)))


@translates(divmod, is_pure=True)
def _divmod(a: Any, b: Any) -> Any:
    return call(operator.floordiv, a, b), call(operator.mod, a, b)


def _of_math(function: Any, ufunc: Any, *operands: Any) -> Any:
    if function is math.log and len(operands) == 2:
        return call(operator.truediv, *[call(math.log, each) for each in operands])
    if function is math.hypot and len(operands) > 2:
        return call(math.hypot, call(math.hypot, *operands[:2]), *operands[2:])
    if len(operands) != getattr(ufunc, "nin", 1):  # One more would be taken for `out`.
        raise Unsupported(f"`math.{function.__name__}` has no translation for these arguments")
    result = ufunc(*[elements.cast(_real_number(each), np.float64) for each in operands])
    if function.__name__ not in _TOTAL.split():
        check(np.isfinite(result))
    return like(modelled(function, *[0.5 + (function is math.acosh)] * len(operands)), result)


_TOTAL = "fabs tanh atan atan2 asinh copysign isnan isinf isfinite erf erfc"  # These never raise.
_PARTIAL = "sqrt exp expm1 log log2 log10 log1p sin cos tan asin acos sinh cosh acosh atanh"
for _name in f"{_TOTAL} {_PARTIAL} hypot pow fmod".split():
    _ufunc = getattr(np, _name, None) or functools.partial(elements.instruction, _name)
    translates(_function := getattr(math, _name), is_pure=True)(
        functools.partial(_of_math, _function, _ufunc)
    )


def _extreme(beats: Callable[[Any, Any], Any], *operands: Any) -> Any:
    """As `max` and `min`: the first of equals wins, and keeps its type."""
    best, *others = operands
    for other in others:
        if all(type(each) in (int, Integer) for each in (best, other)):
            pick = integers.larger if beats is operator.gt else integers.smaller
            best = integer(
                pick(*sorted(map(integers.index_of, (best, other)), key=integers.is_settled))
            )
        else:
            best = choose(call(bool, call(beats, other, best)), other, best)
    return best


translates(max, is_pure=True)(functools.partial(_extreme, operator.gt))
translates(min, is_pure=True)(functools.partial(_extreme, operator.lt))


def choose(condition: Any, a: Any, b: Any) -> Any:
    """`a if condition else b`, of numbers."""
    if isinstance(condition, bool):
        return a if condition else b
    types = scalars.joined(types_of(a), types_of(b))
    if types is None or not all(scalars.fits(each, types) for each in (a, b)):
        raise Unsupported("a number may have too many types")

    def either(first: Array, second: Array) -> Array:
        is_same = elements.planes(first) == elements.planes(second)
        return first if is_same else elements.select(as_array(condition), first, second)

    scalar = either(*[elements.held_exactly(each, scalars.dtype_for(types[-1])) for each in (a, b)])
    flags = [as_array(elements.is_of_type(each, types[-1])) for each in (a, b)]
    return scalars.number_of(types, scalar, either(*flags))


def settle_types(args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """A number of two types that is in a container or a keyword is taken to have the second."""
    for value in leaves(kwargs):
        if isinstance(value, Either):
            check(value.is_second)
    for value in leaves([*args]):
        if isinstance(value, Either) and len({*map(scalars.dtype_for, value.types)}) > 1:
            check(value.is_second)


def for_each_type(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a function with a number that has one of two types."""
    at, value = next((at, each) for at, each in enumerate(args) if isinstance(each, Either))
    first, second = (scalars.typed(value.scalar, kind) for kind in value.types)

    def given(number: Any) -> Any:
        return call(function, *args[:at], number, *args[at + 1 :], **kwargs)

    if not kwargs and all(types_of(each) for each in args):
        return choose(value.is_second, given(second), given(first))
    dtypes = [each.dtype for each in args if isinstance(each, Array)]
    promoted = {np.result_type(*dtypes, kind(1)) for kind in value.types}
    is_arithmetic = isinstance(function, np.ufunc) or function in (*OPERATORS.values(), _on_array)
    if len(promoted) > 1 or not is_arithmetic:
        block().check(elements.node_of(value.is_second))  # It nearly always is, after a loop.
    return given(second)
