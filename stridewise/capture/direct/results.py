"""Statements that build what a call returned or stored, anew, from a graph's results."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from stridewise.capture.direct import natives
from stridewise.capture.direct.guards import Guards
from stridewise.capture.direct.script import NotProved, listed
from stridewise.capture.direct.tensors import Known, gradient_of
from stridewise.eager.autograd.history import requires_grad
from stridewise.eager.core.storage import Storage
from stridewise.eager.core.tensor import Tensor, wrap
from stridewise.eager.runtime.memory import on_host


class Rebuilder:
    def __init__(self, guards: Guards) -> None:
        self.guards, self.script = guards, guards.script
        self.fresh: dict[Storage, str] = {}  # The storages that the graph makes.
        self.built: dict[int, str] = {}  # By the identity of the object.
        self.tensors: list[Tensor] = []
        self._counters: dict[int, str] = {}  # A tensor that has the counter, by its identity.

    def name_of(self, value: Any) -> str | None:
        """An expression for an object that a guard has found, or that has been built."""
        return self.guards.name_of(value) or self.built.get(id(value))

    def build(self, value: Any) -> str:
        name = self.name_of(value)
        if name is None:
            name = self.built[id(value)] = self._build_new(value)
        return name

    def _build_new(self, value: Any) -> str:
        kind, script = type(value), self.script
        if kind is Tensor:
            return self._tensor(value)
        if kind is list or kind is dict:
            # It has its name first, since its items may lead back to it.
            name = self.built[id(value)] = script.compute("[]" if kind is list else "{}")
            if kind is list:
                filling = f"{name} += [{listed(map(self.build, value))}]"
            else:
                pairs = [f"{self.build(key)}: {self.build(item)}" for key, item in value.items()]
                filling = f"{name} |= {{{listed(pairs)}}}"
            script.statements.append(filling)
            return name
        if isinstance(value, tuple) and not hasattr(value, "__dict__"):
            items = f"({listed(map(self.build, value))})"
            is_plain = kind is tuple
            return script.compute(
                items if is_plain else f"tuple.__new__({script.constant(kind)}, {items})"
            )
        is_plain = kind is not object and all(map(_is_only_a_dict, kind.__mro__[:-1]))
        if is_plain and self.guards.guard_class(kind) and hasattr(value, "__dict__"):
            name = self.built[id(value)] = script.compute(
                f"object.__new__({script.constant(kind)})"
            )
            attributes = self.build(vars(value))
            script.statements.append(f"object.__setattr__({name}, '__dict__', {attributes})")
            return name
        raise NotProved(f"it returns or stores a {kind.__name__}, which cannot be built again")

    def _tensor(self, tensor: Tensor) -> str:
        if vars(tensor) or gradient_of(tensor) is not None:
            raise NotProved("it returns a tensor that has attributes or a gradient of its own")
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
            base_name = self.build(base)
        name = self.alias(tensor)
        if base_name is not None:
            self.script.statements.append(f"{name}._base = {base_name}")
        return name

    def relative_of(self, tensor: Tensor) -> Known | None:
        """The guarded tensor that shares the storage; if several do, one with the same counter."""
        relatives = self.guards.tensors.by_storage.get(tensor._storage, [])
        return max(relatives, key=lambda known: known.counter is tensor._writes, default=None)

    def held(self, tensor: Tensor) -> str:
        """An alias for the tape. Unlike a result, it may be a constant that all calls share."""
        is_constant = tensor._storage not in self.fresh and self.relative_of(tensor) is None
        if not is_constant:
            return self.alias(tensor)
        key = tensor._spec, tensor._offset, contents_key(tensor._storage)
        return self.script.constant(tensor, key)

    def alias(self, tensor: Tensor) -> str:
        """A handle with the tensor's storage, metadata and version counter, and no history."""
        script, known = self.script, self.relative_of(tensor)
        if tensor._storage in self.fresh:
            storage, offset = self.fresh[tensor._storage], str(tensor._offset)
        elif known is not None and known.tensor.dtype is tensor.dtype:
            storage, offset = known.storage_name, known.offset_of(tensor._offset)
        else:
            raise NotProved(
                "it returns or saves a tensor that neither its graph nor a guard provides"
            )
        name = script.compute(script.call(wrap, storage, script.constant(tensor._spec), offset))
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


def contents_key(storage: Storage) -> Hashable:
    """For memory that a call has made from Python data, which the guards hold fixed."""
    return storage.device, on_host(storage.bytes()).tobytes() if storage.nbytes() else b""


def _is_only_a_dict(cls: type) -> bool:
    has_more = vars(cls).get("__slots__") or "__del__" in vars(cls)
    return natives.is_written_in_python(cls) and not has_more
