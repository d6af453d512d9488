"""Communicating any objects that can be pickled. The ranks of a job trust each other."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.distributed._channel import Channel
from stridewise.distributed._exchange import finish_deferred, open_channel
from stridewise.distributed._groups import Group, ProcessGroup, root_rank, taking_part
from stridewise.distributed._messages import other_rank, source_rank
from stridewise.distributed._progress import ENGINE
from stridewise.eager.core.devices import DeviceLike

__all__ = [
    "all_gather_object", "broadcast_object_list", "gather_object", "recv_object_list",
    "scatter_object_list", "send_object_list",
]  # fmt: skip


def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: DeviceLike = None,
    group_src: int | None = None,
) -> None:
    """Replace the items of every other rank's list with those of one rank's."""
    if group := taking_part(group, "broadcast_object_list"):
        root = root_rank(group, "src", src, group_src)
        data = pickle.dumps(object_list) if group.rank() == root else None
        comm = _meet(group, f"broadcast_object_list({len(object_list)} objects, src={root})")
        data = comm.bcast(data, root) if comm else data
        if group.rank() != root and data is not None:
            object_list[:] = pickle.loads(data)


def all_gather_object(object_list: list[Any], obj: Any, group: Group = None) -> None:
    """Put each rank's object at its place in every rank's list."""
    if group := taking_part(group, "all_gather_object"):
        _require_places(object_list, "object_list", group)
        data = pickle.dumps(obj)
        comm = _meet(group, "all_gather_object()")
        object_list[:] = map(pickle.loads, comm.allgather(data) if comm else [data])


def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
) -> None:
    """Put each rank's object at its place in one rank's list."""
    if group := taking_part(group, "gather_object"):
        root, data = root_rank(group, "dst", dst, group_dst), pickle.dumps(obj)
        if group.rank() == root:
            _require_places(object_gather_list, "object_gather_list", group)
        comm = _meet(group, f"gather_object(dst={root})")
        parts = comm.gather(data, root) if comm else [data]
        if parts and object_gather_list:
            object_gather_list[:] = map(pickle.loads, parts)


def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: Sequence[Any] | None = None,
    src: int | None = None,
    group: Group = None,
    group_src: int | None = None,
) -> None:
    """Give each rank, as its first item, the object at its place in one rank's list."""
    if group := taking_part(group, "scatter_object_list"):
        if not scatter_object_output_list:
            raise ValueError("scatter_object_output_list needs a place for the object")
        root, parts = root_rank(group, "src", src, group_src), []
        if group.rank() == root:
            _require_places(scatter_object_input_list, "scatter_object_input_list", group)
            parts = list(map(pickle.dumps, scatter_object_input_list or ()))
        comm = _meet(group, f"scatter_object_list(src={root})")
        data = comm.scatter(parts or None, root) if comm else parts[0]
        scatter_object_output_list[0] = pickle.loads(data)


def send_object_list(
    object_list: list[Any],
    dst: int | None = None,
    group: Group = None,
    device: DeviceLike = None,
    group_dst: int | None = None,
) -> None:
    """Send a list's items to another rank."""
    if group := taking_part(group, "send_object_list"):
        destination = other_rank(group, "dst", dst, group_dst)
        data, channel = np.frombuffer(pickle.dumps(object_list), np.uint8), _channel(group)
        steps = channel.send(f"{len(object_list)} objects", data, destination, 0)
        ENGINE.finish(channel.start_message(f"send_object_list(dst={destination})", steps))


def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: DeviceLike = None,
    group_src: int | None = None,
) -> int:
    """Replace a list's items with those that another rank sends. Returns the sender's rank."""
    if not (group := taking_part(group, "recv_object_list")):
        return -1
    source, channel = source_rank(group, src, group_src), _channel(group)
    steps = channel.receive(f"{len(object_list)} objects", source, 0)
    data, sender = ENGINE.finish(channel.start_message(f"recv_object_list(src={source})", steps))
    object_list[:] = pickle.loads(data)
    return int(sender)


def _channel(group: ProcessGroup) -> Channel:
    finish_deferred("objects are communicated at once")
    return open_channel(group._channel_number)


def _meet(group: ProcessGroup, label: str) -> Any:
    """The communicator, once every rank is about to use it; None for a group of one."""
    channel = _channel(group)
    channel.meet(label)
    if channel.comm is None:
        return None
    from mpi4py.util import pkl5

    return pkl5.Intracomm(channel.comm)  # Unlike the plain one, it takes objects of any size.


def _require_places(objects: Sequence[Any] | None, name: str, group: ProcessGroup) -> None:
    if objects is None or len(objects) != group.size():
        raise ValueError(f"{name} must be a list of {group.size()} items, one for each rank")
