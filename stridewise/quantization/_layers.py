"""Quantized layers.

A layer keeps its identity, attributes and hooks, and gets a subclass of its class. In that of a
user's subclass, the quantized `forward` comes just before the standard one, so `super()` finds it.
"""

from __future__ import annotations

import functools
from typing import Any, ClassVar

from stridewise.eager.hints import Tensor
from stridewise.nn import functional as F
from stridewise.nn.functional.embeddings import with_limited_norms
from stridewise.nn.modules.conv import Conv1d, Conv2d, Conv3d, _Conv
from stridewise.nn.modules.linear import Linear
from stridewise.nn.modules.module import Module
from stridewise.nn.modules.sparse import Embedding
from stridewise.quantization import _functional
from stridewise.quantization._weight import QuantizedWeight

READ_ONLY = "a quantized layer's weight cannot be replaced; change it before quantize_()"


class Quantized(Module):
    """What all quantized layers share."""

    quantized_weight: QuantizedWeight
    _rounds_inputs: bool
    _is_transposed: ClassVar[bool] = False  # Whether `weight` has the outputs last.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(f"make a {type(self).__name__} by giving a float layer to quantize_()")

    def _dense_weight(self) -> Tensor:
        """The weight as floats, for code that reads it. They are computed only if they are used."""
        return _functional.dense(self.quantized_weight._operands(), self._is_transposed)

    weight: Any = property(_dense_weight)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise RuntimeError(READ_ONLY)
        super().__setattr__(name, value)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if f"{prefix}weight" in state_dict:  # Without `strict`, it would be dropped in silence.
            errors: list[str] = rest[-1]
            errors.append(f"{prefix}weight: {READ_ONLY}")
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        weight = self.quantized_weight
        settings = [super().extra_repr(), f"weights=int{weight.bits}"]
        settings += ["activations=int8"] if self._rounds_inputs else []
        return ", ".join([*filter(None, settings), f"group_size={weight.group_size}"])

    def _describe_children(self) -> list[str]:
        children = super()._describe_children()
        return [each for each in children if not each.startswith("(quantized_weight)")]


class QuantizedLinear(Quantized, Linear):
    """What `quantize_` makes of an `nn.Linear`."""

    def forward(self, input: Tensor) -> Tensor:
        operands = self.quantized_weight._operands()
        return _functional.linear(operands, input, self.bias, self._rounds_inputs)


class _QuantizedTransposedLinear(Quantized):
    """For transformers' `Conv1D`."""

    _is_transposed = True
    __repr__ = Module.__repr__

    def forward(self, x: Tensor) -> Tensor:
        operands = self.quantized_weight._operands()
        return _functional.linear(operands, x, self.bias, self._rounds_inputs)

    def extra_repr(self) -> str:
        outputs, inputs = self.quantized_weight.shape
        return f"nf={outputs}, nx={inputs}, {super().extra_repr()}"


class QuantizedEmbedding(Quantized, Embedding):
    """What `quantize_` makes of an `nn.Embedding`."""

    def forward(self, input: Tensor) -> Tensor:
        rows = _functional.embedding(self.quantized_weight._operands(), input)
        if self.max_norm is None:
            return rows
        return with_limited_norms(rows, self.max_norm, self.norm_type)


class _QuantizedConv(Quantized, _Conv):
    def forward(self, input: Tensor) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros" or isinstance(padding, str):
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            input, padding = F.pad(input, self._margins(), mode), 0
        operands, window = self.quantized_weight._operands(), (self.stride, padding, self.dilation)
        return _functional.convolution(
            operands, input, self.bias, window, self.groups, self._rounds_inputs
        )


class QuantizedConv1d(_QuantizedConv, Conv1d):
    """What `quantize_` makes of an `nn.Conv1d`."""


class QuantizedConv2d(_QuantizedConv, Conv2d):
    """What `quantize_` makes of an `nn.Conv2d`."""


class QuantizedConv3d(_QuantizedConv, Conv3d):
    """What `quantize_` makes of an `nn.Conv3d`."""


STANDARD: dict[type, type[Quantized]] = {
    Linear: QuantizedLinear,
    Embedding: QuantizedEmbedding,
    Conv1d: QuantizedConv1d,
    Conv2d: QuantizedConv2d,
    Conv3d: QuantizedConv3d,
}


@functools.lru_cache(maxsize=256)
def quantized_class(plain: type) -> type[Quantized] | None:
    """The class that layers of this one get, or None if they are of no known kind."""
    if plain in STANDARD:
        return STANDARD[plain]
    if plain.__name__ == "Conv1D" and plain.__module__.startswith("transformers."):
        return _derive(plain, (_QuantizedTransposedLinear, plain))
    inherited = next(filter(None, map(quantized_class, plain.__bases__)), None)
    return inherited and _derive(plain, (plain, inherited))


def _derive(plain: type, bases: tuple[type, ...]) -> type[Quantized]:
    def reduce(layer: Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (plain,), layer.__getstate__()

    members = {"__reduce_ex__": reduce, "__module__": __name__, "__doc__": plain.__doc__}
    return type(f"Quantized{plain.__name__}", bases, members)


def _blank(plain: type) -> Module:
    """Pickles name this function."""
    quantized = quantized_class(plain)
    assert quantized is not None
    return object.__new__(quantized)
