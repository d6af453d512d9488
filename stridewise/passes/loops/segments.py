"""Lowering a segmented reduction.

A row may hold most of the entries, and must not be one thread's work. So a first stage combines
each *chunk* of entries that lies within one row, and the row then takes in those totals. How the
entries are chunked follows from shapes alone, so no result depends on the number of threads.
"""

from __future__ import annotations

from collections.abc import Callable

from stridewise.ir import index_maps, symbolic
from stridewise.ir.graph import Node
from stridewise.ir.index_maps import Position
from stridewise.ir.loops import Buffer, Expr, Segments, Stage, StageKind
from stridewise.ir.symbolic import Axis, hint, next_power_of_two

CHUNK_TERMS, LEAST_CHUNK = 1 << 15, 256  # About so many terms, but at least so many entries.
FEWEST_CHUNKS = 4  # With fewer, threads have too little to share for a second kernel to pay.

Element = Callable[[Node, Position], Expr]


def segmented_stages(node: Node, buffer: Buffer, element: Element) -> list[Stage]:
    """The last stage fills the buffer."""
    entries, slice_shape = node.inputs[0].shape[0], node.shape[1:]
    chunk = max(CHUNK_TERMS // next_power_of_two(hint(symbolic.product(slice_shape))), LEAST_CHUNK)
    if node.attrs["dims"] or hint(entries) < FEWEST_CHUNKS * chunk:
        return [_stage(node, buffer, element, 0)]
    shape = (symbolic.ceiling(entries, chunk), *slice_shape)
    totals = Buffer(shape, node.dtype, index_maps.row_major_strides(shape))
    return [_stage(node, totals, element, chunk), _stage(node, buffer, element, chunk, totals)]


def _stage(
    node: Node, buffer: Buffer, element: Element, chunk: int, totals: Buffer | None = None
) -> Stage:
    """With chunks but no totals, it is the stage that computes those."""
    factors, (starts, *runs) = node.factors, node.inputs[len(node.factors) :]
    whole, dims = index_maps.common_shape(factors[0].shape, factors[-1].shape), node.attrs["dims"]
    row, entry = Axis(node.shape[0]), Axis(whole[0])
    inner = {dim: Axis(size) for dim, size in enumerate(whole) if dim and size != 1}
    within = tuple([inner[dim].index if dim in inner else 0 for dim in range(1, len(whole))])
    at = 0 if entry.extent == 1 else entry.index, *within
    terms = tuple([element(x, index_maps.within(x.shape, at)) for x in factors])
    segments = Segments(
        term=Expr("mul", node.dtype, terms) if terms[1:] else terms[0],
        first=element(starts, (row.index,)),
        last=element(starts, (row.index + 1,)),
        run=element(runs[0], (row.index,)) if runs else Expr("constant", starts.dtype, detail=0),
        total=None if totals is None else _load(totals, (entry.index // chunk, *within)),
        row=row,
        entry=entry,
        own=Axis(buffer.shape[0]) if chunk and totals is None else row,
        chunk=chunk,
        checks=node.attrs.get("checks", False),
    )
    kept = [axis for dim, axis in inner.items() if dim not in dims]
    reduced = (*{row} - {segments.own}, entry, *[inner[dim] for dim in dims if dim in inner])
    address = index_maps.address((segments.own.index, *within), buffer.strides)
    axes, kind = (segments.own, *kept, *reduced), StageKind.SEGMENTED
    return Stage(buffer, address, segments.expr, axes, kind, node.operation.of_segments, reduced)


def _load(buffer: Buffer, position: Position) -> Expr:
    address = index_maps.address(position, buffer.strides)
    return Expr("load", buffer.dtype, (), (address,), (buffer, 0))
