"""A compiled program, ready to run on a GPU. It offers what `cpu.executable` does."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from stridewise.codegen.cuda import modules
from stridewise.codegen.cuda.emitter import DeviceKernel
from stridewise.codegen.cuda.facts import Facts
from stridewise.codegen.cuda.kernels import emit
from stridewise.codegen.cuda.runs import Action, Run
from stridewise.codegen.cuda.schedule import VECTOR_BYTES
from stridewise.codegen.launch import Resumable
from stridewise.eager import dtypes
from stridewise.eager.backends import HOST, backend_of
from stridewise.eager.cuda.backend import CudaBackend
from stridewise.eager.devices import Device
from stridewise.eager.memory import Array, flat_bytes, is_on_gpu
from stridewise.eager.spec import OperandSpec, Spec, make_spec
from stridewise.eager.state import local
from stridewise.ir import loops
from stridewise.ir.graph import EagerKernel
from stridewise.ir.interpreter import Sizes, concrete_spec
from stridewise.ir.loops import Buffer, Call, Kernel, Operand, Program
from stridewise.ir.symbolic import evaluate
from stridewise.passes.memory_plan import plan_memory


class Executable:
    """The CUDA C of a program. One executable serves every value of the symbolic sizes."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._variants: dict[tuple[Kernel, Facts], DeviceKernel] = {}

    def variant(self, kernel: Kernel, facts: Facts) -> DeviceKernel:
        if (kernel, facts) not in self._variants:
            self._variants[kernel, facts] = emit(kernel, facts)
        return self._variants[kernel, facts]

    def kernels(self, sizes: Sizes) -> dict[Kernel, DeviceKernel]:
        """The code that runs at some sizes, on aligned buffers."""
        kernels = [step for step in self.program.steps if isinstance(step, Kernel)]
        busy = [kernel for kernel in kernels if loops.points(kernel.rows)]
        return {kernel: self.variant(kernel, Facts.of(kernel, sizes)) for kernel in busy}


class Frame(NamedTuple):
    """One call's arrays: the inputs, the fresh outputs, the arena, and eager kernels' results.

    An input may be a number, or a 0-d tensor, on the host. Its address is that of a copy.
    """

    arrays: list[Array]
    addresses: list[int]


Segment = Callable[[Frame], Iterable[Action]]  # It does its work, or returns what will.


class Launch(Resumable):
    """An executable at particular sizes, with all worked out that can be before a call."""

    def __init__(
        self,
        executable: Executable,
        device: Device,
        sizes: Sizes,
        constants: Sequence[Array],
        kernels: Mapping[EagerKernel, Callable[[Sequence[Array]], list[Array]]],
        one_by_one: bool = False,
    ) -> None:
        """`constants` are the last inputs. `kernels` says what to call for each eager kernel."""
        self._executable, self._sizes, self._device = executable, sizes, device
        self._constants, self._kernels = constants, kernels
        self._backend = cast(CudaBackend, backend_of(device))
        program, generated = executable.program, executable.kernels(sizes)
        self._facts = {kernel: Facts.of(kernel, sizes) for kernel in generated}
        with self._backend.selected():
            modules.load(list(generated.values()))
        steps = [step for step in program.steps if isinstance(step, Call) or step in generated]
        results = [b for step in steps if isinstance(step, Call) for b in step.results.values()]
        outputs = [b for b in program.outputs if b not in (*program.inputs, *results)]
        self._fresh = [self._spec(buffer) for buffer in outputs]
        self._places = {buffer: (at, 0) for at, buffer in enumerate(program.inputs + outputs)}
        arena = len(self._places)
        self._places.update({buffer: (at, 0) for at, buffer in enumerate(results, arena + 1)})
        uses = [s.buffers if isinstance(s, Call) else generated[s].buffers for s in steps]
        self._plan_arena(uses, arena)
        self._blanks = [None] * len(results)
        self._outputs = [self._places[buffer][0] for buffer in program.outputs]
        last_use = {buffer: step for step, buffers in zip(steps, uses) for buffer in buffers}
        freed = collections.defaultdict(list)
        for buffer in set(results).difference(program.outputs):
            freed[last_use[buffer]].append(self._places[buffer][0])
        self._segments: list[Segment] = []
        self._first_steps: list[Kernel | Call | None] = []  # None if it only frees memory.
        for _, run in itertools.groupby(steps, lambda s: (one_by_one or type(s) is Call) and s):
            self._add_segment(list(run), freed)

    def resume(self, inputs: list[Array], done: list[Any]) -> list[Array]:
        """`done` gains the frame, and then each segment's remaining launches."""
        with self._backend.selected():
            self._start(inputs, done)
            for segment in self._segments[len(done) - 1 :]:
                _advance(segment, done)
        return [done[0].arrays[at] for at in self._outputs]

    def in_steps(
        self, inputs: list[Array], done: list[Any]
    ) -> Iterator[tuple[Kernel | Call, Callable[[], None]]]:
        """The first step of each segment that remains, and a function that runs the segment."""
        with self._backend.selected():
            self._start(inputs, done)
            for step, segment in list(zip(self._first_steps, self._segments))[len(done) - 1 :]:
                if step is None:
                    _advance(segment, done)
                else:
                    yield step, functools.partial(_advance, segment, done)

    def _wait(self) -> None:
        self._backend.xp.cuda.get_current_stream().synchronize()

    def _start(self, inputs: list[Array], done: list[Any]) -> None:
        if not done:
            done.append(self._frame([*inputs, *self._constants]))
        elif len(done) > 1:
            collections.deque(done[-1], maxlen=0)

    def _frame(self, inputs: list[Array]) -> Frame:
        arrays: list[Array] = [*inputs, *map(self._backend.allocate, self._fresh), *self._blanks]
        addresses = [array.data.ptr if is_on_gpu(array) else 0 for array in arrays]
        hosted = [at for at, array in enumerate(inputs) if not is_on_gpu(array)]
        if hosted:  # They cross in one copy, so a graph's launches need not change with them.
            parts = [inputs[at].tobytes("A") for at in hosted]
            parts = [part + bytes(-len(part) % VECTOR_BYTES) for part in parts]
            packed = np.frombuffer(b"".join(parts), np.uint8)
            memory = self._backend.xp.cuda.alloc(packed.size)
            memory.copy_from_host_async(packed.ctypes.data, packed.size)
            for at, start in zip(hosted, itertools.accumulate(map(len, parts), initial=memory.ptr)):
                addresses[at] = start
            arrays.append(memory)
        return Frame(arrays, addresses)

    def _spec(self, tensor: Buffer | Operand) -> Spec:
        spec = concrete_spec(tensor.shape, tensor.dtype, tensor.strides, self._sizes)
        return spec.on(self._device)

    def _plan_arena(self, uses: Sequence[Sequence[Buffer]], arena: int) -> None:
        temporaries = {buffer for buffers in uses for buffer in buffers} - self._places.keys()
        nbytes = {b: evaluate(b.numel, self._sizes) * b.dtype.itemsize for b in temporaries}
        offsets, self.arena_bytes = plan_memory(uses, nbytes)
        self._places.update({buffer: (arena, offset) for buffer, offset in offsets.items()})
        self._fresh.append(make_spec((self.arena_bytes,), dtypes.uint8, self._device))

    def _add_segment(self, steps: list[Kernel | Call], freed: Mapping[Any, list[int]]) -> None:
        if isinstance(steps[0], Call):
            self._segments.append(self._call(steps[0]))
        else:
            run = Run(cast("list[Kernel]", steps), self._variant, self._places, self._sizes)
            self._segments.append(lambda frame: run.actions(frame.addresses))
        self._first_steps.append(steps[0])
        if places := [at for step in steps for at in freed.get(step, ())]:
            self._segments.append(functools.partial(_free, places))
            self._first_steps.append(None)

    def _variant(self, kernel: Kernel, misaligned: frozenset[Buffer]) -> DeviceKernel:
        facts = self._facts[kernel]
        if misaligned:
            facts = facts._replace(misaligned=misaligned.intersection(kernel.buffers))
        return self._executable.variant(kernel, facts)

    def _call(self, call: Call) -> Segment:
        kernel, getters = self._kernels[call.kernel], list(map(self._getter, call.operands))
        places = [(position, self._places[buffer][0]) for position, buffer in call.results.items()]

        def run(frame: Frame) -> Iterable[Action]:
            results = kernel([get(frame) for get in getters])
            for position, at in places:
                frame.arrays[at] = results[position]
                frame.addresses[at] = results[position].data.ptr
            return ()

        return run

    def _getter(self, operand: Operand) -> Callable[[Frame], Array]:
        spec = self._spec(operand)
        if operand.buffer is None:
            constant = np.broadcast_to(dtypes.cast_number(operand.value, spec.dtype), spec.shape)
            return lambda frame: constant
        at, start = self._places[operand.buffer]
        offset = start // spec.dtype.itemsize + evaluate(operand.offset, self._sizes)

        def get(frame: Frame) -> Array:
            array = frame.arrays[at]
            backend = self._backend if is_on_gpu(array) else HOST
            return backend.view(flat_bytes(array), spec, offset)

        return get


@dataclasses.dataclass(frozen=True)
class DeviceCall:
    """An eager kernel on a GPU. It takes arrays from anywhere."""

    kernel: EagerKernel
    device: Device

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        kernel, backend = self.kernel, backend_of(self.device)
        specs, results = kernel.specs, kernel.results
        if results[0].device is not self.device:  # It is part of a decomposition.
            specs = tuple([x.on(self.device) if isinstance(x, Spec) else x for x in specs])
            results = tuple([spec.on(self.device) for spec in results])
        operands = [self._operand(array, spec) for array, spec in zip(arrays, specs)]
        result = results if kernel.several else results[0]
        run = kernel.primitive.run
        computed = local.state.quietly(run, backend, specs, operands, kernel.attrs, result)
        return list(computed) if kernel.several else [computed]

    def _operand(self, array: Array, spec: OperandSpec) -> Any:
        if not isinstance(spec, Spec):
            return array.item()
        return backend_of(spec.device).upload(array)


def _advance(segment: Segment, done: list[Any]) -> None:
    done.append(map(operator.call, segment(done[0])))
    # This loop is in C, so no interrupt can come between a launch and its being taken off.
    collections.deque(done[-1], maxlen=0)


def _free(places: list[int], frame: Frame) -> Iterable[Action]:
    """The pool reuses memory in the order of the stream, so nothing need wait for the GPU."""
    for at in places:
        frame.arrays[at] = None
    return ()
