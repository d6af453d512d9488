"""A compiled program, ready to run on arrays."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from stridewise.codegen.cpu.driver import NO_ARRAY, runtime
from stridewise.codegen.cpu.kernels import MachineKernel, compile_kernel
from stridewise.codegen.cpu.target import Target, host
from stridewise.eager import dtypes, profiling
from stridewise.eager.backends import HOST
from stridewise.eager.memory import Array, allocate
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

    def __init__(self, program: Program, target: Target | None = None) -> None:
        self.program, self.target = program, target or host()
        calls = [step for step in program.steps if isinstance(step, Call)]
        self.results = [buffer for call in calls for buffer in call.results.values()]
        foreign = {*program.inputs, *self.results}
        self.kernels: dict[Kernel, MachineKernel] = {
            step: compile_kernel(step, self.target, {b for b in step.buffers if b not in foreign})
            for step in program.steps
            if isinstance(step, Kernel)
        }

    def buffers_of(self, step: Kernel | Call) -> list[Buffer]:
        """Those that must be in memory."""
        buffers = step.buffers
        return (
            buffers
            if isinstance(step, Call)
            else [buffers[at] for at in self.kernels[step].buffers]
        )


class Launch:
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
        outputs = [buffer for buffer in program.outputs if buffer not in set(results)]
        self._fresh = [self._spec(buffer) for buffer in outputs]
        self._places = {buffer: (at, 0) for at, buffer in enumerate(program.inputs + outputs)}
        uses = [executable.buffers_of(step) for step in program.steps]
        self._plan_arena(uses)
        first_result = len(program.inputs) + len(self._fresh)
        self._places.update({buffer: (at, 0) for at, buffer in enumerate(results, first_result)})
        self._blanks = [None] * len(results)
        self._outputs = [self._places[buffer][0] for buffer in program.outputs]
        last_use = {
            buffer: step for step, buffers in zip(program.steps, uses) for buffer in buffers
        }
        self._freed_after: dict[Kernel | Call, list[int]] = {step: [] for step in program.steps}
        for buffer in set(results).difference(program.outputs):
            self._freed_after[last_use[buffer]].append(self._places[buffer][0])
        # Each action runs one eager kernel, or all the generated ones between two of those.
        self._actions: list[tuple[Sequence[Kernel | Call], Callable[[list[Array]], object]]] = []
        for _, run in itertools.groupby(
            program.steps, lambda s: s if one_by_one or isinstance(s, Call) else None
        ):
            steps = list(run)
            self._actions.append((steps, self._action(steps)))

    def __call__(self, inputs: list[Array]) -> list[Array]:
        """Each input must have its buffer's layout. Written inputs are changed in place."""
        arrays = self._arrays(inputs)
        for _, action in self._actions:
            action(arrays)
        return [arrays[at] for at in self._outputs]

    def profiled(self, inputs: list[Array]) -> list[Array]:
        """The same, reporting each action. The first is charged with the memory for all."""
        arrays = self._arrays(inputs)
        nbytes = sum(spec.span * spec.dtype.itemsize for spec in self._fresh)
        for steps, action in self._actions:
            with profiling.compiled_kernel(steps[0].name, nbytes):
                action(arrays)
            nbytes = 0
        return [arrays[at] for at in self._outputs]

    def _arrays(self, inputs: list[Array]) -> list[Array]:
        if self._is_parallel:
            self._pool.prepare()
        try:
            return [*inputs, *self._constants, *map(allocate, self._fresh), *self._blanks]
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
        kernels = [step for step in steps if isinstance(step, Kernel)]
        action: Callable[[list[Array]], object]
        if isinstance(steps[0], Call):
            action = self._call(steps[0])
        else:
            words = [
                self._pool.address,
                len(kernels),
                *[w for k in kernels for w in self._words(k)],
            ]
            action = functools.partial(self._drive, np.array(words, np.int64))
        if not (freed := [at for step in steps for at in self._freed_after[step]]):
            return action

        def act_and_free(arrays: list[Array]) -> None:
            action(arrays)
            for at in freed:
                arrays[at] = None

        return act_and_free

    def _words(self, kernel: Kernel) -> list[int]:
        machine = self._executable.kernels[kernel]
        tasks, work = (
            evaluate(machine.tasks, self._sizes),
            evaluate(machine.work, self._sizes) // machine.lanes,
        )
        grain = tasks if work < PARALLEL_WORK else max(1, tasks * CLAIMED_WORK // work)
        self._is_parallel |= grain < tasks
        arguments = [self._places[buffer] for buffer in self._executable.buffers_of(kernel)]
        arguments += [(NO_ARRAY, self._sizes[symbol]) for symbol in machine.symbols]
        return [machine.address, tasks, grain, len(arguments), *itertools.chain(*arguments)]

    def _call(self, call: Call) -> Callable[[list[Array]], None]:
        kernel = self._kernels.get(call.kernel, call.kernel)
        getters = [self._getter(operand) for operand in call.operands]
        places = [(position, self._places[buffer][0]) for position, buffer in call.results.items()]

        def run(arrays: list[Array]) -> None:
            results = kernel([get(arrays) for get in getters])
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
