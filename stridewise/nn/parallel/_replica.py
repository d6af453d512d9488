"""One rank's copy of a model, and the collectives that keep it equal to the others'."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stridewise.distributed._exchange import exchange
from stridewise.distributed._gradients import AverageGradients, BeginAverage, FinishAverage
from stridewise.distributed._groups import ProcessGroup
from stridewise.distributed._objects import all_gather_object
from stridewise.distributed._protocols import Replicate, RollCall
from stridewise.distributed.algorithms.join import BUFFERS, GRADIENTS
from stridewise.eager import functions
from stridewise.eager.autograd.listeners import Listener
from stridewise.eager.core import dtypes
from stridewise.eager.core.tensor import Tensor
from stridewise.nn.modules.module import Module

AVERAGING = "the averaging of gradients"

Early = tuple[int, ...]  # The fields that `FinishAverage` adds, if a rank may have begun a bucket.


class Replica(Listener):
    def __init__(self, module: Module, group: ProcessGroup, bucket_bytes: int) -> None:
        self.ignored_names = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        named = [each for each in module.named_parameters() if each[0] not in self.ignored_names]
        super().__init__([parameter for _, parameter in named])
        self.parameter_names = [name for name, _ in named]
        self.model, self.peers, self.bucket_bytes = module, group, bucket_bytes
        # Under `Join`: the number of this model's first task, and whether no rank may be absent.
        self.roll_call: tuple[int, bool] | None = None
        self.has_failed = False  # A backward pass has raised since the last forward pass.

    def compare_parameters(self) -> None:
        own = [
            f"{list(each.shape)} x {each.dtype.name}{'' if each.requires_grad else ', frozen'}"
            for each in self.variables
        ]
        everyone: list[list[str]] = [[]] * self.peers.size()
        all_gather_object(everyone, own, self.peers)
        for rank, theirs in enumerate(everyone):
            for name, first, other in zip(self.parameter_names, everyone[0], theirs):
                if first != other:
                    raise RuntimeError(
                        f"the ranks have different models: parameter {name} is {first} on rank 0, "
                        f"but {other} on rank {rank}"
                    )
            if len(theirs) != len(everyone[0]):
                raise RuntimeError(
                    f"the ranks have different models: rank 0 has {len(everyone[0])} parameters, "
                    f"but rank {rank} has {len(theirs)}"
                )

    def shared_buffers(self) -> list[Tensor]:
        buffers = self.model.named_buffers()
        return [buffer for name, buffer in buffers if name not in self.ignored_names]

    def copy_state(self, volunteers: bool = True, with_buffers: bool = True) -> None:
        """Take the parameters and buffers of the first rank that volunteers."""
        tensors = [*self.variables, *(self.shared_buffers() if with_buffers else ())]
        self._copy("the broadcast of a model", tensors, volunteers)

    def copy_buffers(self, volunteers: bool = True) -> None:
        self._announce(BUFFERS)
        # Through `data`, since an earlier forward pass may have saved them for its backward pass.
        buffers = [buffer.data for buffer in self.shared_buffers()]
        self._copy("the broadcast of buffers", buffers, volunteers)

    def note_forward(self, averages: bool) -> None:
        """A pass that failed may be tried again, but only until the next forward pass."""
        if averages or self.has_failed:
            self.is_expecting, self.has_failed = averages, False

    def note_failure(self) -> None:
        self.has_failed = True

    def batches(self) -> Sequence[Sequence[Tensor]]:
        """The buckets that can go before the pass ends. If all ranks may be stopped, none can."""
        may_stop = self.roll_call is not None and self.roll_call[1]
        if not self.is_expecting or may_stop or self.peers.size() == 1:
            return ()
        return self._buckets_of_trained()[:-1]

    def note_batch(self, place: int, batch: Sequence[Tensor]) -> None:
        gradients: list[Any] = [parameter.grad for parameter in batch]
        exchange(self.peers, BeginAverage, AVERAGING, gradients, [], self.number, place)

    def __call__(self, unchanged: tuple[bool, ...]) -> None:
        """A backward pass that reached the parameters has ended."""
        if self.is_expecting:
            self.is_expecting = False
            self._announce(GRADIENTS)
            for bucket, early in self._in_order(unchanged):
                self._average_bucket(bucket, early)

    def average_nothing(self, weight: int) -> None:
        """Answer the ranks that still train."""
        for bucket, early in self._in_order(()):
            self._average(bucket, [None] * len(bucket), weight, early)

    def _in_order(self, unchanged: tuple[bool, ...]) -> list[tuple[list[Tensor], Early]]:
        found = self._buckets_of_trained()
        ordered: list[tuple[list[Tensor], Early]] = []
        for place, bucket in enumerate(found):
            may_have_begun = place < len(found) - 1 and self.peers.size() > 1
            early = self.number, place, place < len(unchanged) and unchanged[place]
            ordered.append((bucket, early if may_have_begun else ()))
        return ordered

    def _average_bucket(self, bucket: list[Tensor], early: Early) -> None:
        gradients = [parameter.grad for parameter in bucket]
        averages = self._average(bucket, gradients, 1, early)
        if len(averages) > len(bucket):  # Some gradients were missing here.
            for parameter, average, exists in zip(bucket, averages, averages[-1].tolist()):
                if exists and parameter.grad is None:
                    parameter.grad = average

    def _average(
        self, bucket: list[Tensor], gradients: Sequence[Tensor | None], weight: int, early: Early
    ) -> list[Tensor]:
        """Average the gradients in place. Returns them, and the mask if the protocol gives one."""
        given = [gradient for gradient in gradients if gradient is not None]
        outputs = [
            functions.empty_like(parameter) if gradient is None else gradient
            for parameter, gradient in zip(bucket, gradients)
        ]
        if len(given) < len(bucket):
            mask = functions.empty(len(bucket), dtype=dtypes.bool_, device=bucket[0].device)
            outputs.append(mask)
        has = tuple([gradient is not None for gradient in gradients])
        kind = FinishAverage if early else AverageGradients
        exchange(self.peers, kind, AVERAGING, given, outputs, has, weight, *early)
        return outputs

    def _copy(self, name: str, tensors: list[Tensor], volunteers: bool) -> None:
        for bucket in buckets(tensors, self.bucket_bytes):
            exchange(self.peers, Replicate, name, bucket, bucket, volunteers)

    def _announce(self, task: int) -> None:
        if self.roll_call is not None:
            first_task, must_be_complete = self.roll_call
            exchange(self.peers, RollCall, "join()", [], [], first_task + task, must_be_complete)

    def _buckets_of_trained(self) -> list[list[Tensor]]:
        """The last first, as a backward pass reaches them."""
        trained = [each for each in self.variables if each.requires_grad]
        return buckets(trained, self.bucket_bytes)[::-1]


def buckets(tensors: list[Tensor], capacity: int) -> list[list[Tensor]]:
    """Divide tensors into runs of one dtype. A run ends once it has `capacity` bytes."""
    found: list[list[Tensor]] = []
    filling: dict[dtypes.DType, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        bucket, nbytes = filling.pop(tensor.dtype, ([], 0))
        if not bucket:
            found.append(bucket)
        bucket.append(tensor)
        if nbytes + tensor.nbytes < capacity:
            filling[tensor.dtype] = bucket, nbytes + tensor.nbytes
    return found
