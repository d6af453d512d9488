"""Segmented reductions: the rows of a sparse matrix, whose bounds are data.

A task takes a fixed number of *steps*, where each row and each entry is one, so threads share the
entries however they are spread among the rows. Whatever the bounds hold, they are clamped.
"""

from stridewise.codegen.cpu.segmented.entries import AlongEntries
from stridewise.codegen.cpu.segmented.rows import RowFrame
from stridewise.codegen.cpu.segmented.tiles import InTiles
from stridewise.codegen.cpu.target import Target
from stridewise.ir.loops import Kernel


def emitter_for(kernel: Kernel, target: Target) -> RowFrame:
    return (InTiles if kernel.rows[1:] else AlongEntries)(target, kernel)
