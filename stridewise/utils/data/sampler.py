"""Orders in which to visit a dataset. Indices are drawn as they are needed."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar

from stridewise.eager import functions
from stridewise.eager.core import dtypes
from stridewise.eager.hints import Generator, Tensor

__all__ = [
    "Sampler", "SequentialSampler", "RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler",
    "BatchSampler",
]  # fmt: skip

Index = TypeVar("Index", covariant=True)
DRAWS_AT_ONCE = 1024


class Sampler(Generic[Index]):
    """Define `__iter__`, and `__len__` if the loader is to have a length."""

    def __init__(self, data_source: object = None) -> None:
        """Older subclasses pass their dataset here."""

    def __iter__(self) -> Iterator[Index]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")


class SequentialSampler(Sampler[int]):
    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """Independent draws, or without `replacement`, as many permutations as it takes."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        if not isinstance(replacement, bool):
            raise TypeError(f"replacement must be a bool, not {replacement!r}")
        self.data_source, self.replacement = data_source, replacement
        self._num_samples, self.generator = num_samples, generator
        _require_count("num_samples", self.num_samples)

    @property
    def num_samples(self) -> int:
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __iter__(self) -> Iterator[int]:
        size, remaining = len(self.data_source), self.num_samples
        if remaining and not size:
            raise ValueError("cannot sample from an empty dataset")
        # A stream of its own keeps the order the same however far ahead a loader reads.
        generator = self.generator or Generator().manual_seed(draw_seed(None))
        while remaining:
            if self.replacement:
                shape = (min(remaining, DRAWS_AT_ONCE),)
                draws = functions.randint(size, shape, generator=generator, device="cpu")
            else:
                draws = functions.randperm(size, generator=generator, device="cpu")[:remaining]
            remaining -= len(draws)
            yield from draws.tolist()

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    """The given indices, shuffled."""

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __iter__(self) -> Iterator[int]:
        for place in functions.randperm(len(self), generator=self.generator, device="cpu").tolist():
            yield self.indices[place]

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """Draws index `i` with a probability in proportion to `weights[i]`."""

    def __init__(
        self,
        weights: Sequence[float] | Tensor,
        num_samples: int,
        replacement: bool = True,
        generator: Generator | None = None,
    ) -> None:
        _require_count("num_samples", num_samples)
        self.weights = functions.as_tensor(weights, dtype=dtypes.float64)
        if self.weights.ndim != 1:
            raise ValueError(f"weights must be 1D, but have shape {list(self.weights.shape)}")
        self.num_samples, self.replacement, self.generator = num_samples, replacement, generator

    def __iter__(self) -> Iterator[int]:
        at_once = max(len(self.weights), DRAWS_AT_ONCE) if self.replacement else self.num_samples
        for start in range(0, self.num_samples, at_once):
            count = min(at_once, self.num_samples - start)
            draws = self.weights.multinomial(count, self.replacement, generator=self.generator)
            yield from draws.tolist()

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[int]]):
    """Groups another sampler's indices into lists."""

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        _require_count("batch_size", batch_size)
        if not isinstance(drop_last, bool):
            raise ValueError(f"drop_last must be a bool, not {drop_last!r}")
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __iter__(self) -> Iterator[list[int]]:
        return batches_of(self.sampler, self.batch_size, self.drop_last)

    def __len__(self) -> int:
        return count_batches(len(self.sampler), self.batch_size, self.drop_last)


def batches_of(items: Iterable[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    remaining = iter(items)
    while len(batch := list(itertools.islice(remaining, size))) == size:
        yield batch
    if batch and not drop_last:
        yield batch


def count_batches(length: int, size: int, drop_last: bool) -> int:
    return length // size if drop_last else -(-length // size)


def draw_seed(generator: Generator | None) -> int:
    return int(functions.randint(2**62, (), generator=generator, device="cpu"))


def _require_count(name: str, value: object) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value <= 0:
        raise ValueError(f"{name} should be a positive integer, but got {name}={value}")
