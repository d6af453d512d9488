"""Padding with a constant, or with a tensor's own edges."""

from __future__ import annotations

from stridewise.eager.core.declare import namespaced
from stridewise.eager.core.layout import integers, with_size
from stridewise.eager.hints import Number, Sequence, Tensor
from stridewise.eager.ops.copying.joins import cat
from stridewise.eager.ops.copying.rearranging import constant_pad_nd

__all__ = ["pad"]

Borders = tuple[Tensor, Tensor]


def _reflections(x: Tensor, dim: int, before: int, after: int) -> Borders:
    size = x.shape[dim]
    if max(before, after) >= size:
        raise RuntimeError(
            f"Padding size should be less than the corresponding input dimension, but got padding "
            f"({before}, {after}) at dimension {dim} of input {list(x.shape)}"
        )
    return x.narrow(dim, 1, before).flip(dim), x.narrow(dim, size - 1 - after, after).flip(dim)


def _replicas(x: Tensor, dim: int, before: int, after: int) -> Borders:
    def repeated(edge: int, count: int) -> Tensor:
        return x.narrow(dim, edge, 1).expand(with_size(x.shape, dim, count))

    return repeated(0, before), repeated(-1, after)


def _wrapped(x: Tensor, dim: int, before: int, after: int) -> Borders:
    size = x.shape[dim]
    if max(before, after) > size:
        raise RuntimeError(f"padding ({before}, {after}) wraps around {size} more than once")
    return x.narrow(dim, size - before, before), x.narrow(dim, 0, after)


BORDERS = {"reflect": _reflections, "replicate": _replicas, "circular": _wrapped}


def _cropped(x: Tensor, widths: Sequence[int]) -> Tensor:
    return constant_pad_nd(x, [min(width, 0) for width in widths]) if min(widths) < 0 else x


def _pad_with_edges(input: Tensor, widths: Sequence[int], mode: str) -> Tensor:
    margins = list(zip(widths[::2], widths[1::2]))
    leading = input.ndim - len(margins)
    if leading not in (1, 2) or not 1 <= len(margins) <= 3:
        raise NotImplementedError(
            f"{mode} padding is for the 1 to 3 dimensions after the channels, but got "
            f"{2 * len(margins)} widths for an input of size {list(input.shape)}"
        )
    if 0 in input.shape[leading:]:
        raise RuntimeError(f"{mode} padding needs elements to copy, but got {list(input.shape)}")
    # A circle closes over what remains, but reflections and replicas are of the whole.
    result = _cropped(input, widths) if mode == "circular" else input
    for dim, margin in zip(reversed(range(input.ndim)), margins):
        before, after = BORDERS[mode](result, dim, *[max(width, 0) for width in margin])
        result = cat([before, result, after], dim)
    return result.contiguous() if mode == "circular" else _cropped(result, widths)


@namespaced
def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: Number | None = None
) -> Tensor:
    """Pad the last dimension by `pad[0]` and `pad[1]`, the one before by the next two, etc."""
    widths = integers((pad,))
    if len(widths) % 2 or len(widths) > 2 * input.ndim:
        raise RuntimeError(
            f"Padding length must be even and at most twice the input's {input.ndim} dimensions, "
            f"but got {len(widths)}"
        )
    if mode == "constant":
        return constant_pad_nd(input, widths, 0 if value is None else value)
    if mode not in BORDERS:
        raise NotImplementedError(f"Unrecognised padding mode {mode}")
    if value:
        raise RuntimeError(f'Padding mode "{mode}" doesn\'t take in value argument')
    return _pad_with_edges(input, widths, mode)
