"""The native driver: one call from Python runs a list of kernels, without the interpreter's lock.

It is compiled once and steered by a table of 64-bit words, so a new graph compiles only kernels:

    pool, number of kernels,
    then for each: address, where its tasks and then its grain are, number of arguments,
        then for each: which array, and what to add to its address; or -1, and where a size is

All that changes with the sizes is in a short array of numbers, so that many sizes share a table.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from stridewise.codegen.cpu import jit
from stridewise.codegen.cpu.llvm import I64, POINTER, VOID, Module, Value, Variable
from stridewise.codegen.cpu.running import faults
from stridewise.codegen.cpu.running.pool import Pool, define_pool
from stridewise.codegen.cpu.target import host
from stridewise.eager.runtime.memory import Array

NO_ARRAY = -1
METH_FASTCALL = 0x80
# Fields of CPython's and NumPy's objects, both part of their binary interfaces.
ARRAY_DATA = object.__basicsize__
LIST_ITEMS = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)


class Runtime(NamedTuple):
    drive: Callable[[Array, Array, list[Array]], object]  # Takes the table, numbers and arrays.
    pool: Pool
    run: int  # The address of the pool's function for one kernel.


class MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def runtime() -> Runtime:
    with jit.LOCK:
        return _start()


@functools.cache
def _start() -> Runtime:
    module = Module(host())
    define_pool(module)
    _define_drive(module)
    library = jit.Library.of(str(module), host(), ["drive", "worker", "run"])
    pool = Pool(library.address("worker"))
    # Workers outlive the interpreter, so nothing that they use may ever be freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool))
    return Runtime(as_builtin(library, "drive"), pool, library.address("run"))


def as_builtin(library: jit.Library, name: str) -> Callable[..., Any]:
    """It is entered ten times faster than through ctypes. The library stays loaded for good."""
    definition = MethodDefinition(name.encode(), library.address(name), METH_FASTCALL, None)
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    new_builtin = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, definition)))
    builtin: Callable[..., Any] = new_builtin(ctypes.byref(definition), None, None)
    return builtin


def _define_drive(module: Module) -> None:
    function = module.define("drive", POINTER, self=POINTER, arguments=POINTER, count=I64)
    given = function.parameters[1]
    table, number_array, array_list = (given.item(at, POINTER) for at in range(3))
    numbers = number_array.offset(ARRAY_DATA).load(POINTER)
    arrays = array_list.offset(LIST_ITEMS).load(POINTER)
    cursor = Variable(table.offset(ARRAY_DATA).load(POINTER))

    def next_word() -> Value:
        here = cursor.get()
        cursor.set(here.offset(1, I64))
        return here.load(I64)

    pool = next_word().cast("inttoptr", POINTER)
    faults_before = faults.count_faults(function)
    thread_state = function.call(POINTER, "PyEval_SaveThread")
    with function.loop(0, next_word()):
        kernel, sharing, count = (next_word() for _ in range(3))
        tasks, grain = (numbers.item(sharing + at, I64) for at in (0, 1))
        stack = function.call(POINTER, "llvm.stacksave.p0")
        arguments = function.emit(POINTER, f"alloca i64, {count}")
        with function.loop(0, count) as position:
            array, argument = next_word(), Variable(next_word())
            with function.when(array.eq(NO_ARRAY)):
                argument.set(numbers.item(argument.get(), I64))
            with function.when(array.ne(NO_ARRAY)):
                data = arrays.item(array, POINTER).offset(ARRAY_DATA).load(I64)
                argument.set(argument.get() + data)
            arguments.offset(position, I64).store(argument.get())
        function.call(VOID, "run", pool, kernel.cast("inttoptr", POINTER), arguments, tasks, grain)
        function.call(VOID, "llvm.stackrestore.p0", stack)
    function.call(VOID, "PyEval_RestoreThread", thread_state)
    faults.raise_if_more_than(faults_before)
    function.call(VOID, "Py_IncRef", table)
    function.leave(table)
