"""Training one model on several ranks, each with its own part of the data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stridewise.distributed._groups import ProcessGroup, resolved
from stridewise.distributed.algorithms.join import Join
from stridewise.eager import pytree
from stridewise.eager.autograd.modes import is_grad_enabled
from stridewise.eager.core.devices import DeviceLike
from stridewise.nn.modules.module import Module
from stridewise.nn.parallel._replica import Replica

__all__ = ["DistributedDataParallel"]

BUCKET_MEGABYTES = 25


class DistributedDataParallel(Module):
    """Gives every rank the first one's model, and averages gradients during `backward`.

    Unused parameters are always allowed. Options that only tune PyTorch's own have no effect.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        *,
        forward_sync_buffers: bool | None = None,
    ) -> None:
        super().__init__()
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise RuntimeError("DistributedDataParallel needs a parameter that requires grad")
        self.module, self.process_group = module, resolved(process_group)
        self.device_ids, self.find_unused_parameters = device_ids, find_unused_parameters
        choice = broadcast_buffers if forward_sync_buffers is None else forward_sync_buffers
        self.broadcast_buffers = choice is None or choice
        self.require_backward_grad_sync = self.require_forward_param_sync = True
        megabytes = BUCKET_MEGABYTES if bucket_cap_mb is None else bucket_cap_mb
        self._replica = Replica(module, self.process_group, int(megabytes * 2**20))
        if init_sync:
            self._replica.compare_parameters()
            self._replica.copy_state(with_buffers=broadcast_buffers is not False)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        averages = is_grad_enabled() and self.require_backward_grad_sync
        if self.broadcast_buffers and self._replica.shared_buffers():
            if self.require_forward_param_sync:
                self._replica.copy_buffers()
            self.require_forward_param_sync = averages
        if self.device_ids:
            device, given = self.device_ids[0], (inputs, kwargs)
            inputs, kwargs = pytree.map_tensors(lambda each: each.to(device), given, pytree.exact)
        output = self.module(*inputs, **kwargs)
        if is_grad_enabled():
            self._replica.note_forward(averages)
        return output

    def no_sync(self) -> NoSync:
        """Gradients of forward passes in this context add up on each rank, until the next one."""
        return NoSync(self)

    def join(
        self,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
    ) -> Join:
        """A context for a training loop whose length differs from rank to rank."""
        return Join([self], enable, throw_on_early_termination, divide_by_initial_world_size)


class NoSync:
    """The context that `no_sync` returns."""

    def __init__(self, model: DistributedDataParallel) -> None:
        self.wrapper = model

    def __enter__(self) -> None:
        self.was_syncing = self.wrapper.require_backward_grad_sync
        self.wrapper.require_backward_grad_sync = False

    def __exit__(self, *exception: object) -> None:
        self.wrapper.require_backward_grad_sync = self.was_syncing
