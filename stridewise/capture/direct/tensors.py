"""Guards on tensors: their metadata, their place on the tape, and which share memory."""

from __future__ import annotations

from typing import Any

from stridewise.capture.direct.script import Script, listed
from stridewise.eager.autograd.history import producer, requires_grad
from stridewise.eager.state import TRANSFORM
from stridewise.eager.storage import Storage
from stridewise.eager.tensor import Tensor

PLAIN, VARIABLE, COMPUTED, UNUSUAL = range(4)


def standing(tensor: Tensor) -> int:
    """What a tensor is to autograd. One that is pending, lifted or has hooks is unusual."""
    history = tensor._history
    if tensor._storage.recorder is not None or tensor._storage.keys & TRANSFORM:
        return UNUSUAL
    if history is None:
        return COMPUTED if tensor._base is not None and requires_grad(tensor) else PLAIN
    if (
        history.restriction
        or history.after_accumulation
        or (history.hooks and history.hooks.transforms)
    ):
        return UNUSUAL
    if history.is_variable and history.edge is None:
        return VARIABLE
    return PLAIN if producer(tensor) is None else COMPUTED


class Known:
    """A tensor that the guards find, as it was when they were written."""

    def __init__(self, name: str, tensor: Tensor, storage_name: str) -> None:
        self.name, self.tensor, self.storage_name = name, tensor, storage_name
        self.storage, self.offset, self.standing = tensor._storage, tensor._offset, standing(tensor)
        self.counter, self.version = tensor._write_counter(), tensor._version
        self.grad = tensor.grad
        self.edge = tensor._history.edge if tensor._history else None

    def identity(self) -> tuple[Any, ...]:
        return self.storage, self.offset, id(self.counter), self.edge

    def offset_of(self, offset: int) -> str:
        """An offset in the same storage, as an expression that follows this tensor's."""
        return f"{self.name}._offset + {offset - self.offset}"


class TensorGuards:
    def __init__(self, script: Script) -> None:
        self._script = script
        self.known: list[Known] = []
        self.by_storage: dict[Storage, list[Known]] = {}

    def add(self, name: str, tensor: Tensor) -> None:
        script = self._script
        script.require(f"{name}._spec is {script.constant(tensor._spec)}")
        relatives = self.by_storage.setdefault(tensor._storage, [])
        storage = relatives[0].storage_name if relatives else script.look_up(f"{name}._storage")
        known = Known(name, tensor, storage)
        if relatives:
            offset = relatives[0].offset_of(known.offset)
            script.require(f"{name}._storage is {storage} and {name}._offset == {offset}")
        for other in relatives:
            shared = "is" if other.counter is known.counter else "is not"
            counters = f"{name}._write_counter() {shared} {other.name}._write_counter()"
            script.require(f"{name} is not {other.name} and {counters}")
        is_same = f"{script.call(standing, name)} == {known.standing}"
        script.require(f"not {storage}.keys or {is_same}" if known.standing == PLAIN else is_same)
        relatives.append(known)
        self.known.append(known)

    def require_distinct(self) -> None:
        names = [relatives[0].storage_name for relatives in self.by_storage.values()]
        if len(names) == 2:
            self._script.require(" is not ".join(names))
        elif len(names) > 2:
            self._script.require(f"len({{{listed(names)}}}) == {len(names)}")
