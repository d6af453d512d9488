"""Collectives on tensors, with PyTorch's arguments. Each returns a `Work` if `async_op` is set."""

from __future__ import annotations

from collections.abc import Sequence

from stridewise.distributed._channel import nothing
from stridewise.distributed._exchange import (
    Work,
    deliver_finished,
    exchange,
    finish_deferred,
    open_channel,
)
from stridewise.distributed._groups import (
    Group,
    ProcessGroup,
    Timeout,
    peer,
    root_rank,
    taking_part,
)
from stridewise.distributed._protocols import AllGather, AllToAll, Broadcast, Reduce, ReduceScatter
from stridewise.distributed._reductions import ReduceOp
from stridewise.eager.core.tensor import Tensor

__all__ = [
    "all_gather", "all_gather_into_tensor", "all_reduce", "all_to_all", "all_to_all_single",
    "barrier", "broadcast", "gather", "monitored_barrier", "reduce", "reduce_scatter",
    "reduce_scatter_tensor", "scatter",
]  # fmt: skip


def barrier(
    group: Group = None,
    async_op: bool = False,
    device_ids: Sequence[int] | None = None,
    timeout: Timeout = None,
) -> Work | None:
    """Wait until every rank has come here."""
    if not (group := taking_part(group, "barrier")):
        return None
    finish_deferred("barrier() waits for the other ranks")
    work = Work(open_channel(group._channel_number).start_collective("barrier()", nothing()))
    if async_op:
        return work
    work.wait(timeout)
    deliver_finished()
    return None


def monitored_barrier(
    group: Group = None, timeout: Timeout = None, wait_all_ranks: bool = False
) -> None:
    """The same as `barrier`, since every collective is monitored."""
    barrier(group, timeout=timeout)


def broadcast(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    """Copy one rank's tensor into every other's."""
    if not (group := taking_part(group, "broadcast")):
        return None
    root = peer(group, "src", src, group_src)
    inputs, outputs = ([tensor], []) if group.rank() == root else ([], [tensor])
    return exchange(group, Broadcast, "broadcast", inputs, outputs, root, async_op=async_op)


def all_reduce(
    tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> Work | None:
    """Combine the ranks' tensors, element by element, and leave the result in each."""
    if not (group := taking_part(group, "all_reduce")):
        return None
    return exchange(group, Reduce, "all_reduce", [tensor], [tensor], op, async_op=async_op)


def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: ReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """Combine the ranks' tensors, and leave the result in one rank's."""
    if not (group := taking_part(group, "reduce")):
        return None
    root = peer(group, "dst", dst, group_dst)
    outputs = [tensor] if group.rank() == root else []
    return exchange(group, Reduce, "reduce", [tensor], outputs, op, root, async_op=async_op)


def all_gather(
    tensor_list: Sequence[Tensor], tensor: Tensor, group: Group = None, async_op: bool = False
) -> Work | None:
    """Copy each rank's tensor into its place in every rank's list. Their sizes may differ."""
    if not (group := taking_part(group, "all_gather")):
        return None
    options = _sizes(tensor_list, "tensor_list", group), group.rank()
    return exchange(
        group, AllGather, "all_gather", [tensor], tensor_list, *options, async_op=async_op
    )


def all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: Group = None, async_op: bool = False
) -> Work | None:
    """Stack or concatenate the ranks' tensors, along the first dimension, on every rank."""
    if not (group := taking_part(group, "all_gather_into_tensor")):
        return None
    options = (_size(input_tensor),) * group.size(), group.rank()
    return exchange(
        group, AllGather, "all_gather", [input_tensor], [output_tensor], *options, async_op=async_op
    )


def reduce_scatter(
    output: Tensor,
    input_list: Sequence[Tensor],
    op: ReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """Combine the ranks' lists, place by place, and give each rank the result at its own."""
    if not (group := taking_part(group, "reduce_scatter")):
        return None
    options = op, _sizes(input_list, "input_list", group), group.rank()
    return exchange(
        group, ReduceScatter, "reduce_scatter", input_list, [output], *options, async_op=async_op
    )


def reduce_scatter_tensor(
    output: Tensor,
    input: Tensor,
    op: ReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """Combine the ranks' tensors, and share out the result along the first dimension."""
    if not (group := taking_part(group, "reduce_scatter_tensor")):
        return None
    options = op, (_size(output),) * group.size(), group.rank()
    return exchange(
        group, ReduceScatter, "reduce_scatter", [input], [output], *options, async_op=async_op
    )


def gather(
    tensor: Tensor,
    gather_list: Sequence[Tensor] | None = None,
    dst: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """Copy each rank's tensor into its place in one rank's list."""
    if not (group := taking_part(group, "gather")):
        return None
    root = root_rank(group, "dst", dst, group_dst)
    own, all_ranks = _rooted_sizes(tensor, gather_list, "gather_list", group, root)
    options = own, all_ranks, f", dst={root}"
    return exchange(
        group, AllToAll, "gather", [tensor], gather_list or [], *options, async_op=async_op
    )


def scatter(
    tensor: Tensor,
    scatter_list: Sequence[Tensor] | None = None,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    """Give each rank the tensor at its place in one rank's list."""
    if not (group := taking_part(group, "scatter")):
        return None
    root = root_rank(group, "src", src, group_src)
    own, all_ranks = _rooted_sizes(tensor, scatter_list, "scatter_list", group, root)
    options = all_ranks, own, f", src={root}"
    return exchange(
        group, AllToAll, "scatter", scatter_list or [], [tensor], *options, async_op=async_op
    )


def all_to_all(
    output_tensor_list: Sequence[Tensor],
    input_tensor_list: Sequence[Tensor],
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """Send each rank the input at its place, and put what each sends at its place."""
    if not (group := taking_part(group, "all_to_all")):
        return None
    inputs, outputs = input_tensor_list, output_tensor_list
    sizes = _sizes(inputs, "input_tensor_list", group), _sizes(outputs, "output_tensor_list", group)
    return exchange(group, AllToAll, "all_to_all", inputs, outputs, *sizes, async_op=async_op)


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """`all_to_all` on the parts of two tensors along the first dimension, equal unless given."""
    if not (group := taking_part(group, "all_to_all_single")):
        return None
    sizes = _split(input, input_split_sizes, group), _split(output, output_split_sizes, group)
    return exchange(group, AllToAll, "all_to_all", [input], [output], *sizes, async_op=async_op)


def _size(tensor: Tensor) -> int:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"only tensors can be communicated, not {type(tensor).__name__}")
    return tensor.numel()


def _sizes(tensors: Sequence[Tensor] | None, name: str, group: ProcessGroup) -> tuple[int, ...]:
    if not isinstance(tensors, (list, tuple)) or len(tensors) != group.size():
        raise ValueError(f"{name} must be a list of {group.size()} tensors, one for each rank")
    return tuple(map(_size, tensors))


def _rooted_sizes(
    tensor: Tensor, tensors: Sequence[Tensor] | None, name: str, group: ProcessGroup, root: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """By rank, how much of `tensor` and how much of the root's list is exchanged with it."""
    own = tuple([_size(tensor) if rank == root else 0 for rank in range(group.size())])
    if group.rank() == root:
        return own, _sizes(tensors, name, group)
    if tensors:
        raise ValueError(f"{name} must be given only on the root rank")
    return own, (0,) * group.size()


def _split(tensor: Tensor, rows: Sequence[int] | None, group: ProcessGroup) -> tuple[int, ...]:
    size, length = _size(tensor), len(tensor)
    rows = list(map(int, rows or [length // group.size()] * group.size()))
    if len(rows) != group.size() or sum(rows) != length or min(rows) < 0:
        raise ValueError(f"cannot divide {length} rows among {group.size()} ranks as {rows}")
    return tuple([count * size // max(length, 1) for count in rows])
