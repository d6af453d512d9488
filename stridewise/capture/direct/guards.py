"""Guards on what a call has read, and a record of what it has written.

An object that is older than the call can only be reached by reading it from somewhere, and each
such read gives it a `Source`. So an object without one was made by the call, and needs no guard.
Nothing here refers to those: a tensor that is still held when the call ends must be stored.

Finding an object guards its type. What it holds is guarded only when that is read in its turn.
"""

from __future__ import annotations

import collections
import enum
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

from stridewise.capture.direct import classes, cpython, natives
from stridewise.capture.direct.classes import ABSENT, is_fixed
from stridewise.capture.direct.places import Field, Item, Place, Source
from stridewise.capture.direct.script import NotProved, Script, listed
from stridewise.capture.direct.stores import (
    PRESENT,
    has_contents,
    refuse_other_contents,
    refuse_visible_end,
)
from stridewise.capture.direct.tensors import TensorGuards
from stridewise.capture.dynamic.history import History
from stridewise.capture.dynamic.numbers import MOST_VARIABLES, Numbers
from stridewise.capture.dynamic.variables import FOLLOWED
from stridewise.eager import upcalls
from stridewise.eager.autograd import anomaly
from stridewise.eager.capturing.effects import Access
from stridewise.eager.capturing.source import PACKAGE
from stridewise.eager.capturing.trust import Trust, trust_in
from stridewise.eager.core import dtypes
from stridewise.eager.core.state import local
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.runtime.generator import default_generator

MOST_GUARDS = 100_000
MODES = ("included", "allowed", "default_device", "inference", "autocast", "saving_hooks", "level")


class Guards:
    """The guard builder: it writes the first half of an entry while a call runs."""

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        history: History | None = None,
        has_symbols: bool = False,
        script: Script | None = None,
    ) -> None:
        """With symbols, the call must be given `self.args` and `self.kwargs`."""
        self.script = script or Script()
        self.tensors = TensorGuards(self.script)
        self.sources: dict[int, Source] = {}  # By the identity of the object.
        self.reads: dict[str, tuple[Place, Any]] = {}  # By the expression of the place.
        self.writes: dict[str, Place] = {}
        self.methods: set[int] = set()  # The functions of the guarded classes.
        self.made: set[int] = set()  # The code of the functions that the call has made.
        self.handed_over: set[int] = set()  # Code that is watched even if an operator runs it.
        self._functions: set[int] = set()  # Those that have run.
        self._scalars: dict[int, tuple[Any, list[str]]] = {}  # With the variables that have each.
        self.outer_exception = sys.exception()
        self._queries: set[str] = set()
        self._pinned: set[int] = set()
        self._is_transparent: dict[int, tuple[type, bool]] = {}
        self._compared: set[type] = set()  # Where it matters which instances are one object.
        self._modes = modes()
        self.numbers = Numbers(
            self.script, self.tensors, history or History(), has_symbols, self.open
        )
        self.after_instruction: list[Callable[[], None]] = []  # What has to wait for its result.
        self.context_variables: dict[ContextVar[Any], Any] = {}  # With what each held at first.
        self._guard_modes()
        self.guard_class(Tensor)  # Operators call its methods too.
        self.args = tuple(
            [self.numbers.varied(f"args[{at}]", each) for at, each in enumerate(args)]
        )
        self.kwargs = {
            key: self.numbers.varied(f"kwargs[{at}]", kwargs[key])
            for at, key in enumerate(kwargs or ())
        }
        self._unpack("args", self.args, "an argument")
        if kwargs:
            self._open_mapping("kwargs", dict, self.kwargs, "an argument")
        else:
            self.script.require("not kwargs")

    def _guard_modes(self) -> None:
        script, state = self.script, local.state
        if state.saving_hooks is not None or anomaly.Settings.enabled:
            raise NotProved("it is called with hooks on saved tensors, or to detect anomalies")
        script.guards.append(f"state = {script.constant(local)}.state")
        names = [f"state.{name}" for name in MODES]
        names += [f"{script.constant(dtypes)}._default"]
        names += [f"{script.constant(anomaly.Settings)}.enabled"]
        values = [*self._modes, dtypes.get_default_dtype(), False]
        script.require(" and ".join(f"{x} is {script.constant(y)}" for x, y in zip(names, values)))

    # Finding objects.

    def find(self, expression: str, value: Any, label: str) -> None:
        """A later call must find the like of `value` by this expression."""
        script, kind = self.script, type(value)
        if len(script.guards) > MOST_GUARDS:
            raise NotProved(f"{label} leads to too much to guard")
        if kind in natives.SINGLETONS:
            script.require(f"{expression} is {script.constant(value)}")
        elif self.numbers.is_variable(value):
            self.numbers.bind(expression, value)
        elif kind in natives.SCALARS:
            script.require(script.equality(name := script.look_up(expression), value))
            self._scalars.setdefault(id(value), (value, []))[1].append(name)
        elif source := self.sources.get(id(value)):
            if expression != source.name:
                script.require(f"{expression} is {source.name}")
        elif is_fixed(value):
            self._require_identity(expression, value)
            self._add_source(script.constant(value), value, label)
        else:
            name = script.look_up(expression)
            script.require(f"type({name}) is {script.constant(kind)}")
            self._add_source(name, value, label)

    def pin(self, value: Any, label: str) -> None:
        """A guard that exists already implies that a later call meets this very object."""
        if id(value) in self._pinned or natives.is_plain(value):
            return
        self._pinned.add(id(value))
        if source := self.sources.get(id(value)):
            self._require_identity(source.name, value)
            return
        name, kind = self.script.constant(value), type(value)
        if natives.is_mutable(kind):  # `__class__` can be assigned.
            self.script.require(f"type({name}) is {self.script.constant(kind)}")
        self._add_source(name, value, label)

    def _require_identity(self, expression: str, value: Any) -> None:
        if expression != (constant := self.script.constant(value)):
            self.script.require(f"{expression} is {constant}")

    def _add_source(self, name: str, value: Any, label: str) -> None:
        self.sources[id(value)] = source = Source(value, name, label)
        kind = type(value)
        self.guard_class(kind)
        if natives.is_tensor(kind):
            self._add_tensor(source)
        elif issubclass(kind, (tuple, frozenset)):  # It may also be a constant of some code.
            self.open(value)
        elif kind in natives.FUNCTIONS and (bound := natives.unbound(value))[1]:
            owner = self.script.look_up(f"{name}.__self__")
            self.find(owner, value.__self__, label)
            self.script.require(f"{name} == {self.script.constant(bound[0])}.__get__({owner})")
        elif kind is types.MethodType:
            self.read_fields(value)

    def _add_tensor(self, source: Source) -> None:
        tensor, name = source.value, source.name
        if type(tensor).__module__ not in (Tensor.__module__, "stridewise.nn.parameter"):
            what = f"a {type(tensor).__name__}, which is a subclass of Tensor"
            raise NotProved(f"{source.label} leads to {what}")
        self.tensors.add(name, tensor, self.numbers.varying_in(name, tensor))
        source.is_told_apart = True
        own = vars(tensor)
        if any(classes.look_up(type(tensor), key) is not ABSENT for key in own):
            raise NotProved(f"{source.label} leads to a tensor whose methods are replaced")
        if own:  # Operators would call an attribute that is named after a method.
            keys = self.script.constant(tuple(own))
            self.script.require(f"(*{name}.__dict__,) == {keys}")
        elif id(own) not in self.sources:
            self.script.require(f"not {name}.__dict__")
            self.sources[id(own)] = Source(
                own, f"{name}.__dict__", source.label, {}, is_open=True, is_told_apart=True
            )

    def guard_class(self, cls: type) -> bool:
        """Hold a class and its bases as they are. Returns whether its instances can be followed."""
        if (known := self._is_transparent.get(id(cls))) is not None:
            return known[1]
        if not natives.is_mutable(cls):
            is_known = cls in natives.TRANSPARENT or cls in natives.FIXED or cls is type
            self._is_transparent[id(cls)] = cls, is_known
        else:
            version = cpython.version_of(cls)
            if not version.value:
                raise NotProved(f"the class {cls.__name__} has been changed too often")
            summary = classes.summary_of(cls)
            self._is_transparent[id(cls)] = cls, summary.is_transparent
            self.script.constant(cls)  # Its memory is read, so it must stay.
            name = self.script.constant(version, ("version", id(cls)))
            self.script.require(f"{name}.value == {summary.version}")
            self.methods |= summary.functions
            for special in summary.callable_objects:
                self.pin(classes.look_up(cls, special), f"`{special}`")
        return self._is_transparent[id(cls)][1]

    def guard_function(self, function: types.FunctionType) -> None:
        """It is about to run. A later call may meet another, with the same code and like cells."""
        if id(function) in self._functions or (source := self.sources.get(id(function))) is None:
            return
        script = self.script
        self._functions.add(id(function))
        name, code = source.name, function.__code__
        is_pinned = name in script.constants
        if trust_in(code) is Trust.OPERATOR:
            return
        is_ours = is_pinned and code.co_filename.startswith(PACKAGE)
        if not is_ours:
            script.require(f"{name}.__code__ is {script.constant(code)}")
        if not is_pinned:
            script.require(f"{name}.__globals__ is {script.constant(function.__globals__)}")
        for at, (cell, variable) in enumerate(zip(function.__closure__ or (), code.co_freevars)):
            if is_pinned:
                self.pin(cell, f"`{variable}`")
            else:
                self.find(f"{name}.__closure__[{at}]", cell, f"`{variable}`")
        for field in ("__defaults__", "__kwdefaults__"):
            defaults = getattr(function, field) or ()
            if defaults and not (is_ours and natives.is_plain((*natives.contents_of(defaults),))):
                self.read_field(function, vars(types.FunctionType)[field])
                self.open(defaults)
                self.numbers.fix(natives.contents_of(defaults))  # Its frame may have them already.

    def require_transparent(self, value: Any) -> None:
        """C code is about to work on this object, or on its attributes."""
        kind, source = type(value), self.sources.get(id(value))
        is_transparent = self.guard_class(kind)
        # What the call has made in C, such as an iterator, it made from what is guarded.
        if source is None and (is_transparent or not natives.is_mutable(kind)):
            return
        if not is_transparent or issubclass(kind, BaseException):
            raise self.opaque(value, f"a {kind.__name__}")

    def opaque(self, value: Any, what: str) -> NotProved:
        source = self.sources.get(id(value))
        subject = f"{source.label} leads to" if source else "it uses"
        return NotProved(f"{subject} {what}, which no guard can see into")

    def compare(self, value: Any) -> None:
        """Whether it is the same object as another is about to matter."""
        if id(value) in self.sources and not is_fixed(value):
            self._compared.add(type(value))

    def guard_identity(self, scalar: Any) -> None:
        """Wherever this scalar was read, a later call must find not only an equal one."""
        for name in self._scalars.get(id(scalar), (None, []))[1]:
            self.script.require(f"{name} is {self.script.constant(scalar, id(scalar))}")

    def guard_order(self, members: Any) -> None:
        """The order of a set that the call has made follows from its members' addresses."""
        if isinstance(members, (set, frozenset)) and id(members) not in self.sources:
            for each in natives.contents_of(members):
                if id(each) in self.sources and not is_fixed(each):
                    self.guard_address(each)

    def guard_address(self, value: Any) -> None:
        if (source := self.sources.get(id(value))) is None:
            raise NotProved("it uses the address of an object that it has made")
        self.script.require(f"id({source.name}) == {id(value)}")

    def name_of(self, value: Any) -> str | None:
        """An expression for an object that needs no building."""
        if value is default_generator:
            self.pin(value, "the default generator")
        if source := self.sources.get(id(value)):
            return source.name
        is_constant = natives.is_plain(value) or issubclass(type(value), (type, enum.Enum))
        return self.script.constant(value) if is_constant else None

    # Reading. Each of these does nothing for an object that the call has made.

    def read_item(self, table: dict[Any, Any], key: Any, only_presence: bool = False) -> None:
        if source := self.sources.get(id(table)):
            if type(key) is str and not only_presence:
                if key in source.covered:
                    return
                source.covered.add(key)
            item, source.is_told_apart = self._item(source, key), False
            if item is None:
                self.open(table)
            elif not source.is_open:
                may_vary = type(table) is dict and type(table.get(key)) in FOLLOWED
                if may_vary and not only_presence and self._is_unread(item):
                    self.numbers.vary_item(source, key, item.expression)
                self._read(item, f"`{key}`" if type(key) is str else source.label, only_presence)

    def read_field(self, owner: Any, descriptor: Any) -> None:
        if (source := self.sources.get(id(owner))) and descriptor not in source.covered:
            source.covered.add(descriptor)
            name = descriptor.__name__
            label = (
                source.label if name.startswith("__") or name == "cell_contents" else f"`{name}`"
            )
            field = Field(self.script, source, descriptor)
            if field.is_variable and self._is_unread(field):
                old = field.current()
                if (new := self.numbers.varied(field.expression, old)) is not old:
                    descriptor.__set__(owner, new)
            self._read(field, label)

    def _is_unread(self, place: Place) -> bool:
        earlier = self.reads.get(place.expression, (None, PRESENT))[1]
        return earlier is PRESENT and place.expression not in self.writes

    def read_fields(self, owner: Any) -> list[Any]:
        """The fields that C code reads by itself."""
        bases = [base for base in type(owner).__mro__ if base in natives.FIELDS]
        descriptors = [vars(base)[name] for base in bases for name in natives.FIELDS[base]]
        for descriptor in descriptors:
            self.read_field(owner, descriptor)
        return [descriptor.__get__(owner) for descriptor in descriptors]

    def read_length(self, container: Any) -> None:
        source = self.sources.get(id(container))
        if source is None or source.is_open:
            return
        if source.is_written:
            return self.open(container)
        base = natives.container_of(container)
        length = base.__len__(container)
        if type(container) is base:
            self.script.require(
                f"len({source.name}) == {length}" if length else f"not {source.name}"
            )
        else:
            self.script.require(f"{self.script.call(base.__len__, source.name)} == {length}")

    def read_element(self, sequence: list[Any], index: int) -> None:
        source = self.sources.get(id(sequence))
        if source is None or source.is_open:
            return
        is_simple = type(sequence) is list and not source.is_written
        if is_simple and -len(sequence) <= index < len(sequence):
            expression = f"{source.name}[{index}]"
            self.numbers.vary_item(source, index, expression)
            self.find(expression, sequence[index], source.label)
        else:
            self.open(sequence)

    def read_gradient(self, tensor: Tensor, access: Access) -> None:
        if known := self.tensors.note_gradient(tensor, access):
            expression = f"({known.name}._history and {known.name}._history.grad)"
            self.find(expression, known.grad, "a gradient")

    def read_answer(self, query: Callable[..., Any], args: Sequence[Any], answer: Any) -> None:
        self.numbers.fix(args)
        names = [self.name_of(each) for each in args]
        if None in names:
            raise NotProved("it makes an optimizer, or the like, on every call")
        expression = self.script.call(query, *names)
        # A cache may have dropped what it answered before, and given other tensors this time.
        if expression not in self._queries or self.name_of(answer) is None:
            self._queries.add(expression)
            self.find(expression, answer, "the library's state")

    def open(self, container: Any) -> None:
        """Guard all that a container holds. From now on C code may read it, or change it."""
        source, base = self.sources.get(id(container)), natives.container_of(container)
        if source is not None and base is not None:
            source.is_told_apart = False  # It may be a tensor's attributes, which count as open.
        if source is None or source.is_open or base is None:
            return
        if type(container) in (dict, list) and len(container) <= MOST_VARIABLES:
            self._vary_items(source)
        self._keep_original(source)
        source.is_open = True
        if base not in (tuple, frozenset):
            self.compare(container)
        if base in natives.MAPPINGS:
            self._open_mapping(source.name, base, source.original, source.label)
        else:
            is_exact = type(container) is base
            items = source.name if is_exact else self.script.call(base.__iter__, source.name)
            self._unpack(items, source.original, source.label)
        if base in natives.HASHED:
            self._pin_keys(source.original, source.label)

    def _vary_items(self, source: Source) -> None:
        table = source.value
        if type(table) is list and not source.appended:
            for at in range(len(table)):
                self.numbers.vary_item(source, at, f"{source.name}[{at}]")
        elif type(table) is dict:
            for key in [key for key in table if type(key) is str and type(table[key]) in FOLLOWED]:
                if (item := self._item(source, key)) and self._is_unread(item):
                    self.numbers.vary_item(source, key, item.expression)

    def _pin_keys(self, keys: Iterable[Any], label: str) -> None:
        """A look-up that misses runs no `__eq__`, so nothing else would guard what a key holds."""
        for key in keys:
            if type(key) in (tuple, frozenset):
                self._pin_keys(key, label)
            elif not self.is_key(key):
                self.pin(key, label)

    def _open_mapping(self, name: str, base: Any, original: dict[Any, Any], label: str) -> None:
        script = self.script
        keys, values = script.call(base.keys, name), script.call(base.values, name)
        if not original:
            return script.require(f"not {script.call(base.__len__, name)}")
        if all(type(key) is str for key in original):
            script.require(f"(*{keys},) == {script.constant(tuple(original))}")
        else:
            self._unpack(keys, original, label)
        self._unpack(values, original.values(), label)

    def _unpack(self, expression: str, values: Iterable[Any], label: str) -> None:
        names = [self.script.variable(f"{expression}[{at}]") for at, _ in enumerate(values)]
        self.script.guards.append(f"({listed(names)}) = {expression}")
        for name, value in zip(names, values):
            self.find(name, value, label)

    def is_key(self, key: Any) -> bool:
        """Whether a later call can tell which key is meant, and look it up with no user's code."""
        if natives.is_plain(key):
            return True
        hashes, equals = (classes.look_up(type(key), name) for name in ("__hash__", "__eq__"))
        is_by_identity = hashes is object.__hash__ and equals is object.__eq__
        return (is_by_identity or hashes is Tensor.__hash__) and id(key) in self.sources

    def _item(self, source: Source, key: Any) -> Item | None:
        if type(key) is str:
            return Item(self.script, source, key, self.script.constant(key))
        if not self.is_key(key):
            return None
        self.compare(key)
        return Item(self.script, source, key, str(self.name_of(key)))

    def _read(self, place: Place, label: str, only_presence: bool = False) -> None:
        earlier = self.reads.get(place.expression)
        is_covered = earlier is not None and (only_presence or earlier[1] is not PRESENT)
        if is_covered or place.expression in self.writes:
            return
        value = place.original()
        if value is ABSENT:
            self.script.require(f"not {place.presence()}")
        elif only_presence:
            value = PRESENT
            self.script.require(place.presence())
        else:
            self.find(place.expression, value, label)
        self.reads[place.expression] = place, value

    # Writing.

    def write_item(self, table: dict[Any, Any], key: Any) -> None:
        if source := self.sources.get(id(table)):
            if item := self._item(source, key):
                self._keep_original(source)
                self._write(item)
            else:
                self.open(table)

    def write_field(self, owner: Any, descriptor: Any) -> None:
        if source := self.sources.get(id(owner)):
            self._write(Field(self.script, source, descriptor))

    def append_to(self, items: list[Any]) -> None:
        """What a list held need not be known for that."""
        if (source := self.sources.get(id(items))) and not source.is_open:
            if not source.appended:
                source.length = len(items)
            source.appended, source.is_written = source.appended + 1, True
            self.compare(items)

    def hand_to_effect(self, args: Sequence[Any], is_done: bool) -> None:
        """A direct call gives an effect its dicts as they were, and tests guards before it runs."""
        for table in args:
            if (source := self.sources.get(id(table))) and isinstance(table, dict):
                self._keep_original(source)
                if is_done:
                    source.is_moved_on |= not has_contents(
                        source, source.original, self.numbers.is_same
                    )
                elif source.is_written or source.is_open:
                    self.open(table)
                    refuse_other_contents(source, source.original, self.numbers.is_same)

    def _write(self, place: Place) -> None:
        refuse_visible_end(place.current())
        self.writes.setdefault(place.expression, place)
        place.owner.is_written = True
        place.owner.is_told_apart &= not isinstance(place, Item)
        self.compare(place.owner.value)

    def _keep_original(self, source: Source) -> None:
        if source.original is None:
            base, value = natives.container_of(source.value), source.value
            is_mapping = base in natives.MAPPINGS
            source.original = dict(base.items(value)) if is_mapping else natives.contents_of(value)
            if source.appended:
                del source.original[source.length :]

    # The end of the call.

    def finish(self) -> None:
        """Add the guards that concern several objects at once."""
        if modes() != self._modes:
            raise NotProved("it leaves its thread in another mode")
        if any(x.get(NotImplemented) is not old for x, old in self.context_variables.items()):
            raise NotProved("it leaves a context variable changed")
        self.tensors.finish()
        sources = self.sources.values()
        self.script.modules = {each.name for each in sources if upcalls.is_module(each.value)}
        self.script.written = {each.name for each in sources if each.is_written}
        groups = collections.defaultdict(list)
        for source in self.sources.values():
            if type(source.value) in self._compared and not source.is_told_apart:
                groups[type(source.value)].append(source.name)
        for names in groups.values():
            if len(names) > 1:
                self.script.require(f"len({{*map(id, ({listed(names)}))}}) == {len(names)}")


def modes() -> tuple[Any, ...]:
    return tuple([getattr(local.state, name) for name in MODES])
