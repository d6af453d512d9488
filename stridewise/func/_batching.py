"""The level of `vmap`. A batched storage's root has one more dimension, in front.

Results have exactly the layout that they would have for one sample, so a view that works in a
loop works here. A tensor that is made on the level gains a batch when one is written to it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from stridewise.eager import pytree
from stridewise.eager.autograd.function import Function
from stridewise.eager.autograd.history import is_differentiated
from stridewise.eager.autograd.modes import GradMode
from stridewise.eager.core.primitive import Attrs, Primitive, map_results, specs_of
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.core.transforms import released
from stridewise.eager.core.writes import WRITE, write
from stridewise.eager.custom.operators import CustomOperator
from stridewise.eager.custom.schema import Arguments
from stridewise.eager.ops.creation.random import RANDOM_BITS
from stridewise.func import _custom_batching as custom
from stridewise.func._levels import Layer, Level, Sever, as_tuple, view_of, without_overlap
from stridewise.func._rules import Call, padded, rule_of, stacked

RANDOMNESS = ("error", "different", "same")


def check_randomness(transform: str, randomness: str) -> None:
    if randomness not in RANDOMNESS:
        raise RuntimeError(f"{transform}: randomness is one of {RANDOMNESS}, not {randomness!r}")


class Batch(Layer):
    __slots__ = ("family", "whole")

    def __init__(self, level: Level, root: Tensor) -> None:
        super().__init__(level, root)
        self.whole = root._spec  # The root's spec, as a tensor of this level.
        # Set if the memory is the level's own and has no batch yet: all the storages on it.
        self.family: list[weakref.ref[Batch]] | None = None

    def hide_batch(self, sample: Spec) -> Batch:
        root = self.root
        self.has_batch, self.whole, self.family = True, sample, None
        # What a view may reach is what is left of the memory for the last sample.
        others = (len(root) - 1) * root._spec.strides[0] * root.itemsize
        self._nbytes = root._storage.nbytes() - others
        return self

    def window(self, spec: Spec, offset: int) -> Tensor:
        root = self.root
        if spec is self.whole and offset == root._offset:
            return root
        if not self.has_batch:
            return view_of(root, spec, offset)
        step, rest = divmod(root._spec.strides[0] * root.itemsize, spec.dtype.itemsize)
        if rest and spec.numel:
            raise RuntimeError(
                f"vmap: the samples are not aligned for {spec.dtype.name}; clone() first"
            )
        return view_of(
            root, spec.restrided((len(root), *spec.shape), (step, *spec.strides)), offset
        )

    def severed(self, sever: Sever) -> Batch:
        twin = Batch(self.level, sever(self.root))
        if self.family is not None:
            twin.family = self.family
            self.family.append(weakref.ref(twin))
        return twin.hide_batch(self.whole) if self.has_batch else twin

    def spread(self, size: int) -> None:
        """Move to new memory, with a copy for each sample."""
        assert self.family is not None
        spec = stacked(self.whole, size)
        memory = self.root.detach().expand(spec.shape)._clone_like(spec)
        for member in [each for reference in self.family if (each := reference()) is not None]:
            old, member.root = member.root, memory.detach()
            if is_differentiated(old):
                with GradMode(True):
                    write(member.root, old)
            member.root._writes = old._write_counter()
            member.hide_batch(self.whole)


class BatchLevel(Level):
    transform = "vmap"
    layer = Batch

    def __init__(self, batch_size: int, randomness: str) -> None:
        super().__init__()
        self.batch_size, self.randomness = batch_size, randomness

    def has_batch(self, value: object) -> bool:
        layer = self.layer_of(value)
        return layer is not None and layer.has_batch

    def is_concerned(self, value: object) -> bool:
        return self.has_batch(value) or super().is_concerned(value)

    def enter(self, value: Any, dim: int | None) -> Any:
        """Hide a dimension of a tensor from the level below."""
        if dim is None:
            return value
        root = released(value)
        root = root.movedim(dim, 0) if dim else root
        root = without_overlap(root) if is_differentiated(root) else root
        sample = root._spec.restrided(root.shape[1:], root.stride()[1:])
        return Batch(self, root).hide_batch(sample).tensor(sample)

    def leave(self, value: Tensor, dim: int) -> Tensor:
        """Show the batch again, as a dimension. What has none is repeated."""
        inner: Tensor = self.lower(value)
        if not self.has_batch(value):
            inner = inner.expand(self.batch_size, *inner.shape)
            if self.owns(value):  # A caller may write to `zeros_like(x)`, say.
                inner = inner.contiguous()
        return inner.movedim(0, dim) if dim else inner

    def dim_of(self, value: object) -> int | None:
        return 0 if self.has_batch(value) else None

    def again(self, function: Callable[..., Any], args: list[Any], dims: list[Any]) -> Any:
        """Run a function on lowered values, in a new level like this one.

        Returns that level, which has ended, and the function's results on it.
        """
        level = BatchLevel(self.batch_size, self.randomness)
        samples = map(level.enter, pytree.flatten(args), pytree.aligned(args, dims, is_prefix=True))
        return level, level.run(function, *pytree.unflatten(args, samples))

    def random_streams(self) -> int:
        if self.randomness == "error":
            raise RuntimeError(
                "vmap: called a random operation while in randomness error mode; pass "
                "randomness='different' or 'same' to vmap, or draw the numbers outside it"
            )
        return super().random_streams() * (self.batch_size if self.randomness == "different" else 1)

    def compute(self, primitive: Primitive, operands: Sequence[Any], attrs: Attrs) -> Any:
        inner, batched = [*map(self.lower, operands)], [*map(self.has_batch, operands)]
        if not (any(batched) or (primitive is RANDOM_BITS and self.randomness == "different")):
            return map_results(self._temporary, primitive(*inner, **attrs))
        rule, specs = rule_of(primitive), specs_of(operands)
        # The shape rule comes first, so that errors speak of one sample's shapes.
        expected = primitive.infer(specs, attrs) if primitive.rule else None
        results = rule(Call(primitive, inner, batched, specs, attrs, expected, self))
        lifted = tuple(map(self._result, as_tuple(results), as_tuple(expected)))
        return lifted if isinstance(expected, tuple) else lifted[0]

    def _temporary(self, root: Tensor) -> Tensor:
        layer = Batch(self, root)
        layer.family = [weakref.ref(layer)]
        return layer.tensor()

    def _result(self, root: Tensor, sample: Spec) -> Tensor:
        """A rule need only give the right elements in the right order."""
        spec = stacked(sample, self.batch_size)
        if root._spec is not spec or root._offset:
            root = root if root._spec.shape == spec.shape else root.reshape(spec.shape)
            steps = zip(spec.shape, spec.strides, root._spec.strides)
            if root._offset or any(size > 1 and ours != theirs for size, ours, theirs in steps):
                root = root._clone_like(spec)
        return Batch(self, root).hide_batch(sample).tensor(sample)

    def store(self, target: Tensor, source: Any) -> None:
        WRITE.infer(specs_of((target, source)), {})
        if not self.has_batch(source):
            return super().store(target, source)
        if not self.has_batch(target):
            layer = self.layer_of(target)
            if layer is None or layer.family is None:
                raise RuntimeError(
                    "vmap: an in-place operation would write a value for each sample into a tensor "
                    "that is not being vmapped over; use an out-of-place operation, or vmap over "
                    "that tensor too. For batch norm's running statistics, see "
                    "func.replace_all_batch_norm_modules_"
                )
            layer.spread(self.batch_size)
        write(self.lower(target), padded(self.lower(source), target.ndim))

    def forward(self, function: type[Function], args: Sequence[Any]) -> Any:
        if not any(map(self.has_batch, pytree.flatten(list(args)))):
            return super().forward(function, args)
        return custom.apply_function(self, function, args)

    def operate(self, operator: CustomOperator, arguments: Arguments) -> Any:
        if not any(map(self.has_batch, pytree.flatten(arguments))):
            return super().operate(operator, arguments)
        return custom.call_operator(self, operator, arguments)
