"""Statements that build what a call returned, anew, from a graph's results."""

from __future__ import annotations

from typing import Any

from stridewise.capture.direct import natives
from stridewise.capture.direct.script import NotProved, listed
from stridewise.capture.direct.tensors import Known
from stridewise.capture.direct.world import World
from stridewise.eager.autograd.history import requires_grad
from stridewise.eager.storage import Storage
from stridewise.eager.tensor import Tensor, wrap


class Rebuilder:
    def __init__(self, world: World, fresh: dict[Storage, str]) -> None:
        self.world, self.script = world, world.script
        self.fresh = fresh  # The storages that the graph makes, and their variables.
        self.built: dict[int, str] = {}
        self.tensors: list[Tensor] = []
        self._counters: dict[
            int, str
        ] = {}  # A tensor that has the counter, by the counter's identity.

    def build(self, value: Any) -> str:
        if natives.is_singleton(value) or natives.is_scalar(value):
            return self.script.constant(value)
        name = self.world.variables.get(id(value)) or self.built.get(id(value))
        if name is None:
            name = self.built[id(value)] = self._build_new(value)
        return name

    def _build_new(self, value: Any) -> str:
        kind, script = type(value), self.script
        if kind is Tensor:
            return self._tensor(value)
        if kind is list:
            return script.compute(f"[{listed(map(self.build, value))}]")
        if kind is dict:
            pairs = [f"{self.build(key)}: {self.build(item)}" for key, item in value.items()]
            return script.compute(f"{{{listed(pairs)}}}")
        if isinstance(value, tuple) and not hasattr(value, "__dict__"):
            items = f"({listed(map(self.build, value))})"
            is_plain = kind is tuple
            return script.compute(
                items if is_plain else f"tuple.__new__({script.constant(kind)}, {items})"
            )
        if id(kind) in self.world.variables and all(map(_is_only_a_dict, kind.__mro__[:-1])):
            name = script.compute(f"object.__new__({script.constant(kind)})")
            script.statements.append(f"{name}.__dict__.update({self._build_new(vars(value))})")
            return name
        raise NotProved(f"it returns a {kind.__name__}, which cannot be built again")

    def _tensor(self, tensor: Tensor) -> str:
        if vars(tensor) or tensor.grad is not None:
            raise NotProved("it returns a tensor that has attributes or a gradient of its own")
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
        relatives = self.world.tensors.by_storage.get(tensor._storage, [])
        return max(relatives, key=lambda known: known.counter is tensor._writes, default=None)

    def held(self, tensor: Tensor) -> str:
        """An alias for the tape. Unlike a result, it may be a constant that all calls share."""
        is_constant = tensor._storage not in self.fresh and self.relative_of(tensor) is None
        return self.script.constant(tensor) if is_constant else self.alias(tensor)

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


def _is_only_a_dict(cls: type) -> bool:
    has_more = vars(cls).get("__slots__") or "__del__" in vars(cls)
    return natives.is_written_in_python(cls) and not has_more
