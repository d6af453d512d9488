"""Storages: the bytes under tensors, and files that are mapped as such."""

from stridewise.eager.ops.python.placement import TypedStorage as TypedStorage
from stridewise.storage.untyped import UntypedStorage as UntypedStorage

__all__ = ["TypedStorage", "UntypedStorage"]
