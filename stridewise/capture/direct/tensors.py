"""Guards on tensors: their metadata, their place on the tape, and which share memory."""

from __future__ import annotations

from typing import Any

from stridewise.capture.direct.script import NotProved, Script, listed
from stridewise.eager.autograd.history import producer, requires_grad
from stridewise.eager.capturing.effects import Access
from stridewise.eager.core.state import TRANSFORM, local
from stridewise.eager.core.storage import WRITING, Storage
from stridewise.eager.core.tensor import Tensor

PLAIN, VARIABLE, COMPUTED, UNUSUAL = range(4)


def standing(tensor: Tensor, recorder: object = None) -> int:
    """What a tensor is to autograd. It is unusual if lifted, hooked, or pending elsewhere."""
    history, storage, base = tensor._history, tensor._storage, tensor._base
    if storage.recorder not in (None, recorder) or storage.keys & TRANSFORM:
        return UNUSUAL
    if history is not None:
        hooks = history.hooks
        if history.restriction or history.after_accumulation or (hooks and hooks.transforms):
            return UNUSUAL
        if history.is_variable and history.edge is None:
            leaf = history.leaf and history.leaf()
            return UNUSUAL if leaf and leaf.notes else VARIABLE
    if producer(tensor) is not None:
        return COMPUTED
    return UNUSUAL if base is not None and requires_grad(base) else PLAIN


class Known:
    """A tensor that the guards find, as it was before the call."""

    def __init__(self, name: str, tensor: Tensor, storage_name: str) -> None:
        self.name, self.tensor, self.storage_name = name, tensor, storage_name
        self.storage, self.offset = tensor._storage, tensor._offset
        self.standing = standing(tensor, local.state.recorder)
        self.counter, self.version = tensor._write_counter(), tensor._version
        self.grad = gradient_of(tensor)
        self.accesses: set[Access] = set()  # To its gradient.
        self.metadata = _metadata(tensor)
        self.varying: frozenset[int] = frozenset()  # Which of its sizes and strides are symbols.
        self.was_shared = self.storage.sharing is not None and self.storage.sharing.is_live()

    @property
    def has_become_a_variable(self) -> bool:
        return self.standing == PLAIN and standing(self.tensor) == VARIABLE

    def offset_of(self, offset: int, script: Script) -> str:
        """An offset in the same storage, as an expression that follows this tensor's."""
        return f"{self.name}._offset + {script.sized(offset - self.offset)}"


def gradient_of(tensor: Tensor) -> Tensor | None:
    return tensor._history.grad if tensor._history else None


def _metadata(tensor: Tensor) -> tuple[Any, ...]:
    """All that a direct call could not change."""
    history = tensor._history
    place = tensor._storage, tensor._spec, tensor._offset, id(tensor._base), id(tensor._writes)
    return *place, history.edge if history else None


class TensorGuards:
    def __init__(self, script: Script) -> None:
        self._script = script
        self.known: dict[int, Known] = {}  # By the identity of the tensor.
        self.by_storage: dict[Storage, list[Known]] = {}
        self.has_backward_pass = False

    def add(self, name: str, tensor: Tensor, varying: frozenset[int]) -> None:
        """The spec of one whose sizes are `varying` is guarded once they are symbols."""
        script, spec = self._script, tensor._spec
        has_base = f"{name}._base {'is not' if tensor._base is not None else 'is'} None"
        is_alike = f".ndim == {spec.ndim}" if varying else f" is {script.sized(spec)}"
        script.require(f"{name}._spec{is_alike} and {has_base}")
        relatives = self.by_storage.setdefault(tensor._storage, [])
        storage = relatives[0].storage_name if relatives else script.look_up(f"{name}._storage")
        known = Known(name, tensor, storage)
        known.varying = varying
        if known.standing == UNUSUAL:
            raise NotProved("it uses a tensor that has hooks, or is a view made under no_grad")
        if relatives:
            offset = relatives[0].offset_of(known.offset, script)
            script.require(f"{name}._storage is {storage} and {name}._offset == {offset}")
        for other in relatives:
            shared = "is" if other.counter is known.counter else "is not"
            counters = f"{name}._write_counter() {shared} {other.name}._write_counter()"
            script.require(f"{name} is not {other.name} and {counters}")
            if other.counter is known.counter:  # The call may have written through that one.
                known.version = other.version
        is_same = f"{script.call(standing, name)} == {known.standing}"
        script.require(f"not {storage}.keys or {is_same}" if known.standing == PLAIN else is_same)
        relatives.append(known)
        self.known[id(tensor)] = known

    def note_gradient(self, tensor: Tensor, access: Access) -> Known | None:
        """Returns the tensor's record if the gradient that it had must now be guarded."""
        known = self.known.get(id(tensor))
        if known is None:
            return None
        is_first = not known.accesses
        known.accesses.add(access)
        return known if is_first and access is not Access.WRITE else None

    def guard_placement(self, tensor: Tensor) -> None:
        for known in self.by_storage.get(tensor._storage, [])[:1]:
            offset = f"{known.name}._offset == {known.offset}"
            size = f"{known.storage_name}.nbytes() == {known.storage.nbytes()}"
            self._script.require(f"{offset} and {size}")

    def finish(self) -> None:
        for known in self.known.values():
            stands = standing(known.tensor, known.storage.recorder) == known.standing
            is_unmoved = _metadata(known.tensor) == known.metadata
            if not (is_unmoved and (stands or known.has_become_a_variable)):
                raise NotProved("it changes a tensor's data, shape or place on the tape")
            if gradient_of(known.tensor) is not known.grad and not known.accesses - {Access.READ}:
                raise NotProved("it changes a gradient in a way that cannot be followed")
            if known.standing == COMPUTED and self.has_backward_pass:
                raise NotProved("its backward pass leads into a tape from outside the call")
            if Access.ACCUMULATE in known.accesses and Access.WRITE not in known.accesses:
                self._script.lock = WRITING  # Other threads may be adding to it too.
        names = [relatives[0].storage_name for relatives in self.by_storage.values()]
        if len(names) == 2:
            self._script.require(" is not ".join(names))
        elif len(names) > 2:
            self._script.require(f"len({{{listed(names)}}}) == {len(names)}")
