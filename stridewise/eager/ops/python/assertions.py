"""The assertions that PyTorch's libraries write in place of `assert`."""

from __future__ import annotations

from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import operator
from stridewise.eager.hints import Any, Callable, Tensor
from stridewise.eager.ops.shared.validation import require

assertion = operator(method=False, out=False)


@assertion
def _assert(condition: Any, message: str) -> None:
    if isinstance(condition, Tensor) and condition.numel() == 1:
        _require(condition, message, AssertionError)
    elif not condition:
        raise AssertionError(message)


@assertion
def _assert_async(input: Tensor, assert_msg: str = "an asserted tensor is zero") -> None:
    if input.numel() != 1:
        raise RuntimeError(f"the truth of a tensor with {input.numel()} elements is ambiguous")
    _require(input, assert_msg, RuntimeError)


def _require(condition: Tensor, message: object, error: type[Exception]) -> None:
    require(condition.bool(), str(message).replace("{", "{{").replace("}", "}}"), error)


@assertion
def _check_with(error_type: Any, cond: bool, message: Callable[[], object] | None) -> None:
    if not isinstance(cond, bool):
        raise TypeError(f"cond must be a bool, not {type(cond).__name__}")
    if not cond:
        text = message() if callable(message) else message
        raise error_type("Expected cond to be True, but got False" if text is None else str(text))


@assertion
def _check_tensor_all_with(
    error_type: Any, cond: Tensor, message: Callable[[], object] | None = None
) -> None:
    if not isinstance(cond, Tensor) or cond.dtype is not dtypes.bool_:
        raise TypeError("cond must be a tensor of bools")
    _check_with(error_type, bool(cond.all()), message)


@assertion
def _check_tensor_all(cond: Tensor, message: Callable[[], object] | None = None) -> None:
    _check_tensor_all_with(RuntimeError, cond, message)


@assertion
def _check_is_size(
    i: int, message: Callable[[], object] | None = None, *, max: int | None = None
) -> None:
    _check_with(RuntimeError, i >= 0 and (max is None or i <= max), message)


def _declare_check(name: str, error: type[Exception]) -> None:
    @operator(name=name, method=False, out=False)
    def check(cond: bool, message: Callable[[], object] | None = None) -> None:
        _check_with(error, cond, message)


_declare_check("_check", RuntimeError)
_declare_check("_check_index", IndexError)
_declare_check("_check_not_implemented", NotImplementedError)
_declare_check("_check_type", TypeError)
_declare_check("_check_value", ValueError)
