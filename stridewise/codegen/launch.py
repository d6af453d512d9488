"""What a launch does on any device: it finishes when interrupted, and can run step by step."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stridewise.codegen.buffers import Placement
from stridewise.eager.capturing.interrupts import INTERRUPTS
from stridewise.eager.core import dtypes
from stridewise.eager.core.devices import Device
from stridewise.eager.core.spec import Spec, make_spec
from stridewise.eager.runtime import profiling
from stridewise.eager.runtime.backends import HOST
from stridewise.eager.runtime.memory import Array, flat_bytes, on_host
from stridewise.ir.graph import EagerKernel, Node
from stridewise.ir.interpreter import concrete_spec
from stridewise.ir.loops import Buffer, Call, Kernel, Operand, Program
from stridewise.ir.symbolic import Symbol, evaluate

Callee = Callable[[Sequence[Array]], list[Array]]
Callees = Mapping[EagerKernel, Callee]  # What to call for a program's eager kernels at some sizes.
Part = Callable[[Any], Any]  # Is given a call's arrays.


class Binding(NamedTuple):
    """What makes a graph with symbols into a concrete one."""

    sizes: dict[Symbol, int]
    constants: list[Array]  # The last inputs.


class Resumable(abc.ABC):
    """An executable at particular sizes, with all worked out that can be before a call.

    A call keeps its progress in a list, `done`, whose first item is its arrays: see `Placement`.
    """

    def __init__(
        self,
        placement: Placement,
        device: Device,
        binding: Binding,
        callees: Callees,
        one_by_one: bool,
    ) -> None:
        self._device, self._plan = device, placement.plan(binding.sizes)
        self.sizes, self._constants = binding
        self._places, self.arena_bytes = self._plan.places, self._plan.arena_bytes
        specs = {model: self._spec(model) for model in placement.arrays_like}
        self._fresh = [specs[model] for model in placement.models]  # What each call allocates.
        if placement.temporaries:
            self._fresh.append(make_spec((self.arena_bytes,), dtypes.uint8, device))
        self._blanks = [None] * len(placement.results)
        self._outputs = placement.returned_arrays
        self._parts: list[Part] = []
        self._first_steps: list[Kernel | Call | None] = []  # None if the part only frees memory.
        for steps, dead in placement.split(one_by_one) if one_by_one else placement.parts:
            if isinstance(first := steps[0], Call) and first in placement.calls:
                self._parts.append(self._call(first, callees.get(first.kernel, first.kernel)))
            else:
                self._parts.append(self._generated(steps))
            self._first_steps.append(first)
            if dead:
                self._parts.append(functools.partial(_free, [self._places[b][0] for b in dead]))
                self._first_steps.append(None)

    @property
    @abc.abstractmethod
    def program(self) -> Program:
        """The loops that it runs."""

    @abc.abstractmethod
    def resume(self, inputs: list[Array], done: list[Any]) -> list[Array]:
        """Start a call, or go on with one that was interrupted, so that no write happens twice."""

    @abc.abstractmethod
    def in_steps(
        self, inputs: list[Array], done: list[Any]
    ) -> Iterator[tuple[Kernel | Call, Callable[[], None]]]:
        """The first step of each part that remains, and a function that runs the part."""

    @abc.abstractmethod
    def _generated(self, steps: list[Any]) -> Part:
        """What runs the generated code of these steps."""

    @abc.abstractmethod
    def _viewer(self, at: int, spec: Spec, offset: int) -> Part:
        """What makes a view of one of a call's arrays."""

    def __call__(self, inputs: list[Array]) -> list[Array]:
        """Each input must have its buffer's layout. Written inputs change, all of them or none."""
        done: list[Any] = []
        try:
            return self.resume(inputs, done)
        except INTERRUPTS:
            self.resume(inputs, done)
            raise

    def profiled(self, inputs: list[Array], done: list[Any]) -> list[Array]:
        """`resume`, reporting each part. The first is charged with the memory for all."""
        nbytes = sum(spec.span * spec.dtype.itemsize for spec in self._fresh)
        for step, run in self.in_steps(inputs, done):
            with profiling.compiled_kernel(step.name, nbytes):
                run()
                self._wait()
            nbytes = 0
        return self.resume(inputs, done)

    def contents(self, buffer: Buffer, done: list[Any]) -> Array:
        """What a buffer holds, between two parts."""
        return self._getter(Operand(buffer, buffer.shape, buffer.dtype, buffer.strides))(done[0])

    def _wait(self) -> None:  # noqa: B027
        """Return once the device has done what it was given. A CPU already has."""

    def _spec(self, tensor: Buffer | Operand) -> Spec:
        spec = concrete_spec(tensor.shape, tensor.dtype, tensor.strides, self.sizes)
        return spec.on(self._device)

    def _call(self, call: Call, callee: Callee) -> Part:
        getters = [self._getter(operand) for operand in call.operands]
        places = [(position, self._places[buffer][0]) for position, buffer in call.results.items()]

        def run(arrays: list[Array]) -> None:
            try:
                results = callee([get(arrays) for get in getters])
            except StopIteration as error:  # It would pass for the end of the parts.
                raise RuntimeError(f"{call.name} raised StopIteration") from error
            for position, at in places:
                arrays[at] = results[position]

        return run

    def _getter(self, operand: Operand) -> Part:
        spec = self._spec(operand)
        if operand.buffer is None:
            constant = np.broadcast_to(dtypes.cast_number(operand.value, spec.dtype), spec.shape)
            return lambda arrays: constant
        at, start = self._places[operand.buffer]
        offset = start // spec.dtype.itemsize + evaluate(operand.offset, self.sizes)
        return self._viewer(at, spec, offset)


def _free(places: list[int], arrays: list[Array]) -> None:
    """A GPU's pool reuses memory in the order of the stream, so nothing need wait for it."""
    for at in places:
        arrays[at] = None


def host_copy(array: Array, node: Node) -> Array:
    """A copy with the node's shape and layout, wherever and in whatever shape its bytes are."""
    spec = concrete_spec(node.shape, node.dtype, node.strides, {})
    return HOST.view(np.array(on_host(flat_bytes(array))), spec, 0)
