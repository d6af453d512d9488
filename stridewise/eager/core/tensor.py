"""The tensor: a handle on a storage, with a shape and strides.

Only what needs a tensor's fields is here. Operators add themselves as methods (see `declare`).
"""

from __future__ import annotations

import builtins
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast, overload

from stridewise.eager.capturing.trust import trusted
from stridewise.eager.core._methods import TensorMethods
from stridewise.eager.core.devices import CPU, META, Device, DeviceLike
from stridewise.eager.core.dtypes import DType
from stridewise.eager.core.layout import Layout, MemoryFormat, wrap_dim
from stridewise.eager.core.spec import Size, Spec
from stridewise.eager.core.state import TRANSFORM
from stridewise.eager.core.storage import WEIGHT, Storage
from stridewise.eager.runtime.backends import backend_of
from stridewise.eager.runtime.memory import Array, on_host

if TYPE_CHECKING:
    from stridewise.eager.autograd.history import History
    from stridewise.eager.core.transforms import Lifted


class Tensor(TensorMethods):
    """A strided view of a storage: element `i` lies at `offset + sum(i * strides)`."""

    __slots__ = (
        "_storage", "_spec", "_offset", "_array", "_base", "_history", "_writes",
        "__dict__", "__weakref__",
    )  # fmt: skip

    _storage: Storage
    _spec: Spec
    _offset: builtins.int
    _array: Array  # This tensor as an array, once a kernel has needed it; otherwise None.
    _base: Tensor | None  # The tensor that this is a view of, itself never a view.
    _history: History | None  # Allocated when autograd first takes an interest.
    _writes: list[builtins.int] | None  # The version counter, allocated when first shared or used.

    __array_priority__ = 1000  # `array + tensor` is ours to answer.

    if TYPE_CHECKING:  # These need operators, so `legacy` and `subclasses` in `ops` supply them.
        __torch_function__: ClassVar[Any]
        _make_subclass: ClassVar[Any]

        def __new__(cls, *args: Any, device: DeviceLike = None) -> Self: ...

    @trusted
    def __hash__(self) -> builtins.int:
        return id(self)

    @property
    @trusted
    def shape(self) -> Size:
        return self._spec.size

    @property
    @trusted
    def ndim(self) -> builtins.int:
        return self._spec.ndim

    @property
    @trusted
    def dtype(self) -> DType:
        return self._spec.dtype

    @property
    @trusted
    def device(self) -> Device:
        return self._spec.device

    @property
    @trusted
    def layout(self) -> Layout:
        return Layout.strided

    @property
    @trusted
    def is_cpu(self) -> builtins.bool:
        return self._spec.device is CPU

    @property
    @trusted
    def is_meta(self) -> builtins.bool:
        return self._spec.device is META

    @property
    @trusted
    def itemsize(self) -> builtins.int:
        return self._spec.dtype.itemsize

    @property
    @trusted
    def nbytes(self) -> builtins.int:
        return self._spec.numel * self._spec.dtype.itemsize

    @property
    def _version(self) -> builtins.int:
        return self._writes[0] if self._writes else 0

    @overload
    def size(self, dim: None = None) -> Size: ...
    @overload
    def size(self, dim: builtins.int) -> builtins.int: ...
    @trusted
    def size(self, dim: builtins.int | None = None) -> Size | builtins.int:
        return self._spec.size if dim is None else self._spec.shape[self._existing_dim(dim)]

    @overload
    def stride(self, dim: None = None) -> tuple[builtins.int, ...]: ...
    @overload
    def stride(self, dim: builtins.int) -> builtins.int: ...
    @trusted
    def stride(self, dim: builtins.int | None = None) -> tuple[builtins.int, ...] | builtins.int:
        return self._spec.strides if dim is None else self._spec.strides[self._existing_dim(dim)]

    @trusted
    def dim(self) -> builtins.int:
        return self._spec.ndim

    ndimension = dim

    @trusted
    def nelement(self) -> builtins.int:
        return self._spec.numel

    @trusted
    def element_size(self) -> builtins.int:
        return self._spec.dtype.itemsize

    def storage_offset(self) -> builtins.int:
        return self._offset

    def untyped_storage(self) -> Storage:
        return self._storage

    def data_ptr(self) -> builtins.int:
        start = self._storage.data_ptr()
        return start + self._offset * self.element_size() if start and self._spec.numel else 0

    @trusted
    def is_contiguous(
        self, memory_format: MemoryFormat = MemoryFormat.contiguous_format
    ) -> builtins.bool:
        return self._spec.has_format(memory_format)

    @trusted
    def __len__(self) -> builtins.int:
        if not self._spec.ndim:
            raise TypeError("len() of a 0-d tensor")
        return self._spec.shape[0]

    def _existing_dim(self, dim: builtins.int) -> builtins.int:
        if not self._spec.ndim:
            raise IndexError(f"Dimension specified as {dim} but tensor has no dimensions")
        return wrap_dim(dim, self._spec.ndim)

    def _write_counter(self) -> list[builtins.int]:
        if self._writes is None:
            self._writes = [0]
        return self._writes

    def _raw_array(self) -> Array:
        """This tensor as an array. Deferred writes are not in it: most callers want `_read`."""
        if self._array is None:
            if self._storage.memory is None:
                if self._storage.keys & TRANSFORM:
                    return cast("Lifted", self._storage).array_of(self)
                if not (self._spec.numel or self.is_meta):  # An empty view waits for no values.
                    return backend_of(self._spec.device).allocate(self._spec)
                raise RuntimeError(
                    "a meta tensor has no data"
                    if self.is_meta
                    else "this tensor has no data: the compiled graph that produces it failed"
                )
            backend = backend_of(self._spec.device)
            self._array = backend.view(self._storage.bytes(), self._spec, self._offset)
        return self._array

    def _read(self, reason: str) -> Array:
        """The current values, in NumPy. Under `compile`, a graph break, reported with `reason`."""
        self._storage.settle(reason)
        return on_host(self._raw_array())

    def _alias(self, spec: Spec, offset: builtins.int) -> Tensor:
        """Another handle on the storage and its version counter, with no history."""
        alias = wrap(self._storage, spec, offset)
        alias._writes = self._writes or self._write_counter()
        return alias

    def _point_at(self, other: Tensor) -> Self:
        """Take another tensor's storage and metadata."""
        if self._storage.role is WEIGHT:
            other._storage.mark_as_weight()
        self._storage, self._spec = other._storage, other._spec
        self._offset, self._array = other._offset, other._array
        return self


_blank = object.__new__


def wrap(
    storage: Storage, spec: Spec, offset: int = 0, array: Array = None, cls: type[Tensor] = Tensor
) -> Tensor:
    """Build a tensor from its parts. `Tensor(...)` is taken by PyTorch's legacy constructor."""
    tensor = _blank(cls)
    tensor._storage = storage
    tensor._spec = spec
    tensor._offset = offset
    tensor._array = array
    tensor._base = tensor._history = tensor._writes = None
    return tensor


def own(array: Array, spec: Spec) -> Tensor:
    """A tensor on a new storage. The array has the spec's layout, or is None for no data."""
    return wrap(Storage(array, spec.span * spec.dtype.itemsize, spec.device), spec, 0, array)
