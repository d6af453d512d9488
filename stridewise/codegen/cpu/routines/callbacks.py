"""Eager kernels in a routine. Native code calls back into Python, and goes on afterwards."""

from __future__ import annotations

import ctypes
import threading
import types

import numpy as np

from stridewise.eager.runtime.memory import Array
from stridewise.ir import symbolic
from stridewise.ir.interpreter import Sizes
from stridewise.ir.loops import Buffer, Call, Operand

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_int64))
_failures = threading.local()


def take_failure() -> BaseException | None:
    """What ended this thread's last routine early, if a callback did."""
    failure: BaseException | None = vars(_failures).pop("error", None)
    return failure


class Callback:
    """It takes arguments as a kernel does, and returns whether it has failed."""

    def __init__(self, call: Call) -> None:
        self.buffers, self._call = call.buffers, call
        shapes = [size for buffer in call.results.values() for size in buffer.shape]
        self.symbols = list(dict.fromkeys([*call.symbols, *symbolic.symbols_in(shapes)]))
        self._entry = _SIGNATURE(self._enter)

    def address(self, name: str) -> int:
        return ctypes.cast(self._entry, ctypes.c_void_p).value or 0

    def _enter(self, arguments: list[int]) -> bool:
        try:
            self._run(arguments[: len(self.buffers) + len(self.symbols)])
        except BaseException as error:  # None can pass through native code.
            _failures.error = error
            return True
        return False

    def _run(self, words: list[int]) -> None:
        addresses = dict(zip(self.buffers, words))
        sizes = dict(zip(self.symbols, words[len(self.buffers) :]))
        operands = [_array(x, addresses, sizes) for x in self._call.operands]
        results = self._call.kernel(operands)
        for position, buffer in self._call.results.items():
            whole = Operand(buffer, buffer.shape, buffer.dtype, buffer.strides)
            target = _array(whole, addresses, sizes)
            if results[position].shape != target.shape:  # Assigning it might broadcast.
                raise ValueError(f"the shape of a result of {self._call.name} depends on values")
            target[...] = results[position]


def _array(operand: Operand, addresses: dict[Buffer, int], sizes: Sizes) -> Array:
    dtype = operand.dtype.numpy
    shape = tuple([symbolic.evaluate(size, sizes) for size in operand.shape])
    if operand.buffer is None:
        return np.full(shape, operand.value, dtype)
    address = addresses[operand.buffer]
    interface = {
        "version": 3,
        "shape": shape,
        "typestr": dtype.str,
        "data": (address + symbolic.evaluate(operand.offset, sizes) * dtype.itemsize, False),
        "strides": tuple([symbolic.evaluate(x, sizes) * dtype.itemsize for x in operand.strides]),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))
