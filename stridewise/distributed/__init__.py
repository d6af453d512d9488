"""Communication among the processes that `mpiexec` starts, with PyTorch's names.

From the top: `_collectives`, `_messages` and `_objects` take the user's arguments; `_exchange`
makes them an operation that graphs can hold; `_protocols` say what is sent; `_channel` calls MPI;
and `_progress` waits for it.
"""

from stridewise.distributed import algorithms
from stridewise.distributed._collectives import (
    all_gather,
    all_gather_into_tensor,
    all_reduce,
    all_to_all,
    all_to_all_single,
    barrier,
    broadcast,
    gather,
    monitored_barrier,
    reduce,
    reduce_scatter,
    reduce_scatter_tensor,
    scatter,
)
from stridewise.distributed._errors import DistBackendError, DistError
from stridewise.distributed._exchange import Work
from stridewise.distributed._groups import (
    Backend,
    GroupMember,
    ProcessGroup,
    destroy_process_group,
    get_backend,
    get_global_rank,
    get_group_rank,
    get_node_local_rank,
    get_process_group_ranks,
    get_rank,
    get_world_size,
    init_process_group,
    is_available,
    is_gloo_available,
    is_initialized,
    is_mpi_available,
    is_nccl_available,
    new_group,
)
from stridewise.distributed._messages import P2POp, batch_isend_irecv, irecv, isend, recv, send
from stridewise.distributed._objects import (
    all_gather_object,
    broadcast_object_list,
    gather_object,
    recv_object_list,
    scatter_object_list,
    send_object_list,
)
from stridewise.distributed._reductions import ReduceOp

__all__ = [
    "init_process_group", "destroy_process_group", "new_group", "is_initialized", "is_available",
    "is_mpi_available", "is_gloo_available", "is_nccl_available",
    "get_rank", "get_world_size", "get_backend", "get_node_local_rank", "get_process_group_ranks",
    "get_group_rank", "get_global_rank",
    "barrier", "monitored_barrier", "broadcast", "all_reduce", "reduce", "all_gather",
    "all_gather_into_tensor", "all_gather_single", "reduce_scatter", "reduce_scatter_tensor",
    "reduce_scatter_single", "gather", "scatter", "all_to_all", "all_to_all_single",
    "send", "recv", "isend", "irecv", "batch_isend_irecv", "P2POp",
    "broadcast_object_list", "all_gather_object", "gather_object", "scatter_object_list",
    "send_object_list", "recv_object_list",
    "Backend", "GroupMember", "group", "ProcessGroup", "ReduceOp", "Work",
    "DistError", "DistBackendError", "algorithms",
]  # fmt: skip
__dir__ = __all__.copy

group = GroupMember
all_gather_single, reduce_scatter_single = all_gather_into_tensor, reduce_scatter_tensor
