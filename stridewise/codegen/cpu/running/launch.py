"""Machine code at particular sizes, ready to run on arrays."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

from stridewise.codegen.cpu.executable import Code
from stridewise.codegen.cpu.running.batches import allocate_batch, is_worth_batching
from stridewise.codegen.cpu.running.driver import runtime
from stridewise.codegen.launch import Binding, Callees, Part, Resumable
from stridewise.eager.core.devices import CPU
from stridewise.eager.core.spec import Spec
from stridewise.eager.runtime.backends import HOST
from stridewise.eager.runtime.memory import Array, allocate, allocator
from stridewise.ir.loops import Buffer, Call, Kernel, Program


class Launch(Resumable):
    """The native driver runs all the generated kernels between two eager ones, from a table."""

    def __init__(self, code: Code, binding: Binding, callees: Callees, one_by_one: bool) -> None:
        self._code, (self._drive, self._pool, _) = code, runtime()
        self._numbers, self._is_parallel = code.numbers(binding.sizes)
        super().__init__(code.placement, CPU, binding, callees, one_by_one)
        placement, aligned = code.placement, code.streams
        self._batches: list[tuple[list[int], Spec]] = []
        allocators: dict[Buffer, Callable[[], Array]] = {}
        for model, places in placement.arrays_like.items():
            spec = self._fresh[places[0] - len(placement.inputs)]
            if not isinstance(model.numel, int) and is_worth_batching(spec, len(places)):
                self._batches.append((places, spec))
                allocators[model] = type(None)
            else:
                allocators[model] = allocator(spec, aligned=aligned)
        self._allocators = [allocators[model] for model in placement.models]
        arena = self._fresh[len(placement.outputs) :]
        self._allocators += [functools.partial(allocate, spec, aligned=aligned) for spec in arena]

    @property
    def program(self) -> Program:
        return self._code.program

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
            fresh = map(operator.call, self._allocators)
            arrays = [*inputs, *self._constants, *fresh, *self._blanks]
            for places, spec in self._batches:
                for at, array in zip(places, allocate_batch(spec, len(places))):
                    arrays[at] = array
            return arrays
        except MemoryError as error:
            raise RuntimeError(f"can't allocate memory: {error}") from None

    def _generated(self, steps: list[Kernel | Call]) -> Part:
        return functools.partial(self._drive, self._code.table(steps, self._plan), self._numbers)

    def _viewer(self, at: int, spec: Spec, offset: int) -> Part:
        return lambda arrays: HOST.view(arrays[at].ravel("K").view("uint8"), spec, offset)
