"""The stored form of a program: a safetensors file of weights, with the graphs as JSON.

docs/export.md describes it. Reading here checks only that each field is of its kind;
`_verification` checks what the fields say.
"""

from __future__ import annotations

import functools
import json
import os
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any, TypeVar

from stridewise.eager.capturing.source import SourceLine
from stridewise.eager.core.spec import make_spec
from stridewise.eager.core.tensor import Tensor, own
from stridewise.eager.runtime.backends import HOST
from stridewise.eager.runtime.memory import Array
from stridewise.export import _sharing, _sizes, _trees
from stridewise.export._contents import Case, Check, Contents, Input, Operation, Weight
from stridewise.export._verification import LARGEST, Invalid, verify
from stridewise.export._vocabulary import DTYPES, FORMS, SINCE
from stridewise.ir import index_maps, symbolic
from stridewise.ir.index_maps import Order, Shape
from stridewise.ir.symbolic import Atom, Index, Quotient, Symbol
from stridewise.serialization import container
from stridewise.serialization.storages import MOST_DIMENSIONS, CorruptFile, blaming, place, view_of

FORMAT = "stridewise.export"
# A file has the first that will do: weights that share memory need 2, and see `SINCE`.
VERSIONS = ("1", "2", "3", "4")
WEIGHT_KINDS = ("parameter", "buffer", "constant")
T = TypeVar("T")


def checksum(text: str, arrays: Iterable[Array]) -> str:
    """Of the program's text, and then of its entries' bytes in the order in which it names them."""
    total = zlib.crc32(text.encode())
    for array in arrays:
        total = zlib.crc32(array.reshape(-1).view("uint8"), total)
    return f"{total:08x}"


def write(contents: Contents, extra_files: Mapping[str, str], file: IO[bytes]) -> None:
    tensors, views = contents.tensors, dict[str, dict[str, Any]]()
    for number, group in enumerate(x for x in _sharing.groups_of(tensors) if len(x) > 1):
        tensors[entry := f"memory:{number}"], starts = _sharing.memory_of(group)
        views |= {name: _view_json(x, entry, starts[name]) for name, x in group.items()}
    document = _document(contents, views) | {"extra_files": extra_files}
    text = json.dumps(document, separators=(",", ":"))
    arrays = {
        name: tensors[name].contiguous()._read("save() needs the values of a weight")
        for name in _entry_names(document)
    }
    needed = [SINCE.get(x.op, 1) for case in contents.cases for x in case.operations]
    metadata = {
        "format": FORMAT,
        "version": str(max([2 if views else 1, *needed])),
        "program": text,
    }
    metadata["checksum"] = checksum(text, arrays.values())
    header, parts = container.lay_out(metadata, arrays)
    for part in (header, *parts):
        container.write_all(file, part)
    file.flush()


def _order_json(whole: Tensor) -> dict[str, Any]:
    return {"order": index_maps.order_of(whole.shape, whole.stride())}


def _view_json(view: Tensor, entry: str, start: int) -> dict[str, Any]:
    return {
        "memory": entry,
        "dtype": view.dtype.name,
        "shape": view.shape,
        "strides": view.stride(),
        "offset": start // view.element_size(),
    }


def _entry_names(document: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys(x.get("memory", name) for name, x in document["weights"].items()))


def _document(contents: Contents, views: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    return {
        "dims": [
            {"name": symbol.name, "min": values[0], "max": values[-1], "example": symbol.hint}
            for symbol, values in contents.region.items()
        ],
        "arguments": contents.arguments,
        "inputs": [
            {"name": name, "shape": _json(shape), "dtype": dtype.name}
            for name, shape, dtype in contents.inputs
        ],
        "result": contents.result,
        "weights": {
            name: {"kind": kind, **(views.get(name) or _order_json(x)), "aliases": more}
            for name, (kind, x, more) in contents.weights.items()
        },
        "graphs": list(map(_graph_json, contents.cases)),
    }


def _graph_json(case: Case) -> dict[str, Any]:
    return {
        "ranges": {symbol.name: [values[0], values[-1]] for symbol, values in case.region.items()},
        "operations": list(map(_operation_json, case.operations)),
        "outputs": case.outputs,
        "writes": case.writes,
        "checks": [check._asdict() for check in case.checks],
    }


def _operation_json(operation: Operation) -> dict[str, Any]:
    op, inputs, shape, dtype, order, attrs, source = operation
    fields = {"op": op, "inputs": inputs, "shape": _json(shape), "dtype": dtype.name}
    if order != index_maps.natural_order(shape):
        fields["order"] = order
    if source is not None:  # Without its folder, which is nobody else's business.
        fields["source"] = [os.path.basename(source.file), source.line]
    return fields | {name: _json(value) for name, value in attrs.items()}


def _json(value: Any) -> Any:
    if isinstance(value, symbolic.Polynomial):
        return [[factor, *map(_atom_json, term)] for term, factor in value.terms.items()]
    return list(map(_json, value)) if isinstance(value, tuple) else value


def _atom_json(atom: Atom) -> Any:
    if isinstance(atom, Quotient):
        return {"divide": _json(atom.dividend), "by": atom.divisor}
    return atom.text({})


def read(
    file: IO[bytes], size: int, opening: bytes, is_whole_file: bool
) -> tuple[Contents, dict[str, str]]:
    """The verified program, and the extra files."""
    if not container.is_opening(opening):
        raise CorruptFile("it is not a program that stridewise.export.save wrote")
    metadata, entries = container.read(file, size, is_whole_file)
    if metadata.get("format") != FORMAT:
        raise CorruptFile("it holds no exported program; stridewise.load reads checkpoints")
    if (version := metadata.get("version")) not in VERSIONS:
        known = ", ".join(VERSIONS)
        raise CorruptFile(f"its format has version {version}, and this release reads {known}")
    with blaming("its program"):
        document = json.loads(metadata["program"])
        stored = [entries[name].data for name in _entry_names(document)]
        if metadata["checksum"] != checksum(metadata["program"], stored):
            raise CorruptFile("it is damaged: its checksum does not match its contents")
        contents = _Reader(document).contents(entries)
        extra_files = {name: _of(str, text) for name, text in document["extra_files"].items()}
        try:
            verify(contents)
        except Invalid as error:
            raise CorruptFile(f"its program is invalid: {error}") from None
    return contents, extra_files


def _of(kind: type[T], value: Any) -> T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, but found {str(value)[:40]}")
    return value


def _count(value: Any) -> int:
    if not 0 <= _of(int, value) <= LARGEST:
        raise ValueError(f"{value} is negative or too large")
    return int(value)


def _counts(values: Any) -> tuple[int, ...]:
    return tuple(map(_count, _of(list, values)))


def _order(stored: Any, shape: Shape) -> Order:
    return index_maps.natural_order(shape) if stored is None else _counts(stored)


def _tree(tree: Any) -> _trees.Tree:
    kind, items, keys = tree["kind"], list(map(_tree, tree.get("items", ()))), tree.get("keys", ())
    if not all(type(each) in _trees.PLAIN for each in (tree.get("value"), *keys)):
        raise TypeError("a value or a key is not plain")
    if kind in ("tensor", "value") and items:
        raise TypeError(f"a {kind} has items")
    numbers = map(_count, _trees.tensor_numbers(tree))
    _trees.rebuild(tree, dict.fromkeys(numbers))  # This fails if a field is missing.
    return _of(dict, tree)


def _check(fields: dict[str, Any]) -> Check:
    failed, culprit = _count(fields["failed"]), _count(fields["culprit"])
    return Check(failed, culprit, _of(str, fields["error"]), _of(str, fields["message"]))


def _weights(stored: dict[str, Any], entries: dict[str, container.Entry]) -> dict[str, Weight]:
    memory = functools.cache(lambda entry: place(entries[entry].data, "cpu", None))
    weights = {}
    for name, fields in stored.items():
        if fields["kind"] not in WEIGHT_KINDS:
            raise ValueError(f"there is no kind of weight called {fields['kind']!r}")
        if "memory" in fields:
            layout = fields["shape"], fields["strides"], fields["offset"]
            tensor = view_of(memory(fields["memory"]), DTYPES[fields["dtype"]], *layout)
        else:
            tensor = _whole_entry(fields, entries[name])
        aliases = tuple([_of(str, alias) for alias in _of(list, fields["aliases"])])
        weights[name] = Weight(fields["kind"], tensor, aliases)
    return weights


def _whole_entry(fields: dict[str, Any], entry: container.Entry) -> Tensor:
    order = _order(fields["order"], entry.shape)
    if tuple(sorted(order)) != index_maps.natural_order(entry.shape):
        raise ValueError(f"{list(order)} is no order for the shape {list(entry.shape)}")
    strides = [symbolic.hint(each) or 1 for each in index_maps.dense_strides(entry.shape, order)]
    try:
        spec = make_spec(entry.shape, DTYPES[entry.dtype.name], strides=strides)
    except RuntimeError as error:
        raise ValueError(error) from None
    array = HOST.conform(entry.data.view(entry.dtype).reshape(entry.shape), spec, ())
    return own(array, spec)


class _Reader:
    """Builds a program from its JSON."""

    def __init__(self, document: dict[str, Any]) -> None:
        self.document = document
        self.region: dict[Symbol, range] = {}
        for dim in document["dims"]:
            example, least, most = (_count(dim[key]) for key in ("example", "min", "max"))
            if not _of(str, dim["name"]).isidentifier():
                raise ValueError(f"a dimension is called {dim['name']!r}")
            self.region[Symbol(dim["name"], example, least, most)] = range(least, most + 1)
        self.symbols = {symbol.name: symbol for symbol in self.region}
        self.attrs: dict[str, Callable[[Any], Any]] = {
            **dict.fromkeys(("number", "dim", "groups", "group", "per_word"), _count),
            "least": lambda number: _of(int, number),
            **dict.fromkeys(("dims", "stride", "padding", "dilation"), _counts),
            **dict.fromkeys(("size", "offset"), self.size),
            "strides": self.sizes,
            "name": lambda name: _of(str, name),
            **dict.fromkeys(
                ("accumulate", "causal", "descending", "finds_nan"), lambda flag: _of(bool, flag)
            ),
            **dict.fromkeys(("scale", "fill"), lambda number: _of(float, number)),
            "value": lambda value: value,
        }

    def contents(self, entries: dict[str, container.Entry]) -> Contents:
        document = self.document
        return Contents(
            self.region,
            {name: _tree(tree) for name, tree in document["arguments"].items()},
            [
                Input(_of(str, each["name"]), self.sizes(each["shape"]), DTYPES[each["dtype"]])
                for each in document["inputs"]
            ],
            _tree(document["result"]),
            _weights(document["weights"], entries),
            list(map(self.case, document["graphs"])),
        )

    def case(self, fields: dict[str, Any]) -> Case:
        ends = {symbol: _counts(fields["ranges"][symbol.name]) for symbol in self.region}
        return Case(
            {symbol: range(least, most + 1) for symbol, (least, most) in ends.items()},
            list(map(self.operation, fields["operations"])),
            list(_counts(fields["outputs"])),
            [(target, value) for target, value in map(_counts, fields["writes"])],
            list(map(_check, fields["checks"])),
        )

    def operation(self, fields: dict[str, Any]) -> Operation:
        op, shape, source = fields["op"], self.sizes(fields["shape"]), fields.get("source")
        if op not in FORMS:
            raise CorruptFile(f"it has the unknown operation {str(op)[:40]!r}")
        return Operation(
            op,
            _counts(fields["inputs"]),
            shape,
            DTYPES[fields["dtype"]],
            _order(fields.get("order"), shape),
            {name: self.attrs[name](fields[name]) for name in FORMS[op].attrs},
            None if source is None else SourceLine(_of(str, source[0]), _count(source[1])),
        )

    def sizes(self, stored: Any) -> Shape:
        if len(_of(list, stored)) > MOST_DIMENSIONS:
            raise ValueError(f"a shape has {len(stored)} dimensions")
        return tuple(map(self.size, stored))

    def size(self, stored: Any) -> Index:
        if type(stored) is int:
            return stored
        terms = (
            symbolic.product([_of(int, factor), *map(self.atom, atoms)])
            for factor, *atoms in _of(list, stored)
        )
        return symbolic.total(terms)

    def atom(self, stored: Any) -> Index:
        if isinstance(stored, str):
            return self.symbols[stored].index
        return _sizes.quotient(self.size(stored["divide"]), _count(stored["by"]))
