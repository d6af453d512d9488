"""A watched call as straight-line code: its operators, and its arithmetic on sizes."""

from __future__ import annotations

import dataclasses
import enum
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, GeneratorType
from typing import Any

from stridewise.capture.direct import cpython, natives
from stridewise.capture.direct.script import NotProved
from stridewise.eager import pytree
from stridewise.eager.capturing.effects import Varying
from stridewise.eager.capturing.source import SourceLine
from stridewise.eager.core.spec import Size
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.runtime.generator import Generator

MOST_STATEMENTS = 200_000


class NeedsConstants(NotProved):
    """The call does something that a program cannot. It may still be direct at fixed sizes."""


class Name:
    """A tensor or a number in a program."""

    __slots__ = ()


@dataclasses.dataclass(slots=True)
class Statement:
    """`result = function(*args, **kwargs)`, in trees that have names among their leaves.

    A leaf of the result that is not a new name says what must come out there.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    line: SourceLine | None
    modes: tuple[Any, ...] | None = None  # Only for an operator.
    effects_before: int = 0
    dropped_before: list[Name] = dataclasses.field(default_factory=list)
    result: Any = None


_SIZE = pytree.TUPLE._replace(unflatten=lambda items, _: Size(items))
_SLICE = pytree.TUPLE._replace(
    children=lambda x: (x.start, x.stop, x.step), unflatten=lambda items, _: slice(*items)
)
_NODES = {list: pytree.LIST, tuple: pytree.TUPLE, dict: pytree.DICT, Size: _SIZE, slice: _SLICE}
_LEAVES = frozenset({Name, Tensor, int, float, bool, str, type(None)})
_TUPLE_ITERATOR = type(iter(()))
_CONSTANTS = (enum.Enum, type, FunctionType, Varying, Generator)


def nodes(value: Any) -> pytree.Node | None:
    """What operators take and give."""
    kind = type(value)
    is_named_tuple = kind not in _NODES and issubclass(kind, tuple) and hasattr(kind, "_fields")
    return pytree.NAMED_TUPLE if is_named_tuple else _NODES.get(kind)


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """`pytree.map_leaves`, with the trees that nearly all statements have done in place."""
    kind = type(tree)
    if kind in _LEAVES:
        return function(tree)
    if kind is tuple or kind is Size:
        return kind([function(x) if type(x) in _LEAVES else mapped(function, x) for x in tree])
    return pytree.map_leaves(function, tree, nodes)


def leaves_of(tree: Any) -> list[Any]:
    """`pytree.flatten`, likewise."""
    if type(tree) is tuple or type(tree) is Size:
        return [y for x in tree for y in ([x] if type(x) in _LEAVES else leaves_of(x))]
    return [tree] if type(tree) in _LEAVES else pytree.flatten(tree, nodes)


def contents(result: Any) -> Any:
    """Iterating a tensor gives a ready tuple's iterator, or a generator that is watched."""
    if type(result) is _TUPLE_ITERATOR:
        return result.__reduce__()[1][0]
    return None if type(result) is GeneratorType else result


class Program:
    """It holds no tensor, since one that is held when a graph runs must be stored."""

    def __init__(self, older: Mapping[int, object]) -> None:
        self.statements: list[Statement] = []
        self.given: dict[Name, int] = {}  # The identities of the tensors from before the call.
        self.inputs: dict[Name, tuple[str, Any]] = {}  # Numbers, and their names in the entry.
        self.variables: dict[int, Name] = {}  # By the identity of the number.
        self.originals: dict[int, tuple[Any, Any]] = {}  # Variables and shapes, and what was there.
        self.dropped_last: list[Name] = []  # By the time that the call returned.
        self._older = older
        self._tensors: dict[int, Name] = {}
        self._watched: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._dead: list[weakref.ref[Tensor]] = []
        self._dropped: list[Name] = []

    def variable(self, number: Any) -> Any:
        """An equal number that is no other's object, so that it is known wherever it goes."""
        fresh = cpython.distinct(number)
        self.variables[id(fresh)] = Name()
        self.originals[id(fresh)] = fresh, self.original_of(number)
        return fresh

    def original_of(self, value: Any) -> Any:
        """The object that the call would have had here if it were not watched."""
        return self.originals.get(id(value), (None, value))[1]

    def name_of(self, value: Any) -> Name | None:
        if not natives.is_tensor(type(value)):
            return self.variables.get(id(value))
        if self._dead:
            self._bury()
        if id(value) not in self._tensors and id(value) in self._older:
            self.given[self._add_tensor(value)] = id(value)
        return self._tensors.get(id(value))

    def add(
        self, function: Callable[..., Any], args: Any, kwargs: Any, line: SourceLine | None
    ) -> Statement:
        if len(self.statements) > MOST_STATEMENTS:
            raise NeedsConstants("it is too long to be followed with symbols")
        args = mapped(self._argument, tuple(args))
        kwargs = kwargs and mapped(self._argument, kwargs)
        self.statements.append(
            Statement(function, args, kwargs, line, dropped_before=self.dropped())
        )
        return self.statements[-1]

    def set_result(self, statement: Statement, result: Any) -> None:
        statement.result = mapped(self._result, contents(result))

    def dropped(self) -> list[Name]:
        """The tensors that have gone since the last statement."""
        self._bury()
        dropped, self._dropped = self._dropped, []
        return dropped

    def variables_in(self, value: Any) -> Iterator[Any]:
        return (each for each in leaves_of(value) if id(each) in self.variables)

    def _argument(self, value: Any) -> Any:
        if (name := self.name_of(value)) is not None:
            return name
        if isinstance(value, Tensor):
            raise NeedsConstants("it uses a tensor that no operator has made")
        return _constant(value)

    def _result(self, value: Any) -> Any:
        if (name := self.name_of(value)) is not None:
            return name
        return self._add_tensor(value) if natives.is_tensor(type(value)) else _constant(value)

    def _add_tensor(self, tensor: Tensor) -> Name:
        reference = weakref.ref(tensor, self._dead.append)
        self._watched[id(reference)] = reference, id(tensor)
        return self._tensors.setdefault(id(tensor), Name())

    def _bury(self) -> None:
        while self._dead:
            _, identity = self._watched.pop(id(self._dead.pop()))
            self._dropped.append(self._tensors.pop(identity))


class Unknown:
    """In place of an object that a program cannot hold."""

    def __init__(self, kind: type) -> None:
        self.kind = kind


def _constant(value: Any) -> Any:
    is_known = type(value) in natives.VALUES or issubclass(type(value), _CONSTANTS)
    return value if is_known or natives.is_pure(value) else Unknown(type(value))
