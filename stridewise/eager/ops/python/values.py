"""Tensors as Python values. Each of these needs the data, so under `compile` it is a break."""

from __future__ import annotations

from stridewise.eager.capturing.reasons import Reason
from stridewise.eager.core.declare import method, operator
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.core.state import local
from stridewise.eager.hints import Any, Tensor

# A branch is the commonest break, and has a remedy of its own.
_BRANCH = Reason(
    "bool() needs the value of a tensor", "torch.where would keep the choice in the graph"
)


def _look_at(input: Tensor, reason: str) -> Any:
    recorder = local.state.recorder
    return input._read(reason) if recorder is None else recorder.look_at(input, reason)


def _only_value(input: Tensor, asker: str, error: type[Exception] = ValueError) -> Any:
    if input._spec.numel != 1:
        raise error(f"{asker} is ambiguous for a tensor with {input._spec.numel} elements")
    reason = _BRANCH if asker == "bool()" else f"{asker} needs the value of a tensor"
    return _look_at(input, reason).item()


@method
def item(input: Tensor) -> Any:
    """The only element, as a Python number."""
    return _only_value(input, "item()", RuntimeError)


@method
def tolist(input: Tensor) -> Any:
    """The elements as nested lists of Python numbers."""
    return _look_at(input, "tolist() needs the values of a tensor").tolist()


@method
def __bool__(input: Tensor) -> bool:
    return bool(_only_value(input, "bool()", RuntimeError))


@method
def __int__(input: Tensor) -> int:
    return int(_only_value(input, "int()"))


@method
def __float__(input: Tensor) -> float:
    return float(_only_value(input, "float()"))


@method
def __complex__(input: Tensor) -> complex:
    return complex(_only_value(input, "complex()"))


@method
def __index__(input: Tensor) -> int:
    if input.dtype.kind > Kind.INTEGER or input._spec.numel != 1:
        raise TypeError("only integer tensors of a single element can be converted to an index")
    return int(_only_value(input, "using it as a size or an index"))


@operator(out=False)
def numel(input: Tensor) -> int:
    return input._spec.numel


@operator(out=False)
def is_nonzero(input: Tensor) -> bool:
    return bool(input)


@method
def __reversed__(input: Tensor) -> Tensor:
    return input.flip(0) if input.ndim else input
