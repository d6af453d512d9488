"""A program's machine code, and the tables by which the driver runs it."""

from __future__ import annotations

import abc
import itertools
import weakref
from collections.abc import Collection, Mapping, MutableMapping

import numpy as np

from stridewise.codegen.buffers import Placement, Plan, results_of
from stridewise.codegen.cpu.emitter import KERNEL
from stridewise.codegen.cpu.invocations import (
    CLAIMED_WORK,
    PARALLEL_WORK,
    Invocation,
    invocation_of,
)
from stridewise.codegen.cpu.kernels import MachineKernel, has_code, planned_threads
from stridewise.codegen.cpu.products.chains.finding import with_chains
from stridewise.codegen.cpu.routines.compiling import compile_repeat
from stridewise.codegen.cpu.running.driver import NO_ARRAY, runtime
from stridewise.codegen.cpu.schedule import is_worth_streaming
from stridewise.codegen.cpu.target import Target, host
from stridewise.eager.runtime.memory import Array
from stridewise.ir.graph import EagerKernel
from stridewise.ir.interpreter import Sizes
from stridewise.ir.loops import Buffer, Call, Kernel, Program
from stridewise.ir.repeats import loop_in
from stridewise.ir.symbolic import evaluate


def default_target() -> Target:
    return host()


def addresses_for(machine: MachineKernel) -> list[int]:
    """What a routine takes between its buffers and its sizes."""
    if machine.callees is None:
        return []
    return [runtime().pool.address, runtime().run, *[x.address(KERNEL) for x in machine.callees]]


class Code(abc.ABC):
    """All that a launch needs. It serves every value of the symbolic sizes."""

    def __init__(
        self, inputs: list[Buffer], outputs: list[Buffer], steps: Mapping[Kernel | Call, Invocation]
    ) -> None:
        self.steps = steps
        self.kernels = {step: each.machine for step, each in steps.items() if each.machine}
        calls = [step for step in steps if isinstance(step, Call) and step not in self.kernels]
        self.called = {call.kernel for call in calls}
        uses = {step: each.buffers for step, each in steps.items()}
        self.placement = Placement(inputs, outputs, uses, calls)
        # Code that was scheduled for huge sizes relies on alignment at small ones too.
        self.streams = any(map(is_worth_streaming, set(itertools.chain(*uses.values()))))
        # The driver's numbers are the tasks and the grain of each of these, then the sizes,
        # and then the addresses that routines take.
        machines = dict.fromkeys(self.kernels.values())
        self._machines = {machine: 2 * at for at, machine in enumerate(machines)}
        symbols = dict.fromkeys(symbol for machine in machines for symbol in machine.symbols)
        self._symbols = {symbol: at for at, symbol in enumerate(symbols, 2 * len(machines))}
        addresses = dict.fromkeys(x for machine in machines for x in addresses_for(machine))
        first = 2 * len(machines) + len(symbols)
        self._addresses = {address: at for at, address in enumerate(addresses, first)}
        self._tables: MutableMapping[Plan, dict[object, Array]] = weakref.WeakKeyDictionary()

    @property
    @abc.abstractmethod
    def program(self) -> Program:
        """The loops that it was made from."""

    def arguments_of(self, step: Kernel | Call) -> list[tuple[Buffer, int]]:
        """The addresses that a step's code takes: each a buffer, and a number of bytes into it."""
        return list(zip(self.steps[step].buffers, self.steps[step].starts))

    def numbers(self, sizes: Sizes) -> tuple[Array, bool]:
        """What the driver needs to know of some sizes, and whether threads will share any work."""
        numbers, is_parallel = list[int](), False
        for machine in self._machines:
            tasks, work = evaluate(machine.tasks, sizes), evaluate(machine.work, sizes)
            work //= machine.lanes
            grain = max(1, tasks * CLAIMED_WORK // work if work >= PARALLEL_WORK else tasks)
            is_parallel |= grain < tasks or bool(machine.callees)
            numbers += tasks, grain
        numbers += *map(sizes.__getitem__, self._symbols), *self._addresses
        return np.array(numbers, np.int64), is_parallel

    def table(self, steps: list[Kernel | Call], plan: Plan) -> Array:
        """The driver's table for some consecutive steps."""
        tables, key = self._tables.setdefault(plan, {}), (steps[0], steps[-1])
        if key not in tables:
            words = [word for step in steps for word in self._words(step, plan)]
            tables[key] = np.array([runtime().pool.address, len(steps), *words], np.int64)
        return tables[key]

    def _words(self, step: Kernel | Call, plan: Plan) -> list[int]:
        machine, arguments = self.kernels[step], list[int]()
        for buffer, start in self.arguments_of(step):
            array, byte = plan.places[buffer]
            arguments += array, byte + start
        for address in addresses_for(machine):
            arguments += NO_ARRAY, self._addresses[address]
        for symbol in machine.symbols:
            arguments += NO_ARRAY, self._symbols[symbol]
        return [machine.address, self._machines[machine], len(arguments) // 2, *arguments]


class Executable(Code):
    """The code of one program."""

    def __init__(
        self,
        program: Program,
        eager: Collection[EagerKernel] = (),
        target: Target | None = None,
        has_chains: bool = True,
    ) -> None:
        """The kernels in `eager` are called even if there is generated code for them."""
        self._program, self.target = program, target or default_target()
        calls = [step for step in program.steps if isinstance(step, Call)]
        called = {call for call in calls if not has_code(call.kernel) or call.kernel in eager}
        foreign = {*program.inputs, *results_of(called)}
        steps = {
            step: Invocation(None, step.buffers, [])
            if step in called
            else self._code(step, foreign)
            for step in (with_chains(program, planned_threads()) if has_chains else program.steps)
        }
        super().__init__(program.inputs, program.outputs, steps)

    @property
    def program(self) -> Program:
        return self._program

    def _code(self, step: Kernel | Call, foreign: set[Buffer]) -> Invocation:
        if isinstance(step, Call) and loop_in(step.kernel):
            return Invocation.of(compile_repeat(step, self.target), step.buffers, {})
        return invocation_of(step, self.target, foreign)
