"""Nested values as JSON, with their tensors and arrays as safetensors entries.

`docs/checkpoints.md` specifies the format. Files that exist must open for ever: change what a
tag means, or add one, only together with `VERSION`.
"""

from __future__ import annotations

import base64
import json
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from stridewise.eager.core import dtypes
from stridewise.eager.core.storage import Storage
from stridewise.eager.core.tensor import wrap
from stridewise.eager.hints import Device, DType, Layout, Size, Tensor
from stridewise.eager.ops.quantized.grids import QScheme
from stridewise.eager.ops.quantized.tensor import QuantizedTensor, assemble
from stridewise.eager.ops.sparse import constructors as sparse
from stridewise.eager.ops.sparse.tensor import SparseTensor
from stridewise.eager.runtime.memory import Array
from stridewise.nn.parameter import Buffer, Parameter
from stridewise.serialization.container import METADATA, Entry
from stridewise.serialization.storages import (
    CorruptFile,
    MapLocation,
    blaming,
    counts,
    place,
    values_of,
    view_of,
)

# Version 2 adds what is quantized, and 3 what is sparse. A file gets the least that it needs.
VERSION = 3
VERSION_KEY, TREE_KEY, TENSORS_KEY = "stridewise.version", "stridewise.tree", "stridewise.tensors"

COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": Size}
MAPPINGS: dict[str, type] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
DEFAULTS: dict[str, type] = {kind.__name__: kind for kind in (int, float, list, dict, set)}
# Values that are written as one string: the type, how to write it and how to read it.
ATOMS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "int": (int, hex, lambda text: int(text, 16)),
    "float": (float, repr, float),
    "complex": (complex, repr, complex),
    "bytes": (bytes, lambda data: base64.b64encode(data).decode(), base64.b64decode),
    "dtype": (DType, lambda dtype: dtype.name, dtypes.named),
    "device": (Device, str, Device),
    "qscheme": (QScheme, lambda scheme: scheme.name, QScheme.__getitem__),
}
TAGS = {kind: tag for tag, kind in (COLLECTIONS | MAPPINGS).items()}
TAGS |= {atom[0]: tag for tag, atom in ATOMS.items()}

Path = tuple[Any, ...]  # The keys and positions that lead to a value.


class NotPlainData(TypeError):
    """Only a pickle can hold the value."""


def flatten(value: object) -> tuple[dict[str, str], dict[str, Array]]:
    """A file's metadata and entries."""
    encoder = _Encoder()
    try:
        tree = json.dumps(encoder.encode(value, ()), separators=(",", ":"))
    except RecursionError:
        raise NotPlainData(
            "cannot save as safetensors a value that contains itself or is nested so deeply"
        ) from None
    tensors = json.dumps(encoder.store_tensors(), separators=(",", ":"))
    metadata = {VERSION_KEY: str(encoder.version), TREE_KEY: tree, TENSORS_KEY: tensors}
    return metadata, encoder.arrays


def rebuild(metadata: dict[str, str], entries: dict[str, Entry], map_location: MapLocation) -> Any:
    """What was saved; for a safetensors file from elsewhere, a dict of its tensors."""
    data = {name: place(entry.data, "cpu", map_location) for name, entry in entries.items()}
    if VERSION_KEY not in metadata:
        return {
            name: view_of(data[name], _tensor_dtype(name, entry), entry.shape)
            for name, entry in entries.items()
        }
    with blaming("its description"):
        if not 1 <= (version := int(metadata[VERSION_KEY])) <= VERSION:
            raise CorruptFile(
                f"it has format version {version}, and this Stridewise reads up to {VERSION}; "
                "a newer release may read it"
            )
        tensors = [_rebuild_tensor(record, data) for record in json.loads(metadata[TENSORS_KEY])]
        return _Decoder(tensors, entries).decode(json.loads(metadata[TREE_KEY]))


class _Encoder:
    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self._tensors: dict[Tensor, tuple[int, Path]] = {}
        self._records: dict[Tensor, list[Any]] = {}  # Of sparse tensors.
        self.version = 1  # The first that has all that was encoded.

    def encode(self, value: Any, path: Path) -> Any:
        kind, tag = type(value), TAGS.get(type(value))
        if _is_native(value):
            return value
        if kind in (QuantizedTensor, QScheme) or (kind is DType and value in dtypes.QUANTIZED):
            self.version = max(self.version, 2)
        if tag in ATOMS:
            return {tag: ATOMS[tag][1](value)}
        if kind is list or tag in COLLECTIONS:
            items = [self.encode(item, (*path, at)) for at, item in enumerate(value)]
            return items if kind is list else {tag: items}
        if kind is OrderedDict and vars(value):  # A state dict has its modules' versions there.
            return {"attributed": [self._pairs(value, path), self._pairs(vars(value), path)]}
        if tag in MAPPINGS:
            return {tag: self._pairs(value, path)}
        if kind is defaultdict and value.default_factory in DEFAULTS.values():
            return {"default_dict": [value.default_factory.__name__, self._pairs(value, path)]}
        if kind in (Tensor, Parameter, Buffer):
            return {"tensor": self._position(value, path)}
        if kind is QuantizedTensor:
            return {"quantized": self._quantized(value, path)}
        if isinstance(value, SparseTensor):
            return {"sparse": self._sparse(value, path)}
        if (kind is np.ndarray or isinstance(value, np.generic)) and is_plain(value.dtype):
            array = np.asarray(value)
            name = array.dtype.name if array.dtype.name in dtypes.EXTENSIONS else array.dtype.str
            record = [self._add_entry(path, array), name, array.shape]
            return {"array" if kind is np.ndarray else "scalar": record}
        if (kind.__module__, kind.__name__) == ("argparse", "Namespace"):
            return {"namespace": self._pairs(vars(value), path)}
        raise _unsupported(value, path)

    def _position(self, tensor: Tensor, path: Path) -> int:
        return self._tensors.setdefault(tensor, (len(self._tensors), path))[0]

    def _quantized(self, tensor: QuantizedTensor, path: Path) -> list[int | None]:
        """No entry has the tensor's own name, or other readers would take levels for values."""
        scale, zero_point, axis = tensor._grid
        parts = {"int_repr": tensor._levels, "scale": scale, "zero_point": zero_point}
        return [*[self._position(part, (*path, name)) for name, part in parts.items()], axis]

    def _sparse(self, tensor: SparseTensor, path: Path) -> list[Any]:
        self.version = 3
        if tensor not in self._records:
            layout, shape, is_coalesced, *parts = sparse.disassemble(tensor)
            names = ["indices"] if tensor.is_sparse else ["compressed_indices", "plain_indices"]
            places = [
                self._position(x, (*path, name)) for x, name in zip(parts, [*names, "values"])
            ]
            is_parameter = isinstance(tensor, Parameter)
            self._records[tensor] = [layout.name, shape, is_coalesced, is_parameter, places]
        return self._records[tensor]

    def _pairs(self, mapping: dict[Any, Any], path: Path) -> list[list[Any]]:
        return [[self.encode(k, path), self.encode(v, (*path, k))] for k, v in mapping.items()]

    def _add_entry(self, path: Path, array: Array) -> str:
        """Entries are named by their paths, so other readers see a state dict under its keys."""
        name = wanted = ".".join(map(str, path)).encode(errors="replace").decode() or "value"
        while name in self.arrays or name == METADATA:
            wanted = name = f"{wanted}#{len(self.arrays)}"
        self.arrays[name] = array
        return name

    def store_tensors(self) -> list[dict[str, Any]]:
        """Give each storage an entry, and describe each tensor as a view of one."""
        groups: dict[Storage, list[Tensor]] = defaultdict(list)
        for tensor in self._tensors:
            groups[tensor._storage].append(tensor)
        records = {}
        for group in groups.values():
            views = [tensor.detach() for tensor in group]
            if len(views) == 1 and views[0]._spec.span > views[0].numel():
                views = [views[0].contiguous()]  # A column is not worth its whole matrix.
            name, start = (None, 0) if views[0].is_meta else self._store(group, views)
            for tensor, view in zip(group, views):
                records[tensor] = _describe(tensor, view, name, start)
        return [records[tensor] for tensor in self._tensors]

    def _store(self, group: list[Tensor], views: list[Tensor]) -> tuple[str, int]:
        """Store the bytes that the views reach. Returns the entry, and its start in the storage."""
        reached = [byte_range(view) for view in views if view.numel()] or [(0, 0)]
        start, end = min(first for first, _ in reached), max(last for _, last in reached)
        start -= start % max(view.element_size() for view in views)
        for tensor, view in zip(group, views):
            if view.is_contiguous() and byte_range(view) == (start, end):
                return self._add_entry(self._tensors[tensor][1], values_of(view)), start
        raw = wrap(views[0]._storage, views[0]._spec.new((end - start,), dtypes.uint8), start)
        return self._add_entry((f"storage:{len(self.arrays)}",), values_of(raw)), start


class _Decoder:
    def __init__(self, tensors: list[Tensor], entries: dict[str, Entry]) -> None:
        self._tensors, self._entries = dict(enumerate(tensors)), entries
        self._wrappers: dict[tuple[Any, ...], Tensor] = {}  # By the positions of their parts.

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return list(map(self.decode, node))
        if not isinstance(node, dict):
            return node
        ((tag, body),) = node.items()
        if tag in ATOMS:
            return ATOMS[tag][2](body)
        if tag in COLLECTIONS:
            return COLLECTIONS[tag](map(self.decode, body))
        if tag in MAPPINGS:
            return MAPPINGS[tag](self._pairs(body))
        return self._decode_special(tag, body)

    def _decode_special(self, tag: str, body: Any) -> Any:
        match tag:
            case "tensor":
                return self._tensors[body]
            case "quantized":
                levels, scale, zero_point = [self._tensors[at] for at in body[:-1]]
                tensor = assemble(levels, scale, zero_point, axis=body[-1])
                return self._wrappers.setdefault(tuple(body), tensor)
            case "sparse":
                return self._wrappers.setdefault(tuple(body[-1]), self._sparse(*body))
            case "attributed":
                mapping = OrderedDict(self._pairs(body[0]))
                vars(mapping).update(self._pairs(body[1]))
                return mapping
            case "default_dict":
                return defaultdict(DEFAULTS[body[0]], self._pairs(body[1]))
            case "array" | "scalar":
                name, dtype, shape = body
                elements = self._entries[name].data.view(plain_dtype(dtype))
                array = elements.reshape(counts(shape, "an array's sizes"))
                return array if tag == "array" else array[()]
            case "namespace":
                import argparse

                return argparse.Namespace(**self._pairs(body))
        raise CorruptFile(f"its description has the unknown tag {tag!r}")

    def _sparse(
        self, layout: str, shape: Any, is_coalesced: Any, is_parameter: Any, places: list[int]
    ) -> Tensor:
        parts = [self._tensors[at] for at in places]
        tensor = sparse.assemble(Layout[layout], counts(shape, "sizes"), is_coalesced, *parts)
        return Parameter(tensor, tensor.requires_grad) if is_parameter else tensor

    def _pairs(self, pairs: list[list[Any]]) -> dict[Any, Any]:
        return {self.decode(key): self.decode(value) for key, value in pairs}


def is_plain(dtype: np.dtype[Any]) -> bool:
    """Whether the elements are nothing but their bytes. An array of objects holds addresses."""
    return dtype.kind in "biufcmMSU" or dtypes.counterpart(dtype) is not None


def plain_dtype(name: object) -> np.dtype[Any]:
    is_name = isinstance(name, str) and name.lstrip("<>|")[:1].isalpha()
    if not (is_name and is_plain(dtype := dtypes.numpy_named(str(name)))):
        raise CorruptFile("it holds a NumPy array of objects or records")
    return dtype


def _is_native(value: object) -> bool:
    """Whether every JSON reader would get the value back."""
    if type(value) is float:
        return math.isfinite(value)
    return abs(value) < 2**53 if type(value) is int else type(value) in (str, bool, type(None))


def _unsupported(value: object, path: Path) -> NotPlainData:
    where = "obj" + "".join(f"[{key!r}]" for key in path)
    has_state = hasattr(value, "state_dict")
    advice = "save its state_dict()" if has_state else "convert it to dicts, lists or tensors"
    return NotPlainData(
        f"cannot save {where}, of type {type(value).__name__}: a safetensors file holds only "
        f"data; {advice}, or pass format='pytorch'"
    )


def byte_range(view: Tensor) -> tuple[int, int]:
    size, spec = view.element_size(), view._spec
    return (view._offset * size, (view._offset + spec.span) * size) if spec.numel else (0, 0)


def _describe(tensor: Tensor, view: Tensor, entry: str | None, start: int) -> dict[str, Any]:
    return {
        "entry": entry,
        "dtype": view.dtype.name,
        "shape": view.shape,
        "strides": view.stride(),
        "offset": view._offset - start // view.element_size() if view.numel() else 0,
        "requires_grad": tensor.requires_grad,
        "parameter": isinstance(tensor, Parameter),
    }


def _rebuild_tensor(record: dict[str, Any], data: dict[str, Tensor]) -> Tensor:
    source = None if record["entry"] is None else data[record["entry"]]
    layout = record["shape"], record["strides"], record["offset"]
    tensor = view_of(source, dtypes.named(record["dtype"]), *layout)
    tensor = Parameter(tensor, False) if record["parameter"] else tensor
    return tensor.requires_grad_(bool(record["requires_grad"]))


def _tensor_dtype(name: str, entry: Entry) -> DType:
    try:
        return dtypes.from_numpy(entry.dtype)
    except TypeError:
        raise CorruptFile(f"{name!r} has the unsupported dtype {entry.dtype}") from None
