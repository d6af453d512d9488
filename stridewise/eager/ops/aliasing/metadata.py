"""Operations that change a tensor's own shape, strides or storage, and none of its values."""

from __future__ import annotations

from stridewise.eager.autograd import history
from stridewise.eager.capturing.effects import note_placement
from stridewise.eager.core.declare import method, operator
from stridewise.eager.core.layout import contiguous_strides, integers, suggested_format
from stridewise.eager.core.state import AUTOGRAD
from stridewise.eager.core.storage import Storage
from stridewise.eager.hints import Any, Dims, MemoryFormat, Sequence, Tensor
from stridewise.eager.ops.python.placement import TypedStorage
from stridewise.eager.runtime.derived import refuse_change_of_derived
from stridewise.eager.runtime.sharing import elements_of


def _become(input: Tensor, view: Tensor) -> Tensor:
    """Make a tensor the given view of itself."""
    edge = history.producer(view)
    if edge is not None:
        history.refuse_write_to_variable(input)
    input._point_at(view)._write_counter()[0] += 1
    if edge is not None:
        history.set_producer(input, edge)
    return input


@method
def squeeze_(input: Tensor, dim: Dims | None = None, *more: int) -> Tensor:
    return _become(input, input.squeeze(dim, *more))


@method
def unsqueeze_(input: Tensor, dim: int) -> Tensor:
    return _become(input, input.unsqueeze(dim))


@operator(function=False, out=False, aliases=["swapdims_", "swapaxes_"])
def transpose_(input: Tensor, dim0: int, dim1: int) -> Tensor:
    return _become(input, input.transpose(dim0, dim1))


@method
def t_(input: Tensor) -> Tensor:
    return _become(input, input.t())


@operator(out=False)
def as_strided_(
    input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    return _become(input, input.as_strided(size, stride, storage_offset))


def _storage_as_vector(input: Tensor) -> Tensor:
    note_placement(input)
    count = input._storage.nbytes() // input.element_size()
    return input._alias(input._spec.new((count,)), 0)


@method
def resize_(
    input: Tensor, *sizes: Any, size: Any = None, memory_format: MemoryFormat | None = None
) -> Tensor:
    """Lay a new shape over the memory. If that is too small, move to a larger copy of it."""
    spec = input._spec.new(integers(sizes if size is None else (size,)))
    if spec.shape == input._spec.shape and memory_format is None:
        return input
    if input.requires_grad:
        raise RuntimeError("cannot resize variables that require grad")
    if memory_format is not None:
        spec = spec.in_format(memory_format)
    memory, end = _storage_as_vector(input), input._offset + spec.span
    if spec.numel and end > len(memory):
        old, memory = memory, input.new_empty(end)
        memory[: len(old)] = old
        input._base = None
    input._write_counter()[0] += 1
    return input._point_at(memory._alias(spec, input._offset))


@operator(out=False)
def resize_as_(
    input: Tensor, the_template: Tensor, *, memory_format: MemoryFormat | None = None
) -> Tensor:
    if memory_format is MemoryFormat.preserve_format:
        memory_format = suggested_format(the_template.shape, the_template.stride())
    return resize_(input, the_template.shape, memory_format=memory_format)


@method
def set_(
    input: Tensor,
    source: Any = None,
    storage_offset: int = 0,
    size: Sequence[int] | None = None,
    stride: Sequence[int] | None = None,
) -> Tensor:
    """Share the memory of a tensor or a storage from now on; given neither, become empty."""
    if history.is_tracked(input):
        raise RuntimeError("set_() on a tensor that requires grad must run under no_grad()")
    refuse_change_of_derived(input)
    if isinstance(source, TypedStorage):
        source = source._elements()
    elif source is None:
        source = input.new_empty(0)
    elif isinstance(source, Storage):
        source = _storage_as_vector(elements_of(source, input.dtype))
    elif not isinstance(source, Tensor):
        raise TypeError(f"set_() needs a tensor or a storage, not {type(source).__name__}")
    if (source.dtype, source.device) != (input.dtype, input.device):
        raise RuntimeError(
            f"cannot set a {input.dtype.name} tensor on {input.device} to a "
            f"{source.dtype.name} one on {source.device}"
        )
    if size is not None:
        strides = stride or contiguous_strides(integers((size,)))
        source = source.detach().as_strided(size, strides, source._offset + storage_offset)
    input._base = None
    input._write_counter()[0] += 1
    if input.requires_grad:
        source._storage.keys |= AUTOGRAD
    return input._point_at(source)


@method
def is_set_to(input: Tensor, tensor: Tensor) -> bool:
    """Whether the two are the same view of the same memory."""
    same_storage = input._storage is tensor._storage
    return same_storage and input._spec is tensor._spec and input._offset == tensor._offset
