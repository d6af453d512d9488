"""Check that a program of loops is well formed. Tests run this after every pass.

Addresses are tried at the first and last few iterations of each loop, so what is rejected has a
witness, and the check owes nothing to the dependence analysis that fusion trusts.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from stridewise.eager.core import dtypes
from stridewise.ir import index_maps, symbolic
from stridewise.ir.loops import (
    Access,
    Buffer,
    Call,
    Expr,
    Kernel,
    Phase,
    Program,
    Stage,
    StageKind,
    iterations,
    lookups_in,
)
from stridewise.ir.ops import DECODERS, INSTRUCTIONS, OPERATIONS
from stridewise.ir.printer import buffer_names, step_text
from stridewise.ir.symbolic import Axis, Index
from stridewise.ir.verifier import InvalidIR, require, verify_signature

SAMPLES = 512  # About so many iterations of each loop nest are tried.
Guards = tuple[Index, ...]  # An access happens only where none of these is negative.


def verify_loops(program: Program) -> None:
    users = collections.Counter(program.inputs + program.outputs)
    users.update(buffer for step in program.steps for buffer in step.buffers)
    written = {*program.inputs, *filter(_is_undefined, users)}
    for number, step in enumerate(program.steps):
        try:
            if isinstance(step, Call):
                _verify_call(step, written)
            else:
                require(all(users[b] == 1 for b in step.private), "a private buffer is shared")
                _verify_kernel(step, written)
        except InvalidIR as error:
            text = step_text(step, buffer_names(program))
            raise InvalidIR(f"step {number}: {error}\n{text}") from None
    require(written.issuperset(program.outputs), "an output is never written")


def _is_undefined(buffer: Buffer) -> bool:
    """Whether it is made by `empty`, so that it may be read whatever it holds."""
    return buffer.node is not None and buffer.node.is_undefined


def _verify_call(call: Call, written: set[Buffer]) -> None:
    for buffer, shape, dtype, strides, offset, _ in call.operands:
        if buffer is not None:
            require(buffer in written, "a buffer is read before it is written")
            require(buffer.dtype is dtype, "an operand has another dtype than its buffer")
            address = index_maps.strided(shape, strides, offset)
            axes = list(index_maps.dimension_axes(shape).values())
            _verify_bounds(Access(buffer, address), (), axes)
    written.update(call.results.values())


def _verify_kernel(kernel: Kernel, written: set[Buffer]) -> None:
    for phase in kernel.phases:
        for stage in phase.stages:
            _verify_axes(stage, kernel.rows, phase.axes)
            _verify_dtypes(stage)
            for access, guards in _accesses(stage):
                _verify_bounds(access, guards, stage.axes)
        _verify_order(phase, written)
    _verify_independence(kernel)


def _verify_axes(stage: Stage, rows: tuple[Axis, ...], inner: tuple[Axis, ...]) -> None:
    scope, reduced = {*rows, *inner}, set(stage.reduced)
    require(sorted(stage.axes) == sorted(rows + inner), "a stage is not in the loops of its axes")
    require(all(symbolic.axes_of(x) <= scope for x in stage.indices), "an axis is out of scope")
    if stage.kind is StageKind.SCAN:
        require(reduced == set(inner) and reduced, "a scan must span its phase")
        reduced = set()  # It stores at each point, as a map does.
    require(reduced == set(inner if stage.reduction else ()), "a reduction must span its phase")
    varying = symbolic.axes_of(stage.address)
    require(reduced.isdisjoint(varying), "a reduction's address varies as it runs")
    is_empty = any(axis.extent == 0 for axis in scope)
    is_spread = all(axis in varying or axis.extent == 1 for axis in scope - reduced)
    require(is_spread or is_empty or stage.scatters, "two iterations write one element")


def _verify_dtypes(stage: Stage) -> None:
    require(stage.value.dtype is stage.buffer.dtype, "a value has another dtype than its buffer")
    if stage.op and not stage.scatters:
        require(
            stage.value.dtype in OPERATIONS[stage.op].takes, f"{stage.op} does not take this dtype"
        )
    lookups = lookups_in(*stage.indices)
    require(all(x.value.dtype is dtypes.int64 for x in lookups), "indices must be int64")
    for load, _ in _loads(stage):
        require(load.dtype is load.detail[0].dtype, "a load has another dtype than its buffer")
    for expr in stage.exprs:
        operands = [operand.dtype for operand in expr.operands]
        if expr.op == "guarded":
            require(operands == [expr.dtype] * 2, "operands differ in dtype")
        elif expr is stage.value and stage.is_segmented:
            require(operands[1:3] == [dtypes.int64] * 2, "the bounds of segments must be int64")
        elif expr is stage.value and stage.op and expr not in stage.operands:
            verify_signature(OPERATIONS[stage.op], operands, expr.dtype)
        elif operands and expr.op not in DECODERS:
            require(expr.op in INSTRUCTIONS, "unknown instruction")
            verify_signature(INSTRUCTIONS[expr.op], operands, expr.dtype)


def _verify_order(phase: Phase, written: set[Buffer]) -> None:
    """While a loop fills a buffer, only the element that it has just finished can be read."""
    filling: dict[Buffer, Stage] = {}
    for stage in phase.stages:
        for read in stage.reads:
            if writer := filling.get(read.buffer):
                is_ready = read == writer.write and not writer.reduction
                require(is_ready, "an element is read before it is finished")
            else:
                require(read.buffer in written, "a buffer is read before it is written")
        if stage.buffer not in written:
            count = iterations(
                x for x in stage.axes if not (stage.reduction and x in stage.reduced)
            )
            is_whole = count == stage.buffer.numel and not stage.scatters
            require(is_whole, "the first write to a buffer does not fill it")
            filling[stage.buffer] = stage
    written.update(filling)


def _verify_bounds(access: Access, guards: Guards, axes: Sequence[Axis]) -> None:
    address, size = access.address, access.buffer.numel
    if symbolic.is_within(address, size):
        return
    addresses = _sampled([address], guards, axes)[0]
    if addresses and isinstance(size, int):
        require(min(addresses) >= 0 and max(addresses) < size, "an index leaves its buffer")
    elif not guards and all(symbolic.is_nonnegative(axis.extent - 1) for axis in axes):
        # Nothing says how symbols are related, so only what fails for all of them counts.
        for corner in (dict.fromkeys(axes, 0), {axis: axis.extent - 1 for axis in axes}):
            at = symbolic.substitute(address, corner)
            is_outside = any(map(symbolic.is_nonnegative, (-1 - at, at - size)))
            require(not is_outside, "an index leaves its buffer")


def _verify_independence(kernel: Kernel) -> None:
    """Rows run in any order and on any thread, so what one writes no other may touch."""
    stages = [stage for stage in kernel.stages if not stage.scatters]
    owners: dict[Buffer, dict[int, list[int]]] = {stage.buffer: {} for stage in stages}

    def touches(stage: Stage, access: Access, guards: Guards) -> Iterator[tuple[int, list[int]]]:
        indices = [access.address, *[axis.index for axis in kernel.rows]]
        return ((at, row) for at, *row in zip(*_sampled(indices, guards, stage.axes)))

    for stage in stages:
        for at, row in touches(stage, stage.write, ()):
            require(owners[stage.buffer].setdefault(at, row) == row, "two rows write one element")
    writes = {stage.write for stage in stages}
    for stage in stages:
        for access, guards in _accesses(stage):
            if (owner := owners.get(access.buffer)) and access not in writes:
                is_own = all(
                    owner.get(at, row) == row for at, row in touches(stage, access, guards)
                )
                require(is_own, "a row reads what another writes")


def _accesses(stage: Stage) -> Iterator[tuple[Access, Guards]]:
    yield stage.write, ()
    yield from ((load.access, guards) for load, guards in _loads(stage))


def _loads(stage: Stage) -> Iterator[tuple[Expr, Guards]]:
    pending: list[tuple[Expr, Guards]] = [(x.value, ()) for x in lookups_in(stage.address)]
    pending.append((stage.value, ()))
    seen = set()
    while pending:
        expr, guards = use = pending.pop()
        if use in seen:
            continue
        seen.add(use)
        if expr.op == "load":
            yield use
        pending += [(lookup.value, guards) for lookup in expr.lookups()]
        # A guard's indices are its first operand's conditions. A decoder's are never negative.
        pending += [(operand, guards + expr.indices) for operand in expr.operands[:1]]
        pending += [(operand, guards) for operand in expr.operands[1:]]


def _sampled(indices: Sequence[Index], guards: Guards, axes: Sequence[Axis]) -> list[list[int]]:
    """Each index's values at some iterations that pass the guards; at none if there are symbols."""
    if symbolic.symbols_in([*indices, *guards, *[axis.extent for axis in axes]]):
        return [[] for _ in indices]
    few = max(1, round(SAMPLES ** (1 / max(len(axes), 1)) / 2))
    ranges = [range(symbolic.hint(axis.extent)) for axis in axes]
    ends = [np.array(sorted({*each[:few], *each[-few:]}), np.int64) for each in ranges]
    values: dict[Any, Any] = dict(zip(axes, np.meshgrid(*ends, indexing="ij")))
    values.update({x: x.size - 1 for x in lookups_in(*indices, *guards)})
    is_live = np.full([len(each) for each in ends], True)
    for guard in guards:
        is_live &= symbolic.evaluate(guard, values) >= 0
    found = [np.broadcast_to(symbolic.evaluate(x, values), is_live.shape) for x in indices]
    return [each[is_live].tolist() for each in found]
