"""What scripts ask before they train on several processes, which is not supported."""

from __future__ import annotations

from typing import Any, NoReturn

__all__ = ["is_available", "is_initialized", "init_process_group", "destroy_process_group"]


def is_available() -> bool:
    return False


def is_initialized() -> bool:
    return False


def init_process_group(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError("training over several processes is not supported")


def destroy_process_group(group: object = None) -> NoReturn:
    raise ValueError("there is no process group to destroy")
