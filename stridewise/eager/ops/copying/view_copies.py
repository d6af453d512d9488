"""Views without the sharing: a copy of a view, or a copy with a view's part replaced."""

from __future__ import annotations

from stridewise.eager.core.declare import operator
from stridewise.eager.core.layout import wrap_dim
from stridewise.eager.core.primitive import map_results
from stridewise.eager.hints import Any, Callable, DType, MemoryFormat, Sequence, Tensor
from stridewise.eager.ops.aliasing.complex_numbers import view_as_complex, view_as_real


def _with_part(input: Tensor, part_of: Callable[[Tensor], Tensor], src: Tensor) -> Tensor:
    result = input.clone()
    part = part_of(result)
    if part.shape != src.shape:
        raise RuntimeError(f"src must have shape {list(part.shape)}, not {list(src.shape)}")
    part.copy_(src)
    return result


@operator(out=False)
def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    """A copy with `src` in place of `input.select(dim, index)`."""
    return _with_part(input, lambda whole: whole.select(dim, index), src)


@operator()
def slice_scatter(
    input: Tensor,
    src: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor:
    """A copy with `src` in place of a slice along `dim`."""
    return _with_part(input, lambda whole: _sliced(whole, dim, slice(start, end, step)), src)


def _sliced(input: Tensor, dim: int, part: slice) -> Tensor:
    return input[(slice(None),) * wrap_dim(dim, input.ndim) + (part,)]


@operator()
def as_strided_scatter(
    input: Tensor,
    src: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    storage_offset: int | None = None,
) -> Tensor:
    """A copy with `src` in place of `input.as_strided(size, stride, storage_offset)`."""
    part = input.as_strided(size, stride, storage_offset)
    if part.shape != src.shape:
        raise RuntimeError(f"src must have shape {list(part.shape)}, not {list(src.shape)}")
    # The strides refer to the input's storage, so the copy keeps its place in one like that.
    length = max(each.storage_offset() + each._spec.span for each in (input, part))
    memory = input.as_strided((length,), (1,), 0).clone()
    memory.as_strided(size, stride, part.storage_offset()).copy_(src)
    return memory.as_strided(input.shape, input.stride(), input.storage_offset())


@operator(out=False)
def diagonal_scatter(
    input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    """A copy with `src` in place of a diagonal."""
    return _with_part(input, lambda whole: whole.diagonal(offset, dim1, dim2), src)


def _own_copy(view: Tensor) -> Tensor:
    return view.clone(memory_format=MemoryFormat.contiguous_format)


def _declare_copy(view: str) -> None:
    @operator(name=f"{view}_copy", method=view == "narrow")
    def copy_of_view(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The view of that name, as a contiguous copy."""
        return map_results(_own_copy, getattr(input, view)(*args, **kwargs))


for _view in (
    "as_strided", "diagonal", "expand", "narrow", "permute", "select", "split",
    "split_with_sizes", "squeeze", "t", "transpose", "unbind", "unfold", "unsqueeze",
):  # fmt: skip
    _declare_copy(_view)


@operator(method=False)
def view_copy(input: Tensor, size: Sequence[int] | DType) -> Tensor:
    return _own_copy(input).view(size)


@operator(method=False)
def alias_copy(input: Tensor) -> Tensor:
    return _own_copy(input)


@operator(method=False)
def detach_copy(input: Tensor) -> Tensor:
    return _own_copy(input.detach())


@operator(method=False)
def slice_copy(
    input: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    return _own_copy(_sliced(input, dim, slice(start, end, step)))


@operator(method=False)
def view_as_complex_copy(input: Tensor) -> Tensor:
    return _own_copy(view_as_complex(input))


@operator(method=False)
def view_as_real_copy(input: Tensor) -> Tensor:
    return _own_copy(view_as_real(input))
