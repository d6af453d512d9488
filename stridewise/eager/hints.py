"""The names that operators' signatures may use. The generated stubs import all of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

from stridewise.eager.core.devices import Device, DeviceLike
from stridewise.eager.core.dtypes import DType, Number
from stridewise.eager.core.layout import Layout, MemoryFormat
from stridewise.eager.core.spec import Size
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.runtime.generator import Generator

Operand = Tensor | Number
Dims = int | Sequence[int]

__all__ = [
    "Any", "Callable", "DType", "Device", "DeviceLike", "Dims", "Generator", "Iterable",
    "Iterator", "Layout", "Literal", "MemoryFormat", "Number", "Operand", "Sequence", "Size",
    "Tensor",
]  # fmt: skip
