"""Objects as words of memory, which native code compares a hundred times faster than Python could.

A dict has a version that changes with every write, and no two states of any dicts share one. So
a tree of dicts, slots and tuples is as it was if some words are. They are compared from the root
down, and no further than the first difference: each word that matches proves that the objects
after it are still alive. Nothing here keeps them so.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from stridewise.capture.direct import cpython, natives
from stridewise.capture.direct.cpython import WORD
from stridewise.codegen.cpu import jit
from stridewise.codegen.cpu.llvm import I32, I64, POINTER, VOID, Module
from stridewise.codegen.cpu.running.driver import ARRAY_DATA, LIST_ITEMS, as_builtin
from stridewise.codegen.cpu.target import host
from stridewise.eager.autograd.history import History
from stridewise.eager.core.storage import Storage
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.runtime.memory import Array

TYPE, LENGTH, VERSION = WORD, 2 * WORD, 3 * WORD  # In bytes from the start of an object.
# All that the guards on a tensor read, and `standing` too. See `tensors`.
SLOTS = {
    Tensor: ("_spec", "_base", "_storage"),
    Storage: ("keys", "recorder"),
    History: ("edge", "restriction", "is_variable", "leaf", "hooks", "after_accumulation"),
}

_dict_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object)


class Unsteady(Exception):
    """Some of an object's state is beyond the words that are compared."""


class Addresses(frozenset[int]):
    """Those of some objects in a snapshot. Nothing holds it, so the snapshot does."""


class Snapshot:
    """Some objects' words. Each object must be the first, or be held by an earlier one."""

    def __init__(
        self,
        objects: Sequence[Any],
        owners: Container[int],
        taped: Container[int],
        results: Sequence[Any],
    ) -> None:
        """`owners` has the positions of those whose attributes matter; `taped`, whose history."""
        self._words: list[int] = []  # An address, and then what is there.
        self._pinned: list[Any] = []  # These hold nothing, and their addresses must not be reused.
        for at, value in enumerate(objects):
            self._add(value, at in owners)
            if at in taped:
                self._add_history(value)
        counts = len(self._words) // 2, len(results)
        self._table = np.array([*counts, *self._words, *map(id, results)], np.uint64)
        self._words.clear()
        self.recall: Callable[[], Any] = functools.partial(_comparer(), self._table)

    def _add(self, value: Any, has_attributes: bool) -> None:
        if natives.is_plain(value) or type(value) is Addresses:
            self._pinned.append(value)
            return
        self._expect(id(value) + TYPE, id(kind := type(value)))
        if has_attributes or natives.is_tensor(kind):
            place = _place_of_attributes()(ctypes.py_object(value))
            if not (place and (attributes := self._keep(place))):
                raise Unsteady
            self._keep(attributes + VERSION)
        if issubclass(kind, dict):
            self._keep(id(value) + VERSION)
        elif kind in (tuple, list):
            self._add_items(value)
        elif kind is Storage or natives.is_tensor(kind):
            self._add_slots(value, Storage if kind is Storage else Tensor)

    def _add_items(self, sequence: Any) -> None:
        items = list(sequence)
        self._expect(id(sequence) + LENGTH, len(items))
        start = id(sequence) + tuple.__basicsize__
        start = start if type(sequence) is tuple else self._keep(id(sequence) + LIST_ITEMS)
        for at, item in enumerate(items):
            self._expect(start + at * WORD, id(item))

    def _add_history(self, tensor: Tensor) -> None:
        self._expect(id(tensor) + _offset_of(Tensor, "_history"), id(history := tensor._history))
        if history is None:
            return
        self._add_slots(history, History)
        is_on_a_tape = history.leaf is not None and history.leaf() is not None
        if is_on_a_tape or history.hooks is not None or history.after_accumulation is not None:
            raise Unsteady

    def _add_slots(self, value: Any, kind: type) -> None:
        held = {name: vars(kind)[name].__get__(value) for name in SLOTS[kind]}
        for name, item in held.items():
            self._expect(id(value) + _offset_of(kind, name), id(item))
        self._pinned += [held.get(name) for name in ("_spec", "keys", "leaf")]

    def _expect(self, address: int, word: int) -> None:
        self._words += address, word

    def _keep(self, address: int) -> int:
        self._expect(address, word := _word_at(address))
        return word


def _word_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


@functools.cache
def _offset_of(kind: type, slot: str) -> int:
    probe: object = object.__new__(kind)
    mark = object()
    setattr(probe, slot, mark)
    return next(
        at for at in range(0, kind.__basicsize__, WORD) if _word_at(id(probe) + at) == id(mark)
    )


@functools.cache
def _place_of_attributes() -> Callable[[object], int]:
    return _dict_pointer(("_PyObject_GetDictPtr", ctypes.pythonapi))


@functools.cache
def is_available() -> bool:
    """From Python 3.13 on, an attribute can change while its dict's version does not."""
    if cpython.LAYOUT is None or sys.version_info >= (3, 13):
        return False
    probe: Any = type("Probe", (), {})()
    table, versions = vars(probe), set()
    for count in range(200):  # The interpreter rewrites an instruction that runs often.
        probe.value = count
        versions.add(_word_at(id(table) + VERSION))
    return len(versions) == 200 and _word_at(_place_of_attributes()(probe)) == id(table)


@functools.cache
def _comparer() -> Callable[[Array], Any]:
    """Given a snapshot's table, it returns the results if no word has changed, or else False."""
    module = Module(host())
    function = module.define("recall", POINTER, self=POINTER, arguments=POINTER, count=I64)
    table = function.parameters[1].load(POINTER).offset(ARRAY_DATA).load(POINTER)
    words, count = (table.item(at, I64) for at in (0, 1))
    results = function.call(POINTER, "PyTuple_New", count)  # First, since it may collect garbage.
    with function.when(results.eq(0)):
        function.leave(results)
    with function.loop(1, words + 1) as at:
        address, expected = (table.offset(2 * at + half, I64) for half in (0, 1))
        with function.when(address.load(POINTER).load(I64).ne(expected.load(I64))):
            function.call(VOID, "Py_DecRef", results)
            function.leave(function.call(POINTER, "PyBool_FromLong", count.like(0)))
    with function.loop(0, count) as at:
        item = table.offset(2 * words + 2 + at, I64).load(POINTER)
        function.call(VOID, "Py_IncRef", item)
        function.call(I32, "PyTuple_SetItem", results, at, item)
    function.leave(results)
    return as_builtin(jit.Library.of(str(module), host(), ["recall"]), "recall")
