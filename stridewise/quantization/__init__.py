"""Models whose weights are 8-bit or 4-bit integers."""

from stridewise.quantization._layers import (
    QuantizedConv1d,
    QuantizedConv2d,
    QuantizedConv3d,
    QuantizedEmbedding,
    QuantizedLinear,
)
from stridewise.quantization._quantize import quantize_
from stridewise.quantization._weight import QuantizedWeight

__all__ = [
    "QuantizedConv1d", "QuantizedConv2d", "QuantizedConv3d", "QuantizedEmbedding",
    "QuantizedLinear", "QuantizedWeight", "quantize_",
]  # fmt: skip
__dir__ = __all__.copy  # An import by name does not pass through `_namespace`.
