"""Sending a tensor from one rank to another."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from stridewise.distributed._exchange import Work, exchange
from stridewise.distributed._groups import Group, ProcessGroup, get_global_rank, peer, taking_part
from stridewise.distributed._protocols import Receive, Send
from stridewise.eager.core.tensor import Tensor

__all__ = ["P2POp", "batch_isend_irecv", "irecv", "isend", "recv", "send"]


def send(
    tensor: Tensor,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> None:
    """Send a tensor. This may wait until the other rank receives it."""
    if group := taking_part(group, "send"):
        exchange(group, Send, "send", [tensor], [], other_rank(group, "dst", dst, group_dst), tag)


def isend(
    tensor: Tensor,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> Work | None:
    """Start to send a tensor."""
    if not (group := taking_part(group, "isend")):
        return None
    destination = other_rank(group, "dst", dst, group_dst)
    return exchange(group, Send, "send", [tensor], [], destination, tag, async_op=True)


def recv(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
) -> int:
    """Receive into a tensor, from the given rank or from any. Returns the sender's rank."""
    if not (group := taking_part(group, "recv")):
        return -1
    source = source_rank(group, src, group_src)
    work = exchange(group, Receive, "recv", [], [tensor], source, tag, async_op=source is None)
    return work.source_rank() if work else get_global_rank(group, source or 0)


def irecv(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
) -> Work | None:
    """Start to receive into a tensor."""
    if not (group := taking_part(group, "irecv")):
        return None
    source = source_rank(group, src, group_src)
    return exchange(group, Receive, "recv", [], [tensor], source, tag, async_op=True)


@dataclasses.dataclass
class P2POp:
    """A call of `isend` or `irecv`, for `batch_isend_irecv`."""

    op: Callable[..., Work | None]
    tensor: Tensor
    peer: int | None = None
    group: Group = None
    tag: int = 0
    group_peer: int | None = None

    def __post_init__(self) -> None:
        if self.op not in (isend, irecv):
            raise ValueError("the op of a P2POp must be isend or irecv")


def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> list[Work]:
    """Start several messages."""
    started = [x.op(x.tensor, x.peer, x.group, x.tag, x.group_peer) for x in p2p_op_list]
    return [work for work in started if work is not None]


def other_rank(group: ProcessGroup, name: str, in_world: int | None, in_group: int | None) -> int:
    rank = peer(group, name, in_world, in_group)
    if rank == group.rank():
        raise ValueError(f"{name} must be another rank than this one")
    return rank


def source_rank(group: ProcessGroup, in_world: int | None, in_group: int | None) -> int | None:
    """None stands for any."""
    if in_world is not None or in_group is not None:
        return other_rank(group, "src", in_world, in_group)
    if group.size() == 1:
        raise ValueError("there is no other rank to receive from")
    return None
