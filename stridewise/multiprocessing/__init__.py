"""The standard library's `multiprocessing`, in which tensors that are sent share their memory."""

from multiprocessing import *

from stridewise.multiprocessing._launching import (
    ProcessContext as ProcessContext,
    ProcessExitedException as ProcessExitedException,
    ProcessRaisedException as ProcessRaisedException,
    spawn,
    start_processes,
)
from stridewise.multiprocessing._sharing import (
    get_all_sharing_strategies,
    get_sharing_strategy,
    set_sharing_strategy,
)

__all__ = [
    "Array", "AuthenticationError", "Barrier", "BoundedSemaphore", "BufferTooShort", "Condition",
    "Event", "JoinableQueue", "Lock", "Manager", "Pipe", "Pool", "Process", "ProcessContext",
    "ProcessError", "ProcessExitedException", "ProcessRaisedException", "Queue", "RLock",
    "RawArray", "RawValue", "Semaphore", "SimpleQueue", "TimeoutError", "Value", "active_children",
    "cpu_count", "current_process", "freeze_support", "get_all_sharing_strategies",
    "get_all_start_methods", "get_context", "get_logger", "get_sharing_strategy",
    "get_start_method", "log_to_stderr", "parent_process", "set_executable",
    "set_forkserver_preload", "set_sharing_strategy", "set_start_method", "spawn",
    "start_processes",
]  # fmt: skip
__dir__ = __all__.copy  # An import by name does not pass through `_namespace`.
