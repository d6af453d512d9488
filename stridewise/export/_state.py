"""The tensors that a model holds: naming them as weights, and leaving the model as it was."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Iterator
from typing import Any

from stridewise.eager.core.spec import Spec
from stridewise.eager.core.state import local, recording
from stridewise.eager.core.storage import Storage
from stridewise.eager.core.tensor import Tensor, wrap
from stridewise.export import _sharing
from stridewise.export._contents import Weight
from stridewise.export._signature import refuse_unstorable
from stridewise.nn.modules.base.members import TABLES
from stridewise.nn.modules.module import Module
from stridewise.nn.parameter import Parameter

DEEPEST = 4  # How far into an attribute's containers tensors are looked for.


def _contents(value: Any, path: str, depth: int = DEEPEST) -> Iterator[tuple[str, Any]]:
    """A value and all that it contains, each with a dotted path."""
    yield path, value
    if depth and isinstance(value, (tuple, list, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, (Tensor, tuple, list, dict)):
                yield from _contents(item, f"{path}.{key}", depth - 1)


class ModelState:
    """The attributes of a module and its children, as they were before any call."""

    def __init__(self, model: object) -> None:
        root = getattr(model, "__self__", model)
        root = root if isinstance(root, Module) else Module()
        self._modules = list(root.named_modules(remove_duplicate=False))
        held = [value for _, value in self._attributes()]
        held += [vars(module)[table] for _, module in self._modules for table in TABLES]
        held += [vars(module) for _, module in self._modules]
        self._containers = [
            (each, dict(each) if isinstance(each, dict) else list(each))
            for each in held
            if isinstance(each, (dict, list))
        ]
        self.tensors = self.tensors_now()
        # Handles on the memory that each had, whatever its `.data` is set to.
        self.originals = {n: wrap(x._storage, x._spec, x._offset) for n, x in self.tensors.items()}
        self._separated: list[tuple[Module, str, Tensor]] = []
        self.kinds = dict.fromkeys(self.tensors, "constant")
        for prefix, module in self._modules:
            saved = module._buffers.keys() - module._non_persistent_buffers_set
            for kind, names in (("parameter", module._parameters), ("buffer", saved)):
                self.kinds.update({f"{prefix}.{name}".lstrip("."): kind for name in names})

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        for prefix, module in self._modules:
            for name, value in vars(module).items():
                if name not in TABLES:
                    yield from _contents(value, f"{prefix}.{name}".lstrip("."))

    def tensors_now(self) -> dict[str, Tensor]:
        return {name: value for name, value in self._attributes() if isinstance(value, Tensor)}

    def separate(self, name: str) -> bool:
        """Give an attribute memory of its own in every call. False if it is inside a container."""
        prefix, _, attribute = name.rpartition(".")
        owner = dict(self._modules).get(prefix)
        if owner is None:
            return False
        self.originals[name] = self.originals[name].clone()
        self.tensors[name] = self.originals[name].detach()
        if self.kinds[name] == "parameter":
            self.tensors[name] = Parameter(self.tensors[name], requires_grad=False)
        self._separated.append((owner, attribute, self.tensors[name]))
        return True

    def prepare(self) -> None:
        """Make the model ready for a call, after which it must be restored."""
        for owner, attribute, tensor in self._separated:
            setattr(owner, attribute, tensor)

    def restore(self) -> None:
        for container, saved in self._containers:
            if isinstance(container, list):
                container[:] = saved
            elif container or saved:
                container.clear()
                container.update(saved)
        for tensor, original in zip(self.tensors.values(), self.originals.values()):
            if (tensor._storage, tensor._spec) != (original._storage, original._spec):
                tensor._point_at(original)


class Weights:
    """Copies of the tensors from outside a call, under names that all its traces agree on."""

    def __init__(self, state: ModelState) -> None:
        self.found: dict[str, Weight] = {}
        self._named: dict[Storage, list[tuple[str, Tensor]]] = {}
        self._origins: dict[str, Tensor] = {}  # Of those that are the model's memory.
        self._unnamed = weakref.WeakKeyDictionary[Storage, dict[Spec, str]]()
        names: dict[tuple[Any, ...], list[str]] = {}
        # Members first: a list of the same tensors, as a recurrent layer has, does not name them.
        for name in sorted(state.tensors, key=lambda name: state.kinds[name] == "constant"):
            x = state.tensors[name]
            names.setdefault((x._storage, x._spec, x._offset), []).append(name)
        for (storage, spec, _), (name, *others) in names.items():
            tensor, kind = state.originals[name], state.kinds[name]
            self._named.setdefault(storage, []).extend([(name, tensor)] * spec.is_dense)
            if kind != "constant":
                aliases = [each for each in others if state.kinds[each] != "constant"]
                self._keep(name, kind, tensor, tuple(aliases))

    def is_of_model(self, storage: Storage) -> bool:
        return storage in self._named

    def covering(self, storage: Storage, seen: Spec, start: int, end: int) -> tuple[str, int]:
        """The name of a weight that has these elements of a storage, and where it starts there."""
        for name, tensor in self._named.get(storage, ()):
            first = tensor._offset
            if tensor.dtype is seen.dtype and first <= start and end <= first + tensor._spec.span:
                self._keep(name, "constant", tensor)
                return name, first
        spec = seen.new((storage.nbytes() // seen.dtype.itemsize,))
        known = self._unnamed.setdefault(storage, {})
        if spec not in known:
            # A call makes its literals anew each time, so they are known by their contents.
            digest = hashlib.blake2b(storage.bytes(), digest_size=8)
            serial = len(self.found) if self.is_of_model(storage) else None  # It may be written.
            digest.update(repr((spec, serial)).encode())
            known[spec] = f"constant.{digest.hexdigest()}"
            self._keep(known[spec], "constant", wrap(storage, spec))
        return known[spec], 0

    def kept(self, used: set[str], written: set[Any]) -> dict[str, Weight]:
        """The weights that graphs use, and the rest of the state dict.

        A graph takes a memory under one name, but the next graph, or the state dict, may have
        another for it. So where that memory can change, the copies share it as the model's do.
        """
        members = {name for name, weight in self.found.items() if weight.kind != "constant"}
        kept = {name: x for name, x in self.found.items() if name in used or name in members}
        origins = {name: x for name, x in self._origins.items() if name in kept and x.numel()}
        for group in _sharing.groups_of(origins):
            pairs = ((a, b) for a in used & group.keys() for b in group if a != b)
            overlaps = any(_sharing.may_overlap(group[a], group[b]) for a, b in pairs)
            if overlaps and any(name in members or name in written for name in group):
                for name, view in _sharing.copied(group).items():
                    kept[name] = kept[name]._replace(tensor=view)
        return kept

    def _keep(self, name: str, kind: str, tensor: Tensor, aliases: tuple[str, ...] = ()) -> None:
        if name not in self.found:
            refuse_unstorable(name, tensor)
            if self.is_of_model(tensor._storage):
                self._origins[name] = tensor
            with recording(local.state, None):
                self.found[name] = Weight(kind, tensor.detach().clone(), aliases)
