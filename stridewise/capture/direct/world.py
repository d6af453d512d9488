"""Everything that some code can reach, and guards that check that it is still the same.

The roots are the arguments, and the globals, cells and defaults of the functions that ran. From
each object, every attribute name that any of the code mentions is followed. Absence is guarded
too, since a new attribute or global can shadow an old one.
"""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

from stridewise.capture.direct import bytecode, natives, watch
from stridewise.capture.direct.script import NotProved, Script, listed
from stridewise.capture.direct.tensors import TensorGuards
from stridewise.eager import dtypes
from stridewise.eager.autograd import anomaly
from stridewise.eager.generator import Generator
from stridewise.eager.source import SourceLine
from stridewise.eager.state import ThreadState, local
from stridewise.eager.tensor import Tensor
from stridewise.optim._rules import UpdateRule

MOST_GUARDS = 50_000
AMBIENT = (
    "included", "allowed", "default_device", "inference", "autocast", "saving_hooks", "level",
)  # fmt: skip


class World:
    """Walks what is reachable now, writing guards into a script."""

    def __init__(
        self,
        function: object,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        codes: Mapping[int, types.CodeType],
        trusted_reads: Iterable[str] = (),
    ) -> None:
        self.script = script = Script()
        self.tensors = TensorGuards(script)
        self.variables: dict[int, str] = {}  # By the identity of the object.
        self.objects: list[Any] = []  # Holding them keeps those identities apart.
        self._codes, self._unreached = codes, dict(codes)
        self._lines: dict[str, SourceLine | None] = dict.fromkeys(sorted(trusted_reads))
        for code in codes.values():
            for name, line in bytecode.names_in(code).attributes.items():
                self._lines.setdefault(name, SourceLine(code.co_filename, line))
        self.names = frozenset(self._lines)
        self._path: tuple[str, SourceLine | None] = ("an argument", None)
        self._distinct: list[str] = []
        self._waiting: collections.deque[tuple[str, Any, Any]] = collections.deque()
        self._ambient(local.state)
        self._items("args", args)
        if kwargs:
            self._entries("kwargs", kwargs, dict)
        else:
            script.require("not kwargs")
        self._reach(script.constant(function), function)
        self._finish()
        for code in self._unreached.values():
            source = SourceLine(code.co_filename, code.co_firstlineno)
            raise NotProved(f"{code.co_qualname} ran, but no guard leads to it", source)
        # Gradients come last, since they are the one thing that a call may replace.
        self._fixed = (
            len(script.guards),
            len(self.objects),
            len(script.constants),
            len(self.tensors.known),
        )
        for known in list(self.tensors.known) if "grad" in self.names else ():
            self._reach(f"({known.name}._history and {known.name}._history.grad)", known.grad)
        self._finish()
        self.tensors.require_distinct()
        if len(self._distinct) > 1:
            script.require(
                f"len({{*map(id, ({listed(self._distinct)}))}}) == {len(self._distinct)}"
            )

    def is_same_as(self, other: World) -> bool:
        """Whether the two walks found the very same objects in the same state, gradients aside."""

        def facts(world: World) -> tuple[Any, ...]:
            guards, objects, constants, tensors = world._fixed
            values = [*world.objects[:objects], *list(world.script.constants.values())[:constants]]
            places = [each.identity() for each in world.tensors.known[:tensors]]
            return world.script.guards[:guards], list(map(_comparable, values)), places

        return facts(self) == facts(other)

    def _ambient(self, state: ThreadState) -> None:
        script = self.script
        script.guards.append(f"state = {script.constant(local)}.state")
        settings = {f"state.{name}": getattr(state, name) for name in AMBIENT}
        settings[f"{script.constant(dtypes)}._default"] = dtypes.get_default_dtype()
        settings[f"{script.constant(anomaly.Settings)}.enabled"] = False
        script.require(
            " and ".join(f"{name} is {script.constant(x)}" for name, x in settings.items())
        )

    def _reach(self, expression: str, value: Any, name: str | None = None) -> None:
        """Queue a value. Going breadth first puts the guards that most often fail first."""
        path = self._path if name is None else (f"`{name}`", self._lines.get(name) or self._path[1])
        self._waiting.append((expression, value, path))

    def _finish(self) -> None:
        while self._waiting:
            expression, value, self._path = self._waiting.popleft()
            self._visit(expression, value)
            if len(self.script.guards) > MOST_GUARDS:
                raise self._refusal("too much to guard")

    def _refusal(self, what: str) -> NotProved:
        return NotProved(f"{self._path[0]} leads to {what}", self._path[1])

    def _visit(self, expression: str, value: Any) -> None:
        script = self.script
        if natives.is_singleton(value):
            script.require(f"{expression} is {script.constant(value)}")
        elif natives.is_scalar(value):
            name, old = script.look_up(expression), script.constant(value)
            script.require(f"{name} is {old} or {script.call(natives.is_same_scalar, name, old)}")
        elif id(value) in self.variables:
            script.require(f"{expression} is {self.variables[id(value)]}")
        elif expand := self._expansion_of_fixed(value):
            name = self._remember(script.constant(value), value)
            if expression != name:
                script.require(f"{expression} is {name}")
            expand(name, value)
        else:
            name = script.look_up(expression)
            script.require(f"type({name}) is {script.constant(type(value))}")
            self._expand(name, value)

    def _remember(self, name: str, value: Any) -> str:
        self.variables[id(value)] = name
        self.objects.append(value)
        return name

    def _expansion_of_fixed(self, value: Any) -> Callable[[str, Any], None] | None:
        """For what must be the same object on every call, how to look inside it."""
        kind = type(value)
        if kind is types.FunctionType:
            return self._function
        if kind is types.ModuleType:
            return self._module
        if isinstance(value, type):
            return self._class
        if kind in (property, staticmethod, classmethod, functools.partial):
            return self._wrapper
        if kind.__module__ == "stridewise.capture.function":
            return lambda name, compiled: self._wrapped(f"{name}._function", compiled._function)
        if isinstance(value, UpdateRule) and kind.__module__ == UpdateRule.__module__:
            return self._optimizer
        return (lambda name, generator: None) if kind is Generator else None

    def _expand(self, name: str, value: Any) -> None:
        """Look inside what may be another object of the same type on the next call."""
        kind = type(value)
        if kind is tuple:
            self._distinct.append(name)
            self._items(self._remember(name, value), value)
        elif kind in (slice, types.MethodType):
            for field in ("start", "stop", "step") if kind is slice else ("__func__", "__self__"):
                self._reach(f"{name}.{field}", getattr(value, field))
        elif isinstance(value, Tensor):
            self._tensor(self._remember(name, value), value)
        elif kind in (set, frozenset) and all(type(each) is str for each in value):
            self.script.require(f"{name} == {self.script.constant(frozenset(value))}")
        elif all(c in natives.TRANSPARENT or natives.is_written_in_python(c) for c in kind.__mro__):
            self._distinct += [name] if kind is not collections.OrderedDict or value else []
            self._instance(self._remember(name, value), value)
        else:
            what = getattr(value, "__name__", None) if callable(value) else None
            raise self._refusal(f"{what or 'a ' + kind.__name__}, which no guard can see into")

    def _items(self, name: str, values: Iterable[Any]) -> None:
        names = [self.script.variable() for _ in values]
        self.script.guards.append(f"({listed(names)}) = {name}")
        for item, value in zip(names, values):
            self._reach(item, value)

    def _entries(self, name: str, mapping: dict[Any, Any], base: Any) -> None:
        script, owner = self.script, self.script.constant(base)
        if not base.__len__(mapping):
            script.require(f"not {owner}.__len__({name})")
        elif all(type(key) is str for key in base.keys(mapping)):
            script.require(
                f"(*{owner}.keys({name}),) == {script.constant(_Keys(base.keys(mapping)))}"
            )
            self._items(f"{owner}.values({name})", base.values(mapping))
        else:
            self._items(f"{owner}.keys({name})", base.keys(mapping))
            self._items(f"{owner}.values({name})", base.values(mapping))

    def _attributes(
        self,
        table: str,
        attributes: Mapping[str, Any],
        names: frozenset[str],
        may_grow: bool = True,
    ) -> None:
        present = [name for name in attributes if name in names]
        if may_grow:
            absent = self.script.constant(names.difference(present))
            self.script.require(f"{table}.keys().isdisjoint({absent})")
        for name in present:
            self._reach(f"{table}[{name!r}]", attributes[name], name)

    def _instance(self, name: str, value: Any) -> None:
        kind = type(value)
        if kind not in natives.TRANSPARENT:
            self._reach(self.script.constant(kind), kind)
        if isinstance(value, dict):
            is_ordered = isinstance(value, collections.OrderedDict)
            self._entries(name, value, collections.OrderedDict if is_ordered else dict)
        elif isinstance(value, (list, tuple)):
            base = list if isinstance(value, list) else tuple
            self._items(f"{base.__name__}.__iter__({name})", list(base.__iter__(value)))  # type: ignore[arg-type]
        if any(
            hook in vars(c)
            for c in kind.__mro__
            if c not in natives.TRANSPARENT
            for hook in ("__getattr__", "__getattribute__")
        ):
            raise self._refusal(f"a {kind.__name__}, which computes its attributes")
        if kind.__dictoffset__ and kind is not collections.OrderedDict:
            self._attributes(self.script.look_up(f"{name}.__dict__"), vars(value), self.names)
        for owner in kind.__mro__:
            for slot, member in vars(owner).items():
                is_used = slot in self.names or slot in ("default_factory", "_compiled")
                if is_used and isinstance(member, types.MemberDescriptorType):
                    if not hasattr(value, slot):
                        raise self._refusal(f"a {kind.__name__} whose slot `{slot}` is empty")
                    self._reach(
                        f"{self.script.constant(member)}.__get__({name})",
                        member.__get__(value),
                        slot,
                    )

    def _tensor(self, name: str, tensor: Tensor) -> None:
        if type(tensor).__module__ not in (Tensor.__module__, "stridewise.nn.parameter"):
            raise self._refusal(f"a {type(tensor).__name__}, which is a subclass of Tensor")
        self.tensors.add(name, tensor)
        self._reach(self.script.constant(type(tensor)), type(tensor))
        if self.names and vars(tensor):
            self._attributes(f"{name}.__dict__", vars(tensor), self.names)
        elif self.names:
            self.script.require(f"not {name}.__dict__")

    def _class(self, name: str, cls: type) -> None:
        if not natives.is_written_in_python(cls):
            raise self._refusal(f"{cls.__name__}, which no guard can see into")
        if issubclass(cls, Tensor):  # Guarding its every operator would cost each call too much.
            for owner in cls.__mro__[:-1]:
                self._attributes(
                    self.script.constant(owner) + ".__dict__", vars(owner), self.names, False
                )
            return
        self.script.require(f"{name}.__mro__ is {self.script.constant(cls.__mro__)}")
        self._attributes(
            self.script.look_up(f"{name}.__dict__"), vars(cls), self.names | bytecode.IMPLICIT
        )
        for other in (*cls.__bases__, type(cls)):
            if natives.is_written_in_python(other):
                self._reach(self.script.constant(other), other)

    def _module(self, name: str, module: types.ModuleType) -> None:
        may_grow = not (
            watch.is_library(module.__name__) or module.__name__.startswith("stridewise")
        )
        self._attributes(self.script.constant(vars(module)), vars(module), self.names, may_grow)

    def _wrapper(self, name: str, wrapper: Any) -> None:
        for field in ("fget", "fset", "fdel", "__func__", "func", "args", "keywords"):
            if getattr(wrapper, field, None) is not None:
                self._reach(f"{name}.{field}", getattr(wrapper, field))

    def _wrapped(self, expression: str, function: Any) -> None:
        """Reach what one of our decorators calls. The watcher takes library code there for ours."""
        if watch.is_library(str(getattr(function, "__module__", ""))):
            raise self._refusal("a decorated function of a library")
        self._reach(expression, function)

    def _function(self, name: str, function: types.FunctionType) -> None:
        script, code = self.script, function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        module = str(function.__globals__.get("__name__"))
        if watch.is_trusted(module, code):
            if module.startswith("stridewise.func."):
                self._transformed(name, function)
            elif code.co_qualname.startswith("GradMode.__call__.<locals>"):
                self._wrapped(
                    f"{script.constant(cells['function'])}.cell_contents",
                    cells["function"].cell_contents,
                )
            return
        if vars(function):
            self._attributes(f"{name}.__dict__", vars(function), self.names)
        ran = [each for each in bytecode.nested(code) if id(each) in self._codes]
        if not ran:
            return
        script.require(f"{name}.__code__ is {script.constant(code)}")
        start = SourceLine(code.co_filename, code.co_firstlineno)
        self._path = (f"a default of {code.co_name}", start)
        self._reach(f"{name}.__defaults__", function.__defaults__)
        self._reach(f"{name}.__kwdefaults__", function.__kwdefaults__)
        for variable, cell in cells.items():
            self._path = (f"`{variable}`", self._path[1])
            if cell == types.CellType():
                raise self._refusal("a variable that has no value yet")
            self._reach(f"{script.constant(cell)}.cell_contents", cell.cell_contents)
        for each in ran:
            self._unreached.pop(id(each), None)
            for variable, line in bytecode.names_in(each).globals.items():
                self._path = (f"`{variable}`", SourceLine(each.co_filename, line))
                self._global(variable, function.__globals__, cast(Any, function).__builtins__)

    def _transformed(self, name: str, function: types.FunctionType) -> None:
        """What a function transform returns is fixed by what it was made from."""
        if function.__code__.co_qualname.startswith("vjp."):
            raise self._refusal("the tape of an earlier call of vjp")
        self._attributes(f"{name}.__dict__", vars(function), self.names)
        for cell in function.__closure__ or ():
            self._reach(f"{self.script.constant(cell)}.cell_contents", cell.cell_contents)

    def _global(self, name: str, *scopes: dict[str, Any]) -> None:
        for scope in scopes:
            if name in scope:
                self._reach(f"{self.script.constant(scope)}[{name!r}]", scope[name])
                return
            self.script.require(f"{name!r} not in {self.script.constant(scope)}")

    def _optimizer(self, name: str, optimizer: UpdateRule) -> None:
        """A summary of `step`. It reads its rate and count through effects, so they may change."""
        script = self.script
        self._instance(name, optimizer)
        tables: list[tuple[str, dict[str, Any], str]] = []
        script.require(f"len({name}.param_groups) == {len(optimizer.param_groups)}")
        for at, group in enumerate(optimizer.param_groups):
            tables.append((f"{name}.param_groups[{at}]", group, "lr"))
            for param in group["params"]:
                state = f"{name}.state.get({script.constant(param)})"
                if param in optimizer.state:
                    tables.append((state, optimizer.state[param], "step"))
                else:
                    script.require(f"{state} is None")
        for expression, table, changing in tables:
            own = script.constant(table)
            script.require(f"{expression} is {own} and len({own}) == {len(table)}")
            for key, value in table.items():
                if key == changing and isinstance(value, (int, float)):
                    script.require(f"isinstance({own}[{key!r}], (int, float))")
                elif key == "params":
                    ids = script.constant(_Keys(map(id, value)))
                    script.require(f"(*map(id, {own}['params']),) == {ids}")
                    self._reach(f"{own}['params']", value)
                else:
                    self._reach(f"{own}[{script.constant(key)}]", value)


class _Keys(tuple[Any, ...]):
    """A tuple that the walk itself made, so that two walks compare it by its items."""

    __slots__ = ()


def _comparable(value: Any) -> object:
    if natives.is_scalar(value):
        return type(value), repr(value)
    return value if isinstance(value, (frozenset, _Keys)) else id(value)
