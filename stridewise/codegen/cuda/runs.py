"""Launching the generated kernels between two eager ones, as one CUDA graph where that pays.

A graph has its addresses built in. But a loop gets the same blocks from the memory pool each time
round, so a run keeps a graph for each set of addresses that it meets again and again.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stridewise.codegen.buffers import Place
from stridewise.codegen.cuda import modules
from stridewise.codegen.cuda.emitter import DeviceKernel
from stridewise.codegen.cuda.schedule import VECTOR_BYTES
from stridewise.eager.cuda import runtime
from stridewise.ir.interpreter import Sizes
from stridewise.ir.loops import Buffer, Kernel
from stridewise.ir.symbolic import evaluate

CAPTURED_FROM = 3  # Capturing costs several launches, so it waits for addresses to recur.
MOST_REMEMBERED = 16

Action = Callable[[], object]


@dataclasses.dataclass
class Prepared:
    actions: list[Action]
    uses: int = 0


class Run:
    """`variant` gives a kernel's code, for when certain of its buffers are misaligned."""

    def __init__(
        self,
        kernels: Sequence[Kernel],
        variant: Callable[[Kernel, frozenset[Buffer]], DeviceKernel],
        places: Mapping[Buffer, Place],
        sizes: Sizes,
    ) -> None:
        self._kernels, self._variant, self._sizes = kernels, variant, sizes
        self._places = {b: places[b] for each in kernels for b in each.buffers if b in places}
        self._arrays = sorted({at for at, _ in self._places.values()})
        self._prepared: dict[tuple[int, ...], Prepared] = {}  # The least recently used first.

    def actions(self, addresses: Sequence[int]) -> list[Action]:
        """What launches the kernels on a call's arrays."""
        key = tuple([addresses[at] for at in self._arrays])
        prepared = self._prepared.pop(key, None) or Prepared(self._launches(addresses))
        prepared.uses += 1
        if prepared.uses >= CAPTURED_FROM and len(prepared.actions) > 1:
            prepared.actions = [_captured(prepared.actions).launch]
        self._prepared[key] = prepared
        for stale in list(self._prepared)[:-MOST_REMEMBERED]:
            self._prepared.pop(stale, None)
        return prepared.actions

    def _launches(self, addresses: Sequence[int]) -> list[Action]:
        starts = {buffer: addresses[at] + offset for buffer, (at, offset) in self._places.items()}
        misaligned = frozenset(b for b, start in starts.items() if start % VECTOR_BYTES)
        variants = [self._variant(kernel, misaligned) for kernel in self._kernels]
        launches: list[Action] = []
        for variant, function in zip(variants, modules.load(variants)):
            # CuPy passes a NumPy scalar at its own width, and checks nothing.
            integer = np.int64 if variant.is_wide else np.int32
            pointers = zip(variant.buffers, variant.origins)
            arguments: list[Any] = [np.uint64(starts[each] + origin) for each, origin in pointers]
            arguments += [integer(self._sizes[symbol]) for symbol in variant.symbols]
            shape = (evaluate(variant.blocks, self._sizes),), (variant.threads,)
            launches.append(functools.partial(function, *shape, tuple(arguments)))
        return launches


def _captured(launches: Sequence[Action]) -> Any:
    """A graph of launches, which do not run now. The default stream cannot capture."""
    cuda = runtime.library().cuda
    before, stream = cuda.get_current_stream(), cuda.Stream(non_blocking=True)
    stream.begin_capture()
    try:
        stream.use()  # A `with` block would not go back to a stream that `use` had chosen.
        for launch in launches:
            launch()
    finally:
        before.use()
        graph = stream.end_capture()
    return graph
