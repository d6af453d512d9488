"""Batches of sequences of different lengths, padded or packed."""

from __future__ import annotations

from typing import Any, NamedTuple, Self

from stridewise.eager import functions
from stridewise.eager.core import dtypes
from stridewise.eager.hints import Iterable, Sequence, Tensor

__all__ = [
    "PackedSequence", "pack_padded_sequence", "pad_packed_sequence",
    "pad_sequence", "unpad_sequence", "pack_sequence", "unpack_sequence",
]  # fmt: skip


class _Packed(NamedTuple):
    data: Tensor
    batch_sizes: Tensor  # How many sequences reach each step.
    sorted_indices: Tensor | None
    unsorted_indices: Tensor | None


class PackedSequence(_Packed):
    """The first element of every sequence, then every second one, with the longest first."""

    __slots__ = ()

    def __new__(
        _cls,  # As a named tuple calls it.
        data: Tensor,
        batch_sizes: Tensor,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> Self:
        if unsorted_indices is None and isinstance(sorted_indices, Tensor):
            unsorted_indices = sorted_indices.argsort()
        return super().__new__(_cls, data, batch_sizes, sorted_indices, unsorted_indices)

    def to(self, *args: Any, **kwargs: Any) -> PackedSequence:
        data = self.data.to(*args, **kwargs)
        orders = [None if order is None else order.to(data.device) for order in self[2:]]
        return PackedSequence(data, self.batch_sizes, *orders)


def pad_sequence(
    sequences: Iterable[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Stack sequences, filling the shorter ones up to the longest."""
    sequences = list(sequences)
    if not sequences:
        raise RuntimeError("received an empty list of sequences")
    if padding_side not in ("left", "right"):
        raise RuntimeError(f"padding_side must be 'left' or 'right', not {padding_side!r}")
    longest, padded = max(map(len, sequences)), []
    for sequence in sequences:
        filler = sequence.new_full((longest - len(sequence), *sequence.shape[1:]), padding_value)
        parts = [sequence, filler] if padding_side == "right" else [filler, sequence]
        padded.append(functions.cat(parts))
    return functions.stack(padded, 0 if batch_first else 1).to(sequences[0].dtype)


def unpad_sequence(
    padded_sequences: Tensor, lengths: Tensor, batch_first: bool = False
) -> list[Tensor]:
    rows = padded_sequences if batch_first else padded_sequences.transpose(0, 1)
    return [row[:length] for row, length in zip(rows, lengths.tolist())]


def pack_padded_sequence(
    input: Tensor,
    lengths: Tensor | Sequence[int],
    batch_first: bool = False,
    enforce_sorted: bool = True,
) -> PackedSequence:
    """Drop the padding. Unless `enforce_sorted` is off, the longest sequences must come first."""
    input = input.transpose(0, 1) if batch_first else input
    lengths = functions.as_tensor(lengths, dtype=dtypes.int64, device="cpu")
    if lengths.shape != input.shape[1:2] or not len(lengths):
        raise RuntimeError(f"expected {input.shape[1]} lengths, got shape {list(lengths.shape)}")
    descending, order = lengths.sort(descending=True, stable=True)
    if not 0 < descending[-1] <= descending[0] <= len(input):
        raise RuntimeError(f"every length must be from 1 to {len(input)}: {lengths.tolist()}")
    if enforce_sorted and not descending.equal(lengths):
        raise RuntimeError("lengths must be in decreasing order, unless enforce_sorted=False")
    present = lengths._new_arange(int(descending[0]))[:, None] < descending
    steps, ranks = present.nonzero(as_tuple=True)
    order = order.to(input.device)
    data = input[steps, order[ranks]]
    return PackedSequence(data, present.sum(1), None if enforce_sorted else order)


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The padded batch in its original order, and the lengths."""
    data, sizes, _, restore = sequence
    length, count = len(sizes) if total_length is None else total_length, int(sizes[0])
    if length < len(sizes):
        raise ValueError(f"total_length is {length}, but the longest sequence has {len(sizes)}")
    present = sizes._new_arange(count) < sizes[:, None]
    padded, lengths = data.new_full((length, count, *data.shape[1:]), padding_value), present.sum(0)
    padded[present.nonzero(as_tuple=True)] = data
    padded = padded.transpose(0, 1) if batch_first else padded
    if restore is None:
        return padded, lengths
    return padded.index_select(0 if batch_first else 1, restore), lengths[restore.cpu()]


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    lengths = [len(sequence) for sequence in sequences]
    return pack_padded_sequence(pad_sequence(sequences), lengths, enforce_sorted=enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    return unpad_sequence(*pad_packed_sequence(packed_sequences))
