"""How a kernel reports an index that only it could find to be out of bounds.

It adds one to a count, clamps the index and goes on. The driver raises if the count has risen.
"""

from __future__ import annotations

import ctypes

from stridewise.codegen.cpu.llvm import I8, I64, POINTER, VOID, Function, Value
from stridewise.eager.ops.sparse.kernels import CHANGED

SYMBOL = "stridewise_faults"
COUNT = ctypes.c_int64()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(COUNT))  # Workers outlive the interpreter.


def _address(function: Function, symbol: str) -> Value:
    function.module.declare(symbol, VOID, [])
    return Value(function, POINTER, f"@{symbol}")


def report_fault(function: Function) -> None:
    function.emit(I64, f"atomicrmw add {_address(function, SYMBOL)}, i64 1 monotonic")


def count_faults(function: Function) -> Value:
    return function.emit(I64, f"load atomic i64, {_address(function, SYMBOL)} monotonic, align 8")


def raise_if_more_than(before: Value) -> None:
    """In a builtin, which has the interpreter's lock."""
    function = before.function
    with function.when(count_faults(function).ne(before), rarely=True):
        message = function.module.table(function, "message", I8, [*CHANGED.encode(), 0])
        error = _address(function, "PyExc_RuntimeError").load(POINTER)
        function.call(VOID, "PyErr_SetString", error, message)
        function.leave(function.constant(POINTER, 0))
