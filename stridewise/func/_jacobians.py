"""Whole Jacobians: `vmap` of a product with each vector of the standard basis."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from stridewise.eager import pytree
from stridewise.eager.capturing.trust import trusted_transform
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.ops.copying.joins import stack
from stridewise.func._batching import BatchLevel, check_randomness
from stridewise.func._calls import Argnums, Function, Selection, named_after
from stridewise.func._forward import or_zeros, push_forward
from stridewise.func._reverse import Linearization, require_inexact
from stridewise.func._vmap import vmap


class Basis:
    """The standard basis of several real tensors, taken together as one long vector."""

    def __init__(self, transform: str, what: str, tree: Any) -> None:
        self.tensors = require_inexact(transform, what, tree)
        refuse_complex(transform, what, self.tensors)
        self.sizes = [tensor.numel() for tensor in self.tensors]
        self.numbers = self.tensors[0]._new_arange(sum(self.sizes))

    def vector(self, number: Tensor) -> list[Tensor]:
        starts = itertools.accumulate(self.sizes, initial=0)
        return [
            (self.numbers.narrow(0, start, size) == number).to(tensor).view(tensor.shape)
            for tensor, start, size in zip(self.tensors, starts, self.sizes)
        ]

    def blocks(self, products: Tensor, dim: int) -> list[Tensor]:
        """Cut a dimension that runs over the basis into one block for each tensor, of its shape."""
        before, after = products.shape[:dim], products.shape[dim + 1 :]
        return [
            block.reshape((*before, *tensor.shape, *after))
            for block, tensor in zip(products.split(self.sizes, dim), self.tensors)
        ]


def refuse_complex(transform: str, what: str, tensors: Sequence[Tensor]) -> None:
    if any(tensor.is_complex() for tensor in tensors):
        raise RuntimeError(f"{transform}: expected all {what} to be real, but got a complex tensor")


@trusted_transform
def jacrev(
    func: Function,
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
    _preallocate_and_copy: bool = False,
) -> Function:
    """A function for the Jacobian of `func`, by reverse mode: a row for each output element.

    With `has_aux`, `func` returns `(output, aux)`, and the new function `(jacobian, aux)`.
    `chunk_size` rows are computed at a time. If that is 1, `vmap` is not used at all.
    """
    if chunk_size is not None and chunk_size <= 0:
        raise ValueError(f"jacrev: chunk_size should be None or greater than 0, not {chunk_size}")

    @named_after("jacrev", func)
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        selection = Selection(args, argnums)
        call = Linearization("jacrev", func, selection, kwargs, has_aux)
        refuse_complex("jacrev", "inputs", call.primals)
        basis = Basis("jacrev", "outputs", call.output)

        def row(number: Tensor) -> list[Tensor]:
            return call.pull_back(basis.vector(number), retain_graph=True)

        if chunk_size == 1 and len(basis.numbers):
            rows = [stack(each) for each in zip(*map(row, basis.numbers))]
        else:
            rows = vmap(row, chunk_size=chunk_size)(basis.numbers)
        by_output = zip(*[basis.blocks(each, 0) for each in rows])
        result = pytree.unflatten(call.output, map(selection.answer, by_output))
        return (result, call.aux) if has_aux else result

    return jacobian


@trusted_transform
def jacfwd(
    func: Function, argnums: Argnums = 0, has_aux: bool = False, *, randomness: str = "error"
) -> Function:
    """As `jacrev`, but by forward mode: a column for each input element."""
    check_randomness("jacfwd", randomness)

    @named_after("jacfwd", func)
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        selection = Selection(args, argnums)
        basis = Basis("jacfwd", "inputs", selection.values)

        def column(number: Tensor) -> tuple[Any, Any]:
            vector = basis.vector(number)
            output, moved, aux = push_forward("jacfwd", func, selection, kwargs, vector, has_aux)
            refuse_complex("jacfwd", "outputs", pytree.flatten(output))
            return pytree.unflatten(output, or_zeros(moved, output)), aux

        level = BatchLevel(len(basis.numbers), randomness)
        columns, aux = level.run(column, level.enter(basis.numbers, 0))
        result = pytree.map_leaves(
            lambda each: selection.answer(basis.blocks(level.leave(each, -1), each.ndim)), columns
        )
        # Only with different random numbers do the columns differ in this. The first then stands.
        aux = pytree.map_tensors(
            lambda each: level.lower(each)[0] if level.has_batch(each) else level.lower(each), aux
        )
        return (result, aux) if has_aux else result

    return jacobian


@trusted_transform
def hessian(func: Function, argnums: Argnums = 0) -> Function:
    """A function for the second derivatives of `func`, by forward mode over reverse mode."""
    return jacfwd(jacrev(func, argnums), argnums)
