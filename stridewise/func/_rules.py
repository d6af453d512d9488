"""Batching rules: how one call of a primitive does the work of a call for each sample.

A rule serves the primitives whose `batching` names it. The others are batched through their
decompositions. Views and writes need no rule: see `_batching`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from stridewise.eager.core.elementwise import Elementwise
from stridewise.eager.core.primitive import Attrs, Primitive, map_results
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.ops.copying.joins import stack
from stridewise.eager.ops.index.gathers import moved_behind

if TYPE_CHECKING:
    from stridewise.func._batching import BatchLevel


@dataclasses.dataclass
class Call:
    """One call of a primitive, with lowered operands: a batch is the first dimension."""

    primitive: Primitive
    operands: list[Any]
    batched: list[bool]
    specs: list[Any]  # These and the attributes are those of one sample.
    attrs: Attrs
    result: Any
    level: BatchLevel

    @property
    def size(self) -> int:
        return self.level.batch_size

    def run(self, *operands: Any, **attrs: Any) -> Any:
        """Call the primitive, with the attributes that are not given left as they were."""
        return self.primitive(*operands, **{**self.attrs, **attrs})

    def repeated(self) -> list[Tensor]:
        """The operands, with each that has no batch repeated to look like one."""
        return [
            operand.expand(self.size, *operand.shape)
            if isinstance(operand, Tensor) and not has_batch
            else operand
            for operand, has_batch in zip(self.operands, self.batched)
        ]

    def aligned(self, rank: int) -> list[Any]:
        """The operands, so that they broadcast as samples of at most this rank would."""
        return [
            padded(operand, rank) if has_batch else operand
            for operand, has_batch in zip(self.operands, self.batched)
        ]


Rule = Callable[[Call], Any]
RULES: dict[str, Rule] = {}


def rule_of(primitive: Primitive) -> Rule:
    if primitive.batching is not None:
        return RULES[primitive.batching]
    if primitive.rule is None:
        return _dynamic
    if primitive.decomposition is not None:
        return _decomposed
    raise NotImplementedError(f"vmap: the primitive {primitive.name} has no batching rule")


def family(rule: Rule) -> Rule:
    RULES[rule.__name__.removeprefix("_")] = rule
    return rule


def stacked(sample: Spec, size: int) -> Spec:
    """The spec of so many dense samples, one after the other."""
    return sample.restrided((size, *sample.shape), (max(sample.span, 1), *sample.strides))


def padded(batch: Tensor, rank: int) -> Tensor:
    """A batch whose samples have gained leading dimensions of size 1, up to the rank."""
    size, *shape = batch._spec.shape
    return batch.view(size, *[1] * (rank - len(shape)), *shape) if len(shape) < rank else batch


def _decomposed(call: Call) -> Any:
    decomposition = call.primitive.decomposition
    assert decomposition is not None
    dims = [0 if has_batch else None for has_batch in call.batched]
    level, results = call.level.again(
        lambda *operands: decomposition(*operands, **call.attrs), call.operands, dims
    )
    return map_results(lambda result: level.leave(result, 0), results)


def _dynamic(call: Call) -> Any:
    raise RuntimeError(
        f"vmap: cannot batch an operation that has a dynamic shape: that of {call.primitive.name} "
        "depends on each sample's values, as indexing by a mask does; use torch.where"
    )


@family
def _like(call: Call) -> Any:
    """The result's spec is an attribute. Only copies and random bits ever have a batch."""
    return call.run(*call.operands, like=stacked(call.result, call.size))


@family
def _checked(call: Call) -> Any:
    return call.run(*call.operands).expand(call.size)


@family
def _broadcasting(call: Call) -> Any:
    return call.run(*call.aligned(call.result.ndim))


@family
def _elementwise(call: Call) -> Any:
    primitive = call.primitive
    assert isinstance(primitive, Elementwise)
    for at, spec in enumerate(call.specs):
        if call.batched[at] and not spec.ndim:
            # A batch of 0-d tensors must not have more say in the dtype or the device than one.
            dtype = spec.dtype if at < primitive.conditions else primitive.promoted(call.specs)
            call.operands[at] = call.operands[at].to(call.result.device, dtype)
    return _broadcasting(call)


@family
def _rescale(call: Call) -> Any:
    """Its first operand must have the result's shape."""
    if not call.batched[0]:
        call.operands[0] = call.operands[0].expand(call.size, *call.specs[0].shape)
        call.batched[0] = True
    return _elementwise(call)


def _shifted(dim: int) -> int:
    return dim + 1 if dim >= 0 else dim


# What a new first dimension does to the attributes that refer to dimensions.
SHIFTS: dict[str, Callable[[Any], Any]] = {
    "dim": _shifted,
    "at": _shifted,
    "dims": lambda dims: tuple(map(_shifted, dims)),
    "shifts": lambda shifts: (0, *shifts),
    "margins": lambda margins: ((0, 0), *margins),
}


def _shifted_attrs(call: Call) -> Attrs:
    return {name: SHIFTS[name](value) for name, value in call.attrs.items() if name in SHIFTS}


@family
def _leading(call: Call) -> Any:
    """These leave alone any dimensions in front of those that they work on."""
    return call.run(*call.repeated(), **_shifted_attrs(call))


@family
def _reduction(call: Call) -> Any:
    if call.attrs["dims"]:
        return _leading(call)
    # To the derivatives, no dimensions would mean all of them, and the batch too.
    return call.run(call.operands[0].unsqueeze(1), dims=(1,))


@family
def _resampling(call: Call) -> Any:
    return (
        _decomposed(call) if call.batched[1] else call.run(*call.operands, **_shifted_attrs(call))
    )


@family
def _pad(call: Call) -> Any:
    if call.batched[1]:
        return _decomposed(call).clone()
    return call.run(*call.operands, **_shifted_attrs(call))


@family
def _rows(call: Call) -> Any:
    """The first dimension is a batch already."""
    return call.run(*[operand.flatten(0, 1) for operand in call.repeated()])


@family
def _systems(call: Call) -> Any:
    """The dimensions in front of the matrices broadcast."""
    results = call.run(*call.aligned(max(spec.ndim for spec in call.specs)))
    if isinstance(results, tuple) and not call.batched[0]:  # The status is that of the matrices.
        return results[0], results[1].expand(call.size, *results[1].shape)
    return results


@family
def _matmul(call: Call) -> Any:
    (a, b), (a_spec, b_spec) = call.operands, call.specs
    # One large product is much quicker than many small ones.
    if not call.batched[1] and b_spec.ndim == 2:
        return call.run(a.flatten(0, -2), b)
    if not call.batched[0] and a_spec.ndim == 2 and b_spec.shape[-1] == 1:
        return call.run(b.flatten(0, -3).squeeze(-1), a.mT)
    a, b = call.aligned(call.result.ndim)
    # Each sample's gradient of a weight is an outer product, which has nothing to sum.
    is_outer = a_spec.shape[-1] == 1 and call.result.dtype is a_spec.dtype
    return a * b if is_outer else call.run(a, b)


@family
def _convolution(call: Call) -> Any:
    """Samples that share filters join the images' own batch. Otherwise each is a group."""
    if not call.size:  # There cannot be no groups. The sum keeps the result on the tape.
        return (call.operands[0].sum() + call.operands[1].sum()).expand(0, *call.result.shape)
    names = call.primitive.operand_names
    gives_images = "weight" in names
    shape = list(call.result.shape)
    if gives_images and not call.batched[1]:
        operands, attrs = [call.operands[0].flatten(0, 1), call.operands[1]], {}
        joined = 0
    else:
        operands = [
            operand.flatten(0, 1) if name == "weight" else operand.transpose(0, 1).flatten(1, 2)
            for name, operand in zip(names, call.repeated())
        ]
        geometry = call.attrs["geometry"]
        attrs = {"geometry": dataclasses.replace(geometry, groups=geometry.groups * call.size)}
        joined = int(gives_images)
    sizes = (call.size, shape[joined])
    shape[joined] *= call.size
    if "shape" in call.attrs:
        attrs["shape"] = tuple(shape)
    return call.run(*operands, **attrs).unflatten(joined, sizes).movedim(joined, 0)


def _with_sample_numbers(indices: Sequence[Tensor]) -> list[Tensor]:
    """Batches of indices, behind one more that keeps each sample to itself."""
    first = indices[0]
    return [padded(first._new_arange(len(first)), first.ndim - 1).expand(first.shape), *indices]


@family
def _index(call: Call) -> Any:
    x, *indices = call.repeated()
    if not call.batched[0]:
        return call.run(call.operands[0], *indices)
    if any(call.batched[1:]):
        return call.run(x, *_with_sample_numbers(indices))
    # With the same indices for all, the batch is one more dimension of what is picked.
    picked = call.run(x.permute(moved_behind(1, len(indices), x.ndim)), *call.operands[1:])
    return picked.movedim(call.specs[1].ndim, 0)


@family
def _scatter(call: Call) -> Any:
    x, values, *indices = call.repeated()
    return call.run(x, values, *_with_sample_numbers(indices))


@family
def _search(call: Call) -> Any:
    if call.specs[0].ndim > 1:
        return _leading(call)
    if not call.batched[0]:
        return call.run(*call.operands)
    edges, values = call.repeated()
    return call.run(edges, values.reshape(call.size, call.result.numel))


@family
def _membership(call: Call) -> Any:
    if not call.batched[1]:
        return call.run(*call.operands)
    (x, members), (x_spec, members_spec) = call.repeated(), call.specs
    pairs = x.reshape(call.size, x_spec.numel, 1), members.reshape(call.size, 1, members_spec.numel)
    return Tensor.eq(*pairs).any(-1) != call.attrs["invert"]


@family
def _loop(call: Call) -> Any:
    """For what cannot take a batch at once."""
    if not call.size:
        first = call.operands[0]
        return map_results(lambda x: first.new_empty((0, *x.shape), dtype=x.dtype), call.result)
    results = [call.run(*sample) for sample in zip(*call.repeated())]
    return tuple(map(stack, zip(*results))) if type(call.result) is tuple else stack(results)
