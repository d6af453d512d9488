"""Which kernel a matrix product gets, and how it is divided into tasks."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from stridewise.codegen.cpu import jit, operations
from stridewise.codegen.cpu.emitter import KERNEL
from stridewise.codegen.cpu.matmul import MOST_PANELS, PACKED_ROWS, Form, Walk, emit_product
from stridewise.codegen.cpu.target import Target
from stridewise.eager import dtypes, layout
from stridewise.eager.memory import Array
from stridewise.eager.threads import get_num_threads
from stridewise.ir.interpreter import Sizes, concrete_spec
from stridewise.ir.loops import Call, Operand
from stridewise.ir.symbolic import hint

SKINNY = 4  # With so few rows, packing B would cost more than it saves.
MOST_TASK_ROWS = 16 * PACKED_ROWS
MOST_SKINNY_COLUMNS = 4096  # Their part of C stays in the first-level cache.
LONGEST_PLAIN_SUM = 1 << 15  # A skinny kernel's sums are not blocked, so their error grows.


class Division(NamedTuple):
    """A product at particular sizes."""

    offsets: Array  # Of each matrix of A and of B.
    numbers: list[int]  # The kernel's arguments from `m` on.
    tasks: int
    work: int  # Roughly its instructions.


class Product:
    """Generated code for a call of matmul."""

    def __init__(self, call: Call, target: Target) -> None:
        a, b = call.operands
        if b.shape[-1] == 1:  # A column of C lies in memory as a row does.
            a, b = _transposed(b), _transposed(a)
        self.a, self.b, (self.result,) = a, b, call.results.values()
        self._lanes = target.vector_bits // (8 * a.dtype.itemsize)
        self.form = self._choose_form(target)
        self.source, self.library = _compiled(self.form, target)

    @staticmethod
    def can_replace(call: Call) -> bool:
        return call.name == "matmul" and all(
            each.buffer is not None and each.dtype in (dtypes.float32, dtypes.float64)
            for each in call.operands
        )

    @property
    def address(self) -> int:
        return self.library.address(KERNEL)

    def _choose_form(self, target: Target) -> Form:
        element, a, b = operations.register_type(self.a.dtype), _walk(self.a), _walk(self.b)
        rows, depth = self.a.shape[-2:]
        if self.b.shape[-1] == 1 and self.b.strides[-2] == 1:
            b = Walk.COLUMNS
        is_skinny = isinstance(rows, int) and rows <= SKINNY and hint(depth) <= LONGEST_PLAIN_SUM
        if is_skinny and (b is Walk.ROWS or (a, b) == (Walk.ROWS, Walk.COLUMNS)):
            return Form(element, a, b, hint(rows), vectors=0)
        # The tile's sums, a row of B and one factor must all fit in the registers.
        has_32_registers = target.vector_bits == 512 or not target.triple.startswith("x86")
        sums, widest = (24, 4) if has_32_registers else (12, 2)
        columns = self.b.shape[-1]
        vectors = widest
        if isinstance(columns, int):  # Of two widths that are as fast, the one that wastes less.
            needed = -(-columns // self._lanes)
            vectors = min(
                needed, min((widest, max(widest - 1, 2)), key=lambda each: -needed % each)
            )
        return Form(element, a, b, min(sums // vectors, 12), vectors)

    def divide(self, sizes: Sizes) -> Division:
        a, b = (concrete_spec(x.shape, x.dtype, x.strides, sizes) for x in (self.a, self.b))
        batch = layout.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        offsets = np.zeros((*batch, 2), np.int64)
        for side, spec in enumerate((a, b)):
            strides = layout.broadcast_strides(spec.shape[:-2], spec.strides[:-2], batch)
            offsets[..., side] = sum(map(np.multiply, np.indices(batch, sparse=True), strides))
        (m, k), n, count = a.shape[-2:], b.shape[-1], offsets.size // 2
        wanted = 2 * get_num_threads() if get_num_threads() > 1 else 1
        rows, columns = self._task_shape(m, n, -(-wanted // count))
        numbers = [m, n, k, *a.strides[-2:], *b.strides[-2:], rows, columns]
        tasks = count * -(-m // rows) * -(-n // columns)
        return Division(offsets, numbers, tasks, count * (m + SKINNY) * n * k // self._lanes)

    def _task_shape(self, m: int, n: int, wanted: int) -> tuple[int, int]:
        """As large as leaves `wanted` tasks of even size: a larger one packs less for its work."""
        if not self.form.vectors:
            parts = max(-(-wanted // 2), -(-n // MOST_SKINNY_COLUMNS))
            return m, _share(n, parts, self._lanes)
        width = self.form.vectors * self._lanes
        columns = _share(n, max(wanted, -(-n // (MOST_PANELS * width))), width)
        parts = max(-(-wanted // -(-n // columns)), -(-m // MOST_TASK_ROWS))
        return _share(m, parts, self.form.rows), columns


def _share(count: int, parts: int, multiple: int) -> int:
    return -(-count // (parts * multiple)) * multiple


def _walk(operand: Operand) -> Walk:
    if operand.strides[-1] == 1 or operand.shape[-1] == 1:
        return Walk.ROWS
    return Walk.COLUMNS if operand.strides[-2] == 1 else Walk.NEITHER


def _transposed(operand: Operand) -> Operand:
    shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (operand.shape, operand.strides))
    return operand._replace(shape=shape, strides=strides)


@functools.lru_cache(maxsize=256)
def _compiled(form: Form, target: Target) -> tuple[str, jit.Library]:
    source = emit_product(form, target)
    return source, jit.Library.of(source, target, [KERNEL])
