"""Which kernels of a program make a chain."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any, NamedTuple

import numpy as np

from stridewise.codegen.cpu.products.depthwise import is_depthwise
from stridewise.codegen.cpu.transforms import substituted
from stridewise.eager.core import dtypes
from stridewise.ir import symbolic
from stridewise.ir.loops import Buffer, Call, Kernel, Program, Stage, accesses_of
from stridewise.ir.symbolic import Index, axes_of, coefficient, hint

WINDOW_BYTES = 3 << 16
WEIGHT_BYTES = 1 << 18  # Every row reads them, so they must stay in the second-level cache.
LEAST_WIDTH = 40
HALO_SHARE = 7  # A band has so many rows for each one that its neighbour computes too.
HEIGHT = 2  # The dimension of an image.

Step = Kernel | Call


class RowKernel(NamedTuple):
    """A kernel for the first row of the first image."""

    kernel: Kernel
    steps: dict[Buffer, tuple[Any, Any]]  # How far each moves for the next image, and the next row.
    rows: int

    @classmethod
    def of(cls, kernel: Kernel, image: Buffer, stride: int = 1) -> RowKernel | None:
        """None unless it goes through every image, `stride` rows at a time, and does the same."""
        accesses = accesses_of(kernel.stages)
        address = next(at for buffer, at in accesses if buffer is image)
        by_step = {
            coefficient(address, axis): axis for axis in kernel.rows if axis in axes_of(address)
        }
        batch, row = by_step.get(image.strides[0]), by_step.get(image.strides[HEIGHT] * stride)
        if row is None or batch is row or (batch.extent if batch else 1) != image.shape[0]:
            return None
        moving = [axis for axis in (batch, row) if axis]
        moves = {
            (b, (coefficient(at, batch) if batch else 0, coefficient(at, row)))
            for b, at in accesses
        }
        others = [i for s in kernel.stages for x in s.exprs if x.op != "load" for i in x.indices]
        is_regular = len(dict(moves)) == len(moves) and all(
            type(x) is int for _, m in moves for x in m
        )
        if not is_regular or any(axes_of(index).intersection(moving) for index in others):
            return None
        phases = tuple([substituted(phase, dict.fromkeys(moving, 0)) for phase in kernel.phases])
        first = Kernel(tuple([x for x in kernel.rows if x not in moving]), phases, kernel.private)
        is_fixed = isinstance(row.extent, int) and not first.symbols
        return cls(first, dict(moves), hint(row.extent)) if is_fixed else None

    def span(self, image: Buffer) -> range:
        """The rows of an image that it touches."""
        accesses, size = accesses_of(self.kernel.stages), hint(image.strides[HEIGHT])
        ends = [hint(x) for buffer, at in accesses if buffer is image for x in symbolic.bounds(at)]
        return range(min(ends) // size, max(ends) // size + 1)


@dataclasses.dataclass(frozen=True, eq=False)
class Chain(Kernel):
    """It has the phases of all the kernels that it replaces, though they share no loop."""

    replaces: tuple[Kernel, ...]
    parts: tuple[RowKernel, ...]
    between: tuple[Buffer, ...]  # The padded image, and the filtered one if a product follows.
    stride: int
    band: int  # Rows of the result in one task.

    @property
    def images(self) -> Index:
        return self.between[0].shape[0]


def with_chains(program: Program, threads: int) -> list[Step]:
    """The program's steps, with each chain in the place of its last kernel."""
    steps, users = list(program.steps), collections.defaultdict[Buffer, list[Step | None]](list)
    filters = [step for step in steps if isinstance(step, Kernel) and is_depthwise(step)]
    for step in steps if filters else ():
        for buffer in dict.fromkeys(step.buffers):
            users[buffer].append(step)
    for buffer in program.inputs + program.outputs if filters else ():
        users[buffer].append(None)
    for depthwise in filters:
        chain = _around(depthwise, users, threads)
        if chain and _can_wait(chain, steps):
            steps[max(map(steps.index, chain.replaces))] = chain
            steps = [step for step in steps if step not in chain.replaces]
    return steps


def _around(depthwise: Kernel, users: dict[Buffer, list[Any]], threads: int) -> Chain | None:
    assert depthwise.product is not None
    padded, address = max(depthwise.product.reads, key=lambda read: len(axes_of(read.address)))
    *writers, last = users[padded]
    products = [step for step in writers if not _only_clears(step, padded)]
    if not (_is_image(padded) and last is depthwise and len(products) == 1):
        return None
    (expand,), size = products, hint(padded.strides[HEIGHT])
    steps = {hint(coefficient(address, axis) or 0) for axis in depthwise.rows}
    stride = max(steps - {hint(padded.strides[0])}) // size
    if not (stride and _is_light_product(expand) and _written(expand) == [padded]):
        return None
    first, second = RowKernel.of(expand, padded), RowKernel.of(depthwise, padded, stride)
    later = writers[writers.index(expand) + 1 :]
    if not (first and second and _fits_window(first, second, padded, stride)):
        return None
    if any(_overlaps(stage, expand, padded) for step in later for stage in step.stages):
        return None
    kernels, parts, between = [*writers, depthwise], [first, second], [padded]
    filtered, *others = _written(depthwise)
    readers = [step for step in users[filtered] if step is not depthwise]
    if not others and _is_image(filtered) and len(readers) == 1 and _is_light_product(readers[0]):
        third = RowKernel.of(readers[0], filtered)
        is_aligned = (
            third and third.steps[filtered] == second.steps[filtered] and third.rows == second.rows
        )
        if third and is_aligned and third.span(filtered) == second.span(filtered) == range(1):
            kernels, parts, between = [*kernels, *readers], [*parts, third], [padded, filtered]
    shortest = max(HALO_SHARE * (len(second.span(padded)) - stride) // stride // 2, 1)
    bands = min(second.rows // shortest, -(-2 * threads // hint(padded.shape[0])))
    if bands * hint(padded.shape[0]) < threads:
        return None
    bands = bands if bands < threads else bands // threads * threads
    phases = tuple([phase for kernel in kernels for phase in kernel.phases])
    private = frozenset(between).union(*[kernel.private for kernel in kernels])
    return Chain(
        (),
        phases,
        private,
        tuple(kernels),
        tuple(parts),
        tuple(between),
        stride,
        -(-second.rows // bands),
    )


def _is_image(buffer: Buffer) -> bool:
    """Whether it is channels-last, with rows of a fixed length."""
    if len(buffer.shape) != 4 or buffer.dtype is not dtypes.float32:
        return False
    _, channels, height, width = buffer.shape
    is_fixed = all(isinstance(size, int) for size in (channels, height, width))
    return (
        is_fixed
        and buffer.strides[1:] == (1, width * channels, channels)
        and hint(width) >= LEAST_WIDTH
    )


def _is_light_product(step: Step | None) -> bool:
    if not isinstance(step, Kernel) or step.product is None or is_depthwise(step):
        return False
    factors = [x for x in step.product.value.operands if step.product.innermost in x.axes]
    is_packed = factors[0].op == "unpack" and len(factors[0].operands) == 1
    return is_packed and hint(factors[0].operands[0].access.buffer.nbytes) <= WEIGHT_BYTES


def _written(kernel: Kernel) -> list[Buffer]:
    return [stage.buffer for stage in kernel.stages if stage.buffer not in kernel.private]


def _only_clears(step: Step | None, image: Buffer) -> bool:
    return isinstance(step, Kernel) and all(
        stage.buffer is image
        and stage.value.op == "constant"
        and repr(stage.value.detail) == "0.0"
        and not (stage.scatters or stage.accumulates)
        for stage in step.stages
    )


def _fits_window(first: RowKernel, second: RowKernel, padded: Buffer, stride: int) -> bool:
    """Whether each row is written whole by itself, and a few of them are enough."""
    taps, stages = second.span(padded), first.kernel.stages
    is_read = any(read.buffer is padded for stage in stages for read in stage.reads)
    is_small = len(taps) * hint(padded.strides[HEIGHT]) * padded.dtype.itemsize <= 2 * WINDOW_BYTES
    is_only_read = padded not in _written(second.kernel)
    return (
        len(first.span(padded)) == 1
        and taps.start == 0
        and stride <= len(taps)
        and is_small
        and is_only_read
        and not is_read
    )


def _overlaps(clearing: Stage, product: Kernel, image: Buffer) -> bool:
    """Whether zeros are written over any of the product's results."""
    (result,) = [stage for stage in product.stages if stage.buffer is image]
    size = hint(symbolic.product(image.shape[1:]))
    is_result = np.zeros(size, bool)
    is_result[_in_one_image(result, size)] = True
    return bool(is_result[_in_one_image(clearing, size)].any())


def _in_one_image(stage: Stage, size: int) -> Any:
    """The addresses that it writes, as if all images were the first."""
    axes = [axis for axis in stage.axes if coefficient(stage.address, axis) != size]
    if symbolic.symbols_in([stage.address, *[axis.extent for axis in axes]]):
        return slice(None)
    grid = dict(zip(axes, np.indices([hint(axis.extent) for axis in axes], sparse=True)))
    return symbolic.evaluate(stage.address, {**dict.fromkeys(stage.axes, 0), **grid}) % size


def _can_wait(chain: Chain, steps: list[Step]) -> bool:
    """Whether its kernels can all run where the last does, with their rows interleaved."""
    kernels = chain.replaces
    if not all(kernel in steps for kernel in kernels):
        return False  # One is in another chain.
    places = sorted(map(steps.index, kernels))
    read, written = set[Buffer](), set[Buffer]()  # By those of them that come earlier.
    for step in steps[places[0] : places[-1] + 1]:
        writes = {*step.results.values()} if isinstance(step, Call) else {*_written(step)}
        is_outside = step not in chain.replaces
        touched = {*step.buffers} if is_outside else {*step.buffers} - chain.private
        if read & writes - chain.private or written & touched:
            return False
        if not is_outside:
            read, written = read | touched, written | writes
    return True
