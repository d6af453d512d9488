"""Sums of products over named dimensions, brought down to matrix products."""

from __future__ import annotations

import dataclasses
import itertools
import math
import string

from stridewise.eager.core.declare import function, operator
from stridewise.eager.core.layout import wrap_dims
from stridewise.eager.hints import Any, Sequence, Tensor
from stridewise.eager.ops.algebra.products import matmul
from stridewise.eager.ops.aliasing.reshaping import unpacked
from stridewise.eager.ops.copying.copies import unshared
from stridewise.eager.ops.copying.joins import stack
from stridewise.eager.ops.reduction.norms import flat_power, vector_norm
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.eager.ops.shared.validation import require_same_dtype

Label = str | int  # A letter, or for a dimension under an ellipsis, its negative place there.
LETTERS = string.ascii_uppercase + string.ascii_lowercase


@dataclasses.dataclass(eq=False)
class Term:
    """A tensor with a label for each dimension."""

    tensor: Tensor
    labels: list[Label]

    def without_repeats(self) -> Term:
        """Take the diagonal wherever a label occurs twice."""
        for first, second in itertools.combinations(range(len(self.labels)), 2):
            label = self.labels[first]
            if label != self.labels[second]:
                continue
            if self.tensor.shape[first] != self.tensor.shape[second]:
                raise RuntimeError(f"einsum(): subscript {label} is repeated with unequal sizes")
            rest = [each for at, each in enumerate(self.labels) if at not in (first, second)]
            return Term(self.tensor.diagonal(0, first, second), [*rest, label]).without_repeats()
        return self

    def squeezed(self) -> Term:
        """Drop dimensions of size 1, which is all that it takes to broadcast them."""
        labels = [label for label, size in zip(self.labels, self.tensor.shape) if size != 1]
        return self if labels == self.labels else Term(self.tensor.squeeze(), labels)

    def summed_to(self, needed: set[Label]) -> Term:
        dims = [dim for dim, label in enumerate(self.labels) if label not in needed]
        if not dims:
            return self
        return Term(self.tensor.sum(dims), [label for label in self.labels if label in needed])

    def arranged(self, labels: Sequence[Label]) -> Tensor:
        """The tensor in this order, with a size of 1 for each label that it lacks."""
        tensor = self.tensor.permute([self.labels.index(x) for x in labels if x in self.labels])
        for dim, label in enumerate(labels):
            tensor = tensor if label in self.labels else tensor.unsqueeze(dim)
        return tensor


def _multiply(a: Term, b: Term, needed: set[Label], sizes: dict[Label, int]) -> Term:
    """The product of two terms, summed over every label that is not needed later."""
    a, b = a.summed_to(needed | set(b.labels)), b.summed_to(needed | set(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels = batch + rows + columns
    if not inner:
        return Term(a.arranged(labels) * b.arranged(labels), labels)

    def matrices(term: Term, *groups: list[Label]) -> Tensor:
        merged = [math.prod([sizes[label] for label in group]) for group in groups]
        tensor = term.arranged([*batch, *itertools.chain(*groups)])
        return tensor.reshape([*tensor.shape[: len(batch)], *merged])

    product = matmul(matrices(a, rows, inner), matrices(b, inner, columns))
    return Term(product.view([sizes[label] for label in labels]), labels)


def _contract(terms: list[Term], output: list[Label]) -> Tensor:
    sizes = _sizes_of(terms)
    terms = [term.without_repeats().squeezed() for term in terms]

    def needed_after(pair: tuple[Term, Term]) -> set[Label]:
        return set(output).union(*[term.labels for term in terms if term not in pair])

    def growth(pair: tuple[Term, Term]) -> int:
        kept = needed_after(pair) & {*pair[0].labels, *pair[1].labels}
        return math.prod([sizes[label] for label in kept]) - sum(x.tensor.numel() for x in pair)

    while len(terms) > 1:
        pair = min(itertools.combinations(terms, 2), key=growth)
        product = _multiply(*pair, needed_after(pair), sizes)
        terms = [product, *[term for term in terms if term not in pair]]
    return terms[0].summed_to(set(output)).arranged(output)


def _sizes_of(terms: list[Term]) -> dict[Label, int]:
    sizes: dict[Label, int] = {}
    for term in terms:
        for label, size in zip(term.labels, term.tensor.shape):
            if sizes.setdefault(label, 1) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                name = f"subscript {label}" if isinstance(label, str) else "a dimension"
                raise RuntimeError(f"{name} has size {size} here, but {sizes[label]} elsewhere")
    return sizes


def _labels(subscripts: str, hidden: int) -> list[Label]:
    """Read subscripts, where an ellipsis stands for `hidden` dimensions."""
    before, ellipsis, after = subscripts.partition("...")
    if not set(before + after) <= set(LETTERS):
        raise RuntimeError(f"einsum(): {subscripts!r} must be letters and at most one ellipsis")
    return [*before, *range(-hidden if ellipsis else 0, 0), *after]


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[Term], list[Label]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    inputs, terms = left.split(","), []
    if len(inputs) != len(operands):
        raise RuntimeError(f"einsum(): {equation!r} does not name {len(operands)} operands")
    for subscripts, tensor in zip(inputs, operands):
        terms.append(Term(tensor, _labels(subscripts, tensor.ndim - len(subscripts) + 3)))
        if len(terms[-1].labels) != tensor.ndim:
            raise RuntimeError(f"einsum(): {subscripts!r} does not fit {list(tensor.shape)}")
    used = {label for term in terms for label in term.labels}
    if not arrow:
        right = "..." + "".join(letter for letter in LETTERS if left.count(letter) == 1)
    output = _labels(right, sum(isinstance(label, int) for label in used))
    if len(set(output)) != len(output) or not used.issuperset(output):
        raise RuntimeError(f"einsum(): {right!r} must name subscripts of the inputs, once each")
    return terms, output


def _subscripts(sublist: Sequence[Any]) -> str:
    if not all(item is Ellipsis or item in range(len(LETTERS)) for item in sublist):
        raise ValueError(f"einsum(): subscripts must be in [0, {len(LETTERS)}), not {sublist}")
    return "".join("..." if item is Ellipsis else LETTERS[item] for item in sublist)


@operator(method=False, out=False)
def einsum(*args: Any) -> Tensor:
    """`einsum("ij,jk->ik", a, b)`, or with numbers, `einsum(a, [0, 1], b, [1, 2], [0, 2])`."""
    if len(args) < 2:
        raise ValueError("einsum() needs an equation and at least one operand")
    if not isinstance(args[0], Tensor):
        return _contract(*_parse(args[0], unpacked(args[1:])))
    equation = ",".join(map(_subscripts, args[1::2]))
    if len(args) % 2:
        equation += "->" + _subscripts(args[-1])
    return _contract(*_parse(equation, args[:-1:2]))


@function
def tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    """Contract the last `dims` dimensions of `a` with the first of `b`, or two lists of them."""
    require_same_dtype("tensordot", a, b)
    if isinstance(dims, Tensor):
        dims = int(dims) if dims.numel() == 1 else dims.tolist()
    if isinstance(dims, int):
        if not 0 <= dims <= min(a.ndim, b.ndim):
            raise RuntimeError(f"tensordot() cannot contract {dims} dimensions of these tensors")
        dims = range(-dims, 0), range(dims)
    of_a, of_b = wrap_dims(dims[0], a.ndim), wrap_dims(dims[1], b.ndim)
    if len(of_a) != len(of_b):
        raise RuntimeError("tensordot() needs two lists of dimensions of the same length")
    left: list[Label] = [*range(a.ndim)]
    right: list[Label] = [of_a[of_b.index(d)] if d in of_b else a.ndim + d for d in range(b.ndim)]
    output = [label for label in left + right if label not in of_a]
    return _contract([Term(a, left), Term(b, right)], output).to(a.dtype).contiguous()


@operator()
def inner(input: Tensor, other: Tensor) -> Tensor:
    """The dot products along the last dimension, of every vector with every other."""
    if not (input.ndim and other.ndim):
        return input * other
    if input.shape[-1] != other.shape[-1]:
        raise RuntimeError(f"inner(): {list(input.shape)} and {list(other.shape)} end differently")
    return tensordot(input, other, ([-1], [-1]))


@operator()
def kron(input: Tensor, other: Tensor) -> Tensor:
    """The Kronecker product: a copy of `other`, scaled, for each element of `input`."""
    rank = max(input.ndim, other.ndim)
    outer, within = ((1,) * (rank - each.ndim) + each._spec.shape for each in (input, other))
    blocks = unshared(input).view([n for size in outer for n in (size, 1)])
    elements = unshared(other).view([n for size in within for n in (1, size)])
    return (blocks * elements).reshape([a * b for a, b in zip(outer, within)])


@operator()
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """Cross products along `dim`; by default, along the first dimension of size 3."""
    require_same_dtype("cross", input, other)
    if dim is None and 3 in input.shape:
        dim = input.shape.index(3)
    if dim is None or input.ndim != other.ndim or not input.size(dim) == other.size(dim) == 3:
        raise RuntimeError("cross() needs tensors of one rank, with a dimension of size 3")
    (ax, ay, az), (bx, by, bz) = input.unbind(dim), other.unbind(dim)
    return stack([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx], dim)


DISTANCE_MODES = {  # The number of points beyond which a matrix product is used.
    "use_mm_for_euclid_dist_if_necessary": 25,
    "use_mm_for_euclid_dist": -1,
    "donot_use_mm_for_euclid_dist": math.inf,
}


@operator(method=False, out=False)
def cdist(
    x1: Tensor,
    x2: Tensor,
    p: float = 2.0,
    compute_mode: str = "use_mm_for_euclid_dist_if_necessary",
) -> Tensor:
    """The distance, in the norm of order `p`, from each row of `x1` to each row of `x2`."""
    if compute_mode not in DISTANCE_MODES:
        raise ValueError(f"{compute_mode} is not a valid value for compute_mode")
    require_same_dtype("cdist", x1, x2)
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1]:
        raise RuntimeError(f"cdist() cannot compare rows of {list(x1.shape)} and {list(x2.shape)}")
    if p < 0 or not x1.dtype.is_floating_point:
        raise RuntimeError("cdist() needs floating-point tensors, and a p that is not negative")
    if not x1.shape[-1]:
        return matmul(x1, x2.mT)
    if p != 2 or max(x1.shape[-2], x2.shape[-2]) <= DISTANCE_MODES[compute_mode]:
        return vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)
    a, b = upcast(x1), upcast(x2)
    squares = (a * a).sum(-1, keepdim=True) + (b * b).sum(-1).unsqueeze(-2) - matmul(2 * a, b.mT)
    return flat_power(squares.clamp(min=0), 0.5).to(x1.dtype)
