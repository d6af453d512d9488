"""The transforms that need no level of their own."""

from __future__ import annotations

from typing import Any

from stridewise.eager import pytree
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.core.transforms import lifted
from stridewise.func._calls import Function, tensors_like
from stridewise.func._reverse import vjp

REMOVABLE = ("mutations", "mutations_and_views")


def linearize(func: Function, *primals: Any) -> tuple[Any, Function]:
    """`func(*primals)`, and a function from tangents to the `jvp` there. `func` runs only once."""
    output, pull_back = vjp(func, *primals)
    # Pulling back is linear, so its own pull-back is the same anywhere, and pushes forward.
    zeros = pytree.map_tensors(lambda each: each.new_zeros(each.shape), output)
    _, push = vjp(pull_back, zeros)
    models = pytree.map_leaves(lambda primal: primal._spec, primals)

    def jvp_fn(*tangents: Any) -> Any:
        directions = tensors_like("linearize", "tangents", tangents, models)
        return push(pytree.unflatten(models, directions))[0]

    return output, jvp_fn


def functionalize(func: Function, *, remove: str = "mutations") -> Function:
    """A function that does what `func` does, and whose graphs have no writes or views in them.

    `compile` and `export` make such graphs of every function, so this only calls `func`.
    """
    if remove not in REMOVABLE:
        raise RuntimeError(f"functionalize: remove is one of {REMOVABLE}, not {remove!r}")
    if not callable(func):
        raise TypeError(f"functionalize expects a function, not {type(func).__name__}")
    return func


def debug_unwrap(tensor: Tensor, *, recurse: bool = True) -> Tensor:
    """What a tensor inside a transform stands for, with the batch first. It is for looking at."""
    if (storage := lifted(tensor)) is None:
        return tensor
    inner = storage.lower(tensor)
    return debug_unwrap(inner) if recurse else inner
