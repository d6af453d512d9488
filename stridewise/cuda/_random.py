"""Every device draws from the one default stream, so a seed gives the same numbers on each."""

from __future__ import annotations

from stridewise.cuda._devices import gpu, is_available
from stridewise.eager.core.devices import DeviceLike
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.runtime.generator import default_generator

__all__ = ["get_rng_state", "initial_seed", "manual_seed", "manual_seed_all", "set_rng_state"]


def manual_seed(seed: int) -> None:
    """Restart the default stream, if there is a GPU."""
    if is_available():
        default_generator.manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    manual_seed(seed)


def initial_seed() -> int:
    gpu(None)
    return default_generator.initial_seed()


def get_rng_state(device: DeviceLike = "cuda") -> Tensor:
    gpu(device)
    return default_generator.get_state()


def set_rng_state(new_state: Tensor, device: DeviceLike = "cuda") -> None:
    gpu(device)
    default_generator.set_state(new_state)
