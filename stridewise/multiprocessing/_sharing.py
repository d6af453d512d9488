"""Once this is imported, a tensor that `multiprocessing` sends moves to shared memory first."""

from __future__ import annotations

from multiprocessing import resource_tracker
from multiprocessing.reduction import ForkingPickler
from typing import Any

from stridewise.eager.core.storage import Storage
from stridewise.eager.hints import Tensor
from stridewise.eager.runtime import moving, transfer
from stridewise.eager.runtime.sharing import elements_of
from stridewise.nn.parameter import Buffer, Parameter


def get_all_sharing_strategies() -> set[str]:
    return set(transfer.STRATEGIES)


def get_sharing_strategy() -> str:
    return transfer.strategy


def set_sharing_strategy(new_strategy: str) -> None:
    """Choose how this process hands memory over.

    With "file_descriptor", each shared storage keeps a file open, and its sender must live until it
    has been received. With "file_system", it is a file in /dev/shm, and neither is so.
    """
    if new_strategy not in transfer.STRATEGIES:
        known = " or ".join(map(repr, sorted(transfer.STRATEGIES)))
        raise ValueError(f"the sharing strategy must be {known}, not {new_strategy!r}")
    if new_strategy == "file_system":
        resource_tracker.ensure_running()  # A fork's own would clear up as soon as that fork ends.
    transfer.strategy = new_strategy


def _reduce_tensor(tensor: Tensor) -> Any:
    if tensor.requires_grad and not tensor.is_leaf:
        raise RuntimeError(
            "cannot send a non-leaf tensor that requires grad, since autograd does not cross "
            "processes; detach() it first"
        )
    if tensor.numel():
        moving.share(tensor)  # Much quicker than by its storage, which knows none of its tensors.
    return tensor.__reduce_ex__(2)


def _reduce_storage(storage: Storage) -> Any:
    if storage.nbytes():
        moving.share(elements_of(storage))
    return transfer.reduce_storage(storage)


ForkingPickler.register(Storage, _reduce_storage)
for _kind in (Tensor, Parameter, Buffer):
    ForkingPickler.register(_kind, _reduce_tensor)
