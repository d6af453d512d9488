"""What a launch does on any device: it finishes when interrupted, and can run step by step."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator
from typing import Any

from stridewise.eager import profiling
from stridewise.eager.interrupts import INTERRUPTS
from stridewise.eager.memory import Array
from stridewise.eager.spec import Spec
from stridewise.ir.loops import Buffer, Call, Kernel, Operand


class Resumable(abc.ABC):
    """A call keeps its progress in a list, `done`, whose first item is the call's memory."""

    _fresh: list[Spec]  # What each call allocates.

    @abc.abstractmethod
    def resume(self, inputs: list[Array], done: list[Any]) -> list[Array]:
        """Start a call, or go on with one that was interrupted, so that no write happens twice."""

    @abc.abstractmethod
    def in_steps(
        self, inputs: list[Array], done: list[Any]
    ) -> Iterator[tuple[Kernel | Call, Callable[[], None]]]:
        """The first step of each part that remains, and a function that runs the part."""

    @abc.abstractmethod
    def _getter(self, operand: Operand) -> Callable[[Any], Array]:
        """How to find an operand in a call's memory."""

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
