"""Attention's kernels, for eager and compiled code alike. `attention.cuh` has the algorithm.

A kernel is written for its dtypes, widths, rank and masks. Sizes and strides are its parameters.
"""

from __future__ import annotations

import dataclasses
import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from stridewise.eager.core import dtypes
from stridewise.eager.core.dtypes import DType, cast_number
from stridewise.eager.core.primitive import Attrs
from stridewise.eager.cuda import language
from stridewise.eager.cuda.language import TYPES
from stridewise.eager.ops.neural.attention import WIDEST_HEAD
from stridewise.eager.runtime.memory import Array

SIDE = 16  # A block is a square of threads.
ROW_BYTES = 2048  # The widths of all the rows that a thread shares: its sums stay in registers.

# For each primitive: its operands before the masks, its results, and the call that does the work.
FORMS = {
    "attention": (
        ("query", "key", "value"),
        ("result", "peaks", "totals"),
        "attend(block, result, peaks, totals)",
    ),
    "attention_gradients": (
        ("query", "key", "value", "grad", "peaks", "totals", "means"),
        ("by_query", "by_key", "by_value"),
        "differentiate(block, {grad, peaks, totals, means}, by_query, by_key, by_value)",
    ),
}

FUNCTION = """({parameters}) {{
  using namespace sw::attention;
  const int64 block = blockIdx.x % blocks;
  int64 rest = blockIdx.x / blocks;
  {matrices}
  struct Masks {{
    {type} fill;{mask_fields}
    __device__ {type} applied({type} score, int64 q, int64 k) const {{{applied} return score; }}
    __device__ bool replaces(int64 q, int64 k) const {{ return {replaces}; }}
  }};
  using Work = Head<{type}, {rows}, {key_width}, {value_width}, {causal}, Masks>;
  __shared__ Work::Shared shared;
  Work{{shared, queries, keys, scale, {{{masks}}}, query, key, value}}.{call};
}}
"""


@dataclasses.dataclass(frozen=True)
class Attention:
    """One kernel."""

    primitive: str
    dtype: DType
    batch_rank: int
    key_width: int
    value_width: int
    causal: bool
    masks: tuple[DType, ...]

    @property
    def rows(self) -> int:
        """For each thread."""
        nbytes = max(self.key_width, self.value_width, 128) * self.dtype.itemsize
        return 1 << max(ROW_BYTES // nbytes, 1).bit_length() - 1

    @property
    def name(self) -> str:
        return f"{self.primitive}_{hashlib.sha256(repr(self).encode()).hexdigest()[:12]}"

    @property
    def function(self) -> str:
        """What must follow the prelude."""
        # With the 1, the compiler does not spill registers to make room for a second block.
        heading = f'extern "C" __global__ void __launch_bounds__({SIDE * SIDE}, 1)\n{self.name}'
        return f"{language.header('attention.cuh')}\n{heading}{self._rest()}"

    @property
    def source(self) -> str:
        """All that NVRTC needs."""
        return f"{language.prelude()}\n{self.function}"

    def result_shapes(self, operands: Sequence[Array]) -> list[tuple[int, ...]]:
        if self.primitive == "attention":
            return [(*operands[0].shape[:-1], width) for width in (self.value_width, 1, 1)]
        return [each.shape for each in operands[:3]]

    def launch(
        self, kernel: Any, operands: Sequence[Array], results: Sequence[Array], attrs: Attrs
    ) -> None:
        """Fill the results. All arrays are the current GPU's, and may have any strides."""
        (*batch, queries, _), keys = operands[0].shape, operands[1].shape[-2]
        owned = [queries] if self.primitive == "attention" else [queries, keys]
        blocks = sum(-(-count // (SIDE * self.rows)) for count in owned)
        arguments: list[Any] = [cast_number(attrs[name], self.dtype) for name in ("scale", "fill")]
        arguments += map(np.int64, (blocks, queries, keys, *batch))
        for array in (*operands, *results):
            arguments += [array, *[np.int64(step // array.itemsize) for step in array.strides]]
        if count := blocks * math.prod(batch):
            kernel((count,), (SIDE * SIDE,), tuple(arguments))

    def _rest(self) -> str:
        inputs, outputs, call = FORMS[self.primitive]
        kind, masks = TYPES[self.dtype], {f"mask{at}": x for at, x in enumerate(self.masks)}
        matrices = dict.fromkeys(inputs, f"const {kind}")
        matrices |= {name: f"const {TYPES[dtype]}" for name, dtype in masks.items()}
        matrices |= dict.fromkeys(outputs, kind)
        hiding = [name for name, dtype in masks.items() if dtype is dtypes.bool_]
        return FUNCTION.format(
            **vars(self)
            | {"causal": str(self.causal).lower(), "masks": ", ".join(["fill", *masks])},
            type=kind,
            rows=self.rows,
            call=call,
            parameters=",\n    ".join(self._parameters(matrices)),
            matrices="\n  ".join(self._matrices(matrices)),
            mask_fields="".join(f" Matrix<{matrices[name]}> {name};" for name in masks),
            applied="".join(
                f" score = {name}(q, k) ? score : fill;"
                if name in hiding
                else f" score += {language.convert(f'{name}(q, k)', dtype, self.dtype)};"
                for name, dtype in masks.items()
            ),
            replaces=" || ".join(f"!{name}(q, k)" for name in hiding) or "false",
        )

    def _parameters(self, matrices: dict[str, str]) -> Iterator[str]:
        yield f"{TYPES[self.dtype]} scale, {TYPES[self.dtype]} fill"
        sizes = ["blocks", "queries", "keys", *[f"size{dim}" for dim in range(self.batch_rank)]]
        yield ", ".join(f"int64 {name}" for name in sizes)
        for name, kind in matrices.items():
            steps = [f"int64 {name}_step{dim}" for dim in range(self.batch_rank + 2)]
            yield ", ".join([f"{kind}* {name}_data", *steps])

    def _matrices(self, matrices: dict[str, str]) -> Iterator[str]:
        """Finds the block's head in each operand."""
        rank = self.batch_rank
        for dim in reversed(range(rank)):
            yield f"const int64 at{dim} = rest % size{dim}; rest /= size{dim};"
        for name, kind in matrices.items():
            start = "".join(f" + at{dim} * {name}_step{dim}" for dim in range(rank))
            steps = f"{name}_step{rank}, {name}_step{rank + 1}"
            yield f"const Matrix<{kind}> {name} = {{{name}_data{start}, {steps}}};"


def kernel_for(primitive: str, operands: Sequence[Any], attrs: Attrs) -> Attention | None:
    """The kernel for a call, if it has one. The operands need only shapes and dtypes."""
    if primitive not in FORMS:
        return None
    count, (query, key, value) = len(FORMS[primitive][0]), operands[:3]
    widths, kinds = (key.shape[-1], value.shape[-1]), tuple([each.dtype for each in operands])
    if set(kinds[:count]) not in ({dtypes.float32}, {dtypes.float64}):
        return None
    if not all(type(width) is int and 0 < width <= WIDEST_HEAD for width in widths):
        return None
    rank = len(query.shape) - 2
    return Attention(primitive, query.dtype, rank, *widths, attrs["causal"], kinds[count:])
