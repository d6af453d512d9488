"""A lowered routine as an LLVM function, which is called like a kernel with one task.

After its buffers, the last of which is its workspace, it takes the addresses of the pool, of the
pool's `run`, and of each function that it calls. So its code holds no address, and can be cached.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from stridewise.codegen.cpu import operations
from stridewise.codegen.cpu.emitter import KERNEL, Emitter
from stridewise.codegen.cpu.evaluator import Evaluator
from stridewise.codegen.cpu.invocations import LOOPED_WORK, Invocation, grain_for
from stridewise.codegen.cpu.kernels import Callee
from stridewise.codegen.cpu.llvm import I32, I64, POINTER, VOID, Module, Value, Variable
from stridewise.codegen.cpu.routines.callbacks import Callback
from stridewise.codegen.cpu.routines.memory import Workspace
from stridewise.codegen.cpu.schedule import Schedule
from stridewise.codegen.cpu.target import Target
from stridewise.ir import symbolic
from stridewise.ir.loops import Buffer, Expr
from stridewise.ir.routines import Jump, Label, Let, Pick, Point, Routine, Run, Step
from stridewise.ir.symbolic import Symbol

Code = Invocation | Schedule | Callback  # Of a step. A schedule's is written in place.
POOL, RUN, FIRST_CALLEE = range(3)


class _Loaded(dict[Any, Value]):
    """Values that change, so that each use has to load them."""

    def __init__(self, load: Callable[[Any], Value], kind: type) -> None:
        self._load, self._kind = load, kind

    def __contains__(self, key: object) -> bool:
        return isinstance(key, self._kind)

    def __missing__(self, key: Any) -> Value:
        return self._load(key)


class RoutineEmitter:
    def __init__(
        self, target: Target, routine: Routine, steps: Sequence[Step], code: dict[Any, Code]
    ) -> None:
        self._steps, self._code, self._target = steps, code, target
        uses = [_buffers_of(step, code) for step in steps]
        self.workspace, self._given = Workspace(routine, steps, uses), routine.given
        self._positions = {buffer: at for at, buffer in enumerate(routine.given)}
        callees = [x if isinstance(x, Callback) else _library(x) for x in code.values()]
        self.callees: list[Callee] = list(dict.fromkeys(filter(None, callees)))
        self.symbols: list[Symbol] = []  # Those that it is given, as they turn out to be needed.
        # What no other name can reach is a parameter, of which LLVM may be told so.
        self._private = [each for each in routine.given if each not in self.workspace.moving]
        parameters = {f"p{at}": POINTER for at in range(len(self._private) + 1)}
        self.function = Module(target).define("routine", VOID, arguments=POINTER, **parameters)
        self.function.has_unaliased_pointers = True
        self._labels = {x: self.function.label("step") for x in steps if isinstance(x, Label)}
        self._end = self.function.label("end")
        self._zero = zero = self.function.constant(I64, 0)
        defined = dict.fromkeys(step.symbol for step in steps if isinstance(step, Let))
        self._integers = {symbol: Variable(zero) for symbol in defined}
        self._sizes, self._pointers = _Loaded(self._size, Symbol), _Loaded(self._pointer, Buffer)
        self._fixed = dict(zip(self._private, self.function.parameters[1:]))
        for buffer in self.workspace.scalars:
            self._fixed[buffer] = self.function.stack(operations.memory_type(buffer.dtype))
        self._aliases = {each: Variable(self._home(each)) for each in self.workspace.aliases}

    def emit(self) -> str:
        for step in self._steps:
            self._emit(step)
        self.function.jump(self._end, self._end)
        module = self.function.module
        entry = module.define(KERNEL, VOID, arguments=POINTER, begin=I64, end=I64)
        arguments = entry.parameters[0]
        slots = [*map(self._positions.__getitem__, self._private), len(self._given)]
        pointers = [arguments.offset(at, I64).load(POINTER) for at in slots]
        entry.call(VOID, "routine", arguments, *pointers)
        return str(module)

    def _emit(self, step: Step) -> None:
        function = self.function
        match step:
            case Label():
                function.jump(self._labels[step], self._labels[step])
            case Jump(target, None):
                function.jump(self._labels[target])
            case Jump(target, Expr() as condition):
                function.require(~self._value(condition), self._labels[target])
            case Let(symbol, Buffer() as buffer):
                self._integers[symbol].set(self._pointer(buffer).cast("ptrtoint", I64))
            case Let(symbol, Expr() as value):
                self._integers[symbol].set(self._value(value))
            case Point(alias, buffer):
                self._aliases[alias].set(self._pointer(buffer))
            case Pick():
                self._pick(step)
            case _ if not isinstance(step, Run):
                self._compute(self._code[step])

    def _compute(self, code: Code) -> None:
        if isinstance(code, Schedule):
            place = self.function, {x: self._pointer(x) for x in code.buffers}
            emitter = Emitter(
                self._target, code, (*place, {x: self._size(x) for x in code.symbols})
            )
            emitter.tasks(self._zero, self._index(code.tasks))
        elif isinstance(code, Callback):
            with self._arguments(code.buffers, [0] * len(code.buffers), code.symbols) as arguments:
                has_failed = self.function.call(I32, self._callee(code), arguments)
            self.function.require(has_failed.eq(0), self._end)
        else:
            self._invoke(code)

    def _invoke(self, invocation: Invocation) -> None:
        """As the driver would, but with sizes that are known only now."""
        function, (machine, buffers, starts) = self.function, invocation
        assert machine is not None and machine.library is not None
        kernel, tasks = self._callee(machine.library), self._index(machine.tasks)
        with self._arguments(buffers, starts, machine.symbols) as arguments:
            work = self._index(machine.work) // machine.lanes
            is_small = symbolic.greatest(machine.work) // machine.lanes < LOOPED_WORK
            for is_shared in [False] if is_small else function.either(work >= LOOPED_WORK):
                if is_shared:
                    pool, run = self._address(POOL), self._address(RUN)
                    grain = grain_for(tasks, work, LOOPED_WORK)
                    function.call(VOID, run, pool, kernel, arguments, tasks, grain)
                else:
                    function.call(VOID, kernel, arguments, self._zero, tasks)

    @contextlib.contextmanager
    def _arguments(
        self, buffers: Sequence[Buffer], starts: Sequence[int], symbols: Sequence[Symbol]
    ) -> Iterator[Value]:
        """A scalar goes by a copy, so that elsewhere it can stay in a register."""
        function, scalars = self.function, self.workspace.scalars
        types = {each: operations.memory_type(each.dtype) for each in buffers if each in scalars}
        copies = {each: function.stack(type) for each, type in types.items()}
        for buffer, copy in copies.items():
            copy.store(self._fixed[buffer].load(types[buffer]))
        pointers = [copies[each] if each in copies else self._pointer(each) for each in buffers]
        words = [*map(Value.offset, pointers, starts), *map(self._size, symbols)]
        arguments = function.stack(I64, len(words))
        for at, word in enumerate(words):
            arguments.offset(at, I64).store(word)
        yield arguments
        for buffer, copy in copies.items():
            self._fixed[buffer].store(copy.load(types[buffer]))

    def _pick(self, pick: Pick) -> None:
        """A table has the place of each choice among the arguments."""
        function, at, alias = self.function, self._index(pick.at), self._aliases[pick.alias]
        places = [self._positions.get(each, -1) if each else -1 for each in pick.choices]
        table = function.module.table(function, function.label("choices"), I32, places)
        place = table.item(at, I32).cast("sext", I64)
        with function.when(place >= 0):
            alias.set(function.parameters[0].offset(place, I64).load(POINTER))
        for number, choice in enumerate(pick.choices):  # Those of the routine's own.
            if choice and choice not in self._positions:
                alias.set(at.eq(number).select(self._pointer(choice), alias.get()))

    def _argument(self, position: int) -> Value:
        return self.function.parameters[0].offset(position, I64)

    def _address(self, number: int) -> Value:
        return self._argument(len(self._given) + 1 + number).load(POINTER)

    def _callee(self, callee: Callee) -> Value:
        return self._address(FIRST_CALLEE + self.callees.index(callee))

    def _size(self, symbol: Symbol) -> Value:
        if symbol in self._integers:
            return self._integers[symbol].get()
        if symbol not in self.symbols:
            self.symbols.append(symbol)
        first = len(self._given) + 1 + FIRST_CALLEE + len(self.callees)
        return self._argument(first + self.symbols.index(symbol)).load(I64)

    def _pointer(self, buffer: Buffer) -> Value:
        return self._aliases[buffer].get() if buffer in self._aliases else self._home(buffer)

    def _home(self, buffer: Buffer) -> Value:
        if buffer in self._fixed:
            return self._fixed[buffer]
        if buffer in self._positions:
            return self._argument(self._positions[buffer]).load(POINTER)
        offset = self._index(self.workspace.offsets.get(buffer, 0))
        return self.function.parameters[-1].offset(offset)

    def _evaluated(self, evaluate: Callable[[Evaluator, Any], Value], what: Any) -> Value:
        code = Evaluator(self.function, Schedule((), (), 1), self._pointers)
        with code.inside(self._sizes):
            return evaluate(code, what)

    _value = functools.partialmethod(_evaluated, Evaluator.value)
    _index = functools.partialmethod(_evaluated, Evaluator.index)


def _library(code: Code) -> Callee | None:
    return code.machine.library if isinstance(code, Invocation) and code.machine else None


def _buffers_of(step: Step, code: dict[Any, Code]) -> list[Buffer]:
    """An alias comes first."""
    match step:
        case Label():
            return []
        case Jump(_, value) | Let(_, value):
            return [value] if isinstance(value, Buffer) else _loaded_by(value)
        case Point():
            return [*step]
        case Pick(alias, choices, _):
            return [alias, *filter(None, choices)]
        case Run():
            return step.inputs + step.outputs  # A new buffer begins here, even if nothing fills it.
    return code[step].buffers


def _loaded_by(expr: Expr | None) -> list[Buffer]:
    if expr is None:
        return []
    if expr.op == "load":
        return [expr.access.buffer]
    return [buffer for operand in expr.operands for buffer in _loaded_by(operand)]
