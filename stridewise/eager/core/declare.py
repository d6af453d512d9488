"""One declaration gives an operator all its forms.

    @operator(inplace=True, symbol="add")
    def add(input: Tensor, other: Operand, *, alpha: Number = 1) -> Tensor: ...

makes `add(a, b)`, `add(a, b, out=c)`, `a.add(b)`, `a.add_(b)`, `a + b`, `2 + a` and `a += b`.
`tools/generate_stubs.py` writes the same forms into stubs, for editors and type checkers.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from stridewise.eager.autograd.formulas import saves_first_operand
from stridewise.eager.autograd.history import (
    inherit_producer,
    is_tracked,
    producer,
    refuse_write_to_variable,
    renew_view,
)
from stridewise.eager.autograd.modes import is_grad_enabled
from stridewise.eager.capturing.effects import Varying
from stridewise.eager.capturing.trust import trusted
from stridewise.eager.core import autocast, dtypes, overrides
from stridewise.eager.core._methods import TensorMethods
from stridewise.eager.core.arguments import NUMPY_SPELLINGS, standardised
from stridewise.eager.core.elementwise import Elementwise
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.core.state import local
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.core.writes import (
    refuse_partial_overlap,
    shape_mismatch,
    update_directly,
    write,
)
from stridewise.eager.generated import composites

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)

SPECIAL_KEYWORDS = frozenset({"out", *NUMPY_SPELLINGS})
# The operators whose in-place form is a function too, as in `stridewise.abs_(tensor)`.
IN_PLACE_FUNCTIONS = frozenset((
    "abs", "acos", "acosh", "addmv", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctanh",
    "asin", "asinh", "atan", "atanh", "ceil", "clamp", "clamp_max", "clamp_min", "clip",
    "conj_physical", "cos", "cosh", "deg2rad", "erf", "erfc", "exp", "exp2", "expm1", "fix",
    "floor", "frac", "gcd", "i0", "lcm", "ldexp", "log", "log10", "log1p", "log2", "logit",
    "nan_to_num", "neg", "negative", "rad2deg", "reciprocal", "round", "rsqrt", "sigmoid", "sin",
    "sinc", "sinh", "sqrt", "square", "tan", "tanh", "trunc", "xlogy",
))  # fmt: skip


@dataclasses.dataclass
class Declaration:
    """An operator, and which forms it has."""

    name: str
    body: Function
    function: bool = True  # `stridewise.name(...)`
    method: bool = True  # `tensor.name(...)`
    inplace: bool = False  # `tensor.name_(...)`
    out: bool = True  # `name(..., out=tensor)`
    symbol: str | None = None  # `__symbol__`, with its reflected and in-place forms.
    aliases: Sequence[str] = ()
    verbatim: bool = False  # The body takes its arguments as they come, and has no overrides.
    # The primitive that the body comes down to when given only that primitive's operands.
    primitive: Primitive | None = None
    # From any arguments to the body's last primitive and its other operands, to work in place.
    last_step: Function | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)

    @property
    def in_place_functions(self) -> list[str]:
        return [f"{name}_" for name in self.names if self.inplace and name in IN_PLACE_FUNCTIONS]


DECLARATIONS: list[Declaration] = []
FUNCTIONS: dict[str, Function] = {}  # What the package exports.
PROPERTIES: dict[str, property] = {}


def operator(*, name: str | None = None, **forms: Any) -> Callable[[F], F]:
    """Declare an operator. `forms` are the fields of `Declaration`."""

    def register(body: F) -> F:
        return cast(F, declare(Declaration(name or body.__name__, body, **forms)))

    return register


def function(body: F) -> F:
    """Declare an operator that is not a method."""
    return cast(F, declare(Declaration(body.__name__, body, method=False)))


def method(body: F) -> F:
    """Declare an operator that is only a method."""
    return cast(F, declare(Declaration(body.__name__, body, function=False, out=False)))


def namespaced(body: F) -> F:
    """Declare an operator that a namespace such as `linalg` exports by importing it."""
    return cast(F, declare(Declaration(body.__name__, body, function=False, method=False)))


def attribute(
    getter: Callable[[Tensor], Any], setter: Function | None = None, deleter: Function | None = None
) -> None:
    """Declare a property of tensors."""
    PROPERTIES[getter.__name__] = trusted(property(getter, setter, deleter))
    setattr(TensorMethods, getter.__name__, PROPERTIES[getter.__name__])


def declare(declaration: Declaration) -> Function:
    """Install every form of an operator, and return its function form."""
    DECLARATIONS.append(declaration)
    plain = _entry_point(declaration.name, declaration.body, declaration.out)
    plain = declaration.body if declaration.verbatim else plain
    methods = dict.fromkeys(declaration.names if declaration.method else (), plain)
    if declaration.function:
        assert not FUNCTIONS.keys() & set(declaration.names), f"{declaration.name} exists"
        FUNCTIONS.update(dict.fromkeys(declaration.names, plain))
    if declaration.inplace:
        in_place = _entry_point(f"{declaration.name}_", _in_place_form(declaration), out=False)
        methods.update({f"{name}_": in_place for name in declaration.names})
        FUNCTIONS.update(dict.fromkeys(declaration.in_place_functions, in_place))
    if declaration.symbol:
        methods.update(_symbol_forms(declaration, plain, methods.get(f"{declaration.name}_")))
    for name, implementation in methods.items():
        assert name not in vars(TensorMethods) or name == "__eq__", f"Tensor.{name} exists"
        setattr(TensorMethods, name, trusted(implementation))
    return trusted(plain)


def _entry_point(name: str, body: Function, out: bool) -> Function:
    """Wrap a body in what every call needs: overrides, foreign arguments, `out=`, clear errors."""
    plain_types = overrides.PLAIN_TYPES
    autocasting = () if name in autocast.BY_PARTS else autocast.AUTOCASTING
    is_fusible = name in composites.OPERATORS

    @functools.wraps(body)
    def entry(*args: Any, **kwargs: Any) -> Any:
        if autocasting and local.state.autocast is not None:
            return autocast.call(name, entry, args, kwargs)
        try:
            for each in (*args, *kwargs.values()) if kwargs else args:
                kind = type(each)
                if kind not in plain_types and not (
                    kind in (tuple, list) and plain_types.issuperset(map(type, each))
                ):
                    break
            else:
                if is_fusible and composites.may_fuse(*args):
                    result = composites.run_fused(body, args, kwargs)
                    if result is not NotImplemented:
                        return result
                if not kwargs:
                    return body(*args)
                if SPECIAL_KEYWORDS.isdisjoint(kwargs):
                    return body(*args, **kwargs)
            if overriders := overrides.find_overriders(args, kwargs):
                return overrides.call_overriders(overriders, entry, args, kwargs)
            args, kwargs = standardised(name, args, kwargs)
            target = kwargs.pop("out", None) if out else None
            if target is None:
                return body(*args, **kwargs)
            return store(name, body(*args, **_options_for(target, body, kwargs)), target)
        except AttributeError:
            _refuse_non_tensors(name, body, args, kwargs)
            raise

    entry.__name__ = entry.__qualname__ = name
    return entry


def _refuse_non_tensors(name: str, body: Function, args: Any, kwargs: Any) -> None:
    signature = inspect.signature(body)
    for parameter, value in signature.bind(*args, **kwargs).arguments.items():
        expected = str(signature.parameters[parameter].annotation)
        wants_many = expected == "Sequence[Tensor]" and isinstance(value, (list, tuple))
        wants_many |= expected == "Tensor" and isinstance(value, tuple) and parameter != "input"
        for item in value if wants_many else [value]:
            if expected in ("Tensor", "Sequence[Tensor]") and not isinstance(item, Tensor):
                raise TypeError(
                    f"{name}(): argument '{parameter}' must be Tensor, not {type(item).__name__}"
                ) from None


def _options_for(target: Any, body: Function, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A factory, which is what takes `**options`, makes the dtype that `out=` has."""
    code = body.__code__
    is_factory = code.co_flags & inspect.CO_VARKEYWORDS and "options" in code.co_varnames
    if not (is_factory and isinstance(target, Tensor)):
        return kwargs
    if (dtype := dtypes.resolve(kwargs.get("dtype"), target.dtype)) is not target.dtype:
        raise RuntimeError(f"dtype {dtype.name} does not match that of out, {target.dtype.name}")
    return {**kwargs, "dtype": dtype, "device": kwargs.get("device") or target.device}


def store(name: str, result: Any, target: Any) -> Any:
    """The `out=` form."""
    if isinstance(result, tuple):
        stored = [store(name, each, into) for each, into in zip(result, target, strict=True)]
        return getattr(type(result), "_make", tuple)(stored)
    if not isinstance(target, Tensor):
        raise TypeError(f"{name}(): argument 'out' must be Tensor, not {type(target).__name__}")
    if is_tracked(result) or is_tracked(target):
        raise RuntimeError(
            f"{name}(): functions with out=... arguments don't support automatic "
            "differentiation, but one of the arguments requires grad"
        )
    _refuse_narrowing(result, target)
    if target.shape != result.shape:
        if target._spec.numel:
            message = f"{name}(): resized `out` from {list(target.shape)} to {list(result.shape)}"
            warnings.warn(message, stacklevel=3)
        target.resize_(result.shape)
    return write(target, result)


def _refuse_narrowing(result: Tensor, target: Tensor) -> None:
    if not dtypes.can_cast(result.dtype, target.dtype):
        raise RuntimeError(
            f"result type {result.dtype.name} can't be cast to the desired output type "
            f"{target.dtype.name}"
        )


def _in_place_form(declaration: Declaration) -> Function:
    body, primitive = declaration.body, declaration.primitive
    arity = len(primitive.operand_names) if primitive else None
    last_step = declaration.last_step

    @functools.wraps(body)
    def in_place(target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        for argument in args:
            refuse_partial_overlap(target, argument)
        operands = (target, *args)
        direct = primitive if not kwargs and len(operands) == arity else None
        if direct is not None and update_directly(direct, operands, {}):
            return target
        if any(map(is_tracked, (*operands, *kwargs.values()))):
            return _update_on_tape(body, direct, operands, kwargs)
        if direct is None and last_step is not None:
            step, *others = last_step(*operands, **kwargs)
            done = update_directly(step, (target, *others), {})
            return target if done else _overwrite(target, step(target, *others))
        return _overwrite(target, body(*operands, **kwargs))

    return in_place


def _update_on_tape(
    body: Function, direct: Primitive | None, operands: Sequence[Any], kwargs: dict[str, Any]
) -> Tensor:
    """An in-place operation that is differentiated. `direct` is all that its body calls."""
    target: Tensor = operands[0]
    if is_grad_enabled():  # Tangents are carried under `no_grad` too.
        refuse_write_to_variable(target)
    renew_view(target)  # The old values are the base's, whichever views led to them.
    if direct is None or local.state.level or saves_first_operand(direct, operands):
        # A derivative may need the values that are about to be overwritten.
        operands = (target.clone(), *operands[1:])
    result = body(*operands, **kwargs)
    _overwrite(target, result)
    if not any(result is operand for operand in (*operands[1:], *kwargs.values())):
        inherit_producer(target, result)
    if direct is not None and result.dtype is target.dtype and (edge := producer(result)):
        edge[0].follow_result(edge[1], target)
    return target


def _overwrite(target: Tensor, result: Tensor) -> Tensor:
    if result._spec.shape != target._spec.shape:
        raise shape_mismatch(target.shape, result.shape)
    _refuse_narrowing(result, target)
    return write(target, result)


def _symbol_forms(
    declaration: Declaration, plain: Function, in_place: Function | None
) -> dict[str, Function]:
    """`a + b`, `2 + a` and `a += b`; for an operator of one operand, `-a`."""
    symbol, primitive = declaration.symbol, declaration.primitive
    if declaration.body.__code__.co_argcount == 1:
        return {f"__{symbol}__": plain}
    direct = primitive.binary_function() if isinstance(primitive, Elementwise) else declaration.body
    direct = plain if declaration.name in autocast.IN_LOW_PRECISION else direct
    operand_types = (Tensor, *dtypes.NUMBER_KINDS, Varying)

    def forward(self: Tensor, other: Any) -> Any:
        if type(self) is Tensor and type(other) in operand_types:
            return direct(self, other)
        other = _as_operand(other)
        return NotImplemented if other is None else plain(self, other)

    def reflected(self: Tensor, other: Any) -> Any:
        other = _as_operand(other)
        return NotImplemented if other is None else plain(other, self)

    def augmented(self: Tensor, other: Any) -> Any:
        assert in_place is not None
        other = _as_operand(other)
        return NotImplemented if other is None else in_place(self, other)

    forms: dict[str, Function] = {f"__{symbol}__": forward}
    if symbol not in COMPARISON_SYMBOLS:
        forms[f"__r{symbol}__"] = reflected
        if in_place is not None:
            forms[f"__i{symbol}__"] = augmented
    return forms


COMPARISON_SYMBOLS = ("eq", "ne", "lt", "le", "gt", "ge")


def _as_operand(value: Any) -> Any:
    """What may stand beside a tensor in an expression, or None."""
    if isinstance(value, np.ndarray):
        return FUNCTIONS["tensor"](value)
    if isinstance(value, (Tensor, int, float, complex, np.generic, Varying)):
        return value
    return value if hasattr(type(value), "__torch_function__") else None
