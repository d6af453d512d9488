"""Statements that build what a call returned or stored, anew, from a graph's results."""

from __future__ import annotations

import collections
import types
import typing
from collections.abc import Callable
from typing import Any

import numpy as np

from stridewise.capture.direct import natives
from stridewise.capture.direct.classes import ABSENT, look_up
from stridewise.capture.direct.guards import Guards
from stridewise.capture.direct.places import field_of
from stridewise.capture.direct.script import NotProved, listed
from stridewise.capture.direct.tensors import Known, gradient_of
from stridewise.capture.replay.reals import real_offset
from stridewise.eager.autograd.history import requires_grad
from stridewise.eager.capturing.symbols import Symbolic
from stridewise.eager.core.devices import CPU, Device
from stridewise.eager.core.storage import Storage
from stridewise.eager.core.tensor import Tensor, wrap
from stridewise.eager.core.wrappers import Wrapper
from stridewise.eager.runtime.memory import on_host

_EMPTY: dict[type, str] = {list: "[]", dict: "{}"}
_UNORDERED = (set, frozenset)  # Their order follows from their past.


class Rebuilder:
    def __init__(self, guards: Guards, twin_of: Callable[[Any], Any]) -> None:
        """With symbols, `twin_of` gives what stands for one of the call's tensors or numbers."""
        self.guards, self.script, self._twin_of = guards, guards.script, twin_of
        self.fresh: dict[Storage, str] = {}  # The storages that the graph makes.
        self.built: dict[int, str] = {}  # By the identity of the object.
        self._copies: dict[Storage, str] = {}
        self.tensors: list[Tensor] = []
        self._counters: dict[int, str] = {}  # A tensor that has the counter, by its identity.

    def name_of(self, value: Any) -> str | None:
        """An expression for an object that a guard has found, or that has been built."""
        if isinstance(value, Symbolic):
            return self.script.sized(value)
        if self.guards.numbers.is_variable(value):
            return self.script.sized(self._twin_of(value))
        if self.guards.numbers.has_variables(value) and id(value) not in self.guards.sources:
            return self.built.get(id(value))
        return self.guards.name_of(value) or self.built.get(id(value))

    def build(self, value: Any) -> str:
        name = self.name_of(value)
        if name is None and natives.is_tensor(type(value)):
            name = self._build_tensor(self._twin_of(value), value)
        return name or self.built.setdefault(id(value), self._build_new(value))

    def build_own(self, tensor: Tensor | None) -> str:
        """For a tensor of the recording that the entry is written from, which may be a twin."""
        if isinstance(tensor, Wrapper):  # A sparse gradient.
            return self.build(tensor)
        return self.name_of(tensor) or self._build_tensor(tensor, tensor)

    def _build_tensor(self, tensor: Any, real: Any) -> str:
        if type(real) is not Tensor:
            raise _unbuildable(type(real))
        if vars(real) or gradient_of(tensor) is not None:
            raise NotProved("it returns a tensor that has attributes or a gradient of its own")
        return self.name_of(tensor) or self.built.setdefault(id(tensor), self._tensor(tensor))

    def _build_new(self, value: Any) -> str:
        kind, script, base = type(value), self.script, natives.container_of(value) or object
        base = types.SimpleNamespace if isinstance(value, types.SimpleNamespace) else base
        is_plain = all(each in base.__mro__ or _is_plain_class(each) for each in kind.__mro__)
        is_known = base is not object or natives.is_mutable(kind)
        if not (is_plain and is_known and self.guards.guard_class(kind)) or base in _UNORDERED:
            raise _unbuildable(kind)
        if base is tuple:
            items = f"({listed(map(self.build, tuple.__iter__(value)))})"
            made = (
                items if kind is tuple else script.call(tuple.__new__, script.constant(kind), items)
            )
        else:
            made = _EMPTY.get(kind) or f"{script.constant(base)}.__new__({script.constant(kind)})"
        # It has its name first, since what it holds may lead back to it.
        name = self.built.get(id(value)) or self.built.setdefault(id(value), script.compute(made))
        self._fill(name, value, base)
        if natives.is_mutable(kind) or base in (types.SimpleNamespace, collections.OrderedDict):
            self._set_attributes(name, value)
        return name

    def _fill(self, name: str, value: Any, base: Any) -> None:
        script, statements = self.script, []
        if base in natives.MAPPINGS:
            pairs = [(self.build(key), self.build(item)) for key, item in base.items(value)]
            if type(value) is dict:
                statements = [f"{name} |= {{{listed(map(': '.join, pairs))}}}"]
            else:
                statements = [script.call(base.__setitem__, name, *pair) for pair in pairs]
        elif base in (list, collections.deque):
            items = f"({listed(map(self.build, base.__iter__(value)))})"
            limit = [value.maxlen] if base is collections.deque else []
            statements = [script.call(base.__init__, name, items, *limit)]
        if base is collections.defaultdict:
            factory = self.build(value.default_factory)
            statements.append(script.call(setattr, name, repr("default_factory"), factory))
        script.statements += statements

    def _set_attributes(self, name: str, value: Any) -> None:
        script, kind = self.script, type(value)
        for base in filter(natives.is_mutable, kind.__mro__):
            for slot in vars(base).values():
                is_slot = type(slot) is types.MemberDescriptorType and slot.__objclass__ is base
                if is_slot and (held := field_of(slot, value)) is not ABSENT:
                    setter = script.constant(slot.__set__, ("set", slot))
                    script.statements.append(f"{setter}({name}, {self.build(held)})")
        if kind.__dictoffset__:
            descriptor = look_up(kind, "__dict__")
            if not isinstance(descriptor, natives.SLOTS):
                raise _unbuildable(kind)
            table = descriptor.__get__(value)
            if isinstance(value, types.SimpleNamespace):  # It cannot be given another.
                own = self.built[id(table)] = script.compute(f"vars({name})")
                return self._fill(own, table, dict)
            setter = script.constant(descriptor.__set__, ("set", descriptor))
            script.statements.append(f"{setter}({name}, {self.build(table)})")

    def _tensor(self, tensor: Tensor) -> str:
        if tensor._history is not None and tensor._history.restriction is not None:
            raise NotProved("it returns a view that was made under no_grad")
        self.tensors.append(tensor)
        # Autograd would follow the base of a tracked view, but the base is not on the new tape.
        base = None if requires_grad(tensor) else tensor._base
        known = self.relative_of(tensor)
        if base is None:
            base_name = None
        elif known is not None and (known.tensor is base or known.tensor._base is base):
            base_name = f"({known.name} if {known.name}._base is None else {known.name}._base)"
        else:
            base_name = self.build_own(base)
        name = self.alias(tensor)
        if base_name is not None:
            self.script.statements.append(f"{name}._base = {base_name}")
        return name

    def _is_constant(self, storage: Storage) -> bool:
        """Whether the call has made it from Python data, and nothing has happened to it since."""
        is_plain = type(storage) is Storage and storage.device is CPU and storage.recorder is None
        has_data = storage.memory is not None or not storage.nbytes()
        return is_plain and has_data and not (storage.sharing and storage.sharing.is_live())

    def constant(self, storage: Storage) -> str:
        """Memory made from Python data. This call's own may be a result, which can be changed."""
        key = _contents_key(storage)
        if storage.device is CPU:
            storage = Storage(np.frombuffer(key[1], np.uint8).copy(), storage.nbytes(), CPU)
        return self.script.constant(storage, key)

    def _copy_of(self, storage: Storage) -> str:
        """Each call gives a copy of its own, which the caller may change."""
        if storage not in self._copies:
            key, script = _contents_key(storage), self.script
            data = script.constant(np.frombuffer(key[1], np.uint8), ("bytes", key))
            made = script.call(Storage, f"{data}.copy()", storage.nbytes(), script.constant(CPU))
            self._copies[storage] = script.compute(made)
        return self._copies[storage]

    def relative_of(self, tensor: Tensor) -> Known | None:
        """The guarded tensor that shares the storage; if several do, one with the same counter."""
        relatives = self.guards.tensors.by_storage.get(tensor._storage, [])
        return max(relatives, key=lambda known: known.counter is tensor._writes, default=None)

    def real_offset(self, known: Known, offset: int) -> str:
        """An offset in reals, as an expression that follows a guarded tensor's."""
        relatives = self.guards.tensors.by_storage[known.storage]
        if len({each.tensor.dtype.is_complex for each in relatives}) > 1:
            raise NotProved("it is given the same memory as complex numbers and as reals")
        if not known.tensor.dtype.is_complex:
            return known.offset_of(offset, self.script)
        return f"2 * {known.name}._offset + {self.script.sized(offset - 2 * known.offset)}"

    def held(self, tensor: Tensor) -> str:
        """An alias for the tape. Unlike a result, it may be a constant that all calls share."""
        is_constant = tensor._storage not in self.fresh and self.relative_of(tensor) is None
        if not is_constant or tensor._storage in self._copies:
            return self.alias(tensor)
        key = tensor._spec, tensor._offset, _contents_key(tensor._storage)
        if (
            self.script.sized(tensor._spec) not in self.script.constants
            or type(tensor._offset) is not int
        ):
            raise NotProved("it saves a part of a constant, whose size changes")
        return self.script.constant(tensor, key)

    def alias(self, tensor: Tensor) -> str:
        """A handle with the tensor's storage, metadata and version counter, and no history."""
        script, known = self.script, self.relative_of(tensor)
        if tensor._storage in self.fresh:
            storage, offset = self.fresh[tensor._storage], script.sized(tensor._offset)
        elif known is not None and known.tensor.dtype is tensor.dtype:
            storage, offset = known.storage_name, known.offset_of(tensor._offset, script)
        elif known is not None and known.tensor.dtype.to_real() is tensor.dtype.to_real():
            storage, offset = known.storage_name, self.real_offset(known, real_offset(tensor))
            offset = f"({offset}) // 2" if tensor.dtype.is_complex else offset
        elif known is None and self._is_constant(tensor._storage):
            storage, offset = self._copy_of(tensor._storage), script.sized(tensor._offset)
        else:
            raise NotProved("it returns or saves a tensor that no graph or guard provides")
        name = script.compute(script.call(wrap, storage, script.sized(tensor._spec), offset))
        counter = tensor._writes
        sharer = self._counters.get(id(counter))
        if known is not None and known.counter is counter:
            sharer = known.name
        if sharer is not None:
            script.statements.append(f"{name}._writes = {sharer}._write_counter()")
        elif counter is not None:
            self._counters[id(counter)] = name
            script.statements += [f"{name}._writes = {counter}"] if counter[0] else []
        return name


def _contents_key(storage: Storage) -> tuple[Device, bytes]:
    """For memory that a call has made from Python data, which the guards hold fixed."""
    return storage.device, on_host(storage.bytes()).tobytes() if storage.nbytes() else b""


def _is_plain_class(cls: type) -> bool:
    return cls is typing.Generic or (
        natives.is_written_in_python(cls) and "__del__" not in vars(cls)
    )


def _unbuildable(kind: type) -> NotProved:
    return NotProved(f"it returns or stores a {kind.__name__}, which cannot be built again")
