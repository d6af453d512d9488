"""A 3x3 convolution by Winograd's minimal filtering. See `ir.winograd`.

for each patch of the task:  transform it
for each tile's worth of outputs:
    for each point of a patch:  multiply the transformed patches by the transformed filters
    for each patch:  transform its sums back, and run the epilogue on its pixels

All of that stays in a core's own cache. A patch whose results are not finite is summed again
directly, since the transforms would spread an infinity or a NaN over all its pixels.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from stridewise.codegen.cpu import access
from stridewise.codegen.cpu.access import Matrix
from stridewise.codegen.cpu.llvm import Value, fma
from stridewise.codegen.cpu.products import tiles
from stridewise.codegen.cpu.products.emitter import ProductEmitter
from stridewise.codegen.cpu.products.factors import Left
from stridewise.codegen.cpu.products.panels import Panels, Streams
from stridewise.codegen.cpu.products.schedule import ProductSchedule, microkernel_cycles
from stridewise.codegen.cpu.target import Target
from stridewise.eager.core import dtypes
from stridewise.ir import symbolic, winograd
from stridewise.ir.symbolic import Index, ceiling, hint, rounded_up
from stridewise.ir.winograd import TAPS

CACHED_BYTES = 7 << 16  # For a task's transformed patches and sums, unless one tile's are more.
TRANSFORMING = 3  # Cycles for each vector of a patch.
FETCHING = 6  # And for each cache line of filters that comes from beyond the core's own caches.


class Images(NamedTuple):
    """The sizes of the result, and the input's channels, which are next to each other."""

    batch: Index
    height: Index
    width: Index
    channels: int

    def patches(self, tile: int) -> tuple[Index, Index, Index]:
        return self.batch, ceiling(self.height, tile), ceiling(self.width, tile)


class Patch(NamedTuple):
    pixel: Value  # The number of its first result.
    height: Value  # How much of it lies inside the result.
    width: Value


def winograd_emitter(
    target: Target, schedule: ProductSchedule, threads: int
) -> WinogradEmitter | None:
    """None unless the filters are transformed, and the loops still look like a convolution's."""
    left, tile = schedule.left, schedule.right.packing.get("tile")
    is_plain = not schedule.batch and left.buffer.dtype is dtypes.float32 and not left.packing
    if not (tile and is_plain and len(left.side.steps) in (2, 3) and len(left.depth.steps) == 2):
        return None
    *batch, (height, down), (width, channels) = left.side.steps
    if not isinstance(channels, int) or left.depth.steps != ((TAPS, down), (TAPS * channels, 1)):
        return None
    images = Images(batch[0][0] if batch else 1, height, width, channels)
    return WinogradEmitter(target, _blocked(schedule, images, tile, target, threads), images)


def _blocked(
    schedule: ProductSchedule, images: Images, tile: int, target: Target, threads: int
) -> ProductSchedule:
    """Its rows are patches. More of them in a task use the filters more, but crowd the cache."""
    lanes, channels, columns = schedule.lanes, images.channels, hint(schedule.sizes[1])
    patches, points = hint(symbolic.product(images.patches(tile))), (tile + 2) ** 2
    are_filters_far = points * channels * columns * 4 > CACHED_BYTES // 2

    def time(choice: tuple[int, int, int, int]) -> float:
        height, vectors, rows, block = choice
        products = microkernel_cycles(rows, block, height, vectors, lanes) * (channels + 4)
        fetching = are_filters_far * FETCHING * channels * block / 16
        tasks = math.ceil(patches / rows) * math.ceil(columns / block)
        each = products + fetching + TRANSFORMING * rows * (channels + block) / lanes
        return (math.ceil(tasks / threads) + 0.1) * each

    choices = [
        (height, vectors, height * count, rounded_up(math.ceil(columns / parts), vectors * lanes))
        for height, vectors in itertools.product(range(1, 13), range(1, 5))
        for count, parts in itertools.product(range(1, 9), (1, 2, 4, 8))
        if (height + 1) * vectors + 1 <= target.registers
        and height * count * points * (channels + vectors * lanes) * 4
        <= (CACHED_BYTES if count > 1 else 2 * CACHED_BYTES)
    ]
    height, vectors, rows, block = min(choices, key=time)
    return dataclasses.replace(
        schedule, tile=(height, vectors * lanes), block=(rows, block, channels)
    )


class WinogradEmitter(ProductEmitter):
    def __init__(self, target: Target, schedule: ProductSchedule, images: Images) -> None:
        super().__init__(target, schedule)
        self.images, self.tile = images, schedule.right.packing["tile"]
        self.side, self.patches = self.tile + TAPS - 1, images.patches(self.tile)
        self.transforms = winograd.transforms(self.tile)

    @property
    def grid(self) -> list[Index]:
        sizes = symbolic.product(self.patches), self.schedule.sizes[1]
        return list(map(ceiling, sizes, self.schedule.block))

    def task(self, place: Sequence[Value]) -> None:
        schedule, function, (rows, _, channels) = self.schedule, self.function, self.schedule.block
        self.left = Left(self, schedule, 0, place[0].like(0))
        self.right = self.panels = Panels(self, schedule, 1, place[1])
        first, width = place[0] * rows, schedule.tile[1]
        count = self.part(symbolic.product(self.patches), first, rows)
        inputs, sums = self._planes(rounded_up(channels, self.lanes)), self._planes(width)
        with function.loop(0, count) as row:
            self._transform_input(self._patch(first + row), inputs, row)
        with function.loop(0, self.right.count, width) as column:
            self._multiply(inputs, sums, count, column)
            with function.loop(0, count) as row:
                self._finish(self._patch(first + row), sums, row, column)

    def _planes(self, width: int) -> Callable[[Value | int], Matrix]:
        """A matrix for each point of a patch. Each starts in another set of the cache."""
        size = self.schedule.block[0] * width + 16
        whole = self.scratch(self.side**2, size)
        return lambda point: Matrix(whole.at(point, 0), width, 1, self.element)

    def _patch(self, number: Value) -> Patch:
        image, down, across = self.digits(number, self.patches)
        height, width = self.index(self.images.height), self.index(self.images.width)
        top, left = down * self.tile, across * self.tile
        inside = (height - top).at_most(self.tile), (width - left).at_most(self.tile)
        return Patch((image * height + top) * width + left, *inside)

    def _transform_input(self, patch: Patch, planes: Callable[[int], Matrix], row: Value) -> None:
        """Past the image's edge it reads the last pixel again, for results that are not used."""
        corner, channels = self.left.line(patch.pixel), self.images.channels
        down, places = self.index(self.schedule.left.depth.steps[0][1]), range(self.side)
        lines = [corner.offset((patch.height + 1).at_most(y) * down, self.element) for y in places]
        across = [(patch.width + 1).at_most(x) * channels for x in places]
        for channel, mask in access.whole_and_rest(corner.function.integer(channels), self.lanes):
            columns = [
                self._forward(
                    [
                        self.left.vector(line.offset(x + channel, self.element), mask)
                        for line in lines
                    ]
                )
                for x in across
            ]
            for y, values in enumerate(zip(*columns)):
                for x, value in enumerate(self._forward(values)):
                    planes(y * self.side + x).at(row, channel).store(value)

    def _multiply(
        self,
        inputs: Callable[[Value], Matrix],
        sums: Callable[[Value], Matrix],
        count: Value,
        column: Value,
    ) -> None:
        schedule, function, channels = self.schedule, self.function, self.images.channels
        (height, width), points = schedule.tile, self.side**2

        def filters(column: Value, point: Value) -> Streams:
            base, steps = self.pointers[schedule.right.extras[0]], column.like(points * channels)
            streams = Streams(base, self.element, steps, self.panels.columns(column), self.lanes)
            return streams.skip(point * channels)

        with function.loop(0, points) as point:
            now, then = filters(column, point), filters(column, point + 1)
            with function.loop(0, count, height) as row:
                fetch = then.fetcher(row // height, schedule.block[0] // height)
                # Past the last patch, a tile computes that one again.
                lines = [
                    inputs(point).from_((row + at).at_most(count - 1), 0) for at in range(height)
                ]
                tile = tiles.Sums([[self.zero] * (width // self.lanes)] * height)
                with function.loop(0, channels) as k:
                    fetch(k)
                    tile.add(lambda at: lines[at].at(0, k).load(self.element), now.at(k))
                for at, vectors in enumerate(tile.values()):
                    for place, vector in enumerate(vectors):
                        sums(point).at(row + at, place * self.lanes).store(vector)

    def _finish(
        self, patch: Patch, planes: Callable[[int], Matrix], row: Value, column: Value
    ) -> None:
        function, side, width = self.function, self.side, self.schedule.tile[1]
        pixels, count = (
            self.scratch(self.tile**2, width),
            (self.right.count - column).at_most(width),
        )
        with function.loop(0, count, self.lanes) as at:
            columns = [
                self._backward(
                    [planes(y * side + x).at(row, at).load(self.zero.type) for y in range(side)]
                )
                for x in range(side)
            ]
            results = [value for values in zip(*columns) for value in self._backward(values)]
            for place, value in enumerate(results):
                pixels.at(place, at).store(value)
            total = _balanced_sum(results)
            with function.when((total - total).ne(0).any(), rarely=True):
                self._sum_directly(patch, pixels.from_(0, at), column + at)
        with function.loop(0, patch.height) as y:
            first = patch.pixel + y * self.index(self.images.width)
            self.epilogue(
                pixels.from_(y * self.tile, 0), first, patch.width, self.right.first + column, count
            )

    def _sum_directly(self, patch: Patch, pixels: Matrix, column: Value) -> None:
        base, starts = self.pointers[self.schedule.right.buffer], self.panels.columns(column)[:1]
        filters = Streams(base, self.element, self.depth, starts, self.lanes)
        with self.function.loop(0, patch.height) as y, self.function.loop(0, patch.width) as x:
            line = self.left.line(patch.pixel + y * self.index(self.images.width) + x)
            ((total,),) = tiles.outer_products(
                self.zero,
                (1, 1),
                self.depth,
                lambda _, k: self.left.scalar(self.left.at(line, k)),
                filters.at,
            )
            pixels.at(y * self.tile + x, 0).store(total)

    def _forward(self, values: Sequence[Value]) -> list[Value]:
        """The rows for two opposite points differ only in the signs of their odd terms."""
        first, *paired, last = self.transforms.inputs.tolist()
        results = [_combined(first, values)]
        for factors in paired[::2]:
            even, odd = (_combined(factors[at::2], values[at::2]) for at in (0, 1))
            results += even + odd, even - odd
        return [*results, _combined(last, values)]

    def _backward(self, values: Sequence[Value]) -> list[Value]:
        """So do the columns here: even rows take a pair's sum, and odd ones its difference."""
        first, *paired, last = values
        pairs = [list(map(op, paired[::2], paired[1::2])) for op in (operator.add, operator.sub)]
        return [
            _combined([row[0], *row[1:-1:2], row[-1]], [first, *pairs[at % 2], last])
            for at, row in enumerate(self.transforms.outputs.tolist())
        ]


def _combined(factors: Sequence[float], values: Sequence[Value]) -> Value:
    (factor, first), *others = sorted(
        [(factor, value) for factor, value in zip(factors, values) if factor],
        key=lambda x: x[0] != 1,
    )
    start = first if factor == 1 else first * factor
    return functools.reduce(lambda total, x: fma(total.like(x[0]), x[1], total), others, start)


def _balanced_sum(values: list[Value]) -> Value:
    half = len(values) // 2
    return _balanced_sum(values[:half]) + _balanced_sum(values[half:]) if half else values[0]
