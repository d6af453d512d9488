"""Operators and backends of your own. Defined operators appear in `stridewise.ops`."""

from __future__ import annotations

import contextlib
import functools
import re
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import numpy as np

from stridewise.eager.core import devices
from stridewise.eager.custom import operators, schema as schemas
from stridewise.eager.custom.deferral import ValuesDecideShape
from stridewise.eager.custom.gradients import Derivative
from stridewise.eager.custom.kernels import replace_builtin
from stridewise.eager.custom.operators import OPERATORS, CustomOperator
from stridewise.eager.runtime import backends

__all__ = [
    "CustomOpDef", "Library", "custom_op", "define", "get_ctx", "impl", "register_autograd",
    "register_backend", "register_fake", "register_kernel", "register_vmap",
]  # fmt: skip

_Function = Callable[..., Any]
_Keys = str | Sequence[str] | None

_ALIAS_KEYS = {
    "": operators.COMPOSITE,
    "CompositeImplicitAutograd": operators.COMPOSITE,
    "CompositeExplicitAutograd": operators.ANY_DEVICE,
    "default": operators.ANY_DEVICE,
    "Autograd": operators.AUTOGRAD,
    "AutogradCPU": operators.AUTOGRAD,
}


class Library:
    """Definitions and kernels in one namespace. They last as long as this object does."""

    def __init__(self, ns: str, kind: str, dispatch_key: str = "") -> None:
        if kind not in ("DEF", "IMPL", "FRAGMENT"):
            raise ValueError(f"Unsupported kind {kind!r}: expected DEF, IMPL or FRAGMENT")
        self.ns, self.kind, self.dispatch_key = ns, kind, dispatch_key
        self._undo = contextlib.ExitStack()
        weakref.finalize(self, self._undo.close).atexit = False

    def __repr__(self) -> str:
        return f"Library(kind={self.kind}, ns={self.ns}, dispatch_key={self.dispatch_key})"

    def define(self, schema: str, alias_analysis: str = "", *, tags: Any = ()) -> str:
        """Define an operator by a schema such as "triple(Tensor x) -> Tensor"; give its name."""
        if self.kind == "IMPL":
            raise RuntimeError("a library of kind IMPL cannot define operators; use FRAGMENT")
        name, bracket, rest = schema.partition("(")
        qualified = _checked_name(self._qualified(name.strip()))
        if qualified in OPERATORS:
            raise RuntimeError(f"the operator {qualified} is already defined")
        OPERATORS[qualified] = CustomOperator(qualified, schemas.parse(bracket + rest))
        self._undo.callback(OPERATORS.pop, qualified, None)
        return qualified.partition("::")[2]

    def impl(
        self, op_name: Any, fn: _Function, dispatch_key: str = "", *, allow_override: bool = False
    ) -> None:
        """Give an operator its kernel for a key: "CPU", "Meta", a backend's name, and so on."""
        name, key = self._qualified(_name_of(op_name)), _key(dispatch_key or self.dispatch_key)
        if name.startswith("aten::"):
            self._undo.callback(replace_builtin(re.split(r"::|\.", name)[1], key, fn))
            return
        operator = _find(name)
        earlier = operator.kernels.get(key)
        if earlier is not None and not allow_override:
            raise RuntimeError(f"{name} already has a kernel for '{key}'")
        operator.set_kernel(key, fn)
        self._undo.callback(operator.set_kernel, key, earlier)

    def _destroy(self) -> None:
        self._undo.close()

    def _qualified(self, name: str) -> str:
        return name if "::" in name else f"{self.ns}::{name}"


_PERMANENT = Library("", "FRAGMENT")


class CustomOpDef:
    """What `custom_op` makes of a function. Calling it calls the operator."""

    def __init__(self, operator: CustomOperator, function: _Function) -> None:
        functools.update_wrapper(self, function)
        self._operator = operator

    def __repr__(self) -> str:
        return f"<CustomOpDef({self._operator.name})>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._operator(*args, **kwargs)

    def register_kernel(self, device_types: _Keys, fn: _Function | None = None) -> Any:
        return register_kernel(self, device_types, fn)

    def register_fake(self, fn: _Function) -> Any:
        return register_fake(self, fn)

    def register_autograd(
        self, backward: _Function, *, setup_context: _Function | None = None
    ) -> None:
        register_autograd(self, backward, setup_context=setup_context)

    def register_vmap(self, func: _Function | None = None) -> Any:
        return register_vmap(self, func)


def custom_op(
    name: str,
    fn: _Function | None = None,
    /,
    *,
    mutates_args: Collection[str],
    device_types: _Keys = None,
    schema: str | None = None,
    tags: Any = None,
) -> Any:
    """Make an annotated function the operator "namespace::name", replacing any earlier one."""

    def no_backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise RuntimeError(f"{name} has no autograd formula; give it one with register_autograd")

    def decorate(function: _Function) -> CustomOpDef:
        signature = (
            schemas.infer(function, mutates_args) if schema is None else schemas.parse(schema)
        )
        if mutates_args != "unknown" and set(mutates_args) != signature.mutated:
            raise ValueError(f"the schema and mutates_args of {name} disagree")
        operator = OPERATORS[name] = CustomOperator(_checked_name(name), signature)
        operator.forbids_aliases = True
        operator.derivative = Derivative(operator, no_backward, None)
        register_kernel(operator, device_types, function)
        return CustomOpDef(operator, function)

    return decorate if fn is None else decorate(fn)


def define(qualname: str, schema: str, *, lib: Library | None = None, tags: Any = ()) -> None:
    """Define the operator "namespace::name" by a schema such as "(Tensor x) -> Tensor"."""
    (lib or _PERMANENT).define(_checked_name(qualname) + schema)


def impl(qualname: Any, types: Any, func: Any = None, *, lib: Library | None = None) -> Any:
    """Give an operator a kernel for some device types or keys; without `func`, a decorator.

    The older decorator `impl(library, name, key)` works too.
    """
    if isinstance(qualname, Library):
        return impl(types, func or "", lib=qualname)

    def register(kernel: _Function) -> None:
        for key in _listed(types):
            (lib or _PERMANENT).impl(qualname, kernel, key)

    return _now_or_as_decorator(register, func)


def register_kernel(
    op: Any, device_types: _Keys, func: _Function | None = None, /, *, lib: Library | None = None
) -> Any:
    """Give an operator a kernel for some device types, or with None for all."""

    def register(kernel: _Function) -> None:
        for key in _listed(device_types):
            (lib or _PERMANENT).impl(op, kernel, key, allow_override=True)

    return _now_or_as_decorator(register, func)


def register_fake(op: Any, func: _Function | None = None, /, *, lib: Library | None = None) -> Any:
    """Give an operator the kernel that finds its results' shapes and dtypes from meta tensors."""
    return register_kernel(op, "meta", func, lib=lib)


def register_autograd(
    op: Any,
    backward: _Function,
    /,
    *,
    setup_context: _Function | None = None,
    lib: Library | None = None,
) -> None:
    """Give an operator `backward(ctx, *grads)` and `setup_context(ctx, inputs, output)`."""
    operator = _find(_name_of(op))
    if operator.schema.mutated:
        raise RuntimeError(f"{operator.name} mutates its arguments, so it cannot have a backward")
    (lib or _PERMANENT)._undo.callback(setattr, operator, "derivative", operator.derivative)
    operator.derivative = Derivative(operator, backward, setup_context)


def register_vmap(op: Any, func: _Function | None = None, /, *, lib: Library | None = None) -> Any:
    """Give an operator `func(info, in_dims, *args)`, which returns `(output, out_dims)`."""
    operator = _find(_name_of(op))

    def register(rule: _Function) -> None:
        undo = (lib or _PERMANENT)._undo
        undo.callback(setattr, operator, "batching_rule", operator.batching_rule)
        operator.batching_rule = rule

    return _now_or_as_decorator(register, func)


def register_backend(device_type: str, *, array_module: Any = np) -> None:
    """Add a type of device, whose name is also its dispatch key.

    Built-in operators run on it through `array_module`, which has NumPy's functions and works on
    NumPy's arrays or a subclass of them.
    """
    if not re.fullmatch(r"[a-z][a-z0-9_]*", device_type):
        raise ValueError(f"a device type is a lower-case word, not {device_type!r}")
    backends.register(device_type, backends.Backend(array_module))


class _FakeContext:
    def new_dynamic_size(self, *, min: int = 0, max: int | None = None) -> NoReturn:
        """Say that a size depends on values, so that the real kernel is run to find it."""
        raise ValuesDecideShape("the result's size depends on values, and a meta tensor has none")


def get_ctx() -> _FakeContext:
    """What a fake kernel may ask for."""
    return _FakeContext()


def _now_or_as_decorator(register: Callable[[_Function], None], function: _Function | None) -> Any:
    def decorate(function: _Function) -> _Function:
        register(function)
        return function

    return decorate if function is None else decorate(function)


def _listed(keys: _Keys) -> Sequence[str]:
    return ["default"] if keys is None else [keys] if isinstance(keys, str) else keys


def _key(name: str) -> str:
    if name not in _ALIAS_KEYS and name.lower() not in devices.KNOWN_TYPES:
        known = [*sorted(devices.KNOWN_TYPES), *filter(None, _ALIAS_KEYS)]
        raise RuntimeError(f"unknown dispatch key {name!r}: expected one of {', '.join(known)}")
    return _ALIAS_KEYS.get(name, name.lower())


def _checked_name(name: str) -> str:
    if not re.fullmatch(r"\w+::\w+(\.\w+)?", name) or name.startswith("aten::"):
        raise ValueError(f"an operator is named 'your_namespace::name', not {name!r}")
    return name


def _name_of(op: Any) -> str:
    op = op._operator if isinstance(op, CustomOpDef) else op
    name = op.name if isinstance(op, CustomOperator) else op
    if not isinstance(name, str):
        raise ValueError(f"expected an operator's name or an overload such as `.default`: {op!r}")
    return name.removesuffix(".default")


def _find(name: str) -> CustomOperator:
    if name not in OPERATORS:
        raise RuntimeError(f"the operator {name} does not exist")
    return OPERATORS[name]
