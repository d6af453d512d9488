"""Communication among the processes that `mpiexec` starts, with PyTorch's names.

From the top: `_collectives`, `_messages` and `_objects` take the user's arguments; `_exchange`
makes them an operation that graphs can hold; `_protocols` and `_gradients` say what is sent;
`_channel` calls MPI, or `_nccl`; and `_progress` waits for them.
"""

import typing

from stridewise._namespace import offered as _offered
from stridewise.distributed import algorithms as algorithms
from stridewise.distributed._collectives import *
from stridewise.distributed._errors import (
    DistBackendError as DistBackendError,
    DistError as DistError,
)
from stridewise.distributed._exchange import Work as Work
from stridewise.distributed._groups import *
from stridewise.distributed._messages import *
from stridewise.distributed._objects import *
from stridewise.distributed._reductions import ReduceOp as ReduceOp

group = GroupMember
all_gather_single, reduce_scatter_single = all_gather_into_tensor, reduce_scatter_tensor

if not typing.TYPE_CHECKING:
    __all__ = _offered(globals(), "algorithms")
    __dir__ = __all__.copy
