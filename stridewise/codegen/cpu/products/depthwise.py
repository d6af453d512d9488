"""A `dot` whose factors both vary along the vector: a depthwise filter, with a lane for a channel.

Nothing is shared between lanes, so there is no tile. Instead, a vector of channels keeps its taps
and its epilogue's numbers in registers while it moves along a run of pixels.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection

from stridewise.codegen.cpu.emitter import Emitter, run_stage
from stridewise.codegen.cpu.llvm import fma
from stridewise.codegen.cpu.schedule import Schedule, outermost_first, place_buffers
from stridewise.codegen.cpu.target import Target
from stridewise.codegen.transforms import collapse
from stridewise.ir.loops import Buffer, Kernel, Phase
from stridewise.ir.symbolic import hint

RUN = 16  # Pixels. The rows of the image that they read stay in the first-level cache.


def is_depthwise(kernel: Kernel) -> bool:
    dot = kernel.product
    return dot is not None and all(dot.innermost in factor.axes for factor in dot.value.operands)


def schedule_depthwise(kernel: Kernel, target: Target, aligned: Collection[Buffer]) -> Schedule:
    kernel = collapse(kernel)
    product = kernel.product
    assert product is not None
    channels, lanes = product.innermost, target.vector_bits // (8 * product.buffer.dtype.itemsize)
    pixels = outermost_first([axis for axis in kernel.rows if axis is not channels], [product])
    others = tuple([stage for stage in kernel.stages if stage is not product])
    phases = Phase(outermost_first(product.reduced, [product]), (product,)), Phase((), others)
    schedule = Schedule(pixels[:-1], phases, lanes, channels)
    schedule.inner = [(axis, RUN) for axis in pixels[-1:]]
    place_buffers(schedule, kernel.private, aligned)
    return schedule


class DepthwiseEmitter(Emitter):
    def task(self) -> None:
        assert self.schedule.vector is not None
        self._vector_loop(self.schedule.vector, (), self._run)

    def _run(self, copy: int) -> None:
        code, ((taps, (product,)), (_, epilogue)) = self.code, self.schedule.phases
        with self._loops([axis for axis, _ in self.schedule.inner]):
            total = None
            for tap in itertools.product(*[range(hint(axis.extent)) for axis in taps]):
                term = product.value.substituted(dict(zip(taps, tap)))
                a, b = map(code.value, term.operands)
                total = a * b if total is None else fma(a, b, total)
            assert total is not None
            code.store(product.write, total)
            for stage in epilogue:
                run_stage(code, stage)
