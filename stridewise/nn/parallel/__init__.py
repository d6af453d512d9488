"""Wrappers that spread a model's work."""

from typing import TYPE_CHECKING, Any

from stridewise.nn.parallel.data_parallel import DataParallel

__all__ = ["DataParallel", "DistributedDataParallel"]

if TYPE_CHECKING:
    from stridewise.nn.parallel.distributed import DistributedDataParallel
else:

    def __getattr__(name: str) -> Any:
        """Most programs are one process, and need not load `stridewise.distributed`."""
        if name != "DistributedDataParallel":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from stridewise.nn.parallel.distributed import DistributedDataParallel

        return globals().setdefault(name, DistributedDataParallel)
