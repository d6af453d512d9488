"""A compiled program, ready to run on arrays."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from stridewise.codegen.buffers import Placement, results_of
from stridewise.codegen.cpu.driver import NO_ARRAY, runtime
from stridewise.codegen.cpu.kernels import (
    MachineKernel,
    compile_call,
    compile_kernel,
    is_compilable,
)
from stridewise.codegen.cpu.schedule import is_worth_streaming
from stridewise.codegen.cpu.target import Target, host
from stridewise.codegen.cpu.transforms import rebased
from stridewise.codegen.launch import Binding, Callees, Part, Resumable
from stridewise.eager.core.devices import CPU
from stridewise.eager.core.spec import Spec
from stridewise.eager.runtime.backends import HOST
from stridewise.eager.runtime.memory import Array, allocate, allocator
from stridewise.ir.graph import EagerKernel
from stridewise.ir.loops import Buffer, Call, Kernel, Program
from stridewise.ir.symbolic import evaluate

PARALLEL_WORK = 30_000  # With fewer instructions than this, waking another thread does not pay.
CLAIMED_WORK = 10_000  # About how many a thread takes on at a time.


class Executable:
    """The machine code of a program. One executable serves every value of the symbolic sizes."""

    def __init__(
        self, program: Program, eager: Collection[EagerKernel] = (), target: Target | None = None
    ) -> None:
        """The kernels in `eager` are called even if there is generated code for them."""
        self.program, self.target = program, target or host()
        calls = [step for step in program.steps if isinstance(step, Call)]
        self.kernels: dict[Kernel | Call, MachineKernel] = {
            call: compile_call(call, self.target)
            for call in calls
            if is_compilable(call) and call.kernel not in eager
        }
        calls = [call for call in calls if call not in self.kernels]
        foreign = {*program.inputs, *results_of(calls)}
        self._starts: dict[Kernel | Call, dict[Buffer, int]] = {}
        for step in program.steps:
            if isinstance(step, Kernel):
                buffers = set(step.buffers) - step.private
                movable = {buffer for buffer in buffers if not is_worth_streaming(buffer)}
                kernel, self._starts[step] = rebased(step, movable)
                self.kernels[step] = compile_kernel(kernel, self.target, buffers - foreign)
        uses = {step: self._buffers_of(step) for step in program.steps}
        self.placement = Placement(program, uses, calls)
        # Code that was scheduled for huge sizes relies on alignment at small ones too.
        self.streams = any(map(is_worth_streaming, itertools.chain(*uses.values())))

    def arguments_of(self, step: Kernel | Call) -> list[tuple[Buffer, int]]:
        """The addresses that a step's code takes: each a buffer, and a number of bytes into it."""
        starts = self._starts.get(step, {})
        return [(b, starts.get(b, 0) * b.dtype.itemsize) for b in self.placement.uses[step]]

    def _buffers_of(self, step: Kernel | Call) -> list[Buffer]:
        """Those that must be in memory."""
        buffers, machine = step.buffers, self.kernels.get(step)
        return [buffers[at] for at in machine.buffers] if machine else buffers


class Launch(Resumable):
    """The native driver runs all the generated kernels between two eager ones, from a table."""

    def __init__(
        self, code: Executable, binding: Binding, callees: Callees, one_by_one: bool
    ) -> None:
        self._code, self._is_parallel = code, False
        self._drive, self._pool = runtime()
        super().__init__(code.placement, CPU, binding, callees, one_by_one)
        count, aligned = len(code.placement.outputs), code.streams
        outputs, arena = self._fresh[:count], self._fresh[count:]
        self._allocators = [allocator(spec, aligned=aligned) for spec in outputs]
        self._allocators += [functools.partial(allocate, spec, aligned=aligned) for spec in arena]

    def __call__(self, inputs: list[Array]) -> list[Array]:
        if len(self._parts) != 1:
            return super().__call__(inputs)
        arrays = self._arrays(inputs)  # No interrupt can cut a single part in two.
        self._parts[0](arrays)
        return [*map(arrays.__getitem__, self._outputs)]

    def resume(self, inputs: list[Array], done: list[Any]) -> list[Array]:
        """`done` gains the arrays, and then an item for each part that has run."""
        if not done:
            done.append(self._arrays(inputs))
        arrays = done[0]
        # This loop is in C, so no interrupt can come between a native part and its item.
        done += map(operator.call, self._parts[len(done) - 1 :], itertools.repeat(arrays))
        return [arrays[at] for at in self._outputs]

    def in_steps(
        self, inputs: list[Array], done: list[Any]
    ) -> Iterator[tuple[Kernel | Call, Callable[[], None]]]:
        if not done:
            done.append(self._arrays(inputs))
        for step, part in list(zip(self._first_steps, self._parts))[len(done) - 1 :]:
            run = functools.partial(done.extend, map(part, done[:1]))
            if step is None:
                run()
            else:
                yield step, run

    def _arrays(self, inputs: list[Array]) -> list[Array]:
        if self._is_parallel:
            self._pool.prepare()
        try:
            return [*inputs, *self._constants, *map(operator.call, self._allocators), *self._blanks]
        except MemoryError as error:
            raise RuntimeError(f"can't allocate memory: {error}") from None

    def _generated(self, steps: list[Kernel | Call]) -> Part:
        words = [word for step in steps for word in self._words(step)]
        table = np.array([self._pool.address, len(steps), *words], np.int64)
        return functools.partial(self._drive, table)

    def _words(self, step: Kernel | Call) -> list[int]:
        """One step's part of the driver's table."""
        machine, sizes = self._code.kernels[step], self.sizes
        places = [(self._places[buffer], byte) for buffer, byte in self._code.arguments_of(step)]
        arguments = [(array, start + byte) for (array, start), byte in places]
        arguments += [(NO_ARRAY, sizes[symbol]) for symbol in machine.symbols]
        tasks, work = evaluate(machine.tasks, sizes), evaluate(machine.work, sizes) // machine.lanes
        grain = max(1, tasks * CLAIMED_WORK // work if work >= PARALLEL_WORK else tasks)
        self._is_parallel |= grain < tasks
        return [machine.address, tasks, grain, len(arguments), *itertools.chain(*arguments)]

    def _viewer(self, at: int, spec: Spec, offset: int) -> Part:
        return lambda arrays: HOST.view(arrays[at].ravel("K").view("uint8"), spec, offset)
