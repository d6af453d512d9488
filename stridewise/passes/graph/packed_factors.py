"""Which factors a product can read in their packed form. Any other is decoded into memory first."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.eager.core import dtypes
from stridewise.eager.ops.algebra.packed import PANEL
from stridewise.ir import index_maps, symbolic
from stridewise.ir.graph import Node
from stridewise.ir.index_maps import Position
from stridewise.ir.loops import iterations
from stridewise.ir.ops import Kind
from stridewise.ir.symbolic import Axis, Index, axes_of, coefficient
from stridewise.passes.loops.dependence import digits


class Source(NamedTuple):
    """What a factor is a view of, and where in that each of its elements is."""

    node: Node
    position: Position


def packed_factors(product: Node) -> dict[Node, Source]:
    """A matrix in panels along the product's vectors, and the other factor if it is quantized."""
    if not product.order:
        return {}
    columns, dims = product.order[-1], product.attrs["dims"]
    left, right = sorted(product.inputs, key=lambda factor: factor.shape[columns] != 1)
    if left.shape[columns] != 1 or any(left.shape[dim] != right.shape[dim] for dim in dims):
        return {}
    panels, groups = _source_of(right), _source_of(left)
    summed = [axis for dim, axis in index_maps.dimension_axes(right.shape).items() if dim in dims]
    column = index_maps.coordinates(right.shape)[columns]
    if not (panels.node.operation.is_in_panels and _follows_panels(panels, column, summed)):
        return {}
    innermost = next(axis for axis in summed if coefficient(panels.position[1], axis) == 1)
    is_in_groups = (
        groups.node.operation.kind is Kind.DECODE and not groups.node.operation.is_in_panels
    )
    if is_in_groups and _follows_groups(groups, panels.node, innermost):
        return {left: groups, right: panels}
    return {right: panels}


def is_widening(node: Node) -> bool:
    is_to_float = node.op == "convert" and node.dtype is dtypes.float32
    return is_to_float and node.inputs[0].dtype in dtypes.HALVES


def _source_of(factor: Node) -> Source:
    position = index_maps.coordinates(factor.shape)
    while factor.operation.is_view or is_widening(factor):
        if factor.operation.is_view:
            position = index_maps.apply(factor.attrs["map"], factor.shape, position)
        factor = factor.inputs[0]
    return Source(factor, position)


def _follows_panels(panels: Source, column: Index, summed: list[Axis]) -> bool:
    """Whether the sum runs along whole rows of the matrix, and each vector down part of a panel."""
    row, depth = panels.position
    first, length = row - column, panels.node.shape[1]
    is_aligned = first % PANEL == 0 and axes_of(first).isdisjoint([*axes_of(column), *summed])
    is_whole = axes_of(depth) == set(summed) and iterations(summed) == length
    is_in_order = digits(depth) is not None and symbolic.bounds(depth) == (0, length - 1)
    return bool(summed) and is_aligned and _is_strided(first) and is_whole and is_in_order


def _follows_groups(groups: Source, matrix: Node, innermost: Axis) -> bool:
    """Whether the sum meets whole groups, at the same places as it meets the matrix's."""
    group, length = groups.node.attrs["group"], groups.node.shape[-1]
    first = flat_position(*groups) - innermost.index
    is_whole = all(x % group == 0 or x % length == 0 for x in (first, innermost.extent))
    is_apart = _is_strided(first) and innermost not in axes_of(first)
    return group == matrix.attrs["group"] and is_whole and is_apart


def flat_position(node: Node, position: Position) -> Index:
    """In row-major order."""
    strides = index_maps.row_major_strides(node.shape)
    return index_maps.address(position, strides)


def _is_strided(index: Index) -> bool:
    return all(coefficient(index, axis) is not None for axis in axes_of(index))
