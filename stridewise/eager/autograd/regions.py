"""The nodes of views and writes that are known only by where they lie in memory."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from stridewise.eager.autograd.nodes import Edge, Gradients, Node, Sums
from stridewise.eager.autograd.sums import GradientSum
from stridewise.eager.core import layout
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.tensor import Tensor


class Region:
    """Where a view lies in its base, without keeping either's memory alive."""

    __slots__ = ("base", "view", "base_offset", "view_offset")

    def __init__(self, base: Tensor, view: Tensor) -> None:
        self.base, self.base_offset = base._spec, base._offset
        self.view, self.view_offset = view._spec, view._offset

    def without_repeats(self) -> Region:
        """The same region, with a size of 1 wherever the view only repeats itself."""
        view, region = self.view, copy.copy(self)
        shape = [size if stride else min(size, 1) for size, stride in zip(view.shape, view.strides)]
        region.view = view.restrided(shape, view.strides)
        return region

    def is_part(self) -> bool:
        """Whether the view is some elements of a base without gaps, and each of them once."""
        base, view = self.base, self.view
        return (
            base.is_dense
            and view.dtype is base.dtype
            and 0 <= self.view_offset - self.base_offset <= base.span - view.span
            and not layout.may_overlap_itself(view.shape, view.strides)
        )

    def part_of(self, whole: Tensor) -> Tensor:
        """The same view of a new tensor that is laid out as the base."""
        start = self.view_offset - self.base_offset
        return whole.as_strided(self.view.shape, self.view.strides, start)

    def stand_ins(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Zeros laid out as the base, and the view of them."""
        real = self.base.dtype.to_real()
        end = max(_end(self.base, self.base_offset), _end(self.view, self.view_offset))
        start = min(_start(self.base, self.base_offset), _start(self.view, self.view_offset))
        start -= start % 2  # Keeps complex numbers on even offsets, as the even length does.
        memory = like.new_zeros(end + end % 2 - start, dtype=real)
        return (
            _window(memory, self.base, _start(self.base, self.base_offset) - start),
            _window(memory, self.view, _start(self.view, self.view_offset) - start),
        )

    def spread(self, gradient: Tensor) -> Tensor:
        """The base's gradient, given the view's."""
        if self.is_part() and self.view.numel == self.base.numel:  # The same memory, rearranged.
            laid_out = gradient if gradient._spec is self.view else gradient._clone_like(self.view)
            return laid_out.as_strided(self.base.shape, self.base.strides)
        base, view = self.stand_ins(gradient)
        _accumulate(view, gradient)
        if not layout.may_overlap_itself(self.base.shape, self.base.strides):
            return base
        # Elements of the base that are one in memory share its gradient equally.
        counts, _ = self.stand_ins(gradient)
        _accumulate(counts, gradient.new_ones(self.base.shape))
        return base / counts


def _start(spec: Spec, offset: int) -> int:
    """An offset, counted in real numbers."""
    return offset * (2 if spec.dtype.is_complex else 1)


def _end(spec: Spec, offset: int) -> int:
    return _start(spec, offset + spec.span)


def _window(memory: Tensor, spec: Spec, start: int) -> Tensor:
    if not spec.dtype.is_complex:
        return memory.as_strided(spec.shape, spec.strides, start)
    pairs = memory.as_strided((*spec.shape, 2), (*[2 * step for step in spec.strides], 1), start)
    return pairs._view_as_complex()


def _accumulate(view: Tensor, values: Tensor) -> None:
    """`view += values` for zeros, also where several elements of the view are one in memory."""
    if not layout.may_overlap_itself(view.shape, view.stride()):
        view.copy_(values)
        return
    span = view._spec.span
    addresses = view._new_arange(span).as_strided(view.shape, view.stride())
    view.as_strided((span,), (1,)).index_put_((addresses,), values, accumulate=True)


class RegionBackward(Node):
    """Any view, known only by where it lies in its base."""

    __slots__ = ("region",)

    def __init__(self, edges: Sequence[Edge | None], region: Region) -> None:
        super().__init__(edges, [region.view])
        self.region = region if all(region.view.strides) else region.without_repeats()

    def name(self) -> str:
        return "AsStridedBackward0"

    def apply(self, gradients: Gradients, needed: Sequence[bool]) -> Gradients:
        (gradient,) = gradients
        assert gradient is not None
        return [self.region.spread(self._summed(gradient))]

    def propagate(self, incoming: Sequence[GradientSum], outgoing: Sums) -> None:
        region, gradient, (total,) = self.region, incoming[0].value, outgoing
        assert total is not None
        is_part = region.is_part() and region.view.numel < region.base.numel
        if gradient is not None and is_part and total.takes_part(region.base):
            total.add_to_part(region.base, region.part_of, self._summed(gradient))
        else:
            super().propagate(incoming, outgoing)

    def _summed(self, gradient: Tensor) -> Tensor:
        shape = self.region.view.shape
        return gradient if gradient._spec.shape == shape else gradient.sum_to_size(shape)


class CopyBackwards(Node):
    """A whole tensor was overwritten."""

    __slots__ = ()

    def apply(self, gradients: Gradients, needed: Sequence[bool]) -> Gradients:
        (gradient,) = gradients
        assert gradient is not None
        return [gradient.new_zeros(gradient.shape) if needed[0] else None, gradient]


class CopySlices(Node):
    """Part of a tensor was overwritten: that part's gradient goes to the source instead."""

    __slots__ = ("region",)

    def __init__(self, edges: Sequence[Edge | None], region: Region) -> None:
        super().__init__(edges, [region.base])
        self.region = region

    def apply(self, gradients: Gradients, needed: Sequence[bool]) -> Gradients:
        (gradient,) = gradients
        assert gradient is not None
        base, view = self.region.stand_ins(gradient)
        base.copy_(gradient)
        written = view.clone() if needed[1] else None
        view.zero_()
        return [base, written]

    def propagate(self, incoming: Sequence[GradientSum], outgoing: Sums) -> None:
        (total,), (to_base, to_source) = incoming, outgoing
        if total.value is None or not self.region.is_part():
            super().propagate(incoming, outgoing)
            return
        part = self.region.part_of(total.writable(self.region.base))
        if to_source is not None:
            to_source.add(part.clone())
        if to_base is not None:
            part.zero_()
            to_base.take_over(total)
