"""The sparse tensor: a pattern, and a dense tensor with a value for each of its entries.

To autograd it is just those values. So its gradient has its own pattern, and is never dense.
"""

from __future__ import annotations

import builtins
import functools
from typing import ClassVar

from stridewise.eager.core import declare
from stridewise.eager.core.layout import wrap_dim
from stridewise.eager.core.wrappers import Operator, Wrapper
from stridewise.eager.hints import Any, Callable, Layout, Sequence, Size, Tensor
from stridewise.eager.ops.sparse.patterns import COO, Pattern, coo_pattern
from stridewise.eager.ops.sparse.primitives import reduced, spread
from stridewise.eager.ops.sparse.structure import Grouping

_AS_OF_THE_VALUES = (
    "dtype", "device", "is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu", "is_nested",
    "is_quantized", "itemsize", "element_size", "is_floating_point", "is_complex", "get_device",
    "is_shared", "is_pinned", "is_leaf", "grad_fn", "output_nr", "retains_grad", "retain_grad",
    "_version",
)  # fmt: skip


def unsupported(what: str, layout: Layout) -> NotImplementedError:
    return NotImplementedError(
        f"{what} is not supported for {layout.name} tensors; use .to_dense() or .values() first"
    )


class SparseTensor(Wrapper):
    """Its values have the pattern's batch, an entry's number, the block, and dense dimensions."""

    __slots__ = ("_pattern", "_entries", "_gradient")

    _handlers: ClassVar[dict[str, Operator]] = {}
    _pattern: Pattern
    _entries: Tensor  # No one else has this very handle, whose history is the sparse tensor's.
    _gradient: Tensor | None

    def __new__(cls, pattern: Pattern, entries: Tensor) -> SparseTensor:
        tensor = object.__new__(cls)
        tensor._pattern, tensor._entries, tensor._gradient = pattern, entries, None
        return tensor

    def _unsupported(self, what: str) -> NotImplementedError:
        return unsupported(what, self._pattern.layout)

    def _store(self, name: str, result: Any, target: Any) -> Any:
        if not (isinstance(result, SparseTensor) or isinstance(target, SparseTensor)):
            return declare.store(name, result, target)
        if result.layout is not getattr(target, "layout", None):
            raise RuntimeError(f"{name}(): `out` must be a {result.layout.name} tensor")
        values = declare.store(name, result._entries, target._entries.new_empty(0))
        return target._become(SparseTensor(result._pattern, values))

    @property
    def layout(self) -> Layout:
        return self._pattern.layout

    @property
    def shape(self) -> Size:
        return self._pattern.shape

    @property
    def ndim(self) -> builtins.int:
        return len(self._pattern.shape)

    @property
    def is_sparse(self) -> builtins.bool:
        return self._pattern.layout is COO

    @property
    def is_sparse_csr(self) -> builtins.bool:
        return self._pattern.layout is Layout.sparse_csr

    @property
    def nbytes(self) -> builtins.int:
        raise RuntimeError("nbytes is not defined for a sparse tensor; ask its indices and values")

    def size(self, dim: Any = None) -> Any:
        return self.shape if dim is None else self.shape[wrap_dim(dim, self.ndim)]

    def dim(self) -> builtins.int:
        return self.ndim

    def nelement(self) -> builtins.int:
        return self.shape.numel()

    ndimension = dim

    def __len__(self) -> builtins.int:
        if not self.ndim:
            raise TypeError("len() of a 0-d tensor")
        return self.shape[0]

    def stride(self, dim: Any = None) -> Any:
        if not self.is_sparse:
            raise RuntimeError(f"a {self.layout.name} tensor does not have strides")
        return (0,) * self.ndim if dim is None else 0

    def is_contiguous(self, memory_format: Any = None) -> builtins.bool:
        if not self.is_sparse:
            raise RuntimeError(f"a {self.layout.name} tensor does not have is_contiguous")
        return False

    @property
    def H(self) -> Tensor:
        return self.t().conj()

    @property
    def mH(self) -> Tensor:
        return self.mT.conj()

    @property
    def data(self) -> Tensor:
        return SparseTensor(self._pattern, self._entries.data)

    @data.setter
    def data(self, other: Tensor) -> None:
        if not isinstance(other, SparseTensor) or other.layout is not self.layout:
            raise RuntimeError(f"the data of a {self.layout.name} tensor must have that layout")
        self._collect_gradient()
        self._pattern, self._entries.data = other._pattern, other._entries

    @property
    def requires_grad(self) -> builtins.bool:
        return self._entries.requires_grad

    @requires_grad.setter
    def requires_grad(self, value: builtins.bool) -> None:
        self._entries.requires_grad = value

    @property
    def grad(self) -> Tensor | None:
        self._collect_gradient()
        return self._gradient

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            if not isinstance(gradient, Tensor):
                raise TypeError(f"a gradient must be a Tensor or None, not {type(gradient)}")
            if (gradient.shape, gradient.dtype) != (self.shape, self.dtype):
                raise RuntimeError("a gradient must have the shape and the dtype of its tensor")
        self._entries.grad, self._gradient = None, gradient

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def _collect_gradient(self) -> None:
        """The engine leaves it with the values, whose pattern it has."""
        if (arrived := self._entries.grad) is not None:
            gradient, self._entries.grad = self._gradient_of_whole(arrived), None
            self._gradient = gradient if self._gradient is None else self._gradient + gradient

    def _taped_part(self) -> Tensor:
        return self._entries

    def _wrapping(self) -> Callable[[Tensor], Tensor]:
        return functools.partial(around, self._pattern)

    def _gradient_of_whole(self, of_part: Tensor) -> Tensor:
        """Duplicates each have the whole gradient of their place, so only one of them counts."""
        pattern = self._pattern
        if pattern.is_coalesced:
            return around(pattern, of_part)
        indices, (starts, order, *_) = pattern.merged(range(pattern.rank))
        assert starts is not None
        firsts = starts[:-1] if order is None else order[starts[:-1]]
        return coo(indices, of_part[firsts], pattern.shape, True)

    def _gradient_of_part(self, of_whole: Tensor) -> Tensor:
        masked: Any = of_whole.sparse_mask(self)
        values: Tensor = masked._entries
        return values

    def _flat_entries(self) -> Tensor:
        """Those of all batches, one after another."""
        return self._entries.flatten(0, len(self._pattern.batch))

    def _with_flat_entries(self, values: Tensor) -> SparseTensor:
        counts = self._entries.shape[: len(self._pattern.batch) + 1]
        return SparseTensor(self._pattern, values.view(*counts, *values.shape[1:]))

    def _become(self, result: SparseTensor) -> SparseTensor:
        """Take the pattern and the values of a result, as an operation in place does."""
        if result.shape != self.shape and self.requires_grad:
            raise RuntimeError("cannot resize a sparse tensor that requires grad")
        if self.requires_grad and self.is_leaf:
            self._entries[:0].zero_()  # It raises if a leaf may not be changed now.
            self.data = result
        else:
            self._collect_gradient()
            self._pattern, self._entries = result._pattern, result._entries
        return self


SparseTensor._asks("_entries", _AS_OF_THE_VALUES)
handles = SparseTensor._handles


def around(pattern: Pattern, values: Tensor) -> SparseTensor:
    """A sparse tensor over values that someone else may have. It shares their memory."""
    return SparseTensor(
        pattern, values.view(values.shape) if values.requires_grad else values.detach()
    )


def coo(indices: Tensor, values: Tensor, shape: Sequence[int], is_coalesced: bool) -> SparseTensor:
    return SparseTensor(coo_pattern(indices, shape, is_coalesced), values)


def subject(func: Operator, input: Any) -> SparseTensor:
    """An operator's first operand, since it may be only another that is sparse."""
    if not isinstance(input, SparseTensor):
        raise NotImplementedError(f"{func.__name__} of a dense tensor cannot take a sparse one")
    return input


def summed(values: Tensor, grouping: Grouping) -> Tensor:
    """The sum of each group. Where none has two entries, they are only put in order."""
    assert grouping.starts is not None
    if grouping.starts.shape[0] - 1 != values.shape[0] or values.requires_grad:
        return reduced(values, grouping)
    return (
        values.clone() if grouping.order is None else spread(values, Grouping(keys=grouping.order))
    )


def coalesced(input: SparseTensor) -> SparseTensor:
    """The tensor itself, unless it may have duplicates."""
    pattern = input._pattern
    if pattern.is_coalesced:
        return input
    indices, grouping = pattern.merged(range(pattern.rank))
    return coo(indices, summed(input._entries, grouping), pattern.shape, True)
