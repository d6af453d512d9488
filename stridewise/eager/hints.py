"""The names that operators' signatures may use. The generated stubs import all of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

from stridewise.eager.devices import Device, DeviceLike
from stridewise.eager.dtypes import DType, Number
from stridewise.eager.generator import Generator
from stridewise.eager.layout import Layout, MemoryFormat
from stridewise.eager.spec import Size
from stridewise.eager.tensor import Tensor

Operand = Tensor | Number
Dims = int | Sequence[int]

__all__ = [
    "Any", "Callable", "DType", "Device", "DeviceLike", "Dims", "Generator", "Iterable",
    "Iterator", "Layout", "Literal", "MemoryFormat", "Number", "Operand", "Sequence", "Size",
    "Tensor",
]  # fmt: skip
