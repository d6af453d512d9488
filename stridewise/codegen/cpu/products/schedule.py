"""How a kernel with a `dot` runs: as a batch of matrix products, cut into blocks and tiles.

Vectors run along the result's innermost axis, the *columns*. The factor that varies along it is
the *right* one. Axes that only the left one has are the *rows*, and the summed ones the *depth*.
Each element is summed in an order that follows from the shapes alone.
"""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from stridewise.codegen.cpu.schedule import Schedule, place_buffers
from stridewise.codegen.cpu.target import Target
from stridewise.codegen.cpu.transforms import collapse
from stridewise.ir import symbolic
from stridewise.ir.loops import Buffer, Expr, Kernel, Phase, Stage
from stridewise.ir.symbolic import Axis, Index, Symbol, hint

DEPTH = 256  # Of a block: its rows of the left factor stay in the first-level cache.
STREAMS = 16  # The depth of a block when the right factor is read only once, row beside row.
SUMS_BYTES = 1 << 18  # The partial sums of a task. With its panels they fit the second level.
PANELS_BYTES = 1 << 18
NEAR_BYTES = 1024  # Rows this close together are as good as packed.
PACKED_ROWS = 48  # Of the left factor at a time, at least.
MOST_ROWS = 12  # Of a tile: each needs a register for its address.


class Walk(NamedTuple):
    """The addresses that several axes reach, when one number counts through them all."""

    steps: tuple[tuple[Index, Index], ...]  # Extents and strides, outermost first.

    @classmethod
    def of(cls, address: Index, axes: Sequence[Axis]) -> Walk:
        steps: list[tuple[Index, Index]] = []
        for axis in axes:
            extent, stride = axis.extent, symbolic.coefficient(address, axis)
            assert stride is not None
            if steps and steps[-1][1] == stride * extent:
                extent = extent * steps.pop()[0]
            steps.append((extent, stride))
        return cls(tuple(steps) or ((1, 0),))

    @property
    def stride(self) -> Index | None:
        """The distance between neighbours, if it is always the same."""
        return self.steps[0][1] if len(self.steps) == 1 else None


class Factor(NamedTuple):
    """One side of the product, as a matrix for each point of the batch."""

    buffer: Buffer
    start: Index
    side: Walk  # Along its rows or columns.
    depth: Walk

    @classmethod
    def of(cls, value: Expr, side: Sequence[Axis], depth: Sequence[Axis]) -> Factor:
        load = _load_of(value)
        (address,) = load.indices
        start = symbolic.substitute(address, dict.fromkeys((*side, *depth), 0))
        return cls(load.detail[0], start, Walk.of(address, side), Walk.of(address, depth))


class Style(enum.Enum):
    PACKED = enum.auto()  # Blocks of the right factor are copied into panels, one for each tile.
    IN_PLACE = enum.auto()  # Its rows are read where they are.
    DOTS = enum.auto()  # Lanes run along the depth, in which both factors are contiguous.


@dataclasses.dataclass(eq=False)
class ProductSchedule:
    """A task is a block of the result, for one point of `batch`."""

    product: Stage
    epilogue: Schedule
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: Axis
    left: Factor
    right: Factor
    lanes: int
    style: Style = Style.PACKED
    packs_left: bool = False
    tile: tuple[int, int] = (1, 1)  # Rows and columns.
    block: tuple[int, int, int] = (1, 1, DEPTH)  # Rows, columns and depth.

    @property
    def sizes(self) -> tuple[Index, Index, Index]:
        """The number of rows, of columns, and the depth."""
        return _count(self.rows), self.columns.extent, _count(self.product.reduced)

    @property
    def grid(self) -> list[Index]:
        """How many tasks there are along each batch axis, the rows, and the columns."""
        blocks = [(size + block - 1) // block for size, block in zip(self.sizes[:2], self.block)]
        return [*[axis.extent for axis in self.batch], *blocks]

    @property
    def tasks(self) -> Index:
        return symbolic.product(self.grid)

    @property
    def work(self) -> Index:
        rows, columns, depth = self.sizes
        return _count(self.batch) * (rows + 4) * columns * depth

    @property
    def buffers(self) -> list[Buffer]:
        return self.epilogue.buffers

    @property
    def symbols(self) -> list[Symbol]:
        return self.epilogue.symbols


def schedule_product(
    kernel: Kernel, target: Target, aligned: Collection[Buffer], threads: int
) -> ProductSchedule:
    kernel = collapse(kernel)
    product = kernel.product
    assert product is not None
    columns = product.innermost
    left, right = sorted(product.value.operands, key=lambda factor: columns in factor.axes)
    outer = _outermost_first([axis for axis in kernel.rows if axis is not columns], product.address)
    rows = tuple([axis for axis in outer if axis not in right.axes])
    # The right factor is copied or streamed, so the sum follows its order in memory.
    depth = _outermost_first(product.reduced, _load_of(right).indices[0])
    lanes = target.vector_bits // (8 * product.buffer.dtype.itemsize)
    others = tuple([stage for stage in kernel.stages if stage is not product])
    epilogue = Schedule(outer, (Phase(depth, (product,)), Phase((), others)), lanes, columns)
    place_buffers(epilogue, kernel.private, aligned)
    batch = tuple([axis for axis in outer if axis not in rows])
    factors = Factor.of(left, rows, depth), Factor.of(right, [columns], depth)
    plan = ProductSchedule(product, epilogue, batch, rows, columns, *factors, lanes)
    _choose_tile(plan, target.registers)
    _choose_block(plan, threads)
    return plan


def _choose_tile(plan: ProductSchedule, registers: int) -> None:
    """The tile and style with the fewest cycles, counting those wasted past the edges."""
    (rows, columns, depth), lanes = map(hint, plan.sizes), plan.lanes
    left, right, itemsize = plan.left, plan.right, plan.product.buffer.dtype.itemsize

    def cycles(height: int, vectors: int, width: int) -> float:
        """For each step along the depth. A core starts two multiply-adds and two loads a cycle."""
        tiles = _ceiling(rows, height) * _ceiling(columns, width)
        return tiles * (max(height * vectors, height + vectors, 8) / 2 + vectors / 8 + 0.4)

    shapes = [
        (height, vectors)
        for height, vectors in itertools.product(range(1, MOST_ROWS + 1), range(1, 9))
        if (height + 1) * vectors + 1 <= registers
    ]
    height, vectors = min(shapes, key=lambda each: cycles(each[0], each[1], each[1] * lanes))
    plan.tile = height, vectors * lanes
    if right.side.stride == 1 and right.depth.stride is not None:
        is_near = hint(right.depth.stride) * itemsize <= NEAR_BYTES and columns % lanes == 0
        if rows <= 2 * height or is_near:
            plan.style = Style.IN_PLACE
    elif left.depth.stride == right.depth.stride == 1:
        transposing = _ceiling(columns, lanes) * TRANSPOSING
        packed = (cycles(height, vectors, vectors * lanes) + transposing) * depth
        shapes = [each for each in shapes if each[1] in (1, 2, 4, 8) and each[1] <= lanes]
        height, width = min(shapes, key=lambda each: cycles(each[0], each[1], each[1]))
        if cycles(height, width, width) * _ceiling(depth, lanes) + 2 * rows * columns < packed:
            plan.style, plan.tile = Style.DOTS, (height, width)
            return
    is_widened = left.buffer.dtype is not plan.product.buffer.dtype
    is_across = left.side.stride == 1 and columns > plan.tile[1] and rows >= lanes
    is_far = hint(left.depth.stride or 0) * itemsize > NEAR_BYTES // 2
    can_pack = left.side.stride == 1 or left.depth.stride == 1
    plan.packs_left = (is_widened and can_pack and rows > height) or (is_across and is_far)


TRANSPOSING = 6  # Cycles for each vector that is packed by transposing.


def _choose_block(plan: ProductSchedule, threads: int) -> None:
    """Larger blocks copy less for their work, and smaller ones keep more threads busy."""
    (rows, columns, depth), lanes = map(hint, plan.sizes), plan.lanes
    itemsize, batch = plan.product.buffer.dtype.itemsize, hint(_count(plan.batch))
    height, width = plan.tile[0], max(plan.tile[1], lanes)
    is_streamed = plan.style is Style.IN_PLACE and rows <= 2 * height and columns > 2 * width
    block_depth = STREAMS if is_streamed else _share(depth, _ceiling(depth, DEPTH), lanes)
    if not isinstance(plan.sizes[2], int) and not is_streamed:
        block_depth = DEPTH
    widest = PANELS_BYTES // (block_depth * itemsize) if plan.style is Style.PACKED else 8192
    # What it costs a task to fetch an element of each factor, in multiply-adds of whole vectors.
    fetch_left = 0.5 if plan.packs_left else 0.25
    fetch_right = 0.25 if plan.style is not Style.PACKED else 0.5

    def time(block: tuple[int, int]) -> float:
        tasks = batch * _ceiling(rows, block[0]) * _ceiling(columns, block[1])
        each = block[0] * block[1] / lanes + fetch_left * block[0] + fetch_right * block[1]
        # A thread that is held up leaves the others waiting for part of a task.
        return (_ceiling(tasks, threads) + 0.1) * (each + 200 / depth)

    heights = _shares(rows, height, 2048)
    widths = _shares(columns, width, max(widest, width))
    keeps_sums = plan.style is Style.DOTS or symbolic.greatest(plan.sizes[2]) > block_depth
    blocks = [
        block
        for block in itertools.product(heights, widths)
        if (block[0] if keeps_sums else height) * block[1] * itemsize <= SUMS_BYTES
    ]
    plan.block = (*min(blocks, key=time), block_depth)


def _shares(count: int, multiple: int, most: int) -> list[int]:
    """Sizes that cut `count` into parts that are nearly even."""
    fewest = _ceiling(count, most // multiple * multiple)
    parts = [*range(fewest, fewest + 8), *[fewest << doublings for doublings in range(1, 12)]]
    return sorted({multiple, *[_share(count, each, multiple) for each in parts]}, reverse=True)


def _share(count: int, parts: int, multiple: int) -> int:
    return _ceiling(count, parts * multiple) * multiple


def _ceiling(count: int, size: int) -> int:
    return max(-(-count // size), 1)


def _count(axes: Iterable[Axis]) -> Index:
    return symbolic.product([axis.extent for axis in axes])


def _load_of(factor: Expr) -> Expr:
    return factor.operands[0] if factor.op == "convert" else factor


def _outermost_first(axes: Iterable[Axis], address: Index) -> tuple[Axis, ...]:
    return tuple(sorted(axes, key=lambda a: -abs(hint(symbolic.coefficient(address, a) or 0))))
