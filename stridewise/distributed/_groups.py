"""Process groups: making them, and asking who is in them."""

from __future__ import annotations

import datetime
import importlib.util
import os
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

from stridewise.distributed import _nccl
from stridewise.distributed._channel import CHANNELS, Channel
from stridewise.distributed._exchange import GPU_ORDERS, ORDER, finish_deferred
from stridewise.distributed._job import Job
from stridewise.eager.core.devices import DeviceLike
from stridewise.eager.cuda import runtime

__all__ = [
    "Backend", "GroupMember", "ProcessGroup", "destroy_process_group", "get_backend",
    "get_global_rank", "get_group_rank", "get_node_local_rank", "get_process_group_ranks",
    "get_rank", "get_world_size", "init_process_group", "is_available", "is_gloo_available",
    "is_initialized", "is_mpi_available", "is_nccl_available", "new_group",
]  # fmt: skip

Timeout = datetime.timedelta | None

DEFAULT_TIMEOUT = 1800.0  # Seconds.


class Backend(str):
    """PyTorch's names for its transports. Here, all mean MPI, but "nccl" for tensors on a GPU."""

    GLOO, NCCL, UCC, XCCL, MPI = "gloo", "nccl", "ucc", "xccl", "mpi"

    def __new__(cls, name: str) -> Any:
        for part in name.lower().split(","):  # As in "cpu:gloo,cuda:nccl".
            if part.rpartition(":")[2] not in (cls.GLOO, cls.NCCL, cls.UCC, cls.XCCL, cls.MPI):
                raise ValueError(f"there is no backend called {name!r}; use 'mpi'")
        return name.lower()


class ProcessGroup:
    """Some ranks that communicate. `init_process_group` and `new_group` make them."""

    def __init__(self, channel: Channel, backend: str) -> None:
        # All that an exchange uses is here, where the guards of a compiled function can see it.
        self._channel_number, self._order = channel.number, ORDER
        self._members, self._own_rank, self._backend = channel.members, channel.rank, backend
        self._uses_nccl, self._gpu_orders = _can_use_nccl(backend), GPU_ORDERS

    def rank(self) -> int:
        return self._own_rank

    def size(self) -> int:
        return len(self._members)

    def __deepcopy__(self, memo: object) -> ProcessGroup:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self is not GroupMember.WORLD:
            raise RuntimeError("only the default process group can be pickled")
        return resolved, (None,)

    def __repr__(self) -> str:
        return f"<process group of ranks {list(self._members)}>"


def _can_use_nccl(backend: str) -> bool:
    if Backend.NCCL not in backend or runtime.why_unavailable():
        return False
    if not _nccl.is_available():
        advice = "pip install nvidia-nccl-cu13"
        warnings.warn(f"NCCL is missing, so tensors go through the host; {advice}", stacklevel=4)
    return _nccl.is_available()


class GroupMember:
    """`WORLD` is the default group. `new_group` gives the other value to those it leaves out."""

    WORLD: ClassVar[ProcessGroup | None] = None
    NON_GROUP_MEMBER: ClassVar[Any] = -100


Group = ProcessGroup | None


def is_available() -> bool:
    """True: even without MPI, there can be a world of one."""
    return True


def is_mpi_available() -> bool:
    """Whether mpi4py is installed."""
    return importlib.util.find_spec("mpi4py") is not None


def is_gloo_available() -> bool:
    """False, though `init_process_group` accepts the name."""
    return False


def is_nccl_available() -> bool:
    """Whether there is a GPU, and CuPy finds NCCL."""
    return _nccl.is_available()


def is_initialized() -> bool:
    """Whether there is a default process group."""
    return GroupMember.WORLD is not None


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: Timeout = None,
    world_size: int = -1,
    rank: int = -1,
    store: object = None,
    group_name: str = "",
    pg_options: object = None,
    device_id: DeviceLike = None,
) -> None:
    """Join the processes that `mpiexec` started. Without it, this process is the whole world.

    The launcher has introduced the ranks already, so `init_method` and `store` are not used.
    """
    if is_initialized():
        raise ValueError("trying to initialize the default process group twice")
    name, limit = Backend(backend or Backend.MPI), seconds(timeout, DEFAULT_TIMEOUT)
    job = Job.current = Job.current or Job(limit)
    own = job.channel
    if world_size not in (-1, own.size) or rank not in (-1, own.rank):
        raise ValueError(
            f"init_process_group was given rank={rank} and world_size={world_size}, but this is "
            f"rank {own.rank} of {own.size}; start the job with mpiexec -n, and leave them out"
        )
    own.timeout = limit
    own.meet("init_process_group()")
    GroupMember.WORLD = ProcessGroup(job.open_channel(list(range(own.size)), limit), name)


def new_group(
    ranks: Sequence[int] | None = None,
    timeout: Timeout = None,
    backend: str | None = None,
    pg_options: object = None,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
    device_id: DeviceLike = None,
) -> ProcessGroup:
    """A group of some ranks. All must call this, or with local synchronization, only those."""
    world = resolved(None)
    members = sorted(map(int, world._members if ranks is None else ranks))
    if not members or len(set(members) & set(world._members)) < len(members):
        raise ValueError(f"a group needs different ranks below {world.size()}, not {members}")
    name, channel = Backend(backend or world._backend), CHANNELS[world._channel_number]
    limit = seconds(timeout, channel.timeout)
    finish_deferred("new_group() waits for the other ranks")
    if not use_local_synchronization:
        channel.meet(f"new_group({members})")
    if world.rank() not in members:
        outsider: ProcessGroup = GroupMember.NON_GROUP_MEMBER
        return outsider
    return ProcessGroup(_job().open_channel(members, limit), name)


def destroy_process_group(group: Group = None) -> None:
    """Close a group. Closing the default group closes all, and another can then be made."""
    if is_outsider(group):
        return
    group = resolved(group)
    finish_deferred("destroy_process_group() comes after the group's collectives")
    is_world = group is GroupMember.WORLD
    for number, channel in list(CHANNELS.items()):
        if number == group._channel_number or (is_world and channel is not _job().channel):
            channel.close()
    if is_world:
        GroupMember.WORLD = None


def get_rank(group: Group = None) -> int:
    """This process's rank in a group, or -1 if it is not in it."""
    return -1 if is_outsider(group) else resolved(group).rank()


def get_world_size(group: Group = None) -> int:
    """How many ranks a group has, or -1 if this process is not in it."""
    return -1 if is_outsider(group) else resolved(group).size()


def get_backend(group: Group = None) -> str:
    """The name that the group was made with."""
    return resolved(group)._backend


def get_node_local_rank(fallback_rank: int | None = None) -> int:
    """This process's rank among those on its host."""
    if "LOCAL_RANK" in os.environ:
        return int(os.environ["LOCAL_RANK"])
    if not is_initialized() and fallback_rank is not None:
        return fallback_rank
    return _job().local_rank


def get_process_group_ranks(group: Group) -> list[int]:
    """The ranks that a group's members have in the world."""
    return list(resolved(group)._members)


def get_group_rank(group: ProcessGroup, global_rank: int) -> int:
    """From a rank in the world to a rank in a group."""
    members = resolved(group)._members
    if global_rank not in members:
        raise ValueError(f"rank {global_rank} is not in the group of ranks {list(members)}")
    return members.index(global_rank)


def get_global_rank(group: ProcessGroup, group_rank: int) -> int:
    """From a rank in a group to a rank in the world."""
    members = resolved(group)._members
    if not 0 <= group_rank < len(members):
        raise ValueError(f"a group of {len(members)} has no rank {group_rank}")
    return members[group_rank]


def resolved(group: Group) -> ProcessGroup:
    if GroupMember.WORLD is None:
        raise ValueError("there is no default process group; call init_process_group first")
    if group is not None and not isinstance(group, ProcessGroup):
        raise ValueError(f"expected a process group that this rank is in, but got {group!r}")
    return GroupMember.WORLD if group is None else group


def _job() -> Job:
    resolved(None)
    assert Job.current is not None
    return Job.current


def is_outsider(group: object) -> bool:
    return bool(group == GroupMember.NON_GROUP_MEMBER)


def taking_part(group: Group, call: str) -> ProcessGroup | None:
    """The group, unless this rank is not in it. Then, as in PyTorch, the call does nothing."""
    if is_outsider(group):
        _warn_outsider(call)
        return None
    return resolved(group)


def _warn_outsider(call: str) -> None:
    warnings.warn(f"{call} does nothing on a rank that is not in the given group", stacklevel=4)


def peer(group: ProcessGroup, name: str, in_world: int | None, in_group: int | None) -> int:
    """The rank in the group that a pair of arguments, such as `src` and `group_src`, means."""
    if in_world is not None and in_group is None:
        return get_group_rank(group, int(in_world))
    if in_group is not None and in_world is None:
        return get_group_rank(group, get_global_rank(group, int(in_group)))
    raise ValueError(f"give either {name} or group_{name}")


def root_rank(group: ProcessGroup, name: str, in_world: int | None, in_group: int | None) -> int:
    """The same, for the calls in which it is rank 0 of the world unless it is given."""
    return peer(group, name, 0 if in_world is None and in_group is None else in_world, in_group)


def seconds(timeout: Timeout, default: float) -> float:
    if timeout is not None and not isinstance(timeout, datetime.timedelta):
        raise TypeError(f"a timeout must be a datetime.timedelta, not {type(timeout).__name__}")
    return default if timeout is None else timeout.total_seconds()
