"""`vmap`: from trees of arguments to one run of a batching level, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stridewise.eager import pytree
from stridewise.eager.capturing.trust import trusted_transform
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.core.transforms import released
from stridewise.eager.ops.copying.joins import cat
from stridewise.eager.runtime.generator import default_generator
from stridewise.func._batching import BatchLevel, check_randomness
from stridewise.func._calls import Function, named_after


@trusted_transform
def vmap(
    func: Function,
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Function:
    """A function that does what `func` does for each sample of a batch, all at once.

    in_dims: the dimension of the positional arguments that holds the batch, or a tree of them.
        None passes an argument as it is, as keyword arguments are.
    out_dims: where the batch goes in the outputs. None is for one that all samples share.
    randomness: whether samples draw "different" random numbers or the "same", or drawing any is
        an "error".
    chunk_size: run so many samples at a time, to save memory.
    """
    check_randomness("vmap", randomness)
    if chunk_size is not None and chunk_size <= 0:
        raise ValueError(f"vmap: chunk_size should be None or greater than 0, not {chunk_size}")
    if any(not (dim is None or isinstance(dim, int)) for dim in pytree.flatten(out_dims)):
        raise ValueError(f"vmap: out_dims must be an int, None or a tree of them: {out_dims!r}")

    @named_after("vmap", func)
    def batched(*args: Any, **kwargs: Any) -> Any:
        inputs, dims = pytree.flatten(args), _input_dims(args, in_dims)
        size = _batch_size(inputs, dims)

        def run(count: int, values: Sequence[Any]) -> Any:
            level = BatchLevel(count, randomness)
            samples = pytree.unflatten(args, map(level.enter, values, dims))
            return _leave(level, level.run(lambda: func(*samples, **kwargs)), out_dims)

        if chunk_size is None or size <= chunk_size:
            return run(size, inputs)
        stream = default_generator.get_state() if randomness == "same" else None
        chunks = []
        for start in range(0, size, chunk_size):
            if stream is not None:
                default_generator.set_state(stream)
            count = min(chunk_size, size - start)
            parts = [
                x if dim is None else x.narrow(dim, start, count) for x, dim in zip(inputs, dims)
            ]
            chunks.append(run(count, parts))
        return _joined(chunks, out_dims)

    return batched


def _input_dims(args: tuple[Any, ...], in_dims: Any) -> list[int | None]:
    if not isinstance(in_dims, (int, tuple)):
        raise ValueError("vmap: in_dims must be an int, or a tuple with an entry for each input")
    try:
        dims = pytree.aligned(args, in_dims, is_prefix=True)
    except pytree.Mismatch:
        raise ValueError(
            f"vmap: in_dims {in_dims} is not compatible with the structure of the inputs, "
            f"{pytree.outline(args)}"
        ) from None
    for value, dim in zip(pytree.flatten(args), dims):
        if dim is None:
            continue
        if not isinstance(dim, int):
            raise ValueError(f"vmap: each of in_dims must be an int or None, not {dim!r}")
        if not isinstance(value, Tensor):
            raise ValueError(
                f"vmap: got in_dim={dim} for an input of type {type(value).__name__}; only "
                "Tensors can be vmapped over, so give it None"
            )
        if not -value.ndim <= dim < value.ndim:
            raise ValueError(f"vmap: got in_dim={dim} for an input with {value.ndim} dimensions")
    return dims


def _batch_size(inputs: Sequence[Any], dims: Sequence[int | None]) -> int:
    sizes: list[int] = [x.shape[dim] for x, dim in zip(inputs, dims) if dim is not None]
    if not sizes:
        raise ValueError("vmap: expected at least one positional Tensor to vmap over")
    if len(set(sizes)) > 1:
        raise ValueError(
            "vmap: expected all tensors to have the same size in the mapped dimension, but got "
            f"sizes {sizes}"
        )
    return sizes[0]


def _output_dims(output: Any, out_dims: Any) -> list[int | None]:
    if isinstance(output, Tensor) and isinstance(out_dims, tuple) and len(out_dims) == 1:
        (out_dims,) = out_dims
    try:
        return pytree.aligned(output, out_dims, is_prefix=True)
    except pytree.Mismatch:
        raise ValueError(
            f"vmap: out_dims {out_dims} is not compatible with the structure of the outputs, "
            f"{pytree.outline(output)}"
        ) from None


def _leave(level: BatchLevel, output: Any, out_dims: Any) -> Any:
    def leave(value: Any, dim: int | None) -> Any:
        if dim is None:
            if level.has_batch(value):
                raise ValueError("vmap: an output whose out_dim is None differs between samples")
            return released(value)
        if not isinstance(value, Tensor):
            raise ValueError(
                f"vmap: the function must only return Tensors, but returned a "
                f"{type(value).__name__}; give that output an out_dim of None"
            )
        return level.leave(value, dim)

    return pytree.unflatten(
        output, map(leave, pytree.flatten(output), _output_dims(output, out_dims))
    )


def _joined(chunks: Sequence[Any], out_dims: Any) -> Any:
    columns = zip(_output_dims(chunks[0], out_dims), zip(*map(pytree.flatten, chunks)))
    joined = [parts[0] if dim is None else cat(parts, dim) for dim, parts in columns]
    return pytree.unflatten(chunks[0], joined)
