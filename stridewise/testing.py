"""Assertions for tests."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stridewise.eager.core import dtypes, overrides
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.ops.creation.interchange import tensor
from stridewise.eager.ops.quantized.tensor import QuantizedTensor
from stridewise.eager.ops.sparse.elementwise import aligned
from stridewise.eager.ops.sparse.tensor import SparseTensor

__all__ = ["assert_close"]

# The relative and the absolute tolerance. Other dtypes must be equal.
_TOLERANCES = {
    dtypes.float16: (1e-3, 1e-5),
    dtypes.bfloat16: (1.6e-2, 1e-5),
    dtypes.float32: (1.3e-6, 1e-5),
    dtypes.float64: (1e-7, 1e-7),
}
_NUMBERS = (bool, int, float, complex, np.generic)


def assert_close(
    actual: Any,
    expected: Any,
    *,
    allow_subclasses: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Assert that `|actual - expected| <= atol + rtol * |expected|` everywhere.

    The two are tensors, arrays or numbers, or sequences and mappings of them.
    """
    __tracebackhide__ = True
    if (rtol is None) != (atol is None):
        raise ValueError("rtol and atol must be given together, or not at all")
    tolerance = None if rtol is None or atol is None else (rtol, atol)
    for path, left, right in _pairs(actual, expected, ""):
        if left is None and right is None:
            continue
        numbers = isinstance(left, _NUMBERS) and isinstance(right, _NUMBERS)
        if not (numbers or _are_related(left, right, allow_subclasses)):
            raise TypeError(f"cannot compare {type(left).__name__} with {type(right).__name__}")
        problem = None
        if isinstance(left, SparseTensor) or isinstance(right, SparseTensor):
            left, right, problem = _without_layouts(left, right, check_layout)
        elif isinstance(left, QuantizedTensor) or isinstance(right, QuantizedTensor):
            left, right, problem = _dequantized(left, right, check_dtype)
        with overrides.suspended():
            left, right = _as_tensor(left), _as_tensor(right)
            problem = (
                problem
                or _metadata_problem(left, right, check_device, check_dtype, check_stride)
                or _value_problem(left, right, tolerance, equal_nan)
            )
        if problem:
            problem += f"\n\nThe failure occurred for item {path}" if path else ""
            raise AssertionError(msg(problem) if callable(msg) else msg or problem)


def _pairs(actual: Any, expected: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    keys: Any
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        keys = actual.keys()
        if odd := keys ^ expected.keys():
            raise AssertionError(f"The keys of the mappings{path} differ: {sorted(odd, key=str)}")
    elif all(isinstance(x, Sequence) and not isinstance(x, str) for x in (actual, expected)):
        keys = range(len(actual))
        if len(actual) != len(expected):
            raise AssertionError(
                f"The lengths of the sequences{path} differ: {len(actual)} != {len(expected)}"
            )
    else:
        yield path, actual, expected
        return
    for key in keys:
        yield from _pairs(actual[key], expected[key], f"{path}[{key!r}]")


def _are_related(left: Any, right: Any, allow_subclasses: bool) -> bool:
    if not isinstance(left, (Tensor, np.ndarray)):
        return False
    if allow_subclasses:
        return isinstance(left, type(right)) or isinstance(right, type(left))
    return type(left) is type(right)


def _without_layouts(actual: Any, expected: Any, check_layout: bool) -> tuple[Any, Any, Any]:
    """Dense tensors that are as close as the two are, and what is wrong already."""
    if problem := _mismatch(actual, expected, ["shape", *["layout"] * check_layout]):
        return 0, 0, problem
    if isinstance(actual, SparseTensor) and isinstance(expected, SparseTensor):
        return *aligned(actual, expected), None
    return actual.to_dense(), expected.to_dense(), None


def _dequantized(actual: Any, expected: Any, check_dtype: bool) -> tuple[Any, Any, Any]:
    """The same for quantized tensors."""
    if problem := _mismatch(actual, expected, ["is_quantized", *["dtype"] * check_dtype]):
        return 0, 0, problem
    if actual.qscheme() is not expected.qscheme():
        return 0, 0, f"The schemes do not match: {actual.qscheme()} != {expected.qscheme()}."
    return actual.dequantize(), expected.dequantize(), None


def _mismatch(actual: Any, expected: Any, attributes: Sequence[str]) -> str | None:
    for name in attributes:
        if (got := getattr(actual, name)) != (wanted := getattr(expected, name)):
            return f"The values for attribute '{name}' do not match: {got} != {wanted}."
    return None


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    # A number is compared at Python's precision.
    return tensor(
        np.asarray(value.item() if isinstance(value, np.generic) else value), device="cpu"
    )


def _metadata_problem(
    actual: Tensor, expected: Tensor, device: bool, dtype: bool, stride: bool
) -> str | None:
    checked = {"shape": True, "strides": stride, "device": device, "dtype": dtype}
    return _mismatch(actual._spec, expected._spec, [name for name in checked if checked[name]])


def _value_problem(
    actual: Tensor, expected: Tensor, tolerance: tuple[float, float] | None, equal_nan: bool
) -> str | None:
    if actual.is_meta or expected.is_meta:
        return None
    defaults = [_TOLERANCES.get(each.dtype.to_real(), (0.0, 0.0)) for each in (actual, expected)]
    rtol, atol = tolerance or max(defaults)
    kind = max(actual.dtype.kind, expected.dtype.kind)
    wide = complex if kind is Kind.COMPLEX else float
    exact = [each._read("assert_close needs the values of a tensor") for each in (actual, expected)]
    with np.errstate(all="ignore"):
        got, wanted = (np.asarray(each, wide) for each in exact)
        if kind < Kind.FLOAT and not (rtol or atol):
            wrong = exact[0] != exact[1]  # A float cannot hold every int64.
        else:
            wrong = ~np.isclose(got, wanted, rtol, atol, equal_nan)
        if not wrong.any():
            return None
        absolute = np.where(wrong, abs(got - wanted), -1)
        relative = np.where(wrong, absolute / abs(wanted), -1)
    subject, count = "Tensor-likes" if wrong.ndim else "Scalars", int(wrong.sum())
    return (
        f"{subject} are not {'close' if rtol or atol else 'equal'}!\n\n"
        f"Mismatched elements: {count} / {wrong.size} ({count / wrong.size:.1%})\n"
        f"Greatest absolute difference: {_greatest(absolute)} (up to {atol} allowed)\n"
        f"Greatest relative difference: {_greatest(relative)} (up to {rtol} allowed)"
    )


def _greatest(differences: Any) -> str:
    index = tuple(map(int, np.unravel_index(differences.argmax(), differences.shape)))
    return f"{differences[index]} at index {index}"
