"""How a kernel with a `dot` runs: as a batch of GEMMs, cut into blocks and tiles.

Vectors run along the result's innermost axis, the *columns*. The factor that varies along it is
the *right* one. Axes that only the left one has are the *rows*, and the summed ones the *depth*.
Each element is summed in an order that follows from the shapes alone.
"""

from __future__ import annotations

import dataclasses
import enum
import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from stridewise.codegen.cpu.access import LINE_BYTES
from stridewise.codegen.cpu.prefetch import LARGE_BYTES
from stridewise.codegen.cpu.schedule import Schedule, place_buffers
from stridewise.codegen.cpu.target import Target
from stridewise.codegen.transforms import collapse
from stridewise.eager.core import dtypes
from stridewise.eager.ops.algebra.packed import PANEL, WORD_BYTES
from stridewise.ir import symbolic
from stridewise.ir.loops import Access, Buffer, Expr, Kernel, Phase, Stage, accesses_of, iterations
from stridewise.ir.symbolic import Axis, Index, Symbol, hint

DEPTH_BYTES = 2304  # Of a block: a tile's rows of the left factor stay in the first-level cache.
ACROSS_DEPTH = 64  # Of a block, where each step of a low tile uses a small part of a cache line.
CACHED_BYTES = 5 << 16  # For a task's sums, and again for its panels: both fit the second level.
NEAR_BYTES = 1024  # Rows this close together are as good as packed.
FAR_BYTES = 8192  # Rows this far apart crowd one another out of the caches.
FEW_ROWS = 16  # They use each element of the right factor too seldom for packing to pay.
SHORT = 128  # Rows of a product, as for the tokens of a sentence.
STREAMS = 8  # So many of its rows are then read side by side, which the hardware can prefetch.
LONGEST_STREAMED = 1 << 15  # Such short blocks are added one by one, and their error grows.
PACKING = 8  # Cycles for each vector.
FIRST_LEVEL_WORDS = 8192  # Panels with no more stay in the first-level cache.
PANEL_STEP = 0.8  # Cycles for each cache line of the others, where vectors are shorter than that.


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

    def offsets(self, most: int) -> list[int] | None:
        """All of them, if they are known before the call and are not too many."""
        offsets = [0]
        for extent, stride in self.steps:
            if not (isinstance(extent, int) and isinstance(stride, int)):
                return None
            if len(offsets) * extent > most:
                return None
            offsets = [start + at * stride for start in offsets for at in range(extent)]
        return offsets


class Factor(NamedTuple):
    """One side of the product, as a matrix for each point of the batch."""

    buffer: Buffer
    start: Index
    side: Walk  # Along its rows or columns.
    depth: Walk
    # Of a packed one: its decoder's attributes, and other inputs. Panels `start` at a column.
    packing: Mapping[str, int] = MappingProxyType({})
    extras: tuple[Buffer, ...] = ()

    @classmethod
    def of(cls, value: Expr, side: Sequence[Axis], depth: Sequence[Axis]) -> Factor:
        source = _source_of(value)
        across, along = source.indices[0], source.indices[-1]
        start = symbolic.substitute(across, dict.fromkeys((*side, *depth), 0))
        walks = Walk.of(across, side), Walk.of(along, depth)
        if not source.operands:
            return cls(source.access.buffer, start, *walks)
        buffer, *extras = [operand.access.buffer for operand in source.operands]
        return cls(buffer, start, *walks, dict(source.detail), tuple(extras))


class Style(enum.Enum):
    PACKED = enum.auto()  # Blocks of the right factor are copied into panels, one for each tile.
    IN_PLACE = enum.auto()  # Its rows are read where they are.
    PANELS = enum.auto()  # It is in panels already.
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
    multiplies_words: bool = False  # With a dot-product instruction, several elements at a time.
    tile: tuple[int, int] = (1, 1)  # Rows and columns.
    block: tuple[int, int, int] = (1, 1, 1)  # Rows, columns and depth.

    @property
    def sizes(self) -> tuple[Index, Index, Index]:
        """The number of rows, of columns, and the depth."""
        return iterations(self.rows), self.columns.extent, iterations(self.product.reduced)

    @property
    def prefetches(self) -> bool:
        """Whether the right factor is too large to be in a core's own caches."""
        size = hint(self.sizes[1] * self.sizes[2]) * self.right_itemsize
        return self.style is Style.PANELS or size > CACHED_BYTES

    @property
    def has_short_tiles(self) -> bool:
        """Whether the last tile may be half as tall. Among few rows, its waste would show."""
        rows, is_plain = self.sizes[0], self.right.packing.get("group") == 0
        return is_plain and self.tile[0] >= 6 and not isinstance(rows, int) and hint(rows) <= SHORT

    @property
    def right_itemsize(self) -> float:
        packing = self.right.packing
        return (
            WORD_BYTES / packing["per_word"]
            if packing.get("group")
            else self.right.buffer.dtype.itemsize
        )

    def next_rows(self) -> list[Access]:
        """What the epilogue will touch for the next tile, which it has time to fetch till then."""
        if not self.rows or self.style is Style.DOTS:
            return []
        epilogue, places = self.epilogue, {}
        for buffer, address in (self.product.write, *accesses_of(epilogue.phases[1].stages)):
            step = symbolic.coefficient(address, self.rows[-1])
            is_plain = all(type(atom) in (Axis, Symbol) for atom in symbolic.atoms_of(address))
            if step and is_plain and buffer not in epilogue.registers | epilogue.streamed:
                places[buffer] = address + step * self.tile[0]
        return [Access(*each) for each in places.items()]


def schedule_product(
    kernel: Kernel, target: Target, aligned: Collection[Buffer], threads: int
) -> ProductSchedule:
    kernel = collapse(kernel)
    product = kernel.product
    assert product is not None
    columns = product.innermost
    left, right = sorted(product.value.operands, key=lambda factor: columns in factor.axes)
    outer = _outermost_first([axis for axis in kernel.rows if axis is not columns], product.address)
    rows = _outermost_first([a for a in outer if a not in right.axes], _source_of(left).indices[0])
    # The right factor is copied or streamed, so the sum follows its order in memory.
    depth = _outermost_first(product.reduced, _source_of(right).indices[-1])
    lanes = target.vector_bits // (8 * product.buffer.dtype.itemsize)
    others = tuple([stage for stage in kernel.stages if stage is not product])
    epilogue = Schedule(outer, (Phase(depth, (product,)), Phase((), others)), lanes, columns)
    place_buffers(epilogue, kernel.private, aligned)
    batch = tuple([axis for axis in outer if axis not in rows])
    factors = Factor.of(left, rows, depth), Factor.of(right, [columns], depth)
    schedule = ProductSchedule(product, epilogue, batch, rows, columns, *factors, lanes)
    if schedule.right.packing:
        _choose_panel_tile(schedule, target)
    else:
        _choose_tile(schedule, target.registers)
    _choose_block(schedule, threads)
    return schedule


def _choose_tile(schedule: ProductSchedule, registers: int) -> None:
    """The style and tile with the fewest cycles, counting those wasted past the edges."""
    (rows, columns, depth), lanes = map(hint, schedule.sizes), schedule.lanes
    left, right, itemsize = schedule.left, schedule.right, schedule.product.buffer.dtype.itemsize
    shapes = [(h, v) for h, v in _shapes(schedule) if (h + 1) * v + 1 <= registers]
    cycles, height, vectors = min(
        (microkernel_cycles(rows, columns, h, v, lanes), h, v) for h, v in shapes
    )
    schedule.tile = height, vectors * lanes
    if right.side.stride == 1:
        row_bytes = hint(right.depth.stride or NEAR_BYTES) * itemsize
        is_near = row_bytes <= NEAR_BYTES and columns % lanes == 0
        schedule.style = Style.IN_PLACE if rows <= FEW_ROWS or is_near else Style.PACKED
    elif left.depth.stride == right.depth.stride == 1:
        shapes = [(h, v) for h, v in shapes if h <= 6 and v in (1, 2, 4) and v <= lanes]
        fewest, height, width = min(
            (microkernel_cycles(rows, columns, h, v, 1), h, v) for h, v in shapes
        )
        # Both factors come from the second-level cache, and each sum has its lanes added up.
        as_dots = 1.2 * fewest * _ceiling(depth, lanes) + 2 * rows * columns
        stays_cached = min(rows, columns) * depth * itemsize <= CACHED_BYTES
        if stays_cached and as_dots < (cycles + PACKING * _ceiling(columns, lanes)) * depth:
            schedule.style, schedule.tile = Style.DOTS, (height, width)
            return
    _choose_left_packing(schedule)


def _shapes(schedule: ProductSchedule) -> list[tuple[int, int]]:
    """Rows and vectors. A row that may lie anywhere takes a register for its address."""
    is_regular = None not in (schedule.left.side.stride, schedule.left.depth.stride)
    heights = [n for n in range(1, 13) if n <= 8 or (is_regular and schedule.sizes[0] % n == 0)]
    return list(itertools.product(heights, range(1, 9)))


def _choose_panel_tile(schedule: ProductSchedule, target: Target) -> None:
    (rows, columns, depth), lanes, left = map(hint, schedule.sizes), schedule.lanes, schedule.left
    per_word, (run, step) = schedule.right.packing["per_word"], left.depth.steps[-1]
    is_paired = left.buffer.dtype is dtypes.bfloat16 and step == 1 and run % 2 == 0
    has_pairs = per_word == 2 and is_paired and target.multiplies_bfloat16
    schedule.style, schedule.multiplies_words = Style.PANELS, bool(left.packing) or has_pairs
    is_decoded = per_word > 1 and not schedule.multiplies_words
    waits_for_lines = lanes < PANEL and columns * depth > FIRST_LEVEL_WORDS * per_word

    def registers(height: int, vectors: int) -> int:
        if not left.packing:
            return (height + 1) * vectors + 1 + is_decoded
        # Each sum is kept in integers for a group, and in floats across them, if there is room.
        return (2 * height + 2 if target.registers > 16 else height + 3) * vectors + 2

    def cycles(shape: tuple[int, int]) -> float:
        passes, width = _ceiling(rows, shape[0]), shape[1] * lanes
        decoding = is_decoded * _ceiling(columns, lanes) * min(per_word, 3) / 3
        # A tile that ends inside a panel still fetches its whole cache lines.
        fetching = waits_for_lines * _ceiling(columns, width) * _ceiling(width, PANEL) * PANEL_STEP
        return microkernel_cycles(rows, columns, *shape, lanes) + passes * (decoding + fetching)

    shapes = [shape for shape in _shapes(schedule) if registers(*shape) <= target.registers]
    height, vectors = min(shapes, key=cycles)
    if left.packing and rows <= 2:  # Memory sets the pace, and is quickest with a single stream.
        height, vectors = rows, PANEL // lanes
    schedule.tile = height, vectors * lanes
    if not schedule.multiplies_words:
        _choose_left_packing(schedule)


def _choose_left_packing(schedule: ProductSchedule) -> None:
    (rows, columns, _), lanes, left = map(hint, schedule.sizes), schedule.lanes, schedule.left
    itemsize = schedule.product.buffer.dtype.itemsize
    is_regular = None not in (left.side.stride, left.depth.stride)
    is_widened = left.buffer.dtype is not schedule.product.buffer.dtype
    is_across = left.side.stride == 1 and columns > schedule.tile[1] and rows >= lanes
    is_far = hint(left.depth.stride or 0) * itemsize >= FAR_BYTES
    can_pack = left.side.stride == 1 or (left.depth.stride == 1 and is_regular)
    is_tall = rows > schedule.tile[0]
    schedule.packs_left = (is_widened and can_pack and is_tall) or (is_across and is_far)


def microkernel_cycles(rows: int, columns: int, height: int, vectors: int, lanes: int) -> float:
    """For one step along the depth, on a core that starts two multiply-adds or loads a cycle."""
    products, loads = height * vectors, height + vectors
    # It takes eight sums to hide their latency. Vectors come from further away than scalars.
    each = max(products, loads, 8) / 2 + height / 8 + vectors / 5 + 0.3
    return _ceiling(rows, height) * _ceiling(columns, vectors * lanes) * each


def _choose_block(schedule: ProductSchedule, threads: int) -> None:
    """Larger blocks fetch less for their work, and smaller ones keep more threads busy."""
    (rows, columns, depth), lanes = map(hint, schedule.sizes), schedule.lanes
    itemsize, batch = schedule.product.buffer.dtype.itemsize, hint(iterations(schedule.batch))
    height, width = schedule.tile[0], max(schedule.tile[1], lanes)
    block_depth = DEPTH_BYTES // itemsize
    is_streamed = schedule.style is Style.IN_PLACE and rows <= FEW_ROWS and columns > 2 * width
    is_streamed &= schedule.right.depth.stride is not None and depth <= LONGEST_STREAMED
    if is_streamed:
        block_depth = STREAMS if rows <= 2 else 2 * STREAMS
    elif schedule.style is Style.PANELS:
        block_depth = _panel_depth(schedule)
    elif _shares_lines(schedule) and 2 * ACROSS_DEPTH < depth <= LONGEST_STREAMED:
        block_depth = ACROSS_DEPTH
    elif isinstance(schedule.sizes[2], int):
        block_depth = _share(depth, _ceiling(depth, block_depth), lanes)
    # What a task pays to fetch an element of each factor, in multiply-adds of whole vectors.
    is_left_near = rows * depth * itemsize <= LARGE_BYTES and not schedule.packs_left
    fetch_left = 8 if is_streamed else 0.03 if is_left_near else 0.5 if schedule.packs_left else 0.2
    fetch_right = 0.6 if schedule.style is Style.PACKED else 0.2

    def time(block: tuple[int, int]) -> float:
        tasks = batch * _ceiling(rows, block[0]) * _ceiling(columns, block[1])
        each = block[0] * block[1] / lanes + fetch_left * block[0] + fetch_right * block[1]
        # A thread that is held up leaves the others waiting for part of a task.
        return (_ceiling(tasks, threads) + 0.1) * (each + 200 / depth)

    def fits(block: tuple[int, int]) -> bool:
        is_dots = schedule.style is Style.DOTS
        keeps_sums = is_dots or symbolic.greatest(schedule.sizes[2]) > block_depth
        sums = (block[0] if keeps_sums else height) * block[1]
        reused = block[0] * depth if is_dots else block[1] * block_depth
        if schedule.style is Style.PANELS:
            # Panels are fetched a block ahead. With few rows, that should not be far.
            room = CACHED_BYTES // 2 if rows > FEW_ROWS else 0
            is_near = block[1] == width or reused * schedule.right_itemsize <= room
            return is_near and (block[0] == height or sums * itemsize <= CACHED_BYTES)
        return block == (height, width) or max(sums, reused) * itemsize <= CACHED_BYTES

    blocks = itertools.product(_shares(rows, height), _shares(columns, width))
    schedule.block = (*min(filter(fits, blocks), key=time), block_depth)


def _shares_lines(schedule: ProductSchedule) -> bool:
    """Whether the next tiles need the same cache lines of the left factor, one for each step.

    So it is in a weight's gradient. Short blocks were measured with AVX2, and not with AVX-512.
    """
    left, itemsize = schedule.left, schedule.product.buffer.dtype.itemsize
    is_across = left.side.stride == 1 and hint(left.depth.stride or 0) * itemsize >= NEAR_BYTES
    return is_across and schedule.lanes * itemsize < LINE_BYTES


def _panel_depth(schedule: ProductSchedule) -> int:
    """Of a block, which has whole words and groups."""
    packing, depth = schedule.right.packing, schedule.sizes[2]
    itemsize = 1 if schedule.left.packing else schedule.product.buffer.dtype.itemsize
    most, unit = DEPTH_BYTES // itemsize, math.lcm(packing["group"] or 1, schedule.lanes, 2)
    return (
        _share(depth, _ceiling(depth, most), unit)
        if isinstance(depth, int)
        else _share(most, 1, unit)
    )


def _shares(count: int, multiple: int) -> list[int]:
    """Sizes that cut `count` into parts that are nearly even, largest first."""
    parts = [
        *range(1, 17),
        *[odd << doublings for odd in (5, 6, 7, 8) for doublings in range(2, 12)],
    ]
    return sorted({multiple, *[_share(count, each, multiple) for each in parts]}, reverse=True)


def _share(count: int, parts: int, multiple: int) -> int:
    return _ceiling(count, parts * multiple) * multiple


def _ceiling(count: int, size: int) -> int:
    return max(-(-count // size), 1)


def _source_of(factor: Expr) -> Expr:
    """Its load, or its decoder."""
    return factor.operands[0] if factor.op == "convert" else factor


def _outermost_first(axes: Iterable[Axis], address: Index) -> tuple[Axis, ...]:
    return tuple(sorted(axes, key=lambda a: -abs(hint(symbolic.coefficient(address, a) or 0))))
