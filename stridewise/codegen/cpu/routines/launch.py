"""A routine that is called by itself, and not as a step of a graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from stridewise.codegen.cpu.executable import addresses_for
from stridewise.codegen.cpu.kernels import MachineKernel
from stridewise.codegen.cpu.routines.callbacks import take_failure
from stridewise.codegen.cpu.running.driver import NO_ARRAY, runtime
from stridewise.eager.core import dtypes
from stridewise.eager.core.spec import make_spec
from stridewise.eager.runtime.memory import Array, allocator
from stridewise.ir.symbolic import Symbol, evaluate

MOST_SIZES = 64


class RoutineLaunch:
    """It is called with an array for each buffer that is given, and the values of `symbols`."""

    def __init__(self, machine: MachineKernel, symbols: Sequence[Symbol]) -> None:
        self._machine, self._symbols, (self._drive, self._pool, _) = machine, symbols, runtime()
        self._numbers = [1, 1, *addresses_for(machine)]  # One task, and the sizes follow.
        places = [*range(2, len(self._numbers))]
        places += [len(self._numbers) + symbols.index(each) for each in machine.symbols]
        arguments = [(at, 0) for at in range(len(machine.buffers) + 1)]
        arguments += [(NO_ARRAY, place) for place in places]
        head = self._pool.address, 1, machine.address, 0, len(arguments)
        self._table = np.array([*head, *[word for pair in arguments for word in pair]], np.int64)
        self._sized = functools.lru_cache(MOST_SIZES)(self._at_sizes)

    def _at_sizes(self, sizes: tuple[int, ...]) -> tuple[Array, Callable[[], Array]]:
        nbytes = evaluate(self._machine.workspace, dict(zip(self._symbols, sizes)))
        workspace = allocator(make_spec((nbytes,), dtypes.uint8), aligned=False)
        return np.array([*self._numbers, *sizes], np.int64), workspace

    def __call__(self, arrays: list[Array], sizes: tuple[int, ...]) -> None:
        numbers, workspace = self._sized(sizes)
        if self._machine.callees:
            self._pool.prepare()
        self._drive(self._table, numbers, [*arrays, workspace()])
        # An error is raised again when NumPy takes the call, but an interrupt would be lost.
        if self._machine.callees and not isinstance(failure := take_failure(), Exception | None):
            raise failure
