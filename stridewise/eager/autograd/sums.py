"""Adding up the gradients that reach one tensor, with as few copies as is safe."""

from __future__ import annotations

from collections.abc import Callable

from stridewise.eager import upcalls
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.state import AUTOGRAD, CAPTURE, local
from stridewise.eager.core.tensor import Tensor, wrap
from stridewise.eager.core.wrappers import Wrapper
from stridewise.eager.runtime.ownership import is_sole_holder

IN_PLACE_ELEMENTS = 1 << 13  # Below this, a new tensor costs less than an update does.
FUSED_PARTS = 16


def gradient_layout(spec: Spec) -> Spec:
    """A gradient is laid out like its tensor, unless that has gaps or overlaps."""
    return spec if spec.is_dense else spec.new()


class GradientSum:
    """The gradient so far of a tensor with the given spec. `value` is None until one arrives."""

    __slots__ = ("spec", "value", "is_private")

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.value: Tensor | None = None
        self.is_private = False  # Whether `value` was made here, and has been shown to no one.

    def add(self, gradient: Tensor) -> None:
        if isinstance(gradient, Wrapper) or isinstance(self.value, Wrapper):
            return self._add_sparse(gradient)
        if gradient._spec is not self.spec:
            gradient = conform(gradient, self.spec)
        if self.value is None:
            self.value = gradient
        elif _is_plain_eager() and self.spec.numel >= IN_PLACE_ELEMENTS and self._reclaim():
            _forget_writes(self.value.add_(gradient))
        else:
            self.value, self.is_private = self.value + gradient, True

    def _add_sparse(self, gradient: Tensor) -> None:
        """Only a leaf is sent such a gradient. The sum stays sparse while all its terms are."""
        if self.value is None:
            self.value = gradient
        elif isinstance(gradient, Wrapper):
            self.value = self.value + gradient
        else:
            self.value = conform(gradient, self.spec) + self.value
        self.is_private = False

    def takes_part(self, whole: Spec) -> bool:
        """Whether to use `add_to_part` for a view of a tensor with the spec `whole`."""
        is_dense = not isinstance(self.value, Wrapper)
        return is_dense and whole.shape == self.spec.shape and whole.dtype is self.spec.dtype

    def add_to_part(self, layout: Spec, part_of: Callable[[Tensor], Tensor], value: Tensor) -> None:
        """Add a gradient that is zero outside a view, at the cost of that view alone."""
        earlier = self.value
        if earlier is not None and not _is_worth_padding(value, layout):
            whole = self.writable(layout)
            part_of(whole).add_(value)
        else:
            whole = upcalls.zeros(layout)
            part_of(whole).copy_(value)
            whole = whole if earlier is None else (earlier + whole)._clone_like(layout)
        self.value, self.is_private = _forget_writes(whole), True

    def writable(self, layout: Spec) -> Tensor:
        """The sum as a tensor of the given dense spec, whose memory no one else can see."""
        if self.value is None:
            self.value = upcalls.zeros(layout)
        elif isinstance(self.value, Wrapper):
            self.value = self.value.clone()
        elif self.value._spec is not layout or not (self.is_private or self._reclaim()):
            self.value = self.value._clone_like(layout)
        self.is_private = True
        return self.value

    def take_over(self, other: GradientSum) -> None:
        """Add a sum that is no longer needed."""
        assert other.value is not None
        is_first = self.value is None
        self.add(other.value)
        self.is_private = other.is_private if is_first else self.is_private

    def _reclaim(self) -> bool:
        """Whether the value can be overwritten, because nothing else refers to its memory."""
        assert self.value is not None
        storage, spec, array = self.value._storage, self.value._spec, self.value._array
        fills_storage = spec.is_dense and spec.numel * spec.dtype.itemsize == storage.nbytes()
        if not fills_storage or storage.keys or storage.sharing or local.state.included & CAPTURE:
            return False
        # This frees the old handle and its base, unless someone else holds them.
        self.value = wrap(storage, spec, 0, array)
        del storage
        return is_sole_holder(self.value, "_storage")


def _is_worth_padding(part: Tensor, whole: Spec) -> bool:
    """The compiler makes one kernel of a few padded parts, which beats a series of writes."""
    return local.state.recorder is not None and part.numel() * FUSED_PARTS >= whole.numel


def _forget_writes(private: Tensor) -> Tensor:
    """How a sum was put together, which differs under `compile`, must not show in its version."""
    private._write_counter()[0] = 0
    return private


def _is_plain_eager() -> bool:
    return not local.state.allowed & AUTOGRAD and local.state.recorder is None


def conform(gradient: Tensor, spec: Spec) -> Tensor:
    """Undo the broadcasting and promotion that the forward operation did."""
    if gradient._spec.shape != spec.shape:
        gradient = gradient.sum_to_size(spec.shape)
    if gradient.dtype is not spec.dtype or gradient.device is not spec.device:
        gradient = gradient if spec.dtype.is_complex else gradient.real
        gradient = gradient.to(spec.device, spec.dtype)
    return gradient
