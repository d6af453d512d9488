"""Turn convolutions and their gradients into `dot` nodes over views of the padded images.

The view that lists each position's taps is only an index map, so no patch is ever copied. The
dimensions of all three products are: sample, group, output, input, *positions, *taps.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from stridewise.eager.ops.neural.convolution import Geometry
from stridewise.ir import index_maps, symbolic
from stridewise.ir.graph import Graph, Node, rewrite
from stridewise.ir.index_maps import Order, Shape
from stridewise.ir.symbolic import Index, hint
from stridewise.passes.graph.layouts import Layouts
from stridewise.passes.graph.products import (
    CONVOLUTIONS,
    filter_shape,
    is_generated,
    laid_out,
    sum_of_products,
)
from stridewise.passes.graph.simplify import view

SAMPLE, GROUP, OUTPUT, INPUT = range(4)
SMALL = 1 << 17  # Elements.
FEW = 4  # Channels or pixels.


class Slide(NamedTuple):
    """How filters move along one dimension. Tap `t` at position `p` is the filter's element
    `first_tap + t * tap_step`, and meets the image at `start + p * stride + t * dilation`."""

    positions: Index
    taps: int
    start: int
    stride: int
    dilation: int
    first_tap: int = 0
    tap_step: int = 1


def expand_convolutions(graph: Graph) -> Graph:
    layouts = Layouts(graph)

    def rule(new: Graph, node: Node, inputs: list[Node]) -> Node | None:
        if not (node.callee in CONVOLUTIONS and is_generated(node)):
            return layouts.following(new, node, inputs)
        if node.is_call:
            return None
        kernel, (a, b) = node.inputs[0].attrs["kernel"], inputs[0].inputs
        expansion = Expansion(new, kernel.attrs["geometry"], filter_shape(node.inputs[0]))
        if node.callee == "convolution_weight_gradient":
            return laid_out(new, expansion.by_weight(a, b, node.shape), node.order)
        expand = expansion.forward if node.callee == "convolution" else expansion.by_input
        return layouts.moved(expand(a, b, node.shape))

    return rewrite(graph, rule)


def is_tiling(geometry: Geometry, taps: Sequence[int], small: Shape, large: Shape) -> bool:
    """Whether the filters cover the larger image just once, as they do to upsample it."""
    is_plain = {*geometry.dilation, geometry.groups} == {1} and not any(geometry.padding)
    is_covered = all(a * count == b for a, count, b in zip(small[2:], taps, large[2:]))
    return is_plain and geometry.stride == tuple(taps) and max(taps) > 1 and is_covered


def _image_order(shape: Shape, by_pixels: bool) -> Order:
    """Channels-first if vectors hold neighbouring pixels, and otherwise channels-last."""
    dims = range(len(shape)) if by_pixels else (0, *range(2, len(shape)), 1)
    return tuple([dim for dim in dims if shape[dim] != 1])


class Expansion:
    """Builds one convolution. Most images come out channels-last, so that vectors hold channels."""

    def __init__(self, graph: Graph, geometry: Geometry, taps: Sequence[int]) -> None:
        self.graph, self.geometry, self.taps, self.groups = graph, geometry, taps, geometry.groups
        self.position_dims = range(4, 4 + len(taps))
        self.tap_dims = range(4 + len(taps), 4 + 2 * len(taps))

    def forward(self, x: Node, weight: Node, shape: Shape) -> Node:
        slides, padding = self._slides(shape[2:]), self.geometry.padding
        is_dense = self.geometry.stride[-1] == 1 and not weight.is_packed
        by_pixels = self._goes_by_pixels(shape) and is_dense
        padded = self._padded(x, padding, padding, by_pixels)
        return self._correlate(padded, weight, slides, INPUT, shape[1], by_pixels)

    def by_weight(self, x: Node, y: Node, shape: Shape) -> Node:
        graph, slides, padding = self.graph, self._slides(y.shape[2:]), self.geometry.padding
        padded = self._padded(x, padding, padding, by_pixels=False)
        pixels = [Slide(each.positions, 1, 0, 1, 1) for each in slides]
        product = sum_of_products(
            graph,
            self._patches(padded, slides, INPUT),
            self._patches(laid_out(graph, y, _image_order(y.shape, False)), pixels, OUTPUT),
            [SAMPLE, *self.position_dims],
            (INPUT, *self.tap_dims, GROUP, OUTPUT),  # One transposition from the weight's layout.
        )
        output, channel, *taps = index_maps.coordinates(shape)
        group, output = self._split(output, product.shape[OUTPUT])
        return view(graph, product, shape, (0, group, output, channel, *[0] * len(taps), *taps))

    def by_input(self, y: Node, weight: Node, shape: Shape) -> Node:
        """Pixels that lie a stride apart meet the same taps, so each such set is a convolution."""
        graph, geometry, by_pixels = self.graph, self.geometry, self._goes_by_pixels(shape)
        if is_tiling(geometry, self.taps, y.shape, shape) and not by_pixels:
            return self._tiled(y, weight, shape)
        # With one position any stride is as good, and a long one leaves each pixel a single tap.
        strides = [
            max(size + margin, stride)
            if count == 1 and isinstance(size, int) and size <= FEW
            else stride
            for count, size, margin, stride in zip(
                y.shape[2:], shape[2:], geometry.padding, geometry.stride
            )
        ]
        reach = geometry.reach(self.taps)
        overhangs = [max(size - 1 - margin, 0) for size, margin in zip(reach, geometry.padding)]
        before = [overhang // stride for overhang, stride in zip(overhangs, strides)]
        after = [-(-overhang // stride) for overhang, stride in zip(overhangs, strides)]
        padded, parts = self._padded(y, before, after, by_pixels), {}
        for phase in itertools.product(*map(range, strides)):
            slides = list(
                map(self._slide_back, range(len(phase)), phase, strides, shape[2:], before)
            )
            if all(slide.taps and slide.positions != 0 for slide in slides):
                parts[phase] = self._correlate(padded, weight, slides, OUTPUT, shape[1], by_pixels)
        if max(strides) == 1:
            return parts[phase]
        is_covered = len(parts) == math.prod(strides)
        order = _image_order(shape, by_pixels)
        result = graph.constant(None if is_covered else 0.0, shape, y.dtype, order)
        for phase, part in parts.items():
            at = index_maps.coordinates(part.shape)
            places = [first + p * stride for first, p, stride in zip(phase, at[2:], strides)]
            result = graph.like(result, "update", [result, part], map=(*at[:2], *places))
        return result

    def _tiled(self, y: Node, weight: Node, shape: Shape) -> Node:
        """Each pixel comes from one tap at one position, so a single product gives them all."""
        graph, taps = self.graph, [Slide(1, count, 0, 1, 1) for count in self.taps]
        pixels = [Slide(count, 1, 0, 1, 1) for count in y.shape[2:]]
        pairs = itertools.chain(*zip(self.position_dims, self.tap_dims))
        product = sum_of_products(
            graph,
            self._patches(laid_out(graph, y, _image_order(y.shape, False)), pixels, OUTPUT),
            self._filters(weight if weight.is_packed else self._for_vectors(weight, INPUT), taps),
            [OUTPUT],
            (SAMPLE, *pairs, INPUT),
        )
        sample, channel, *places = index_maps.coordinates(shape)
        positions, offsets = zip(*map(symbolic.divide, places, self.taps))
        return view(graph, product, shape, (sample, 0, 0, channel, *positions, *offsets))

    def _goes_by_pixels(self, shape: Shape) -> bool:
        """Whether a result has too few channels to fill vectors, which then run along its rows."""
        channels = hint(shape[1])
        in_a_vector = channels if channels == self.groups else channels // self.groups
        return in_a_vector <= FEW < hint(shape[-1]) // 2

    def _slides(self, positions: Shape) -> list[Slide]:
        steps = zip(positions, self.taps, self.geometry.stride, self.geometry.dilation)
        return [Slide(count, taps, 0, stride, dilation) for count, taps, stride, dilation in steps]

    def _slide_back(self, dim: int, first: int, stride: int, size: Index, margin: int) -> Slide:
        """For pixel `first` and those whole strides after it: the taps and results that use it."""
        dilation = self.geometry.dilation[dim]
        distances = {
            tap: first + self.geometry.padding[dim] - tap * dilation
            for tap in reversed(range(self.taps[dim]))
        }
        taps = [tap for tap, distance in distances.items() if distance % stride == 0]
        if not taps:
            return Slide(0, 0, 0, 1, 1)
        step = taps[1] - taps[0] if len(taps) > 1 else 0
        count, start = (size - first + stride - 1) // stride, distances[taps[0]] // stride + margin
        return Slide(count, len(taps), start, 1, -step * dilation // stride, taps[0], step)

    def _padded(
        self, image: Node, before: Sequence[int], after: Sequence[int], by_pixels: bool
    ) -> Node:
        graph, at = self.graph, index_maps.coordinates(image.shape)
        sizes = [size + low + high for size, low, high in zip(image.shape[2:], before, after)]
        shape = (*image.shape[:2], *sizes)
        is_not_worth_moving = hint(shape[1]) <= FEW and image.order[-1:] != (1,)
        order = _image_order(shape, by_pixels or is_not_worth_moving)
        if shape == image.shape:
            return image if image.is_packed else laid_out(graph, image, order)
        # A large image gets zeros only around it. A small one is quicker filled whole first.
        is_framed = hint(symbolic.product(shape)) > SMALL and list(before) == list(after)
        padded = graph.constant(None if is_framed else 0.0, shape, image.dtype, order)
        inside = (*at[:2], *[position + low for position, low in zip(at[2:], before)])
        padded = graph.like(padded, "update", [padded, image], map=inside)
        for dim, margin in enumerate(before, 2):
            padded = self._with_zeros(padded, dim, margin) if is_framed and margin else padded
        return padded

    def _with_zeros(self, image: Node, dim: int, margin: int) -> Node:
        """At both ends of a dimension."""
        ends = (*image.shape[:dim], margin, *image.shape[dim + 1 :], 2)
        *at, end = index_maps.coordinates(ends)
        at[dim] = at[dim] + end * (image.shape[dim] - margin)
        zeros = self.graph.constant(0.0, ends, image.dtype)
        return self.graph.like(image, "update", [image, zeros], map=tuple(at))

    def _correlate(
        self,
        padded: Node,
        weight: Node,
        slides: list[Slide],
        summed: int,
        channels: Index,
        by_pixels: bool,
    ) -> Node:
        """The image that results from summing over the taps, and over inputs or outputs."""
        kept = OUTPUT if summed == INPUT else INPUT
        pixels = self.position_dims
        order = (SAMPLE, GROUP, kept, *pixels) if by_pixels else (SAMPLE, *pixels, GROUP, kept)
        product = sum_of_products(
            self.graph,
            self._patches(padded, slides, summed),
            self._filters(weight if by_pixels else self._for_vectors(weight, kept), slides),
            [summed, *self.tap_dims],
            order,
        )
        shape = (padded.shape[0], channels, *[slide.positions for slide in slides])
        sample, channel, *positions = index_maps.coordinates(shape)
        group, channel = self._split(channel, product.shape[kept])
        pair = (channel, 0) if kept == OUTPUT else (0, channel)
        index_map = (sample, group, *pair, *positions, *[0] * len(slides))
        return view(self.graph, product, shape, index_map)

    def _patches(self, image: Node, slides: list[Slide], channel_dim: int) -> Node:
        """What each tap meets at each position."""
        shape: list[Index] = [image.shape[0], self.groups, 1, 1]
        shape[channel_dim] = image.shape[1] // self.groups
        shape += [slide.positions for slide in slides] + [slide.taps for slide in slides]
        at = index_maps.coordinates(tuple(shape))
        pixel = [
            slide.start + at[position] * slide.stride + at[tap] * slide.dilation
            for slide, position, tap in zip(slides, self.position_dims, self.tap_dims)
        ]
        channel = at[GROUP] * shape[channel_dim] + at[channel_dim]
        return self.graph.view(image, tuple(shape), (at[SAMPLE], channel, *pixel))

    def _for_vectors(self, weight: Node, kept: int) -> Node:
        """Packing needs filters that are contiguous along the sum, or along the vector."""
        taps = range(2, len(weight.shape))
        if weight.shape[0] == self.groups and weight.shape[1] == 1:
            return laid_out(self.graph, weight, (*taps, 0, 1))
        return laid_out(self.graph, weight, (0, *taps, 1)) if kept == INPUT else weight

    def _filters(self, weight: Node, slides: list[Slide]) -> Node:
        outputs, inputs = weight.shape[0] // self.groups, weight.shape[1]
        shape = (1, self.groups, outputs, inputs, *[1] * len(slides), *[s.taps for s in slides])
        at = index_maps.coordinates(shape)
        taps = [s.first_tap + at[dim] * s.tap_step for s, dim in zip(slides, self.tap_dims)]
        return view(self.graph, weight, shape, (at[GROUP] * outputs + at[OUTPUT], at[INPUT], *taps))

    def _split(self, channel: Index, per_group: Index) -> tuple[Index, Index]:
        """A channel's group, and its place there."""
        return (0, channel) if self.groups == 1 else symbolic.divide(channel, per_group)
