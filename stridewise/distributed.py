"""What scripts import before they know whether they will train on several processes.

There is no backend for that, so no process group can be made.
"""

from __future__ import annotations

import datetime

from stridewise.eager.devices import DeviceLike

__all__ = ["is_available", "is_initialized", "init_process_group", "destroy_process_group"]


def is_available() -> bool:
    """Whether `init_process_group` has a backend."""
    return False


def is_initialized() -> bool:
    """Whether there is a process group."""
    return False


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: datetime.timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    *,
    device_id: DeviceLike = None,
) -> None:
    raise NotImplementedError("training over several processes is not supported")


def destroy_process_group(group: object = None) -> None:
    raise ValueError("there is no process group to destroy")
