"""Which kernels of a program make a chain."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any, NamedTuple

import numpy as np

from stridewise.codegen.cpu.products.depthwise import is_depthwise
from stridewise.codegen.transforms import substituted
from stridewise.eager.core import dtypes
from stridewise.ir import symbolic
from stridewise.ir.loops import Buffer, Call, Kernel, Program, Stage, accesses_of
from stridewise.ir.symbolic import Index, axes_of, coefficient, hint

WINDOW_BYTES = 3 << 16
STACK_BYTES = 3 << 17  # For all of a task's rows. It may run on the caller's thread.
WEIGHT_BYTES = 1 << 18  # Every row reads them, so they must stay in the second-level cache.
LEAST_WIDTH = 40  # A smaller image stays there anyway.
HALO_SHARE = 4  # A band has at least so many rows for each that its neighbour computes too.
HEIGHT = 2  # The dimension of an image.

Step = Kernel | Call
Users = dict[Buffer, list[Any]]  # The steps that touch each, and None for the program's caller.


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

    @property
    def taps(self) -> int:
        """The rows of the padded image that make one of the result."""
        return len(self.parts[1].span(self.between[0]))

    @property
    def capacity(self) -> int:
        """The rows of the window."""
        return max(WINDOW_BYTES // _row_bytes(self.between[0]), self.taps + self.stride)

    @property
    def stack_bytes(self) -> int:
        padded, *filtered = map(_row_bytes, self.between)
        return self.capacity * padded + sum(filtered)


def with_chains(program: Program, threads: int) -> list[Step]:
    """The program's steps, with each chain in the place of its last kernel."""
    steps = list(program.steps)
    filters = [step for step in steps if isinstance(step, Kernel) and is_depthwise(step)]
    users = _users(program) if filters else {}
    for depthwise in filters:
        chain = _around(depthwise, users, threads)
        if chain and _can_wait(chain, steps):
            steps[max(map(steps.index, chain.replaces))] = chain
            steps = [step for step in steps if step not in chain.replaces]
    return steps


def _users(program: Program) -> Users:
    users: Users = collections.defaultdict(list)
    for step in program.steps:
        for buffer in dict.fromkeys(step.buffers):
            users[buffer].append(step)
    for buffer in program.inputs + program.outputs:
        users[buffer].append(None)
    return users


def _around(depthwise: Kernel, users: Users, threads: int) -> Chain | None:
    assert depthwise.product is not None
    padded, address = max(depthwise.product.reads, key=lambda read: len(axes_of(read.address)))
    *writers, last = users[padded]
    if not (_is_image(padded) and last is depthwise and (expand := _producer(writers, padded))):
        return None
    steps = {hint(coefficient(address, axis) or 0) for axis in depthwise.rows}
    stride = max(steps - {hint(padded.strides[0])}) // hint(padded.strides[HEIGHT])
    first, second = RowKernel.of(expand, padded), RowKernel.of(depthwise, padded, stride)
    if not (stride and first and second and _fits_window(first, second, padded, stride)):
        return None
    kernels, parts, between = [*writers, depthwise], [first, second], [padded]
    if found := _consumer(depthwise, second, users):
        kernels, parts, between = [*kernels, found[0]], [*parts, found[1]], [padded, found[2]]
    halo = (len(second.span(padded)) - stride) / stride
    if not (band := _band(second.rows, halo, hint(padded.shape[0]), threads)):
        return None
    phases = tuple([phase for kernel in kernels for phase in kernel.phases])
    private = frozenset(between).union(*[kernel.private for kernel in kernels])
    chain = Chain((), phases, private, tuple(kernels), tuple(parts), tuple(between), stride, band)
    return chain if chain.stack_bytes <= STACK_BYTES else None


def _producer(writers: list[Any], padded: Buffer) -> Kernel | None:
    """The product that fills the image, if all else only puts zeros around that."""
    products = [step for step in writers if not _only_clears(step, padded)]
    if len(products) != 1 or not _is_light_product(product := products[0]):
        return None
    later = [stage for step in writers[writers.index(product) + 1 :] for stage in step.stages]
    is_alone = _written(product) == [padded]
    return product if is_alone and not any(_overlaps(x, product, padded) for x in later) else None


def _consumer(
    depthwise: Kernel, own: RowKernel, users: Users
) -> tuple[Kernel, RowKernel, Buffer] | None:
    """The product that alone reads the filtered image, row by row."""
    filtered, *others = _written(depthwise)
    first, *readers = users[filtered]
    is_alone = not others and first is depthwise and len(readers) == 1
    if not (is_alone and _is_image(filtered) and _is_light_product(product := readers[0])):
        return None
    part = RowKernel.of(product, filtered)
    if part is None or filtered in _written(product):
        return None
    is_in_step = (part.steps[filtered], part.rows) == (own.steps[filtered], own.rows)
    is_one_row = part.span(filtered) == own.span(filtered) == range(1)
    return (product, part, filtered) if is_in_step and is_one_row else None


def _band(rows: int, halo: float, images: int, threads: int) -> int:
    """The rows of a task, or 0 if there are too few for the threads to share."""
    shortest = max(int(halo * HALO_SHARE), 1)
    count = min(rows // shortest, -(-2 * threads // images))
    if count * images < threads:
        return 0
    return -(-rows // (count // threads * threads or count))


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


def _row_bytes(image: Buffer) -> int:
    return hint(image.strides[HEIGHT]) * image.dtype.itemsize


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
        and not stage.scatters
        for stage in step.stages
    )


def _fits_window(first: RowKernel, second: RowKernel, padded: Buffer, stride: int) -> bool:
    """Whether each row is written whole by itself, and only the filter reads it."""
    taps, stages = second.span(padded), first.kernel.stages
    is_read = any(read.buffer is padded for stage in stages for read in stage.reads)
    is_only_read = padded not in _written(second.kernel)
    uses_every_row = taps.start == 0 and stride <= len(taps)
    return len(first.span(padded)) == 1 and uses_every_row and is_only_read and not is_read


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
