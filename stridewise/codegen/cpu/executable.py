"""A compiled program, ready to run on arrays."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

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
from stridewise.codegen.launch import Resumable
from stridewise.eager import dtypes
from stridewise.eager.backends import HOST
from stridewise.eager.memory import Array, allocate, allocator
from stridewise.eager.spec import Spec, make_spec
from stridewise.ir.graph import EagerKernel
from stridewise.ir.interpreter import Sizes, concrete_spec
from stridewise.ir.loops import Buffer, Call, Kernel, Operand, Program
from stridewise.ir.symbolic import evaluate
from stridewise.passes.memory_plan import plan_memory

PARALLEL_WORK = 30_000  # With fewer instructions than this, waking another thread does not pay.
CLAIMED_WORK = 10_000  # About how many a thread takes on at a time.


class Executable:
    """The machine code of a program. One executable serves every value of the symbolic sizes."""

    def __init__(
        self, program: Program, target: Target | None = None, eager: Collection[EagerKernel] = ()
    ) -> None:
        """The kernels in `eager` are called even if there is generated code for them."""
        self.program, self.target = program, target or host()
        calls = [step for step in program.steps if isinstance(step, Call)]
        self.kernels: dict[Kernel | Call, MachineKernel] = {
            call: compile_call(call, self.target)
            for call in calls
            if is_compilable(call) and call.kernel not in eager
        }
        self.results = [
            b for call in calls if call not in self.kernels for b in call.results.values()
        ]
        self.foreign = foreign = {*program.inputs, *self.results}
        self._starts: dict[Kernel | Call, dict[Buffer, int]] = {}
        for step in program.steps:
            if isinstance(step, Kernel):
                buffers = set(step.buffers) - step.private
                movable = {buffer for buffer in buffers if not is_worth_streaming(buffer)}
                kernel, self._starts[step] = rebased(step, movable)
                self.kernels[step] = compile_kernel(kernel, self.target, buffers - foreign)

    def arguments_of(self, step: Kernel | Call) -> list[tuple[Buffer, int]]:
        """The addresses that a step's code takes: each a buffer, and a number of bytes into it."""
        starts = self._starts.get(step, {})
        return [(b, starts.get(b, 0) * b.dtype.itemsize) for b in self.buffers_of(step)]

    def is_native(self, step: Kernel | Call) -> bool:
        return step in self.kernels

    def buffers_of(self, step: Kernel | Call) -> list[Buffer]:
        """Those that must be in memory."""
        buffers = step.buffers
        return (
            [buffers[at] for at in self.kernels[step].buffers] if step in self.kernels else buffers
        )


class Launch(Resumable):
    """An executable at particular sizes, with all worked out that can be before a call.

    A call works on a list of arrays: the inputs, the outputs that kernels fill, the arena of
    temporaries, and a place for each result of an eager kernel.
    """

    def __init__(
        self,
        executable: Executable,
        sizes: Sizes | None = None,
        constants: Sequence[Array] = (),
        kernels: Mapping[EagerKernel, EagerKernel] | None = None,
        one_by_one: bool = False,
    ) -> None:
        """`constants` are the last inputs. `kernels` gives the eager kernels for these sizes."""
        self._executable, self._sizes = executable, sizes or {}
        self._constants, self._kernels = constants, kernels or {}
        self._drive, self._pool = runtime()
        self._is_parallel = False
        program, results = executable.program, executable.results
        outputs = [buffer for buffer in program.outputs if buffer not in executable.foreign]
        self._fresh = [self._spec(buffer) for buffer in outputs]
        self._places = {buffer: (at, 0) for at, buffer in enumerate(program.inputs + outputs)}
        uses = [executable.buffers_of(step) for step in program.steps]
        # Code that was scheduled for huge sizes relies on alignment at small ones too.
        streams = any(is_worth_streaming(buffer) for buffers in uses for buffer in buffers)
        self._allocators = [allocator(spec, aligned=streams) for spec in self._fresh]
        self._plan_arena(uses)
        arena = self._fresh[len(outputs) :]
        self._allocators += [functools.partial(allocate, spec, aligned=streams) for spec in arena]
        first_result = len(program.inputs) + len(self._fresh)
        self._places.update({buffer: (at, 0) for at, buffer in enumerate(results, first_result)})
        self._blanks = [None] * len(results)
        self._outputs = [self._places[buffer][0] for buffer in program.outputs]
        last_use = {
            buffer: step for step, buffers in zip(program.steps, uses) for buffer in buffers
        }
        freed_after: dict[Kernel | Call, list[int]] = {step: [] for step in program.steps}
        for buffer in set(results).difference(program.outputs):
            freed_after[last_use[buffer]].append(self._places[buffer][0])
        # Each action runs one eager kernel, or all the generated ones between two of those.
        self._actions: list[Callable[[list[Array]], object]] = []
        self._first_steps: list[Kernel | Call | None] = []  # None if the action only frees memory.
        for _, run in itertools.groupby(
            program.steps, lambda s: s if one_by_one or not executable.is_native(s) else None
        ):
            steps = list(run)
            self._actions.append(self._action(steps))
            self._first_steps.append(steps[0])
            if freed := [at for step in steps for at in freed_after[step]]:
                self._actions.append(functools.partial(_free, freed))
                self._first_steps.append(None)
        if not one_by_one:  # No one can look between its steps, and there is one for each shape.
            self._places, self._kernels = {}, {}

    def __call__(self, inputs: list[Array]) -> list[Array]:
        if len(self._actions) != 1:
            return super().__call__(inputs)
        arrays = self._arrays(inputs)  # No interrupt can cut a single action in two.
        self._actions[0](arrays)
        return [*map(arrays.__getitem__, self._outputs)]

    def resume(self, inputs: list[Array], done: list[Any]) -> list[Array]:
        """`done` gains the arrays, and then an item for each action that has run."""
        if not done:
            done.append(self._arrays(inputs))
        arrays = done[0]
        # This loop is in C, so no interrupt can come between a native action and its item.
        done += map(operator.call, self._actions[len(done) - 1 :], itertools.repeat(arrays))
        return [arrays[at] for at in self._outputs]

    def in_steps(
        self, inputs: list[Array], done: list[Any]
    ) -> Iterator[tuple[Kernel | Call, Callable[[], None]]]:
        """The first step of each action that remains, and a function that runs the action."""
        if not done:
            done.append(self._arrays(inputs))
        for step, action in list(zip(self._first_steps, self._actions))[len(done) - 1 :]:
            run = functools.partial(done.extend, map(action, done[:1]))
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

    def _spec(self, tensor: Buffer | Operand) -> Spec:
        return concrete_spec(tensor.shape, tensor.dtype, tensor.strides, self._sizes)

    def _plan_arena(self, uses: list[list[Buffer]]) -> None:
        placed = {*self._places, *self._executable.results}
        temporaries = {buffer for buffers in uses for buffer in buffers if buffer not in placed}
        nbytes = {b: evaluate(b.numel, self._sizes) * b.dtype.itemsize for b in temporaries}
        offsets, self.arena_bytes = plan_memory(uses, nbytes)
        if offsets:
            arena = len(self._places)
            self._places.update({buffer: (arena, offset) for buffer, offset in offsets.items()})
            self._fresh.append(make_spec((self.arena_bytes,), dtypes.uint8))

    def _action(self, steps: list[Kernel | Call]) -> Callable[[list[Array]], object]:
        if isinstance(steps[0], Call) and not self._executable.is_native(steps[0]):
            return self._call(steps[0])
        words = [word for step in steps for word in self._words(step)]
        table = np.array([self._pool.address, len(steps), *words], np.int64)
        return functools.partial(self._drive, table)

    def _words(self, step: Kernel | Call) -> list[int]:
        """One step's part of the driver's table."""
        machine, sizes = self._executable.kernels[step], self._sizes
        arguments = [self._place(*each) for each in self._executable.arguments_of(step)]
        arguments += [(NO_ARRAY, sizes[symbol]) for symbol in machine.symbols]
        tasks, work = evaluate(machine.tasks, sizes), evaluate(machine.work, sizes) // machine.lanes
        grain = max(1, tasks * CLAIMED_WORK // work if work >= PARALLEL_WORK else tasks)
        self._is_parallel |= grain < tasks
        return [machine.address, tasks, grain, len(arguments), *itertools.chain(*arguments)]

    def _place(self, buffer: Buffer, byte: int) -> tuple[int, int]:
        """Which array a byte of a buffer is in, and where there."""
        at, start = self._places[buffer]
        return at, start + byte

    def _call(self, call: Call) -> Callable[[list[Array]], None]:
        kernel = self._kernels.get(call.kernel, call.kernel)
        getters = [self._getter(operand) for operand in call.operands]
        places = [(position, self._places[buffer][0]) for position, buffer in call.results.items()]

        def run(arrays: list[Array]) -> None:
            try:
                results = kernel([get(arrays) for get in getters])
            except StopIteration as error:  # It would pass for the end of the actions.
                raise RuntimeError(f"{call.name} raised StopIteration") from error
            for position, at in places:
                arrays[at] = results[position]

        return run

    def _getter(self, operand: Operand) -> Callable[[list[Array]], Array]:
        spec = self._spec(operand)
        if operand.buffer is None:
            constant = np.broadcast_to(dtypes.cast_number(operand.value, spec.dtype), spec.shape)
            return lambda arrays: constant
        at, start = self._places[operand.buffer]
        offset = start // spec.dtype.itemsize + evaluate(operand.offset, self._sizes)
        return lambda arrays: HOST.view(arrays[at].ravel("K").view("uint8"), spec, offset)


def _free(places: list[int], arrays: list[Array]) -> None:
    for at in places:
        arrays[at] = None
