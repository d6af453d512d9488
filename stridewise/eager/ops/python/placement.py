"""Where a tensor's elements are: its device and its storage."""

from __future__ import annotations

from stridewise.eager.capturing.trust import never_trusted
from stridewise.eager.core.declare import attribute, method, operator
from stridewise.eager.core.storage import Storage
from stridewise.eager.hints import Any, Device, DeviceLike, DType, Iterator, MemoryFormat, Tensor
from stridewise.eager.runtime import mappings, moving
from stridewise.eager.runtime.sharing import elements_of


class TypedStorage:
    """A whole storage, read as a flat sequence of one dtype."""

    def __init__(self, storage: Storage, dtype: DType) -> None:
        self._storage, self.dtype = storage, dtype

    @property
    def device(self) -> Device:
        return self._storage.device

    def untyped(self) -> Storage:
        return self._storage

    def nbytes(self) -> int:
        return self._storage.nbytes()

    def data_ptr(self) -> int:
        return self._storage.data_ptr()

    @property
    def _cdata(self) -> int:
        return id(self._storage)

    def is_shared(self) -> bool:
        return mappings.is_shared(self._storage)

    def share_memory_(self) -> TypedStorage:
        moving.share(self._elements())
        return self

    def element_size(self) -> int:
        return self.dtype.itemsize

    def size(self) -> int:
        return self.nbytes() // self.dtype.itemsize

    __len__ = size

    def tolist(self) -> Any:
        return self._elements().tolist()

    def __iter__(self) -> Iterator[Any]:
        yield from self.tolist()

    def __getitem__(self, index: int) -> Any:
        return self._elements().select(0, index).item()

    def __setitem__(self, index: int | slice, value: Any) -> None:
        self._elements()[index] = value

    def __repr__(self) -> str:
        values = ["..."] if self.device.type == "meta" else self.tolist()
        summary = f"[TypedStorage(dtype={self.dtype}, device={self.device}) of size {len(self)}]"
        return "".join(f" {value}\n" for value in values) + summary

    def _elements(self) -> Tensor:
        return elements_of(self._storage, self.dtype)


@method
@never_trusted
def storage(input: Tensor) -> TypedStorage:
    """The whole buffer that this tensor is a part of, as elements of its dtype."""
    return TypedStorage(input._storage, input.dtype)


@operator(method=False, out=False, verbatim=True)
def is_storage(obj: Any) -> bool:
    return isinstance(obj, (Storage, TypedStorage))


@method
@never_trusted
def share_memory_(input: Tensor) -> Tensor:
    """Move the storage to memory that other processes can share. Its views move with it."""
    moving.share(input)
    return input


@method
@never_trusted
def is_shared(input: Tensor) -> bool:
    """Whether other processes can share the memory."""
    return mappings.is_shared(input._storage)


@method
def cuda(
    input: Tensor,
    device: DeviceLike = None,
    non_blocking: bool = False,
    memory_format: MemoryFormat = MemoryFormat.preserve_format,
) -> Tensor:
    target = Device("cuda" if device is None else device)
    if target.type != "cuda":
        raise RuntimeError(f"cuda() needs a CUDA device, not '{target}'")
    return input.to(target, memory_format=memory_format)


@method
def get_device(input: Tensor) -> int:
    """The index of the tensor's device, or -1 if it has none."""
    return -1 if input.device.index is None else input.device.index


@method
def pin_memory(input: Tensor) -> Tensor:
    """Speed up copies to a GPU. It is a hint, and gives the tensor itself."""
    return input


@method
def is_pinned(input: Tensor) -> bool:
    return False


# Released pickles name it here, so it is not with the other accessors of sparse tensors.
@method
def values(input: Tensor) -> Tensor:
    """The stored values of a sparse tensor. They share its memory and its history."""
    raise RuntimeError("values expected sparse tensor layout but got Strided")


def _declare_flag(name: str, device_type: str | None) -> None:
    def flag(input: Tensor) -> bool:
        return input._spec.device.type == device_type

    flag.__name__ = name
    attribute(flag)


for _type in ("cuda", "mps", "xpu"):
    _declare_flag(f"is_{_type}", _type)
for _kind in ("sparse", "sparse_csr", "quantized", "nested"):
    _declare_flag(f"is_{_kind}", None)
