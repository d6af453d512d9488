"""How a layer's weight is laid out as a matrix of groups."""

from __future__ import annotations

import math
from typing import NamedTuple

GROUP_STEP = 8  # The codes in a word of 4-bit ones. Every group is a multiple of it.
SCALE_BITS = 16


class Format(NamedTuple):
    """`shape` is the weight's with its outputs first: `(outputs, inputs, *taps)`.

    A row of the matrix runs over the taps and then the inputs, and is padded to whole groups.
    """

    bits: int
    group: int
    shape: tuple[int, ...]

    @property
    def depth(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def padding(self) -> int:
        return -self.depth % self.group

    @property
    def is_convolution(self) -> bool:
        return len(self.shape) > 2

    @property
    def can_round_inputs(self) -> bool:
        """A pixel is rounded once for all taps, so no group may reach from one tap to the next."""
        return not self.is_convolution or self.shape[1] % self.group == 0

    def __str__(self) -> str:
        return f"int{self.bits} weights of shape {list(self.shape)} in groups of {self.group}"


def choose_format(shape: tuple[int, ...], bits: int, largest_group: int | None) -> Format:
    """The smallest format in which inputs can be rounded, or failing that, the smallest."""
    largest_group = largest_group or (256 if len(shape) > 2 and bits == 8 else 32)
    depth = math.prod(shape[1:])
    groups = range(GROUP_STEP, min(largest_group, depth + GROUP_STEP) + 1, GROUP_STEP)

    def cost(format: Format) -> tuple[bool, int]:
        count = (depth + format.padding) // format.group
        return not format.can_round_inputs, count * (format.group * bits + SCALE_BITS)

    return min((Format(bits, group, shape) for group in groups), key=cost)
