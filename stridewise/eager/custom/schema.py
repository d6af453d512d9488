"""What a custom operator takes: from PyTorch's schema language, or from annotations."""

from __future__ import annotations

import ast
import dataclasses
import inspect
import re
from collections.abc import Callable, Collection, Sequence
from inspect import Parameter
from typing import Any

import numpy as np

from stridewise.eager.core.tensor import Tensor

Arguments = dict[str, Any]  # Every parameter of a call by name, in the schema's order.

SCHEMA = re.compile(r"\s*\((?P<parameters>.*?)\)\s*->\s*(?P<returns>.+?)\s*", re.DOTALL)
PARAMETER = re.compile(
    r"(?P<type>\w+(\([^)]*\))?(\[\d*\]|\?)*(\([^)]*\))?)\s+(?P<name>\w+)(\s*=\s*(?P<default>.+))?"
)
OUTER_COMMA = re.compile(r""",(?![^\[(]*[\])])(?=(?:[^"']*["'][^"']*["'])*[^"']*$)""")


@dataclasses.dataclass(frozen=True)
class Schema:
    """A signature whose annotations are the schema's types, such as "Tensor?" or "int[]"."""

    signature: inspect.Signature
    mutated: frozenset[str]
    returns_nothing: bool

    def bind(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
        try:
            bound = self.signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return {
                key: _coerced(value, self.signature.parameters[key])
                for key, value in bound.arguments.items()
            }
        except TypeError as error:
            raise RuntimeError(f"{name}(): {error}") from None

    def split(self, arguments: Arguments) -> tuple[tuple[Any, ...], Arguments]:
        """The positional arguments, and those that can only be given by keyword."""
        parameters = self.signature.parameters.values()
        keywords = {p.name: arguments[p.name] for p in parameters if p.kind is p.KEYWORD_ONLY}
        return tuple([arguments[name] for name in arguments if name not in keywords]), keywords

    def call(self, function: Callable[..., Any], arguments: Arguments) -> Any:
        args, kwargs = self.split(arguments)
        return function(*args, **kwargs)


def _coerced(value: Any, parameter: Parameter) -> Any:
    kind = parameter.annotation
    value = value.item() if isinstance(value, np.generic) else value
    if value is None and kind.endswith("?"):
        return None
    kind = kind.removesuffix("?")
    expected = {"Tensor": Tensor, "int": int, "float": (int, float), "str": str}.get(kind, object)
    if not isinstance(value, expected):  # type: ignore[arg-type]
        raise TypeError(f"argument '{parameter.name}' must be {kind}, not {type(value).__name__}")
    if kind.endswith("]") and isinstance(value, tuple):
        return list(value)
    return float(value) if kind == "float" else value


def parse(text: str) -> Schema:
    """Read a schema without its name, such as "(Tensor(a!) x, *, int n=1) -> ()"."""
    whole = SCHEMA.fullmatch(text)
    if whole is None:
        raise RuntimeError(f"invalid schema {text!r}: expected '(Type name, ...) -> Type'")
    parameters, mutated = [], set()
    kind: Any = Parameter.POSITIONAL_OR_KEYWORD
    for entry in filter(None, map(str.strip, OUTER_COMMA.split(whole["parameters"]))):
        if entry == "*":
            kind = Parameter.KEYWORD_ONLY
            continue
        parts = PARAMETER.fullmatch(entry)
        if parts is None:
            raise RuntimeError(f"invalid parameter {entry!r} in the schema {text!r}")
        if "!" in parts["type"]:
            mutated.add(parts["name"])
        annotation = re.sub(r"\(.*?\)", "", parts["type"])
        default = Parameter.empty if parts["default"] is None else _literal(parts["default"])
        parameters.append(Parameter(parts["name"], kind, default=default, annotation=annotation))
    return Schema(inspect.Signature(parameters), frozenset(mutated), whole["returns"] == "()")


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise NotImplementedError(f"a default in a schema must be a literal, not {text}") from None


def infer(function: Callable[..., Any], mutates_args: Collection[str]) -> Schema:
    """Read the schema off a function's annotations. "unknown" means that any tensor may change."""
    signature = inspect.signature(function)
    parameters = [each.replace(annotation=_type_of(each)) for each in signature.parameters.values()]
    tensors = {each.name for each in parameters if "Tensor" in each.annotation}
    mutated = tensors if mutates_args == "unknown" else set(mutates_args)
    if not mutated <= tensors:
        raise ValueError(f"mutates_args must list tensor parameters, but is {mutates_args!r}")
    returns_nothing = signature.return_annotation in (None, "None")
    return Schema(inspect.Signature(parameters), frozenset(mutated), returns_nothing)


def _type_of(parameter: Parameter) -> str:
    if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
        raise ValueError(f"a custom operator cannot take a variable parameter: {parameter}")
    if parameter.annotation is Parameter.empty:
        raise ValueError(f"the parameter '{parameter.name}' must have a type annotation")
    annotation = parameter.annotation
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    names = re.findall(r"\w+\b(?!\.)", text)
    elements = set(names) - {"Optional", "Union", "None", "Sequence", "List", "list"}
    kind = elements.pop() if len(elements) == 1 else "Any"
    is_list = bool({"Sequence", "List", "list"} & set(names))
    return kind + "[]" * is_list + "?" * bool({"Optional", "None"} & set(names))
