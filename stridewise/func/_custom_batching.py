"""`vmap` of custom Functions and operators, whose batching rules their authors supply."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from stridewise.eager import pytree
from stridewise.eager.autograd.function import Function, backward_of, packed_like
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.custom.operators import CustomOperator
from stridewise.eager.custom.schema import Arguments
from stridewise.func._contexts import LooseContext, context_after
from stridewise.func._levels import as_tuple

if TYPE_CHECKING:
    from stridewise.func._batching import BatchLevel

Dims = Sequence[int | None]


class VmapInfo(NamedTuple):
    batch_size: int
    randomness: str


def apply_function(level: BatchLevel, function: type[Function], args: Sequence[Any]) -> Any:
    has_rule = function.vmap is not Function.vmap
    if has_rule == bool(function.generate_vmap_rule):
        raise RuntimeError(
            f"vmap: {function.__name__} must either override the vmap staticmethod or set "
            f"generate_vmap_rule = True, but it does {'both' if has_rule else 'neither'}"
        )
    if has_rule:
        return _by_rule(level, function.__name__, function.vmap, tuple(args), {})
    dims = pytree.map_leaves(level.dim_of, list(args))
    returned = _generated(level, function, dims).apply(*level.lower_tree(list(args)))
    outputs = as_tuple(returned)
    return packed_like(returned, [*map(level.enter, outputs, _leading(outputs))])


def call_operator(level: BatchLevel, operator: CustomOperator, arguments: Arguments) -> Any:
    if operator.batching_rule is None:
        raise NotImplementedError(
            f"vmap: the custom operator {operator.name} has no batching rule; use register_vmap"
        )
    args, kwargs = operator.schema.split(arguments)
    return _by_rule(level, operator.name, operator.batching_rule, tuple(args), kwargs)


def _by_rule(
    level: BatchLevel, name: str, rule: Callable[..., Any], args: tuple[Any, ...], kwargs: Any
) -> Any:
    info = VmapInfo(level.batch_size, level.randomness)
    in_dims, inner = pytree.map_leaves(level.dim_of, args), level.lower_tree(args)
    returned = rule(info, in_dims, *inner, **kwargs)
    if not (isinstance(returned, tuple) and len(returned) == 2):
        raise RuntimeError(f"vmap: the batching rule of {name} must return (output, out_dims)")
    output, out_dims = returned
    try:
        dims = pytree.aligned(output, out_dims, is_prefix=True)
    except pytree.Mismatch:
        raise RuntimeError(
            f"vmap: the batching rule of {name} returned out_dims {out_dims} for an output of the "
            f"structure {pytree.outline(output)}"
        ) from None
    leaves = pytree.flatten(output)
    dims = [dim if isinstance(leaf, Tensor) else None for leaf, dim in zip(leaves, dims)]
    return pytree.unflatten(output, map(level.enter, leaves, dims))


def _leading(values: Sequence[Any]) -> Dims:
    """The batch dimensions of values whose every tensor has one."""
    return [0 if isinstance(value, Tensor) else None for value in values]


def _generated(level: BatchLevel, function: type[Function], in_dims: Dims) -> type[Function]:
    """A Function on whole batches, each of whose methods is `vmap` of the user's."""

    def mapped(method: Callable[..., Any], args: Sequence[Any], dims: Dims) -> Any:
        inner, returned = level.again(method, list(args), list(dims))
        return pytree.map_tensors(lambda each: inner.leave(each, 0), returned)

    def with_context(
        method: Callable[..., Any], ctx: Any, saved_dims: Dims, args: Sequence[Any], dims: Dims
    ) -> Any:
        def run(*values: Any) -> Any:
            own: LooseContext = copy.copy(ctx.own)
            own.saved_tensors = values[len(args) :]
            own.needs_input_grad = ctx.needs_input_grad
            return method(own, *values[: len(args)])

        return mapped(run, [*args, *ctx.saved_tensors], [*dims, *saved_dims])

    class Batched(Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*args: Any) -> Any:
            return mapped(function.forward, args, in_dims)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            outputs, count = as_tuple(output), len(inputs)

            def run(*values: Any) -> LooseContext:
                own = context_after(function, values[:count], packed_like(output, values[count:]))
                if own._dirty:
                    raise RuntimeError("vmap: generate_vmap_rule does not support mark_dirty")
                return own

            inner, own = level.again(run, [*inputs, *outputs], [*in_dims, *_leading(outputs)])
            ctx.save_for_backward(*map(inner.lower, own._to_save))
            ctx.save_for_forward(*map(inner.lower, own._for_forward))
            ctx.mark_non_differentiable(*map(inner.lower, own._non_differentiable))
            ctx.set_materialize_grads(own._materializes_grads)
            ctx.backward_dims = [*map(inner.dim_of, own._to_save)]
            ctx.forward_dims = [*map(inner.dim_of, own._for_forward)]
            own._to_save = own._for_forward = own._non_differentiable = ()
            ctx.own, ctx.shapes = own, [getattr(each, "shape", ()) for each in inputs]

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> Any:
            method, dims = backward_of(function), _leading(gradients)
            answers = as_tuple(with_context(method, ctx, ctx.backward_dims, gradients, dims))
            # The engine undoes broadcasting from the front, where the batch is in the way.
            return tuple(
                answer.flatten(1, answer.ndim - len(shape)).sum(1)
                if dim is not None and isinstance(answer, Tensor) and answer.ndim > len(shape)
                else answer
                for answer, dim, shape in zip(answers, in_dims, ctx.shapes)
            )

        @staticmethod
        def jvp(ctx: Any, *tangents: Any) -> Any:
            dims = [None if each is None else dim for each, dim in zip(tangents, in_dims)]
            return with_context(function.jvp, ctx, ctx.forward_dims, tangents, dims)

    Batched.__name__ = f"Vmapped{function.__name__}"
    return Batched
