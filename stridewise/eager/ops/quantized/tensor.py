"""The quantized tensor. No kernel and no graph ever meets one: they see only its parts."""

from __future__ import annotations

import builtins
from typing import ClassVar

from stridewise.eager.core import dtypes
from stridewise.eager.core.wrappers import Operator, Wrapper
from stridewise.eager.hints import Any, DType, Tensor
from stridewise.eager.ops.quantized.grids import Grid, QScheme, packed

_DTYPES = {plain: quantized for quantized, plain in dtypes.QUANTIZED.items()}
_AS_OF_THE_LEVELS = (
    "shape", "ndim", "device", "is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu", "is_sparse",
    "is_sparse_csr", "is_nested", "itemsize", "nbytes", "size", "stride", "dim", "ndimension",
    "nelement", "numel", "element_size", "storage_offset", "data_ptr", "is_contiguous",
    "is_floating_point", "is_complex", "get_device", "is_shared", "is_pinned", "requires_grad",
    "is_leaf", "grad", "grad_fn", "_version",
)  # fmt: skip


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"{what} is not supported for quantized tensors; use .dequantize() or .int_repr() first"
    )


class QuantizedTensor(Wrapper):
    """Integers, its levels, on a grid. It is never on the tape."""

    __slots__ = ("_levels", "_grid")

    _handlers: ClassVar[dict[str, Operator]] = {}
    _levels: Tensor
    _grid: Grid

    def __new__(cls, levels: Tensor, grid: Grid) -> QuantizedTensor:
        tensor = object.__new__(cls)
        tensor._levels, tensor._grid = levels, grid
        return tensor

    def _unsupported(self, what: str) -> NotImplementedError:
        return unsupported(what)

    def __len__(self) -> builtins.int:
        return len(self._levels)

    @property
    def dtype(self) -> DType:
        return _DTYPES[self._levels.dtype]

    @property
    def is_quantized(self) -> builtins.bool:
        return True

    @property  # type: ignore[misc]
    def data(self) -> Tensor:
        return self.detach()

    def dequantize(self) -> Tensor:
        return self._grid.dequantize(packed(self._levels))

    def int_repr(self) -> Tensor:
        return packed(self._levels).clone()

    def qscheme(self) -> QScheme:
        return self._grid.scheme

    def q_scale(self) -> builtins.float:
        return builtins.float(self._per_tensor("q_scale").scale)

    def q_zero_point(self) -> builtins.int:
        return builtins.int(self._per_tensor("q_zero_point").zero_point)

    def q_per_channel_scales(self) -> Tensor:
        self.q_per_channel_axis()
        return self._grid.scale.clone()

    def q_per_channel_zero_points(self) -> Tensor:
        self.q_per_channel_axis()
        return self._grid.zero_point.clone()

    def q_per_channel_axis(self) -> builtins.int:
        if self._grid.axis is None:
            raise RuntimeError("this tensor is not quantized per channel; it has a q_scale()")
        return self._grid.axis

    def _per_tensor(self, asker: str) -> Grid:
        if self._grid.axis is not None:
            raise RuntimeError(f"{asker} needs a tensor quantized per tensor, not per channel")
        return self._grid


QuantizedTensor._asks("_levels", _AS_OF_THE_LEVELS)


def assemble(levels: Any, scale: Any, zero_point: Any, axis: Any) -> QuantizedTensor:
    """A quantized tensor from parts that were stored, and so may be anything."""
    if not all(type(each) is Tensor for each in (levels, scale, zero_point)):
        raise ValueError("a part of a quantized tensor is not a tensor")
    if not (axis is None or (type(axis) is int and 0 <= axis < levels.ndim)):
        raise ValueError(f"a quantized tensor of {levels.ndim} dimensions has the axis {axis!r}")
    if not scale.shape == zero_point.shape == (() if axis is None else (levels.shape[axis],)):
        raise ValueError("the scales or zero points of a quantized tensor do not fit its shape")
    kinds = scale.dtype, zero_point.dtype
    is_floating = axis is not None and kinds == (dtypes.float32, dtypes.float32)
    if levels.dtype not in _DTYPES or not (is_floating or kinds == (dtypes.float64, dtypes.int64)):
        raise ValueError("a part of a quantized tensor has the wrong dtype")
    grid = Grid(scale.detach(), zero_point.detach(), axis)
    return QuantizedTensor(levels, grid.on(levels.device))
