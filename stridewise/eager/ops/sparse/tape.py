"""A sparse tensor's place on the tape, which is that of its values."""

from __future__ import annotations

from stridewise.eager.autograd import engine
from stridewise.eager.core.wrappers import Operator
from stridewise.eager.hints import Any, Callable, Tensor
from stridewise.eager.ops.sparse.tensor import SparseTensor, handles


@handles("requires_grad_ detach_")
def _change_history(func: Operator, input: SparseTensor, *args: Any, **kwargs: Any) -> Tensor:
    if func.__name__ == "detach_":
        input._collect_gradient()
        input._entries = input._entries.detach()
    else:
        func(input._entries, *args, **kwargs)
    return input


@handles("backward")
def _backward(
    func: Operator, input: Tensor, gradient: Any = None, *args: Any, **kwargs: Any
) -> None:
    engine.backward(input, gradient, *args, **kwargs)


@handles("register_hook")
def _register_hook(func: Operator, input: SparseTensor, hook: Callable[[Tensor], Any]) -> Any:
    twin = SparseTensor(input._pattern, input._entries.detach())  # The hook must not hold `input`.

    def on_values(gradient: Tensor) -> Tensor | None:
        replacement = hook(twin._gradient_of_whole(gradient))
        return None if replacement is None else twin._gradient_of_part(replacement)

    return func(input._entries, on_values)
