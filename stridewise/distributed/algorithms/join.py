"""Training when the ranks have different numbers of batches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from stridewise.distributed._exchange import exchange
from stridewise.distributed._groups import ProcessGroup
from stridewise.distributed._protocols import RollCall
from stridewise.eager import functions
from stridewise.eager.core import dtypes

__all__ = ["Join"]

BUFFERS, GRADIENTS = TASKS = range(2)  # What a model communicates.
NO_TASK = -1


class Joinable(Protocol):
    """A `DistributedDataParallel`."""

    process_group: ProcessGroup
    _replica: Any


class Join:
    """A context in which a rank that runs out of data goes on answering the others' collectives.

    It gives them no gradient. When all have finished, each gets the model of one that was last.
    """

    def __init__(
        self,
        joinables: Sequence[Joinable],
        enable: bool = True,
        throw_on_early_termination: bool = False,
        divide_by_initial_world_size: bool = True,
    ) -> None:
        if not joinables:
            raise ValueError("Join needs at least one model")
        self._group = joinables[0].process_group
        if any(model.process_group is not self._group for model in joinables):
            raise ValueError("the models of one Join must have the same process group")
        self._replicas = [model._replica for model in joinables] if enable else []
        self._must_be_complete = throw_on_early_termination
        self._weight_when_idle = int(divide_by_initial_world_size)

    def __enter__(self) -> None:
        for place, replica in enumerate(self._replicas):
            replica.roll_call = (place * len(TASKS), self._must_be_complete)

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        for replica in self._replicas:
            replica.roll_call = None
        if kind is not None or not self._replicas:
            return
        was_last = True
        while (task := self._task_of_others()) != NO_TASK:
            replica, was_last = self._replicas[task // len(TASKS)], False
            if task % len(TASKS) == BUFFERS:
                replica.copy_buffers(volunteers=False)
            else:
                replica.average_nothing(self._weight_when_idle)
        for replica in self._replicas:
            replica.copy_state(volunteers=was_last)

    def _task_of_others(self) -> int:
        task = functions.empty(1, dtype=dtypes.int64, device="cpu")
        exchange(self._group, RollCall, "join()", [], [task], NO_TASK, self._must_be_complete)
        return int(task)
