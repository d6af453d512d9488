"""A compiled program, ready to run on a GPU."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from stridewise.codegen.buffers import Placement
from stridewise.codegen.cuda import modules
from stridewise.codegen.cuda.emitter import DeviceKernel
from stridewise.codegen.cuda.facts import Facts
from stridewise.codegen.cuda.kernels import emit
from stridewise.codegen.cuda.runs import Run
from stridewise.codegen.cuda.schedule import VECTOR_BYTES
from stridewise.codegen.launch import Binding, Callee, Callees, Part, Resumable
from stridewise.eager.core.devices import Device
from stridewise.eager.core.spec import Spec, make_spec
from stridewise.eager.cuda import attention
from stridewise.eager.cuda.backend import CudaBackend
from stridewise.eager.runtime.backends import HOST, backend_of
from stridewise.eager.runtime.memory import Array, flat_bytes, is_on_gpu
from stridewise.ir import loops
from stridewise.ir.interpreter import Sizes
from stridewise.ir.loops import Buffer, Call, Kernel, Program


class Executable:
    """The CUDA C of a program. One executable serves every value of the symbolic sizes."""

    def __init__(self, program: Program) -> None:
        self.program = program
        calls = [step for step in program.steps if isinstance(step, Call)]
        self.attention = {call: code for call in calls if (code := _attention_of(call))}
        self.called = {call.kernel for call in calls if call not in self.attention}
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


class Frame(list[Array]):
    """One call's arrays, and their addresses.

    An input may be a number, or a 0-d tensor, on the host. Its address is that of a copy.
    """

    addresses: list[int]


class Launch(Resumable):
    """Each part does its work, or returns the launches that will."""

    def __init__(
        self, code: Executable, device: Device, binding: Binding, callees: Callees, one_by_one: bool
    ) -> None:
        self._code, self._backend = code, cast(CudaBackend, backend_of(device))
        program, generated = code.program, code.kernels(binding.sizes)
        self._facts = {kernel: Facts.of(kernel, binding.sizes) for kernel in generated}
        with self._backend.selected():
            modules.load([*generated.values(), *code.attention.values()])
        steps = [step for step in program.steps if isinstance(step, Call) or step in generated]
        uses = {s: s.buffers if isinstance(s, Call) else generated[s].buffers for s in steps}
        calls = [step for step in steps if isinstance(step, Call)]
        placement = Placement(program.inputs, program.outputs, uses, calls)
        super().__init__(placement, device, binding, callees, one_by_one)

    @property
    def program(self) -> Program:
        return self._code.program

    def resume(self, inputs: list[Array], done: list[Any]) -> list[Array]:
        """`done` gains the frame, and then each part's remaining launches."""
        with self._backend.selected():
            self._start(inputs, done)
            for part in self._parts[len(done) - 1 :]:
                _advance(part, done)
        return [done[0][at] for at in self._outputs]

    def in_steps(
        self, inputs: list[Array], done: list[Any]
    ) -> Iterator[tuple[Kernel | Call, Callable[[], None]]]:
        with self._backend.selected():
            self._start(inputs, done)
            for step, part in list(zip(self._first_steps, self._parts))[len(done) - 1 :]:
                if step is None:
                    _advance(part, done)
                else:
                    yield step, functools.partial(_advance, part, done)

    def _wait(self) -> None:
        self._backend.xp.cuda.get_current_stream().synchronize()

    def _start(self, inputs: list[Array], done: list[Any]) -> None:
        if not done:
            done.append(self._frame([*inputs, *self._constants]))
        elif len(done) > 1:
            collections.deque(done[-1], maxlen=0)

    def _frame(self, inputs: list[Array]) -> Frame:
        frame = Frame([*inputs, *map(self._backend.allocate, self._fresh), *self._blanks])
        frame.addresses = [array.data.ptr if is_on_gpu(array) else 0 for array in frame]
        hosted = [at for at, array in enumerate(inputs) if not is_on_gpu(array)]
        if hosted:  # They cross in one copy, so a graph's launches need not change with them.
            parts = [inputs[at].tobytes("A") for at in hosted]
            parts = [part + bytes(-len(part) % VECTOR_BYTES) for part in parts]
            packed = np.frombuffer(b"".join(parts), np.uint8)
            memory = self._backend.xp.cuda.alloc(packed.size)
            memory.copy_from_host_async(packed.ctypes.data, packed.size)
            for at, start in zip(hosted, itertools.accumulate(map(len, parts), initial=memory.ptr)):
                frame.addresses[at] = start
            frame.append(memory)
        return frame

    def _generated(self, steps: list[Kernel]) -> Part:
        run = Run(steps, self._variant, self._places, self.sizes)
        return lambda frame: run.actions(frame.addresses)

    def _variant(self, kernel: Kernel, misaligned: frozenset[Buffer]) -> DeviceKernel:
        facts = self._facts[kernel]
        if misaligned:
            facts = facts._replace(misaligned=misaligned.intersection(kernel.buffers))
        return self._code.variant(kernel, facts)

    def _call(self, call: Call, callee: Callee) -> Part:
        compute = super()._call(
            call, self._attend(call) if call in self._code.attention else callee
        )
        places = [self._places[buffer][0] for buffer in call.results.values()]

        def run(frame: Frame) -> None:
            compute(frame)
            for at in places:
                frame.addresses[at] = frame[at].data.ptr

        return run

    def _attend(self, call: Call) -> Callee:
        code, backend = self._code.attention[call], self._backend
        wanted = {position: self._spec(buffer) for position, buffer in call.results.items()}
        with backend.selected():
            (function,) = modules.load([code])

        def run(arrays: Sequence[Array]) -> list[Array]:
            results = [
                backend.allocate(wanted.get(at) or make_spec(shape, code.dtype, self._device))
                for at, shape in enumerate(code.result_shapes(arrays))
            ]
            code.launch(function, list(map(backend.upload, arrays)), results, call.kernel.attrs)
            return results

        return run

    def _viewer(self, at: int, spec: Spec, offset: int) -> Part:
        def get(frame: Frame) -> Array:
            array = frame[at]
            backend = self._backend if is_on_gpu(array) else HOST
            return backend.view(flat_bytes(array), spec, offset)

        return get


def _attention_of(call: Call) -> attention.Attention | None:
    return attention.kernel_for(call.name, call.operands, call.kernel.attrs)


def _advance(part: Part, done: list[Any]) -> None:
    done.append(map(operator.call, part(done[0]) or ()))
    # This loop is in C, so no interrupt can come between a launch and its being taken off.
    collections.deque(done[-1], maxlen=0)
