"""What users can do with a storage. The class itself is the runtime's, and gets these methods."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator, Sequence
from typing import Any, Self, SupportsIndex, cast, overload

from stridewise.eager.capturing.reasons import needs_memory
from stridewise.eager.core import devices, dtypes
from stridewise.eager.core.storage import Storage
from stridewise.eager.hints import DeviceLike, DType
from stridewise.eager.ops.creation.interchange import frombuffer, tensor
from stridewise.eager.runtime import mappings, moving, sharing
from stridewise.eager.runtime.sharing import elements_of

MOST_SHOWN = 1000


class _AnyStorage(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Storage)


class UntypedStorage(Storage, metaclass=_AnyStorage):
    """The bytes that a tensor and its views share: so many uninitialised ones, or the given."""

    __slots__ = ()

    def __new__(cls, size: int | Sequence[int] = 0, *, device: DeviceLike = None) -> Any:
        place = devices.resolve(device, devices.CPU)
        if isinstance(size, SupportsIndex) and not hasattr(size, "__len__"):
            return moving.new_storage(operator.index(size), place)
        return tensor(list(cast(Any, size)), dtype=dtypes.uint8, device=place)._storage

    def __init__(self, size: int | Sequence[int] = 0, *, device: DeviceLike = None) -> None:
        """It never runs: `__new__` returns an instance of the runtime's class."""

    @staticmethod
    def from_file(
        filename: str | os.PathLike[str], shared: bool = False, nbytes: int = 0
    ) -> UntypedStorage:
        """Map a file's first bytes. Writes reach the file only if `shared`, which may extend it."""
        return _public(mappings.of_file(filename, shared, nbytes))

    @staticmethod
    def from_buffer(
        buffer: Any, byte_order: str = "native", count: int = -1, offset: int = 0, *, dtype: DType
    ) -> UntypedStorage:
        """A copy of `count` elements of a buffer, whose `byte_order` is little, big or native."""
        if byte_order not in ("native", "little", "big"):
            raise ValueError(f"invalid byte_order {byte_order!r}: expected big, little or native")
        nbytes = count * dtype.itemsize if count >= 0 else -1
        data = frombuffer(buffer, dtype=dtypes.uint8, count=nbytes, offset=offset)
        if len(data) % dtype.itemsize:
            raise ValueError(f"{len(data)} bytes are not a whole number of {dtype.name} elements")
        copy = _public(data.clone()._storage)
        if byte_order == "big":
            copy.byteswap(dtype)
        return copy

    @property
    def _cdata(self) -> int:
        """Libraries tell storages apart by it."""
        return id(self)

    @property
    def filename(self) -> str | None:
        """The file that writes go to, if any."""
        mapping = mappings.mapping_of(self)
        return None if mapping is None else mapping.filename

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def get_device(self) -> int | None:
        return self.device.index

    def element_size(self) -> int:
        return 1

    def untyped(self) -> Self:
        return self

    def new(self) -> UntypedStorage:
        return UntypedStorage(device=self.device)

    def tolist(self) -> list[int]:
        return list(elements_of(self).tolist())

    def __iter__(self) -> Iterator[int]:
        return iter(self.tolist())

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> UntypedStorage: ...
    def __getitem__(self, index: int | slice) -> int | UntypedStorage:
        """A byte, or a storage that shares a range of them."""
        if not isinstance(index, slice):
            return int(elements_of(self)[operator.index(index)])
        start, stop, step = index.indices(self.nbytes())
        if step != 1:
            raise RuntimeError(f"a storage can only be sliced with a step of 1, not {step}")
        return _public(_part(self, start, max(start, stop)))

    def __setitem__(self, index: int | slice, value: int) -> None:
        elements_of(self)[index] = operator.index(value)

    def fill_(self, value: int) -> Self:
        elements_of(self).fill_(operator.index(value))
        return self

    def copy_(self, src: Storage, non_blocking: bool = False) -> Self:
        """Overwrite with the bytes of a storage of the same size, on any device."""
        if not isinstance(src, Storage):
            raise TypeError(f"copy_() needs an UntypedStorage, not {type(src).__name__}")
        if src.nbytes() != self.nbytes():
            raise RuntimeError(f"size does not match: {self.nbytes()} and {src.nbytes()} bytes")
        elements_of(self).copy_(elements_of(src))
        return self

    def byteswap(self, dtype: DType) -> None:
        """Reverse the bytes of each element, or of each part of a complex one."""
        elements = elements_of(self).view(-1, dtype.to_real().itemsize)
        elements.copy_(elements.flip(1))

    def clone(self) -> UntypedStorage:
        return _public(elements_of(self).clone()._storage)

    def __copy__(self) -> UntypedStorage:
        return self.clone()

    def to(self, *, device: DeviceLike, non_blocking: bool = False) -> UntypedStorage:
        """A copy on the device, or the storage itself if it is there."""
        return _public(elements_of(self).to(device)._storage)

    def cpu(self) -> UntypedStorage:
        return self.to(device=devices.CPU)

    def cuda(self, device: DeviceLike = None, non_blocking: bool = False) -> UntypedStorage:
        return _public(elements_of(self).cuda(device)._storage)

    def resizable(self) -> bool:
        """Whether the memory is its own: neither mapped, nor shared with another library."""
        return self.sharing is None or not (mappings.mapping_of(self) or self.sharing.is_live())

    def resize_(self, size: int) -> Self:
        """Change the number of bytes, and keep the first. Tensors that no longer fit then raise."""
        if size != self.nbytes():
            if not self.resizable():
                raise RuntimeError("Trying to resize storage that is not resizable")
            home = moving.new_storage(size, self.device)
            moving.move(elements_of(self), lambda _: home, "resize_() moves a storage's memory")
        return self

    def share_memory_(self) -> Self:
        """Move to memory that other processes can share."""
        moving.share(elements_of(self))
        return self

    def is_shared(self) -> bool:
        return mappings.is_shared(self)

    def __repr__(self) -> str:
        summary = f"[stridewise.storage.UntypedStorage(device={self.device}) of size {len(self)}]"
        is_shown = self.device is not devices.META and len(self) <= MOST_SHOWN
        return "".join(f" {each}\n" for each in (self if is_shown else ["..."])) + summary


def _public(storage: Storage) -> UntypedStorage:
    return cast(UntypedStorage, storage)


def _part(storage: Storage, start: int, stop: int) -> Storage:
    if storage.device is devices.META:
        return moving.new_storage(stop - start, storage.device)
    if storage.device is not devices.CPU:
        raise NotImplementedError(f"cannot slice a storage on {storage.device}; slice a tensor")
    reason = needs_memory("slicing a storage")
    if not isinstance(storage.sharing, mappings.Region):
        return sharing.borrow(sharing.lend(elements_of(storage)[start:stop], reason))._storage
    storage.settle(reason)
    storage.settle_readers(reason)
    return storage.sharing.part(start, stop)


for _name, _member in vars(UntypedStorage).items():
    if _name not in ("__new__", "__init__") and hasattr(_member, "__get__"):
        setattr(Storage, _name, _member)
