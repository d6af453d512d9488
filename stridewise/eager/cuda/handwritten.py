"""Eager kernels in CUDA C, for what CuPy lacks or answers differently from PyTorch."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.eager.core import dtypes
from stridewise.eager.core.primitive import Attrs
from stridewise.eager.cuda import language, nvrtc
from stridewise.eager.cuda.attention import Attention
from stridewise.eager.cuda.language import TYPES
from stridewise.eager.runtime.memory import Array

THREADS = 256
WARP = 32

MAP = """
extern "C" __global__ void run(int64 count, {type}* out, {parameters}) {{
  const int64 at = blockIdx.x * (int64)blockDim.x + threadIdx.x;
  if (at < count) out[at] = {value};
}}
"""
COMBINE_AT = """
extern "C" __global__ void run(int64 count, {type}* x, const int64* places, const {type}* values) {{
  const int64 at = blockIdx.x * (int64)blockDim.x + threadIdx.x;
  if (at >= count) return;
  const {type} value = values[at];
  {statement}
}}
"""
# A warp takes a row 32 elements at a time, and carries the last result into the next 32.
SCAN = """
extern "C" __global__ void run(int64 count, {type}* rows, int64 length) {{
  const int64 thread = blockIdx.x * (int64)blockDim.x + threadIdx.x;
  if (thread >= count) return;
  const auto combine = {combiner};
  const int lane = thread % 32;
  {type}* const row = rows + thread / 32 * length;
  {type} carried = 0;
  for (int64 start = 0; start < length; start += 32) {{
    const bool is_inside = start + lane < length;
    {type} value = is_inside ? row[start + lane] : carried;
    for (int gap = 1; gap < 32; gap *= 2) {{
      const {type} earlier = sw::shuffle(value, lane < gap ? lane : lane - gap);
      if (lane >= gap) value = combine(earlier, value);
    }}
    if (start) value = combine(carried, value);
    if (is_inside) row[start + lane] = value;
    carried = sw::shuffle(value, 31);
  }}
}}
"""


def elementwise(xp: Any, op: str, *operands: Any) -> Array:
    """An operation of the prelude, on arrays and NumPy scalars that all have the result's dtype."""
    shape = np.broadcast_shapes(*[each.shape for each in operands])
    result = xp.empty(shape, operands[0].dtype)
    dtype, arguments, parameters, values = dtypes.from_numpy(result.dtype), [], [], []
    for name, operand in zip("abc", operands):
        is_scalar = isinstance(operand, np.generic)
        arguments.append(operand if is_scalar else _packed(xp, operand, shape))
        parameters.append(f"const {TYPES[dtype]}{'' if is_scalar else '*'} {name}")
        values.append(name if is_scalar else f"{name}[at]")
    value = language.apply(op, dtype, *values)
    source = MAP.format(type=TYPES[dtype], parameters=", ".join(parameters), value=value)
    _launch(xp, source, result.size, result, *arguments)
    return result


def combine_at(xp: Any, op: str, x: Array, values: Array, indices: Sequence[Array]) -> None:
    """`x[indices] = op(x[indices], values)`, with every duplicate counted."""
    trailing, steps = x.shape[len(indices) :], [stride // x.itemsize for stride in x.strides]
    places = sum(index % size * step for index, size, step in zip(indices, x.shape, steps))
    for size, step in zip(trailing, steps[len(indices) :]):
        places = places[..., None] + xp.arange(size) * step  # type: ignore[index]
    dtype = dtypes.from_numpy(x.dtype)
    statement = language.atomic(op, dtype, "x + places[at]", "value")
    packed = [_packed(xp, each, values.shape) for each in (places, values)]
    _launch(xp, COMBINE_AT.format(type=TYPES[dtype], statement=statement), values.size, x, *packed)


def accumulate(xp: Any, op: str, x: Array, dim: int) -> Array:
    """The running results of an operation along a dimension."""
    rows, dtype = x.swapaxes(dim, -1).copy(order="C"), dtypes.from_numpy(x.dtype)
    source = SCAN.format(type=TYPES[dtype], combiner=language.combiner(op, dtype))
    _launch(xp, source, math.prod(rows.shape[:-1]) * WARP, rows, np.int64(rows.shape[-1]))
    return rows.swapaxes(dim, -1)


def attend(
    xp: Any, code: Attention, operands: Sequence[Array], results: Sequence[Array], attrs: Attrs
) -> None:
    code.launch(_attention(xp, code, xp.cuda.Device().compute_capability), operands, results, attrs)


def _packed(xp: Any, array: Array, shape: tuple[int, ...]) -> Array:
    """A kernel is given only an address, so its operands must be contiguous."""
    return xp.ascontiguousarray(xp.broadcast_to(array, shape))


def _launch(xp: Any, source: str, threads: int, *arguments: Any) -> None:
    if threads:
        kernel = _compiled(xp, source, xp.cuda.Device().compute_capability)
        kernel((-(-threads // THREADS),), (THREADS,), (np.int64(threads), *arguments))


@functools.cache
def _attention(xp: Any, code: Attention, capability: str) -> Any:
    return _compiled(xp, code.function, capability, code.name)


@functools.cache
def _compiled(xp: Any, source: str, capability: str, name: str = "run") -> Any:
    binary = nvrtc.compile(language.prelude() + source, f"sm_{capability}")
    return nvrtc.load(binary.cubin).get_function(name)
