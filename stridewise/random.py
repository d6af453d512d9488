"""The default stream of random numbers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from stridewise.eager.core.tensor import Tensor
from stridewise.eager.runtime.generator import Generator, default_generator

__all__ = ["manual_seed", "seed", "initial_seed", "get_rng_state", "set_rng_state", "fork_rng"]


def manual_seed(seed: int) -> Generator:
    """Restart the default stream."""
    return default_generator.manual_seed(seed)


def seed() -> int:
    """Restart the default stream from an unpredictable seed, and return that."""
    return default_generator.seed()


def initial_seed() -> int:
    return default_generator.initial_seed()


def get_rng_state() -> Tensor:
    return default_generator.get_state()


def set_rng_state(new_state: Tensor) -> None:
    default_generator.set_state(new_state)


@contextlib.contextmanager
def fork_rng(
    devices: Iterable[object] | None = None, enabled: bool = True, device_type: str | None = None
) -> Iterator[None]:
    """Put the default stream back afterwards. Every device draws from that one stream."""
    state = get_rng_state()
    try:
        yield
    finally:
        if enabled:
            set_rng_state(state)
