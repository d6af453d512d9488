"""The codes and scales that stand for a layer's weight."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from stridewise.eager.core import dtypes
from stridewise.eager.hints import DType, Tensor
from stridewise.eager.ops.algebra.packed import PANEL, WORD_BYTES, pack
from stridewise.eager.runtime.memory import Array
from stridewise.eager.runtime.sharing import borrow
from stridewise.nn.modules.module import Module
from stridewise.quantization._format import Format
from stridewise.quantization._functional import Operands
from stridewise.quantization._rounding import LARGEST_WEIGHT, balanced, column_importance, rounded

BLOCK_ELEMENTS = 1 << 18  # So many weights are rounded at a time, which takes little memory.


class QuantizedWeight(Module):
    """A quantized layer's codes and scales. Layers whose weights are tied share one.

    `bits`, `group_size` and `shape` describe it, and `dtype` is that of the layer's results.
    """

    words: Tensor
    scales: Tensor
    format: Tensor

    def __init__(self, words: Tensor, scales: Tensor, format: Format, dtype: DType) -> None:
        super().__init__()
        self._layout = format.bits, format.group, format.shape  # Plain data, for pickles.
        self.dtype = dtype
        self.register_buffer("words", words)
        self.register_buffer("scales", scales)
        # For checkpoints: padding lets different formats have words and scales of the same shapes.
        numbers = [format.bits, format.group, *format.shape]
        self.register_buffer("format", words.new_tensor(numbers, dtype=dtypes.int64))

    @property
    def bits(self) -> int:
        return self._layout[0]

    @property
    def group_size(self) -> int:
        return self._layout[1]

    @property
    def shape(self) -> tuple[int, ...]:
        """The weight's, with the outputs first."""
        return self._layout[2]

    def _operands(self) -> Operands:
        return self.words, self.scales, self.dtype, self._layout

    def extra_repr(self) -> str:
        return f"int{self.bits}, group_size={self.group_size}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The buffers follow a move, but no change of dtype or of memory format."""
        dtype = fn(self.words.new_empty(0, dtype=self.dtype)).dtype
        if not dtype.is_floating_point:
            raise TypeError(f"a quantized layer cannot compute in {dtype.name}")
        self.dtype = dtype
        return super()._apply(lambda buffer: _moved(buffer, fn), recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if problem := self._mismatch(state_dict, prefix):
            errors: list[str] = rest[-1]
            errors.append(f"{prefix[:-1]}: {problem}")
        else:
            super()._load_from_state_dict(state_dict, prefix, *rest)

    def _mismatch(self, state_dict: dict[str, Any], prefix: str) -> str | None:
        for name, own in self.named_buffers():
            given = state_dict.get(prefix + name)
            if isinstance(given, Tensor) and given.dtype is not own.dtype:
                return f"`{name}` must stay {own.dtype}, but the checkpoint has {given.dtype}"
        numbers = state_dict.get(f"{prefix}format")
        if not isinstance(numbers, Tensor) or numbers.is_meta or numbers.numel() < 2:
            return None
        bits, group, *shape = numbers.flatten().tolist()
        theirs, ours = Format(bits, group, tuple(shape)), Format(*self._layout)
        return None if theirs == ours else f"the checkpoint has {theirs}, and the model has {ours}"


def _moved(buffer: Tensor, fn: Callable[[Tensor], Tensor]) -> Tensor:
    """What `fn` makes of a buffer's bytes, unless it converts even those."""
    raw = buffer.reshape(-1).view(dtypes.uint8)
    probe = fn(raw.new_empty(0))
    if probe.dtype is not dtypes.uint8:
        return buffer.to(probe.device)
    moved = fn(raw)
    return buffer if moved is raw else moved.view(buffer.dtype).view(buffer.shape)


def quantize_weight(weight: Tensor, format: Format, name: str) -> QuantizedWeight:
    """`weight` has the format's shape. One on the meta device gives codes that are there too."""
    panels, depth = -(-len(weight) // PANEL), format.depth + format.padding
    steps = depth * format.bits // (8 * WORD_BYTES)
    words = weight.new_empty((panels, steps, PANEL, WORD_BYTES), dtype=dtypes.uint8)
    scales = weight.new_empty((panels, depth // format.group, PANEL), dtype=dtypes.bfloat16)
    if not weight.is_meta:
        count = max(BLOCK_ELEMENTS // (depth * PANEL), 1)
        blocks = weight.split(count * PANEL)
        importance = column_importance(_as_matrix(block, name) for block in blocks)
        importance = np.pad(importance, (0, format.padding))
        for block, its_words, its_scales in zip(blocks, words.split(count), scales.split(count)):
            matrix = np.pad(_as_matrix(block, name), [(0, 0), (0, format.padding)])
            codes, factors = rounded(matrix, importance, format.bits, format.group)
            if format.is_convolution:
                codes = balanced(matrix, codes, factors, format.bits)
            its_words[:], its_scales[:] = pack(borrow(codes), borrow(factors), format.bits)
    return QuantizedWeight(words, scales, format, weight.dtype)


def _as_matrix(rows: Tensor, name: str) -> Array:
    matrix = rows.movedim(1, -1).flatten(1).to("cpu", dtypes.float32, copy=True).numpy()
    if not abs(matrix).max() <= LARGEST_WEIGHT:
        raise ValueError(
            f"cannot quantize {name}: it has values that are not finite, or beyond {LARGEST_WEIGHT}"
        )
    return matrix
