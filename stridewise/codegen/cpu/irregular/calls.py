"""Which code a call of `ranked` or `true_positions` gets."""

from __future__ import annotations

from stridewise.codegen.cpu.irregular.compaction import TruePositions
from stridewise.codegen.cpu.irregular.networks import AcrossRows, suits_networks
from stridewise.codegen.cpu.irregular.selection import RowByRow
from stridewise.codegen.cpu.target import Target
from stridewise.eager.core.spec import Spec
from stridewise.ir.graph import EagerKernel
from stridewise.ir.loops import Call
from stridewise.passes.graph.products import IRREGULAR

# A position must leave room for a key beside it, and code serves up to 16 times its first size.
LONGEST_ROW = 2**27

IrregularEmitter = TruePositions | AcrossRows | RowByRow


def has_code(kernel: EagerKernel) -> bool:
    if kernel.name == "ranked" and isinstance(rows := kernel.specs[0], Spec):
        return bool(rows.shape[kernel.attrs["dim"]] <= LONGEST_ROW)
    return kernel.name in IRREGULAR


def emitter_for(call: Call, target: Target, threads: int) -> IrregularEmitter:
    if call.name == "true_positions":
        return TruePositions(target, call)
    return AcrossRows(target, call) if suits_networks(call) else RowByRow(target, call, threads)
