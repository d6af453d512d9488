"""Reading a dataset in batches."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic

from stridewise.eager import functions
from stridewise.eager.runtime.generator import Generator
from stridewise.utils.data.collation import default_collate, default_convert
from stridewise.utils.data.dataset import (
    Dataset,
    IterableDataset,
    Sample,
    TensorDataset,
    samples_at,
)
from stridewise.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    batches_of,
    draw_seed,
)
from stridewise.utils.data.workers import Fetch, Workers, get_worker_info

__all__ = [
    "DataLoader", "default_collate", "default_convert", "get_worker_info",
    "Dataset", "IterableDataset", "Sampler",
]  # fmt: skip


class DataLoader(Generic[Sample]):
    """Draws indices from a sampler, fetches their samples, and collates them into batches.

    With `num_workers`, that many processes prepare batches ahead, and the order stays the same.
    `pin_memory`, `pin_memory_device` and `in_order` are hints that change nothing.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        self.dataset, self.generator, self.pin_memory = dataset, generator, pin_memory
        self.num_workers, self.timeout, self.worker_init_fn = num_workers, timeout, worker_init_fn
        self.multiprocessing_context = multiprocessing_context
        self.persistent_workers = persistent_workers
        self.prefetch_factor = 2 if prefetch_factor is None and num_workers else prefetch_factor
        self.batch_size, self.drop_last = batch_size, drop_last
        self.sampler: Any = sampler
        self.batch_sampler: Any = batch_sampler
        self._check_worker_options()
        self._choose_samplers(bool(shuffle))
        default = default_convert if self.batch_sampler is None else default_collate
        self.collate_fn: Callable[[Any], Any] = collate_fn or default
        self._workers: Workers | None = None

    def _check_worker_options(self) -> None:
        if self.num_workers < 0 or self.timeout < 0:
            raise ValueError("num_workers and timeout cannot be negative")
        if self.prefetch_factor is not None and self.prefetch_factor <= 0:
            raise ValueError(f"prefetch_factor must be positive, but got {self.prefetch_factor}")
        for name in ("prefetch_factor", "persistent_workers", "multiprocessing_context"):
            if getattr(self, name) and not self.num_workers:
                raise ValueError(f"{name} needs num_workers > 0")

    def _choose_samplers(self, shuffle: bool) -> None:
        orders = shuffle + (self.sampler is not None) + (self.batch_sampler is not None)
        if orders and isinstance(self.dataset, IterableDataset):
            raise ValueError("an IterableDataset has its own order: no shuffle and no samplers")
        if orders > 1:
            raise ValueError("shuffle, sampler and batch_sampler are mutually exclusive")
        if self.batch_sampler is not None:
            if self.batch_size != 1 or self.drop_last:
                raise ValueError(
                    "batch_sampler is mutually exclusive with batch_size and drop_last"
                )
            self.batch_size = None
        elif self.batch_size is None and self.drop_last:
            raise ValueError("drop_last needs a batch_size")
        if shuffle:
            self.sampler = RandomSampler(self.dataset, generator=self.generator)
        elif self.sampler is None:
            self.sampler = SequentialSampler(self.dataset)
        if self.batch_size is not None:
            self.batch_sampler = BatchSampler(self.sampler, self.batch_size, self.drop_last)

    @property
    def _requests(self) -> Any:
        """What to ask the dataset for at each step: a list of indices, or one index."""
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Any]:
        is_stream = isinstance(self.dataset, IterableDataset)
        requests = itertools.repeat(None) if is_stream else iter(self._requests)
        if is_stream:
            start = functools.partial(_streamer, self.collate_fn, self.batch_size, self.drop_last)
        else:
            start = functools.partial(_fetcher, self.collate_fn, self.batch_sampler is not None)
        # Drawn with or without workers, so that their number does not shift the random stream.
        seed = draw_seed(self.generator)
        if not self.num_workers:
            return _Epoch(map(start(self.dataset), requests), self)
        workers = self._workers
        if workers is None or not workers.are_running():
            workers = Workers(self, start, seed)
        self._workers = workers if self.persistent_workers else None
        return _Epoch(workers.batches(requests), self)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_workers": None}


class _Epoch(Iterator[Any]):
    """One pass over a loader. After an error in one batch, it can go on with the next."""

    def __init__(self, batches: Iterator[Any], loader: DataLoader[Any]) -> None:
        self._batches, self._loader = batches, loader

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._loader)


def _fetcher(collate: Callable[[Any], Any], is_batched: bool, dataset: Any) -> Fetch:
    """A function from indices to their batch."""
    is_plain = type(dataset) is TensorDataset and collate is default_collate

    def fetch(indices: Any) -> Any:
        if not is_batched:
            return collate(dataset[indices])
        if is_plain and set(map(type, indices)) == {int}:
            # One gather for each tensor, instead of a view for each row.
            return list(dataset[functions.tensor(indices, device="cpu")])
        return collate(samples_at(dataset, indices))

    return fetch


def _streamer(
    collate: Callable[[Any], Any], batch_size: int | None, drop_last: bool, dataset: Any
) -> Fetch:
    """A function that returns the next batch, and raises StopIteration at the end."""
    groups = iter(dataset) if batch_size is None else batches_of(dataset, batch_size, drop_last)
    return lambda _: collate(next(groups))
