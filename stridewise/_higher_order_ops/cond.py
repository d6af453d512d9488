"""A branch that `vmap` can batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from stridewise._higher_order_ops._trees import matching
from stridewise.eager import pytree
from stridewise.eager.autograd.function import Function
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.core.transforms import is_batched, lifted
from stridewise.eager.ops.pointwise.comparison import where


def cond(
    pred: bool | int | float | Tensor,
    true_fn: Callable[..., Any],
    false_fn: Callable[..., Any],
    operands: Sequence[Any] = (),
) -> Any:
    """`true_fn(*operands) if pred else false_fn(*operands)`, also where samples disagree."""
    if not isinstance(operands, (tuple, list)):
        raise RuntimeError(f"cond: operands must be a tuple, not {type(operands).__name__}")
    if not (callable(true_fn) and callable(false_fn)):
        raise RuntimeError("cond: both branches must be callable")
    pred = as_predicate("cond", pred)
    if not holds_anywhere(pred):
        return false_fn(*operands)
    if not (isinstance(pred, Tensor) and is_batched(pred) and holds_anywhere(~pred)):
        return true_fn(*operands)
    if_true, if_false = (
        _for_samples(pred, true_fn, operands),
        _for_samples(~pred, false_fn, operands),
    )
    pairs = zip(pytree.flatten(if_true), matching("cond", "the results", if_false, if_true))
    return pytree.unflatten(if_true, [_chosen(pred, *pair) for pair in pairs])


def as_predicate(name: str, pred: object) -> Tensor | bool:
    if isinstance(pred, Tensor) and pred.numel() == 1:
        return pred.reshape(()).bool()
    if not isinstance(pred, (int, float)):
        raise RuntimeError(f"{name}: the predicate must be a bool or a tensor of one element")
    return bool(pred)


def holds_anywhere(pred: Tensor | bool) -> bool:
    """Whether it is true for some sample of the `vmap`s that are running, if any."""
    if not isinstance(pred, Tensor):
        return pred
    storage = lifted(pred)
    if storage is None:
        return bool(pred.any() if pred.ndim else pred)
    return holds_anywhere(storage.lower(pred))


def _chosen(pred: Tensor, if_true: Any, if_false: Any) -> Any:
    if isinstance(if_true, Tensor):
        return where(pred, if_true, if_false)
    if if_true != if_false:
        raise RuntimeError(f"cond: only tensors may differ between samples, not {if_true!r}")
    return if_true


def _for_samples(takes: Tensor, branch: Callable[..., Any], operands: Sequence[Any]) -> Any:
    return branch(*pytree.map_tensors(lambda x: _Borrowed.apply(x, takes), list(operands)))


class _Borrowed(Function):
    """Gives the samples that do not take a branch the operand of one that does.

    So the branch meets no value that it was meant to avoid, which could raise or make NaN.
    """

    @staticmethod
    def forward(x: Tensor, takes: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        return where(ctx.saved_tensors[0], grad_outputs[0], 0), None

    @staticmethod
    def jvp(ctx: Any, *grad_inputs: Any) -> Any:
        return grad_inputs[0]

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> Any:
        x, takes = args
        if in_dims[1] is not None:
            if in_dims[0] is not None:
                lender = takes.int().argmax()
                x = x.index_select(0, where(takes, x._new_arange(info.batch_size), lender))
            takes = takes.any()
        return _Borrowed.apply(x, takes), in_dims[0]
